"""An MLX model where ComfyUI expects a torch module, and the patcher through which ComfyUI loads and unloads it."""

import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NoReturn

import comfy.model_management
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP

from ..checkpoints import Checkpoint
from ..checkpoints.memory import Plan, weight_bytes
from ..errors import USE_TORCH, QwenBridgeError
from .patch_checks import CheckedPatches
from .patches import EnginePatches


def refuse(what: str, alternative: str = "Remove it") -> NoReturn:
    raise QwenBridgeError(f"{what} cannot reach a model on MLX. {alternative}, or {USE_TORCH}.")


class Placeholder(torch.nn.Module):
    """Stands for a layer that MLX computes, so code that a node attaches to it would never run.

    The assignment itself is refused. So the error shows on that node, and the model, which ComfyUI keeps for later
    jobs, stays as it was.
    """

    path = ""  # from the top of the model, with a dot at the end

    def __setattr__(self, name: str, value: Any) -> None:
        if callable(value):  # a function, a layer or a class
            refuse(f"A node that replaces {self.path}{name}")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        # Packs use `unittest.mock.patch`, which deletes a method that it could not set, and would raise its own error.
        if callable(getattr(self, name, None)):
            refuse(f"A node that replaces {self.path}{name}")
        super().__delattr__(name)

    def register_forward_hook(self, *args: Any, **options: Any) -> NoReturn:
        refuse(f"A node that hooks {self.path}forward")

    def register_forward_pre_hook(self, *args: Any, **options: Any) -> NoReturn:
        refuse(f"A node that hooks {self.path}forward")


class PlaceholderList(Placeholder, torch.nn.ModuleList):
    pass


class MlxModule(Placeholder):
    """Its parameters have the real names and shapes but no data, which is all that ComfyUI's LoRA loaders ask for."""

    streamed = False  # whether each weight is read for its use and dropped again

    def __init__(self, build: Callable[[Any], Any], checkpoint: Checkpoint[Any], plan: Plan, nesting: str = "") -> None:
        """`nesting` goes before each of the checkpoint's names, to give the name in core's own module."""
        from ..engine.resident import Resident

        super().__init__()
        self.checkpoint, self.plan, self.nesting = checkpoint, plan, nesting
        self.resident = Resident(
            build, checkpoint, plan, comfy.model_management.throw_exception_if_processing_interrupted
        )
        self.patches = EnginePatches({}, "", checkpoint)
        self.parts: dict[str, Any] = {}  # for a placeholder that stands for rows of another weight: which, and where
        # When a loader leaves the graph, ComfyUI drops its models without unloading them.
        weakref.finalize(self, self.resident.unload).atexit = False
        for name in checkpoint.tensors:
            self._add_placeholder(nesting + name, torch.empty(checkpoint.shape(name), device="meta"))

    def _add_placeholder(self, name: str, tensor: torch.Tensor) -> None:
        parent: Any = self
        parts = name.split(".")
        for part, following in pairwise(parts):
            if part not in parent._modules:
                child = PlaceholderList() if following.isdigit() else Placeholder()
                child.path = f"{parent.path}{part}."
                parent.add_module(part, child)
            parent = parent.get_submodule(part)
        parent.register_parameter(parts[-1], torch.nn.Parameter(tensor, requires_grad=False))

    def _apply(self, *args: Any, **options: Any) -> "MlxModule":
        """`.to(device)` has nothing to move."""
        return self

    @property
    def engine_model(self) -> Any:
        """The family's `Model` from `engine/`, or None until ComfyUI loads it."""
        return self.resident.model

    def held_names(self) -> list[str]:
        """The tensors that stay in memory while the model is loaded."""
        return [] if self.streamed else list(filter(self.checkpoint.architecture.is_resident, self.checkpoint.tensors))

    def bytes_with(self, patches: EnginePatches, plan: Plan) -> int:
        branches = 0 if self.streamed else patches.branch_values * plan.activation_size
        return weight_bytes(self.checkpoint, plan, self.held_names(), patches.dense) + branches

    def loaded_bytes(self) -> int:
        """What the model holds now: its weights, what patches add, and what it keeps for the next run."""
        if self.resident.model is None or self.streamed:
            return self.resident.nbytes
        dense = self.patches.dense.intersection(self.held_names())
        branches = self.patches.branch_values * self.plan.activation_size
        return self.resident.nbytes + weight_bytes(self.checkpoint, self.plan, dense, dense) + branches

    def load(self, patches: EnginePatches) -> None:
        """Build the model with these patches. A load that fails or is cancelled leaves nothing behind."""
        progress = comfy.utils.ProgressBar(max(len(self.held_names()), 1))
        self.patches = patches
        try:
            self.resident.load(patches, lambda: progress.update(1), self.streamed)
        finally:
            if self.resident.model is None:
                traceback.clear_frames(sys.exc_info()[2])  # they hold the half-built model
                self.resident.unload()


class MlxPatcher(CheckedPatches, ModelPatcher):
    """Keeps core's constructor, whose signature `clone` relies on. All MLX state is on the model that clones share."""

    model: Any

    @property
    def module(self) -> MlxModule:
        module: MlxModule = getattr(self.model, "diffusion_model", self.model)
        return module

    def engine_patches(self) -> EnginePatches:
        prefix = "" if self.module is self.model else "diffusion_model."
        return EnginePatches(self.patches, prefix + self.module.nesting, self.module.checkpoint)

    def add_patches(self, patches: Mapping[Any, Any], *strengths: float, **named_strengths: float) -> list[Any]:
        targets = {key: self.module.parts.get(key, key) for key in patches}
        added = set(super().add_patches({targets[key]: patches[key] for key in patches}, *strengths, **named_strengths))
        return [key for key in patches if targets[key] in added]

    def model_size(self) -> int:
        return max(self.module.bytes_with(self.engine_patches(), self.module.plan), self.loaded_size())

    def loaded_size(self) -> int:
        return self.module.loaded_bytes()

    def load(self, device_to: torch.device | None = None, *args: Any, **options: Any) -> None:
        if self.module.engine_model is None or self.model.current_weight_patches_uuid != self.patches_uuid:
            self.module.load(self.engine_patches())
        self.model.device = device_to
        self.model.model_loaded_weight_memory = self.loaded_size()
        self.model.current_weight_patches_uuid = self.patches_uuid
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, device_to, 0, False, True)

    def detach(self, unpatch_all: bool = True) -> torch.nn.Module:
        """Only here do the weights go. A change of patches builds the model again on those in memory."""
        if unpatch_all:
            self.module.resident.unload()
        return super().detach(unpatch_all)

    def partially_unload(self, *args: Any, **options: Any) -> int:
        """There is nowhere to move a part to, so ComfyUI unloads the whole."""
        return 0

    def add_object_patch(self, name: str, value: Any) -> None:
        self._check_object_patch(name)
        super().add_object_patch(name, value)

    def check_object_patches(self) -> None:
        """Some packs write to `object_patches` themselves."""
        for name in self.object_patches:
            self._check_object_patch(name)

    def _check_object_patch(self, name: str) -> None:
        # FluxKVCache sets the reference method after its attention patch, by which the bridge honours or refuses it.
        patches = self.model_options["transformer_options"].get("patches", {})
        is_kv_cache = name == "diffusion_model.default_ref_method" and "attn1_patch" in patches
        if name.partition(".")[0] == "diffusion_model" and not is_kv_cache:
            refuse(f"A node that replaces {name}")

    def patch_model(self, *args: Any, **options: Any) -> torch.nn.Module:
        self.check_object_patches()  # a guider's second model is loaded without the checks before a run
        return super().patch_model(*args, **options)

    def clone(self, *args: Any, **options: Any) -> "MlxPatcher":
        if options.get("force_deepcopy"):
            refuse("Train LoRA, or another node that copies the weights,")
        clone: MlxPatcher = super().clone(*args, **options)
        return clone

    def deepclone_multigpu(self, *args: Any, **options: Any) -> NoReturn:
        refuse("A node that copies the weights to another device, such as MultiGPU CFG Split,")

    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: Callable[..., Any]) -> None:
        if key == "torch.compile":
            refuse("TorchCompileModel")
        super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def set_injections(self, key: str, injections: Any) -> NoReturn:
        refuse(f"A bypass LoRA or other injection ({key})", "Use Load LoRA or QwenBridge LoRA")

    def add_hook_patches(self, *args: Any, **options: Any) -> NoReturn:
        refuse("A hook LoRA", "Use Load LoRA or QwenBridge LoRA")

    def add_weight_wrapper(self, name: str, function: Any) -> NoReturn:
        refuse(f"A weight wrapper on {name}")

    def get_key_patches(self, filter_prefix: str | None = None) -> NoReturn:
        refuse("A merge that reads this model's weights", "Make it the merge's first model")

    def model_state_dict(self, filter_prefix: str | None = None) -> Any:
        # Of core's callers, only LoRA extraction gives a prefix, and only it reads more than names and shapes.
        if filter_prefix is not None:
            refuse("Extract and Save Lora, or another node that reads weights,")
        return super().model_state_dict()

    def model_state_dict_for_saving(self, *args: Any, **options: Any) -> NoReturn:
        refuse("A node that saves or reads weights")
