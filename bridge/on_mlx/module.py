"""An MLX model where ComfyUI expects a torch module."""

import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import comfy.model_management
import comfy.utils
import torch

from ...checkpoints.memory import Plan
from ...checkpoints.memory_plan import Job
from ..lora.patches import EnginePatches
from . import metal_errors
from .placeholders import Placeholder


class MlxModule(Placeholder):
    """Its parameters have the real names and shapes but no data, which is all that ComfyUI's LoRA loaders ask for."""

    def __init__(self, build: Callable[[Any], Any], job: Job, plan: Plan, nesting: str = "") -> None:
        """`nesting` goes before each of the checkpoint's names, to give the name in core's own module."""
        from ...engine.resident import Resident

        super().__init__()
        checkpoint = job.checkpoint
        self.job, self.checkpoint, self.nesting = job, checkpoint, nesting
        self.chosen_plan = plan  # the loader's. A run may stream other blocks
        self.resident = Resident(build, job, plan, comfy.model_management.throw_exception_if_processing_interrupted)
        self.run: Any = None  # a denoiser's `admission.Run`, while a sampler uses it
        self.patches = EnginePatches({}, "", checkpoint)
        self.parts: dict[str, Any] = {}  # for a placeholder that stands for rows of another weight: which, and where
        # When a loader leaves the graph, ComfyUI drops its models without unloading them.
        weakref.finalize(self, self.resident.unload).atexit = False
        for name in checkpoint.tensors:
            self.add_weight(nesting + name, *checkpoint.shape(name))

    def _apply(self, *args: Any, **options: Any) -> "MlxModule":
        """`.to(device)` has nothing to move."""
        return self

    @property
    def engine_model(self) -> Any:
        """The MLX `Model`, or None until ComfyUI loads it."""
        return self.resident.model

    @property
    def plan(self) -> Plan:
        return self.resident.plan

    def job_with(self, patches: EnginePatches) -> Job:
        if patches.added != self.job.patched:
            self.job = replace(self.job, patched=patches.added)
        return self.job

    def forget_results_over(self, room: int) -> None:
        """What the last run left cached must not be more than this one is counted to cache."""
        if (model := self.engine_model) is not None and model.memo.nbytes > room:
            model.memo.end_run(0)

    def computing(self) -> AbstractContextManager[None]:
        """Around any work of the engine's model."""
        return metal_errors.explained(clean_up=lambda: self.forget_results_over(-1))

    def load(self, patches: EnginePatches) -> None:
        """Build the model with these patches. A load that fails or is cancelled leaves nothing behind."""
        streamed = sum(len(self.job.blocks.get(block, ())) for block in self.plan.streamed)
        progress = comfy.utils.ProgressBar(max(len(self.job.names) - streamed, 1))
        self.patches = patches
        try:
            with self.computing():
                self.resident.load(patches, lambda: progress.update(1))
        finally:
            if self.resident.model is None:
                traceback.clear_frames(sys.exc_info()[2])  # they hold the half-built model
                self.resident.unload()


def module_of(model: torch.nn.Module) -> MlxModule | None:
    """The part on MLX of a model that ComfyUI has loaded."""
    module = getattr(model, "diffusion_model", model)
    return module if isinstance(module, MlxModule) else None
