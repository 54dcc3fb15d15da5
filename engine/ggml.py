"""GGUF's block types. Each comes to codes with a scale and an offset for each group of them."""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple

import mlx.core as mx

from ..checkpoints.source import BLOCK_TYPES

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Groups(NamedTuple):
    """weight = code * scale + bias. Each array has one row for each block."""

    codes: mx.array  # integers
    scales: mx.array  # float32
    biases: mx.array | None

    def decode(self) -> mx.array:
        values = self.codes.reshape(*self.scales.shape, -1) * self.scales[..., None]
        return values if self.biases is None else values + self.biases[..., None]


def bit_fields(packed: mx.array, bits: int, run: int) -> mx.array:
    """The fields of `bits` in each row of bytes. A run of bytes gives all its lowest fields, then the next."""
    shifts = mx.arange(0, 8, bits, dtype=mx.uint8)[:, None]
    return ((packed.reshape(len(packed), -1, 1, run) >> shifts) & (2**bits - 1)).flatten(1)


def bit_stream(codes: mx.array, bits: int) -> mx.array:
    """Codes as MLX packs them: neighbour after neighbour, low bits first. Eight codes fill `bits` bytes."""
    eights = codes.reshape(-1, 8)

    def byte(number: int) -> mx.array:
        shifts = {place: shift for place in range(8) if -bits < (shift := place * bits - 8 * number) < 8}
        return reduce(or_, (eights[:, at] << by if by >= 0 else eights[:, at] >> -by for at, by in shifts.items()))

    return codes if bits == 8 else mx.stack([byte(number) for number in range(bits)], axis=-1)


def _cut(blocks: mx.array, *lengths: int) -> list[mx.array]:
    """Parts of these lengths in bytes, and the rest."""
    return list(mx.split(blocks, list(accumulate(lengths)), axis=1))


def _half(pair: mx.array) -> mx.array:
    return pair.view(mx.float16).astype(mx.float32)


def _centred(codes: mx.array, scales: mx.array, middle: int) -> Groups:
    return Groups(codes, scales, scales * -middle)


def _five_bits(low: mx.array, high: mx.array) -> mx.array:
    return bit_fields(low, 4, 16) | (bit_fields(high, 1, 1) << 4)


def _q4_0(blocks: mx.array) -> Groups:
    scale, low = _cut(blocks, 2)
    return _centred(bit_fields(low, 4, 16), _half(scale), 8)


def _q4_1(blocks: mx.array) -> Groups:
    scale, least, low = _cut(blocks, 2, 2)
    return Groups(bit_fields(low, 4, 16), _half(scale), _half(least))


def _q5_0(blocks: mx.array) -> Groups:
    scale, high, low = _cut(blocks, 2, 4)
    return _centred(_five_bits(low, high), _half(scale), 16)


def _q5_1(blocks: mx.array) -> Groups:
    scale, least, high, low = _cut(blocks, 2, 2, 4)
    return Groups(_five_bits(low, high), _half(scale), _half(least))


def _q8_0(blocks: mx.array) -> Groups:
    scale, signed = _cut(blocks, 2)
    return _centred(signed ^ 128, _half(scale), 128)


# In a K type, a block of 256 has one unit for its groups' scales, which are small integers, and one for their offsets.


def _q2_k(blocks: mx.array) -> Groups:
    steps, codes, unit, offset_unit = _cut(blocks, 16, 64, 2)
    return Groups(bit_fields(codes, 2, 32), _half(unit) * (steps & 15), -_half(offset_unit) * (steps >> 4))


def _q3_k(blocks: mx.array) -> Groups:
    high, low, low_steps, high_steps, unit = _cut(blocks, 32, 64, 8, 4)
    steps = (bit_fields(low_steps, 4, 8) | (bit_fields(high_steps, 2, 4) << 4)).astype(mx.int8) - 32
    codes = bit_fields(low, 2, 32) | (bit_fields(high, 1, 32) << 2)
    return Groups(codes.astype(mx.int8) - 4, _half(unit) * steps, None)


def _with_six_bit_steps(codes: mx.array, head: mx.array) -> Groups:
    """The first four groups have a byte for each step. Its two spare bits top up a nibble of one of the last four."""
    unit, offset_unit, scales, offsets, nibbles = _cut(head, 2, 2, 4, 4)

    def steps(first: mx.array, last: mx.array) -> mx.array:
        return mx.concatenate([first & 63, last | (first >> 6 << 4)], axis=1)

    return Groups(codes, _half(unit) * steps(scales, nibbles & 15), -_half(offset_unit) * steps(offsets, nibbles >> 4))


def _q4_k(blocks: mx.array) -> Groups:
    head, low = _cut(blocks, 16)
    return _with_six_bit_steps(bit_fields(low, 4, 32), head)


def _q5_k(blocks: mx.array) -> Groups:
    head, high, low = _cut(blocks, 16, 32)
    return _with_six_bit_steps(bit_fields(low, 4, 32) | (bit_fields(high, 1, 32) << 4), head)


def _q6_k(blocks: mx.array) -> Groups:
    low, high, steps, unit = _cut(blocks, 128, 64, 16)
    codes = bit_fields(low, 4, 64) | (bit_fields(high, 2, 32) << 4)
    return Groups(codes.astype(mx.int8) - 32, _half(unit) * steps.view(mx.int8), None)


def _from_table(nibbles: mx.array) -> mx.array:
    return mx.array(_IQ4_VALUES, mx.int8)[bit_fields(nibbles, 4, 16)]


def _iq4_nl(blocks: mx.array) -> Groups:
    scale, nibbles = _cut(blocks, 2)
    return Groups(_from_table(nibbles), _half(scale), None)


def _iq4_xs(blocks: mx.array) -> Groups:
    unit, high_steps, low_steps, nibbles = _cut(blocks, 2, 2, 4)
    steps = (bit_fields(low_steps, 4, 1) | (bit_fields(high_steps, 2, 1) << 4)).astype(mx.int8) - 32
    return Groups(_from_table(nibbles), _half(unit) * steps, None)


_READERS: dict[str, Callable[[mx.array], Groups]] = {
    "Q4_0": _q4_0, "Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1, "Q8_0": _q8_0, "Q2_K": _q2_k, "Q3_K": _q3_k,
    "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k, "IQ4_NL": _iq4_nl, "IQ4_XS": _iq4_xs,
}  # fmt: skip


def read_groups(name: str, stored: mx.array) -> Groups:
    """From the bytes of a tensor of the type `name`."""
    return _READERS[name](stored.reshape(-1, BLOCK_TYPES[name].nbytes))
