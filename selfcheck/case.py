"""One row of the table: what it compares, and how far the two may differ."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.memory import Plan
from ..engine.runtime import Runtime
from ..engine.step import Floats
from ..engine.weights import Weights

PRECISIONS = ("bfloat16", "float16", "float32")
FLOAT32 = ("float32",)

# The most that one rounding changes a number by. float32's own is 2 ** -24, but there the roundings inside a sum count
# too, and a sum of 4096 terms has the square root of that, 2 ** 6, times the error.
_ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-18}
_TF32_ROUNDING = 2**-10  # where the bits past the tenth are cut off

# How many roundings lie between an input and a result, at most. A product has those of its input, rotation, scales,
# offsets, weights, partial sums and factor. A small model has a few blocks of about forty.
IN_A_LAYER, IN_A_MODEL = 16, 160
_RUN = 128  # numbers that are judged together: enough to average their roundings, and few enough to show one bad row

Results = Sequence[Floats]
AS_STORED = Plan()


@dataclass(frozen=True)
class Workspace:
    folder: Path  # empty, and removed after the case
    poll: Callable[[], None]  # cancels by raising

    def runtime(self, precision: str) -> Runtime:
        return Runtime(precision, self.poll)

    def weights(self, checkpoint: Checkpoint[Any], precision: str, plan: Plan = AS_STORED) -> Weights:
        return Weights(checkpoint, replace(plan, precision=precision), self.runtime(precision))


class Comparison(NamedTuple):
    expected: Results
    compute: Callable[[str], Results]  # in a precision, on the default device


@dataclass(frozen=True)
class Case:
    title: str
    prepare: Callable[[Workspace], Comparison]  # is called with the CPU as the default device
    roundings: int = IN_A_LAYER
    precisions: tuple[str, ...] = PRECISIONS
    loss: float = 0  # an error that no precision avoids, such as quantising's

    def limit(self, precision: str, has_tf32: bool) -> float:
        """Independent errors add up as the square root of their number. The 2 is for the worst of many runs."""
        rounding = _TF32_ROUNDING if has_tf32 and precision == "float32" else _ROUNDING[precision]
        return 2 * (rounding * math.sqrt(self.roundings) + self.loss)


def worst_error(found: Results, expected: Results) -> float:
    """The relative error of the worst run of numbers. It is NaN if any number is not finite."""
    return float(np.max([_error(*pair) for pair in zip(found, expected, strict=True)]))


def _error(found: Floats, expected: Floats) -> float:
    if found.shape != expected.shape:
        raise ValueError(f"the result has the shape {found.shape}, not {expected.shape}")
    if not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return math.nan
    if not expected.any():
        raise ValueError("the reference is all zeros, as it is for a download that is not finished")
    exact = expected.astype(np.float64).ravel()
    starts = np.arange(0, max(len(exact) - _RUN, 0) + 1, _RUN)
    errors, sizes = (np.add.reduceat(each**2, starts) for each in (found.ravel() - exact, exact))
    # A run that happens to be small has the roundings of the larger numbers that it was made from.
    return math.sqrt((errors / np.maximum(sizes, sizes.mean())).max())
