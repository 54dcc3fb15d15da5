"""FLUX 3 klein's variants, sampled as in ComfyUI's official workflows."""

from dataclasses import replace

from ...families import FLUX3_KLEIN
from ...sampling.recipes import Recipe
from ...sampling.schedules import at_shift

SHIFT = 6.93  # at any size. The authors are reported to have moved to 16, with cfg 4 for base

DISTILLED = Recipe(
    name="flux3_klein_distilled",
    family=FLUX3_KLEIN,
    words="distill?(ed)?",
    plain_name="flux3(image)?klein",
    is_distilled=True,
    steps=16,
    cfg=1,
    schedule=at_shift(SHIFT),
)
BASE = replace(DISTILLED, name="flux3_klein_base", words="base", plain_name=None, is_distilled=False, steps=50, cfg=3.5)
RECIPES = (DISTILLED, BASE)
