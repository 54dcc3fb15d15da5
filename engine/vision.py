"""The Qwen3-VL vision tower with deepstack."""

import math
from itertools import pairwise

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..checkpoints.memory import fused_head_width
from ..checkpoints.qwen import Tower
from .layers import Layer, gelu, gelu_tanh, heads
from .rope import Rope, frequencies_float32
from .step import Floats, Place
from .weights import Weights

ROPE_THETA = 10000.0

_State = tuple[mx.array, list[mx.array]]  # the patches' hidden states, and the deepstack features so far


def _layer_norm(weights: Weights, module: str) -> Layer:
    scale, bias = weights.tensor(f"{module}.weight"), weights.tensor(f"{module}.bias")
    return lambda x: mx.fast.layer_norm(x, scale, bias, 1e-6)


class Block:
    def __init__(self, weights: Weights) -> None:
        self.runtime = weights.runtime
        self.norm1, self.norm2 = _layer_norm(weights, "norm1"), _layer_norm(weights, "norm2")
        self.qkv, self.proj = weights.linear("attn.qkv"), weights.linear("attn.proj")
        self.linear_fc1, self.linear_fc2 = weights.linear("mlp.linear_fc1"), weights.linear("mlp.linear_fc2")

    def __call__(self, x: mx.array, rope: Rope, images: list[slice], head_width: int) -> mx.array:
        q, k, v = (heads(part, head_width) for part in mx.split(self.qkv(self.norm1(x)), 3, axis=-1))
        # Zeros change no score, and spare the unfused path's T x T scores.
        fused_width = fused_head_width(head_width)
        q, k, v = (mx.pad(part, [(0, 0)] * 3 + [(0, fused_width - head_width)]) for part in (rope(q), rope(k), v))
        attended = mx.concatenate(
            [
                self.runtime.attend(q[:, :, image], k[:, :, image], v[:, :, image], scale=head_width**-0.5)
                for image in images
            ]
        )
        x = x + self.proj(attended.reshape(len(x), -1, fused_width)[..., :head_width].flatten(1))
        return x + self.linear_fc2(gelu_tanh(self.linear_fc1(self.norm2(x))))


def encode_images(weights: Weights, tower: Tower, pixel_values: Floats, grids: NDArray[np.int64]) -> list[mx.array]:
    """[image tokens, decoder width] each: the embeddings first, then each deepstack feature.

    It runs once for a set of images, so its weights are read as it goes and never stay in memory.
    """
    weights, runtime = weights.streamed(), weights.runtime
    head_width = tower.width // tower.heads
    cells = [_cells(rows, columns) for _, rows, columns in grids]
    images = [slice(start, end) for start, end in pairwise(np.cumsum([0, *map(len, cells)]).tolist())]
    angles = np.concatenate(cells).astype(np.float32)[:, :, None] * frequencies_float32(head_width // 2, ROPE_THETA)
    rope = Rope.of(angles.reshape(len(angles), -1), adjacent=False)

    table = weights.tensor("pos_embed.weight")
    x = weights.linear("patch_embed.proj")(runtime.array(pixel_values))
    x = x + mx.concatenate([_resized_positions(table, image) for image in cells])

    def through(block: Block, state: _State, place: Place) -> _State:
        x, deepstack = block(state[0], rope, images, head_width), state[1]
        if place.number not in tower.deepstack_blocks:
            return x, deepstack
        merger = weights.at("deepstack_merger_list").at(tower.deepstack_blocks.index(place.number))
        return x, [*deepstack, _project(merger, _layer_norm(merger, "norm")(_joined(x)))]

    start: _State = x, []
    x, deepstack = weights.blocks("blocks", tower.depth, Block).run(start, through)
    merger = weights.at("merger")
    embeddings = _project(merger, _joined(_layer_norm(merger, "norm")(x)))
    runtime.evaluate(embeddings)
    return [embeddings, *deepstack]


def _cells(rows: int, columns: int) -> NDArray[np.int64]:
    """[patches, 2]: row and column of each patch, the patches of a token consecutive."""
    blocks = np.indices((rows, columns)).reshape(2, rows // Tower.merge, Tower.merge, -1, Tower.merge)
    return blocks.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def _resized_positions(table: mx.array, cells: NDArray[np.int64]) -> mx.array:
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
