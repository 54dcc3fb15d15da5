"""FLUX.2 klein's variants, sampled as in ComfyUI's official workflows."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ...families import FLUX2_KLEIN
from ...sampling.recipes import Recipe

if TYPE_CHECKING:
    import torch
    from comfy.model_patcher import ModelPatcher


def _schedule(steps: int, tokens: int) -> "torch.Tensor":
    """Flux2Scheduler's: the shift depends on the size and on the steps."""
    from comfy_extras.nodes_flux import get_schedule

    return get_schedule(steps, tokens)


def _with_kv_cache(model: "ModelPatcher") -> "ModelPatcher":
    """Unless the workflow has that node already."""
    from comfy_extras.nodes_flux import FluxKVCache

    is_patched = any(name.endswith(".default_ref_method") for name in model.object_patches)
    return model if is_patched else FluxKVCache.execute(model)[0]


_DISTILLED = Recipe(
    name="flux2_klein_distilled",
    family=FLUX2_KLEIN,
    words="distill?(ed)?",
    plain_name="(flux2?)?klein([49]b)?",
    is_distilled=True,
    steps=4,
    cfg=1,
    schedule=_schedule,
)
RECIPES = (
    _DISTILLED,
    replace(_DISTILLED, name="flux2_klein_base", words="base", plain_name=None, is_distilled=False, steps=20, cfg=5),
    replace(_DISTILLED, name="flux2_klein_kv", words="kv", plain_name=None, patch_model=_with_kv_cache),
)
