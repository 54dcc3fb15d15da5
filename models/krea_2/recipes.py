"""How Krea 2's authors sample each variant. Their guidance counts from 0, so it is one less than cfg."""

import math
from typing import TYPE_CHECKING

from ...families import KREA_2
from ...sampling.recipes import Recipe
from ...sampling.schedules import at_shift, falling, growing_shift, shifted

if TYPE_CHECKING:
    import torch

_TURBO_MU = 1.15


def _raw_schedule(steps: int, tokens: int) -> "torch.Tensor":
    return shifted(falling(steps), growing_shift(tokens, 6400, 1.15)).float()


RECIPES = (
    Recipe(
        name="krea_2_turbo",
        family=KREA_2,
        words="turbo",
        is_distilled=True,
        steps=8,
        cfg=1,
        schedule=at_shift(math.exp(_TURBO_MU)),
    ),
    Recipe(name="krea_2_raw", family=KREA_2, words="raw|base", steps=52, cfg=4.5, schedule=_raw_schedule),
)
