"""Bytes from a model file into memory that the caller owns.

Nothing is mapped, because a mapped file that is cut or unplugged kills the process that reads it.
"""

import io
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import QwenBridgeError

Bytes = NDArray[np.uint8]
Stamp = tuple[int, int]

_PAGE = 2**14  # Apple Silicon's. Reads that pass the system's cache by need offset, length and memory in whole pages
CHUNK_BYTES = 2**23  # of such a read


def file_stamp(file: Path | int) -> Stamp:
    """Changes when the file is replaced. It is given by its path, or as an open descriptor."""
    status = os.stat(file)  # noqa: PTH116
    return status.st_size, status.st_mtime_ns


@contextmanager
def unchanged(path: Path, stamp: Stamp) -> Iterator[io.FileIO]:
    """The open file. What was read from it is good only if the block ends without an error."""
    changed = f"{path.name} has changed or gone since it was loaded."
    try:
        with io.FileIO(path) as file:
            if file_stamp(file.fileno()) == stamp:
                yield file
            if file_stamp(file.fileno()) != stamp:
                raise EOFError
    except (FileNotFoundError, EOFError):
        raise QwenBridgeError(f"{changed} If it is on another disk, connect that. Run the workflow again.") from None
    except OSError as error:
        raise QwenBridgeError(
            f"{path.name} cannot be read ({error.strerror or error}). Check its disk, and run the workflow again."
        ) from None


def fill(target: Bytes, file: io.FileIO, offset: int, least: int | None = None) -> None:
    """All of `target`, or at least so many bytes of it."""
    file.seek(offset)
    done = 0
    while done < (len(target) if least is None else least):
        if not (count := file.readinto(target[done:].data)):
            raise EOFError
        done += count


def fill_uncached(target: Bytes, file: io.FileIO, offset: int, is_wanted: Callable[[], bool]) -> None:
    """For a file that is read again and again but is larger than the cache, where it would only crowd out programs."""
    pass_the_cache_by(file.fileno())
    pages = np.frombuffer(mmap.mmap(-1, min(CHUNK_BYTES, _whole_pages(len(target) + _PAGE))), np.uint8)
    done = 0
    while done < len(target) and is_wanted():
        skipped = (offset + done) % _PAGE
        count = min(len(target) - done, len(pages) - skipped)
        fill(pages[: _whole_pages(skipped + count)], file, offset + done - skipped, least=skipped + count)
        target[done : done + count] = pages[skipped : skipped + count]
        done += count


def _whole_pages(count: int) -> int:
    return count + -count % _PAGE


def pass_the_cache_by(descriptor: int) -> None:
    """macOS and Linux each have their word for it. A file system that does not know it caches as usual."""
    if sys.platform != "win32":
        import fcntl

        request = (fcntl.F_NOCACHE, 1) if hasattr(fcntl, "F_NOCACHE") else (fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
        with suppress(OSError):
            fcntl.fcntl(descriptor, *request)
