"""Generates text with a text encoder, one token at a time."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import cast

import mlx.core as mx

from ..checkpoints.memory import SPARE_TOKENS
from ..errors import QwenBridgeError
from .layers import rms_norm
from .qwen3 import DecoderLayer, Embedded
from .rope import Rope
from .runtime import Runtime, release_cache
from .step import Floats, Ids, Place
from .text_encoder import Model
from .token_sampler import Sampler, Sampling
from .vision import encode_images

_LAST_TOKEN = slice(-1, None)
_NOT_FINITE = -1  # in place of a token, so that the check needs no wait of its own

_State = tuple[mx.array, list[mx.array]]  # the hidden states, and a layer's cache, which is evaluated with them


class KeyValueCache:
    """One layer's attention over all tokens so far. A new token's keys go into spare room, which grows by half."""

    def __init__(self, runtime: Runtime) -> None:
        self.buffers: list[mx.array] = []  # keys and values, [1, key heads, room, head width] each
        self._runtime = runtime
        self._length = 0

    def __call__(self, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        start = self._length
        end = self._length = start + k.shape[2]
        if not self.buffers:
            self.buffers = [_with_room(new, SPARE_TOKENS) for new in (k, v)]
            return self._runtime.attend(q, k, v, causal=True)
        if end > self.buffers[0].shape[2]:
            self.buffers = [_with_room(buffer, end // 2) for buffer in self.buffers]
        keys, values = self.buffers
        keys[:, :, start:end] = k
        values[:, :, start:end] = v
        return self._runtime.attend(q, keys[:, :, :end], values[:, :, :end])


def _with_room(buffer: mx.array, spare: int) -> mx.array:
    return mx.pad(buffer, [(0, 0), (0, 0), (0, spare), (0, 0)])


@dataclass(frozen=True)
class _TextRope:
    """For one token of text, whose three positions are equal: a single fused operation, and no table from numpy."""

    position: int
    theta: float

    def __getitem__(self, tokens: slice) -> "_TextRope":
        return self

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rope(x, x.shape[-1], traditional=False, base=self.theta, scale=1, offset=self.position)


class Continuation:
    """The logits after a prompt, and then after each further token."""

    def __init__(self, model: Model) -> None:
        self.runtime, self.decoder = model.runtime, model.decoder
        self.caches = [KeyValueCache(model.runtime) for _ in range(len(model.decoder.layers))]
        # Encoding needs none of these, so they are read for one reply and do not stay with the model.
        weights = model.weights.streamed()
        self.norm = rms_norm(weights, "model.norm", model.decoder.dimensions.eps)
        self.embed_tokens = weights.linear("model.embed_tokens")
        self.lm_head = weights.linear("lm_head") if model.architecture.has_head else self.embed_tokens

    def read_prompt(self, embedded: Embedded, positions: Ids) -> mx.array:
        """The logits after a prompt. Of the last layer, only the last token is needed."""
        rope = self.decoder.rope(positions)

        def through(layer: DecoderLayer, state: _State, place: Place) -> _State:
            cache = self.caches[place.number]
            if place.is_last:
                return layer(state[0], rope, cache, queries=_LAST_TOKEN), cache.buffers
            return embedded.with_deepstack(layer(state[0], rope, cache), place.number), cache.buffers

        start: _State = embedded.embeddings, []
        x, _ = self.decoder.layers.run(start, through)
        return self.lm_head(self.norm(x))

    def read_token(self, token: mx.array, position: int) -> mx.array:
        """The logits after `token` [1], which need not have been computed yet."""
        (table,) = self.embed_tokens.matrices
        x = table.decode_rows(token).astype(self.runtime.dtype)
        rope = _TextRope(position, self.decoder.dimensions.theta)

        def through(layer: DecoderLayer, x: mx.array, place: Place) -> mx.array:
            return layer(x, cast(Rope, rope), self.caches[place.number])

        x = self.decoder.layers.run(x, through, lazily=True)
        return self.lm_head(self.norm(x))


def generate(
    model: Model,
    ids: Ids,
    positions: Ids,
    max_tokens: int,
    sampling: Sampling,
    images: tuple[Floats, Ids] | None = None,
) -> Generator[int, None, None]:
    """The tokens that follow `ids`, until the caller stops asking. Without an `lm_head`, the embeddings are the head.

    `positions` is [T, 3], and `images` the pixel values and their grids.
    """
    vision = encode_images(model.weights.at("model.visual"), model.architecture.tower, *images) if images else ()
    generator, sampler = Continuation(model), Sampler(sampling)

    def pick(logits: mx.array) -> mx.array:
        return mx.where(mx.isfinite(logits).all(), sampler(logits).astype(mx.int32), _NOT_FINITE)

    def checked(token: mx.array) -> int:
        if (value := cast(int, token.item())) == _NOT_FINITE:
            raise QwenBridgeError(
                f"{model.weights.checkpoint.name} gave NaN or infinite values while generating. Lower a LoRA's "
                "strength, or set precision to float32. If that does not help, download the file again."
            )
        return value

    token = pick(generator.read_prompt(model.decoder.embed(ids, vision), positions))
    mx.async_eval(token)
    first_position = int(positions.max()) + 1
    try:
        # The next step is queued before a token is waited for, so the device works while Python builds and shows.
        for position in range(first_position, first_position + max_tokens - 1):
            following = pick(generator.read_token(token, position))
            mx.async_eval(following)
            yield checked(token)
            token = following
        yield checked(token)
    finally:
        mx.synchronize()
        del generator, vision
        release_cache()
