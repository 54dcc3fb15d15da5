"""Takes a file out of the system's cache, so that reading it is the disk's work."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

_MS_INVALIDATE = 2  # on macOS and on Linux
_libc = ctypes.CDLL(None, use_errno=True)


def evict(path: Path) -> None:
    """Raises if any of it stays, as in a folder that lies in memory."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())  # pages that are not yet written cannot be dropped
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            _on_a_mapping(path, "msync", _MS_INVALIDATE)
    if share := cached_share(path):
        raise RuntimeError(f"{share:.1%} of {path} stays in the system's cache. Set TMPDIR to a folder on a disk.")


def cached_share(path: Path) -> float:
    pages = np.zeros(-(-path.stat().st_size // mmap.PAGESIZE), np.uint8)
    _on_a_mapping(path, "mincore", ctypes.c_void_p(pages.ctypes.data))
    return float((pages & 1).mean())


def _on_a_mapping(path: Path, function: str, argument: object) -> None:
    """Call a C function that takes an address and a length. Mapping a file reads none of it."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        if getattr(_libc, function)(ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)), argument):
            raise OSError(ctypes.get_errno(), f"{function} failed", str(path))
