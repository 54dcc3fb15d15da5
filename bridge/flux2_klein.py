"""FLUX.2 klein in ComfyUI's terms."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from comfy import model_detection, supported_models

from ..checkpoints.flux2_klein import Flux2Klein
from ..families import FLUX2_KLEIN
from ..notices import notify
from .family import Bridge, Entry, Footprint, Item, Options
from .mlx_module import refuse

_TEXT_ROWS = 512  # core puts zero rows in front of a shorter conditioning


class Flux2KleinBridge(Bridge):
    family = FLUX2_KLEIN

    def model_config(self, architecture: Flux2Klein) -> supported_models.Flux2:
        tensors = {name: torch.empty(shape, device="meta") for name, shape in architecture.shapes().items()}
        detected = model_detection.detect_unet_config(tensors, "")
        return supported_models.Flux2(detected | {"mlp_ratio": architecture.mlp_width / architecture.width})

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        return unet_config.get("image_model") == "flux2" and not unet_config.get("guidance_embed")

    def engine_arguments(self, item: Item) -> tuple[Any, ...]:
        return item.latent, item.timestep, item.text, item.references, self._caches_references(item.options)

    def honours(self, patch: Any) -> bool:
        """The two patches of FluxKVCache. By name, since ComfyUI imports a node file under more than one."""
        name = getattr(patch, "__qualname__", type(patch).__name__)
        return name == "KV_Attn_Input" or name.startswith("FluxKVCache.")

    def check_options(self, entries: Sequence[Entry], options: Options) -> None:
        followed = "index_timestep_zero" if self._caches_references(options) else "index"
        for entry in entries:
            if (
                entry.get("reference_latents")
                and (method := entry.get("reference_latents_method", followed)) != followed
            ):
                refuse(f"The reference method {method}", f"Set it to {followed}")
            if entry.get("guidance") is not None:
                notify(f"{self.family.title} has no guidance input, so FluxGuidance has no effect. Use cfg.")

    def tokens(self, entry: Entry) -> tuple[int, int]:
        text, references = super().tokens(entry)
        return max(text, _TEXT_ROWS), references

    def footprint(self, architecture: Flux2Klein, entries: Sequence[Entry], target: int, options: Options) -> Footprint:
        if not self._caches_references(options):
            return super().footprint(architecture, entries, target, options)
        texts, references = zip((0, 0), *map(self.tokens, entries), strict=True)
        cached = architecture.cached_values(sum(texts), 0) + architecture.reference_cache_values(max(references))
        return Footprint(max(target + max(texts), *references), cached)

    def _caches_references(self, options: Options) -> bool:
        return any(map(self.honours, options.get("patches", {}).get("attn1_patch", ())))
