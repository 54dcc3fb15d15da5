"""A ControlNet on the block loop: its blocks run in a hook, each just after the denoiser's block that it adds to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import mlx.core as mx

from .blocks import Blocks
from .runtime import Runtime
from .step import Hook, Place
from .weights import Weights

B = TypeVar("B")
Skip = mx.array | None  # what a block gives to be added. One that only refines the hint gives nothing
_State = tuple[mx.array, Skip]


class ControlBlock(Generic[B]):
    """One of the denoiser's kind, between two projections."""

    def __init__(self, build: Callable[[Weights], B], weights: Weights) -> None:
        self.inner = build(weights)
        self.before, self.after = (
            weights.linear(name) if f"{name}.weight" in weights else None for name in ("before_proj", "after_proj")
        )


def control_blocks(weights: Weights, name: str, count: int, build: Callable[[Weights], B]) -> Blocks[ControlBlock[B]]:
    return weights.blocks(name, count, partial(ControlBlock, build)).loaded()


@dataclass
class Stream:
    """A ControlNet's own hidden states during one pass. They go on from one of its stacks to the next."""

    states: mx.array

    def skips(
        self, blocks: Blocks[ControlBlock[B]], x: mx.array, call: Callable[[B, mx.array], mx.array]
    ) -> Iterator[Skip]:
        """Each block runs when its skip is asked for. `x` is what goes into the denoiser's stack."""

        def through(block: ControlBlock[B], state: _State, _: Place) -> _State:
            states = call(block.inner, state[0] if block.before is None else block.before(state[0]) + x)
            return states, None if block.after is None else block.after(states)

        start: _State = self.states, None
        for states, skip in blocks.states(start, through):
            self.states = states
            yield skip


@dataclass(frozen=True)
class AddsSkips(Hook):
    skips: Iterator[Skip]
    spacing: int  # in the denoiser's blocks
    add: Callable[[Any, mx.array, Place], Any]  # a skip to the state of that stack
    runtime: Runtime

    def after_block(self, state: Any, place: Place) -> Any:
        if place.number % self.spacing:
            return state
        self.runtime.evaluate(state)  # or the two blocks' intermediate results would be held at once
        skip = next(self.skips, None)
        return state if skip is None else self.add(state, skip, place)
