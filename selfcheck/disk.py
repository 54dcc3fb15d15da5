"""How fast the reader that streams a model's blocks gets its bytes."""

import io
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter

import numpy as np

from ..checkpoints.reading import CHUNK_BYTES, file_stamp, pass_the_cache_by
from ..checkpoints.source import FileTensor

_TRIAL_CHUNKS = 16


def trial_file(folder: Path) -> list[FileTensor]:
    """Written past the system's cache, since macOS answers even an uncached read from the pages that it has."""
    path = folder / "trial"
    with mmap.mmap(-1, CHUNK_BYTES) as pages, io.FileIO(path, "w") as file:  # such a write needs whole pages
        pages.write(np.random.default_rng(0).bytes(CHUNK_BYTES))  # which no file system can compress
        pass_the_cache_by(file.fileno())
        size = sum(file.write(pages) for _ in range(_TRIAL_CHUNKS))
        os.fsync(file.fileno())
    return [FileTensor(path.name, "U8", (size,), path, 0, file_stamp(path))]


def read_speed(tensors: Sequence[FileTensor], poll: Callable[[], None]) -> tuple[int, float]:
    """The bytes, and the seconds that they took."""
    # Filled beforehand, so that the system's first touch of each page is not timed. Streaming reuses its buffers too.
    buffer = np.ones(max(tensor.nbytes for tensor in tensors), np.uint8)

    def is_wanted() -> bool:
        poll()
        return True

    start = perf_counter()
    for tensor in tensors:
        tensor.read_uncached(buffer[: tensor.nbytes], is_wanted)
    return sum(tensor.nbytes for tensor in tensors), perf_counter() - start
