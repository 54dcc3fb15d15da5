"""The recipe that the sampler takes for a workflow's model file, as the pack itself chooses it."""

import importlib.util
import sys

from comfy_server import REPOSITORY

if "qwenbridge" not in sys.modules:  # the checkout's own name need be no identifier
    _spec = importlib.util.spec_from_file_location("qwenbridge", REPOSITORY / "__init__.py")
    assert _spec is not None and _spec.loader is not None
    sys.modules["qwenbridge"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["qwenbridge"])

from qwenbridge import FAMILIES, demo
from qwenbridge.checkpoints.containers import open_source
from qwenbridge.models import all_recipes
from qwenbridge.sampling.recipes import AUTO, RECIPE_METADATA, Recipe, choose_recipe


def recipe_of(family_title: str, model_name: str, lora_names: list[str]) -> Recipe:
    if model_name == demo.NAME:
        return all_recipes()[open_source(demo.STORED).metadata[RECIPE_METADATA]]
    (family,) = (family for family in FAMILIES.values() if family.title == family_title)
    return choose_recipe(AUTO, all_recipes().values(), family, model_name, {}, lora_names=lora_names)
