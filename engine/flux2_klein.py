"""FLUX.2 klein: blocks with separate text and picture weights, then blocks that share them."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..checkpoints.flux2_klein import REFERENCE_SPACING, ROPE_AXES, ROPE_THETA
from .layers import (
    EVERY_ROW,
    Attention,
    KeysValues,
    TimeEmbedding,
    add_gated,
    after,
    compact,
    heads,
    modulated,
    recording,
    rms_norm,
    silu,
    swiglu,
)
from .memo import Memo
from .rope import Rope, axial_rope, grid
from .runtime import Floats
from .weights import Weights

EPS = 1e-6

Modulation = Sequence[mx.array]  # shift, scale and gate; twice over in a double block, for attention and MLP


def _modulation(row: mx.array, parts: int) -> Modulation:
    return list(mx.split(row.squeeze(0), parts))


class Stream:
    """The text or the picture half of a double block."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.qkv, self.proj = weights.linear(f"{name}_attn.qkv"), weights.linear(f"{name}_attn.proj")
        self.query_norm = rms_norm(weights, f"{name}_attn.norm.query_norm", EPS)
        self.key_norm = rms_norm(weights, f"{name}_attn.norm.key_norm", EPS)
        self.mlp_in, self.mlp_out = weights.linear(f"{name}_mlp.0"), weights.linear(f"{name}_mlp.2")

    def project(self, x: mx.array, modulation: Modulation) -> tuple[mx.array, mx.array, mx.array]:
        shift, scale = modulation[:2]
        q, k, v = map(heads, mx.split(self.qkv(modulated(x, scale, shift)), 3, axis=-1))
        return self.query_norm(q), self.key_norm(k), v

    def finish(self, x: mx.array, attended: mx.array, modulation: Modulation) -> mx.array:
        gate, mlp_shift, mlp_scale, mlp_gate = modulation[2:]
        x = add_gated(x, gate, self.proj(attended))
        hidden = swiglu(*mx.split(self.mlp_in(modulated(x, mlp_scale, mlp_shift)), 2, axis=-1))
        return add_gated(x, mlp_gate, self.mlp_out(hidden))


class DoubleBlock:
    def __init__(self, weights: Weights) -> None:
        self.streams = {name: Stream(weights, name) for name in ("txt", "img")}

    def __call__(
        self, xs: dict[str, mx.array], modulations: dict[str, Modulation], rope: Rope, attention: Attention
    ) -> dict[str, mx.array]:
        """`xs` holds the rows of each stream that takes part, in the order of `rope`."""
        projected = [self.streams[name].project(x, modulations[name]) for name, x in xs.items()]
        q, k, v = (mx.concatenate(list(parts), axis=2) for parts in zip(*projected, strict=True))
        attended = attention(rope(q), rope(k), v)
        out, start = {}, 0
        for name, x in xs.items():
            out[name] = self.streams[name].finish(x, attended[start : start + len(x)], modulations[name])
            start += len(x)
        return out


class SingleBlock:
    def __init__(self, weights: Weights) -> None:
        self.linear1, self.linear2 = weights.linear("linear1"), weights.linear("linear2")
        self.query_norm, self.key_norm = (rms_norm(weights, f"norm.{name}", EPS) for name in ("query_norm", "key_norm"))

    def project(self, x: mx.array, modulation: Modulation, rope: Rope) -> tuple[mx.array, KeysValues, mx.array]:
        """Queries before their norm, finished keys and values, and the MLP's input."""
        shift, scale, _ = modulation
        width = x.shape[1]
        q, k, v, mlp = mx.split(self.linear1(modulated(x, scale, shift)), [width, 2 * width, 3 * width], axis=-1)
        return q, (rope(self.key_norm(heads(k))), heads(v)), mlp

    def __call__(
        self, x: mx.array, modulation: Modulation, rope: Rope, attention: Attention, rows: slice = EVERY_ROW
    ) -> mx.array:
        q, keys_values, mlp = self.project(x, modulation, rope)
        attended = attention(rope[rows](self.query_norm(heads(q[rows]))), *keys_values)
        mixed = mx.concatenate([attended, swiglu(*mx.split(mlp[rows], 2, axis=-1))], axis=-1)
        return add_gated(x[rows], modulation[2], self.linear2(mixed))


class Model:
    def __init__(self, weights: Weights) -> None:
        architecture = weights.checkpoint.architecture
        self.runtime = weights.runtime
        self.img_in, self.txt_in = weights.linear("img_in"), weights.linear("txt_in")
        self.time_in = TimeEmbedding(weights, "time_in.in_layer", "time_in.out_layer")
        self.double_modulation = {
            name: weights.linear(f"double_stream_modulation_{name}.lin") for name in ("txt", "img")
        }
        self.single_modulation = weights.linear("single_stream_modulation.lin")
        self.double_blocks = list(weights.blocks("double_blocks", architecture.double_depth, DoubleBlock))
        self.single_blocks = list(weights.blocks("single_blocks", architecture.single_depth, SingleBlock))
        self.final_modulation = weights.linear("final_layer.adaLN_modulation.1")
        self.final_linear = weights.linear("final_layer.linear")
        self.memo = Memo()

    def __call__(
        self,
        latent: Floats,
        sigma: float,
        text: Floats,
        references: tuple[Floats, ...] = (),
        cache_references: bool = False,
    ) -> mx.array:
        """The velocity for `latent` [128, H, W], given `text` [T, text width] and `references` [128, h, w].

        `cache_references` is the KV variant's rule: references are at time 0 and see only each other. Their keys
        and values then depend on neither prompt, seed nor step.
        """
        past: Sequence[KeysValues | None] = [None] * (len(self.double_blocks) + len(self.single_blocks))
        if cache_references and references:
            past = self.memo.get("reference keys", references, lambda: self._reference_keys(references), lasting=True)
            references = ()
        attentions = iter([after(keys_values, self.runtime) for keys_values in past])
        sizes = tuple(each.shape[1:] for each in (latent, *references))
        rope = self.memo.get("rope", (len(text), sizes), lambda: self._rope(len(text), sizes))
        text_rows = self.memo.get("text", text, lambda: self.txt_in(self.runtime.array(text)))
        reference_rows = self.memo.get("references", references, lambda: [self._embed(each) for each in references])
        time = silu(self.time_in(float(np.float32(sigma) * 1000)))

        target = self._embed(latent)
        xs = {"txt": text_rows, "img": mx.concatenate([target, *reference_rows])}
        x = self._double_blocks(xs, time, rope, [next(attentions) for _ in self.double_blocks])
        modulation = _modulation(self.single_modulation(time), 3)
        for block, attention in zip(self.single_blocks, attentions, strict=True):
            rows = slice(len(text), len(text) + len(target)) if block is self.single_blocks[-1] else EVERY_ROW
            x = block(x, modulation, rope, attention, rows)
            self.runtime.settle(x)
        shift, scale = _modulation(self.final_modulation(time), 2)
        return self.final_linear(modulated(x, scale, shift)).T.reshape(latent.shape)

    def _embed(self, latent: Floats) -> mx.array:
        return self.img_in(self.runtime.array(latent).flatten(1).T)

    def _double_blocks(
        self, xs: dict[str, mx.array], time: mx.array, rope: Rope, attentions: Sequence[Attention]
    ) -> mx.array:
        modulations = {name: _modulation(self.double_modulation[name](time), 6) for name in xs}
        for block, attention in zip(self.double_blocks, attentions, strict=True):
            xs = block(xs, modulations, rope, attention)
            self.runtime.settle(xs)
        return mx.concatenate(list(xs.values()))

    def _reference_keys(self, references: Sequence[Floats]) -> list[KeysValues]:
        rope = self._rope(0, ((0, 0), *(each.shape[1:] for each in references)))
        time = silu(self.time_in(0))
        record: list[KeysValues] = []
        attention = recording(record, self.runtime.attend)
        xs = {"img": mx.concatenate([self._embed(each) for each in references])}
        x = self._double_blocks(xs, time, rope, [attention] * len(self.double_blocks))
        modulation = _modulation(self.single_modulation(time), 3)
        *inner, last = self.single_blocks
        for block in inner:
            x = block(x, modulation, rope, attention)
            self.runtime.settle(x, record)
        record.append(compact(*last.project(x, modulation, rope)[1]))
        self.runtime.settle(record)
        return record

    def _rope(self, text_length: int, sizes: Sequence[Sequence[int]]) -> Rope:
        """Text counts along the fourth axis. `sizes` are the target's, then each reference's."""
        positions: list[NDArray[np.int64]] = [np.arange(text_length)[:, None] * np.array([0, 0, 0, 1])]
        for number, (rows, columns) in enumerate(sizes):
            positions.append(np.pad(grid(number * REFERENCE_SPACING, rows, columns), ((0, 0), (0, 1))))
        return axial_rope(np.concatenate(positions), ROPE_AXES, ROPE_THETA)
