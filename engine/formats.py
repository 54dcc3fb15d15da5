"""Each number format in MLX: how to decode it, and how to multiply by its bytes as they are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..checkpoints.formats import Stored

# A stored tensor's arrays. Whatever belongs to rows has them as its first of two axes.
Parts = Mapping[str, mx.array]
Arranger = Callable[[mx.array, Stored], mx.array]

_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_E8M0_ONE = 127


@dataclass(frozen=True)
class Packed:
    """The arguments of `mx.quantized_matmul`."""

    codes: mx.array
    scales: mx.array
    biases: mx.array | None
    group_size: int
    bits: int
    mode: str = "affine"

    def multiply(self, x: mx.array) -> mx.array:
        return mx.quantized_matmul(x, self.codes, self.scales, self.biases, True, self.group_size, self.bits, self.mode)

    def decode(self) -> mx.array:
        scales, biases = self.scales, self.biases
        if biases is not None:
            scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        return mx.dequantize(self.codes, scales, biases, self.group_size, self.bits, self.mode, dtype=mx.float32)


@dataclass(frozen=True)
class Codec:
    """weight = decode(parts) * the format's factor, then rotated. `pack` holds the same numbers as `decode` gives."""

    decode: Callable[[Parts], mx.array]
    pack: Callable[[Parts, mx.Dtype], Packed] | None = None
    # By role, how to give a companion tensor the weight's rows as its first axis. Others stay as they are.
    arrangers: Mapping[str, Arranger] = field(default_factory=lambda: {"weight_scale": _column})


def _bytes(parts: Parts, role: str = "weight") -> mx.array:
    return parts[role].view(mx.uint8)


def _e4m3(codes: mx.array) -> mx.array:
    return mx.from_fp8(codes, mx.float32)


def _e5m2(parts: Parts) -> mx.array:
    return (_bytes(parts).astype(mx.uint16) << 8).view(mx.float16)  # the high byte of a float16


def _nibbles(first: mx.array, second: mx.array) -> mx.array:
    return mx.stack([first, second], axis=-1).flatten(-2)


def _by_blocks(values: mx.array, per_block: mx.array) -> mx.array:
    return (values.reshape(*per_block.shape, -1) * per_block[..., None]).flatten(-2)


def _mxfp8(parts: Parts) -> mx.array:
    powers_of_two = (_bytes(parts, "weight_scale").astype(mx.uint32) << 23).view(mx.float32)
    return _by_blocks(_e4m3(_bytes(parts)), powers_of_two)


def _nvfp4(parts: Parts) -> mx.array:
    codes = _nibbles(_bytes(parts) >> 4, _bytes(parts) & 15)
    return _by_blocks(mx.array(_FP4_VALUES)[codes], _e4m3(_bytes(parts, "weight_scale")))


def _w4a4(parts: Parts) -> mx.array:
    return (_nibbles(_bytes(parts) & 15, _bytes(parts) >> 4) ^ 8).astype(mx.float32) - 8


def _w4a8(parts: Parts) -> mx.array:
    codebook = parts.get("weight_codebook", mx.arange(-8, 8)).astype(mx.float32)
    decoded = codebook[_nibbles(_bytes(parts) & 15, _bytes(parts) >> 4)]
    relative = parts["weight_s_rel"]
    relative = _e4m3(relative) if relative.dtype == mx.uint8 else relative
    values = mx.clip(mx.round(_by_blocks(decoded, relative)), -127, 127) * parts["weight_s_channel"]
    if (correction := parts.get("weight_correction")) is not None:
        values = (values.reshape(*correction.shape, -1) + correction[..., None]).flatten(-2)
    return values


def _pack_e4m3(parts: Parts, dtype: mx.Dtype) -> Packed:
    rows, inputs = parts["weight"].shape
    ones = mx.contiguous(mx.full((rows, inputs // 32), _E8M0_ONE, mx.uint8))
    return Packed(parts["weight"].view(mx.uint32), ones, None, 32, 8, "mxfp8")


def _pack_mxfp8(parts: Parts, dtype: mx.Dtype) -> Packed:
    return Packed(parts["weight"].view(mx.uint32), _bytes(parts, "weight_scale"), None, 32, 8, "mxfp8")


def _pack_nvfp4(parts: Parts, dtype: mx.Dtype) -> Packed:
    low_first = (_bytes(parts) >> 4) | (_bytes(parts) << 4)
    return Packed(low_first.view(mx.uint32), _bytes(parts, "weight_scale"), None, 16, 4, "nvfp4")


def _pack_signed(bits: int, sign_bits: int) -> Callable[[Parts, mx.Dtype], Packed]:
    """Flipping the sign bit of a two's complement number adds 2^(bits - 1), which the bias takes off again."""

    def pack(parts: Parts, dtype: mx.Dtype) -> Packed:
        rows, stored_inputs = parts["weight"].shape
        groups = (rows, stored_inputs * 8 // bits // 128)
        scales, biases = (mx.contiguous(mx.full(groups, value, dtype)) for value in (1, -(2 ** (bits - 1))))
        return Packed((_bytes(parts) ^ sign_bits).view(mx.uint32), scales, biases, 128, bits)

    return pack


def _column(factor: mx.array, stored: Stored) -> mx.array:
    """One number, or one for each row."""
    return factor.astype(mx.float32).reshape(() if factor.size == 1 else (-1, 1))


def _untiled(scales: mx.array, stored: Stored) -> mx.array:
    """Block scales lie in tiles of 128 rows by 4 columns, each ordered (row % 32, row // 32, column)."""
    rows, items = stored.parts["weight"].shape
    columns = items * stored.format.values_per_item // stored.format.tiled_scale_group
    tiles = scales.reshape(-1, (columns + 3) // 4, 32, 4, 4).transpose(0, 3, 2, 1, 4)
    return mx.contiguous(tiles.flatten(0, 2).flatten(1)[:rows, :columns])


_AS_STORED = Codec(lambda parts: parts["weight"])

CODECS = {
    "float32": _AS_STORED,
    "bfloat16": _AS_STORED,
    "float16": _AS_STORED,
    "float8_e4m3fn": Codec(lambda parts: _e4m3(_bytes(parts)), _pack_e4m3),
    "float8_e5m2": Codec(_e5m2),
    "mxfp8": Codec(_mxfp8, _pack_mxfp8, arrangers={"weight_scale": _untiled}),
    "nvfp4": Codec(_nvfp4, _pack_nvfp4, arrangers={"weight_scale": _untiled, "weight_scale_2": _column}),
    "int8_tensorwise": Codec(lambda parts: parts["weight"], _pack_signed(8, 0x80)),
    "convrot_w4a4": Codec(_w4a4, _pack_signed(4, 0x88)),
    "asym_w4a8_int8": Codec(
        _w4a8, arrangers={"weight_s_channel": _column, "weight_correction": lambda part, stored: part.T}
    ),
}


def arranged(stored: Stored, role: str, part: mx.array) -> mx.array:
    """A companion tensor with the weight's rows as its first axis, or as one number."""
    arrange = CODECS[stored.format.name].arrangers.get(role)
    return part if arrange is None else arrange(part, stored)


@cache
def _rotation_matrix(size: int) -> NDArray[Any]:
    """The Kronecker power of a 4 x 4 Hadamard matrix. Symmetric and its own inverse; not `mx.hadamard_transform`'s."""
    base = (1 - 2 * np.eye(4, dtype=np.float32)[::-1]) / 2
    return base if size == 4 else np.kron(base, _rotation_matrix(size // 4))


def rotate(x: mx.array, size: int) -> mx.array:
    """Multiply each run of `size` values along the last axis by the rotation matrix. Size 0 is no rotation."""
    if not size:
        return x
    return (x.reshape(-1, size) @ mx.array(_rotation_matrix(size)).astype(x.dtype)).reshape(x.shape)
