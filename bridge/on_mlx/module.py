"""An MLX model where ComfyUI expects a torch module."""

import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management
import comfy.utils

from ...checkpoints.memory import Plan, weight_bytes
from ...checkpoints.memory_plan import Job
from ..lora.patches import EnginePatches
from .placeholders import Placeholder


class MlxModule(Placeholder):
    """Its parameters have the real names and shapes but no data, which is all that ComfyUI's LoRA loaders ask for."""

    def __init__(self, build: Callable[[Any], Any], job: Job, plan: Plan, nesting: str = "") -> None:
        """`nesting` goes before each of the checkpoint's names, to give the name in core's own module."""
        from ...engine.resident import Resident

        super().__init__()
        checkpoint = job.checkpoint
        self.job, self.checkpoint, self.plan, self.nesting = job, checkpoint, plan, nesting
        self.resident = Resident(
            build, checkpoint, plan, comfy.model_management.throw_exception_if_processing_interrupted
        )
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

    def held_names(self) -> Sequence[str]:
        """The tensors that stay in memory while the model is loaded."""
        return () if self.plan.streamed else self.job.names

    def bytes_with(self, patches: EnginePatches, plan: Plan) -> int:
        branches = 0 if self.plan.streamed else patches.branch_values * plan.activation_size
        return weight_bytes(self.checkpoint, plan, self.held_names(), patches.dense) + branches

    def loaded_bytes(self) -> int:
        """What the model holds now: its weights, what patches add, and what it keeps for the next run."""
        if self.resident.model is None or self.plan.streamed:
            return self.resident.nbytes
        dense = self.patches.dense.intersection(self.held_names())
        branches = self.patches.branch_values * self.plan.activation_size
        return self.resident.nbytes + weight_bytes(self.checkpoint, self.plan, dense, dense) + branches

    def load(self, patches: EnginePatches) -> None:
        """Build the model with these patches. A load that fails or is cancelled leaves nothing behind."""
        progress = comfy.utils.ProgressBar(max(len(self.held_names()), 1))
        self.patches = patches
        try:
            self.resident.load(patches, lambda: progress.update(1))
        finally:
            if self.resident.model is None:
                traceback.clear_frames(sys.exc_info()[2])  # they hold the half-built model
                self.resident.unload()
