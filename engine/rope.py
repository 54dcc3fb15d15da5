"""Rotary positions. Angles are element-wise products on the host: as a matmul, some Macs would round them to TF32."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .runtime import Runtime


@dataclass(frozen=True)
class Rope:
    """Turns pairs of values in [1, heads, T, head width]."""

    cos: mx.array  # [T, head width / 2]
    sin: mx.array
    adjacent: bool  # pairs are neighbours, as in the denoisers; else j and j + head width / 2, as in Qwen

    @classmethod
    def of(cls, angles: NDArray[Any], runtime: Runtime, adjacent: bool) -> "Rope":
        cos, sin = (runtime.array(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin))
        runtime.settle(cos, sin)
        return cls(cos, sin, adjacent)

    def __getitem__(self, rows: slice) -> "Rope":
        return Rope(self.cos[rows], self.sin[rows], self.adjacent)

    def __call__(self, x: mx.array) -> mx.array:
        a, b = (x[..., 0::2], x[..., 1::2]) if self.adjacent else mx.split(x, 2, axis=-1)
        turned = [a * self.cos - b * self.sin, a * self.sin + b * self.cos]
        return mx.stack(turned, axis=-1).flatten(-2) if self.adjacent else mx.concatenate(turned, axis=-1)


def frequencies(width: int, theta: float) -> NDArray[np.float64]:
    return theta ** -(np.arange(0, width, 2) / width)


def frequencies_float32(width: int, theta: float) -> NDArray[np.float32]:
    """Rounded as in Qwen's own code. At HiDream-O1's positions, past 4096, the last bit shows."""
    return 1 / (theta ** (np.arange(0, width, 2) / width)).astype(np.float32)


def axial_rope(positions: NDArray[Any], axes: Sequence[int], theta: float, runtime: Runtime) -> Rope:
    """For the denoisers: `positions` is [T, axes], and each axis turns its own run of values."""
    angles = [positions[:, axis, None] * frequencies(width, theta) for axis, width in enumerate(axes)]
    return Rope.of(np.concatenate(angles, axis=1), runtime, adjacent=True)


def grid(first: int, rows: int, columns: int) -> NDArray[np.int64]:
    """[rows * columns, 3] positions (first, row, column), row by row."""
    return np.indices((1, rows, columns)).reshape(3, -1).T + np.array([first, 0, 0])
