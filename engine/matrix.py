"""One weight matrix in memory, at the size it was stored or narrowed to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import mlx.core as mx

from ..checkpoints.formats import Stored
from ..checkpoints.memory import GROUP, STRIP_WEIGHTS
from .formats import CODECS, Parts, rotate
from .packed import Halved, Packed, Rows, affine
from .runtime import runs_within_a_call
from .scaled import HEADROOM, Scaled, in_float16, times


@dataclass(frozen=True)
class Dense:
    weight: mx.array

    def multiply(self, x: mx.array) -> mx.array:
        return x @ self.weight.T

    def decode(self) -> mx.array:
        return self.weight

    def of_rows(self, rows: Rows) -> "Dense":
        return Dense(self.weight[rows])

    def of_columns(self, start: int, end: int) -> "Dense":
        return Dense(self.weight[:, start:end])


@dataclass(frozen=True)
class Encoded:
    """For formats that MLX cannot multiply by: the bytes stay, and are decoded for each product."""

    parts: Parts
    decoder: Callable[[Parts], mx.array]
    strip_rows: int = 0  # how many are decoded at a time; 0 for all
    is_by_rows: bool = True  # each row of the parts stands for that row of the weight

    def multiply(self, x: mx.array) -> mx.array:
        return mx.concatenate(self.by_strips(lambda strip: x @ strip.decode().astype(x.dtype).T, x), axis=-1)

    def by_strips(self, make: Callable[["Encoded"], mx.array], after: mx.array) -> list[mx.array]:
        """Each strip waits for the one before. Otherwise MLX is free to decode them all before it uses any."""
        rows, made = len(self.parts["weight"]), [after]
        for start in range(0, rows, self.strip_rows or rows):
            strip = self.of_rows(slice(start, start + self.strip_rows)) if 0 < self.strip_rows < rows else self
            weight = cast(mx.array, mx.depends(strip.parts["weight"], made[-1]))
            made.append(make(replace(strip, parts={**strip.parts, "weight": weight})))
        return made[1:]

    def of_rows(self, rows: Rows) -> "Encoded":
        if not self.is_by_rows:
            return replace(self, decoder=lambda parts: self.decoder(parts)[rows])
        return replace(self, parts={role: part[rows] if part.ndim == 2 else part for role, part in self.parts.items()})

    def decode(self) -> mx.array:
        return self.decoder(self.parts)


@dataclass(frozen=True)
class Matrix:
    """`values`, with the steps that its format puts around them: scale the input, rotate, multiply, scale."""

    values: Dense | Packed | Halved | Encoded
    shape: tuple[int, ...]
    rotation: int = 0
    input_scale: mx.array | None = None  # AWQ's, [inputs]

    def multiply(self, x: Scaled, dequantizes: bool = False) -> Scaled:
        """With `dequantizes`, packed weights are made dense first, in place of one fused product."""
        values = self.values
        if isinstance(values, Packed) and values.is_oversized and x.values.dtype == mx.float16:
            x = in_float16(x.array(mx.float32), 16 * HEADROOM)
        if self.input_scale is not None:
            x = replace(x, values=times(x.values, self.input_scale.astype(mx.float32), x.values.dtype))
        if self.rotation not in x.rotated:
            x.rotated[self.rotation] = rotate(x.values, self.rotation)
        inputs = x.rotated[self.rotation]
        product = after_dequantizing(values) if dequantizes and isinstance(values, Packed) else values.multiply
        runs = runs_within_a_call(len(x), 2 * math.prod(self.shape))
        y = product(inputs) if len(runs) == 1 else mx.concatenate([product(inputs[run]) for run in runs])
        if not isinstance(values, Packed):
            return replace(x, values=y)
        if values.row_factors is not None:
            y = times(y, values.row_factors.flatten(), y.dtype)
        return Scaled(y, x.factor * values.factor, x.row_factors)

    def decode(self) -> mx.array:
        """The float32 weight that `multiply` amounts to."""
        weight = rotate(self.values.decode().astype(mx.float32), self.rotation)
        return weight if self.input_scale is None else weight * self.input_scale

    def decode_rows(self, rows: Rows) -> mx.array:
        """Some rows of that weight, with no other row decoded."""
        return replace(self, values=self.values.of_rows(rows)).decode()

    def of_rows(self, start: int, end: int) -> "Matrix":
        if end - start == self.shape[0]:
            return self
        return replace(self, values=self.values.of_rows(slice(start, end)), shape=(end - start, *self.shape[1:]))

    def of_columns(self, start: int, end: int) -> "Matrix | None":
        """None where the format binds columns together across that border."""
        values = self.values
        if not isinstance(values, Dense | Packed):
            return None
        bound = math.lcm(self.rotation or 1, max(values.group_size, 32) if isinstance(values, Packed) else 1)
        if start % bound or end % bound:
            return None
        input_scale = None if self.input_scale is None else self.input_scale[start:end]
        return Matrix(values.of_columns(start, end), (self.shape[0], end - start), self.rotation, input_scale)


def after_dequantizing(packed: Packed) -> Callable[[mx.array], mx.array]:
    """What `packed.multiply` gives, as dense products with a strip of the weight at a time."""

    def product(x: mx.array) -> mx.array:
        dtype = mx.float32 if mx.default_device() == mx.cpu else x.dtype  # the only type with a fast product there
        parts = {"weight": packed.codes, "scales": packed.scales}
        parts |= {} if packed.biases is None else {"biases": packed.biases}

        def dense(parts: Parts) -> mx.array:
            strip = replace(packed, codes=parts["weight"], scales=parts["scales"], biases=parts.get("biases"))
            return strip.dequantized(dtype)

        inputs, strips = x.astype(dtype), Encoded(parts, dense, _strip_rows(x.shape[-1]))
        return mx.concatenate(strips.by_strips(lambda strip: (inputs @ strip.decode().T).astype(x.dtype), x), axis=-1)

    return product


def _strip_rows(inputs: int) -> int:
    return max(STRIP_WEIGHTS // inputs, 1)


def as_stored(stored: Stored, parts: Parts) -> Matrix:
    """A tensor of any format and rank, nothing converted yet."""
    decode, factor = CODECS[stored.format.name].decode, stored.format.factor

    def scaled(parts: Parts) -> mx.array:
        # Before any cast: e5m2's own numbers reach 57,344, and their sums would overflow float16.
        values = decode(parts) * parts[factor] if factor in parts else decode(parts)
        if stored.is_padded:
            return values[tuple(map(slice, stored.shape))]
        if stored.is_by_rows:  # of which `parts` may hold only some
            return values
        return (mx.moveaxis(values, -1, 1) if stored.is_channels_last else values).reshape(stored.shape)

    encoded = {role: part for role, part in parts.items() if role != "pre_quant_scale"}
    strip_rows = _strip_rows(stored.shape[-1]) if stored.is_by_rows and not stored.is_padded else 0
    values = Encoded(encoded, scaled, strip_rows, stored.is_by_rows)
    return Matrix(values, stored.shape, stored.rotation, parts.get("pre_quant_scale"))


def for_products(stored: Stored, parts: Parts, bits: int | None, dtype: mx.Dtype) -> Matrix:
    """A matrix in the form to keep: narrowed to `bits` if given, else at its stored size."""
    matrix, pack = as_stored(stored, parts), CODECS[stored.format.name].pack
    if bits is not None:
        # The rotation stays outside, so a rotated layer keeps its advantage.
        codes, scales, biases = mx.quantize(matrix.values.decode().astype(dtype), GROUP, bits)
        return replace(matrix, values=Packed(codes, scales, biases, GROUP, bits))
    if stored.format.is_dense:
        return replace(matrix, values=Dense(matrix.values.decode().astype(dtype)))
    if pack is not None and stored.is_packed:
        return replace(matrix, values=pack(parts, dtype))
    return matrix


def widened(stored: Stored, parts: Parts, dtype: mx.Dtype) -> Matrix:
    """A matrix that would be decoded for each product, as the same numbers in a larger form that MLX multiplies by."""
    matrix, regroup = as_stored(stored, parts), CODECS[stored.format.name].regroup
    encoded = cast(Encoded, matrix.values)
    if regroup is None or not (group := stored.affine_group):
        strips = encoded.by_strips(lambda strip: strip.decode().astype(dtype), parts["weight"])
        return replace(matrix, values=Dense(mx.concatenate(strips)))
    scales: list[mx.array] = []
    biases: list[mx.array] = []

    def codes(strip: Encoded) -> mx.array:
        words, *numbers = regroup(strip.parts, group)
        for found, each in zip((scales, biases), numbers, strict=True):
            found.append(each.astype(dtype))
        return cast(mx.array, mx.depends(words, [scales[-1], biases[-1]]))

    words = mx.concatenate(encoded.by_strips(codes, parts["weight"]))
    return replace(
        matrix, values=affine(words, mx.concatenate(scales), mx.concatenate(biases), stored.format.affine_bits)
    )
