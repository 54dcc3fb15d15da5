"""The Flux VAEs. GroupNorm needs the whole picture's statistics, so each convolution is one pass over a whole map.

A pass frees its input as it goes. So at most a residual block's shortcut and its inner map exist together, and nothing
is computed twice.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction

import mlx.core as mx
import numpy as np

from ...engine.autoencoder import Convolution, OnRows, attend_in_chunks, doubled, pointwise
from ...engine.layers import Layer, silu
from ...engine.maps import Map, windows
from ...engine.runtime import Runtime, fused, to_numpy
from ...engine.step import Floats
from ...engine.weights import Weights
from .tensors import DECODER_BLOCKS, ENCODER_BLOCKS, GROUPS, LEVELS, FluxVae, strip_rows

_GROUP_NORM_EPS, _BATCH_NORM_EPS = 1e-6, 1e-4


class Passes:
    """Runs one picture's convolutions, and counts each as an equal share of its rows."""

    def __init__(self, runtime: Runtime, strip_values: int, rows_each: Fraction, on_rows: OnRows) -> None:
        self.runtime, self.strip_values = runtime, strip_values
        self._rows_each, self._on_rows, self._done = rows_each, on_rows, Fraction()

    def rows(self, convolution: Convolution, width: int) -> int:
        """How many rows of this width it takes at a time."""
        outputs, *_, inputs = convolution.weight.shape
        return strip_rows(self.strip_values, width, max(inputs, outputs))

    def convolve(self, convolution: Convolution, strips: Iterable[mx.array], height: int) -> Iterator[mx.array]:
        """A strip for each of `strips`. `height` is the result's."""
        for window in windows(strips, convolution.stride):
            yield (strip := convolution.of_window(window))
            before, self._done = self._done, self._done + self._rows_each * len(strip) / height
            if count := int(self._done) - int(before):
                self._on_rows(count)

    def of_array(self, convolution: Convolution, values: Floats) -> Map:
        rows = self.rows(convolution, values.shape[1])
        strips = (self.runtime.array(values[top : top + rows]) for top in range(0, len(values), rows))
        return Map(self.convolve(convolution, strips, len(values)), self.runtime)


Block = Callable[[Map, Passes], Map]


@fused
def _activated(x: mx.array, mean: mx.array, scale: mx.array, bias: mx.array) -> mx.array:
    return silu((x - mean) * scale + bias)


class GroupNorm:
    def __init__(self, weights: Weights) -> None:
        self.weight, self.bias = weights.tensor("weight"), weights.tensor("bias")

    def terms(self, x: Map) -> tuple[mx.array, mx.array, mx.array]:
        """For each channel: what to subtract, then multiply by, then add."""
        mean, variance = x.statistics(GROUPS)
        scale = (variance + _GROUP_NORM_EPS) ** -0.5
        return mx.array(mean.astype(np.float32)), mx.array(scale.astype(np.float32)) * self.weight, self.bias

    def activation(self, x: Map) -> Layer:
        """The norm and SiLU, for the strips of `x`."""
        terms = self.terms(x)
        return lambda strip: _activated(strip, *terms)


class Residual:
    def __init__(self, weights: Weights) -> None:
        self.norm1, self.conv1 = GroupNorm(weights.at("norm1")), Convolution(weights.at("conv1"))
        self.norm2, self.conv2 = GroupNorm(weights.at("norm2")), Convolution(weights.at("conv2"))
        self.shortcut = pointwise(weights.at("nin_shortcut")) if "nin_shortcut.weight" in weights else lambda x: x

    def __call__(self, x: Map, passes: Passes) -> Map:
        rows, runtime = passes.rows(self.conv1, x.width), passes.runtime
        shortcuts: deque[mx.array] = deque()

        def inputs() -> Iterator[mx.array]:
            activation = self.norm1.activation(x)
            for strip in x.drain(rows):
                shortcuts.append(self.shortcut(strip))
                runtime.evaluate(shortcuts[-1])
                yield activation(strip)

        inner = Map(passes.convolve(self.conv1, inputs(), x.height), runtime)
        changes = passes.convolve(self.conv2, map(self.norm2.activation(inner), inner.drain(rows)), x.height)
        return Map((change + shortcuts.popleft() for change in changes), runtime)


class Attention:
    """Over all cells of the latent's resolution, where a map is small enough to be one array."""

    def __init__(self, weights: Weights) -> None:
        self.norm = GroupNorm(weights.at("norm"))
        self.q, self.k, self.v, self.proj_out = (pointwise(weights.at(name)) for name in ("q", "k", "v", "proj_out"))

    def __call__(self, x: Map, passes: Passes) -> Map:
        mean, scale, bias = self.norm.terms(x)
        (whole,) = x.drain(x.height)
        cells = (whole.flatten(0, 1) - mean) * scale + bias
        attended = attend_in_chunks(self.q(cells), self.k(cells), self.v(cells), passes.strip_values, passes.runtime)
        return Map([whole + self.proj_out(attended).reshape(whole.shape)], passes.runtime)


def _downsample(weights: Weights) -> Block:
    convolution = Convolution(weights, stride=2)

    def block(x: Map, passes: Passes) -> Map:
        strips = x.drain(passes.rows(convolution, x.width))
        return Map(passes.convolve(convolution, strips, x.height // 2), passes.runtime)

    return block


def _upsample(weights: Weights) -> Block:
    convolution = Convolution(weights)

    def block(x: Map, passes: Passes) -> Map:
        strips = map(doubled, x.drain(passes.rows(convolution, 2 * x.width) // 2))
        return Map(passes.convolve(convolution, strips, 2 * x.height), passes.runtime)

    return block


def _middle(weights: Weights) -> list[Block]:
    return [Residual(weights.at("block_1")), Attention(weights.at("attn_1")), Residual(weights.at("block_2"))]


class Half:
    """What the encoder and the decoder both have. Pictures are [H, W, 3] in -1..1, and latents have channels last."""

    blocks: list[Block]

    def __init__(self, weights: Weights, part: str, between: str, strip_values: int) -> None:
        self.dimensions: FluxVae = weights.checkpoint.architecture
        self.runtime, self.strip_values = weights.runtime, strip_values
        self.between = pointwise(weights.at(between)) if self.dimensions.has_quant_convs else lambda x: x
        if self.dimensions.is_packed:
            self.mean = to_numpy(weights.tensor("bn.running_mean"))
            self.deviation = np.sqrt(to_numpy(weights.tensor("bn.running_var")) + np.float32(_BATCH_NORM_EPS))
        at = weights.at(part).at
        self.conv_in, self.conv_out = Convolution(at("conv_in")), Convolution(at("conv_out"))
        self.norm_out = GroupNorm(at("norm_out"))
        self.pass_count = sum(shape[2:] == (3, 3) for shape in self.dimensions.half_shapes(part).values())

    def strips(self, values: Floats, picture_rows: int, on_rows: OnRows) -> Iterator[mx.array]:
        passes = Passes(self.runtime, self.strip_values, Fraction(picture_rows, self.pass_count), on_rows)
        x = passes.of_array(self.conv_in, values)
        for block in self.blocks:
            x = block(x, passes)
        activated = map(self.norm_out.activation(x), x.drain(passes.rows(self.conv_out, x.width)))
        for strip in passes.convolve(self.conv_out, activated, x.height):
            self.runtime.evaluate(strip)
            yield strip


class Encoder(Half):
    def __init__(self, weights: Weights, strip_values: int = FluxVae.strip_values) -> None:
        super().__init__(weights, "encoder", "quant_conv", strip_values)
        self.blocks = []
        for level in range(LEVELS):
            at = weights.at(f"encoder.down.{level}").at
            self.blocks += [Residual(at(f"block.{index}")) for index in range(ENCODER_BLOCKS)]
            self.blocks += [_downsample(at("downsample.conv"))] if level < LEVELS - 1 else []
        self.blocks += _middle(weights.at("encoder.mid"))

    def __call__(self, picture: Floats, on_rows: OnRows = lambda count: None) -> Floats:
        """The mean of the latent's distribution."""
        moments = map(self.between, self.strips(picture, len(picture), on_rows))
        latent = np.concatenate([to_numpy(strip[..., : self.dimensions.cell_channels]) for strip in moments])
        if not self.dimensions.is_packed:
            return latent
        rows, columns = latent.shape[0] // 2, latent.shape[1] // 2
        packed = latent.reshape(rows, 2, columns, 2, -1).transpose(0, 2, 4, 1, 3).reshape(rows, columns, -1)
        return (packed - self.mean) / self.deviation


class Decoder(Half):
    def __init__(self, weights: Weights, strip_values: int = FluxVae.strip_values) -> None:
        super().__init__(weights, "decoder", "post_quant_conv", strip_values)
        self.blocks = _middle(weights.at("decoder.mid"))
        for level in reversed(range(LEVELS)):
            at = weights.at(f"decoder.up.{level}").at
            self.blocks += [Residual(at(f"block.{index}")) for index in range(DECODER_BLOCKS)]
            self.blocks += [_upsample(at("upsample.conv"))] if level else []

    def __call__(self, latent: Floats, on_rows: OnRows = lambda count: None) -> Floats:
        """Not clipped, so that the caller can still tell an infinite value."""
        rows, columns, _ = latent.shape
        if self.dimensions.is_packed:
            blocks = (latent * self.deviation + self.mean).reshape(rows, columns, -1, 2, 2)
            latent = blocks.transpose(0, 3, 1, 4, 2).reshape(2 * rows, 2 * columns, -1)
        start = to_numpy(self.between(self.runtime.array(latent)))
        return np.concatenate([to_numpy(strip) for strip in self.strips(start, rows * self.dimensions.scale, on_rows)])
