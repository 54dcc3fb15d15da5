"""A VAE whose pictures have three channels, for the many nodes that fail on a fourth."""

from functools import cache
from typing import Any

import comfy.sd
import torch

RGBA, RGB = VAE_CHANNELS = ("rgba", "rgb")


def over_white(pictures: torch.Tensor) -> torch.Tensor:
    """[B, H, W, 3 or 4] in 0..1 to [B, H, W, 3]."""
    colours, alpha = pictures[..., :3], pictures[..., 3:]
    return colours * alpha + (1 - alpha) if alpha.numel() else pictures


def decoding_to_rgb(vae: comfy.sd.VAE) -> comfy.sd.VAE:
    """The same VAE, on either engine. It still encodes alpha."""
    vae.__class__ = _rgb_class(vae.__class__)
    return vae


@cache
def _rgb_class(vae_class: Any) -> type:
    def decode(self: Any, *args: Any, **options: Any) -> torch.Tensor:
        return over_white(vae_class.decode(self, *args, **options))

    def decode_tiled(self: Any, *args: Any, **options: Any) -> torch.Tensor:
        return over_white(vae_class.decode_tiled(self, *args, **options))

    return type(vae_class.__name__, (vae_class,), {"decode": decode, "decode_tiled": decode_tiled})
