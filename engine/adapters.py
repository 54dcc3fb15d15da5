"""Changes to a checkpoint's weights, such as LoRAs, in the forms that the engine applies."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .step import Floats

Rows = NDArray[np.int64] | None  # which rows of a tensor are given; None for all


@dataclass(frozen=True)
class Branch:
    """Adds `first @ second` to some rows of a weight, or their Kronecker product, without ever forming it.

    The weight itself stays untouched, so a weak change is not lost to rounding or quantisation.
    """

    first: Floats
    second: Floats
    kronecker: bool = False
    first_row: int = 0


@dataclass(frozen=True)
class Patch:
    """What happens to one tensor: `rewrite` makes it anew in float32, unquantised; then the branches add to it."""

    branches: tuple[Branch, ...] = ()
    rewrite: Callable[[Floats, Rows], Floats] | None = None


@dataclass(frozen=True)
class LoadedBranch:
    first: mx.array
    second: mx.array
    kronecker: bool
    first_row: int

    @classmethod
    def of(cls, branch: Branch, dtype: mx.Dtype) -> "LoadedBranch":
        first, second = (mx.array(factor).astype(dtype) for factor in (branch.first, branch.second))
        return cls(first, second, branch.kronecker, branch.first_row)

    def multiply(self, x: mx.array) -> mx.array:
        """What it adds to the outputs from `first_row` on, for `x` [T, inputs]."""
        if self.kronecker:
            blocks = x.reshape(len(x), self.first.shape[1], self.second.shape[1])
            return (self.first @ (blocks @ self.second.T)).flatten(1)
        return x @ self.second.T @ self.first.T
