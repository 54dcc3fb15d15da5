"""The small pieces that the models share. Sequences are [T, width]: the engine runs one picture at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import mlx.core as mx
import numpy as np

from ..checkpoints.architecture import HEAD_WIDTH, TIME_FEATURES
from .blocks import Blocks
from .runtime import Runtime, fused
from .scaled import Scaled, from_norm, measured
from .step import Hook, Place
from .weights import Weights

Layer = Callable[[mx.array], mx.array]
KeysValues = tuple[mx.array, mx.array]  # [1, heads, T, head width] each
Attention = Callable[[mx.array, mx.array, mx.array], mx.array]  # queries, keys, values -> [T, width]
Recorded = tuple[mx.array, list[KeysValues]]  # hidden states, with keys and values to evaluate along with them
B = TypeVar("B")

ALL_TOKENS = slice(None)


def rms_norm(weights: Weights, module: str, eps: float) -> Layer:
    scale = weights.tensor(f"{module}.weight")
    return lambda x: mx.fast.rms_norm(x, scale, eps)


def head_norm(weights: Weights, module: str, eps: float) -> Callable[[Scaled], mx.array]:
    """[T, heads * head width] to normed heads. Metal's norm would copy them if they were transposed first."""
    scale = weights.tensor(f"{module}.weight")
    return lambda x: heads(x.normed(scale, eps), len(scale))


def modulated(x: mx.array, scale: mx.array, shift: mx.array | None = None) -> mx.array:
    """LayerNorm(x) * (1 + scale) + shift in one fused pass; `scale` and `shift` are [width]."""
    return mx.fast.layer_norm(x, 1 + scale, shift, 1e-6)


def for_linears(normed: mx.array, runtime: Runtime) -> Scaled:
    return from_norm(normed, runtime.weight_dtype)


@fused
def _add_gated(x: mx.array, gate: mx.array, *values_and_scales: mx.array) -> mx.array:
    first, *others = map(mx.multiply, values_and_scales[::2], values_and_scales[1::2])
    return (x + gate * sum(others, first)).astype(x.dtype)


def add_gated(x: mx.array, gate: mx.array, *changes: Scaled) -> mx.array:
    """x + gate * the sum of the changes."""
    return _add_gated(x, gate, *(array for change in changes for array in (change.values, change.scale)))


def add_gated_runs(xs: Sequence[mx.array], gates: Sequence[mx.array], *changes: Scaled) -> list[mx.array]:
    """The same for runs of tokens that each have their own gate. The changes cover them all, in order."""
    borders = pairwise(accumulate(map(len, xs), initial=0))
    return [
        add_gated(x, gate, *(change[start:end] for change in changes))
        for x, gate, (start, end) in zip(xs, gates, borders, strict=True)
    ]


def in_runs(own: list[mx.array], references: list[mx.array], are_clean: bool) -> list[mx.array]:
    """The tokens joined. References at sigma 0 have their own modulation, and so their own run."""
    return list(map(mx.concatenate, [own, references] if are_clean and references else [own + references]))


def silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


@fused
def _swiglu(gate: mx.array, gate_scale: mx.array, up: mx.array, up_scale: mx.array, dtype: str) -> mx.array:
    return (silu(gate * gate_scale) * (up * up_scale)).astype(getattr(mx, dtype))


@fused
def _swiglu_magnitudes(gate: mx.array, gate_scale: mx.array, up: mx.array, up_scale: mx.array) -> mx.array:
    return mx.abs(silu(gate * gate_scale) * (up * up_scale)).astype(mx.bfloat16)


def swiglu(gate: Scaled, up: Scaled, runtime: Runtime) -> Scaled:
    """Nothing bounds its size. For float16 it is computed twice, which moves fewer bytes than one float32 copy."""
    inputs = gate.values, gate.scale, up.values
    if runtime.precision != "float16":
        return Scaled(_swiglu(*inputs, up.scale, runtime.precision))
    return measured(_swiglu_magnitudes(*inputs, up.scale), lambda scale: _swiglu(*inputs, up.scale * scale, "float16"))


def gelu(x: mx.array) -> mx.array:
    return x * (1 + mx.erf(x / math.sqrt(2))) / 2


@fused
def gelu_tanh(x: mx.array) -> mx.array:
    return x * _gelu_gate(x)


def _gelu_gate(x: mx.array) -> mx.array:
    """(1 + tanh(u)) / 2 is sigmoid(2 u), which is short enough for MLX to make one kernel of."""
    return mx.sigmoid(x * (math.sqrt(8 / math.pi) + math.sqrt(8 / math.pi) * 0.044715 * mx.square(x)))


@fused
def _gelu_of_sum(values: mx.array, scale: mx.array, bias: mx.array, factor: mx.array, dtype: str) -> mx.array:
    x = values * scale + bias
    return (x * factor * _gelu_gate(x)).astype(getattr(mx, dtype))


@fused
def _gelu_bounds(values: mx.array, scale: mx.array, bias: mx.array) -> mx.array:
    """No result is larger than its input, or under -0.17."""
    return mx.maximum(values * scale + bias, 0.17).astype(mx.bfloat16)


def gelu_tanh_of_sum(product: Scaled, bias: Scaled, runtime: Runtime) -> Scaled:
    """Of `Linear.terms`. As for `swiglu`, float16 takes a pass more, to measure each row."""
    inputs = product.values, product.scale, bias.values
    if runtime.precision != "float16":
        return Scaled(_gelu_of_sum(*inputs, mx.array(1.0), runtime.precision))
    return measured(_gelu_bounds(*inputs), lambda factor: _gelu_of_sum(*inputs, factor, "float16"))


def heads(x: mx.array, head_width: int = HEAD_WIDTH) -> mx.array:
    """[T, heads * head width] to [1, heads, T, head width]."""
    return x.reshape(1, len(x), -1, head_width).transpose(0, 2, 1, 3)


def attended(attention: Attention, q: mx.array, k: mx.array, v: Scaled) -> Scaled:
    """Attention is linear in `v` [T, width], whose factor is the same at every call of a block. It passes through."""
    v = v.uniform()
    return Scaled(attention(q, *keys_values(k, v)), v.factor)


def keys_values(k: mx.array, v: Scaled) -> KeysValues:
    """As attention gets them, and as they are kept."""
    return k, heads(v.uniform().values, k.shape[-1])


def attention_with_past(past: KeysValues | None, runtime: Runtime, causal: bool = False) -> Attention:
    """Attention that also sees the kept keys and values of earlier tokens."""

    def attention(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        if past is not None:
            k, v = mx.concatenate([past[0], k], axis=2), mx.concatenate([past[1], v], axis=2)
        return runtime.attend(q, k, v, causal)

    return attention


def recording(record: list[KeysValues], attention: Attention) -> Attention:
    """`attention`, with the keys and values that it is given appended to `record`."""

    def recorded(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        record.append(compact(k, v))
        return attention(q, k, v)

    return recorded


def keys_values_of(
    blocks: Blocks[B],
    x: mx.array,
    call: Callable[[B, mx.array, Attention, Place], mx.array],
    project: Callable[[B, mx.array], KeysValues],
    attention: Attention,
    hooks: Sequence[Hook] = (),
) -> Iterator[KeysValues]:
    """Each block's keys and values for `x`, computed when asked for. The last block only has to `project` them."""

    def through(block: B, state: Recorded, place: Place) -> Recorded:
        if place.is_last:
            return state[0], [compact(*project(block, state[0]))]
        record: list[KeysValues] = []
        return call(block, state[0], recording(record, attention), place), record

    start: Recorded = x, []
    return (record[0] for _, record in blocks.states(start, through, hooks))


def compact(k: mx.array, v: mx.array) -> KeysValues:
    """Copies to keep. A slice would hold on to the whole projection that it is part of."""
    return mx.contiguous(k), mx.contiguous(v)


class TimeEmbedding:
    """Cosines and sines of a time from 0 to 1000, then linear, activation, linear. Gives [1, width]."""

    def __init__(self, weights: Weights, first: str, second: str, activation: Layer = silu) -> None:
        self.first, self.second = weights.linear(first), weights.linear(second)
        self.activation, self.runtime = activation, weights.runtime

    def __call__(self, time: float) -> mx.array:
        half = TIME_FEATURES // 2
        frequencies = np.exp(np.float32(-math.log(10000)) * np.arange(half, dtype=np.float32) / half, dtype=np.float64)
        angles = np.float32(time) * frequencies.astype(np.float32)
        features = self.runtime.array(np.concatenate([np.cos(angles), np.sin(angles)])[None])
        return self.second(self.activation(self.first(features)))
