"""The torch engine: ComfyUI's own models, built to the checkpoint's dimensions and given the pack's tokens."""

import json
from functools import cache
from typing import Any

import comfy.model_management as management
import comfy.model_patcher
import comfy.quant_ops
import comfy.sd
import comfy.supported_models
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import flux, z_image

from ..checkpoints import Checkpoint
from ..checkpoints.formats import Stored
from ..checkpoints.qwen import TextEncoder
from ..encoders.clip_tokenizer import Tokens, tokenizer_class
from ..encoders.passthrough import id_extras
from ..errors import QwenBridgeError
from ..families import FLUX2_KLEIN, QWEN_IMAGE_21, Z_IMAGE, Family
from ..notices import notify
from . import machine
from .family import Bridge
from .generation import require_head
from .guard import add_guard
from .patch_checks import checking_patches

# Core's encoder class for a family, from its key and from what `llama_detect` finds.
_ENCODERS = {
    Z_IMAGE: lambda key, found: z_image.te(**found),
    FLUX2_KLEIN: lambda key, found: flux.klein_te(model_type=key, **found),
}
# Families that ComfyUI 0.30.0 lacks, and which core loads by itself: its class, its first version, its CLIP type.
_HANDED_OVER = {QWEN_IMAGE_21: ("QwenImage21", "0.37.0", "QWEN_IMAGE")}
_CORE_NAMES = {"lm_head.weight": "model.lm_head.weight"}  # where core's encoders differ from the files


def require_family(family: Family) -> None:
    if family in _HANDED_OVER and not hasattr(comfy.supported_models, _HANDED_OVER[family][0]):
        raise QwenBridgeError(
            f"This ComfyUI has no {family.title} for the torch engine. "
            f"Update ComfyUI to {_HANDED_OVER[family][1]} or newer, or set engine to mlx."
        )


def require_formats(checkpoint: Checkpoint[Any], family: Family) -> None:
    device = machine.torch_device(checkpoint.architecture.role)
    if checkpoint.has_fp8 and (problem := machine.fp8_problem(device)):
        raise QwenBridgeError(
            f"{checkpoint.name} holds fp8 numbers, which torch cannot use on {device.type} ({problem}). "
            f"Set engine to mlx, or use a bf16 file such as {family.bf16_file(checkpoint.name)}."
        )


def load_model(
    bridge: Bridge, checkpoint: Checkpoint[Any], precision: str, disable_dynamic: bool = False
) -> ModelPatcher:
    dtype = None if precision == "auto" else getattr(torch, precision)
    if bridge.family in _HANDED_OVER:
        path = str(checkpoint.header.path)
        return add_guard(_checking(comfy.sd.load_diffusion_model(path, {"dtype": dtype} if dtype else {})))

    tensors = _state_dict(checkpoint)
    config = bridge.model_config(checkpoint.architecture)
    config.quant_config = comfy.utils.detect_layer_quantization(tensors, "")
    device, supported = management.get_torch_device(), config.supported_inference_dtypes
    if dtype is not None and dtype not in supported:
        notify(f"ComfyUI's {bridge.family.title} overflows in {precision}, so on torch it runs with precision auto.")
        dtype = None
    cast = None
    if dtype is None:
        stored = None if config.quant_config else comfy.utils.weight_dtype(tensors)
        count = comfy.utils.calculate_parameters(tensors)
        dtype = management.unet_dtype(model_params=count, supported_dtypes=supported, weight_dtype=stored)
        cast = management.unet_manual_cast(None if config.quant_config else dtype, device, supported)
    config.set_inference_dtype(dtype, cast)

    patcher_class = ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    patcher = _checking(patcher_class(config.get_model(tensors), device, management.unet_offload_device()))
    patcher.model.load_model_weights(tensors, "", assign=patcher.is_dynamic())
    patcher.cached_patcher_init = (load_model, (bridge, checkpoint, precision))
    return add_guard(patcher)


def load_clip(
    family: Family, key: str, checkpoint: Checkpoint[TextEncoder], disable_dynamic: bool = False
) -> comfy.sd.CLIP:
    if family in _HANDED_OVER:
        clip_type = comfy.sd.CLIPType[_HANDED_OVER[family][2]]
        clip = comfy.sd.load_clip([str(checkpoint.header.path)], clip_type=clip_type)
        clip.tokenizer = tokenizer_class(family, key)()
    else:
        tensors, encoder = _state_dict(checkpoint), checkpoint.architecture
        dimensions = {
            "vocab_size": encoder.decoder.vocabulary,
            "hidden_size": encoder.decoder.width,
            "intermediate_size": encoder.decoder.mlp_width,
            "num_hidden_layers": encoder.decoder.depth,
            "num_attention_heads": encoder.decoder.heads,
            "num_key_value_heads": encoder.decoder.key_heads,
            "final_norm": encoder.has_final_norm,
            "lm_head": encoder.has_head,
        }
        clip = comfy.sd.CLIP(
            ClipTarget(tokenizer_class(family, key), _ENCODERS[family](key, comfy.sd.llama_detect([tensors]))),
            parameters=comfy.utils.calculate_parameters(tensors),
            state_dict=[{_CORE_NAMES.get(name, name): tensor for name, tensor in tensors.items()}],
            model_options={f"{key}_model_config": dimensions},
            disable_dynamic=disable_dynamic,
        )
        clip.patcher.cached_patcher_init = (_encoder_patcher, (family, key, checkpoint))
    clip.cond_stage_model.__class__ = _extended(clip.cond_stage_model.__class__, family)
    clip.cond_stage_model.checkpoint = checkpoint
    _checking(clip.patcher)
    return clip


def load_vae(checkpoint: Checkpoint[Any], device: torch.device | None = None) -> comfy.sd.VAE:
    path = str(checkpoint.header.path)
    tensors, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    vae = comfy.sd.VAE(tensors, device=device, metadata=metadata)
    vae.throw_exception_if_invalid()
    vae.patcher.cached_patcher_init = (comfy.sd.load_vae_patcher, (path, metadata, device))
    return vae


def _encoder_patcher(
    family: Family, key: str, checkpoint: Checkpoint[TextEncoder], disable_dynamic: bool = False
) -> ModelPatcher:
    """How ComfyUI loads the encoder again, when a node needs it without dynamic memory management."""
    return load_clip(family, key, checkpoint, disable_dynamic).patcher


def _checking(patcher: ModelPatcher) -> ModelPatcher:
    patcher.__class__ = checking_patches(patcher.__class__)
    return patcher


@cache
def _extended(encoder_class: Any, family: Family) -> type:
    """Core's encoder, which now adds the ids, and refuses to write where it would take its embeddings for a head."""

    def encode_token_weights(self: Any, tokens: Tokens) -> tuple[Any, ...]:
        states, pooled, *extras = encoder_class.encode_token_weights(self, tokens)
        return states, pooled, {**(extras[0] if extras else {}), **id_extras(family, tokens)}

    def generate(self: Any, *args: Any, **options: Any) -> Any:
        require_head(self.checkpoint)
        return encoder_class.generate(self, *args, **options)

    methods = {"encode_token_weights": encode_token_weights, "generate": generate}
    return type(encoder_class.__name__, (encoder_class,), methods)


def _state_dict(checkpoint: Checkpoint[Any]) -> dict[str, torch.Tensor]:
    """The file's tensors under core's names, each quantised layer with the marker that core's layers read."""
    in_file = comfy.utils.load_torch_file(str(checkpoint.header.path))
    # An old scaled file asks for full-precision products by the size of its flag.
    is_full_precision = any(key.endswith("scaled_fp8") and flag.numel() == 2 for key, flag in in_file.items())
    defaults = {"full_precision_matrix_mult": True} if is_full_precision else {}
    tensors = {}
    for name, pieces in checkpoint.tensors.items():
        if not any(piece.description for piece in pieces):
            parts = [in_file[piece.parts["weight"].name] for piece in pieces]
            tensors[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
            continue
        stored, layer = _whole(checkpoint, name, pieces), name.removesuffix(".weight")
        tensors |= {f"{layer}.{role}": in_file[entry.name] for role, entry in stored.parts.items()}
        marker = json.dumps({**defaults, **stored.description}).encode()
        tensors[f"{layer}.comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
    return tensors


def _whole(checkpoint: Checkpoint[Any], name: str, pieces: tuple[Stored, ...]) -> Stored:
    if len(pieces) > 1:
        cause = "is quantised in separate parts"
    elif pieces[0].format.name not in comfy.quant_ops.QUANT_ALGOS:
        cause = f"is {pieces[0].format.name}"
    else:
        return pieces[0]
    raise QwenBridgeError(
        f"In {checkpoint.name}, {name} {cause}, which this ComfyUI cannot read. "
        "Set engine to mlx, or use the model's bf16 file."
    )
