"""A GGUF file as a source of weights.

The libraries' readers will not do: the gguf package takes many seconds over an encoder's vocabulary, and MLX's reads
all weights at once and gets some types wrong.
"""

import json
import math
import mmap
import struct
from pathlib import Path
from typing import Any

from ..errors import QwenBridgeError
from .reading import Stamp, file_stamp
from .source import BLOCK_TYPES, DOWNLOAD_AGAIN, FileTensor, Shape, Source, require_length

MAGIC = b"GGUF"
GGUF = "GGUF"  # a source's container
GGUF_SUFFIX = ".gguf"

# Far beyond any model's. They bound the time and the memory that a damaged header can take.
_MOST_ENTRIES = 20_000  # of tensors, and of keys
_MOST_STRINGS = 1_000_000  # in all arrays. Qwen's vocabulary and merges are 303,000
_LONGEST_KEPT = 1024  # bytes of a string, or numbers in an array. Longer values are the tokenizer's, and are skipped
_MOST_AXES = 8

_TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip
_READ_TYPES = ("F32", "F16", "BF16", *BLOCK_TYPES)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # for struct
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class _Header:
    """Reads from the front. It raises struct.error or OverflowError past the file's end, and ValueError on nonsense."""

    def __init__(self, content: mmap.mmap) -> None:
        self.content, self.position, self.strings_left = content, len(MAGIC), _MOST_STRINGS

    def numbers(self, layout: str) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{layout}", self.content, self.position)
        self.position += struct.calcsize(f"<{layout}")
        return found

    def count(self, layout: str, most: int) -> int:
        (count,) = self.numbers(layout)
        if count > most:
            raise ValueError(f"a count of {count:,}")
        return int(count)

    def name(self) -> str:
        return str(self.numbers(f"{self.count('Q', _LONGEST_KEPT)}s")[0].decode())

    def value(self) -> Any:
        """None for one that is skipped."""
        (kind,) = self.numbers("I")
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            text = self._short("s")
            return text and text[0].decode(errors="replace")
        if kind == _ARRAY and (kind := self.numbers("I")[0]) in _NUMBERS:
            return self._short(_NUMBERS[kind])
        if kind != _STRING:
            raise ValueError(f"a value of type {kind}")
        count = self.count("Q", self.strings_left)
        self.strings_left -= count
        for _ in range(count):
            self.position += _LENGTH.size + _LENGTH.unpack_from(self.content, self.position)[0]
        return None

    def _short(self, item: str) -> tuple[Any, ...] | None:
        (count,) = self.numbers("Q")
        if count <= _LONGEST_KEPT:
            return self.numbers(f"{count}{item}")
        self.position += count * struct.calcsize(f"<{item}")
        return None

    def tensor(self) -> tuple[str, Shape, int, int]:
        """Its name, shape, type and offset."""
        name, sides = self.name(), self.numbers(f"{self.count('I', _MOST_AXES)}Q")
        kind, offset = self.numbers("IQ")
        return name, sides[::-1], kind, offset


def read_gguf(path: Path) -> Source:
    """The header of a whole, well-formed GGUF file. Metadata that is no string is given as JSON."""
    stamp = file_stamp(path)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            values, tensors = _read(path, stamp, _Header(content))
    except QwenBridgeError:
        raise
    except (struct.error, OverflowError):
        raise QwenBridgeError(f"{path.name} is cut off inside its header, or damaged. {DOWNLOAD_AGAIN}") from None
    except ValueError as error:
        raise QwenBridgeError(f"{path.name} has a damaged header: it gives {error}. {DOWNLOAD_AGAIN}") from None
    metadata = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    return Source(path, tensors, metadata, GGUF)


def _read(path: Path, stamp: Stamp, header: _Header) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    if (version := header.numbers("I")[0]) not in (2, 3):
        raise QwenBridgeError(
            f"{path.name} is GGUF version {version}, and QwenBridge reads 2 and 3. Use another file of the model."
        )
    tensor_count, key_count = header.count("Q", _MOST_ENTRIES), header.count("Q", _MOST_ENTRIES)
    pairs = [(header.name(), header.value()) for _ in range(key_count)]
    values = {key: value for key, value in pairs if value is not None}
    entries = [header.tensor() for _ in range(tensor_count)]
    if not isinstance(alignment := values.get("general.alignment", 32), int) or alignment < 1:
        raise ValueError(f"an alignment of {alignment!r}")

    start = end = header.position + -header.position % alignment
    tensors: dict[str, FileTensor] = {}
    for name, shape, kind, offset in sorted(entries, key=lambda entry: entry[3]):
        dtype = _tensor_type(path, name, kind)
        # Tensors follow each other without gaps, which is what shows a wrong offset or side.
        if start + offset != end + -end % alignment or name in tensors:
            raise ValueError(f"{name} a place that is taken or follows a gap")
        if not shape or (dtype in BLOCK_TYPES and shape[-1] % BLOCK_TYPES[dtype].values):
            raise ValueError(f"{name} the shape {list(shape)} in {dtype}")
        shape = _original_shape(name, shape, values.get(f"comfy.gguf.orig_shape.{name}", shape))
        tensors[name] = FileTensor(name, dtype, shape, path, start + offset, stamp)
        end = start + offset + tensors[name].nbytes
    require_length(path, stamp[0], end if tensors else header.position)
    if stamp[0] >= end + alignment:
        raise ValueError(f"no tensor for the last {stamp[0] - end:,} bytes")
    return values, tensors


def _tensor_type(path: Path, name: str, kind: int) -> str:
    if (dtype := _TENSOR_TYPES.get(kind, f"GGUF's type {kind}")) not in _READ_TYPES:
        raise QwenBridgeError(
            f"{path.name} stores {name} as {dtype}, which QwenBridge does not read. "
            f"Use a file such as the model's Q4_K_M or Q8_0. These types are read: {', '.join(_READ_TYPES)}."
        )
    return dtype


def _original_shape(name: str, stored: Shape, original: Any) -> Shape:
    """ComfyUI-GGUF's converter may cut a tensor into rows of whole blocks, and then notes its shape."""
    is_shape = isinstance(original, tuple) and all(isinstance(side, int) and side >= 0 for side in original)
    if not (is_shape and original and math.prod(original) == math.prod(stored)):
        raise ValueError(f"{name} both the shapes {list(stored)} and {original!r:.80}")
    return tuple(original)
