"""Wan 2.1's VAE in ComfyUI's terms. On both engines a batch of images is a batch, where Load VAE's sees one video."""

from typing import Any

import comfy.sd
import torch

from ... import host
from ...bridge import torch_engine
from ...bridge.machine import Engine
from ...bridge.on_mlx.vae import Halves, MlxVae
from ...checkpoints.checkpoint import Checkpoint
from ...notices import notify


def load_vae(checkpoint: Checkpoint[Any], engine: Engine) -> comfy.sd.VAE:
    """On MLX no weights are read yet."""
    vae = MlxVae(checkpoint, _halves) if engine.name == "mlx" else torch_engine.load_vae(checkpoint)
    host.encode_frames_apart(vae)
    return host.extend(vae, _ForPictures)


def _halves() -> Halves:
    from .autoencoder import Decoder, Encoder

    return {"encode": Encoder, "decode": Decoder}


class _ForPictures:
    """Says that it makes no video, and decodes a latent that has no axis of frames."""

    def encode(self: Any, pixel_samples: torch.Tensor) -> Any:
        return _told_apart(super().encode(pixel_samples))  # type: ignore[misc]

    def encode_tiled(self: Any, *args: Any, **options: Any) -> Any:
        return _told_apart(super().encode_tiled(*args, **options))  # type: ignore[misc]

    def decode(self: Any, samples_in: torch.Tensor, *args: Any, **options: Any) -> Any:
        return super().decode(_with_frames(samples_in), *args, **options)  # type: ignore[misc]

    def decode_tiled(self: Any, samples: torch.Tensor, *args: Any, **options: Any) -> Any:
        return super().decode_tiled(_with_frames(samples), *args, **options)  # type: ignore[misc]


def _told_apart(latents: torch.Tensor) -> torch.Tensor:
    if len(latents) > 1:
        notify(f"The {len(latents)} images are encoded as a batch. For the frames of a video, use Load VAE.")
    return latents


def _with_frames(latents: torch.Tensor) -> torch.Tensor:
    return latents.unsqueeze(2) if latents.ndim == 4 else latents
