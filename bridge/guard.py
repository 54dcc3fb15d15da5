"""The checks around every sampling run on either engine. They come before ComfyUI loads any weights."""

from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from .. import host
from ..errors import QwenBridgeError
from ..families import Family
from ..notices import warn
from .control import check_patches
from .family import Origin, refuse_video
from .nag import watching_nag
from .negative import watching_negative
from .workflow import running_inputs, typed_size

_KEY = "qwenbridge"
_SIZE_KEY = "qwenbridge.size"


def add_guard(model: ModelPatcher, origin: Origin) -> ModelPatcher:
    """Have every sampler check its job on this patcher and its clones, which all carry `origin`."""
    model.set_attachments(_KEY, origin)
    if not model.get_wrappers(WrappersMP.OUTER_SAMPLE, _KEY):
        model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, _guarded_run)
        if origin.checkpoint is not None:  # a stock loader's model is not ours to change
            host.extend(model.model.model_sampling, _ExplainsMultiplier)
    return model


def expect_size(model: ModelPatcher, size: tuple[int, int] | None) -> None:
    """Tell the guard what size was asked for. It sees a latent only after that was rounded to the model's cells."""
    model.set_attachments(_SIZE_KEY, size)


def attached_origin(model: ModelPatcher) -> Origin | None:
    origin: Origin | None = model.get_attachment(_KEY)
    return origin


def picture_size(family: Family, latent: torch.Tensor) -> tuple[int, int]:
    return latent.shape[-1] * family.latent_scale, latent.shape[-2] * family.latent_scale


def sampler_name(sampler: Any) -> str:
    """As KSampler lists it, if it is one of those."""
    return str(getattr(getattr(sampler, "sampler_function", None), "__name__", "")).removeprefix("sample_")


def refuse_non_finite(when: str) -> NoReturn:
    raise QwenBridgeError(
        f"The model gave NaN or infinite values {when}. Lower cfg or a LoRA's strength, or set precision to "
        "bfloat16 or float32. If that does not help, the model file is damaged: download it again."
    )


class _ExplainsMultiplier:
    """For a model's `model_sampling`. Some stock nodes read its `multiplier`, which Flux's kind does not have."""

    def __getattr__(self, name: str) -> Any:
        if name == "multiplier":
            raise host.UnsetAttributeQwenBridgeError(
                "This node needs a timestep multiplier, which this model's schedule does not have on either engine. "
                "ModelNoiseScale and patch seam smoothing are made for models that work on pixels. Remove the node."
            )
        return super().__getattr__(name)  # type: ignore[misc]


def _guarded_run(
    executor: WrapperExecutor,
    noise: torch.Tensor,
    latent: torch.Tensor,
    sampler: Any,
    sigmas: torch.Tensor,
    denoise_mask: torch.Tensor | None = None,
    *args: Any,
    **options: Any,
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
    if any(cond.get("guidance") is not None for cond in conds):
        warn(f"{family.title} has no guidance input, so FluxGuidance has no effect. Use cfg.")
    size, own_options = picture_size(family, latent), guider.model_options["transformer_options"]
    check_patches(own_options, family, origin.checkpoint)
    origin.bridge.prepare(conds, origin, *size)
    origin.bridge.check_sampling(guider.model_patcher.model.model_config.unet_config, sampler_name(sampler), sigmas)
    _mention_other_size(family, typed_size() or guider.model_patcher.get_attachment(_SIZE_KEY) or size, size)
    if denoise_mask is not None:
        _mention_empty_masks(family, denoise_mask)
        _mention_one_mask(family, denoise_mask)

    # These are the run's own copy of the options, so the model's stay as they are.
    wrappers = own_options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {})
    if "easycache" in wrappers:
        wrappers["easycache"] = [_on_a_copy, *wrappers["easycache"]]

    host.forget_prompts(guider.model_patcher.model)  # a LoRA may have changed the weights since
    try:
        on_torch = watching_nag(own_options, family) if origin.engine.name == "torch" else nullcontext()
        with watching_negative(guider, family), on_torch:
            result = executor(noise, latent, sampler, sigmas, denoise_mask, *args, **options)
    finally:
        host.forget_prompts(guider.model_patcher.model)
    if not result.isfinite().all():
        refuse_non_finite("during sampling")
    return result


def _on_a_copy(executor: WrapperExecutor, x: torch.Tensor, *args: Any, **named: Any) -> Any:
    """EasyCache writes a skipped step's result into its input, from which ComfyUI then subtracts that result.

    A 16-bit model is safe, since its input is a cast. One that takes float32, as all on MLX do, would draw noise.
    """
    return executor(x.clone(), *args, **named)


def _check_latent(family: Family, latent: torch.Tensor) -> None:
    refuse_video(family, latent, "The latent")
    if not family.is_latent(latent.shape):
        axes = "one frame, a height and a width" if family.latent_rank > 4 else "only a height and a width"
        raise QwenBridgeError(
            f"The latent has the shape {list(latent.shape)}, and {family.title}'s have {family.latent_channels} "
            f"channels, then {axes}. Encode the image with this model's VAE, or use Empty Latent Image."
        )
    family.check_size(*picture_size(family, latent), family.latent_scale)
    if not latent.isfinite().all():
        raise QwenBridgeError("The latent to start from holds NaN or infinite values. Check the node that made it.")


def _mention_other_size(family: Family, asked: tuple[int, int], drawn: tuple[int, int]) -> None:
    if asked == drawn:
        return
    # Empty latents round down to cells of up to 16 pixels, and the sampler rounds those to the model's.
    if all(abs(one - other) < 16 for one, other in zip(asked, drawn, strict=True)):
        cause = f"The size was rounded to whole latent cells: choose multiples of {family.token_side}."
    else:
        cause = (
            "The empty latent arrives without its scale. Connect Empty Latent Image straight to the sampler, "
            f"or use an empty latent that is made for {family.title}."
        )
    warn(f"The picture will be {drawn[0]} x {drawn[1]}, not {asked[0]} x {asked[1]}. {cause}")


def _mention_empty_masks(family: Family, masks: torch.Tensor) -> None:
    """ComfyUI has shrunk them to the latent's size by now."""
    empty = [str(number) for number, mask in enumerate(masks, 1) if not mask.any()]
    if empty:
        which = "" if len(empty) == len(masks) else f" for picture {', '.join(empty)} of the batch"
        thin = f" If you did paint, use a wider brush: a stroke under {family.latent_scale} pixels wide can be lost."
        warn(
            f"The noise mask is empty{which}, so nothing is redrawn. Paint the part to change in the mask "
            f"editor of Load Image, or remove the node that sets the mask.{thin if family.latent_scale > 1 else ''}"
        )


def _mention_one_mask(family: Family, masks: torch.Tensor) -> None:
    """Whether a stock sampler was given several can no longer be told."""
    is_shared = masks.ndim == 5 and len(masks) > 1 and bool((masks == masks[0]).all())
    if is_shared and running_inputs("QwenBridgeSampler") is None:
        warn(
            f"All {len(masks)} pictures have the same noise mask. If each was given its own, use QwenBridge Sampler: "
            f"for {family.title}, a stock sampler takes them for the frames of a video and blends them."
        )
