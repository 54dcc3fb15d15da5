"""The vision towers: Qwen3-VL's with deepstack, and Qwen2.5-VL's, which attends in windows."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..checkpoints.memory import fused_head_width
from ..checkpoints.qwen import Tower
from ..checkpoints.qwen25 import WindowedTower
from .layers import Layer, gelu, gelu_tanh, heads, rms_norm, silu
from .rope import Rope, frequencies_float32
from .step import Floats, Place
from .weights import Weights

ROPE_THETA = 10000.0
EPS = 1e-6

Cells = NDArray[np.int64]  # [patches, 2]: the row and column of each in its image
_State = tuple[mx.array, list[mx.array]]  # the patches' hidden states, and the deepstack features so far


class Windows(NamedTuple):
    """Consecutive patches, which attend to each other in runs of one length."""

    patches: slice
    length: int


def _layer_norm(weights: Weights, module: str) -> Layer:
    scale, bias = weights.tensor(f"{module}.weight"), weights.tensor(f"{module}.bias")
    return lambda x: mx.fast.layer_norm(x, scale, bias, EPS)


class Attention:
    def __init__(self, weights: Weights) -> None:
        self.runtime, self.qkv, self.proj = weights.runtime, weights.linear("qkv"), weights.linear("proj")

    def __call__(self, x: mx.array, rope: Rope, windows: Sequence[Windows], head_width: int) -> mx.array:
        q, k, v = (heads(part, head_width) for part in mx.split(self.qkv(x), 3, axis=-1))
        # Zeros change no score, and spare the unfused path's T x T scores.
        count, fused_width = q.shape[1], fused_head_width(head_width)
        padded = [mx.pad(part, [(0, 0)] * 3 + [(0, fused_width - head_width)]) for part in (rope(q), rope(k), v)]

        def within(patches: slice, length: int) -> mx.array:
            """In one call, with each window's heads as further heads."""
            q, k, v = (part[:, :, patches].reshape(1, -1, length, fused_width) for part in padded)
            mixed = self.runtime.attend(q, k, v, scale=head_width**-0.5)
            return mixed.reshape(length, count, -1, fused_width).transpose(2, 0, 1, 3).flatten(0, 1)

        return self.proj(mx.concatenate([within(*each) for each in windows])[..., :head_width].flatten(1))


class Block:
    def __init__(self, weights: Weights) -> None:
        self.norm1, self.norm2 = _layer_norm(weights, "norm1"), _layer_norm(weights, "norm2")
        self.attn = Attention(weights.at("attn"))
        self.linear_fc1, self.linear_fc2 = weights.linear("mlp.linear_fc1"), weights.linear("mlp.linear_fc2")

    def __call__(self, x: mx.array, rope: Rope, windows: Sequence[Windows], head_width: int) -> mx.array:
        x = x + self.attn(self.norm1(x), rope, windows, head_width)
        return x + self.linear_fc2(gelu_tanh(self.linear_fc1(self.norm2(x))))


class WindowedBlock:
    def __init__(self, weights: Weights) -> None:
        self.norm1, self.norm2 = rms_norm(weights, "norm1", EPS), rms_norm(weights, "norm2", EPS)
        self.attn = Attention(weights.at("attn"))
        self.gate, self.up, self.down = (weights.linear(f"mlp.{name}_proj") for name in ("gate", "up", "down"))

    def __call__(self, x: mx.array, rope: Rope, windows: Sequence[Windows], head_width: int) -> mx.array:
        x = x + self.attn(self.norm1(x), rope, windows, head_width)
        normed = self.norm2(x)
        return x + self.down(silu(self.gate(normed)) * self.up(normed))


def encode_images(weights: Weights, tower: Tower, pixel_values: Floats, grids: NDArray[np.int64]) -> list[mx.array]:
    """[image tokens, decoder width] each: the embeddings first, then any deepstack features.

    It runs once for a set of images, so its weights are read as it goes and never stay in memory.
    """
    weights, cells = weights.streamed(), [_cells(rows, columns) for _, rows, columns in grids]
    if isinstance(tower, WindowedTower):
        features = [_through_windows(weights, tower, pixel_values, cells)]
    else:
        features = _through_deepstack(weights, tower, pixel_values, cells)
    weights.runtime.evaluate(features)
    return features


def _through_windows(weights: Weights, tower: WindowedTower, pixel_values: Floats, cells: list[Cells]) -> mx.array:
    """The patches are sorted by image, then by their window's size, then by window. A token's four stay together."""
    window_of, size_of = [], []
    for image in cells:
        _, numbers, sizes = np.unique(
            image // (tower.window // tower.patch), axis=0, return_inverse=True, return_counts=True
        )
        window_of.append(numbers.ravel())
        size_of.append(sizes[numbers.ravel()])
    image_of = np.repeat(np.arange(len(cells)), list(map(len, cells)))
    order = np.lexsort((np.concatenate(window_of), lengths := np.concatenate(size_of), image_of))
    runs = [(length, len(list(run))) for length, run in groupby(lengths[order].tolist())]
    windows, images = _windows(runs), _windows([(len(image), len(image)) for image in cells])
    rope = _rope(tower, np.concatenate(cells)[order])

    def through(block: WindowedBlock, x: mx.array, place: Place) -> mx.array:
        return block(x, rope, images if place.number in tower.full_blocks else windows, tower.width // tower.heads)

    x = weights.linear("patch_embed.proj")(weights.runtime.array(pixel_values[order]))
    x = weights.blocks("blocks", tower.depth, WindowedBlock).run(x, through)[mx.array(np.argsort(order))]
    merger = weights.at("merger")
    return merger.linear("mlp.2")(gelu(merger.linear("mlp.0")(_joined(rms_norm(merger, "ln_q", EPS)(x)))))


def _through_deepstack(weights: Weights, tower: Tower, pixel_values: Floats, cells: list[Cells]) -> list[mx.array]:
    images, rope = _windows([(len(image), len(image)) for image in cells]), _rope(tower, np.concatenate(cells))
    table = weights.tensor("pos_embed.weight")
    x = weights.linear("patch_embed.proj")(weights.runtime.array(pixel_values))
    x = x + mx.concatenate([_resized_positions(table, image) for image in cells])

    def through(block: Block, state: _State, place: Place) -> _State:
        x, deepstack = block(state[0], rope, images, tower.width // tower.heads), state[1]
        if place.number not in tower.deepstack_blocks:
            return x, deepstack
        merger = weights.at("deepstack_merger_list").at(tower.deepstack_blocks.index(place.number))
        return x, [*deepstack, _project(merger, _layer_norm(merger, "norm")(_joined(x)))]

    start: _State = x, []
    x, deepstack = weights.blocks("blocks", tower.depth, Block).run(start, through)
    merger = weights.at("merger")
    return [_project(merger, _joined(_layer_norm(merger, "norm")(x))), *deepstack]


def _windows(runs: Sequence[tuple[int, int]]) -> list[Windows]:
    """Each run is the length of its windows, and how many patches they have together."""
    borders = pairwise(accumulate((patches for _, patches in runs), initial=0))
    return [Windows(slice(*border), length) for (length, _), border in zip(runs, borders, strict=True)]


def _rope(tower: Tower, cells: Cells) -> Rope:
    angles = cells.astype(np.float32)[:, :, None] * frequencies_float32(tower.width // tower.heads // 2, ROPE_THETA)
    return Rope.of(angles.reshape(len(angles), -1), adjacent=False)


def _cells(rows: int, columns: int) -> Cells:
    """The patches of a token are consecutive."""
    blocks = np.indices((rows, columns)).reshape(2, rows // Tower.merge, Tower.merge, -1, Tower.merge)
    return blocks.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def _resized_positions(table: mx.array, cells: Cells) -> mx.array:
    """The square table of learned positions, sampled bilinearly with its corners on the image's."""
    side = math.isqrt(len(table))
    points = cells * (side - 1) / np.maximum(cells.max(axis=0), 1)
    low = points.astype(int)
    corners = ((low, 1 - (points - low)), (np.minimum(low + 1, side - 1), points - low))
    total = mx.zeros((len(cells), table.shape[1]))
    for row, row_share in corners:
        for column, column_share in corners:
            share = mx.array((row_share[:, :1] * column_share[:, 1:]).astype(np.float32))
            total = total + share * table[mx.array(row[:, 0] * side + column[:, 1])]
    return total.astype(table.dtype)


def _joined(x: mx.array) -> mx.array:
    return x.reshape(len(x) // Tower.merge**2, -1)


def _project(merger: Weights, x: mx.array) -> mx.array:
    return merger.linear("linear_fc2")(gelu(merger.linear("linear_fc1")(x)))
