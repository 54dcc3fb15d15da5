"""The torch engine: ComfyUI's own models, built to the checkpoint's dimensions and given the pack's tokens."""

import json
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

from .. import host
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.formats import Stored
from ..checkpoints.qwen import TextEncoder, require_head
from ..checkpoints.source import FileTensor
from ..encoders.clip_tokenizer import Tokens, tokenizer_class
from ..encoders.passthrough import id_extras
from ..errors import QwenBridgeError
from ..families import Family
from ..notices import warn
from . import machine
from .family import Bridge, Origin
from .guard import add_guard
from .lora.checks import CheckedPatches

_CORE_NAMES = {"lm_head.weight": "model.lm_head.weight"}  # where core's encoders differ from the files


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
    device = machine.torch_device(checkpoint.architecture.role)
    if checkpoint.has_fp8 and (problem := machine.fp8_problem(device)):
        raise QwenBridgeError(
            f"{checkpoint.name} holds fp8 numbers, which torch cannot use on {device.type} ({problem}). "
            f"Set engine to mlx, or use a bf16 file such as {family.bf16_file(checkpoint.name)}."
        )


def load_denoiser(
    origin: Origin, checkpoint: Checkpoint[Any], precision: str, disable_dynamic: bool = False
) -> ModelPatcher:
    dtype = None if precision == "auto" else getattr(torch, precision)
    bridge = origin.bridge
    if bridge.family.hand_over:
        patcher = comfy.sd.load_diffusion_model(str(checkpoint.path), {"dtype": dtype} if dtype else {})
        return add_guard(host.extend(patcher, CheckedPatches), origin)

    tensors = _state_dict(checkpoint)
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
    host.set_reloader(patcher, load_denoiser, origin, checkpoint, precision)
    return add_guard(host.extend(patcher, CheckedPatches), origin)


def load_clip(bridge: Bridge, checkpoint: Checkpoint[TextEncoder], disable_dynamic: bool = False) -> comfy.sd.CLIP:
    family, encoder = bridge.family, checkpoint.architecture
    key = family.encoder_key(encoder.decoder.width)
    if family.hand_over:
        clip = comfy.sd.load_clip([str(checkpoint.path)], clip_type=comfy.sd.CLIPType[str(family.clip_type).upper()])
        clip.tokenizer = tokenizer_class(family, key)()
    else:
        tensors = _state_dict(checkpoint)
        dimensions = encoder.decoder.config() | {"final_norm": encoder.has_final_norm, "lm_head": encoder.has_head}
        clip = comfy.sd.CLIP(
            ClipTarget(tokenizer_class(family, key), bridge.torch_encoder(key, comfy.sd.llama_detect([tensors]))),
            parameters=comfy.utils.calculate_parameters(tensors),
            state_dict=[{_CORE_NAMES.get(name, name): tensor for name, tensor in tensors.items()}],
            model_options={f"{key}_model_config": dimensions},
            disable_dynamic=disable_dynamic,
        )
        host.set_reloader(clip.patcher, _encoder_patcher, bridge, checkpoint)
    model = host.extend(clip.cond_stage_model, _WithIds)
    model.family, model.checkpoint = family, checkpoint
    host.extend(clip.patcher, CheckedPatches)
    return clip


def load_vae(checkpoint: Checkpoint[Any], device: torch.device | None = None) -> comfy.sd.VAE:
    path = str(checkpoint.path)
    tensors, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    remedy = f"Use {checkpoint.architecture.families[0].official_vae}."
    try:
        vae = comfy.sd.VAE(dict(tensors), device=device, metadata=metadata)
        vae.throw_exception_if_invalid()
    except (RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise QwenBridgeError(f"ComfyUI cannot build a VAE from {checkpoint.name} ({cause}). {remedy}") from error
    if (needed := len(vae.first_stage_model.state_dict())) > len(tensors):  # ComfyUI would leave the rest unset
        warn(f"{checkpoint.name} has {len(tensors)} of a VAE's {needed} tensors, so pictures may be wrong. {remedy}")
    host.set_reloader(vae.patcher, comfy.sd.load_vae_patcher, path, metadata, device)
    return vae


def _encoder_patcher(
    bridge: Bridge, checkpoint: Checkpoint[TextEncoder], disable_dynamic: bool = False
) -> ModelPatcher:
    return load_clip(bridge, checkpoint, disable_dynamic).patcher


class _WithIds:
    """Core's encoder now adds the ids, and refuses to generate where it would take its embeddings for a head."""

    family: Family
    checkpoint: Checkpoint[TextEncoder]

    def encode_token_weights(self, tokens: Tokens) -> tuple[Any, ...]:
        states, pooled, *extras = super().encode_token_weights(tokens)  # type: ignore[misc]
        return states, pooled, {**(extras[0] if extras else {}), **id_extras(self.family, tokens)}

    def generate(self, *args: Any, **options: Any) -> Any:
        require_head(self.checkpoint)
        return super().generate(*args, **options)  # type: ignore[misc]


def _state_dict(checkpoint: Checkpoint[Any]) -> dict[str, torch.Tensor]:
    """The file's tensors under core's names, each quantised layer with the marker that core's layers read."""
    paths = dict.fromkeys(tensor.path for tensor in checkpoint.source.tensors.values())
    files = {path: comfy.utils.load_torch_file(str(path)) for path in paths}

    def read(tensor: FileTensor) -> torch.Tensor:
        return files[tensor.path][tensor.name]

    # An old scaled file asks for full-precision products by the size of its flag.
    flags = (tensor for name, tensor in checkpoint.source.tensors.items() if name.endswith("scaled_fp8"))
    is_full_precision = any(read(flag).numel() == 2 for flag in flags)
    defaults = {"full_precision_matrix_mult": True} if is_full_precision else {}
    tensors = {}
    for name, pieces in checkpoint.tensors.items():
        if not any(piece.description for piece in pieces):
            parts = [read(piece.parts["weight"]) for piece in pieces]
            tensors[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
            continue
        stored, layer = _whole(checkpoint, name, pieces), name.removesuffix(".weight")
        tensors |= {f"{layer}.{role}": read(tensor) for role, tensor in stored.parts.items()}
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
