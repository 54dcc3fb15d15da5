"""A linear layer, whatever its number format and its LoRAs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import mlx.core as mx

from .adapters import LoadedBranch
from .matrix import Matrix
from .runtime import Runtime
from .scaled import Scaled, in_float16


@dataclass(frozen=True)
class Linear:
    """[T, inputs] to [T, outputs]. Blocks use the methods that give `Scaled`, which spare passes through memory."""

    matrices: Sequence[Matrix]  # top to bottom; several where the file splits a quantised weight
    bias: mx.array | None
    branches: Sequence[LoadedBranch]
    runtime: Runtime
    dequantize_from: int | None = None  # rows, as in `Plan`

    def __call__(self, x: mx.array) -> mx.array:
        return self.scaled(Scaled(x)).array(x.dtype)

    @property
    def outputs(self) -> int:
        return sum(matrix.shape[0] for matrix in self.matrices)

    def terms(self, x: Scaled) -> tuple[Scaled, Scaled]:
        """The product and the bias, for a kernel that reads the product anyway to add up."""
        assert self.bias is not None
        return replace(self, bias=None).scaled(x), Scaled(self.bias)

    def scaled(self, x: Scaled) -> Scaled:
        return self.split(x, [self.outputs])[0]

    def split(self, x: Scaled, widths: int | Sequence[int]) -> list[Scaled]:
        """The outputs in runs of these widths, or in so many equal ones.

        Each run is a product of its own. Metal's norms would first copy a run that lay among the others.
        """
        widths = [self.outputs // widths] * widths if isinstance(widths, int) else widths
        narrow = self._narrow(x)
        changes = [(branch.first_row, replace(x, values=branch.multiply(x.values))) for branch in self.branches]
        parts = []
        for start, end in pairwise(accumulate(widths, initial=0)):
            y = self._product(narrow, start, end)
            for first_row, change in changes:
                low, high = max(start, first_row), min(end, first_row + change.values.shape[1])
                if low < high:
                    values = change.values[:, low - first_row : high - first_row]
                    if high - low < end - start:
                        values = mx.pad(values, [(0, 0), (low - start, end - high)])
                    y = y.plus(replace(change, values=values))
            parts.append(y if self.bias is None else Scaled(y.array(self.runtime.dtype) + self.bias[start:end]))
        return parts

    def summands(self, *xs: Scaled) -> list[Scaled]:
        """For inputs that stand side by side: one result for each where the format allows, which saves joining them."""
        borders = list(pairwise(accumulate((x.values.shape[1] for x in xs), initial=0)))
        cuts = [self.matrices[0].of_columns(*each) for each in borders]
        if len(self.matrices) > 1 or self.branches or self.bias is not None or not all(cuts):
            return [self.scaled(Scaled(mx.concatenate([x.array(self.runtime.dtype) for x in xs], axis=-1)))]
        return [replace(self, matrices=[cut]).scaled(x) for cut, x in zip(cuts, xs, strict=True) if cut]

    def _narrow(self, x: Scaled) -> Scaled:
        is_too_wide = self.runtime.weight_dtype == mx.float16 != x.values.dtype
        return in_float16(x.array(mx.float32)) if is_too_wide else x

    def _product(self, x: Scaled, start: int, end: int) -> Scaled:
        dequantizes = self.dequantize_from is not None and len(x) >= self.dequantize_from
        products, top = [], 0
        for matrix in self.matrices:
            low, high = max(start - top, 0), min(end - top, matrix.shape[0])
            if low < high:
                products.append(matrix.of_rows(low, high).multiply(x, dequantizes))
            top += matrix.shape[0]
        if len(products) == 1:
            return products[0]
        return Scaled(mx.concatenate([each.array(self.runtime.dtype) for each in products], axis=-1))
