"""Which number format each layer of a file is in, and the shape that it stands for."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import QwenBridgeError
from .formats import (
    COMFYUI_FORMATS,
    FLOAT_TYPES,
    FRAME_PAIR,
    GGUF_FORMATS,
    MLX_AFFINE,
    MLX_FLOATS,
    MLX_GROUPS,
    Format,
    Stored,
)
from .source import FileTensor, Shape, Source

DESCRIPTIONS_KEY = "_quantization_metadata"
DEFAULT_ROTATION = 256
_ROTATIONS = (4, 16, 64, 256, 1024, 4096)

_PLAIN = {form.types[0]: form for form in (COMFYUI_FORMATS | GGUF_FORMATS).values() if form.is_plain}

# What may lie beside `L.weight`, by its ending in the file and its present-day name.
_COMPANIONS = {
    ending: ending
    for ending in (
        "weight_scale", "weight_scale_2", "weight_codebook", "weight_s_rel", "weight_s_channel", "weight_correction",
        "pre_quant_scale", "input_scale", "comfy_quant", "scales", "biases", "second_frame",
    )
} | {"scale_weight": "weight_scale", "scale_input": "input_scale"}  # fmt: skip


def is_companion(name: str) -> bool:
    """Whether a tensor only describes another."""
    ending = name.rpartition(".")[2]
    return ending in _COMPANIONS or ending == "scaled_fp8" or name.endswith(".comfy_attention.config")


def described_layers(source: Source) -> Mapping[str, Any]:
    """Each layer's description in the file's metadata, which overrides its marker."""
    text = source.metadata.get(DESCRIPTIONS_KEY)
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


def stored_tensor(source: Source, name: str, prefix: str, described: Mapping[str, Any], group: int) -> Stored:
    """The tensor that the file calls `name`. `prefix` is what the file puts before every name of the model.

    A layer in MLX's format is read with groups of `group`, if its shapes allow that.
    """
    weight, layer = source.tensors[name], name.removesuffix(".weight")
    parts = {"weight": weight} | {
        role: source.tensors[f"{layer}.{ending}"]
        for ending, role in _COMPANIONS.items()
        if f"{layer}.{ending}" in source.tensors
    }
    marker, bare = parts.pop("comfy_quant", None), layer.removeprefix(prefix)
    description: dict[str, Any] = {}
    if listed := [each for each in (layer, bare, f"model.diffusion_model.{bare}") if each in described]:
        description = _record(source, described[listed[0]], layer)
    elif marker is not None:
        description = _parsed(source, marker.read().tobytes(), layer)
    elif "scales" not in parts:
        if weight.dtype not in _PLAIN:
            raise unreadable(source, layer, f"holds {weight.dtype} numbers with no record of their format")
        if "second_frame" in parts:
            return _frame_pair(source, layer, parts)
        if "weight_scale" not in parts:
            return Stored(_PLAIN[weight.dtype], weight.shape, parts)
        description = {"format": _PLAIN[weight.dtype].name}  # the old scaled form

    if "scales" in parts:
        form, shape = _mlx_format(source, layer, parts, group)
    else:
        form, shape = _described_format(source, layer, parts, description)
    options = _record(source, description.get("params") or {}, layer) | description
    rotation = options.get("convrot_groupsize", DEFAULT_ROTATION)
    if not (form.always_rotated or options.get("convrot")):
        rotation = 0
    elif rotation not in _ROTATIONS or shape[-1] % rotation:
        raise unreadable(source, layer, f"is rotated in runs of {rotation!r}, no power of 4 that divides {shape[-1]}")
    return Stored(form, shape, parts, int(rotation), description)


def fitted(stored: Stored, shape: Shape) -> Stored:
    """A tensor, or some rows of one, read as `shape` where the file's layout allows that."""
    found, multiple = stored.shape, stored.format.tiled_scale_group
    is_padded = multiple and found == tuple(side + -side % multiple for side in shape)
    differs_by_ones = [side for side in found if side != 1] == [side for side in shape if side != 1]
    is_folded = len(shape) == 5 and found == (shape[0] * shape[1], *shape[2:])  # ggml has four axes at most
    is_table = stored.format.is_dense and len(found) == 2 and shape == (math.prod(found),)  # of one vector's runs
    if is_padded or differs_by_ones or is_folded or is_table:
        return replace(stored, shape=shape)
    if "biases" in stored.parts and (form := _affine_readings(stored.parts).get(shape[-1])):
        return replace(stored, format=form, shape=(found[0], shape[-1]))
    return stored


def _frame_pair(source: Source, layer: str, parts: Mapping[str, FileTensor]) -> Stored:
    first, second = parts["weight"], parts["second_frame"]
    if first.shape != second.shape or len(first.shape) != 4 or not {first.dtype, second.dtype} <= set(FLOAT_TYPES):
        raise unreadable(source, layer, f"has the frames {list(first.shape)} and {list(second.shape)} in {first.dtype}")
    return Stored(FRAME_PAIR, (*first.shape[:2], 2, *first.shape[2:]), parts)


def _mlx_format(source: Source, layer: str, parts: Mapping[str, FileTensor], group: int) -> tuple[Format, Shape]:
    weight, scales = parts["weight"], parts["scales"]
    groups = math.prod(scales.shape[1:])
    if weight.dtype == "U32" and len(weight.shape) == 2 and groups and scales.shape == (weight.shape[0], groups):
        (rows, words), biases = weight.shape, parts.get("biases")
        if biases is None and scales.dtype == "U8" and words % groups == 0 and words // groups in MLX_FLOATS:
            form = MLX_FLOATS[words // groups]
            return form, (rows, words * 32 // form.bits)
        is_affine = biases and biases.shape == scales.shape and {scales.dtype, biases.dtype} <= set(FLOAT_TYPES)
        if is_affine and (readings := _affine_readings(parts)):
            inputs = groups * group if groups * group in readings else next(iter(readings))
            return readings[inputs], (rows, inputs)
    found = ", ".join(f"{role} {part.dtype} {list(part.shape)}" for role, part in parts.items())
    raise unreadable(source, layer, f"is quantised in none of MLX's ways ({found})")


def _affine_readings(parts: Mapping[str, FileTensor]) -> dict[int, Format]:
    """By number of inputs. The shapes give only the product of bits and group: 4 x 64 looks like 8 x 32."""
    words, groups = parts["weight"].shape[1], parts["scales"].shape[1]
    return {
        groups * group: form
        for group in MLX_GROUPS
        for bits, form in MLX_AFFINE.items()
        if groups * group * bits == 32 * words
    }


def _described_format(
    source: Source, layer: str, parts: Mapping[str, FileTensor], description: Mapping[str, Any]
) -> tuple[Format, Shape]:
    weight = parts["weight"]
    if (form := COMFYUI_FORMATS.get(str(description.get("format")))) is None:
        cause = f"is in the number format {description.get('format')!r}, which QwenBridge does not know"
        raise unreadable(source, layer, cause)
    inputs, spare_bits = divmod(weight.shape[-1] * weight.storage_type.itemsize * 8, form.bits)
    if weight.dtype not in form.types or spare_bits:
        raise unreadable(source, layer, f"is marked {form.name} but holds {weight.dtype} numbers")
    shape = (*weight.shape[:-1], inputs)
    if fault := _scale_fault(form, shape, parts):
        raise unreadable(source, layer, f"is {form.name} but has {fault}")
    return form, shape


def _scale_fault(form: Format, shape: Shape, parts: Mapping[str, FileTensor]) -> str | None:
    """Scales of another form belong to another format, and would give noise."""
    if missing := [scale for scale in form.scales if scale not in parts]:
        return f"no {missing[0]}"
    rows, fits = shape[0], {}
    if factor := parts.get(form.factor):
        by_row = ((rows,), (rows, 1)) if len(shape) == 2 else ()
        fits[form.factor] = factor.dtype in FLOAT_TYPES and (math.prod(factor.shape) == 1 or factor.shape in by_row)
    if form.tiled_scale_group:
        tiles = math.ceil(rows / 128) * math.ceil(shape[-1] / form.tiled_scale_group / 4)
        fits["weight_scale"] = parts["weight_scale"].nbytes == 512 * tiles and shape[-1] % form.tiled_scale_group == 0
    if relative := parts.get("weight_s_rel"):
        groups = math.prod(relative.shape[1:])
        fits["weight_s_rel"] = relative.shape == (rows, groups) and groups > 0 and shape[-1] % groups == 0
    wrong = [role for role, fit in fits.items() if not fit]
    return f"a {wrong[0]} of {parts[wrong[0]].dtype} {list(parts[wrong[0]].shape)}" if wrong else None


def unreadable(source: Source, layer: str, cause: str) -> QwenBridgeError:
    return QwenBridgeError(
        f"In {source.path.name}, {layer} {cause}. Use the model's bf16 file, or one in "
        f"{', '.join(name for name, form in COMFYUI_FORMATS.items() if not form.is_dense)}."
    )
