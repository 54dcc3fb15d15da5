"""The checks around every sampling run on either engine. They come before ComfyUI loads any weights."""

from typing import Any, NoReturn

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ..errors import QwenBridgeError
from ..families import Family
from .family import Origin

_KEY = "qwenbridge"


def add_guard(model: ModelPatcher, origin: Origin) -> ModelPatcher:
    """Have every sampler check its job on this patcher and its clones, which all carry `origin`."""
    model.set_attachments(_KEY, origin)
    if not model.get_wrappers(WrappersMP.OUTER_SAMPLE, _KEY):
        model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, _guarded_run)
    return model


def attached_origin(model: ModelPatcher) -> Origin | None:
    origin: Origin | None = model.get_attachment(_KEY)
    return origin


def picture_size(family: Family, latent: torch.Tensor) -> tuple[int, int]:
    return latent.shape[-1] * family.latent_scale, latent.shape[-2] * family.latent_scale


def refuse_non_finite(when: str) -> NoReturn:
    raise QwenBridgeError(
        f"The model gave NaN or infinite values {when}. Lower cfg or a LoRA's strength, or set precision to "
        "bfloat16 or float32. If that does not help, the model file is damaged: download it again."
    )


def _guarded_run(
    executor: WrapperExecutor, noise: torch.Tensor, latent: torch.Tensor, *args: Any, **options: Any
) -> Any:
    guider = executor.class_obj
    origin: Origin = guider.model_patcher.get_attachment(_KEY)
    family = origin.bridge.family
    _check_latent(family, latent)
    conds = [cond for conditioning in guider.conds.values() for cond in conditioning]
    if any("cross_attn" not in cond for cond in conds):
        raise QwenBridgeError(
            f"{family.title} cannot run without a prompt. Connect every conditioning of the guider, if only to an "
            "empty prompt."
        )
    origin.bridge.prepare(conds, origin, *picture_size(family, latent))

    # A torch model of core's may keep a prompt's keys and values even when a LoRA has changed the weights since.
    forget_prompts = getattr(guider.model_patcher.model.diffusion_model, "clear_kv_cache", lambda: None)
    forget_prompts()
    try:
        result = executor(noise, latent, *args, **options)
    finally:
        forget_prompts()
    if not result.isfinite().all():
        refuse_non_finite("during sampling")
    return result


def _check_latent(family: Family, latent: torch.Tensor) -> None:
    if not family.is_latent(latent.shape):
        raise QwenBridgeError(
            f"The latent has the shape {list(latent.shape)}, and {family.title}'s have {family.latent_channels} "
            "channels. Encode the image with this model's VAE."
        )
    family.check_size(*picture_size(family, latent), family.latent_scale)
    if not latent.isfinite().all():
        raise QwenBridgeError("The latent to start from holds NaN or infinite values. Check the node that made it.")
