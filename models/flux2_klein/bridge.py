"""FLUX.2 klein in ComfyUI's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from comfy import model_detection, supported_models
from comfy.text_encoders import flux

from ... import host
from ...bridge.family import Bridge, Cond, Footprint, Options, require_methods
from ...engine.step import Hook, Step, Text
from ...families import CLEAN_REFERENCES
from .tensors import Flux2Klein

_TEXT_TOKENS = 512  # core puts zeros in front of a shorter conditioning
_FLUX_NODES = "comfy_extras.nodes_flux"


class ReferenceCache(Hook):
    def before_step(self, step: Step[Text]) -> Step[Text]:
        return replace(step, isolates_references=True)


class Flux2KleinBridge(Bridge):
    architecture = Flux2Klein

    def model_config(self, architecture: Flux2Klein) -> supported_models.Flux2:
        tensors = {name: torch.empty(shape, device="meta") for name, shape in architecture.shapes().items()}
        detected = model_detection.detect_unet_config(tensors, "")
        return supported_models.Flux2(detected | {"mlp_ratio": architecture.mlp_width / architecture.width})

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        return unet_config.get("image_model") == "flux2" and not unet_config.get("guidance_embed")

    def torch_encoder(self, key: str, found: Mapping[str, Any]) -> type:
        return flux.klein_te(model_type=key, **found)

    def translate(self, patch: host.BlockPatch) -> Hook | None:
        """The two patches of FluxKVCache. The second only drops cached references, which the model does by itself."""
        if patch.is_from(_FLUX_NODES, "KV_Attn_Input"):
            return ReferenceCache()
        return Hook() if patch.is_from(_FLUX_NODES, "FluxKVCache") else None

    def check_options(self, conds: Sequence[Cond], options: Options) -> None:
        require_methods(conds, CLEAN_REFERENCES if self._caches_references(options) else "index")

    def tokens(self, cond: Cond) -> tuple[int, int]:
        text, references = super().tokens(cond)
        return max(text, _TEXT_TOKENS), references

    def footprint(self, architecture: Flux2Klein, conds: Sequence[Cond], target: int, options: Options) -> Footprint:
        if not self._caches_references(options):
            return super().footprint(architecture, conds, target, options)
        texts, references = zip((0, 0), *map(self.tokens, conds), strict=True)
        sets = {tuple(each.data_ptr() for each in cond["reference_latents"]): self.tokens(cond)[1] for cond in conds}
        cached = architecture.cached_values(sum(texts), 0) + architecture.reference_cache_values(sum(sets.values()))
        return Footprint(max(target + max(texts), *references), cached)

    def _caches_references(self, options: Options) -> bool:
        return any(isinstance(hook, ReferenceCache) for hook in self.hooks(options))


BRIDGE = Flux2KleinBridge()
