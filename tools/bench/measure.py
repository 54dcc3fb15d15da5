"""Time, memory and agreement, taken the same way for every row."""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from .rows import spread

ON_GPU = mx.default_device() == mx.gpu
# On the CPU only float32 has a fast product. There one thread's own time is steadier than the clock on the wall.
PRECISION = "bfloat16" if ON_GPU else "float32"
clock = time.perf_counter if ON_GPU else time.process_time
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}
GIGA = 1e9
SMALL_MAC_GB = 11.5  # about what Metal advises on a Mac with 16 GB


def seconds(run: Callable[[], Any], clock: Callable[[], float] = clock) -> float:
    start = clock()
    run()
    return clock() - start


def interleaved(
    runs: Mapping[str, Callable[[], Any]],
    rounds: int,
    clock: Callable[[], float] = clock,
    before_each: Callable[[], None] = lambda: None,
) -> dict[str, dict[str, float]]:
    """Seconds for each of `runs`, which are warm already. They take turns, and swap places each round."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in reversed(list(runs)) if number % 2 else runs:
            before_each()
            samples[name].append(seconds(runs[name], clock))
    return {name: spread(times) for name, times in samples.items()}


def agreement(peer: str, theirs: Any, ours: Any, precision: str = PRECISION) -> float:
    """The relative distance between two results. If they differ, comparing their cost would mean nothing."""
    theirs, ours = np.asarray(theirs, np.float64), np.asarray(ours, np.float64)
    error = float(np.linalg.norm(theirs - ours) / np.linalg.norm(ours)) if theirs.shape == ours.shape else np.inf
    if not error <= TOLERANCE[precision]:
        raise RuntimeError(f"The output of {peer} is {error:.2g} away from ours; {TOLERANCE[precision]} is allowed.")
    return error


def mlx_peak(run: Callable[[], Any]) -> float:
    """The most gigabytes of MLX arrays that exist while `run` works."""
    mx.synchronize()
    mx.clear_cache()
    mx.reset_peak_memory()
    run()
    return mx.get_peak_memory() / GIGA


def process_peak() -> float:
    """The most gigabytes that this process has had in memory so far, mapped files included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIGA


def set_budget(gigabytes: float) -> None:
    """What the pack keeps in memory depends on the room it has, so rows about memory fix that."""
    os.environ["QWENBRIDGE_MEMORY_GB"] = str(gigabytes)


@contextmanager
def budget_of(gigabytes: float) -> Iterator[None]:
    """The same for a while. It may be more than this machine has, for work that takes less than it is allowed."""
    with mock.patch.dict(os.environ), mock.patch("qwenbridge.bridge.machine.physical_memory", lambda: sys.maxsize):
        set_budget(gigabytes)
        yield
