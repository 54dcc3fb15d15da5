"""Z-Image's ControlNet in ComfyUI's terms. The stock nodes apply it, and their patch makes the hint."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import comfy.ops
import comfy.utils
import torch
from comfy.ldm.lumina.controlnet import ZImage_Control

from ... import host
from ...bridge.control import Applied, ControlBridge, require_images
from ...bridge.workflow import running_inputs
from ...checkpoints.architecture import HEAD_WIDTH
from ...errors import QwenBridgeError
from ...families import Z_IMAGE
from .control_tensors import EMPTY_IF_UNTRAINED, ZImageControl

_CHANNELS = Z_IMAGE.latent_channels


class _ChecksItsNode(ZImage_Control):
    """The stock node reads `additional_in_dim` first, and without an image would then fail, naming no cause."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "additional_in_dim" and (inputs := running_inputs("ZImageFunControlnet")) is not None:
            require_images(inputs, inpaints=value > 0)
        return value

    def forward(self, *args: Any, **options: Any) -> Any:
        if next(self.parameters()).is_meta:  # only a model on torch has ComfyUI load it
            raise QwenBridgeError(
                "The guider's second model is on torch, and gets the ControlNet of the first, which is on MLX. "
                "Give both models one engine."
            )
        return super().forward(*args, **options)


class ZImageControlBridge(ControlBridge):
    architecture = ZImageControl

    def model_class(self) -> Any:
        from .control import Model

        return Model

    def torch_model(self, architecture: ZImageControl) -> torch.nn.Module:
        heads = architecture.width // HEAD_WIDTH
        return _ChecksItsNode(
            dim=architecture.width,
            n_heads=heads,
            n_kv_heads=heads,
            multiple_of=1,
            ffn_dim_multiplier=(architecture.mlp_width + 0.5) / architecture.width,  # core rounds down
            n_control_layers=architecture.depth,
            additional_in_dim=architecture.hint_channels - _CHANNELS,
            refiner_control=architecture.adds_to_refiner,
            dtype=torch.bfloat16,
            device="meta",
            operations=comfy.ops.manual_cast,
        )

    def fill(self, model: Any, architecture: ZImageControl, tensors: Mapping[str, torch.Tensor]) -> None:
        super().fill(model, architecture, tensors)
        model.broken = architecture.may_have_empty_refiner and not tensors[EMPTY_IF_UNTRAINED].float().any()

    def from_stock(self, patch: Any) -> Applied:
        host.require_attributes(patch, "image", "inpaint_image", "mask", "strength", "encode_latent_cond", "vae")
        given = [name for name in ("image", "inpaint_image", "mask") if getattr(patch, name) is not None]
        require_images(given, patch.is_inpaint)
        if patch.encoded_image is None and patch.is_inpaint and len(patch.image) != len(patch.inpaint_image):
            raise QwenBridgeError(
                f"The ControlNet's image is a batch of {len(patch.image)}, and its inpaint_image one of "
                f"{len(patch.inpaint_image)}. Give it equally many, or use QwenBridge ControlNet."
            )
        sigmas = getattr(patch, "sigma_range", (math.inf, 0))  # a newer ComfyUI's
        return Applied(patch.model_patch, patch.strength, partial(_hint, patch), sigmas)


def _hint(patch: Any, width: int, height: int) -> torch.Tensor:
    """The patch has encoded its images at their own size. As on torch, it keeps them at the last size drawn."""
    width, height = (side + -side % Z_IMAGE.token_side for side in (width, height))
    if patch.encoded_image is None or patch.encoded_image_size != (height, width):

        def fitted(image: torch.Tensor | None) -> torch.Tensor | None:
            return (
                None
                if image is None
                else comfy.utils.common_upscale(image.movedim(-1, 1), width, height, "area", "center").movedim(1, -1)
            )

        patch.encoded_image = patch.encode_latent_cond(fitted(patch.image), fitted(patch.inpaint_image))
        patch.encoded_image_size = height, width
    hint: torch.Tensor = patch.encoded_image
    return hint
