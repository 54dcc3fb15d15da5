"""Rotary positions. Angles are element-wise products in numpy: as a matmul, some Macs would round them to TF32."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .runtime import fused


@fused
def _turned(a: mx.array, a_turned: mx.array, b: mx.array, b_turned: mx.array) -> mx.array:
    return (a * a_turned + b * b_turned).astype(a.dtype)


@dataclass(frozen=True)
class Rope:
    """Turns pairs of values in [1, heads, T, head width]. The arithmetic is float32, but only inside the kernel."""

    # Where the pairs (1, 0) and (0, 1) go: [T, head width / 2, 2] each, or [T, 2, head width / 2].
    first: mx.array
    second: mx.array
    pair_axis: int

    @classmethod
    def of(cls, angles: NDArray[Any], adjacent: bool) -> "Rope":
        """Pairs are `adjacent` values, as in the denoisers, or else j and j + head width / 2, as in Qwen."""
        cos, sin = (wave(angles).astype(np.float32) for wave in (np.cos, np.sin))
        axis = -1 if adjacent else -2
        return cls(mx.array(np.stack([cos, sin], axis)), mx.array(np.stack([-sin, cos], axis)), axis)

    def __getitem__(self, tokens: slice) -> "Rope":
        return Rope(self.first[tokens], self.second[tokens], self.pair_axis)

    def __call__(self, x: mx.array) -> mx.array:
        a, b = mx.split(mx.unflatten(x, -1, self.first.shape[1:]), 2, self.pair_axis)
        return _turned(a, self.first, b, self.second).flatten(-2)


def frequencies(width: int, theta: float) -> NDArray[np.float64]:
    return theta ** -(np.arange(0, width, 2) / width)


def frequencies_float32(width: int, theta: float) -> NDArray[np.float32]:
    """Rounded as in Qwen's own code. At positions past 4096 the last bit shows."""
    return np.reciprocal((theta ** (np.arange(0, width, 2) / width)).astype(np.float32))


def axial_rope(positions: NDArray[Any], axes: Sequence[int], theta: float) -> Rope:
    """For the denoisers: `positions` is [T, axes], and each axis turns its own run of values."""
    angles = [positions[:, axis, None] * frequencies(width, theta) for axis, width in enumerate(axes)]
    return Rope.of(np.concatenate(angles, axis=1), adjacent=True)


def grid(first: int, rows: int, columns: int) -> NDArray[np.int64]:
    """[rows * columns, 3] positions (first, row, column), row by row."""
    return np.indices((1, rows, columns)).reshape(3, -1).T + np.array([first, 0, 0])
