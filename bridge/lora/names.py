"""What trainers call a model's layers: a wider map of names than the one that ComfyUI gives `comfy.lora`."""

from collections.abc import Iterator
from typing import Any

import comfy.lora
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ...checkpoints.architecture import Architecture, Denoiser, other_names_of

KeyMap = dict[str, Any]  # a module's name in a LoRA to a weight's key, or to (key, (axis, start, length), function)

_MODEL_PREFIXES = (
    "", "model.", "transformer.", "diffusion_model.", "diffusion_model.model.", "model.diffusion_model.",
    "base_model.model.", "base_model.model.model.",
)  # fmt: skip
_MODEL_STEMS = ("lora_unet_", "lora_unet_model_", "lora_transformer_", "lycoris_")  # these turn dots to underscores
_ENCODER_PREFIXES = ("text_encoder.", "text_encoder.model.", "text_encoders.", "te.", "te.model.")
_ENCODER_STEMS = ("lora_te_", "lora_te_model_", "lora_te1_", "lora_te1_model_")


def model_keys(model: ModelPatcher, kind: type[Denoiser]) -> KeyMap:
    weights = model.model.diffusion_model.state_dict()
    targets = {name: target for key in weights for name, target in _spellings(kind, key, weights[key].shape)}
    for module, other in kind.swapped_names.items():
        targets[other] = (f"diffusion_model.{module}.weight", None, comfy.utils.swap_scale_shift)
    return comfy.lora.model_lora_keys_unet(model.model, {}) | _prefixed(targets, _MODEL_PREFIXES, _MODEL_STEMS)


def _spellings(kind: type[Architecture], key: str, shape: torch.Size) -> Iterator[tuple[str, Any]]:
    """Each name of a weight's module, and of its equal parts, with what a patch under that name changes."""
    module, target = key.removesuffix(".weight"), f"diffusion_model.{key}"
    if module == key and "." in key:  # a bias or a scale, which go with their module
        return
    yield module, target
    for part in other_names_of(kind, module, shape[0]):
        yield part.name, target if part.rows == shape[0] else (target, (0, part.first_row, part.rows))


def encoder_keys(encoder: torch.nn.Module) -> KeyMap:
    targets: KeyMap = {}
    for key in encoder.state_dict():
        module = key.partition(".transformer.model.")[2].removesuffix(".weight")
        if module and key.endswith(".weight"):
            targets |= {module: key, f"language_model.{module}": key}
    return comfy.lora.model_lora_keys_clip(encoder, {}) | _prefixed(targets, _ENCODER_PREFIXES, _ENCODER_STEMS)


def _prefixed(targets: KeyMap, prefixes: tuple[str, ...], stems: tuple[str, ...]) -> KeyMap:
    dotted = {prefix + name: target for prefix in prefixes for name, target in targets.items()}
    return dotted | {stem + name.replace(".", "_"): target for stem in stems for name, target in targets.items()}
