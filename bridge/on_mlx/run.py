"""A sampling run on MLX: what cannot reach the model is refused, the job must fit, and scratch memory is freed."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider

from ...errors import USE_TORCH, refuse
from ...notices import notify, warn
from .. import memory
from ..family import Bridge, Cond
from ..guard import attached_origin, sampler_name
from .admission import Run, admit
from .control import controls_for
from .guidance import guiding
from .options import hooks_for
from .patcher import MlxPatcher
from .sharing import may_join

# What nodes leave in a conditioning for torch code to read, and what users know it as.
_REFUSED_EXTRAS = {
    "control": "ControlNet",
    "gligen": "GLIGEN",
    "attention_mask_img_shape": "A regional attention mask",
    "unclip_conditioning": "CLIP vision conditioning",
}
# Of the time of a run, past which the wait for the disk gets a warning with its remedy.
_TOLERABLE_WAIT = 1 / 4

_runs: list[Run] = []  # of the sampler that is running. A guider may have a second model


def run_on_mlx(
    executor: WrapperExecutor, noise: torch.Tensor, latent: Any, sampler: Any, *args: Any, **named: Any
) -> Any:
    """An OUTER_SAMPLE wrapper, inside the guard's."""
    guider = executor.class_obj
    used, idle = _conds_by_use(guider)
    options, joins = guider.model_options["transformer_options"], may_join(guider.model_options)
    try:
        _begin(Run(guider.model_patcher, used, noise.shape, options, idle, sampler_name(sampler), joins))
        start = perf_counter()
        with guiding(guider, _runs[-1].bridge):
            result = executor(noise, latent, sampler, *args, **named)
    finally:
        waits = [(run, end(run)) for run in _runs[::-1]]
    for run, waited in waits:
        beside = sum(other.need for other, _ in waits if other is not run)
        _mention_wait(run, waited, perf_counter() - start, beside)
    return result


def prepare_second_model(
    executor: WrapperExecutor, patcher: ModelPatcher, shape: Sequence[int], conds: Any, *args: Any, **named: Any
) -> Any:
    """A PREPARE_SAMPLING wrapper. A guider's second model passes no other, and none but those in its own options."""
    if not isinstance(patcher, MlxPatcher):
        return executor(patcher, shape, conds, *args, **named)
    if (running := patcher.module.run) is not None:
        # Clones share one model, which ends up with the first one's patches. The second's were not admitted.
        if running.patcher.patches_uuid != patcher.patches_uuid:
            warn(
                "The guider's two models share their weights, so both run with the first one's LoRAs. "
                "To keep them apart, load the second from a copy of the file."
            )
        return executor(running.patcher, shape, conds, *args, **named)
    origin, listed = attached_origin(patcher), [cond for each in conds.values() for cond in each]
    assert origin is not None
    scale = origin.bridge.family.latent_scale
    origin.bridge.prepare(listed, origin, shape[-1] * scale, shape[-2] * scale)
    options = _runs[0].options if _runs else patcher.model_options["transformer_options"]  # it gets the first one's
    try:
        _begin(Run(patcher, listed, shape, options, is_second=True))
        return executor(patcher, shape, conds, *args, **named)
    except BaseException:
        if patcher.module.run is not None:
            end(patcher.module.run)
        raise


def end_second_model(patcher: MlxPatcher) -> None:
    """An ON_CLEANUP callback. Where the first model is on MLX too, its wrapper does this."""
    if (run := patcher.module.run) is not None and all(each.is_second for each in _runs):
        end(run)


def expect(run: Run, uuids: Sequence[Any]) -> None:
    """Some samplers ask for the negative prompt even at cfg 1. Then the run is admitted again, with it."""
    if asked := [cond for cond in run.idle_conds if cond.get("uuid") in uuids]:
        run.conds = run.conds + asked
        run.idle_conds = [cond for cond in run.idle_conds if cond.get("uuid") not in uuids]
        admit(_runs)


def end(run: Run) -> float:
    """Returns the seconds for which it has waited for the disk."""
    _runs.remove(run)
    run.patcher.module.run = None
    return sum(memory.end_run(patcher.module) for patcher in run.patchers)


def _begin(run: Run) -> None:
    patcher, bridge, conds, options = run.patcher, run.bridge, run.conds, run.options
    denoiser = patcher.model.diffusion_model
    hooks_for(bridge, options)
    patcher.check_object_patches()
    _refuse_extras(bridge, conds)
    bridge.check_options(conds, options)
    if patcher.object_patches.get("manual_cast_dtype") is not None:
        warn("On MLX, ModelComputeDtype only rounds the inputs. The loader's precision sets the arithmetic.")
    if patcher.load_device != comfy.model_management.get_torch_device():
        warn(f"Select Model Device does not move a model on MLX. To run it on {patcher.load_device}, {USE_TORCH}.")

    denoiser.mentioned_options.clear()
    run.controls = list(controls_for(patcher, options, run.shape[0], run.size))
    admit([*_runs, run])
    _runs.append(run)
    denoiser.run = run


def _conds_by_use(guider: CFGGuider) -> tuple[list[Cond], list[Cond]]:
    """Those that will be evaluated, and the others. At cfg 1 the plain guider leaves the negative prompt out."""
    is_unguided = type(guider) is CFGGuider and math.isclose(guider.cfg, 1)
    idle = ("negative",) if is_unguided and not guider.model_options.get("disable_cfg1_optimization") else ()
    used = [cond for name, conds in guider.conds.items() for cond in conds if name not in idle]
    return used, [cond for name in idle for cond in guider.conds.get(name, ())]


def _mention_wait(run: Run, waited: float, seconds: float, beside: int) -> None:
    """`beside` is what the sampler's other models took."""
    plan, work, *_ = run.arrangement
    for weights, its_plan in run.arrangement.controls:
        held = "copied from torch's memory block by block" if weights.held_by_torch else None
        notify(f"ControlNet: {held or memory.kept_and_streamed(weights.job, its_plan)}.")
    if not run.arrangement.bytes_a_step(run.job) and not plan.streamed:
        return
    said = (
        f"{memory.kept_and_streamed(run.job, plan)}. "
        f"Waited {waited:.1f} s for the disk, {waited / seconds:.0%} of the time."
    )
    if waited > _TOLERABLE_WAIT * seconds:
        warn(f"{said} {memory.against_streaming(run.job, plan, work._replace(lasting=work.lasting + beside))}")
    else:
        notify(said)


def _refuse_extras(bridge: Bridge, conds: Sequence[Cond]) -> None:
    pads_are_read = bridge.family.encoder is not None and bridge.family.encoder.reads_pads
    for cond in conds:
        for key, title in {**_REFUSED_EXTRAS, **bridge.refused_extras}.items():
            if cond.get(key) is not None:
                refuse(title)
        if not pads_are_read and (mask := cond.get("attention_mask")) is not None and not mask.all():
            refuse("A prompt with masked padding", "Remove the node that pads it")
