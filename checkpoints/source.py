"""Where weights come from, whatever the container. Each tensor knows its own file, so a model may span several."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import QwenBridgeError
from ..families import FAMILIES
from .reading import Bytes, Stamp, fill, fill_uncached, unchanged

Shape = tuple[int, ...]

# By safetensors' names. Types that numpy lacks are read as unsigned integers of their size.
STORAGE_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2",
    "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E8M0": "u1",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?",
}  # fmt: skip


class Block(NamedTuple):
    """A run of weights that GGUF stores together with its scales."""

    values: int
    nbytes: int


BLOCK_TYPES = {
    "Q4_0": Block(32, 18), "Q4_1": Block(32, 20), "Q5_0": Block(32, 22), "Q5_1": Block(32, 24), "Q8_0": Block(32, 34),
    "Q2_K": Block(256, 84), "Q3_K": Block(256, 110), "Q4_K": Block(256, 144), "Q5_K": Block(256, 176),
    "Q6_K": Block(256, 210), "IQ4_NL": Block(32, 18), "IQ4_XS": Block(256, 136),
}  # fmt: skip

DOWNLOAD_AGAIN = "Download the file again, with the site's download button."


def require_length(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise QwenBridgeError(
            f"{path.name} is cut off: it has {size:,} bytes and needs at least {needed:,}. {DOWNLOAD_AGAIN}"
        )


@dataclass(frozen=True)
class FileTensor:
    name: str
    dtype: str  # in `STORAGE_TYPES` or `BLOCK_TYPES`
    shape: Shape
    path: Path
    offset: int  # from the start of the file
    stamp: Stamp  # of the file when its header was read

    @property
    def storage_type(self) -> np.dtype[Any]:
        return np.dtype("u1" if self.dtype in BLOCK_TYPES else STORAGE_TYPES[self.dtype])

    @property
    def storage_shape(self) -> Shape:
        """Blocks are read as bytes: row by row, or all in one where a block spans rows."""
        if (block := BLOCK_TYPES.get(self.dtype)) is None:
            return self.shape
        *rows, columns = (math.prod(self.shape),) if self.shape[-1] % block.values else self.shape
        return (*rows, columns // block.values * block.nbytes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.storage_shape) * self.storage_type.itemsize

    def read(self, rows: Sequence[int] | None = None) -> NDArray[Any]:
        """In its storage type: all of it, or some rows of a matrix."""
        if rows is None:
            self.read_into(content := np.empty(self.nbytes, np.uint8))
            return content.view(self.storage_type).reshape(self.storage_shape)
        row_bytes = self.nbytes // self.storage_shape[0]
        content = np.empty((len(rows), row_bytes), np.uint8)
        with unchanged(self.path, self.stamp) as file:
            for place, row in enumerate(rows):
                fill(content[place], file, self.offset + range(self.storage_shape[0])[row] * row_bytes)
        return content.view(self.storage_type)

    def read_into(self, target: Bytes) -> None:
        with unchanged(self.path, self.stamp) as file:
            fill(target, file, self.offset)

    def read_uncached(self, target: Bytes, is_wanted: Callable[[], bool]) -> None:
        """It stops early, and silently, once the tensor is no longer wanted."""
        with unchanged(self.path, self.stamp) as file:
            fill_uncached(target, file, self.offset, is_wanted)


@dataclass(frozen=True)
class Source:
    """What a container's reader gives."""

    path: Path  # the file that the user chose
    tensors: Mapping[str, FileTensor]
    metadata: Mapping[str, str]
    container: str = "safetensors"
    config: Mapping[str, Any] = field(default_factory=dict)  # what it says itself, in the form of a config.json
    notes: tuple[str, ...] = ()  # for the user, on the files that were joined to it

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(tensor.path for tensor in self.tensors.values()))


class UnknownFileError(QwenBridgeError):
    """A sound file of some other model. `title` says what it is, for callers that know what was wanted."""

    def __init__(self, path: Path, title: str) -> None:
        families = ", ".join(family.title for family in FAMILIES.values())
        super().__init__(f"{path.name} is {title}. Choose a file of one of these families: {families}.")
        self.title = title
