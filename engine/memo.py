"""Results that do not change from step to step, found again by the content of what they were made from."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

T = TypeVar("T")

CAPACITY = 16  # of each kind; more than the conditionings of any run, short of one that changes them every step


@dataclass(eq=False)
class _Result:
    kind: str
    key: Any
    value: Any
    lasting: bool
    in_use: bool = True  # asked for during this run


class Memo:
    """Keys are numbers, numpy arrays and tuples of them. Each model has its own, so new patches start afresh."""

    def __init__(self) -> None:
        self._results: list[_Result] = []
        self._circumstances: dict[str, Any] = {}

    def get(self, kind: str, key: Any, compute: Callable[[], T], lasting: bool = False) -> T:
        """What `compute` gave for an equal key. `lasting` results are worth keeping for the next run."""
        for result in self._results:
            if result.kind == kind and _same(result.key, key):
                result.in_use = True
                value: T = result.value
                return value
        # Before computing, drop the results of this kind that only the last run asked for. Their prompt has been
        # replaced, and holding them beside the new one would raise the peak. Of the others, the newest stay.
        in_use = [result for result in self._results if result.kind == kind and result.in_use]
        staying = in_use[-(CAPACITY - 1) :]
        self._results = [result for result in self._results if result.kind != kind] + staying
        value = compute()
        self._results.append(_Result(kind, deepcopy(key), value, lasting))
        return value

    def forget(self, kind: str) -> None:
        self._results = [result for result in self._results if result.kind != kind]

    def for_step(self, time: Any, kind: str, key: Any, compute: Callable[[], T]) -> T:
        """The same for what only one step's passes share."""
        self.forget_on_change(kind, time)
        return self.get(kind, key, compute)

    def forget_on_change(self, kind: str, circumstances: Any) -> None:
        """Drop all of that kind, unless the circumstances are those of the last call."""
        if self._circumstances.get(kind, circumstances) != circumstances:
            self.forget(kind)
        self._circumstances[kind] = circumstances

    def end_run(self, room: float) -> None:
        """Keep this run's lasting results if they fit in `room` bytes, and nothing else."""
        self._results = [result for result in self._results if result.lasting and result.in_use]
        if self.nbytes > room:
            self._results = []
        for result in self._results:
            result.in_use = False

    @property
    def nbytes(self) -> int:
        return sum(array_bytes(result.value) for result in self._results)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(np.array_equal(a, b))


def arrays_in(value: Any) -> Iterator[mx.array]:
    """Through tuples, lists, dicts and dataclasses."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for each in value:
            yield from arrays_in(each)
    elif isinstance(value, mx.array):
        yield value


def array_bytes(value: Any) -> int:
    return sum(array.nbytes for array in arrays_in(value))
