"""A safetensors file's table of contents, and single tensors from it.

The libraries' readers will not do: MLX's fails on any file that holds e5m2 numbers and hides which bytes are fp8,
numpy has no bfloat16, and neither reads single rows or says why a download is broken.
"""

import json
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import QwenBridgeError

Shape = tuple[int, ...]

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

# Types that numpy lacks are read as unsigned integers of their size.
STORAGE_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2",
    "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E8M0": "u1",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?",
}  # fmt: skip

_DOWNLOAD_AGAIN = "Download the .safetensors file again, with the site's download button."
_IMPOSTORS = {
    b"GGUF": "is a GGUF file, which QwenBridge does not read. Use the model's .safetensors file; on MLX, "
    "quantize=4bit makes it as small.",
    b"version https://git-lfs": f"is a Git LFS pointer, not the model itself. {_DOWNLOAD_AGAIN}",
    b"<": f"is a web page, not a model. {_DOWNLOAD_AGAIN}",
    b"PK\x03\x04": "is a pickle or zip archive, which QwenBridge does not open. Use the model's .safetensors file.",
}


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: str  # as safetensors spells it
    shape: Shape
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(STORAGE_TYPES[self.dtype]).itemsize


@dataclass(frozen=True)
class Header:
    path: Path
    entries: Mapping[str, Entry]
    metadata: Mapping[str, str]
    stamp: tuple[int, int]

    def read(self, entry: Entry) -> NDArray[Any]:
        """A tensor in its storage type. It is mapped, so only the parts that are used leave the disk."""
        if not self.path.is_file() or file_stamp(self.path) != self.stamp:
            raise QwenBridgeError(f"{self.path.name} has changed or gone since it was loaded. Run the workflow again.")
        if entry.nbytes == 0:  # which cannot be mapped
            return np.empty(entry.shape, STORAGE_TYPES[entry.dtype])
        flat = np.memmap(self.path, STORAGE_TYPES[entry.dtype], "r", entry.offset, (math.prod(entry.shape),))
        return np.asarray(flat).reshape(entry.shape)


def file_stamp(path: Path) -> tuple[int, int]:
    """Changes when the file is replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def read_header(path: Path) -> Header:
    """The header of a whole, well-formed safetensors file. Anything else is refused with its cause."""
    stamp = file_stamp(path)
    size = stamp[0]
    with path.open("rb") as file:
        start = file.read(256)
        length = int.from_bytes(start[:8], "little")
        if length > MAX_HEADER_BYTES or start[8:9] not in (b"{", b""):
            opening = start.lstrip(b"\xef\xbb\xbf \t\r\n")
            causes = (cause for magic, cause in _IMPOSTORS.items() if opening.startswith(magic))
            raise QwenBridgeError(f"{path.name} {next(causes, f'is not a safetensors file. {_DOWNLOAD_AGAIN}')}")
        _require_length(path, size, 8 + length)
        file.seek(8)
        text = file.read(length)
    try:
        table = json.loads(text)
        metadata = {key: str(value) for key, value in (table.pop("__metadata__", None) or {}).items()}
        entries = {name: _entry(path, name, fields, 8 + length) for name, fields in table.items()}
    except QwenBridgeError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise QwenBridgeError(f"{path.name} has a damaged header. {_DOWNLOAD_AGAIN}") from None
    _require_length(path, size, max((entry.offset + entry.nbytes for entry in entries.values()), default=0))
    return Header(path, entries, metadata, stamp)


def _entry(path: Path, name: str, fields: Mapping[str, Any], data_start: int) -> Entry:
    if fields["dtype"] not in STORAGE_TYPES:
        raise QwenBridgeError(
            f"{path.name} stores {name} as {fields['dtype']}, a type that QwenBridge does not read. "
            "Use the model's bf16, fp8 or int8 file."
        )
    start, end = map(operator.index, fields["data_offsets"])
    entry = Entry(name, fields["dtype"], tuple(map(operator.index, fields["shape"])), data_start + start)
    if min((start, *entry.shape)) < 0 or end - start != entry.nbytes:
        raise ValueError(name)
    return entry


def _require_length(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise QwenBridgeError(
            f"{path.name} is cut off: it has {size:,} bytes and needs at least {needed:,}. {_DOWNLOAD_AGAIN}"
        )
