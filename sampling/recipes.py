"""What a recipe says about sampling a released model, and which recipe a file takes."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from ..errors import QwenBridgeError
from ..families import Family
from .schedules import Schedule

AUTO = "auto"
RECIPE_METADATA = "qwenbridge.recipe"

# What follows a model's name in its official files: the number format, and a browser's mark on a second download.
_FILE_ENDING = r"(_(bf16|fp16|fp32|fp8|scaled|mxfp8|nvfp4|int8|convrot))*( ?\(\d+\))?"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    family: Family
    official_name: str  # a pattern for its files' names, with `_` for every dash and dot
    steps: int
    cfg: float
    schedule: Schedule
    sampler: str | Callable[..., Any] = "euler"  # one of ComfyUI's by name, or a function for its KSAMPLER
    # The noise is this much wider than the unit, and a run starts from it alone even if the first sigma is under 1.
    noise_scale: float | None = None
    noise_clip: float | None = None  # of the noise that the sampler adds at each step
    for_one_reference: Mapping[str, Any] = field(default_factory=dict)  # fields that differ when editing one image
    patch_model: Callable[[Any], Any] | None = None  # gives the MODEL to sample with, where the variant needs a patch

    def for_references(self, count: int) -> "Recipe":
        return replace(self, **self.for_one_reference) if count == 1 else self

    @property
    def sampler_name(self) -> str:
        return self.sampler if isinstance(self.sampler, str) else self.sampler.__name__


def choose_recipe(
    name: str, recipes: Iterable[Recipe], family: Family, file_name: str | None, metadata: Mapping[str, str]
) -> Recipe:
    """The recipe `name`, or for `auto` the one that the file's metadata or official name points to."""
    fitting = {recipe.name: recipe for recipe in recipes if recipe.family == family}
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
