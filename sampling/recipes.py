"""How each released model is meant to be sampled, as one table, and which recipe a file takes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from ..errors import QwenBridgeError
from ..families import FLUX2_KLEIN, HIDREAM_O1, QWEN_IMAGE_21, Z_IMAGE, Family
from . import hidream_o1, schedules

AUTO = "auto"
RECIPE_METADATA = "qwenbridge.recipe"

# What follows a model's name in its official files: the number format, and a browser's mark on a second download.
_FILE_ENDING = r"(_(bf16|fp16|fp32|fp8|scaled|mxfp8|nvfp4|int8|convrot))*( ?\(\d+\))?"


@dataclass(frozen=True)
class Recipe:
    name: str
    family: Family
    official_name: str  # a pattern for its files' names, with `_` for every dash and dot
    steps: int
    cfg: float
    schedule: schedules.Schedule
    sampler: str | Callable[..., Any] = "euler"  # one of ComfyUI's by name, or a function for its KSAMPLER
    # HiDream-O1's noise is this much wider than the unit. Its first level is under 1, yet it starts from noise alone.
    noise_scale: float | None = None
    noise_clip: float | None = None  # of the noise that the sampler adds at each step
    edits_with_euler: bool = False
    caches_references: bool = False

    def for_references(self, count: int) -> "Recipe":
        """The authors of HiDream-O1 Dev edit a single image with another sampler."""
        if self.edits_with_euler and count == 1:
            return replace(self, sampler="euler", noise_scale=8.0, noise_clip=None)
        return self

    @property
    def sampler_name(self) -> str:
        return self.sampler if isinstance(self.sampler, str) else self.sampler.__name__


_DEV = Recipe(
    "hidream_o1_dev", HIDREAM_O1, "hidream_o1_image_dev", 28, 1, schedules.HIDREAM_O1_DEV, hidream_o1.flash,
    noise_scale=7.5, noise_clip=2.5, edits_with_euler=True,
)  # fmt: skip

RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            "hidream_o1_full", HIDREAM_O1, "hidream_o1_image", 50, 5, schedules.hidream_o1_full, hidream_o1.unipc,
            noise_scale=8,
        ),
        _DEV,
        replace(
            _DEV, name="hidream_o1_dev_2604", official_name="hidream_o1_image_dev_2604", noise_scale=8, noise_clip=8
        ),
        Recipe("z_image_turbo", Z_IMAGE, "z_image_turbo", 8, 1, schedules.z_image, "res_multistep"),
        Recipe("z_image_base", Z_IMAGE, "z_image", 25, 4, schedules.z_image, "res_multistep"),
        Recipe("flux2_klein_distilled", FLUX2_KLEIN, "flux_2_klein_[49]b", 4, 1, schedules.flux2_klein),
        Recipe("flux2_klein_base", FLUX2_KLEIN, "flux_2_klein_base_[49]b", 20, 5, schedules.flux2_klein),
        Recipe(
            "flux2_klein_kv", FLUX2_KLEIN, "flux_2_klein_9b_kv", 4, 1, schedules.flux2_klein, caches_references=True
        ),
        Recipe("qwen_image_21", QWEN_IMAGE_21, "qwen_image_2_1", 40, 1, schedules.qwen_image_21),
        Recipe("qwen_image_21_turbo", QWEN_IMAGE_21, "qwen_image_2_1_turbo", 8, 1, schedules.QWEN_IMAGE_21_TURBO),
    )
}  # fmt: skip


def choose_recipe(name: str, family: Family, file_name: str | None, metadata: Mapping[str, str]) -> Recipe:
    """The recipe `name`, or for `auto` the one that the file's metadata or official name points to."""
    fitting = {recipe.name: recipe for recipe in RECIPES.values() if recipe.family == family}
    remedy = f"Set recipe to one of: {', '.join(fitting)}."
    if name == AUTO:
        stem = re.sub(r"[-.]", "_", PurePath(file_name or "").stem.lower())
        by_name = (each.name for each in fitting.values() if re.fullmatch(each.official_name + _FILE_ENDING, stem))
        name = metadata.get(RECIPE_METADATA) or next(by_name, AUTO)
    if name == AUTO:
        raise QwenBridgeError(
            f"recipe=auto cannot tell which {family.title} variant {file_name or 'this model'} is: "
            f"it has no official file name, and all variants have the same shapes. {remedy}"
        )
    if name not in fitting:
        raise QwenBridgeError(f"The recipe {name} is not for {family.title}. {remedy}")
    return fitting[name]
