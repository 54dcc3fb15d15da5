"""A real-size picture's runs as the pack's own loader and admission arrange them, on a model that computes nothing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.sampler_helpers
import mlx.core as mx
import torch

from qwenbridge.bridge import memory
from qwenbridge.bridge.guard import attached_origin
from qwenbridge.bridge.on_mlx.admission import Run, admit
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.engine.runtime import Runtime
from qwenbridge.engine.weights import Weights
from qwenbridge.loading.loaders import load
from qwenbridge.models import all_recipes, open_checkpoint

from . import graph, synthetic
from .pictures import TERA, Picture

PRECISION = "bfloat16"  # stated, so that the counts are the same on every chip


def unread_weights(path: Path) -> Weights:
    """In the file's own formats, since rotating an input is a product too. Quantising at load changes no count."""
    return synthetic.Placeholders(open_checkpoint(path), Plan(PRECISION), Runtime(PRECISION, poll=None))


class Planned:
    """The file is in `diffusion_models`, and the budget is the one that is set."""

    def __init__(self, picture: Picture, path: Path) -> None:
        self._picture, recipe = picture, all_recipes()[picture.recipe]
        model, self._clip, _ = load(path.name, engine="mlx", quantize="auto", precision=PRECISION)
        self._patcher: Any = recipe.patch_model(model) if recipe.patch_model else model
        # Admission and the end of a run drop this model's cached results, as they would a loaded one's.
        self._model = self._patcher.module.resident.model = picture.job.model(unread_weights(path))

    def tflop(self) -> float:
        """Of the picture's steps. A second seed has whatever the first one's run has left cached."""
        earlier = self._first_two_steps(seed=0)[0] if self._picture.second_seed else []
        first, second = self._first_two_steps(seed=1)
        return self._picture.total(earlier + first, second) - (graph.flops(earlier) / TERA if earlier else 0)

    def _first_two_steps(self, seed: int) -> tuple[list[mx.array], list[mx.array]]:
        """Of one whole run. Each has a velocity for every prompt."""
        job, options = self._picture.job, self._patcher.model_options["transformer_options"]
        self.run = Run(
            self._patcher, self._conds(), job.architecture.family.latent_shape(1, job.side, job.side), options
        )
        admit([self.run])
        steps = [self._picture.job_for(prompt).inputs(seed) for prompt in self._picture.prompts]
        first, second = (
            [self._model(replace(step, sigma=sigma, keeps_prefix=self.keeps_prefix)) for step in steps]
            for sigma in (1, 0.5)
        )
        memory.end_run(self._patcher.module)
        return first, second

    @property
    def keeps_prefix(self) -> bool:
        """From step to step of the last run."""
        return not self.run.arrangement.overrides

    @property
    def cached_bytes(self) -> int:
        """What the last run has left for the next."""
        return int(self._model.memo.nbytes)

    def _conds(self) -> list[Any]:
        conds = []
        for prompt in self._picture.prompts:
            job = self._picture.job_for(prompt)
            if self._picture.encoder is None:
                conds += comfy.sampler_helpers.convert_cond(encode_prompts(self._clip, prompt).positive)
            else:
                latents = [torch.from_numpy(each)[None] for each in job.inputs().references]
                conds.append({"cross_attn": torch.from_numpy(job.text())[None], "reference_latents": latents})
        origin = attached_origin(self._patcher)
        assert origin is not None
        origin.bridge.prepare(conds, origin, job.side, job.side)
        return conds
