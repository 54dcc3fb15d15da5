"""Whole feature maps, held as strips that are let go as they are read, so that a layer's output replaces its input.

This is for norms that need the whole picture's statistics before any row can go on, which `strips.py` cannot give.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .runtime import Runtime


class Map:
    """Strips of [rows, width, channels], top to bottom, and the statistics of all that were ever added."""

    def __init__(self, strips: Iterable[mx.array], runtime: Runtime) -> None:
        self._strips: deque[mx.array] = deque()
        self.height = 0
        sums = []
        for strip in strips:
            # Only one row is summed in float32, and about its own mean, so a large offset costs no digits.
            mean = strip.mean(axis=1, keepdims=True)
            variance = mx.square(strip - mean).mean(axis=1, keepdims=True)
            runtime.evaluate(strip, mean, variance)
            means = np.array(mean, np.float64)
            sums.append([means.sum(axis=(0, 1)), (np.array(variance) + means**2).sum(axis=(0, 1))])
            self._strips.append(strip)
            self.height += len(strip)
        _, self.width, self.channels = self._strips[0].shape
        self._moments = np.sum(sums, axis=0) / self.height

    def statistics(self, groups: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """For each channel, the mean and the variance of its group over the whole map."""
        mean, square = self._moments.reshape(2, groups, -1).mean(axis=-1).repeat(self.channels // groups, axis=-1)
        with np.errstate(invalid="ignore"):  # a damaged file's infinities show in the result
            return mean, np.maximum(square - mean**2, 0)

    def drain(self, rows: int) -> Iterator[mx.array]:
        """Strips of `rows`, the last of what is left. The map keeps none of them."""
        while self._strips:
            pieces, missing = [], rows
            while missing and self._strips:
                pieces.append(self._strips.popleft())
                if len(pieces[-1]) > missing:
                    self._strips.appendleft(pieces[-1][missing:])
                    pieces[-1] = mx.contiguous(pieces[-1][:missing])  # a slice would keep the whole strip alive
                missing -= len(pieces[-1])
            yield mx.contiguous(mx.concatenate(pieces))


def windows(strips: Iterable[mx.array], stride: int) -> Iterator[mx.array]:
    """Each strip between its neighbours' nearest rows, or zeros. With stride 2 there is none above."""
    strips = iter(strips)
    strip: mx.array | None = next(strips)
    assert strip is not None
    above = zeros = mx.zeros((1, *strip.shape[1:]), strip.dtype)
    while strip is not None:
        following = next(strips, None)
        below = zeros if following is None else following[:1]
        yield mx.concatenate([above, strip, below] if stride == 1 else [strip, below])
        above, strip = strip[-1:], following
