"""Z-Image's variants, sampled as in ComfyUI's official workflows."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ...families import Z_IMAGE
from ...sampling.recipes import Recipe

if TYPE_CHECKING:
    import torch


def _schedule(steps: int, tokens: int) -> "torch.Tensor":
    """KSampler's `simple` at shift 3."""
    import comfy.model_sampling
    import comfy.samplers

    sampling = comfy.model_sampling.ModelSamplingDiscreteFlow()
    sampling.set_parameters(shift=3.0, multiplier=1.0)
    return comfy.samplers.calculate_sigmas(sampling, "simple", steps)


_TURBO = Recipe(
    name="z_image_turbo",
    family=Z_IMAGE,
    words="turbo",
    is_distilled=True,
    steps=8,
    cfg=1,
    schedule=_schedule,
    sampler="res_multistep",
)
RECIPES = (
    _TURBO,
    replace(_TURBO, name="z_image_base", words="base", plain_name="zimage", is_distilled=False, steps=25, cfg=4),
)
