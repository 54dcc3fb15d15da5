"""Z-Image's Fun ControlNet Union. It sees the picture's tokens alone, without the caption or any pad."""

from collections.abc import Iterator

import mlx.core as mx

from ...engine.control import AddsSkips, Skip, Stream, control_blocks
from ...engine.memo import Memo
from ...engine.rope import Rope
from ...engine.step import Floats, Hook, Place
from ...engine.weights import Weights
from .control_tensors import EMBEDDER, EMPTY_IF_UNTRAINED, LAYERS, REFINER, ZImageControl
from .denoiser import Block, patches_of


class Model:
    def __init__(self, weights: Weights) -> None:
        self.architecture: ZImageControl = weights.checkpoint.architecture
        self.runtime, self.embedder = weights.runtime, weights.linear(EMBEDDER)
        is_empty = self.architecture.may_have_empty_refiner and not weights.streamed().tensor(EMPTY_IF_UNTRAINED).any()
        self.refiner = None if is_empty else control_blocks(weights, REFINER, self.architecture.refiner_depth, Block)
        self.layers = control_blocks(weights, LAYERS, self.architecture.depth, Block)
        self.memo = Memo()

    def begin(self, hint: Floats, strength: float, rope: Rope, time: mx.array) -> "Steering":
        return Steering(self, Stream(self.embedder(patches_of(self.runtime.array(hint)))), strength, rope, time)


class Steering:
    """For one pass: a hook for the denoiser's refiner, and then one for its layers. Each takes that stack's input."""

    def __init__(self, model: Model, stream: Stream, strength: float, rope: Rope, time: mx.array) -> None:
        self.model, self.stream, self.strength = model, stream, strength
        self.tokens = len(stream.states)
        self._call = lambda block, states: block(states, rope[: len(states)], time)

    def of_refiner(self, picture: mx.array) -> Hook:
        refiner = self.model.refiner
        skips = self.stream.skips(self.model.layers if refiner is None else refiner, picture[: self.tokens], self._call)
        return self._hook(_first_two_of_all(skips) if refiner is None else skips, spacing=1, start=0)

    def of_layers(self, picture: mx.array, depth: int, start: int) -> Hook:
        """`start` is where the picture lies among the tokens of those `depth` blocks."""
        skips = self.stream.skips(self.model.layers, picture[: self.tokens], self._call)
        return self._hook(skips, self.model.architecture.spacing(depth), start)

    def _hook(self, skips: Iterator[Skip], spacing: int, start: int) -> Hook:
        def add(x: mx.array, skip: mx.array, place: Place) -> mx.array:
            first = 0 if place.is_last else start  # the last block gives the picture alone
            end = first + len(skip)
            return mx.concatenate([x[:first], x[first:end] + self.strength * skip, x[end:]])

        return AddsSkips(skips, spacing, add, self.model.runtime)


def _first_two_of_all(skips: Iterator[Skip]) -> Iterator[Skip]:
    """The hint goes on through the other blocks too, though nothing takes what they give."""
    yield next(skips)
    second = next(skips)
    for _ in skips:
        pass
    yield second
