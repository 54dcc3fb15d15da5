"""A VAE whose pictures have three channels, for the many nodes that fail on a fourth."""

from typing import Any

import comfy.sd
import torch

from .. import host

RGBA, RGB = VAE_CHANNELS = ("rgba", "rgb")


def over_white(pictures: torch.Tensor) -> torch.Tensor:
    """[B, H, W, 3 or 4] in 0..1 to [B, H, W, 3]."""
    colours, alpha = pictures[..., :3], pictures[..., 3:]
    return colours * alpha + (1 - alpha) if alpha.numel() else pictures


def decoding_to_rgb(vae: comfy.sd.VAE) -> comfy.sd.VAE:
    """The same VAE, on either engine. It still encodes alpha."""
    return host.extend(vae, _OverWhite)


class _OverWhite:
    def decode(self: Any, *args: Any, **options: Any) -> torch.Tensor:
        return over_white(super().decode(*args, **options))  # type: ignore[misc]

    def decode_tiled(self: Any, *args: Any, **options: Any) -> torch.Tensor:
        return over_white(super().decode_tiled(*args, **options))  # type: ignore[misc]
