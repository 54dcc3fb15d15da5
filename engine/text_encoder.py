"""Qwen's language models as text encoders: ids in, the hidden states of some layers out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from ..families import IMAGE_PAD_ID, PAD_ID
from .layers import Attention, KeysValues, attention_with_past, compact, recording, rms_norm
from .memo import Memo
from .qwen3 import Decoder, DecoderLayer, Embedded
from .step import Floats, Ids, Place
from .vision import encode_images
from .weights import Weights


@dataclass
class _Opening:
    """A prompt up to the end of its last image. The positive and the negative prompt have it in common."""

    keys_values: list[KeysValues] = field(default_factory=list)
    states: mx.array | None = None


class Model:
    """Reads no layer past the last one asked for, and no embedding row that the prompt lacks."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.runtime = weights.runtime
        self.architecture = weights.checkpoint.architecture
        self.decoder = Decoder(weights.at("model"), self.architecture.decoder)
        self.memo = Memo()

    def __call__(
        self,
        ids: Ids,
        positions: Ids,
        layers: Sequence[int],
        padded_length: int = 0,
        images: tuple[Floats, Ids] | None = None,
        on_layer: Callable[[], None] = lambda: None,
        pad_position: int | None = None,
    ) -> mx.array:
        """[T, width * len(layers)], layers counted from 1. `images` is the pixel values and their grids."""
        if images is None:
            length = len(ids)
            ids = np.pad(ids, (0, max(padded_length - length, 0)), constant_values=PAD_ID)
            pads = np.arange(length, len(ids)) if pad_position is None else np.full(len(ids) - length, pad_position)
            positions = np.concatenate([positions, pads.repeat(3).reshape(-1, 3)])
            attention = self._causal_then_pads(length)
            return self._states(self.decoder.embed(ids), positions, layers, lambda _: attention, on_layer, length)

        shared = int(np.flatnonzero(ids == IMAGE_PAD_ID)[-1]) + 1
        key = (ids[:shared], *images, tuple(layers))
        opening = self.memo.get("opening", key, _Opening, lasting=True)
        if opening.states is not None:

            def continued(layer: int) -> Attention:
                return attention_with_past(opening.keys_values[layer], self.runtime, causal=True)

            rest = self._states(self.decoder.embed(ids[shared:]), positions[shared:], layers, continued, on_layer)
            return mx.concatenate([opening.states, rest])

        vision = encode_images(self.weights.at("model.visual"), self.architecture.tower, *images)
        record: list[KeysValues] = []
        attention = recording(record, attention_with_past(None, self.runtime, causal=True))
        states = self._states(self.decoder.embed(ids, vision), positions, layers, lambda _: attention, on_layer)
        kept = [compact(k[:, :, :shared], v[:, :, :shared]) for k, v in record], states[:shared]
        self.runtime.evaluate(kept)
        opening.keys_values, opening.states = kept
        return states

    def final_norm(self, states: mx.array) -> mx.array:
        """Applied to each layer's part of [T, width * layers]."""
        norm = rms_norm(self.weights.streamed(), "model.norm", self.decoder.dimensions.eps)
        return norm(mx.unflatten(states, -1, (-1, self.decoder.dimensions.width))).flatten(1)

    def _states(
        self,
        embedded: Embedded,
        positions: Ids,
        layers: Sequence[int],
        attention: Callable[[int], Attention],
        on_layer: Callable[[], None],
        keys: int | None = None,
    ) -> mx.array:
        rope = self.decoder.rope(positions)

        def through(layer: DecoderLayer, x: mx.array, place: Place) -> mx.array:
            return embedded.with_deepstack(layer(x, rope, attention(place.number), keys=slice(keys)), place.number)

        states = []
        for number, x in enumerate(self.decoder.layers.states(embedded.embeddings, through, depth=max(layers)), 1):
            on_layer()
            if number in layers:
                states.append(x)
        return mx.concatenate(states, axis=-1)

    def _causal_then_pads(self, length: int) -> Attention:
        """Pad tokens attend to the whole prompt, and none attends to them, not even they themselves."""

        def attention(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
            prompt = self.runtime.attend(q[:, :, :length], k, v, causal=True)
            if q.shape[2] == length:
                return prompt
            return mx.concatenate([prompt, self.runtime.attend(q[:, :, length:], k, v)])

        return attention
