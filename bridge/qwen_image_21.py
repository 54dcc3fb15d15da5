"""Qwen-Image 2.1 in ComfyUI's terms. ComfyUI 0.30.0 lacks the model, so its configuration and conds are here."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import comfy.conds
import comfy.model_base
from comfy.supported_models_base import BASE

from ..checkpoints.qwen_image_21 import QwenImage21
from ..families import QWEN_IMAGE_21
from ..notices import notify
from .family import Bridge, Entry, Footprint, Item, Options
from .mlx_module import refuse
from .qwen_image_21_latent import QwenImage21Latent

_IMAGE_MODEL = "qwen_image21"
_CACHE_OPTIONS = "qwen_image21_cache"  # what core's QwenImage21Cache node sets


class QwenImage21Model(comfy.model_base.QwenImage):
    def extra_conds(self, **entry: Any) -> dict[str, Any]:
        conds: dict[str, Any] = super().extra_conds(**entry)
        # A reference without a slot, as from ReferenceLatent, goes after the whole text.
        count = len(entry.get("reference_latents") or [])
        slots = [*(entry.get("image_slots") or []), *[entry["cross_attn"].shape[1]] * count][:count]
        return conds | {"image_slots": comfy.conds.CONDConstant(tuple(map(int, slots)))}


class QwenImage21Config(BASE):
    unet_extra_config: ClassVar[dict[str, Any]] = {}
    sampling_settings: ClassVar = {"multiplier": 1.0, "shift": 0.69}  # core's, for KSampler; the recipes set their own
    latent_format = QwenImage21Latent

    def get_model(self, state_dict: Any, prefix: str = "", device: Any = None) -> QwenImage21Model:
        return QwenImage21Model(self, device=device)


class QwenImage21Bridge(Bridge):
    family = QWEN_IMAGE_21
    lists_parts = True

    def model_config(self, architecture: QwenImage21) -> BASE:
        return QwenImage21Config({"image_model": _IMAGE_MODEL, "context_in_dim": architecture.text_width})

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        return unet_config.get("image_model") == _IMAGE_MODEL

    def engine_arguments(self, item: Item) -> tuple[Any, ...]:
        slots = item.conds["image_slots"]
        return item.latent, item.timestep, item.text, item.references, slots, _keeps_prefix(item.options)

    def without_cache(self) -> Options:
        return {_CACHE_OPTIONS: {"device": "off"}}

    def check_options(self, entries: Sequence[Entry], options: Options) -> None:
        if (dtype := options.get(_CACHE_OPTIONS, {}).get("dtype", "default")) != "default":
            notify(f"On MLX the prompt's cache stays in the model's precision, so its dtype {dtype} has no effect.")
        for entry in entries:
            if (method := entry.get("reference_latents_method") or "index") != "index":
                refuse(f"The reference method {method}")

    def footprint(
        self, architecture: QwenImage21, entries: Sequence[Entry], target: int, options: Options
    ) -> Footprint:
        # The prefix and the target pass through the blocks apart.
        together = super().footprint(architecture, entries, target, options)
        prefix = together.tokens - target
        # Without the cache: the prefix's rows, and one block's keys and values before and after joining the target's.
        return Footprint(
            max(target, prefix), together.cached_values if _keeps_prefix(options) else 5 * prefix * architecture.width
        )


def _keeps_prefix(options: Options) -> bool:
    return bool(options.get(_CACHE_OPTIONS, {}).get("device") != "off")
