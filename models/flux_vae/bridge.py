"""The Flux VAEs in ComfyUI's terms."""

from typing import Any

import comfy.sd

from ...bridge import torch_engine
from ...bridge.machine import Engine
from ...bridge.on_mlx.vae import Halves, MlxVae
from ...checkpoints.checkpoint import Checkpoint
from ...notices import notify


def load_vae(checkpoint: Checkpoint[Any], engine: Engine) -> comfy.sd.VAE:
    """On MLX no weights are read yet."""
    if engine.name == "mlx" and checkpoint.architecture.runs_on_mlx:
        return MlxVae(checkpoint, _halves)
    if engine.name == "mlx":
        notify(f"{checkpoint.name} has other layers than the Flux VAEs, so ComfyUI runs this VAE on torch.")
    return torch_engine.load_vae(checkpoint)


def _halves() -> Halves:
    from .autoencoder import Decoder, Encoder

    return {"encode": Encoder, "decode": Decoder}
