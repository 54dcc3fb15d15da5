"""Wan 2.1's VAE on one frame. A stage is its blocks and then, in all but the last, a resampler."""

from ...checkpoints.wan import DECODER_BLOCKS, ENCODER_BLOCKS
from ...engine import wan
from ...engine.strips import StripLayer
from ...engine.weights import Weights
from .tensors import layer_number


class Encoder(wan.Encoder):
    def stage(self, weights: Weights, index: int) -> list[StripLayer]:
        *blocks, last = _layers(weights, "down", index, ENCODER_BLOCKS)
        return [*map(wan.residual, blocks), *(wan.downsampler(last) if "resample.1.weight" in last else ())]


class Decoder(wan.Decoder):
    def stage(self, weights: Weights, index: int) -> list[StripLayer]:
        *blocks, last = _layers(weights, "up", index, DECODER_BLOCKS)
        return [*map(wan.residual, blocks), *(wan.upsampler(last) if "resample.1.weight" in last else ())]


def _layers(weights: Weights, way: str, stage: int, blocks: int) -> list[Weights]:
    return [weights.at(f"{way}samples.{layer_number(way, stage, place)}") for place in range(blocks + 1)]
