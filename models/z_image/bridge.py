"""Z-Image in ComfyUI's terms."""

from collections.abc import Mapping
from typing import Any, ClassVar

from comfy import supported_models
from comfy.text_encoders import z_image

from ...bridge.family import Bridge
from ...checkpoints.architecture import HEAD_WIDTH
from ...families import Z_IMAGE
from .control_bridge import ZImageControlBridge
from .tensors import PATCH, ROPE_AXES, ROPE_THETA, TOKEN_MULTIPLE, ZImage


class ZImageBridge(Bridge):
    architecture = ZImage
    control = ZImageControlBridge()
    text_width_key = "cap_feat_dim"
    refused_extras: ClassVar = {"reference_latents_text_embeds": "Z-Image Omni conditioning"}

    def model_config(self, architecture: ZImage) -> supported_models.ZImage:
        # Core's detection knows the released width only, and would take any other for Lumina 2.
        heads = architecture.width // HEAD_WIDTH
        return supported_models.ZImage(
            {
                "image_model": "lumina2",
                "z_image_modulation": True,
                "patch_size": PATCH,
                "in_channels": Z_IMAGE.latent_channels,
                "dim": architecture.width,
                "cap_feat_dim": architecture.text_width,
                "n_layers": architecture.depth,
                "n_refiner_layers": architecture.refiner_depth,
                "n_heads": heads,
                "n_kv_heads": heads,
                "qk_norm": True,
                "axes_dims": list(ROPE_AXES),
                "axes_lens": [1536, 512, 512],
                "rope_theta": ROPE_THETA,
                "multiple_of": 1,
                "ffn_dim_multiplier": (architecture.mlp_width + 0.5) / architecture.width,  # core rounds down
                "time_scale": 1000.0,
                "pad_tokens_multiple": TOKEN_MULTIPLE,
            }
        )

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        is_omni = "siglip_feat_dim" in unet_config
        return unet_config.get("image_model") == "lumina2" and "z_image_modulation" in unet_config and not is_omni

    def torch_encoder(self, key: str, found: Mapping[str, Any]) -> type:
        return z_image.te(**found)


BRIDGE = ZImageBridge()
