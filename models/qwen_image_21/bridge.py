"""Qwen-Image 2.1 in ComfyUI's terms. ComfyUI 0.30.0 lacks the model, so its configuration is here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import comfy.conds
import comfy.model_base
from comfy.supported_models_base import BASE

from ...bridge.family import Bridge, Cond, Footprint, Options, require_methods
from ...engine.step import Floats, Step
from ...notices import warn
from .control_bridge import QwenImage21ControlBridge
from .latent_format import QwenImage21Latent
from .tensors import QwenImage21

_IMAGE_MODEL = "qwen_image21"
_CACHE_OPTIONS = "qwen_image21_cache"  # what core's QwenImage21Cache node sets


class QwenImage21Model(comfy.model_base.QwenImage):
    def extra_conds(self, **cond: Any) -> dict[str, Any]:
        made: dict[str, Any] = super().extra_conds(**cond)
        # A reference without a slot, as from ReferenceLatent, goes after the whole text.
        count = len(cond.get("reference_latents") or [])
        slots = [*(cond.get("image_slots") or []), *[cond["cross_attn"].shape[1]] * count][:count]
        return made | {"image_slots": comfy.conds.CONDConstant(tuple(map(int, slots)))}


class QwenImage21Config(BASE):
    unet_extra_config: ClassVar[dict[str, Any]] = {}
    sampling_settings: ClassVar = {"multiplier": 1.0, "shift": 0.69}  # core's, for KSampler; the recipes set their own
    latent_format = QwenImage21Latent

    def get_model(self, state_dict: Any, prefix: str = "", device: Any = None) -> QwenImage21Model:
        return QwenImage21Model(self, device=device)


class QwenImage21Bridge(Bridge):
    architecture = QwenImage21
    control = QwenImage21ControlBridge()
    lists_parts = True
    has_references_in_prompt = True
    options_read = (_CACHE_OPTIONS,)

    def model_config(self, architecture: QwenImage21) -> BASE:
        return QwenImage21Config({"image_model": _IMAGE_MODEL, "context_in_dim": architecture.text_width})

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        return unet_config.get("image_model") == _IMAGE_MODEL

    def step(self, step: Step[Floats], conds: Mapping[str, Any], options: Options) -> Step[Floats]:
        return replace(step, slots=conds["image_slots"], keeps_prefix=_keeps_prefix(options))

    def without_cache(self) -> Options:
        return {_CACHE_OPTIONS: {"device": "off"}}

    def check_options(self, conds: Sequence[Cond], options: Options) -> None:
        if (dtype := options.get(_CACHE_OPTIONS, {}).get("dtype", "default")) != "default":
            warn(f"On MLX the prompt's cache stays in the model's precision, so its dtype {dtype} has no effect.")
        require_methods(conds, "index")

    def footprint(self, architecture: QwenImage21, conds: Sequence[Cond], target: int, options: Options) -> Footprint:
        # The prefix and the target pass through the blocks apart.
        together = super().footprint(architecture, conds, target, options)
        prefix = together.tokens - target
        # Without the cache: the prefix's hidden states, and one block's keys and values, alone and joined to the
        # target's. That is five arrays.
        return Footprint(
            max(target, prefix), together.cached_values if _keeps_prefix(options) else 5 * prefix * architecture.width
        )


def _keeps_prefix(options: Options) -> bool:
    return bool(options.get(_CACHE_OPTIONS, {}).get("device") != "off")


BRIDGE = QwenImage21Bridge()
