"""The number formats, and a tensor as a file stores it in one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .source import BLOCK_TYPES, FileTensor, Shape


@dataclass(frozen=True)
class Packing:
    """How MLX multiplies by a format's bytes as they are. It wants scales for each group, even if the file has none."""

    group: int  # inputs that share a scale
    added_bytes: int = 0  # for each group, beyond what the file has; negative where its scales are replaced
    added_numbers: int = 0  # the same, in the type of the weights


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # per weight, without scales
    types: tuple[str, ...]  # that the weight may be stored as
    is_plain: bool = False  # a tensor of its first type needs no description to be in this format
    scales: tuple[str, ...] = ()  # tensors that must lie beside the weight
    factor: str = "weight_scale"  # the one of them, if present, that multiplies the whole weight or each row
    packing: Packing | None = None  # None where the bytes must be decoded for each product
    tiled_scale_group: int = 0  # inputs per block scale, where those are tiled; the weight is padded to a multiple
    always_rotated: bool = False
    has_fp8: bool = False  # in its weights or its scales
    # Its numbers are also codes of so many bits with a scale and a bias for each group, if in more bytes.
    affine_bits: int = 0
    affine_group: int = 0

    @property
    def is_dense(self) -> bool:
        return self.bits >= 16


FLOAT_TYPES = ("F32", "BF16", "F16")
_E4M3, _BYTES = ("F8_E4M3", "U8"), ("I8", "U8")
_SCALE, _TWO_LEVELS = ("weight_scale",), ("weight_s_rel", "weight_s_channel")
_AS_INTEGERS = Packing(128, added_numbers=2)  # the row's scale, and a bias that makes unsigned codes signed

COMFYUI_FORMATS = {
    form.name: form
    for form in (
        Format("float32", 32, ("F32",), is_plain=True),
        Format("bfloat16", 16, ("BF16",), is_plain=True),
        Format("float16", 16, ("F16",), is_plain=True),
        Format("float8_e4m3fn", 8, _E4M3, is_plain=True, packing=Packing(32, added_bytes=1), has_fp8=True),
        Format("float8_e5m2", 8, ("F8_E5M2", "U8"), is_plain=True, has_fp8=True),
        Format("mxfp8", 8, _E4M3, scales=_SCALE, factor="", packing=Packing(32), tiled_scale_group=32, has_fp8=True),
        Format(
            "nvfp4", 4, ("U8",), scales=(*_SCALE, "weight_scale_2"), factor="weight_scale_2",
            packing=Packing(16), tiled_scale_group=16, has_fp8=True,
        ),
        Format("int8_tensorwise", 8, ("I8",), scales=_SCALE, packing=_AS_INTEGERS),
        Format("convrot_w4a4", 4, _BYTES, scales=_SCALE, packing=_AS_INTEGERS, always_rotated=True),
        *(
            Format(
                name, bits, _BYTES, scales=_TWO_LEVELS, factor="", always_rotated=True, affine_bits=8, affine_group=128,
            )
            for name, bits in (("asym_w4a8_int8", 4), ("w6a8_int8", 6))
        ),
    )
}  # fmt: skip


def _gguf(name: str) -> Format:
    """MLX has the same codes as those types that give each 32 weights a scale and perhaps an offset."""
    bits, block = int(name.lstrip("IQ")[0]), BLOCK_TYPES[name]
    scale_bytes = 32 * block.nbytes // block.values - 32 * bits // 8
    is_affine = name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K")
    packing = Packing(32, added_bytes=-scale_bytes, added_numbers=2) if is_affine else None
    is_table = name.startswith("IQ")  # whose codes stand for entries of a table of int8
    affine_bits, group = (8, 32) if is_table else (bits, 32 if is_affine else 16)
    return Format(name, bits, (name,), is_plain=True, packing=packing, affine_bits=affine_bits, affine_group=group)


GGUF_FORMATS = {name: _gguf(name) for name in BLOCK_TYPES}
# `mx.quantize` leaves no record of its settings. Affine formats are by their bits, and the others by how many words
# of codes share a scale.
MLX_GROUPS = (64, 32, 128)  # the usual one first
MLX_AFFINE = {
    bits: Format(f"mlx_{bits}bit", bits, ("U32",), scales=("scales", "biases"), packing=Packing(32))
    for bits in (2, 3, 4, 5, 6, 8)
}
MLX_FLOATS = {
    group * bits // 32: Format(f"mlx_{mode}", bits, ("U32",), scales=("scales",), packing=Packing(group))
    for mode, bits, group in (("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16))
}
FRAME_PAIR = Format("frame_pair", 16, FLOAT_TYPES)  # a kernel for two frames, as llama.cpp stores it: each alone


@dataclass(frozen=True)
class Stored:
    """One tensor of a model as the file holds it."""

    format: Format
    shape: Shape  # of the numbers that it stands for
    parts: Mapping[str, FileTensor]  # "weight" and its companions
    rotation: int = 0  # length of the rotated runs in each row
    description: Mapping[str, Any] = field(default_factory=dict)  # in ComfyUI's terms; empty for a plain tensor
    is_channels_last: bool = False  # a kernel as MLX keeps it
    is_swapped: bool = False  # the lower half of its rows comes first

    @property
    def needed(self) -> list[FileTensor]:
        """Its parts but `input_scale`, which is for quantised activations."""
        return [tensor for role, tensor in self.parts.items() if role != "input_scale"]

    @property
    def is_padded(self) -> bool:
        """Whether the file holds more numbers than `shape` has."""
        is_exact = math.prod(self.shape) * self.format.bits == 8 * self.parts["weight"].nbytes
        return bool(self.format.tiled_scale_group) and not is_exact

    @property
    def is_by_rows(self) -> bool:
        """Whether each row of a matrix can be decoded alone."""
        return len(self.shape) == len(self.parts["weight"].storage_shape) == 2

    @property
    def is_packed(self) -> bool:
        """Whether MLX can multiply by the stored bytes. Otherwise they are decoded for each product."""
        packing = self.format.packing
        is_whole = self.is_by_rows and not self.is_padded
        return packing is not None and is_whole and self.shape[-1] % max(packing.group, 32) == 0

    @property
    def affine_group(self) -> int:
        """The group's size in the format's affine form, or 0 if this tensor has none."""
        group = self.format.affine_group
        is_exact = "weight_correction" not in self.parts  # a 16-bit bias, 128 steps large, would round that away
        return group if is_exact and self.is_by_rows and self.shape[-1] % max(group, 32) == 0 else 0
