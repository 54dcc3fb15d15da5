"""The patcher through which ComfyUI loads, unloads and patches a model on MLX."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP

from ... import host
from ...checkpoints.memory import Plan
from ...errors import USE_TORCH, QwenBridgeError, refuse
from ..lora.checks import CheckedPatches
from ..lora.patches import EnginePatches
from .module import MlxModule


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

    def model_patches_models(self) -> list[ModelPatcher]:
        """What ComfyUI loads along with this model: a run's ControlNets on MLX, and never their torch models."""
        patched = (patch.function for patch in host.block_patches(self.model_options["transformer_options"]))
        on_torch = [getattr(patch, "model_patch", None) for patch in patched]
        others = [model for model in super().model_patches_models() if model not in on_torch]
        return others + self.module.run.patchers[1:] if self.module.run else others

    def model_size(self) -> int:
        return max(self.module.job_with(self.engine_patches()).weight_bytes(self.module.plan), self.loaded_size())

    def loaded_size(self) -> int:
        return self.module.resident.nbytes

    def load(self, device_to: torch.device | None = None, *args: Any, **options: Any) -> None:
        if self.module.engine_model is None or self.model.current_weight_patches_uuid != self.patches_uuid:
            self.module.load(self.engine_patches())
        self.model.device = device_to
        self.model.model_loaded_weight_memory = self.loaded_size()
        self.model.current_weight_patches_uuid = self.patches_uuid
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, device_to, 0, False, True)

    def follow(self, plan: Plan) -> None:
        """Another precision unloads the model. ComfyUI goes by this figure for whether it has to load one."""
        self.module.resident.follow(plan)
        if self.module.engine_model is None:
            self.model.model_loaded_weight_memory = 0

    def detach(self, unpatch_all: bool = True) -> torch.nn.Module:
        """Only here do the weights go. A change of patches builds the model again on those in memory."""
        if unpatch_all:
            self.module.resident.unload()
        return super().detach(unpatch_all)

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **options: Any) -> int:
        """Blocks go back to being only in the file. If they are not enough, ComfyUI unloads the whole."""
        return self.module.resident.shed(memory_to_free)

    def get_free_memory(self, device: torch.device) -> float:
        """The sampler asks before it joins conditionings, and the run was admitted with all of them joined."""
        return math.inf if self.module.run is not None else float(super().get_free_memory(device))

    def add_object_patch(self, name: str, value: Any) -> None:
        self._check_object_patch(name)
        super().add_object_patch(name, value)

    def check_object_patches(self) -> None:
        """Some packs write to `object_patches` themselves."""
        for name in self.object_patches:
            self._check_object_patch(name)

    def _check_object_patch(self, name: str) -> None:
        # FluxKVCache sets the reference method after its attention patch, by which the bridge translates or refuses it.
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
        # Swapping the two is no remedy, since the other may be on MLX too.
        raise QwenBridgeError(
            "A merge that reads the weights of its second input cannot reach a model on MLX. "
            f"The first input may stay on MLX. For the second, {USE_TORCH}."
        )

    def model_state_dict(self, filter_prefix: str | None = None) -> Any:
        # Of core's callers, only LoRA extraction gives a prefix, and only it reads more than names and shapes.
        if filter_prefix is not None:
            refuse("Extract and Save Lora, or another node that reads weights,")
        return super().model_state_dict()

    def model_state_dict_for_saving(self, *args: Any, **options: Any) -> NoReturn:
        refuse("A node that saves or reads weights")
