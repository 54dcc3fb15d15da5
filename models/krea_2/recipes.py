"""How Krea 2's authors sample each variant. Their guidance counts from 0, so it is one less than cfg."""

import math
from typing import TYPE_CHECKING

from ...families import KREA_2
from ...sampling.recipes import Recipe
from ...sampling.schedules import falling, shifted

if TYPE_CHECKING:
    import torch

_TURBO_MU = 1.15  # at any size


def _raw_schedule(steps: int, tokens: int) -> "torch.Tensor":
    mu = 0.5 + (1.15 - 0.5) * (tokens - 256) / (6400 - 256)
    return shifted(falling(steps), math.exp(mu)).float()


RECIPES = (
    Recipe(
        name="krea_2_turbo",
        family=KREA_2,
        words="turbo",
        is_distilled=True,
        steps=8,
        cfg=1,
        schedule=lambda steps, tokens: shifted(falling(steps), math.exp(_TURBO_MU)).float(),
    ),
    Recipe(name="krea_2_raw", family=KREA_2, words="raw|base", steps=52, cfg=4.5, schedule=_raw_schedule),
)
