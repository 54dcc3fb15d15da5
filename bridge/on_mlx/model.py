"""An MLX denoiser as ComfyUI's MODEL. Only the forward pass is MLX; all around it stays ComfyUI's."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any, NoReturn

import comfy.model_management
import numpy as np
import torch
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP, add_wrapper_with_key, get_all_wrappers

from ... import host
from ...checkpoints.architecture import other_names_of
from ...checkpoints.memory import Plan
from ...checkpoints.memory_plan import Job
from ...engine.step import Floats, Guidance, Step
from ...errors import QwenBridgeError, refuse
from ..family import Bridge, Options, Origin
from ..guard import add_guard, refuse_non_finite
from .control import RunControl, control_patches
from .guidance import NEGATIVE
from .module import MlxModule
from .options import hooks_for, mention_unknown
from .patcher import MlxPatcher
from .run import end_second_model, expect, prepare_second_model, run_on_mlx
from .sharing import JoinsPrompts, own_conds

_SAME_SIGMA = 2e-4  # ComfyUI's SDE samplers move a first sigma of 1 by up to 1e-4


class MlxDenoiser(MlxModule):
    path = "diffusion_model."
    dtype = torch.float32  # ComfyUI casts the inputs to this; the engine rounds them itself where it should
    default_ref_method = "index"

    def __init__(self, bridge: Bridge, model_class: Callable[[Any], Any], job: Job, plan: Plan) -> None:
        super().__init__(model_class, job, plan)
        self.bridge = bridge
        self.in_channels = bridge.family.latent_channels  # RenormCFG reads it
        self.mentioned_options: set[str] = set()  # in this run
        for name in job.checkpoint.tensors if bridge.lists_parts else ():
            self._list_parts(name)

    def _list_parts(self, name: str) -> None:
        rows, *others = self.checkpoint.shape(name)
        for part in other_names_of(self.checkpoint.architecture, name.removesuffix(".weight"), rows):
            self.add_weight(f"{part.name}.weight", part.rows, *others)
            self.parts[f"{self.path}{part.name}.weight"] = (self.path + name, (0, part.first_row, part.rows))

    def memory_required(self, *shapes: Any, **named_shapes: Any) -> int:
        """What the run was admitted with, however ComfyUI cuts it into batches."""
        return sum(self.run.arrangement.work) if self.run else 0

    @property
    def together(self) -> int:
        """How many passes go through each block before the next is read."""
        return int(self.run.arrangement.together) if self.run else 1

    def forward(
        self,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        transformer_options: Options,
        **conds: Any,
    ) -> torch.Tensor:
        # Seam smoothing and EasyCache are such wrappers, and take these four by position.
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        return executor.execute(x, timesteps, context, transformer_options, **conds)

    def forward_orig(self, *args: Any, **named: Any) -> NoReturn:
        """Caching packs look this method of core's models up before they replace it, which is then refused."""
        refuse("A node that calls diffusion_model.forward_orig")

    def _forward(
        self,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        transformer_options: Options,
        **conds: Any,
    ) -> torch.Tensor:
        from ...engine.runtime import memory_limit, to_numpy

        if self.run is not None:
            expect(self.run, transformer_options.get("uuids", ()))
            transformer_options = {**transformer_options, **self.run.arrangement.overrides}
        mention_unknown(self.bridge, transformer_options, self.mentioned_options)
        if conds.get("control") is not None:
            refuse("ControlNet")
        steps = list(self._steps(x, timesteps, context, transformer_options, conds))
        velocities = np.empty((*x.shape[:2], *x.shape[-2:]), np.float32)
        with self.computing(), memory_limit(self.run.mlx_limit) if self.run else nullcontext():
            for first in range(0, len(steps), self.together):
                group = self.engine_model.together(steps[first : first + self.together])
                for index in range(first, first + len(group)):
                    velocities[index] = to_numpy(group.pop(0))
                    if not np.isfinite(velocities[index]).all():
                        refuse_non_finite(f"at timestep {timesteps[index]:.4g} in {self.plan.precision}")
        return torch.from_numpy(velocities).reshape(x.shape).to(x.device)

    def _steps(
        self, x: torch.Tensor, timesteps: torch.Tensor, context: torch.Tensor, options: Options, conds: dict[str, Any]
    ) -> Iterator[Step[Any]]:
        """One for each picture of the batch."""
        schedule = tuple(_floats(options["sample_sigmas"]).tolist()) if "sample_sigmas" in options else ()
        hooks, next_sigma = hooks_for(self.bridge, options), _next_sigma(schedule, options)
        sigmas = _floats(timesteps) / np.float32(self.bridge.timestep_scale)
        controls, negative = self._controls(x, options), options.get(NEGATIVE)
        for index, (latent, sigma) in enumerate(zip(_pictures(x), sigmas.tolist(), strict=True)):
            blank = Step(latent, sigma, np.empty(0, np.float32), next_sigma=next_sigma, hooks=hooks, schedule=schedule)
            step = self._with_prompt(blank, context, conds, index, options)
            if negative is not None:
                texts = negative.conds["c_crossattn"]
                other = self._with_prompt(blank, texts, negative.conds, index % len(texts), options)
                step = replace(step, guidance=Guidance(other, *negative.settings))
            acting = (each.at(sigma, index % self.run.shape[0]) for each in controls)
            step = replace(step, controls=tuple(filter(None, acting)))
            for hook in hooks:
                step = hook.before_step(step)
            yield step

    def _with_prompt(
        self, step: Step[Floats], texts: torch.Tensor, conds: Mapping[str, Any], index: int, options: Options
    ) -> Step[Any]:
        own, length = own_conds(conds, index)
        references = tuple(_pictures(batch[index : index + 1])[0] for batch in conds.get("ref_latents") or ())
        step = replace(step, text=_floats(texts[index, :length]), references=references)
        return self.bridge.step(step, own, options)

    def _controls(self, x: torch.Tensor, options: Options) -> list[RunControl]:
        """Those that the run was admitted with. Their hints have the size of its whole picture."""
        controls: list[RunControl] = self.run.controls if self.run else []
        if len(control_patches(self.bridge, options)) != len(controls):
            if self.run is not None and self.run.is_second:  # a first model on MLX would have shared its ControlNets
                raise QwenBridgeError(
                    "The guider's second model is on MLX, and cannot share the ControlNets of the first, which is on "
                    "torch. Give both models one engine, and put the ControlNet on the first."
                )
            refuse("A ControlNet that is added or removed while sampling")
        if controls and x.shape[-2:] != tuple(self.run.shape[-2:]):
            refuse("A ControlNet with prompt areas or context windows", "Use masks")
        return controls


def _floats(tensor: torch.Tensor) -> Floats:
    floats: Floats = tensor.detach().cpu().float().numpy()
    return floats


def _pictures(latents: torch.Tensor) -> Floats:
    """[B, C, H, W]. The guard has made sure that a time axis has one frame."""
    return _floats(latents.flatten(1, -3))


def _next_sigma(schedule: tuple[float, ...], options: Options) -> float | None:
    """What follows the current sigma in the run's schedule, if it is one of that schedule's."""
    if "sigmas" not in options:
        return None
    following, sigma = dict(pairwise(schedule)), float(options["sigmas"].max())
    nearest = min(following, key=lambda each: abs(each - sigma), default=math.inf)
    return following[nearest] if abs(nearest - sigma) < _SAME_SIGMA else None


def load_denoiser(origin: Origin, model_class: Callable[[Any], Any], job: Job, plan: Plan) -> MlxPatcher:
    """No weights are read until a sampler asks for them."""
    config = origin.bridge.model_config(job.checkpoint.architecture)
    config.set_inference_dtype(MlxDenoiser.dtype, None)
    model = host.extend(host.model_without_denoiser(config), JoinsPrompts)
    model.diffusion_model = MlxDenoiser(origin.bridge, model_class, job, plan)
    model.memory_required = model.diffusion_model.memory_required
    # On the main device, which is mps on a Mac, ComfyUI weighs this model against all the others.
    patcher = MlxPatcher(model, comfy.model_management.get_torch_device(), torch.device("cpu"))
    add_guard(patcher, origin).add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "qwenbridge.mlx", run_on_mlx)
    add_wrapper_with_key(
        WrappersMP.PREPARE_SAMPLING, "qwenbridge.mlx", prepare_second_model, patcher.model_options, True
    )
    patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, "qwenbridge.mlx", end_second_model)
    return patcher
