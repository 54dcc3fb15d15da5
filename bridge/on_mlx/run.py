"""A sampling run on MLX: what cannot reach the model is refused, the job must fit, and scratch memory is freed."""

import math
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider

from ...errors import USE_TORCH, refuse
from ...notices import warn
from .. import memory
from ..family import Bridge, Cond
from ..guard import picture_size
from .options import hooks_for
from .patcher import MlxPatcher

# What nodes leave in a conditioning for torch code to read, and what users know it as.
_REFUSED_EXTRAS = {
    "control": "ControlNet",
    "gligen": "GLIGEN",
    "attention_mask_img_shape": "A regional attention mask",
    "unclip_conditioning": "CLIP vision conditioning",
}


def run_on_mlx(executor: WrapperExecutor, noise: torch.Tensor, *args: Any, **named: Any) -> Any:
    """An OUTER_SAMPLE wrapper, inside the guard's."""
    guider = executor.class_obj
    patcher: MlxPatcher = guider.model_patcher
    denoiser = patcher.model.diffusion_model
    bridge, options = denoiser.bridge, guider.model_options["transformer_options"]
    conds = _conds_in_use(guider)
    hooks_for(bridge, options)
    patcher.check_object_patches()
    _refuse_extras(bridge, conds)
    bridge.check_options(conds, options)
    if patcher.object_patches.get("manual_cast_dtype") is not None:
        warn("On MLX, ModelComputeDtype only rounds the inputs. The loader's precision sets the arithmetic.")
    if patcher.load_device != comfy.model_management.get_torch_device():
        warn(f"Select Model Device does not move a model on MLX. To run it on {patcher.load_device}, {USE_TORCH}.")

    denoiser.mentioned_options.clear()
    denoiser.working_bytes = memory.admit_sampling(patcher, bridge, conds, picture_size(bridge.family, noise), options)
    try:
        return executor(noise, *args, **named)
    finally:
        memory.end_run(denoiser)


def _conds_in_use(guider: CFGGuider) -> list[Cond]:
    """At cfg 1 the plain guider never evaluates the negative prompt."""
    is_unguided = type(guider) is CFGGuider and math.isclose(guider.cfg, 1)
    skips_negative = is_unguided and not guider.model_options.get("disable_cfg1_optimization")
    return [cond for name, conds in guider.conds.items() for cond in conds if not skips_negative or name != "negative"]


def _refuse_extras(bridge: Bridge, conds: Sequence[Cond]) -> None:
    pads_are_read = bridge.family.encoder is not None and bridge.family.encoder.padded_length > 0
    for cond in conds:
        for key, title in {**_REFUSED_EXTRAS, **bridge.refused_extras}.items():
            if cond.get(key) is not None:
                refuse(title)
        if not pads_are_read and (mask := cond.get("attention_mask")) is not None and not mask.all():
            refuse("A prompt with masked padding", "Remove the node that pads it")
