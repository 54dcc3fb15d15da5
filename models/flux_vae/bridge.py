"""The Flux VAEs in ComfyUI's terms."""

from typing import Any

import comfy.sd

from ...bridge import torch_engine
from ...bridge.machine import Engine
from ...checkpoints.checkpoint import Checkpoint


def load_vae(checkpoint: Checkpoint[Any], engine: Engine, precision: str) -> comfy.sd.VAE:
    """ComfyUI's own, under either engine."""
    return torch_engine.load_vae(checkpoint)
