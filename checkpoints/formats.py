"""The number formats of ComfyUI's files, and which one each layer of a file is in."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import QwenBridgeError
from .source import FileTensor, Shape, Source

DEFAULT_ROTATION = 256
_ROTATIONS = (4, 16, 64, 256, 1024, 4096)


@dataclass(frozen=True)
class Packing:
    """How MLX multiplies by a format's bytes as they are. It wants scales for each group, even if the file has none."""

    group: int  # inputs that share a scale
    added_bytes: int = 0  # for each group, beyond what the file has
    added_numbers: int = 0  # the same, in the type of the weights


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # per weight, without scales
    types: tuple[str, ...]  # that the weight may be stored as
    is_plain: bool = False  # a tensor of its first type needs no description to be in this format
    values_per_item: int = 1  # weights in each stored number
    scales: tuple[str, ...] = ()  # tensors that must lie beside the weight
    factor: str = "weight_scale"  # the one of them, if present, that multiplies the whole weight or each row
    packing: Packing | None = None  # None where the bytes must be decoded for each product
    tiled_scale_group: int = 0  # inputs per block scale, where those are tiled; the weight is padded to a multiple
    always_rotated: bool = False
    has_fp8: bool = False  # in its weights or its scales

    @property
    def is_dense(self) -> bool:
        return self.bits >= 16


_FLOAT_TYPES = ("F32", "BF16", "F16")
_E4M3, _NIBBLES, _SCALE = ("F8_E4M3", "U8"), ("I8", "U8"), ("weight_scale",)
_AS_INTEGERS = Packing(128, added_numbers=2)  # a scale of 1, and a bias that makes unsigned codes signed

FORMATS = {
    form.name: form
    for form in (
        Format("float32", 32, ("F32",), is_plain=True),
        Format("bfloat16", 16, ("BF16",), is_plain=True),
        Format("float16", 16, ("F16",), is_plain=True),
        Format("float8_e4m3fn", 8, _E4M3, is_plain=True, packing=Packing(32, added_bytes=1), has_fp8=True),
        Format("float8_e5m2", 8, ("F8_E5M2", "U8"), is_plain=True, has_fp8=True),
        Format("mxfp8", 8, _E4M3, scales=_SCALE, factor="", packing=Packing(32), tiled_scale_group=32, has_fp8=True),
        Format(
            "nvfp4", 4, ("U8",), values_per_item=2, scales=(*_SCALE, "weight_scale_2"), factor="weight_scale_2",
            packing=Packing(16), tiled_scale_group=16, has_fp8=True,
        ),
        Format("int8_tensorwise", 8, ("I8",), scales=_SCALE, packing=_AS_INTEGERS),
        Format(
            "convrot_w4a4", 4, _NIBBLES, values_per_item=2, scales=_SCALE, packing=_AS_INTEGERS, always_rotated=True
        ),
        Format(
            "asym_w4a8_int8", 4, _NIBBLES, values_per_item=2, scales=("weight_s_rel", "weight_s_channel"), factor="",
            always_rotated=True,
        ),
    )
}  # fmt: skip

_PLAIN = {form.types[0]: form for form in FORMATS.values() if form.is_plain}

# What may lie beside `L.weight`, by its ending in the file and its present-day name.
_COMPANIONS = {
    ending: ending
    for ending in (
        "weight_scale", "weight_scale_2", "weight_codebook", "weight_s_rel", "weight_s_channel", "weight_correction",
        "pre_quant_scale", "input_scale", "comfy_quant",
    )
} | {"scale_weight": "weight_scale", "scale_input": "input_scale"}  # fmt: skip


@dataclass(frozen=True)
class Stored:
    """One tensor of a model as the file holds it."""

    format: Format
    shape: Shape  # of the numbers that it stands for
    parts: Mapping[str, FileTensor]  # "weight" and its companions
    rotation: int = 0  # length of the rotated runs in each row
    description: Mapping[str, Any] = field(default_factory=dict)  # in ComfyUI's terms; empty for a plain tensor

    @property
    def is_padded(self) -> bool:
        """Whether the file holds more numbers than `shape` has."""
        return math.prod(self.shape) * self.format.bits != 8 * self.parts["weight"].nbytes

    @property
    def is_packed(self) -> bool:
        """Whether MLX can multiply by the stored bytes. Otherwise they are decoded for each product."""
        packing = self.format.packing
        return packing is not None and self.shape[-1] % max(packing.group, 32) == 0 and not self.is_padded


def is_companion(name: str) -> bool:
    """Whether a tensor only describes another."""
    ending = name.rpartition(".")[2]
    return ending in _COMPANIONS or ending == "scaled_fp8"


def described_layers(source: Source) -> Mapping[str, Any]:
    """Each layer's description in the file's metadata, which overrides its marker."""
    text = source.metadata.get("_quantization_metadata")
    return _record(source, _parsed(source, text, "the file").get("layers"), "the file") if text else {}


def _parsed(source: Source, text: str | bytes, subject: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    return _record(source, value, subject)


def _record(source: Source, value: Any, subject: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise QwenBridgeError(
            f"{source.path.name} has a damaged quantisation record for {subject}. Download the file again."
        )
    return value


def stored_tensor(source: Source, name: str, prefix: str, described: Mapping[str, Any]) -> Stored:
    """The tensor that the file calls `name`. `prefix` is what the file puts before every name of the model."""
    weight, layer = source.tensors[name], name.removesuffix(".weight")
    parts = {"weight": weight} | {
        role: source.tensors[f"{layer}.{ending}"]
        for ending, role in _COMPANIONS.items()
        if f"{layer}.{ending}" in source.tensors
    }
    marker, bare = parts.pop("comfy_quant", None), layer.removeprefix(prefix)
    if listed := [each for each in (layer, bare, f"model.diffusion_model.{bare}") if each in described]:
        description = _record(source, described[listed[0]], layer)
    elif marker is not None:
        description = _parsed(source, marker.read().tobytes(), layer)
    elif weight.dtype not in _PLAIN:
        raise unreadable(source, layer, f"holds {weight.dtype} numbers with no record of their format")
    elif "weight_scale" in parts:  # the old scaled form
        description = {"format": _PLAIN[weight.dtype].name}
    else:
        return Stored(_PLAIN[weight.dtype], weight.shape, parts)

    if (form := FORMATS.get(str(description.get("format")))) is None:
        cause = f"is in the number format {description.get('format')!r}, which QwenBridge does not know"
        raise unreadable(source, layer, cause)
    if weight.dtype not in form.types:
        raise unreadable(source, layer, f"is marked {form.name} but holds {weight.dtype} numbers")
    shape = (*weight.shape[:-1], weight.shape[-1] * form.values_per_item)
    if fault := _scale_fault(form, shape, parts):
        raise unreadable(source, layer, f"is {form.name} but has {fault}")

    options = _record(source, description.get("params") or {}, layer) | description
    rotation = options.get("convrot_groupsize", DEFAULT_ROTATION)
    if not (form.always_rotated or options.get("convrot")):
        rotation = 0
    elif rotation not in _ROTATIONS or shape[-1] % rotation:
        raise unreadable(source, layer, f"is rotated in runs of {rotation!r}, no power of 4 that divides {shape[-1]}")
    return Stored(form, shape, parts, int(rotation), description)


def _scale_fault(form: Format, shape: Shape, parts: Mapping[str, FileTensor]) -> str | None:
    """Scales of another form belong to another format, and would give noise."""
    if missing := [scale for scale in form.scales if scale not in parts]:
        return f"no {missing[0]}"
    rows, fits = shape[0], {}
    if factor := parts.get(form.factor):
        by_row = ((rows,), (rows, 1)) if len(shape) == 2 else ()
        fits[form.factor] = factor.dtype in _FLOAT_TYPES and (math.prod(factor.shape) == 1 or factor.shape in by_row)
    if form.tiled_scale_group:
        tiles = math.ceil(rows / 128) * math.ceil(shape[-1] / form.tiled_scale_group / 4)
        fits["weight_scale"] = parts["weight_scale"].nbytes == 512 * tiles and shape[-1] % form.tiled_scale_group == 0
    wrong = [role for role, fit in fits.items() if not fit]
    return f"a {wrong[0]} of {parts[wrong[0]].dtype} {list(parts[wrong[0]].shape)}" if wrong else None


def unreadable(source: Source, layer: str, cause: str) -> QwenBridgeError:
    return QwenBridgeError(
        f"In {source.path.name}, {layer} {cause}. Use the model's bf16 file, or one in "
        f"{', '.join(name for name, form in FORMATS.items() if not form.is_dense)}."
    )
