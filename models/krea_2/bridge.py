"""Krea 2 in ComfyUI's terms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from comfy import supported_models
from comfy.text_encoders import krea2

from ...bridge.family import Bridge, Cond, Footprint, Options, Origin
from ...checkpoints.architecture import HEAD_WIDTH
from ...families import KREA_2, METHOD_KEY
from ...notices import warn
from .tensors import TEXT_LAYERS, Krea2


class Krea2Bridge(Bridge):
    architecture = Krea2

    def model_config(self, architecture: Krea2) -> supported_models.Krea2:
        # Core's detection assumes the released number of heads in the text's fusion.
        fusion_heads = architecture.fusion_width // architecture.fusion_head_width
        return supported_models.Krea2(
            {
                "image_model": "krea2",
                "features": architecture.width,
                "heads": architecture.width // HEAD_WIDTH,
                "kvheads": architecture.key_heads,
                "layers": architecture.depth,
                "txtdim": architecture.fusion_width,
                "txtheads": fusion_heads,
                "txtkvheads": fusion_heads,
            }
        )

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        return unet_config.get("image_model") == "krea2"

    def text_width(self, unet_config: Mapping[str, Any]) -> int:
        return TEXT_LAYERS * int(unet_config["txtdim"])

    def torch_encoder(self, key: str, found: Mapping[str, Any]) -> type:
        return krea2.te(**found)

    def prepare(self, conds: Sequence[Cond], origin: Origin, width: int, height: int) -> None:
        """As in core, references need a method, and every method places them by their index."""
        super().prepare(conds, origin, width, height)
        for cond in conds:
            if cond.get("reference_latents") and cond.get(METHOD_KEY) is None:
                del cond["reference_latents"]
                warn(
                    f"{KREA_2.title} reads no reference latents without a method. Add FluxKontextMultiReferenceLatent"
                    f"Method with {KREA_2.reference_method}, or use QwenBridge Images and QwenBridge Encode."
                )

    def footprint(self, architecture: Krea2, conds: Sequence[Cond], target: int, options: Options) -> Footprint:
        """The fusion has twelve narrower rows for each token, which beside a small picture may be more."""
        usual = super().footprint(architecture, conds, target, options)
        share = max(
            architecture.fusion_width / architecture.width, architecture.fusion_mlp_width / architecture.mlp_width
        )
        fusion = math.ceil(share * TEXT_LAYERS * max((self.tokens(cond)[0] for cond in conds), default=0))
        return usual._replace(tokens=max(usual.tokens, fusion))


BRIDGE = Krea2Bridge()
