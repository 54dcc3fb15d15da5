"""Quantised files written by ComfyUI's own quantiser, each with the float32 tensors that ComfyUI reads back from it."""

import json
from itertools import cycle

import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor

from qwenbridge.checkpoints.architecture import is_block_matrix
from support import tiny

# The `format` that a file records, ComfyUI's layout, and its options. A plain format is only a cast.
LAYOUTS = {
    "fp8": ("float8_e4m3fn", "TensorCoreFP8E4M3Layout", {"scale": "recalculate"}),
    "fp8_e5m2": ("float8_e5m2", "TensorCoreFP8E5M2Layout", {"scale": "recalculate"}),
    "mxfp8": ("mxfp8", "TensorCoreMXFP8Layout", {}),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", {}),
    "nvfp4_awq": ("nvfp4", "TensorCoreNVFP4Layout", {}),
    "int8": ("int8_tensorwise", "TensorWiseINT8Layout", {}),
    "int8_rows": ("int8_tensorwise", "TensorWiseINT8Layout", {"per_channel": True}),
    "int8_convrot": ("int8_tensorwise", "TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "w4a4": ("convrot_w4a4", "TensorCoreConvRotW4A4Layout", {}),
}
ROTATED = ("int8_convrot", "w4a4")
PLAIN = {
    "plain_fp8": torch.float8_e4m3fn,
    "plain_e5m2": torch.float8_e5m2,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
FORMATS = (*LAYOUTS, *PLAIN)


def marker(description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def quantised_layer(weight, name):
    """A layer's tensors by their endings, its description (None if plain), and the weight that ComfyUI reads back."""
    if name in PLAIN:
        return {"weight": weight.to(PLAIN[name])}, None, weight.to(PLAIN[name]).float()
    recorded, layout, options = LAYOUTS[name]
    outputs, inputs = weight.shape
    rotation = {"convrot_groupsize": next(n for n in (256, 64, 16, 4) if inputs % n == 0)} if name in ROTATED else {}
    description = {"format": recorded, **rotation} | ({"convrot": True} if options.get("convrot") else {})
    # AWQ divides the weight's columns by what it multiplies the inputs with.
    smoothing = torch.linspace(0.5, 2, inputs) if name == "nvfp4_awq" else torch.ones(inputs)
    parts = QuantizedTensor.from_float(weight / smoothing, layout, **options, **rotation).state_dict("weight")
    if name == "nvfp4_awq":
        parts["pre_quant_scale"] = smoothing

    linear = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).Linear(inputs, outputs, bias=False)
    linear.load_state_dict(parts | {"comfy_quant": marker(description)}, strict=False)
    return parts, description, linear.weight.dequantize().detach() * smoothing


def quantise(tensors, formats, record="marker"):
    """The file's tensors, its metadata and the dequantised twin.

    `formats` maps weights to names from FORMATS. One name goes to every block matrix, and a list takes turns among
    them. `record` is how the file describes its layers: "marker", "metadata" or "old" (for "fp8" only).
    """
    if not isinstance(formats, dict):
        matrices = [name for name, tensor in tensors.items() if is_block_matrix(name, tensor.shape)]
        formats = dict(zip(matrices, cycle([formats] if isinstance(formats, str) else formats)))
    stored, twin, described = dict(tensors), dict(tensors), {}
    for name, chosen in formats.items():
        layer = name.removesuffix(".weight")
        parts, description, twin[name] = quantised_layer(tensors[name], chosen)
        stored |= {f"{layer}.{ending}": part for ending, part in parts.items()}
        if description:
            described[layer] = description

    if record == "metadata":
        return stored, {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": described})}, twin
    if record == "old":
        stored = {name.replace(".weight_scale", ".scale_weight"): tensor for name, tensor in stored.items()}
        return stored | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}, None, twin
    return stored | {f"{layer}.comfy_quant": marker(each) for layer, each in described.items()}, None, twin


def save(tensors, path, formats, record="marker", prefix="", metadata=None):
    """Write `tensors` as `quantise` stores them, and return their dequantised twin."""
    stored, described, twin = quantise(tensors, formats, record)
    tiny.save(stored, path, prefix, (metadata or {}) | (described or {}) or None)
    return twin
