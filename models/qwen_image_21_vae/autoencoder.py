"""Qwen-Image 2.1's VAE. A stage that resamples has a shortcut without weights around all of its layers."""

from functools import partial

import mlx.core as mx
import numpy as np

from ...checkpoints.wan import DECODER_BLOCKS, ENCODER_BLOCKS
from ...engine import wan
from ...engine.strips import StripLayer
from ...engine.weights import Weights
from .tensors import Stage


class Encoder(wan.Encoder):
    def stage(self, weights: Weights, index: int) -> list[StripLayer]:
        stage: Stage = weights.checkpoint.architecture.encoder_stages[index]
        at = weights.at(f"downsamples.{index}.downsamples").at
        layers = [wan.residual(at(block)) for block in range(ENCODER_BLOCKS)]
        if not stage.resamples:
            return [wan.WithShortcut(layers, lambda x: x)]
        return [wan.WithShortcut(layers + wan.downsampler(at(ENCODER_BLOCKS)), partial(_averaged, stage))]


class Decoder(wan.Decoder):
    def stage(self, weights: Weights, index: int) -> list[StripLayer]:
        stage: Stage = weights.checkpoint.architecture.decoder_stages[index]
        at = weights.at(f"upsamples.{index}.upsamples").at
        layers = [wan.residual(at(block)) for block in range(DECODER_BLOCKS)]
        if not stage.resamples:
            return layers
        return [wan.WithShortcut(layers + wan.upsampler(at(DECODER_BLOCKS)), partial(_spread, stage))]


def _averaged(stage: Stage, x: mx.array) -> mx.array:
    """Lay each 2 x 2 block out as (channel, frame, row, column), earlier frames zero, and average neighbours."""
    rows, columns = x.shape[0] // 2, x.shape[1] // 2
    blocks = x.reshape(rows, 2, columns, 2, -1).transpose(0, 2, 4, 1, 3).reshape(rows, columns, -1, 4)
    blocks = mx.pad(blocks, [(0, 0), (0, 0), (0, 0), (4 * (stage.frames - 1), 0)])
    return blocks.reshape(rows, columns, stage.outputs, -1).mean(axis=-1)


def _spread(stage: Stage, x: mx.array) -> mx.array:
    """Repeat the channels to fill (channel, frame, row, column), and unfold the last frame into 2 x 2 blocks."""
    count = stage.outputs * stage.frames * 4
    sources = (np.arange(count) // (count // stage.inputs)).reshape(-1, stage.frames, 2, 2)[:, -1]
    blocks = mx.take(x, mx.array(sources), axis=-1)  # [rows, columns, channels, 2, 2]
    return blocks.transpose(0, 3, 1, 4, 2).reshape(2 * x.shape[0], 2 * x.shape[1], -1)
