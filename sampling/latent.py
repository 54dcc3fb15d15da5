"""The size that an empty latent asks for, whichever model it was made for, and that latent in this model's form."""

from typing import Any

import comfy.sample
import torch
from comfy.model_patcher import ModelPatcher

from ..families import FAMILIES, Family
from ..notices import warn

Latent = dict[str, Any]

# Pixels a cell. Not every node that makes an empty latent says so, and some, such as Rebatch Latents, drop that tag.
# Four channels are Empty Latent Image's.
_SCALE_BY_CHANNELS = {4: 8} | {family.latent_channels: family.latent_scale for family in FAMILIES.values()}


def asked_size(latent: Latent) -> tuple[int, int] | None:
    """Width and height. None for a latent that holds a picture, and for one of an unknown kind."""
    samples = latent["samples"]
    if samples.is_nested or samples.count_nonzero() or (scale := _scale(latent)) is None:
        return None
    return samples.shape[-1] * scale, samples.shape[-2] * scale


def starting_latent(model: ModelPatcher, family: Family, latent: Latent) -> torch.Tensor:
    """The size is checked first: for a model that works on pixels, a small empty latent can become gigabytes."""
    samples, cell = latent["samples"], family.latent_scale
    width, height = samples.shape[-1] * cell, samples.shape[-2] * cell
    if asked := asked_size(latent):
        width, height = (round(side / cell) * cell for side in asked)
    elif not family.is_latent(samples.shape):
        if samples.is_nested or samples.count_nonzero():
            return samples  # the guard names its shape
        warn(
            f"An empty latent of {samples.shape[1]} channels does not say its size, so it is taken for "
            f"{width} x {height}. Use Empty Latent Image."
        )
    family.check_size(width, height, cell)
    start: torch.Tensor = comfy.sample.fix_empty_latent_channels(model, samples, _scale(latent))
    return start


def _scale(latent: Latent) -> int | None:
    return latent.get("downscale_ratio_spacial") or _SCALE_BY_CHANNELS.get(latent["samples"].shape[1])
