"""Counts the work in a lazy MLX graph without running any of it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx

Shape = tuple[int, ...]


class Array(NamedTuple):
    name: str
    shape: Shape
    dtype: mx.Dtype


class Primitive(NamedTuple):
    name: str
    arrays: list[Array]  # its inputs
    results: list[Array]
    arguments: list[Any]
    is_of_constant: bool  # no primitive makes its first input

    @property
    def output(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> mx.Dtype:
        return self.results[0].dtype

    @property
    def flops(self) -> int:
        """Two for each multiply-add of a product. Element-wise work counts as none."""
        if self.name in ("Matmul", "AddMM", "QuantizedMatmul"):
            return 2 * math.prod(self.output) * self.arrays[0].shape[-1]
        if self.name == "Convolution":
            return 2 * math.prod(self.output) * math.prod(self.arrays[1].shape[1:])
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
    return mx.broadcast_to(mx.array([0] if shape else 0, dtype), shape)


def primitives(outputs: Sequence[mx.array], with_ends: bool = False) -> list[Primitive]:
    """All that evaluating `outputs` would run. The same operation on the same arrays is listed once.

    `with_ends` adds a `StopGradient` for each output, in their order, that reads it.
    """
    found: list[Primitive] = []
    made: set[str] = set()
    ends: list[Array] = []

    def note(item: dict[str, Any]) -> None:
        if item["type"] == "outputs":
            ends.extend(Array(*each) for each in item["outputs"])
        elif item["type"] == "primitive":
            arrays, results = ([Array(*each) for each in item[side]] for side in ("inputs", "outputs"))
            is_of_constant = bool(arrays) and arrays[0].name not in made
            found.append(Primitive(item["name"], arrays, results, item["arguments"], is_of_constant))
            made.update(each.name for each in results)

    # Exporting swaps each output for a copy of its graph, which would then share nothing with later work.
    mx.export_function(note, lambda: [mx.stop_gradient(output) for output in outputs])
    marks = [Primitive("StopGradient", [end], [end._replace(name=f"{end.name} end")], [], False) for end in ends]
    return [each for each in found if with_ends or each.name != "StopGradient"] + marks * with_ends


def flops(outputs: Sequence[mx.array]) -> int:
    return sum(primitive.flops for primitive in primitives(outputs))
