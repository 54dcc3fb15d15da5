"""One weight matrix in memory, at the size it was stored or narrowed to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ..checkpoints.formats import Stored
from ..checkpoints.memory import GROUP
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

    def multiply(self, x: mx.array) -> mx.array:
        return x @ self.decode().astype(x.dtype).T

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

    @property
    def arrays(self) -> list[Any]:
        return [list(vars(self.values).values()), self.factor, self.input_scale]


def as_stored(stored: Stored, parts: Parts) -> Matrix:
    """A tensor of any format and rank, nothing converted yet."""
    decode, factor = CODECS[stored.format.name].decode, stored.format.factor
    crop = tuple(map(slice, stored.shape)) if stored.is_padded else ()

    def scaled(parts: Parts) -> mx.array:
        # Before any cast: e5m2's own numbers reach 57,344, and their sums would overflow float16.
        return (decode(parts) * parts[factor] if factor in parts else decode(parts))[crop]

    encoded = {role: part for role, part in parts.items() if role != "pre_quant_scale"}
    return Matrix(Encoded(encoded, scaled), stored.shape, None, stored.rotation, parts.get("pre_quant_scale"))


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
