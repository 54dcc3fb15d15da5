"""Every block's shifts, scales and gates, for all of a run's sigmas from one reading of their weights."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

import mlx.core as mx

from ...engine.memo import Memo
from ...engine.step import Floats, Step
from ...engine.weights import Weights
from ...notices import warn
from .tensors import ATTENTION, BLOCKS, SIGMAS_AT_ONCE

_ROUNDING = 1e-6  # of a sigma that a sampler has taken through its logarithm

Modulation = list[mx.array]  # shift, scale and gate, for attention and then for the MLP
Table = list[dict[str, mx.array]]  # by block and stream, [sigmas, 6 * width]


def in_row(values: mx.array, row: int) -> Modulation:
    """By slices, since an index would be a gather, which copies."""
    return list(mx.split(values[row:][:1].squeeze(0), 6))


class Modulations:
    def __init__(self, weights: Weights, embed: Callable[[float], mx.array], memo: Memo) -> None:
        """`embed` gives the layers' input for a sigma, [1, width]."""
        self.weights, self.embed, self.memo = weights.streamed(), embed, memo

    def at(self, step: Step[Floats]) -> tuple[Table, int]:
        """A table whose last row is for sigma 0, and the row for the step's sigma.

        Which sigmas share a product depends on the schedule alone, so nothing that ran before changes a bit.
        """
        known = tuple(dict.fromkeys(step.schedule[:-1]))
        sigma = min(known, key=lambda each: abs(each - step.sigma), default=math.inf)
        if is_known := abs(sigma - step.sigma) < _ROUNDING:
            part, row = divmod(known.index(sigma), SIGMAS_AT_ONCE)
            kind, sigmas = "modulations", known[part * SIGMAS_AT_ONCE :][:SIGMAS_AT_ONCE]
        else:
            kind, sigmas, row = "modulations between", (step.sigma,), 0
        if known and step.next_sigma is None:
            warn(
                "This sampler asks for sigmas between those of its schedule, and for each a third of the model is "
                "read from the disk again. Samplers such as euler, dpmpp_2m and res_multistep read it once."
            )
        self.memo.forget_on_change(kind, sigmas)
        return self.memo.get(kind, sigmas, partial(self._table, (*sigmas, 0)), lasting=is_known), row

    def _table(self, sigmas: Sequence[float]) -> Table:
        times = mx.concatenate(list(map(self.embed, sigmas)))

        def of(module: str) -> mx.array:
            start, layer = perf_counter(), self.weights.linear(module)
            if self.weights.store is not None:
                self.weights.store.waited_seconds += perf_counter() - start
            values = layer(times)
            self.weights.runtime.evaluate(values)  # so that nothing holds on to the weight
            return values

        depth = self.weights.checkpoint.architecture.depth
        return [{stream: of(f"{BLOCKS}.{number}.{stream}_mod.1") for stream in ATTENTION} for number in range(depth)]
