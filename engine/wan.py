"""A VAE of Wan's design on one frame. Its norms work pixel by pixel, so all but its attention goes in exact strips."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import mlx.core as mx
import numpy as np

from ..checkpoints.wan import WanDesign
from . import strips
from .autoencoder import Convolution, OnRows, attend_in_chunks, doubled, pointwise
from .layers import Layer, silu
from .runtime import to_numpy
from .step import Floats
from .strips import Halos, StripLayer
from .weights import Weights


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


def residual(weights: Weights) -> StripLayer:
    at = weights.at("residual").at
    layers: list[StripLayer] = [_activation(at(0)), Convolution(at(2)), _activation(at(3)), Convolution(at(6))]
    return WithShortcut(layers, pointwise(weights.at("shortcut")) if "shortcut.weight" in weights else lambda x: x)


def downsampler(weights: Weights) -> list[StripLayer]:
    return [Convolution(weights.at("resample.1"), stride=2)]


def upsampler(weights: Weights) -> list[StripLayer]:
    return [lambda x, halos: doubled(x), Convolution(weights.at("resample.1"))]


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


class Half(ABC):
    """What the encoder and the decoder both have. Their stages go before or after the middle.

    Pictures are [H, W, channels] in -1..1, their sides multiples of the scale; latents have their channels last too.
    Only maps at the latent's resolution are ever whole. Any other strip holds about `strip_values` numbers.
    """

    def __init__(self, weights: Weights, strip_values: int) -> None:
        self.dimensions: WanDesign = weights.checkpoint.architecture
        self.runtime, self.strip_values = weights.runtime, strip_values
        self.entry = Convolution(weights.at("conv1"))
        self.before, self.after = residual(weights.at("middle.0")), residual(weights.at("middle.2"))
        self.attention = Attention(weights.at("middle.1"), strip_values)
        self.head: list[StripLayer] = [_activation(weights.at("head.0")), Convolution(weights.at("head.2"))]
        self.stages = [self.stage(weights, index) for index in range(len(self.dimensions.multipliers))]

    @abstractmethod
    def stage(self, weights: Weights, index: int) -> list[StripLayer]:
        """The layers at one resolution, from the weights of this half."""


class Encoder(Half):
    def __init__(self, weights: Weights, strip_values: int = WanDesign.strip_values) -> None:
        super().__init__(weights.at("encoder"), strip_values)
        self.to_moments = pointwise(weights.at("conv1"))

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
    def __init__(self, weights: Weights, strip_values: int = WanDesign.strip_values) -> None:
        super().__init__(weights.at("decoder"), strip_values)
        self.from_latent = pointwise(weights.at("conv2"))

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
