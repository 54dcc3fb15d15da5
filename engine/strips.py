"""Runs convolutions down a picture strip by strip, with the same result as on the whole and no row done twice.

Strips are [rows, width, channels]. A 3 x 3 convolution cannot finish a strip's last row before the next strip comes,
so it keeps the rows that it still needs, and its output runs one row behind its input.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import mlx.core as mx

from ..checkpoints.architecture import MIN_STRIP_ROWS
from .runtime import Runtime


class Halos:
    """The rows at a strip's lower edge that each layer of a run carries over to the next strip."""

    def __init__(self, runtime: Runtime) -> None:
        self.at_bottom = False
        self._runtime = runtime
        self._carried: dict[object, mx.array] = {}

    def window(self, layer: object, x: mx.array, stride: int) -> mx.array:
        """`x` with the rows above it, for a kernel three rows high. Stride 2 pads only below the picture."""
        zeros = mx.zeros_like(x[:1])
        above = self._carried.get(layer, zeros if stride == 1 else zeros[:0])
        x = mx.concatenate([above, x, zeros] if self.at_bottom else [above, x])
        self._carry(layer, x[(len(x) - 3) // stride * stride + stride :])
        return x

    def add(self, layer: object, x: mx.array, shortcut: mx.array) -> mx.array:
        """`x` plus the matching rows of a shortcut, which runs ahead of it."""
        if layer in self._carried:
            shortcut = mx.concatenate([self._carried[layer], shortcut])
        self._carry(layer, shortcut[len(x) :])
        return x + shortcut[: len(x)]

    def _carry(self, layer: object, rows: mx.array) -> None:
        self._carried[layer] = mx.contiguous(rows)  # a slice would keep the whole strip alive

    def evaluate(self, x: mx.array) -> mx.array:
        self._runtime.evaluate(x, list(self._carried.values()))
        return x


StripLayer = Callable[[mx.array, Halos], mx.array]


def run(layers: Sequence[StripLayer], strips: Iterable[mx.array], rows: int, runtime: Runtime) -> Iterator[mx.array]:
    """The strips after `layers`, which may fall up to seven rows behind in all. They get about `rows` at a time."""
    halos = Halos(runtime)
    for x, is_last in _regroup(strips, max(MIN_STRIP_ROWS, rows // 2 * 2)):
        halos.at_bottom = is_last
        yield apply(layers, x, halos)


def apply(layers: Sequence[StripLayer], x: mx.array, halos: Halos) -> mx.array:
    for layer in layers:
        x = halos.evaluate(layer(x, halos))
    return x


def _regroup(strips: Iterable[mx.array], rows: int) -> Iterator[tuple[mx.array, bool]]:
    """Strips of exactly `rows` but for the last, and whether each is the last."""
    strips = iter(strips)
    waiting = next(strips)
    while True:
        while len(waiting) > rows:
            yield waiting[:rows], False
            waiting = waiting[rows:]
        if (strip := next(strips, None)) is None:
            yield waiting, True
            return
        waiting = mx.concatenate([waiting, strip])
