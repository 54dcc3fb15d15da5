"""One weight matrix in memory, at the size it was stored or narrowed to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import mlx.core as mx

from ..checkpoints.formats import Stored
from ..checkpoints.memory import GROUP, STRIP_WEIGHTS
from .formats import CODECS, Packed, Parts, rotate
from .runtime import Runtime


@dataclass(frozen=True)
class Dense:
    weight: mx.array

    def multiply(self, x: mx.array) -> mx.array:
        return x @ self.weight.T

    def decode(self) -> mx.array:
        return self.weight


@dataclass(frozen=True)
class Encoded:
    """For formats that MLX cannot multiply by: the bytes stay, and are decoded for each product."""

    parts: Parts
    decoder: Callable[[Parts], mx.array]
    strip_rows: int = 0  # how many are decoded at a time; 0 for all

    def multiply(self, x: mx.array) -> mx.array:
        rows = len(self.parts["weight"])
        if not 0 < self.strip_rows < rows:
            return x @ self.decode().astype(x.dtype).T
        products = [x]
        for start in range(0, rows, self.strip_rows):
            strip = self.of_rows(slice(start, start + self.strip_rows))
            # Otherwise MLX is free to decode every strip before it multiplies by any.
            weight = cast(mx.array, mx.depends(strip.parts["weight"], products[-1]))
            products.append(replace(strip, parts={**strip.parts, "weight": weight}).multiply(x))
        return mx.concatenate(products[1:], axis=-1)

    def of_rows(self, rows: slice | mx.array) -> "Encoded":
        return replace(self, parts={role: part[rows] if part.ndim == 2 else part for role, part in self.parts.items()})

    def decode(self) -> mx.array:
        return self.decoder(self.parts)


@dataclass(frozen=True)
class Matrix:
    """`values`, with the steps that its format puts around them: scale the input, rotate, multiply, scale."""

    values: Dense | Packed | Encoded
    shape: tuple[int, ...]
    factor: mx.array | None = None  # one number, or [rows, 1]
    rotation: int = 0
    input_scale: mx.array | None = None  # AWQ's, [inputs]

    def multiply(self, x: mx.array, runtime: Runtime) -> mx.array:
        dtype = x.dtype
        if self.input_scale is not None:
            x = x * self.input_scale.astype(dtype)
        y = runtime.multiply(self.values.multiply, rotate(x, self.rotation))
        return y if self.factor is None else (y * self.factor.flatten()).astype(dtype)

    def decode(self) -> mx.array:
        """The float32 weight that `multiply` amounts to."""
        weight = self.values.decode().astype(mx.float32)
        weight = rotate(weight if self.factor is None else weight * self.factor, self.rotation)
        return weight if self.input_scale is None else weight * self.input_scale

    def decode_rows(self, rows: slice | mx.array) -> mx.array:
        """Some rows of that weight, with no other row decoded."""
        values, factor = self.values, self.factor
        if isinstance(values, Dense):
            values = Dense(values.weight[rows])
        elif isinstance(values, Packed):
            biases = None if values.biases is None else values.biases[rows]
            values = replace(values, codes=values.codes[rows], scales=values.scales[rows], biases=biases)
        else:
            values = values.of_rows(rows)
        factor = factor[rows] if factor is not None and factor.ndim else factor
        return replace(self, values=values, factor=factor).decode()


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
    strip_rows = max(STRIP_WEIGHTS // stored.shape[-1], 1) if stored.is_by_rows and not stored.is_padded else 0
    values = Encoded(encoded, scaled, strip_rows)
    return Matrix(values, stored.shape, None, stored.rotation, parts.get("pre_quant_scale"))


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
        return replace(matrix, values=pack(parts, dtype), factor=parts.get(stored.format.factor))
    return matrix
