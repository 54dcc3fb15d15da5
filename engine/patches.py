"""Latents as tokens of 2 x 2 cells, each ordered by channel, row and column."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from .runtime import Runtime
from .step import Floats

PATCH = 2


def token_grid(latent: Floats) -> tuple[int, int]:
    return -(-latent.shape[1] // PATCH), -(-latent.shape[2] // PATCH)


def to_patches(latent: Floats, runtime: Runtime) -> mx.array:
    """[C, H, W] to [tokens, 4 * C]. An odd side wraps round."""
    channels, height, width = latent.shape
    even = np.pad(latent, ((0, 0), (0, -height % PATCH), (0, -width % PATCH)), mode="wrap")
    patches = runtime.array(even).reshape(channels, -1, PATCH, even.shape[2] // PATCH, PATCH)
    return patches.transpose(1, 3, 0, 2, 4).flatten(2).flatten(0, 1)


def from_patches(tokens: mx.array, shape: Sequence[int]) -> mx.array:
    channels, height, width = shape
    patches = tokens.reshape(-(-height // PATCH), -1, channels, PATCH, PATCH).transpose(2, 0, 3, 1, 4)
    return patches.flatten(3).flatten(1, 2)[:, :height, :width]
