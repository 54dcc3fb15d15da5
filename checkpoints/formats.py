"""The number formats of ComfyUI's files, and which one each layer of a file is in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import QwenBridgeError
from .header import Entry, Header, Shape

DEFAULT_ROTATION = 256


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # per weight, without scales
    resident_bits: float  # per weight in MLX, with scales
    types: tuple[str, ...]  # that the weight may be stored as
    scales: tuple[str, ...] = ()  # tensors that must lie beside the weight
    tiled_scale_group: int = 0  # inputs per block scale, where those are tiled; the weight is padded to a multiple
    always_rotated: bool = False

    @property
    def is_dense(self) -> bool:
        return self.bits >= 16


FORMATS = {
    row.name: row
    for row in (
        Format("float32", 32, 32, ("F32",)),
        Format("bfloat16", 16, 16, ("BF16",)),
        Format("float16", 16, 16, ("F16",)),
        Format("float8_e4m3fn", 8, 8.25, ("F8_E4M3", "U8")),
        Format("float8_e5m2", 8, 8, ("F8_E5M2", "U8")),
        Format("mxfp8", 8, 8.25, ("F8_E4M3", "U8"), ("weight_scale",), tiled_scale_group=32),
        Format("nvfp4", 4, 4.5, ("U8",), ("weight_scale", "weight_scale_2"), tiled_scale_group=16),
        Format("int8_tensorwise", 8, 8.25, ("I8",), ("weight_scale",)),
        Format("convrot_w4a4", 4, 4.25, ("I8", "U8"), ("weight_scale",), always_rotated=True),
        Format("asym_w4a8_int8", 4, 4.5, ("I8", "U8"), ("weight_s_rel", "weight_s_channel"), always_rotated=True),
    )
}

# Without a description, the stored type is the value.
_PLAIN = {FORMATS[name].types[0]: FORMATS[name] for name in list(FORMATS)[:5]}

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
    parts: Mapping[str, Entry]  # "weight" and its companions
    rotation: int = 0  # length of the rotated runs in each row
    description: Mapping[str, Any] = field(default_factory=dict)  # in ComfyUI's terms; empty for a plain tensor


def stored_tensors(header: Header, names: Mapping[str, str]) -> dict[str, Stored]:
    """The format of each tensor in `names`, which maps names in the file to the same without the file's prefix."""
    described = _described_layers(header)
    return {name: _stored(header, header.entries[name], short, described) for name, short in names.items()}


def is_companion(name: str) -> bool:
    """Whether a tensor only describes another."""
    ending = name.rpartition(".")[2]
    return ending in _COMPANIONS or ending == "scaled_fp8"


def _described_layers(header: Header) -> Mapping[str, Any]:
    text = header.metadata.get("_quantization_metadata")
    return _description(header, text, "the file").get("layers", {}) if text else {}


def _description(header: Header, text: str | bytes, subject: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise QwenBridgeError(
            f"{header.path.name} has a damaged quantisation record for {subject}. Download the file again."
        ) from None


def _stored(header: Header, entry: Entry, short_name: str, described: Mapping[str, Any]) -> Stored:
    layer = entry.name.removesuffix(".weight")
    parts = {"weight": entry} | {
        role: header.entries[f"{layer}.{ending}"]
        for ending, role in _COMPANIONS.items()
        if f"{layer}.{ending}" in header.entries
    }
    marker = parts.pop("comfy_quant", None)
    short_layer = short_name.removesuffix(".weight")
    spellings = (layer, short_layer, f"model.diffusion_model.{short_layer}")
    description = next((described[name] for name in spellings if name in described), None)
    if description is None and marker is not None:
        description = _description(header, header.read(marker).tobytes(), layer)
    if description is None:
        if entry.dtype not in _PLAIN:
            raise _unreadable(header, layer, f"holds {entry.dtype} numbers with no record of their format")
        # The old scaled form is a plain fp8 tensor with a scale beside it.
        description = {"format": _PLAIN[entry.dtype].name} if "weight_scale" in parts else {}

    format_name = description.get("format") if description else _PLAIN[entry.dtype].name
    if format_name not in FORMATS:
        raise _unreadable(header, layer, f"is in the number format {format_name!r}, which QwenBridge does not know")
    row = FORMATS[format_name]
    if entry.dtype not in row.types:
        raise _unreadable(header, layer, f"is marked {row.name} but holds {entry.dtype} numbers")
    if missing := [scale for scale in row.scales if scale not in parts]:
        raise _unreadable(header, layer, f"is {row.name} but has no {missing[0]}")

    shape = (*entry.shape[:-1], entry.shape[-1] * 2) if row.bits == 4 else entry.shape
    options = {**(description.get("params") or {}), **description}
    rotated = row.always_rotated or options.get("convrot", False)
    rotation = int(options.get("convrot_groupsize", DEFAULT_ROTATION)) if rotated else 0
    if rotated and (rotation not in (4**power for power in range(1, 8)) or shape[-1] % rotation):
        raise _unreadable(header, layer, f"is rotated in runs of {rotation}, no power of 4 that divides {shape[-1]}")
    return Stored(row, shape, parts, rotation, description)


def _unreadable(header: Header, layer: str, cause: str) -> QwenBridgeError:
    return QwenBridgeError(
        f"In {header.path.name}, {layer} {cause}. Use the model's bf16 file, or one in "
        f"{', '.join(name for name, row in FORMATS.items() if not row.is_dense)}."
    )
