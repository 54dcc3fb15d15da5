"""A sampling run on MLX: what cannot reach the model is refused, the job must fit, and scratch memory is freed."""

import math
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider

from ..errors import USE_TORCH
from ..notices import notify
from . import machine
from .admission import admit
from .family import Bridge, Entry
from .mlx_module import MlxPatcher, refuse
from .mlx_options import refuse_patches
from .origin import origin_of

# What nodes leave in a conditioning for torch code to read, and what users know it as.
_REFUSED_EXTRAS = {
    "control": "ControlNet",
    "gligen": "GLIGEN",
    "attention_mask_img_shape": "A regional attention mask",
    "unclip_conditioning": "CLIP vision conditioning",
    "reference_latents_text_embeds": "Z-Image Omni conditioning",
}


def run_on_mlx(executor: WrapperExecutor, noise: torch.Tensor, *args: Any, **named: Any) -> Any:
    """An OUTER_SAMPLE wrapper, inside the guard's."""
    from ..engine.runtime import release_cache

    guider = executor.class_obj
    patcher: MlxPatcher = guider.model_patcher
    bridge, options = origin_of(patcher).bridge, guider.model_options["transformer_options"]
    entries = _entries_in_use(guider)
    refuse_patches(bridge, options)
    patcher.check_object_patches()
    _refuse_extras(bridge, entries)
    bridge.check_options(entries, options)
    if patcher.object_patches.get("manual_cast_dtype") is not None:
        notify("On MLX, ModelComputeDtype only rounds the inputs. The loader's precision sets the arithmetic.")
    if patcher.load_device != comfy.model_management.get_torch_device():
        notify(f"Select Model Device does not move a model on MLX. To run it on {patcher.load_device}, {USE_TORCH}.")

    patcher.model.diffusion_model.mentioned_options.clear()
    patcher.model.diffusion_model.working_bytes = admit(patcher, bridge, entries, noise, options)
    try:
        return executor(noise, *args, **named)
    finally:
        if (model := patcher.module.engine_model) is not None:
            spare = machine.memory_budget() - patcher.module.bytes_with(patcher.module.patches, patcher.module.plan)
            # The VAE comes next, and takes about as much as a run does.
            model.memo.end_run(spare - bridge.family.reserve_bytes)
        release_cache()


def _entries_in_use(guider: CFGGuider) -> list[Entry]:
    """At cfg 1 the plain guider never evaluates the negative prompt."""
    is_unguided = type(guider) is CFGGuider and math.isclose(guider.cfg, 1)
    skips_negative = is_unguided and not guider.model_options.get("disable_cfg1_optimization")
    return [
        entry for name, entries in guider.conds.items() for entry in entries if not skips_negative or name != "negative"
    ]


def _refuse_extras(bridge: Bridge, entries: Sequence[Entry]) -> None:
    pads_are_read = bridge.family.encoder is not None and bridge.family.encoder.padded_length > 0
    for entry in entries:
        for key, title in _REFUSED_EXTRAS.items():
            if entry.get(key) is not None:
                refuse(title)
        if not pads_are_read and (mask := entry.get("attention_mask")) is not None and not mask.all():
            refuse("A prompt with masked padding", "Remove the node that pads it")
