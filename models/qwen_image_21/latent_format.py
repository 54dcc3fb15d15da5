"""Qwen-Image 2.1's latent space, which ComfyUI 0.30.0 does not know."""

import json
from pathlib import Path

import torch
from comfy.latent_formats import LatentFormat

from ...families import QWEN_IMAGE_21


class QwenImage21Latent(LatentFormat):
    """The denoiser works on (latent - mean) / std, channel by channel."""

    latent_channels = QWEN_IMAGE_21.latent_channels
    latent_dimensions = 2
    spacial_downscale_ratio = QWEN_IMAGE_21.latent_scale

    def __init__(self) -> None:
        data = json.loads(Path(__file__).with_suffix(".json").read_bytes())
        self.latents_mean = torch.tensor(data["mean"]).view(1, -1, 1, 1)
        self.latents_std = torch.tensor(data["std"]).view(1, -1, 1, 1)
        self.latent_rgb_factors = data["preview_factors"]
        self.latent_rgb_factors_bias = data["preview_bias"]

    def process_in(self, latent: torch.Tensor) -> torch.Tensor:
        return (latent - self.latents_mean.to(latent)) / self.latents_std.to(latent)

    def process_out(self, latent: torch.Tensor) -> torch.Tensor:
        return latent * self.latents_std.to(latent) + self.latents_mean.to(latent)
