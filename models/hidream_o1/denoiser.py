"""HiDream-O1: the Qwen3 decoder over text, a time token, noisy pixel patches and reference patches."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ...engine.layers import ALL_TOKENS, KeysValues, TimeEmbedding, attention_with_past, keys_values_of, rms_norm
from ...engine.memo import Memo
from ...engine.passes import Denoiser, Pass
from ...engine.qwen3 import Decoder, DecoderLayer
from ...engine.step import Floats, Ids, Place, Step, TokenPrompt
from ...engine.vision import encode_images
from ...engine.weights import Weights
from ...families import HIDREAM_O1

PATCH = HIDREAM_O1.token_side


class Model(Denoiser):
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.runtime = weights.runtime
        self.architecture = weights.checkpoint.architecture
        self.decoder = Decoder(weights.at("language_model"), self.architecture.decoder)
        self.layers = self.decoder.layers.loaded()
        self.norm = rms_norm(weights, "language_model.norm", self.architecture.decoder.eps)
        self.t_embedder = TimeEmbedding(weights, "t_embedder1.mlp.0", "t_embedder1.mlp.2")
        self.proj1, self.proj2 = weights.linear("x_embedder.proj1"), weights.linear("x_embedder.proj2")
        self.final_layer = weights.linear("final_layer2.linear")
        self.memo = Memo()

    def forward(self, step: Step[TokenPrompt]) -> Pass[mx.array]:
        """The velocity, [3, H, W] as the pixels and the references are. The prompt's ids end with the time token."""
        pixels, references, (ids, positions, images) = step.latent, step.references, step.text
        known = len(ids) - 1  # the tokens before the time token attend only to each other, so no step changes them
        prefix = self.memo.get(
            "prefix", (ids, *(images or ())), lambda: self._prefix(ids[:known], positions[:known], images), lasting=True
        )
        rope = self.memo.get("rope", positions[known:], lambda: self.decoder.rope(positions[known:]))
        reference_states = self.memo.get("references", references, lambda: self._reference_states(references))

        sigma = np.float32(step.sigma)
        noisy = mx.array(pixels)
        target = self._embed(noisy)
        time = self.t_embedder(float((1 - sigma) * 1000))

        def through(layer: DecoderLayer, x: mx.array, place: Place) -> mx.array:
            queries = slice(1, 1 + len(target)) if place.is_last else ALL_TOKENS
            return layer(x, rope, attention_with_past(prefix[place.number], self.runtime), queries)

        x = yield from self.layers.in_turns(mx.concatenate([time, target, *reference_states]), through, step.hooks)
        _, height, width = pixels.shape
        patches = self.final_layer(self.norm(x)).reshape(height // PATCH, width // PATCH, 3, PATCH, PATCH)
        clean = patches.transpose(2, 0, 3, 1, 4).reshape(pixels.shape)
        return (noisy - clean.astype(mx.float32)) / max(float(sigma), 1e-3)

    def _embed(self, pixels: mx.array) -> mx.array:
        _, height, width = pixels.shape
        patches = pixels.astype(self.runtime.dtype).reshape(3, height // PATCH, PATCH, width // PATCH, PATCH)
        return self.proj2(self.proj1(patches.transpose(1, 3, 0, 2, 4).reshape(-1, 3 * PATCH * PATCH)))

    def _reference_states(self, references: Sequence[Floats]) -> list[mx.array]:
        states = [self._embed(mx.array(reference)) for reference in references]
        self.runtime.evaluate(states)
        return states

    def _prefix(self, ids: Ids, positions: Ids, images: tuple[Floats, Ids] | None) -> list[KeysValues]:
        vision: list[mx.array] = []
        if images is not None:
            tower, weights = self.architecture.tower, self.weights.at("visual")
            vision = self.memo.get("vision", images, lambda: encode_images(weights, tower, *images), lasting=True)
        embedded, rope = self.decoder.embed(ids, vision), self.decoder.rope(positions)
        keys_values = keys_values_of(
            self.layers,
            embedded.embeddings,
            lambda layer, x, attention, place: embedded.with_deepstack(layer(x, rope, attention), place.number),
            lambda layer, x: layer.keys_values(x, rope),
            attention_with_past(None, self.runtime, causal=True),
        )
        return list(keys_values)
