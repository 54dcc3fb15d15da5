"""Where an array's numbers lie in memory, and which operations only change that description."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

from .graph import Shape

_RESHAPES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims"}
VIEWS = {*_RESHAPES, "Broadcast", "Depends", "Slice", "Split", "StopGradient", "Transpose", "View"}


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # in numbers
    item_size: int

    @classmethod
    def dense(cls, shape: Shape, item_size: int) -> "Layout":
        return cls(shape, tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1][: len(shape)], item_size)

    @property
    def axes(self) -> list[tuple[int, int]]:
        """Length and stride of those with more than one number."""
        return [(length, stride) for length, stride in zip(self.shape, self.strides, strict=True) if length > 1]

    @property
    def nbytes(self) -> int:
        """Of its distinct numbers."""
        return self.item_size * math.prod(length for length, stride in self.axes if stride) * (0 not in self.shape)

    @property
    def dense_bytes(self) -> int:
        return self.item_size * math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        return self.axes == Layout.dense(self.shape, 0).axes

    @property
    def is_gapless(self) -> bool:
        """Row-major in some order of its axes."""
        lengths, strides = zip((1, 0), *sorted(self.axes, key=lambda axis: -axis[1]), strict=True)
        return Layout(lengths, strides, 0).is_row_major


def viewed(operation: str, arguments: Sequence[Any], source: Layout, result: Layout) -> Layout | None:
    """`result` as a view of `source`. None where it has to be a copy."""
    strides: Sequence[int] | None = source.strides
    if operation in _RESHAPES:
        strides = _reshaped(source, result.shape)
    elif operation == "Transpose":
        strides = [source.strides[axis] for axis in arguments[0]]
    elif operation == "Slice":
        strides = list(map(mul, source.strides, arguments[2]))
    elif operation == "Broadcast":
        kept = [stride * (length > 1) for length, stride in zip(source.shape, source.strides, strict=True)]
        strides = [0] * (len(result.shape) - len(kept)) + kept
    elif operation == "View" and source.item_size != result.item_size:
        strides = result.strides if source.is_row_major else None
    return None if strides is None else result._replace(strides=tuple(strides))


def _reshaped(source: Layout, shape: Shape) -> list[int] | None:
    """Neighbouring axes with no gap between them form a run. Each new axis must lie within one run."""
    runs: list[tuple[int, int]] = []
    for length, stride in source.axes:
        outer = runs.pop()[0] if runs and runs[-1][1] == length * stride else 1
        runs.append((outer * length, stride))
    strides = []
    for length in shape:
        if length <= 1:
            strides.append(1)
            continue
        left, stride = runs.pop(0) if runs else (length, 1)
        if left % length:
            return None
        strides.append(left // length * stride)
        if left > length:
            runs.insert(0, (left // length, stride))
    return strides
