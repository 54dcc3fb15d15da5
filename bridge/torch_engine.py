"""The torch engine: ComfyUI's own models, built to the checkpoint's dimensions and given the pack's tokens."""

from dataclasses import replace
from typing import Any

import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.supported_models_base import ClipTarget

from .. import host
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.qwen import TextEncoder, require_head, require_tower
from ..encoders.clip_tokenizer import Tokens, rows_cut, sequence_ids, sequence_images, tokenizer_class
from ..encoders.passthrough import id_extras
from ..errors import QwenBridgeError
from ..families import Family
from ..notices import notify, warn
from . import machine, torch_gguf
from .family import Bridge, Origin
from .guard import add_guard
from .lora.checks import CheckedPatches
from .torch_tensors import dense_state_dict, foreign_format, is_single_file, state_dict
from .torch_tower import with_own_tower

_CORE_NAMES = {"lm_head.": "model.lm_head.", "model.visual.": "visual."}  # where core's encoders differ from the files


def missing_family(family: Family) -> str | None:
    """Why this ComfyUI cannot run the family on torch, with the remedy."""
    if (hand_over := family.hand_over) is None or hasattr(comfy.supported_models, hand_over.model_class):
        return None
    return (
        f"This ComfyUI has no {family.title} for the torch engine. Update ComfyUI to {hand_over.first_version} or newer"
    )


def require_family(family: Family) -> None:
    if problem := missing_family(family):
        raise QwenBridgeError(f"{problem}, or set engine to mlx.")


def require_formats(checkpoint: Checkpoint[Any], family: Family) -> None:
    if torch_gguf.is_gguf(checkpoint):
        torch_gguf.listed_name(checkpoint)
        notify(f"{checkpoint.name} is loaded by ComfyUI-GGUF, in the precision that it chooses.")
    elif form := foreign_format(checkpoint):
        raise QwenBridgeError(
            f"{checkpoint.name} holds {form} numbers, which torch cannot use. "
            f"Set engine to mlx, or use a bf16 file such as {family.bf16_file(checkpoint.name)}."
        )
    device = machine.torch_device(checkpoint.architecture.role)
    if checkpoint.has_fp8 and (problem := machine.fp8_problem(device)):
        raise QwenBridgeError(
            f"{checkpoint.name} holds fp8 numbers, which torch cannot use on {device.type} ({problem}). "
            f"Set engine to mlx, or use a bf16 file such as {family.bf16_file(checkpoint.name)}."
        )


def load_denoiser(
    origin: Origin, checkpoint: Checkpoint[Any], precision: str, disable_dynamic: bool = False
) -> ModelPatcher:
    bridge = origin.bridge
    if torch_gguf.is_gguf(checkpoint):  # its model is as another loader's, and not ours to change
        return add_guard(torch_gguf.load(checkpoint), replace(origin, checkpoint=None))
    options = {} if precision == "auto" else {"dtype": getattr(torch, precision)}
    if bridge.family.hand_over and is_single_file(checkpoint):
        patcher = comfy.sd.load_diffusion_model(str(checkpoint.path), options)
        return add_guard(host.extend(patcher, CheckedPatches), origin)
    if bridge.family.hand_over:
        patcher = comfy.sd.load_diffusion_model_state_dict(state_dict(checkpoint), options, None, disable_dynamic)
    else:
        patcher = _built_denoiser(bridge, checkpoint, precision, disable_dynamic)
    bridge.patch_on_torch(patcher)
    host.set_reloader(patcher, load_denoiser, origin, checkpoint, precision)
    return add_guard(host.extend(patcher, CheckedPatches), origin)


def _built_denoiser(bridge: Bridge, checkpoint: Checkpoint[Any], precision: str, disable_dynamic: bool) -> ModelPatcher:
    tensors, dtype = state_dict(checkpoint), None if precision == "auto" else getattr(torch, precision)
    config = bridge.model_config(checkpoint.architecture)
    config.quant_config = comfy.utils.detect_layer_quantization(tensors, "")
    device, supported = management.get_torch_device(), config.supported_inference_dtypes
    if dtype is not None and dtype not in supported:
        warn(f"ComfyUI's {bridge.family.title} overflows in {precision}, so on torch it runs with precision auto.")
        dtype = None
    cast = None
    if dtype is None:
        stored = None if config.quant_config else comfy.utils.weight_dtype(tensors)
        count = comfy.utils.calculate_parameters(tensors)
        dtype = management.unet_dtype(model_params=count, supported_dtypes=supported, weight_dtype=stored)
        cast = management.unet_manual_cast(None if config.quant_config else dtype, device, supported)
    config.set_inference_dtype(dtype, cast)

    patcher_class = ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    patcher = patcher_class(config.get_model(tensors), device, management.unet_offload_device())
    patcher.model.load_model_weights(tensors, "", assign=patcher.is_dynamic())
    return patcher


def load_clip(bridge: Bridge, checkpoint: Checkpoint[TextEncoder], disable_dynamic: bool = False) -> comfy.sd.CLIP:
    family = bridge.family
    key = family.encoder_key(checkpoint.architecture.width)
    if torch_gguf.is_gguf(checkpoint):
        clip = torch_gguf.load(checkpoint, type=str(family.clip_type))
    elif family.hand_over and is_single_file(checkpoint):
        clip = comfy.sd.load_clip([str(checkpoint.path)], clip_type=_clip_type(family))
    else:
        clip = _built_clip(bridge, checkpoint, key, disable_dynamic)
        host.set_reloader(clip.patcher, _encoder_patcher, bridge, checkpoint)
    if not hasattr(clip.cond_stage_model, key):  # core tells Qwen3-VL by its tower, which may not have reached it
        raise QwenBridgeError(
            f"On torch, ComfyUI takes {checkpoint.name} for another model's text encoder than {family.title}'s. "
            f"Set engine to mlx, or use {' or '.join(dict(family.official_encoders).values())}."
        )
    clip.tokenizer = tokenizer_class(family, key)()
    model = host.extend(clip.cond_stage_model, _WithIds)
    model.family, model.checkpoint = family, checkpoint
    host.extend(clip.patcher, CheckedPatches)
    return clip


def _built_clip(bridge: Bridge, checkpoint: Checkpoint[TextEncoder], key: str, disable_dynamic: bool) -> comfy.sd.CLIP:
    family, encoder, tensors = bridge.family, checkpoint.architecture, state_dict(checkpoint)
    if family.hand_over:
        return comfy.sd.load_text_encoder_state_dicts([tensors], None, _clip_type(family), {}, disable_dynamic)
    dimensions = encoder.decoder.config() | {"final_norm": encoder.has_final_norm, "lm_head": encoder.has_head}
    encoder_class = bridge.torch_encoder(key, comfy.sd.llama_detect([tensors]))
    assert encoder_class is not None
    return comfy.sd.CLIP(
        ClipTarget(tokenizer_class(family, key), with_own_tower(encoder_class, key, encoder)),
        parameters=comfy.utils.calculate_parameters(tensors),
        state_dict=[comfy.utils.state_dict_prefix_replace(tensors, _CORE_NAMES)],
        model_options={f"{key}_model_config": dimensions},
        disable_dynamic=disable_dynamic,
    )


def _clip_type(family: Family) -> comfy.sd.CLIPType:
    return comfy.sd.CLIPType[str(family.clip_type).upper()]


def load_vae(checkpoint: Checkpoint[Any], device: torch.device | None = None) -> comfy.sd.VAE:
    tensors, metadata = dense_state_dict(checkpoint), None if checkpoint.is_part else dict(checkpoint.source.metadata)
    architecture = checkpoint.architecture
    remedy = f"Use {architecture.families[0].official_vae}."
    try:
        vae = comfy.sd.VAE(dict(tensors), device=device, metadata=metadata)
        vae.throw_exception_if_invalid()
    except (RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise QwenBridgeError(f"ComfyUI cannot build a VAE from {checkpoint.name} ({cause}). {remedy}") from error
    weights = (each for name, each in vae.first_stage_model.state_dict().items() if architecture.is_resident(name))
    if (needed := sum(weight.is_floating_point() for weight in weights)) > len(tensors):  # the rest would stay unset
        warn(f"{checkpoint.name} has {len(tensors)} of a VAE's {needed} tensors, so pictures may be wrong. {remedy}")
    host.set_reloader(vae.patcher, _vae_patcher, checkpoint, device)
    return vae


def _vae_patcher(
    checkpoint: Checkpoint[Any], device: torch.device | None, disable_dynamic: bool = False
) -> ModelPatcher:
    return load_vae(checkpoint, device).patcher


def _encoder_patcher(
    bridge: Bridge, checkpoint: Checkpoint[TextEncoder], disable_dynamic: bool = False
) -> ModelPatcher:
    return load_clip(bridge, checkpoint, disable_dynamic).patcher


class _WithIds:
    """Core's encoder now adds the ids, and refuses work for which the file has no head or no vision tower."""

    family: Family
    checkpoint: Checkpoint[TextEncoder]

    def encode_token_weights(self, tokens: Tokens) -> tuple[Any, ...]:
        self._check_images(tokens)
        # Core keeps the user turn's opening where a prompt starts with a newline, which merges with the template's.
        use = self.family.encoder
        cut = [rows_cut(self.family, sequence_ids(tokens))] if use and use.dropped_tokens else []
        states, pooled, *extras = super().encode_token_weights(tokens, *cut)  # type: ignore[misc]
        return states, pooled, {**(extras[0] if extras else {}), **id_extras(self.family, tokens)}

    def generate(self, tokens: Tokens, *args: Any, **options: Any) -> Any:
        require_head(self.checkpoint)
        self._check_images(tokens)
        return super().generate(tokens, *args, **options)  # type: ignore[misc]

    def _check_images(self, tokens: Tokens) -> None:
        if sequence_images(tokens):
            require_tower(self.checkpoint)
