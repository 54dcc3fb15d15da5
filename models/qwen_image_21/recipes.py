"""How Qwen-Image 2.1's authors sample each variant."""

import math
from typing import TYPE_CHECKING

from ...families import QWEN_IMAGE_21
from ...sampling.recipes import Recipe
from ...sampling.schedules import Fixed, falling, shifted

if TYPE_CHECKING:
    import torch


def _schedule(steps: int, tokens: int) -> "torch.Tensor":
    """The shift grows with the picture, and the curve is stretched so that its last step starts at 0.02."""
    mu = 0.5 + (0.9 - 0.5) * (tokens - 256) / (8192 - 256)
    sigmas = shifted(falling(steps), math.exp(mu))
    if steps > 1:
        sigmas[:-1] = 1 - (1 - sigmas[:-1]) * (1 - 0.02) / (1 - sigmas[-2])
    return sigmas.float()


RECIPES = (
    Recipe(
        name="qwen_image_21",
        family=QWEN_IMAGE_21,
        words="base",
        plain_name="qwenimage21",
        steps=40,
        cfg=1,
        schedule=_schedule,
    ),
    Recipe(
        name="qwen_image_21_turbo",
        family=QWEN_IMAGE_21,
        words="turbo",
        is_distilled=True,
        steps=8,
        cfg=1,
        schedule=Fixed((1, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568)),
    ),
)
