"""Results that do not change from step to step, found again by the content of what they were made from."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

T = TypeVar("T")

CAPACITY = 16  # of each kind; more than the conditionings of any run, short of one that changes them every step


@dataclass(eq=False)
class _Entry:
    kind: str
    key: Any
    value: Any
    lasting: bool
    in_use: bool = True  # asked for during this run


class Memo:
    """Keys are numbers, numpy arrays and tuples of them. Each model has its own, so new patches start afresh."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def get(self, kind: str, key: Any, compute: Callable[[], T], lasting: bool = False) -> T:
        """What `compute` gave for an equal key. `lasting` results are worth keeping for the next run."""
        for entry in self._entries:
            if entry.kind == kind and _same(entry.key, key):
                entry.in_use = True
                value: T = entry.value
                return value
        # The last run's results go first, so that they never add to this run's peak.
        staying = [entry for entry in self._entries if entry.kind == kind and entry.in_use][1 - CAPACITY :]
        self._entries = [entry for entry in self._entries if entry.kind != kind] + staying
        value = compute()
        self._entries.append(_Entry(kind, deepcopy(key), value, lasting))
        return value

    def forget(self, kind: str) -> None:
        self._entries = [entry for entry in self._entries if entry.kind != kind]

    def end_run(self, room: float) -> None:
        """Keep this run's lasting results if they fit in `room` bytes, and nothing else."""
        self._entries = [entry for entry in self._entries if entry.lasting and entry.in_use]
        if self.nbytes > room:
            self._entries = []
        for entry in self._entries:
            entry.in_use = False

    @property
    def nbytes(self) -> int:
        return sum(array_bytes(entry.value) for entry in self._entries)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(np.array_equal(a, b))


def array_bytes(value: Any) -> int:
    """Bytes of the MLX arrays in `value`, through tuples, lists, dicts and dataclasses."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return sum(map(array_bytes, value))
    return int(value.nbytes) if isinstance(value, mx.array) else 0
