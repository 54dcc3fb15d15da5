"""Picks the next token from logits, without leaving the device."""

import math
from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class Sampling:
    """The penalties count each token generated so far once, and not the prompt's."""

    temperature: float = 0  # 0 takes the likeliest token, whatever the rest says
    top_k: int = 0  # 0 keeps all
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    seed: int = 0


class Sampler:
    """For one reply. It has a random key of its own, since MLX's global one is shared and differs by thread."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._key = mx.random.key(sampling.seed)
        self._written = mx.array(False)  # [vocabulary], from the first token on

    def __call__(self, logits: mx.array) -> mx.array:
        """[1, vocabulary] to [1]."""
        sampling = self._sampling
        if sampling.temperature == 0:
            return mx.argmax(logits, axis=-1)
        logits = logits[0].astype(mx.float32)
        every_token = mx.arange(len(logits))
        is_penalising = (sampling.repetition_penalty, sampling.presence_penalty) != (1, 0)
        if is_penalising:
            lowered = mx.where(logits < 0, logits * sampling.repetition_penalty, logits / sampling.repetition_penalty)
            logits = mx.where(self._written, lowered - sampling.presence_penalty, logits)

        tokens = every_token
        if 0 < sampling.top_k < len(logits):
            tokens = mx.argpartition(-logits, sampling.top_k - 1)[: sampling.top_k]
        if sampling.top_k or sampling.top_p < 1:
            tokens = tokens[mx.argsort(-logits[tokens])]
        self._key, key = mx.random.split(self._key)
        token = tokens[mx.random.categorical(self._cut(logits[tokens] / sampling.temperature)[None], key=key)]
        if is_penalising:
            self._written = self._written | (every_token == token)
        return token

    def _cut(self, logits: mx.array) -> mx.array:
        """Without the tokens past top_p, for which the likeliest must come first, and those below min_p."""
        sampling = self._sampling
        if sampling.top_p < 1:
            before = mx.cumsum(mx.softmax(logits), inclusive=False)
            logits = mx.where(before <= sampling.top_p, logits, -mx.inf)
        if sampling.min_p > 0:
            logits = mx.where(logits >= logits.max() + math.log(sampling.min_p), logits, -mx.inf)
        return logits
