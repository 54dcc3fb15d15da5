"""HiDream-O1: the Qwen3 decoder over text, a time token, noisy pixel patches and reference patches."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..families import HIDREAM_O1
from .layers import EVERY_ROW, KeysValues, TimeEmbedding, after, compact, recording, rms_norm
from .memo import Memo
from .qwen3 import Decoder, Ids
from .runtime import Floats
from .vision import see
from .weights import Weights

PATCH = HIDREAM_O1.token_side


class Model:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.runtime = weights.runtime
        self.architecture = weights.checkpoint.architecture
        self.decoder = Decoder(weights.at("language_model"), self.architecture.decoder)
        self.layers = list(self.decoder.layers)
        self.norm = rms_norm(weights, "language_model.norm", self.architecture.decoder.eps)
        self.t_embedder = TimeEmbedding(weights, "t_embedder1.mlp.0", "t_embedder1.mlp.2")
        self.proj1, self.proj2 = weights.linear("x_embedder.proj1"), weights.linear("x_embedder.proj2")
        self.final_layer = weights.linear("final_layer2.linear")
        self.memo = Memo()

    def __call__(
        self,
        pixels: Floats,
        timestep: float,
        ids: Ids,
        positions: Ids,
        references: tuple[Floats, ...] = (),
        images: tuple[Floats, Ids] | None = None,
    ) -> mx.array:
        """The velocity for `pixels` [3, H, W] at a timestep from 1000 to 0.

        `ids` end with the time token. `positions` [T, 3] cover ids, target and `references` ([3, H, W] each).
        `images` is the vision tower's input: pixel values and grids.
        """
        known = len(ids) - 1  # the rows before the time token see only each other, so no step changes them
        prefix = self.memo.get(
            "prefix", (ids, *(images or ())), lambda: self._prefix(ids[:known], positions[:known], images), lasting=True
        )
        rope = self.memo.get("rope", positions[known:], lambda: self.decoder.rope(positions[known:]))
        reference_rows = self.memo.get("references", references, lambda: self._reference_rows(references))

        sigma = np.float32(timestep) / np.float32(1000)
        noisy = mx.array(pixels)
        target = self._embed(noisy)
        x = mx.concatenate([self.t_embedder(float((1 - sigma) * 1000)), target, *reference_rows])
        for layer, past in zip(self.layers, prefix, strict=True):
            rows = slice(1, 1 + len(target)) if layer is self.layers[-1] else EVERY_ROW
            x = layer(x, rope, after(past, self.runtime), rows)
            self.runtime.settle(x)

        _, height, width = pixels.shape
        patches = self.final_layer(self.norm(x)).reshape(height // PATCH, width // PATCH, 3, PATCH, PATCH)
        clean = patches.transpose(2, 0, 3, 1, 4).reshape(pixels.shape)
        return (noisy - clean.astype(mx.float32)) / max(float(sigma), 1e-3)

    def _embed(self, pixels: mx.array) -> mx.array:
        _, height, width = pixels.shape
        patches = pixels.astype(self.runtime.dtype).reshape(3, height // PATCH, PATCH, width // PATCH, PATCH)
        return self.proj2(self.proj1(patches.transpose(1, 3, 0, 2, 4).reshape(-1, 3 * PATCH * PATCH)))

    def _reference_rows(self, references: Sequence[Floats]) -> list[mx.array]:
        rows = [self._embed(mx.array(reference)) for reference in references]
        self.runtime.settle(rows)
        return rows

    def _prefix(self, ids: Ids, positions: Ids, images: tuple[Floats, Ids] | None) -> list[KeysValues]:
        vision: list[mx.array] = []
        if images is not None:
            tower, weights = self.architecture.tower, self.weights.at("visual")
            vision = self.memo.get("vision", images, lambda: see(weights, tower, *images), lasting=True)
        embedded, rope = self.decoder.embed(ids, vision), self.decoder.rope(positions)
        x = embedded.rows
        record: list[KeysValues] = []
        attention = recording(record, after(None, self.runtime, causal=True))
        *inner, last = self.layers
        for index, layer in enumerate(inner):
            x = embedded.with_deepstack(layer(x, rope, attention), index)
            self.runtime.settle(x, record[-1])
        record.append(compact(*last.keys_values(last.input_layernorm(x), rope)))
        self.runtime.settle(record[-1])
        return record
