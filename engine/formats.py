"""Each number format in MLX: how to decode it, and how to multiply by its bytes as they are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..checkpoints.formats import FRAME_PAIR, GGUF_FORMATS, MLX_AFFINE, MLX_FLOATS, Format, Stored
from .ggml import bit_fields, bit_stream, read_groups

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
    return _through_int8(codebook[_nibbles(_bytes(parts) & 15, _bytes(parts) >> 4)], parts)


def _w6a8(parts: Parts) -> mx.array:
    """A row has the low nibbles of all its codes, and then their two top bits."""
    low, high = mx.split(_bytes(parts), [parts["weight"].shape[1] * 2 // 3], axis=1)
    return _through_int8((bit_fields(low, 4, 1) | (bit_fields(high, 2, 1) << 4)).astype(mx.float32) - 32, parts)


def _through_int8(decoded: mx.array, parts: Parts) -> mx.array:
    """Each group's scale brings it to whole numbers, which each row's scale brings to the weights."""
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
    columns = items * 8 // stored.format.bits // stored.format.tiled_scale_group
    tiles = scales.reshape(-1, (columns + 3) // 4, 32, 4, 4).transpose(0, 3, 2, 1, 4)
    return mx.contiguous(tiles.flatten(0, 2).flatten(1)[:rows, :columns])


def _gguf(form: Format) -> Codec:
    def decode(parts: Parts) -> mx.array:
        return read_groups(form.name, parts["weight"]).decode().reshape(*parts["weight"].shape[:-1], -1)

    def pack(parts: Parts, dtype: mx.Dtype) -> Packed:
        rows, (codes, scales, biases) = len(parts["weight"]), read_groups(form.name, parts["weight"])
        assert biases is not None
        scales, biases = (each.astype(dtype).reshape(rows, -1) for each in (scales, biases))
        return Packed(bit_stream(codes, form.bits).reshape(rows, -1).view(mx.uint32), scales, biases, 32, form.bits)

    return Codec(decode, pack if form.packing else None)


def _mlx(form: Format) -> Codec:
    def pack(parts: Parts, dtype: mx.Dtype) -> Packed:
        codes, scales = parts["weight"], parts["scales"]
        group = codes.shape[1] * 32 // form.bits // scales.shape[1]
        if "biases" not in parts:
            return Packed(codes, scales, None, group, form.bits, form.name.removeprefix("mlx_"))
        return Packed(codes, scales.astype(dtype), parts["biases"].astype(dtype), group, form.bits)

    return Codec(lambda parts: pack(parts, mx.float32).decode(), pack)


_AS_STORED = Codec(lambda parts: parts["weight"])
_BY_ROW: dict[str, Arranger] = {"weight_s_channel": _column, "weight_correction": lambda part, stored: part.T}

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
    "asym_w4a8_int8": Codec(_w4a8, arrangers=_BY_ROW),
    "w6a8_int8": Codec(_w6a8, arrangers=_BY_ROW),
    FRAME_PAIR.name: Codec(lambda parts: mx.stack([parts["weight"], parts["second_frame"]], axis=2)),
    **{form.name: _gguf(form) for form in GGUF_FORMATS.values()},
    **{form.name: _mlx(form) for form in (*MLX_AFFINE.values(), *MLX_FLOATS.values())},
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
