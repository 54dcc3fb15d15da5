"""A safetensors file as a source of weights.

The libraries' readers will not do: MLX's fails on any file that holds e5m2 numbers and hides which bytes are fp8,
numpy has no bfloat16, and neither reads single rows or says why a download is broken.
"""

import json
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import QwenBridgeError
from .reading import Stamp, file_stamp
from .source import DOWNLOAD_AGAIN, STORAGE_TYPES, FileTensor, Source, require_length

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_IMPOSTORS = {
    b"GGUF": "is a GGUF file, which is read only as a model, a text encoder or a VAE. Use the .safetensors file.",
    b"version https://git-lfs": f"is a Git LFS pointer, not the model itself. {DOWNLOAD_AGAIN}",
    b"<": f"is a web page, not a model. {DOWNLOAD_AGAIN}",
    b"PK\x03\x04": "is a pickle or zip archive, which QwenBridge does not open. Use the model's .safetensors file.",
}


def read_safetensors(path: Path) -> Source:
    """The header of a whole, well-formed safetensors file. Anything else is refused with its cause."""
    stamp = file_stamp(path)
    size = stamp[0]
    with path.open("rb") as file:
        start = file.read(256)
        length = int.from_bytes(start[:8], "little")
        if length > MAX_HEADER_BYTES or start[8:9] not in (b"{", b""):
            opening = start.lstrip(b"\xef\xbb\xbf \t\r\n")
            causes = (cause for magic, cause in _IMPOSTORS.items() if opening.startswith(magic))
            raise QwenBridgeError(f"{path.name} {next(causes, f'is not a safetensors file. {DOWNLOAD_AGAIN}')}")
        require_length(path, size, 8 + length)
        file.seek(8)
        text = file.read(length)
    try:
        table = json.loads(text)
        metadata = {key: str(value) for key, value in (table.pop("__metadata__", None) or {}).items()}
        tensors = {name: _tensor(path, stamp, name, fields, 8 + length) for name, fields in table.items()}
    except QwenBridgeError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise QwenBridgeError(f"{path.name} has a damaged header. {DOWNLOAD_AGAIN}") from None
    require_length(path, size, max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0))
    return Source(path, tensors, metadata)


def _tensor(path: Path, stamp: Stamp, name: str, fields: Mapping[str, Any], data_start: int) -> FileTensor:
    if fields["dtype"] not in STORAGE_TYPES:
        raise QwenBridgeError(
            f"{path.name} stores {name} as {fields['dtype']}, a type that QwenBridge does not read. "
            "Use the model's bf16, fp8 or int8 file."
        )
    start, end = map(operator.index, fields["data_offsets"])
    shape = tuple(map(operator.index, fields["shape"]))
    tensor = FileTensor(name, fields["dtype"], shape, path, data_start + start, stamp)
    if min((start, *shape)) < 0 or end - start != tensor.nbytes:
        raise ValueError(name)
    return tensor
