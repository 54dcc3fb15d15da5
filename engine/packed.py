"""Weights as `mx.quantized_matmul` takes them."""

from dataclasses import dataclass, replace

import mlx.core as mx

Rows = slice | mx.array


@dataclass(frozen=True)
class Packed:
    """The weight is what MLX makes of codes, scales and biases, times `factor` and `row_factors`."""

    codes: mx.array
    scales: mx.array
    biases: mx.array | None
    group_size: int
    bits: int
    mode: str = "affine"
    factor: float = 1.0  # `multiply` leaves both to its caller
    row_factors: mx.array | None = None  # [rows, 1]

    @property
    def is_oversized(self) -> bool:
        """nvfp4's own numbers reach 2,688, and its scales cannot take the factor that brings them down."""
        return self.mode == "nvfp4" and (self.factor != 1 or self.row_factors is not None)

    def multiply(self, x: mx.array) -> mx.array:
        return mx.quantized_matmul(x, self.codes, self.scales, self.biases, True, self.group_size, self.bits, self.mode)

    def dequantized(self, dtype: mx.Dtype) -> mx.array:
        """What `multiply` multiplies by."""
        scales, biases = self.scales, self.biases
        if biases is not None:
            scales, biases = scales.astype(dtype), biases.astype(dtype)
        return mx.dequantize(self.codes, scales, biases, self.group_size, self.bits, self.mode, dtype=dtype)

    def decode(self) -> mx.array:
        weight = self.dequantized(mx.float32)
        weight = weight if self.factor == 1 else weight * self.factor
        return weight if self.row_factors is None else weight * self.row_factors

    def of_rows(self, rows: Rows) -> "Packed":
        biases, row_factors = (None if each is None else each[rows] for each in (self.biases, self.row_factors))
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], biases=biases, row_factors=row_factors)

    def of_columns(self, start: int, end: int) -> "Packed":
        """Both are multiples of the group's size, and of 32."""
        words = slice(start * self.bits // 32, end * self.bits // 32)
        groups = slice(start // self.group_size, end // self.group_size)
        biases = None if self.biases is None else self.biases[:, groups]
        return replace(self, codes=self.codes[:, words], scales=self.scales[:, groups], biases=biases)


@dataclass(frozen=True)
class Halved:
    """Affine codes in groups of 16, where MLX's smallest has 32.

    They are multiplied twice, each time with the scales of one half of every 32, and with zeros for the other's inputs.
    """

    codes: mx.array
    scales: tuple[mx.array, ...]  # of the first halves, and of the second
    biases: tuple[mx.array, ...]
    bits: int

    def multiply(self, x: mx.array) -> mx.array:
        (first, second), is_first = self._halves(), _is_first(x.shape[-1])
        return first.multiply(mx.where(is_first, x, 0)) + second.multiply(mx.where(is_first, 0, x))

    def decode(self) -> mx.array:
        first, second = (half.decode() for half in self._halves())
        return mx.where(_is_first(first.shape[-1]), first, second)

    def of_rows(self, rows: Rows) -> "Halved":
        scales, biases = (tuple(half[rows] for half in each) for each in (self.scales, self.biases))
        return Halved(self.codes[rows], scales, biases, self.bits)

    def _halves(self) -> list[Packed]:
        return [Packed(self.codes, *half, 32, self.bits) for half in zip(self.scales, self.biases, strict=True)]


def affine(codes: mx.array, scales: mx.array, biases: mx.array, bits: int) -> Packed | Halved:
    """For groups of 16, 32, 64 or 128. `codes` are packed already."""
    group = codes.shape[1] * 32 // bits // scales.shape[1]
    if group >= 32:
        return Packed(codes, scales, biases, group, bits)
    halves = (tuple(mx.contiguous(each[:, half::2]) for half in (0, 1)) for each in (scales, biases))
    return Halved(codes, next(halves), next(halves), bits)


def _is_first(inputs: int) -> mx.array:
    return mx.arange(inputs) % 32 < 16
