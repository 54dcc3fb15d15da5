"""FLUX 3 klein in ComfyUI's terms. ComfyUI 0.30.0 lacks the model, so its configuration is here."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import comfy.conds
import comfy.latent_formats
import torch
from comfy.model_base import BaseModel, ModelType
from comfy.supported_models_base import BASE

from ...bridge.family import Bridge, Cond, Origin
from ...errors import QwenBridgeError
from ...families import METHOD_KEY
from ...notices import warn
from . import recipes
from .tensors import Flux3Klein

_IMAGE_MODEL = "flux3"
_FLOW_MAP = "flow_map"  # as a newer ComfyUI's configuration says that the model is the distilled one


class Flux3KleinModel(BaseModel):
    def extra_conds(self, **cond: Any) -> dict[str, Any]:
        made: dict[str, Any] = super().extra_conds(**cond)
        made["c_crossattn"] = comfy.conds.CONDRegular(cond["cross_attn"])  # the default repeats a shorter text
        if references := cond.get("reference_latents"):
            made["ref_latents"] = comfy.conds.CONDList(list(map(self.process_latent_in, references)))
        return made


class Flux3KleinConfig(BASE):
    unet_extra_config: ClassVar[dict[str, Any]] = {}
    sampling_settings: ClassVar = {"shift": math.log(recipes.SHIFT)}  # Flux's kind of schedule takes the logarithm
    latent_format = comfy.latent_formats.Flux2

    def get_model(self, state_dict: Any, prefix: str = "", device: Any = None) -> Flux3KleinModel:
        return Flux3KleinModel(self, ModelType.FLUX, device)


class Flux3KleinBridge(Bridge):
    architecture = Flux3Klein
    lists_parts = True

    def model_config(self, architecture: Flux3Klein) -> BASE:
        return Flux3KleinConfig({"image_model": _IMAGE_MODEL, _FLOW_MAP: architecture.is_flow_map})

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        return unet_config.get("image_model") == _IMAGE_MODEL

    def text_width(self, unet_config: Mapping[str, Any]) -> int:
        return Flux3Klein.text_width  # core builds no other

    def variant(self, unet_config: Mapping[str, Any]) -> str:
        return (recipes.DISTILLED if unet_config.get(_FLOW_MAP) else recipes.BASE).name

    def prepare(self, conds: Sequence[Cond], origin: Origin, width: int, height: int) -> None:
        super().prepare(conds, origin, width, height)
        if method := next(filter(None, (cond.get(METHOD_KEY) for cond in conds)), None):
            warn(f"{self.family.title} has one way to read references, so the method {method} has no effect.")

    def check_sampling(self, unet_config: Mapping[str, Any], sampler: str, sigmas: torch.Tensor) -> None:
        if not unet_config.get(_FLOW_MAP):
            return
        reason = f"The distilled {self.family.title} jumps from each sigma to the next"
        if len(rises := (sigmas.diff() > 0).nonzero()):
            before, after = sigmas[int(rises[0]) :][:2].tolist()
            raise QwenBridgeError(
                f"{reason} lower one, and this schedule rises from {before:.4f} to {after:.4f}. "
                "Use one that only falls, such as simple, or the base model."
            )
        if sampler != "euler":
            warn(
                f"{reason}, which only euler does. {sampler or 'This sampler'} takes each jump for the slope at its "
                "start, so the picture may suffer. Set the sampler to euler, or use the base model."
            )


BRIDGE = Flux3KleinBridge()
