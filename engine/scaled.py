"""Activations with a factor that is still to be applied, and the kernels that apply it on their way.

A pass through memory only to multiply would cost as much as a norm. So the factor of an fp8 weight, and the ones that
keep float16 in range, travel beside the numbers until a kernel that reads those anyway takes them along.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx

from .runtime import fused

# float16 ends at 65,504, and some released denoisers pass 100,000. A product's input is this many times smaller than
# a norm's output, or than 1 at its largest. That gives a row about unit length, and leaves room for results of 2e6.
HEADROOM = 32.0


@fused
def _times(x: mx.array, scale: mx.array, dtype: str) -> mx.array:
    return (x * scale).astype(getattr(mx, dtype))


@fused
def _plus(x: mx.array, change: mx.array, scale: mx.array) -> mx.array:
    return (x + change * scale).astype(x.dtype)


@fused
def _magnitudes(x: mx.array) -> mx.array:
    return mx.abs(x).astype(mx.bfloat16)


def times(x: mx.array, scale: mx.array | float, dtype: mx.Dtype) -> mx.array:
    """In float32, but only inside the kernel."""
    return _times(x, mx.array(scale) if isinstance(scale, float) else scale, str(dtype).rpartition(".")[2])


@dataclass(frozen=True, eq=False)
class Scaled:
    """[T, width] numbers that are `values` * `factor` * `row_factors`."""

    values: mx.array
    factor: float = 1.0  # above 0
    row_factors: mx.array | None = None  # [T, 1], in float32
    # By the length of the runs, for all the rotated weights that read this input.
    rotated: dict[int, mx.array] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Scaled":
        if rows.indices(len(self)) == (0, len(self), 1):
            return self
        return Scaled(self.values[rows], self.factor, None if self.row_factors is None else self.row_factors[rows])

    @property
    def scale(self) -> mx.array:
        """Both factors in one float32 array, which makes the kernel that takes it compute in float32."""
        return mx.array(self.factor) if self.row_factors is None else self.row_factors * self.factor

    def array(self, dtype: mx.Dtype) -> mx.array:
        is_plain = self.factor == 1 and self.row_factors is None
        return self.values.astype(dtype) if is_plain else times(self.values, self.scale, dtype)

    def uniform(self) -> "Scaled":
        """With one factor for all rows, as an operation across rows needs."""
        return self if self.row_factors is None else Scaled(self.array(mx.float32))

    def plus(self, change: "Scaled") -> "Scaled":
        return replace(self, values=_plus(self.values, change.values, change.scale / self.scale))

    def added_to(self, x: mx.array) -> mx.array:
        return _plus(x, self.values, self.scale)

    def normed(self, weight: mx.array | None, eps: float) -> mx.array:
        """RMSNorm over runs as long as `weight`, or else over rows. It undoes the factor, except beside `eps`."""
        x = self.uniform()
        if weight is None:
            return mx.fast.rms_norm(x.values, None, eps / x.factor**2)
        runs = mx.unflatten(x.values, -1, (-1, len(weight)))
        return mx.fast.rms_norm(runs, weight.astype(runs.dtype), eps / x.factor**2).flatten(-2)


def joined(parts: Sequence[Scaled]) -> Scaled:
    """One below the other, with the factor of the last."""
    *others, last = (part.uniform() for part in parts)
    values = [replace(each, factor=each.factor / last.factor).array(last.values.dtype) for each in others]
    return Scaled(mx.concatenate([*values, last.values]), last.factor)


def from_norm(x: mx.array, dtype: mx.Dtype) -> Scaled:
    """A norm's output as the input of products in `dtype`. Its size is known, so no pass has to measure it."""
    return Scaled(times(x, 1 / HEADROOM, dtype), HEADROOM) if dtype == mx.float16 else Scaled(x)


def measured(magnitudes: mx.array, scaled_by: Callable[[mx.array], mx.array], headroom: float = HEADROOM) -> Scaled:
    """Numbers of any size in float16, each row scaled by its largest. `scaled_by` makes them, times its argument."""
    largest = mx.maximum(magnitudes.max(axis=-1, keepdims=True).astype(mx.float32), 1e-30) * headroom
    return Scaled(scaled_by(1 / largest), row_factors=largest)


def in_float16(x: mx.array, headroom: float = HEADROOM) -> Scaled:
    return measured(_magnitudes(x), lambda scale: times(x, scale, mx.float16), headroom)
