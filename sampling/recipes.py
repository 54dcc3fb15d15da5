"""What a recipe says about sampling a released model, and which recipe a file takes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import QwenBridgeError
from ..families import Family
from ..notices import notify, warn
from . import names
from .schedules import Schedule

AUTO = "auto"
RECIPE_METADATA = "qwenbridge.recipe"
_TITLE_METADATA = "modelspec.title"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    family: Family
    words: str  # a pattern for what says this variant in a name, as `names.words_of` spells it
    plain_name: str | None = None  # a pattern for its official name, without separators, if that has no such word
    is_distilled: bool = False
    is_lora: bool = False  # for any variant, so where a name says this too, the variant does not count
    steps: int
    cfg: float
    schedule: Schedule
    sampler: str | Callable[..., Any] = "euler"  # one of ComfyUI's by name, or a function for its KSAMPLER
    # The noise is this much wider than the unit, and a run starts from it alone even if the first sigma is under 1.
    noise_scale: float | None = None
    noise_clip: float | None = None  # of the noise that the sampler adds at each step
    for_one_reference: Mapping[str, Any] = field(default_factory=dict)  # fields that differ when editing one image
    patch_model: Callable[[Any], Any] | None = None  # gives the MODEL to sample with, where the variant needs a patch
    reference_method: str | None = None  # for references that come without one

    def for_references(self, count: int) -> "Recipe":
        return replace(self, **self.for_one_reference) if count == 1 else self

    @property
    def sampler_name(self) -> str:
        return self.sampler if isinstance(self.sampler, str) else self.sampler.__name__


def choose_recipe(
    name: str,
    recipes: Iterable[Recipe],
    family: Family,
    file_name: str | None,
    metadata: Mapping[str, str],
    variant: str | None = None,
    lora_names: Iterable[str] = (),
) -> Recipe:
    """The recipe `name`. For `auto` it is a LoRA's, the `variant` that the tensors tell, or as metadata or name say."""
    fitting = {recipe.name: recipe for recipe in recipes if recipe.family == family}
    remedy = f"Set recipe to one of: {', '.join(fitting)}."
    if name == AUTO:
        by_tensors = (variant, "the model has that variant's tensors") if variant else None
        found = _from_loras(fitting.values(), lora_names) or by_tensors
        if (found := found or _from_file(fitting.values(), names.stem_of(file_name or ""), metadata)) is None:
            raise QwenBridgeError(
                f"recipe=auto cannot tell which {family.title} variant {file_name or 'this model'} is: "
                f"its name and metadata point to no single one, and all variants have the same shapes. {remedy}"
            )
        name, reason = found
        if name in fitting:
            notify(f"recipe=auto chose {name}, because {reason}.")
    if name not in fitting:
        raise QwenBridgeError(f"The recipe {name} is not for {family.title}. {remedy}")
    if variant not in (None, name):
        warn(f"By its tensors this model takes {variant}, not {name}. Unless a LoRA needs that, set recipe to auto.")
    return fitting[name]


def variant_metadata(
    recipes: Iterable[Recipe], family: Family, file_name: str, metadata: Mapping[str, str]
) -> dict[str, str]:
    """The entries with which `auto` takes this file's recipe for a copy of any name. Empty where it would ask."""
    fitting = {recipe.name: recipe for recipe in recipes if recipe.family == family}
    found = _from_file(fitting.values(), names.stem_of(file_name), metadata)
    return {RECIPE_METADATA: found[0]} if found and found[0] in fitting else {}


def _from_loras(recipes: Collection[Recipe], lora_names: Iterable[str]) -> tuple[str, str] | None:
    for lora_name in lora_names:
        for recipe in recipes:
            if recipe.is_lora and (words := names.says(names.stem_of(lora_name), recipe.words)):
                return recipe.name, f'the name of the LoRA {lora_name} says "{words}"'
    return None


def _from_file(recipes: Collection[Recipe], stem: str, metadata: Mapping[str, str]) -> tuple[str, str] | None:
    """A recipe's name and the reason for it. The first source that says anything decides, and must be clear."""
    if named := metadata.get(RECIPE_METADATA):
        return named, "the file's metadata names it"
    for recipe in recipes:
        if recipe.plain_name and names.is_only(stem, recipe.plain_name):
            return recipe.name, "the file has that variant's official name"
    for source, text in (("name", stem), ("title in its metadata", metadata.get(_TITLE_METADATA, ""))):
        said = [(recipe, words) for recipe in recipes if (words := names.says(text, recipe.words))]
        said = [each for each in said if each[0].is_lora] or said
        few_steps = names.says_few_steps(text)
        if names.says_undistilled(text) or len(said) > 1:
            return None
        if said:
            ((recipe, words),) = said
            is_clear = recipe.is_distilled or not few_steps
            return (recipe.name, f'the file\'s {source} says "{words}"') if is_clear else None
        if few_steps:
            return None
    return None


def mention_distilled_loras(recipe: Recipe, recipes: Iterable[Recipe], lora_names: Iterable[str]) -> None:
    """Warn of a LoRA whose name points to few steps, under a recipe that takes many."""
    distilled = [each for each in recipes if each.family == recipe.family and each.is_distilled]
    for lora_name in () if recipe.is_distilled else lora_names:
        stem = names.stem_of(lora_name)
        said = (names.says_few_steps(stem), *(names.says(stem, each.words) for each in distilled))
        if (words := next(filter(None, said), None)) and not names.says_undistilled(stem):
            named = [each for each in distilled if names.says(stem, each.words)] or distilled
            other = f"set recipe to {named[0].name}, or " if named else ""
            warn(
                f'The name of the LoRA {lora_name} says "{words}", and {recipe.name} is a base recipe. '
                f"If the LoRA is for few steps, {other}set steps and cfg as its authors advise."
            )
