"""How Qwen-Image's authors sample it, and how the makers of the Lightning LoRAs do."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...families import CLEAN_REFERENCES, QWEN_IMAGE
from ...sampling import names
from ...sampling.recipes import Recipe
from ...sampling.schedules import at_shift, stretched

if TYPE_CHECKING:
    import torch
    from comfy.model_patcher import ModelPatcher

_PATCH = QWEN_IMAGE.token_side // QWEN_IMAGE.latent_scale


def _guided_at_the_prompts_norm(given: dict[str, Any]) -> "torch.Tensor":
    """Guidance turns each token's velocity, and leaves its length. ComfyUI hands over velocities times sigma."""
    import torch

    positive, negative = given["cond"], given["uncond"]  # [batch, channels, 1, height, width]
    guided = negative + given["cond_scale"] * (positive - negative)
    wanted, found = (
        torch.nn.functional.avg_pool2d(each.square().sum(dim=1), _PATCH, ceil_mode=True) for each in (positive, guided)
    )
    factors = torch.where(found > 0, wanted / found, 1).sqrt()
    by_cell = factors.repeat_interleave(_PATCH, -2).repeat_interleave(_PATCH, -1)
    rescaled: torch.Tensor = guided * by_cell[:, None, :, : guided.shape[-2], : guided.shape[-1]]
    return rescaled


def _with_authors_guidance(model: "ModelPatcher") -> "ModelPatcher":
    """Unless a node such as RescaleCFG has brought its own."""
    if "sampler_cfg_function" not in model.model_options:
        model = model.clone()
        model.set_model_sampler_cfg_function(_guided_at_the_prompts_norm)
    return model


def _lightning(steps: int) -> Recipe:
    count = names.step_count(str(steps))
    return Recipe(
        name=f"qwen_image_lightning_{steps}_steps",
        family=QWEN_IMAGE,
        words=rf"lightning( \w+){{0,8}} {count}|{count}( \w+){{0,8}} lightning",
        is_distilled=True,
        is_lora=True,
        steps=steps,
        cfg=1,
        schedule=at_shift(3),
    )


_BASE = Recipe(
    name="qwen_image",
    family=QWEN_IMAGE,
    words="base|image 2512|edit 2509",
    plain_name="qwenimage(edit)?",
    steps=50,
    cfg=4,
    schedule=stretched,
    patch_model=_with_authors_guidance,
)
EDIT_2511 = replace(
    _BASE, name="qwen_image_edit_2511", words="edit 2511", plain_name=None, steps=40, reference_method=CLEAN_REFERENCES
)
RECIPES = (_BASE, EDIT_2511, _lightning(4), _lightning(8))
