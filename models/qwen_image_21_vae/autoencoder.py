"""Qwen-Image 2.1's VAE. Its norms work pixel by pixel, so all but the middle attention can go in exact strips."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from ...checkpoints.wan import DECODER_BLOCKS, ENCODER_BLOCKS
from ...engine import strips
from ...engine.autoencoder import Convolution, OnRows, attend_in_chunks, doubled, pointwise
from ...engine.layers import Layer, silu
from ...engine.runtime import to_numpy
from ...engine.step import Floats
from ...engine.strips import Halos, StripLayer
from ...engine.weights import Weights
from .tensors import QwenImage21Vae, Stage


def _norm(weights: Weights) -> Layer:
    gamma = weights.tensor("gamma").flatten()
    weights.runtime.evaluate(gamma)
    return lambda x: mx.fast.rms_norm(x, gamma, 1e-24 / len(gamma))  # the authors floor the L2 norm at 1e-12


def _activation(weights: Weights) -> StripLayer:
    norm = _norm(weights)
    return lambda x, halos: silu(norm(x))


class WithShortcut:
    def __init__(self, layers: Sequence[StripLayer], shortcut: Layer) -> None:
        self.layers, self.shortcut = layers, shortcut

    def __call__(self, x: mx.array, halos: Halos) -> mx.array:
        return halos.add(self, strips.apply(self.layers, x, halos), self.shortcut(x))


def _residual(weights: Weights) -> StripLayer:
    at = weights.at("residual").at
    layers: list[StripLayer] = [_activation(at(0)), Convolution(at(2)), _activation(at(3)), Convolution(at(6))]
    return WithShortcut(layers, pointwise(weights.at("shortcut")) if "shortcut.weight" in weights else lambda x: x)


def _down(weights: Weights, stage: Stage) -> list[StripLayer]:
    layers = [_residual(weights.at(index)) for index in range(ENCODER_BLOCKS)]
    if stage.resamples:
        layers.append(Convolution(weights.at(f"{ENCODER_BLOCKS}.resample.1"), stride=2))
    return [WithShortcut(layers, partial(_averaged, stage) if stage.resamples else lambda x: x)]


def _averaged(stage: Stage, x: mx.array) -> mx.array:
    """Lay each 2 x 2 block out as (channel, frame, row, column), earlier frames zero, and average neighbours."""
    rows, columns = x.shape[0] // 2, x.shape[1] // 2
    blocks = x.reshape(rows, 2, columns, 2, -1).transpose(0, 2, 4, 1, 3).reshape(rows, columns, -1, 4)
    blocks = mx.pad(blocks, [(0, 0), (0, 0), (0, 0), (4 * (stage.frames - 1), 0)])
    return blocks.reshape(rows, columns, stage.outputs, -1).mean(axis=-1)


def _up(weights: Weights, stage: Stage) -> list[StripLayer]:
    layers = [_residual(weights.at(index)) for index in range(DECODER_BLOCKS)]
    if not stage.resamples:
        return layers
    layers += [lambda x, halos: doubled(x), Convolution(weights.at(f"{DECODER_BLOCKS}.resample.1"))]
    return [WithShortcut(layers, partial(_spread, stage))]


def _spread(stage: Stage, x: mx.array) -> mx.array:
    """Repeat the channels to fill (channel, frame, row, column), and unfold the last frame into 2 x 2 blocks."""
    count = stage.outputs * stage.frames * 4
    sources = (np.arange(count) // (count // stage.inputs)).reshape(-1, stage.frames, 2, 2)[:, -1]
    blocks = mx.take(x, mx.array(sources), axis=-1)  # [rows, columns, channels, 2, 2]
    return blocks.transpose(0, 3, 1, 4, 2).reshape(2 * x.shape[0], 2 * x.shape[1], -1)


class Attention:
    """One head over all latent cells."""

    def __init__(self, weights: Weights, scores_at_once: int) -> None:
        self.norm = _norm(weights.at("norm"))
        self.to_qkv, self.proj = pointwise(weights.at("to_qkv")), pointwise(weights.at("proj"))
        self.runtime, self.scores_at_once = weights.runtime, scores_at_once

    def __call__(self, parts: Iterable[mx.array]) -> mx.array:
        x = mx.concatenate(list(parts))
        q, k, v = mx.split(self.to_qkv(self.norm(x.flatten(0, 1))), 3, axis=-1)
        return x + self.proj(attend_in_chunks(q, k, v, self.scores_at_once, self.runtime)).reshape(x.shape)


class Half:
    """What the encoder and the decoder both have. Their stages go before or after the middle.

    Pictures are [H, W, 4] in -1..1, their sides multiples of 16; latents are [H / 16, W / 16, 64].
    Only maps at the latent's resolution are ever whole. Any other strip holds about `strip_values` numbers.
    """

    def __init__(self, weights: Weights, strip_values: int) -> None:
        self.dimensions: QwenImage21Vae = weights.checkpoint.architecture
        self.runtime, self.strip_values = weights.runtime, strip_values
        self.entry = Convolution(weights.at("conv1"))
        self.before, self.after = _residual(weights.at("middle.0")), _residual(weights.at("middle.2"))
        self.attention = Attention(weights.at("middle.1"), strip_values)
        self.head: list[StripLayer] = [_activation(weights.at("head.0")), Convolution(weights.at("head.2"))]


class Encoder(Half):
    def __init__(self, weights: Weights, strip_values: int = QwenImage21Vae.strip_values) -> None:
        super().__init__(weights.at("encoder"), strip_values)
        self.to_moments = pointwise(weights.at("conv1"))
        self.stages = [
            _down(weights.at(f"encoder.downsamples.{index}.downsamples"), stage)
            for index, stage in enumerate(self.dimensions.encoder_stages)
        ]

    def __call__(self, picture: Floats, on_rows: OnRows = lambda count: None) -> Floats:
        """The mean of the latent's distribution."""
        rows = max(1, self.strip_values // self.dimensions.row_values("encode", picture.shape[1]))
        source = (self.runtime.array(picture[top : top + rows]) for top in range(0, len(picture), rows))
        x: Iterable[mx.array] = _counted(source, on_rows)
        runs: list[list[StripLayer]] = [[self.entry], *self.stages, [self.before]]
        for layers in runs:
            x = strips.run(layers, x, rows, self.runtime)
        x = strips.run([self.after, *self.head], [self.attention(x)], rows, self.runtime)
        means = (self.to_moments(strip)[..., : self.dimensions.latent_channels] for strip in x)
        return np.concatenate([to_numpy(strip) for strip in means])


class Decoder(Half):
    def __init__(self, weights: Weights, strip_values: int = QwenImage21Vae.strip_values) -> None:
        super().__init__(weights.at("decoder"), strip_values)
        self.from_latent = pointwise(weights.at("conv2"))
        self.stages = [
            _up(weights.at(f"decoder.upsamples.{index}.upsamples"), stage)
            for index, stage in enumerate(self.dimensions.decoder_stages)
        ]

    def __call__(self, latent: Floats, on_rows: OnRows = lambda count: None) -> Floats:
        """Not clipped, so that the caller can still tell an infinite value."""
        rows = self.strip_values // self.dimensions.row_values("decode", latent.shape[1] * self.dimensions.scale)
        start = [self.from_latent(self.runtime.array(latent))]
        x: Iterable[mx.array] = [self.attention(strips.run([self.entry, self.before], start, rows, self.runtime))]
        for layers in ([self.after], *self.stages[:-1], self.stages[-1] + self.head):
            x = strips.run(layers, x, rows, self.runtime)
        return np.concatenate([to_numpy(strip) for strip in _counted(x, on_rows)])


def _counted(parts: Iterable[mx.array], on_rows: OnRows) -> Iterator[mx.array]:
    for strip in parts:
        yield strip
        on_rows(len(strip))
