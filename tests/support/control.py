"""Tiny ControlNets, and the models that they fit."""

from dataclasses import replace

import torch

from qwenbridge.checkpoints.architecture import other_names_of
from qwenbridge.models.qwen_image_21.control_tensors import QwenImage21Control
from qwenbridge.models.z_image.control_tensors import EMPTY_IF_UNTRAINED, ZImageControl
from support import tiny
from support.files import FILES

# ComfyUI's patch counts on the released 30 blocks.
MODELS = {
    "z_image": replace(tiny.Z_IMAGE, mlp_width=64, depth=30),
    "qwen_image_21": replace(tiny.QWEN_IMAGE_21, depth=4),
}
_FIRST = ZImageControl(256, 64)
_LATER = replace(_FIRST, hint_channels=33, adds_to_refiner=True)
CONTROLS = {
    "z_6": _FIRST,
    "z_15": replace(_LATER, depth=15),
    "z_15_empty_refiner": replace(_LATER, depth=15),
    "z_3": replace(_LATER, depth=3),
    "z_narrow": replace(_FIRST, width=128, depth=1),
    "qwen": QwenImage21Control(128, 384, depth=2),
}


def weights(name):
    tensors = tiny.weights(CONTROLS[name], seed=len(name))
    return tensors | ({EMPTY_IF_UNTRAINED: torch.zeros(256, 256)} if "empty" in name else {})


def as_released(architecture, tensors):
    """With diffusers' names, and fused weights in parts."""
    released = {}
    for name, tensor in tensors.items():
        parts = list(other_names_of(architecture, name.removesuffix(".weight"), len(tensor)))
        released |= {f"{each.name}.weight": tensor[each.first_row :][: each.rows].clone() for each in parts}
        released |= {} if parts else {name: tensor}
    return released


def write_all(models):
    """Each of CONTROLS as `NAME.safetensors`. Returns the files of MODELS."""
    for name, architecture in CONTROLS.items():
        tiny.save(as_released(architecture, weights(name)), models / "model_patches" / f"{name}.safetensors")
    files = {}
    for family, architecture in MODELS.items():
        name = FILES[family].model_name.replace("tiny/", "steered/")
        tiny.save(tiny.weights(architecture), models / "diffusion_models" / name)
        files[family] = replace(FILES[family], architecture=architecture, model_name=name)
    return files
