"""Each number format in MLX: how to decode it, and how to multiply by its bytes as they are."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..checkpoints.formats import FRAME_PAIR, GGUF_FORMATS, MLX_AFFINE, MLX_FLOATS, Format, Stored
from .ggml import bit_fields, bit_stream, read_groups
from .packed import Packed

# A stored tensor's arrays. Whatever belongs to rows has them as its first of two axes.
Parts = Mapping[str, mx.array]
Arranger = Callable[[mx.array, Stored], mx.array]
Affine = tuple[mx.array, mx.array, mx.array]  # packed codes, and a float32 scale and bias for each group

_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_E8M0_ONE = 127
_LEAST_EXPONENT = -14  # of a float16 with all its bits
_USUAL_EXPONENT = -10  # of the largest scale of an int8 matrix, whose weights then reach about 0.1


@dataclass(frozen=True)
class Codec:
    """weight = decode(parts) * the format's factor, then rotated. `pack` and `regroup` hold those same numbers."""

    decode: Callable[[Parts], mx.array]
    pack: Callable[[Parts, mx.Dtype], Packed] | None = None
    # By role, how to give a companion tensor the weight's rows as its first axis. Others stay as they are.
    arrangers: Mapping[str, Arranger] = field(default_factory=lambda: {"weight_scale": _column})
    regroup: Callable[[Parts, int], Affine] | None = None  # for groups of this size, in the format's `affine_bits`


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
    return codebook[_nibbles(_bytes(parts) & 15, _bytes(parts) >> 4)]


def _w6a8(parts: Parts) -> mx.array:
    """A row has the low nibbles of all its codes, and then their two top bits."""
    low, high = mx.split(_bytes(parts), [parts["weight"].shape[1] * 2 // 3], axis=1)
    return (bit_fields(low, 4, 1) | (bit_fields(high, 2, 1) << 4)).astype(mx.float32) - 32


def _through_int8(unpack: Callable[[Parts], mx.array]) -> Codec:
    """Each group's scale brings the codes to whole numbers, which each row's scale brings to the weights."""

    def whole(parts: Parts) -> mx.array:
        relative = parts["weight_s_rel"]
        relative = _e4m3(relative) if relative.dtype == mx.uint8 else relative
        return mx.clip(mx.round(_by_blocks(unpack(parts), relative)), -127, 127)

    def decode(parts: Parts) -> mx.array:
        values = whole(parts) * parts["weight_s_channel"]
        if (correction := parts.get("weight_correction")) is not None:
            values = (values.reshape(*correction.shape, -1) + correction[..., None]).flatten(-2)
        return values

    def regroup(parts: Parts, group: int) -> Affine:
        codes = (whole(parts) + 128).astype(mx.uint8)
        scales = mx.contiguous(mx.broadcast_to(parts["weight_s_channel"], (len(codes), codes.shape[1] // group)))
        return codes.view(mx.uint32), scales, -128 * scales

    by_row: dict[str, Arranger] = {"weight_s_channel": _column, "weight_correction": lambda part, stored: part.T}
    return Codec(decode, arrangers=by_row, regroup=regroup)


def _with_factor(packed: Packed, factor: NDArray[Any]) -> Packed:
    """One number above 0 costs nothing, since it travels with the result. Any other factor takes a pass."""
    if factor.size == 1 and 0 < factor < np.inf:
        return replace(packed, factor=factor.item())
    return replace(packed, row_factors=mx.array(np.broadcast_to(factor, (len(packed.codes), 1)), mx.float32))


def _pack_e4m3(parts: Parts, dtype: mx.Dtype) -> Packed:
    """mxfp8's scales take the factor's power of two, so that the products are of their true size within 2."""
    rows, inputs = parts["weight"].shape
    factor = np.array(parts.get("weight_scale", 1.0))
    exponent = np.clip(np.frexp(factor)[1] - 1, _LEAST_EXPONENT, 0)
    scales = mx.contiguous(mx.broadcast_to(mx.array(np.asarray(_E8M0_ONE + exponent, np.uint8)), (rows, inputs // 32)))
    return _with_factor(Packed(parts["weight"].view(mx.uint32), scales, None, 32, 8, "mxfp8"), factor / 2.0**exponent)


def _pack_mxfp8(parts: Parts, dtype: mx.Dtype) -> Packed:
    return Packed(parts["weight"].view(mx.uint32), _bytes(parts, "weight_scale"), None, 32, 8, "mxfp8")


def _pack_nvfp4(parts: Parts, dtype: mx.Dtype) -> Packed:
    low_first = (_bytes(parts) >> 4) | (_bytes(parts) << 4)
    packed = Packed(low_first.view(mx.uint32), _bytes(parts, "weight_scale"), None, 16, 4, "nvfp4")
    return _with_factor(packed, np.array(parts["weight_scale_2"]))


def _pack_signed(bits: int, sign_bits: int) -> Callable[[Parts, mx.Dtype], Packed]:
    """Flipping the sign bit of a two's complement number adds 2^(bits - 1), which the bias takes off again.

    The row's scale is each group's. Metal works out scale * code + bias in float32 (since MLX 0.32.1) and rounds
    only the weight, so the two large terms lose nothing.
    """

    def pack(parts: Parts, dtype: mx.Dtype) -> Packed:
        rows, stored_inputs = parts["weight"].shape
        groups = (rows, stored_inputs * 8 // bits // 128)
        factor = 1.0
        if dtype == mx.float16:  # in which the scales of an unusually small matrix would lose their bits
            factor = 2.0 ** min(math.frexp(np.abs(np.array(parts["weight_scale"])).max())[1] - _USUAL_EXPONENT, 0)
        scales = mx.contiguous(mx.broadcast_to((parts["weight_scale"] / factor).astype(dtype), groups))
        codes = (_bytes(parts) ^ sign_bits).view(mx.uint32)
        return Packed(codes, scales, scales * -(2 ** (bits - 1)), 128, bits, factor=factor)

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

    def regroup(parts: Parts, group: int) -> Affine:
        rows, (codes, scales, biases) = len(parts["weight"]), read_groups(form.name, parts["weight"])
        if biases is None:  # the codes are signed
            middle = 2 ** (form.affine_bits - 1)
            codes, biases = (codes.astype(mx.int16) + middle).astype(mx.uint8), scales * -middle
        words = bit_stream(codes, form.affine_bits).reshape(rows, -1).view(mx.uint32)
        return words, scales.reshape(rows, -1), biases.reshape(rows, -1)

    def pack(parts: Parts, dtype: mx.Dtype) -> Packed:
        words, scales, biases = regroup(parts, 32)
        return Packed(words, scales.astype(dtype), biases.astype(dtype), 32, form.bits)

    return Codec(decode, pack if form.packing else None, regroup=regroup)


def _mlx(form: Format) -> Codec:
    def pack(parts: Parts, dtype: mx.Dtype) -> Packed:
        codes, scales = parts["weight"], parts["scales"]
        group = codes.shape[1] * 32 // form.bits // scales.shape[1]
        if "biases" not in parts:
            return Packed(codes, scales, None, group, form.bits, form.name.removeprefix("mlx_"))
        return Packed(codes, scales.astype(dtype), parts["biases"].astype(dtype), group, form.bits)

    return Codec(lambda parts: pack(parts, mx.float32).decode(), pack)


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
    "asym_w4a8_int8": _through_int8(_w4a8),
    "w6a8_int8": _through_int8(_w6a8),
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
