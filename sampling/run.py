"""One run of a recipe through ComfyUI's own guider, so that masks, previews and cancel are KSampler's."""

from collections.abc import Mapping

import comfy.model_base
import comfy.sample
import comfy.samplers
import comfy.utils
import latent_preview
import torch
from comfy.model_patcher import ModelPatcher

from ..encoders.conditioning import Conditioning
from ..encoders.prepared import CONDITIONING_KEY
from ..families import METHOD_KEY, Family
from ..notices import notify, warn
from .latent import Latent, starting_latent
from .recipes import Recipe
from .schedules import Fixed

SIZE_METADATA = "qwenbridge.size"  # as "128x128", in a file that was not trained at its family's sizes


def sample(
    model: ModelPatcher,
    positive: Conditioning,
    negative: Conditioning,
    latent: Latent,
    seed: int,
    recipe: Recipe,
    *,
    steps: int = 0,
    cfg: float = 0,
    denoise: float = 1,
    metadata: Mapping[str, str] | None = None,
) -> Latent:
    """`steps` and `cfg` of 0 are the recipe's. `metadata` is the model file's."""
    recipe = recipe.for_references(_input_images(positive))
    steps, cfg = steps or recipe.steps, cfg or recipe.cfg
    notify(f"Recipe: {recipe.name}, {steps} step{'s' * (steps > 1)} of {recipe.sampler_name}, cfg {cfg:g}.")
    if isinstance(recipe.schedule, Fixed) and steps != recipe.steps:
        warn(f"{recipe.name} was distilled for {recipe.steps} steps, so its curve is resampled to {steps}.")

    family = recipe.family
    start = starting_latent(model, family, latent)
    result = {key: value for key, value in latent.items() if not key.startswith("downscale_ratio")}
    if denoise <= 0:
        return {**result, "samples": start}
    width, height = start.shape[-1] * family.latent_scale, start.shape[-2] * family.latent_scale
    _mention_unusual_size(family, width, height, metadata or {})

    # As in KSampler, denoise keeps the steps and takes them from the end of a longer schedule.
    sigmas = recipe.schedule(int(steps / denoise), round(width * height / family.token_side**2))[-steps - 1 :]
    noise = comfy.sample.prepare_noise(start, seed, latent.get("batch_index"))
    if recipe.noise_scale is not None and denoise == 1:
        noise = noise / sigmas[0]  # ComfyUI multiplies by the first sigma, and the authors do not
    model = _prepared(model, recipe)
    result["samples"] = comfy.sample.sample_custom(
        model,
        noise,
        cfg,
        _sampler(recipe),
        sigmas,
        *(_with_method(each, recipe.reference_method) for each in (positive, negative)),
        start,
        noise_mask=_noise_mask(latent, start),
        callback=latent_preview.prepare_callback(model, steps),
        disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
        seed=seed,
    )
    return result


def _input_images(conditioning: Conditioning) -> int:
    """How many references the user gave. The picture that a layout is drawn as does not count."""
    extras = conditioning[0][1] if conditioning else {}
    references = getattr(extras.get(CONDITIONING_KEY), "references", None)
    batches: list[torch.Tensor] = extras.get("reference_latents") or []
    return sum(map(len, batches)) - (references is not None and references.has_layout)


def _with_method(conditioning: Conditioning, method: str | None) -> Conditioning:
    defaults = {METHOD_KEY: method} if method else {}
    return [[tensor, defaults | extras] for tensor, extras in conditioning]


def _sampler(recipe: Recipe) -> comfy.samplers.Sampler:
    if isinstance(recipe.sampler, str):
        return comfy.samplers.sampler_object(recipe.sampler)
    options = {"noise_scale": recipe.noise_scale, "noise_clip": recipe.noise_clip} if recipe.noise_clip else {}
    return comfy.samplers.KSAMPLER(recipe.sampler, options)


def _prepared(model: ModelPatcher, recipe: Recipe) -> ModelPatcher:
    """A clone with the recipe's patch and noise scale."""
    if "model_sampling" in model.object_patches:
        warn("The recipe sets its own shift and noise scale, so the model sampling node before it has no effect.")
    model = (recipe.patch_model(model) if recipe.patch_model else model).clone()
    sampling = comfy.model_base.model_sampling(model.model.model_config, model.model.model_type)
    if recipe.noise_scale is not None:
        sampling.set_noise_scale(recipe.noise_scale)
    model.add_object_patch("model_sampling", sampling)
    return model


def _mention_unusual_size(family: Family, width: int, height: int, metadata: Mapping[str, str]) -> None:
    own_width, _, own_height = metadata.get(SIZE_METADATA, "").partition("x")
    has_own = own_width.isdecimal() and own_height.isdecimal()
    trained = ((int(own_width), int(own_height)),) if has_own else family.trained_sizes
    if not any(across * down / 2 <= width * height <= across * down * 2 for across, down in trained):
        across, down = min(trained, key=lambda size: abs(size[0] * height - size[1] * width))
        warn(f"{width} x {height} is far from the sizes that this model was trained on, such as {across} x {down}.")


def _noise_mask(latent: Latent, start: torch.Tensor) -> torch.Tensor | None:
    """Beside a latent with an axis of frames, ComfyUI would take a batch of masks for one video's, and blend them."""
    mask: torch.Tensor | None = latent.get("noise_mask")
    return mask.reshape(-1, 1, 1, *mask.shape[-2:]) if mask is not None and mask.ndim < start.ndim == 5 else mask
