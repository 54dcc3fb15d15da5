"""Qwen-Image 2.1's ControlNet in ComfyUI's terms. ComfyUI 0.30.0 lacks it, so the hint is made here, as mflux does."""

from typing import Any, NoReturn

import comfy.sd
import comfy.utils
import torch

from ...bridge.control import ControlBridge, Images
from ...errors import QwenBridgeError
from ...families import QWEN_IMAGE_21
from .control_tensors import QwenImage21Control
from .latent_format import QwenImage21Latent


class _NotForStockNodes(torch.nn.Module):
    @property
    def process_input_latent_image(self) -> NoReturn:
        """What they ask of a model patch that they do not know."""
        raise QwenBridgeError(
            f"This node cannot apply {QWEN_IMAGE_21.title}'s ControlNet from a QwenBridge loader. "
            "Use QwenBridge ControlNet, which has the same inputs."
        )


class QwenImage21ControlBridge(ControlBridge):
    architecture = QwenImage21Control

    def model_class(self) -> Any:
        from .control import Model

        return Model

    def torch_model(self, architecture: QwenImage21Control) -> torch.nn.Module:
        return _NotForStockNodes()

    def hint(self, vae: comfy.sd.VAE, images: Images, width: int, height: int) -> torch.Tensor:
        """An image that is not given is zeros, and without a mask everything is drawn anew."""
        scale, channels = QWEN_IMAGE_21.latent_scale, QWEN_IMAGE_21.latent_channels
        keep = torch.zeros(1, height, width, 1)
        if images.mask is not None:
            masks = images.mask.reshape(-1, *images.mask.shape[-2:], 1).expand(-1, -1, -1, 3)
            keep = (_stretched(masks, width, height)[..., :1] < 0.5).float()

        def encoded(image: torch.Tensor | None, shown: torch.Tensor | int = 1) -> torch.Tensor:
            if image is None:
                return torch.zeros(1, channels, height // scale, width // scale)
            pixels = (_stretched(image[..., :3], width, height) - 0.5) * shown + 0.5  # grey where it is hidden
            return QwenImage21Latent().process_in(vae.encode(pixels).cpu().float())

        parts = encoded(images.image), keep[:, ::scale, ::scale].movedim(-1, 1), encoded(images.inpaint_image, keep)
        count = max(map(len, parts))
        return torch.cat([comfy.utils.repeat_to_batch_size(part, count) for part in parts], dim=1)


def _stretched(images: torch.Tensor, width: int, height: int) -> torch.Tensor:
    if images.shape[1:3] != (height, width):
        images = comfy.utils.common_upscale(images.movedim(-1, 1), width, height, "lanczos", "disabled").movedim(1, -1)
    return images.cpu().float()
