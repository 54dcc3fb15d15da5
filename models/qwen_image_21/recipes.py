"""How Qwen-Image 2.1's authors sample each variant."""

from ...families import QWEN_IMAGE_21
from ...sampling.recipes import Recipe
from ...sampling.schedules import Fixed, stretched

RECIPES = (
    Recipe(
        name="qwen_image_21",
        family=QWEN_IMAGE_21,
        words="base",
        plain_name="qwenimage21",
        steps=40,
        cfg=1,
        schedule=stretched,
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
