"""Normalized Attention Guidance (Chen et al., 2025).

The picture's tokens attend once beside each prompt, and go on with one blend of the two results. So both prompts see
the same picture in every block, and all but its attention is computed once.
"""

import mlx.core as mx

from .layers import Attention
from .runtime import fused
from .step import Guidance

_LEAST_NORM = 1e-6


@fused
def _extrapolated(positive: mx.array, negative: mx.array, scale: mx.array) -> mx.array:
    return positive * scale - negative * (scale - 1)


@fused
def _mixed(positive: mx.array, guided: mx.array, factor: mx.array, alpha: mx.array) -> mx.array:
    return (guided * factor * alpha + positive * (1 - alpha)).astype(positive.dtype)


def blended(positive: mx.array, negative: mx.array, guidance: Guidance) -> mx.array:
    """[T, width] each. A token's result may grow to `tau` times the positive's, by the sum of its magnitudes."""
    guided = _extrapolated(positive, negative, mx.array(guidance.scale))  # in float32, as the scale is
    allowed, found = (mx.abs(x.astype(mx.float32)).sum(axis=-1, keepdims=True) for x in (positive, guided))
    factor = mx.minimum(guidance.tau * mx.maximum(allowed, _LEAST_NORM) / mx.maximum(found, _LEAST_NORM), 1)
    return _mixed(positive, guided, factor, mx.array(guidance.alpha))


def guided(attention: Attention, guidance: Guidance | None, lengths: list[int]) -> Attention:
    """For a sequence of the negative's tokens, the positive's, and the picture's. `lengths` are those of the first two.

    Neither prompt sees the other. The queries are all tokens, or some of the picture's alone.
    """
    if guidance is None:
        return attention

    def attend(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        negative, texts = lengths[0], sum(lengths)
        asking_negative, asking_texts = (negative, texts) if q.shape[2] == k.shape[2] else (0, 0)

        def without_positive(x: mx.array, start: int = negative, end: int = texts) -> mx.array:
            return mx.concatenate([x[:, :, :start], x[:, :, end:]], axis=2)

        towards = attention(q[:, :, asking_negative:], k[:, :, negative:], v[:, :, negative:])
        away = attention(without_positive(q, asking_negative, asking_texts), without_positive(k), without_positive(v))
        asking_positive = asking_texts - asking_negative
        picture = blended(towards[asking_positive:], away[asking_negative:], guidance)
        return mx.concatenate([away[:asking_negative], towards[:asking_positive], picture])

    return attend
