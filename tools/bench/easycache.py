"""Steps that ComfyUI's EasyCache skips, against the change in the picture. The model is the demo, so they are a toy's.

Its flat shapes are settled within a few steps. A real model may skip fewer and lose more.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any
from unittest import mock

import comfy.utils
import torch
from comfy_extras.nodes_easycache import EasyCacheNode

from qwenbridge import demo
from qwenbridge.bridge.on_mlx.model import MlxDenoiser
from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.loading.loaders import load
from qwenbridge.models import all_recipes
from qwenbridge.sampling.recipes import Recipe
from qwenbridge.sampling.run import sample

from . import measure
from .host import Setting
from .rows import Row, figures_row, spread

STEPS = 40
SIDE = 128
PROMPTS = ("a red circle on blue", "a yellow triangle on black", "a green square on white")
SEEDS = (0, 1, 2)
# The workflows leave the node's settings as they are.
DEFAULTS = {each.id: each.default for each in EasyCacheNode.define_schema().inputs[1:]}
THRESHOLDS = (0.02, 0.05, DEFAULTS["reuse_threshold"], 1.0)
MOST_PSNR = 100.0  # for equal pictures, since JSON has no infinity


def rows(setting: Setting) -> list[Row]:
    comfy.utils.set_progress_bar_enabled(False)
    logging.getLogger("qwenbridge").setLevel(logging.ERROR)  # each picture would warn of its size and its steps
    dev, full = all_recipes()["hidream_o1_dev"], all_recipes()["hidream_o1_full"]
    with measure.budget_of(measure.SMALL_MAC_GB):
        return [
            *of_recipe(replace(dev.for_references(1), schedule=full.schedule), THRESHOLDS),  # Euler, as Qwen-Image 2.1
            *of_recipe(full, (DEFAULTS["reuse_threshold"],)),
            *of_recipe(dev, (DEFAULTS["reuse_threshold"],)),
        ]


@torch.inference_mode()
def of_recipe(recipe: Recipe, thresholds: tuple[float, ...]) -> Iterator[Row]:
    model, clip, vae = load(demo.NAME, engine="mlx")
    cases = [(encode_prompts(clip, prompt), seed) for prompt, seed in product(PROMPTS, SEEDS)]

    def drawn(model: Any, prompts: Any, seed: int) -> tuple[torch.Tensor, int]:
        """The picture, and at how many steps the model was not run."""
        empty = {"samples": torch.zeros(1, 3, SIDE, SIDE)}
        with mock.patch.object(MlxDenoiser, "_forward", autospec=True, side_effect=MlxDenoiser._forward) as forward:
            latent = sample(model, prompts.positive, prompts.negative, empty, seed, recipe, steps=STEPS)["samples"]
        return vae.decode(latent), STEPS - len({float(call.args[2][0]) for call in forward.mock_calls})

    wholes = [drawn(model, *case)[0] for case in cases]
    for threshold in thresholds:
        cached = EasyCacheNode.execute(model, **DEFAULTS | {"reuse_threshold": threshold})[0]
        pictures, skipped = zip(*(drawn(cached, *case) for case in cases), strict=True)
        yield figures_row(
            f"easycache.toy_{recipe.sampler_name}_{threshold:g}",
            model=f"the built-in demo, a toy, at {SIDE} x {SIDE}",
            sampling=f"{STEPS} steps of {recipe.sampler_name}, cfg {recipe.cfg:g}, {len(cases)} pictures",
            reuse_threshold=threshold,
            is_the_workflows_default=threshold == DEFAULTS["reuse_threshold"],
            skipped_steps=spread(skipped),
            unchanged_pictures=sum(map(torch.equal, pictures, wholes)),
            psnr_db=spread(list(map(psnr, pictures, wholes))),
        )


def psnr(picture: torch.Tensor, reference: torch.Tensor) -> float:
    """For values from 0 to 1."""
    error = float((picture.double() - reference.double()).square().mean())
    return min(-10 * math.log10(error), MOST_PSNR) if error else MOST_PSNR
