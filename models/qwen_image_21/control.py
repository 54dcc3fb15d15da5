"""Qwen-Image 2.1's Fun ControlNet Union. Like the denoiser, it takes the prefix once and the target at each step."""

from collections.abc import Callable
from itertools import count

import mlx.core as mx

from ...engine.control import AddsSkips, Stream, control_blocks
from ...engine.memo import Memo
from ...engine.step import Floats, Hook
from ...engine.weights import Weights
from .control_tensors import BLOCKS, EMBEDDER, QwenImage21Control
from .denoiser import Block

Call = Callable[[Block, mx.array], mx.array]

_serials = count()


class Model:
    def __init__(self, weights: Weights) -> None:
        self.architecture: QwenImage21Control = weights.checkpoint.architecture
        self.runtime, self.embedder = weights.runtime, weights.linear(EMBEDDER)
        self.blocks = control_blocks(weights, BLOCKS, self.architecture.depth, Block)
        self.serial = next(_serials)  # stands for these weights in the key of a prefix that they have changed
        self.memo = Memo()

    def of_prefix(self, x: mx.array, strength: float, depth: int, call: Call) -> Hook:
        """The hint has no part in it. `x` goes into the denoiser's `depth` blocks, whose states are `Recorded`."""
        skips = Stream(mx.zeros_like(x)).skips(self.blocks, x, call)
        spacing = self.architecture.spacing(depth)
        return AddsSkips(skips, spacing, lambda state, skip, _: (state[0] + strength * skip, state[1]), self.runtime)

    def of_target(self, x: mx.array, hint: Floats, strength: float, depth: int, call: Call) -> Hook:
        skips = Stream(self.embedder(self.runtime.array(hint).flatten(1).T)).skips(self.blocks, x, call)
        return AddsSkips(skips, self.architecture.spacing(depth), lambda x, skip, _: x + strength * skip, self.runtime)
