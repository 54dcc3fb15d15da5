"""Counts the work in a lazy MLX graph without running any of it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx

Shape = tuple[int, ...]


class Primitive(NamedTuple):
    name: str
    inputs: list[Shape]
    output: Shape
    dtype: mx.Dtype

    @property
    def flops(self) -> int:
        """Two for each multiply-add of a product. Element-wise work counts as none."""
        if self.name in ("Matmul", "AddMM", "QuantizedMatmul"):
            return 2 * math.prod(self.output) * self.inputs[0][-1]
        if self.name == "Convolution":
            return 2 * math.prod(self.output) * math.prod(self.inputs[1][1:])
        return 0


@contextmanager
def unfused() -> Iterator[None]:
    """Graphs built inside are the same on every machine: attention is two products, and nothing is compiled."""
    mx.disable_compile()
    try:
        # MLX cannot export `contiguous`, which only changes where an array lies.
        with mx.stream(mx.cpu), mock.patch.object(mx, "contiguous", lambda array: array):
            yield
    finally:
        mx.enable_compile()


def placeholder(shape: Sequence[int], dtype: mx.Dtype = mx.bfloat16) -> mx.array:
    """An array that takes no memory and equals no other, so that work on two of them is never merged."""
    return mx.broadcast_to(mx.array([0], dtype), shape)


def primitives(outputs: Sequence[mx.array]) -> list[Primitive]:
    """All that evaluating `outputs` would run. The same operation on the same arrays is listed once."""
    found = []

    def note(item: dict[str, Any]) -> None:
        if item["type"] == "primitive":
            _, shape, dtype = item["outputs"][0]
            found.append(Primitive(item["name"], [each[1] for each in item["inputs"]], shape, dtype))

    # Exporting swaps each output for a copy of its graph, which would then share nothing with later work.
    mx.export_function(note, lambda: [mx.stop_gradient(output) for output in outputs])
    return [primitive for primitive in found if primitive.name != "StopGradient"]


def flops(outputs: Sequence[mx.array]) -> int:
    return sum(primitive.flops for primitive in primitives(outputs))
