"""Where weights come from, whatever the container. Each tensor knows its own file, so a model may span several."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import QwenBridgeError

Shape = tuple[int, ...]
Stamp = tuple[int, int]

# By safetensors' names. Types that numpy lacks are read as unsigned integers of their size.
STORAGE_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2",
    "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E8M0": "u1",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?",
}  # fmt: skip


def file_stamp(path: Path) -> Stamp:
    """Changes when the file is replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class FileTensor:
    name: str
    dtype: str
    shape: Shape
    path: Path
    offset: int  # from the start of the file
    stamp: Stamp  # of the file when its header was read

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(STORAGE_TYPES[self.dtype]).itemsize

    def read(self) -> NDArray[Any]:
        """In its storage type. It is mapped, so only the parts that are used leave the disk."""
        if not self.path.is_file() or file_stamp(self.path) != self.stamp:
            raise QwenBridgeError(f"{self.path.name} has changed or gone since it was loaded. Run the workflow again.")
        if self.nbytes == 0:  # which cannot be mapped
            return np.empty(self.shape, STORAGE_TYPES[self.dtype])
        flat = np.memmap(self.path, STORAGE_TYPES[self.dtype], "r", self.offset, (math.prod(self.shape),))
        return np.asarray(flat).reshape(self.shape)


@dataclass(frozen=True)
class Source:
    """What a container's reader gives."""

    path: Path  # the file that the user chose
    tensors: Mapping[str, FileTensor]
    metadata: Mapping[str, str]
