"""Qwen-Image 2.1's VAE in ComfyUI's terms."""

from typing import Any

import comfy.sd
import torch

from ...bridge import machine, torch_engine
from ...bridge.machine import Engine
from ...bridge.on_mlx.vae import Halves, MlxVae
from ...checkpoints.checkpoint import Checkpoint
from ...families import QWEN_IMAGE_21
from ...notices import notify


def load_vae(checkpoint: Checkpoint[Any], engine: Engine) -> comfy.sd.VAE:
    """On MLX no weights are read yet."""
    device = None
    if engine.name == "torch" and machine.torch_device("VAE").type == "mps":
        device, engine = torch.device("cpu"), machine.choose_engine("auto")
        place = "MLX" if engine.name == "mlx" else "the CPU"
        notify(f"{QWEN_IMAGE_21.title}'s VAE is reported to encode wrongly on MPS, so it runs on {place}.")
    if engine.name == "mlx":
        return MlxVae(checkpoint, _halves)
    torch_engine.require_family(QWEN_IMAGE_21)
    return torch_engine.load_vae(checkpoint, device)


def _halves() -> Halves:
    from .autoencoder import Decoder, Encoder

    return {"encode": Encoder, "decode": Decoder}
