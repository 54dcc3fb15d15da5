"""How HiDream-O1's authors sample each variant."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...families import HIDREAM_O1
from ...sampling.recipes import Recipe
from ...sampling.schedules import Fixed, falling, shifted

if TYPE_CHECKING:
    import torch

_DEV_TIMESTEPS = (
    999, 987, 974, 960, 945, 929, 913, 895, 877, 857, 836, 814, 790, 764,
    737, 707, 675, 640, 602, 560, 515, 464, 409, 347, 278, 199, 110, 8,
)  # fmt: skip


def _full_schedule(steps: int, tokens: int) -> "torch.Tensor":
    """The authors shift the first sigma twice, which puts it just under 1."""
    import torch

    first = shifted(torch.tensor(0.999, dtype=torch.float64), 3)
    return shifted(first * falling(steps), 3).float()


def unipc(*args: Any, **options: Any) -> "torch.Tensor":
    from . import samplers

    return samplers.unipc(*args, **options)


def flash(*args: Any, **options: Any) -> "torch.Tensor":
    from . import samplers

    return samplers.flash(*args, **options)


_FULL = Recipe(
    name="hidream_o1_full",
    family=HIDREAM_O1,
    words="full|base",
    plain_name="hidreamo1(image)?",
    steps=50,
    cfg=5,
    schedule=_full_schedule,
    sampler=unipc,
    noise_scale=8,
)
_DEV = Recipe(
    name="hidream_o1_dev",
    family=HIDREAM_O1,
    words="(?<!2604 )dev(?!.* 2604)",
    is_distilled=True,
    steps=28,
    cfg=1,
    schedule=Fixed(tuple(timestep / 1000 for timestep in _DEV_TIMESTEPS)),
    sampler=flash,
    noise_scale=7.5,
    noise_clip=2.5,
    for_one_reference={"sampler": "euler", "noise_scale": 8.0, "noise_clip": None},
)
RECIPES = (
    _FULL,
    _DEV,
    replace(_DEV, name="hidream_o1_dev_2604", words="dev.* 2604|2604 dev", noise_scale=8, noise_clip=8),
)
