"""Attention, norms, RoPE and convolutions, at sizes that the small models do not reach.

The reference is numpy, which shares no code with any of MLX's backends. The thresholds are those of MLX 0.32 on Metal.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..checkpoints.architecture import HEAD_WIDTH
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.qwen import QWEN3_THETA
from ..engine.autoencoder import Convolution
from ..engine.runtime import to_numpy
from ..engine.step import Floats
from .case import FLOAT32, Case, Comparison, Results, Workspace
from .seeded import around_one, floats, noise, written


class _Attention(NamedTuple):
    queries: int
    keys: int
    width: int = 128
    heads: int = 2
    key_heads: int = 2
    causal: bool = False


# Over 8 queries take the full kernel, which has forms for lengths that fill its tiles of up to 64, and for others.
_PICTURE = [_Attention(128, 1024), _Attention(77, 1101), _Attention(140, 140, width=80)]  # the last is the tower's
_PROMPT = [_Attention(queries, 150, heads=4, key_heads=1, causal=True) for queries in (150, 70, 5)]
# One query takes the vector kernel. With shared key heads that runs in two passes from 4096 keys on.
_TOKEN = [_Attention(1, keys, heads=4, key_heads=1) for keys in (300, 4100)]
# A VAE's head is too wide to fuse, and its softmax loops over more than 4096 keys.
_VAE = [_Attention(40, 4200, width=512, heads=1, key_heads=1)]

_OF_ACTIVATIONS = ("bfloat16", "float32")  # float16 is only for products

# RMSNorm loops over a row that is wider than 4096, and LayerNorm over one wider than 6656.
_NORM_WIDTHS = (128, 1152, 3840, 4096, 4608, 6912)
_EPS = 1e-6

_POSITION = 1000  # of a generated token, and so its largest angle
_ANGLE_LOSS = _POSITION * 2**-22  # the kernel makes that angle in float32, with a few roundings

# Winograd's method takes 4096 pixels, channels in multiples of 32, and 256 of them on both sides together.
WINOGRAD_MAP = (66, 63)
# Its transforms magnify a rounding up to 20 times at the corners of a tile, which is as much as so many roundings.
IN_WINOGRAD = 20**2
# Inputs, outputs and stride of the others: the implicit gemm, and its forms for few channels and for a ragged tile.
_CONVOLUTIONS = ((3, 128, 1), (128, 3, 1), (144, 144, 1), (128, 128, 2))
_SMALL_MAP = (13, 40)


def cases() -> Iterator[Case]:
    yield Case("attention, picture", partial(_attention, _PICTURE))
    yield Case("attention, causal", partial(_attention, _PROMPT))
    yield Case("attention, one token", partial(_attention, _TOKEN))
    yield Case("attention, VAE", partial(_attention, _VAE), precisions=FLOAT32)
    yield Case("norms", _norms, precisions=_OF_ACTIVATIONS)
    yield Case("RoPE, one token", _rope, precisions=_OF_ACTIVATIONS, loss=_ANGLE_LOSS)
    yield Case("convolutions", partial(_seeded_convolutions, _CONVOLUTIONS, _SMALL_MAP), precisions=FLOAT32)
    winograd = partial(_seeded_convolutions, [(128, 128, 1)], WINOGRAD_MAP)
    yield Case("convolution, Winograd", winograd, IN_WINOGRAD, FLOAT32)


def _attention(sizes: Sequence[_Attention], workspace: Workspace) -> Comparison:
    def inputs(size: _Attention) -> list[Floats]:
        keys = (1, size.key_heads, size.keys, size.width)
        return [noise("q", 1, size.heads, size.queries, size.width), noise("k", *keys), noise("v", *keys)]

    def expected(size: _Attention) -> Floats:
        q, k, v = (part[0].repeat(size.heads // part.shape[1], axis=0) for part in inputs(size))
        scores = np.exp(q @ k.transpose(0, 2, 1) * size.width**-0.5)
        scores = np.tril(scores, size.keys - size.queries) if size.causal else scores
        attended: Floats = (scores @ v / scores.sum(axis=-1, keepdims=True)).transpose(1, 0, 2)
        return attended.reshape(size.queries, -1)

    def compute(precision: str) -> Results:
        runtime, found = workspace.runtime(precision), []
        for size in sizes:
            q, k, v = map(runtime.array, inputs(size))
            found.append(to_numpy(runtime.attend(q, k, v, size.causal)))
        return found

    return Comparison(list(map(expected, sizes)), compute)


def _norms(workspace: Workspace) -> Comparison:
    inputs = [(3 * noise("x", 37, each) + 1, around_one("scale", each), noise("shift", each)) for each in _NORM_WIDTHS]
    expected = []
    for x, scale, shift in inputs:
        for values, added in ((x, 0), (x - x.mean(axis=1, keepdims=True), shift)):
            expected.append(values / np.sqrt((values**2).mean(axis=1, keepdims=True) + _EPS) * scale + added)

    def compute(precision: str) -> Results:
        found = []
        for x, scale, shift in (map(workspace.runtime(precision).array, each) for each in inputs):
            found += [mx.fast.rms_norm(x, scale, _EPS), mx.fast.layer_norm(x, scale, shift, _EPS)]
        return list(map(to_numpy, found))

    return Comparison(expected, compute)


def _rope(workspace: Workspace) -> Comparison:
    x = noise("x", 1, 8, 1, HEAD_WIDTH)
    first, second = np.split(x, 2, axis=-1)
    turned = (first + 1j * second) * np.exp(1j * _POSITION * QWEN3_THETA ** -(np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))

    def compute(precision: str) -> Results:
        heads = workspace.runtime(precision).array(x)
        return [
            to_numpy(mx.fast.rope(heads, HEAD_WIDTH, traditional=False, base=QWEN3_THETA, scale=1, offset=_POSITION))
        ]

    return Comparison([np.concatenate([turned.real, turned.imag], axis=-1)], compute)


def _seeded_convolutions(
    kinds: Sequence[tuple[int, int, int]], size: tuple[int, int], workspace: Workspace
) -> Comparison:
    tensors = {}
    for number, (inputs, outputs, _) in enumerate(kinds):
        tensors[f"{number}.weight"] = floats(noise("kernel", outputs, inputs, 3, 3, spread=(9 * inputs) ** -0.5))
        tensors[f"{number}.bias"] = floats(noise("bias", outputs))
    strides = {str(number): stride for number, (*_, stride) in enumerate(kinds)}
    return convolutions(written(tensors, list(tensors), workspace.folder), strides, size, workspace)


def convolutions(
    checkpoint: Checkpoint[Any], strides: dict[str, int], size: tuple[int, int], workspace: Workspace
) -> Comparison:
    """The 3 x 3 convolution of each module in `strides`, over a map of `size` rows and columns."""
    maps = {module: noise("map", *size, checkpoint.shape(f"{module}.weight")[1]) for module in strides}

    def expected(module: str) -> Floats:
        weights, stride = workspace.weights(checkpoint, "float32").at(module), strides[module]
        kernel, bias = to_numpy(weights.tensor("weight")), to_numpy(weights.tensor("bias"))
        kernel = kernel[:, :, -1] if kernel.ndim == 5 else kernel  # the frame that acts on a picture
        padded = np.pad(maps[module], [(0, 0), (int(stride == 1), 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(0, 1))[::stride, ::stride]
        result: Floats = windows.reshape(-1, kernel[0].size) @ kernel.reshape(len(kernel), -1).T + bias
        return result.reshape(*windows.shape[:2], -1)

    def compute(precision: str) -> Results:
        weights = workspace.weights(checkpoint, precision)
        layers = {module: Convolution(weights.at(module), stride) for module, stride in strides.items()}
        return [to_numpy(layer.of_window(weights.runtime.array(maps[module]))) for module, layer in layers.items()]

    return Comparison(list(map(expected, strides)), compute)
