"""FLUX.2 klein: blocks with separate text and picture weights, then blocks that share them."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...engine.guidance import guided
from ...engine.layers import (
    ALL_TOKENS,
    Attention,
    KeysValues,
    Recorded,
    TimeEmbedding,
    add_gated,
    attended,
    attention_with_past,
    for_linears,
    head_norm,
    keys_values,
    keys_values_of,
    modulated,
    recording,
    silu,
    swiglu,
)
from ...engine.memo import Memo
from ...engine.passes import Denoiser, Pass
from ...engine.rope import Rope, axial_rope, grid
from ...engine.scaled import Scaled, joined
from ...engine.step import Floats, Place, Step
from ...engine.weights import Weights
from .tensors import REFERENCE_SPACING, ROPE_AXES, ROPE_THETA

EPS = 1e-6

Modulation = Sequence[mx.array]  # shift, scale and gate; twice over in a double block, for attention and MLP
Streams = dict[str, mx.array]  # hidden states, under "txt" and "img"


def _modulation(values: mx.array, parts: int) -> Modulation:
    return list(mx.split(values.squeeze(0), parts))


class Stream:
    """The text or the picture half of a double block."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.runtime = weights.runtime
        self.qkv, self.proj = weights.linear(f"{name}_attn.qkv"), weights.linear(f"{name}_attn.proj")
        self.query_norm = head_norm(weights, f"{name}_attn.norm.query_norm", EPS)
        self.key_norm = head_norm(weights, f"{name}_attn.norm.key_norm", EPS)
        self.mlp_in, self.mlp_out = weights.linear(f"{name}_mlp.0"), weights.linear(f"{name}_mlp.2")

    def project(self, x: mx.array, modulation: Modulation) -> tuple[mx.array, mx.array, Scaled]:
        shift, scale = modulation[:2]
        q, k, v = self.qkv.split(for_linears(modulated(x, scale, shift), self.runtime), 3)
        return self.query_norm(q), self.key_norm(k), v

    def finish(self, x: mx.array, mixed: Scaled, modulation: Modulation) -> mx.array:
        gate, mlp_shift, mlp_scale, mlp_gate = modulation[2:]
        x = add_gated(x, gate, self.proj.scaled(mixed))
        hidden, up = self.mlp_in.split(for_linears(modulated(x, mlp_scale, mlp_shift), self.runtime), 2)
        return add_gated(x, mlp_gate, self.mlp_out.scaled(swiglu(hidden, up, self.runtime)))


class DoubleBlock:
    def __init__(self, weights: Weights) -> None:
        self.streams = {name: Stream(weights, name) for name in ("txt", "img")}

    def __call__(self, xs: Streams, modulations: dict[str, Modulation], rope: Rope, attention: Attention) -> Streams:
        """`xs` holds the hidden states of each stream that takes part, in the order of `rope`, the picture's last."""
        qs, ks, vs = zip(*(self.streams[name].project(x, modulations[name]) for name, x in xs.items()), strict=True)
        q, k = (rope(mx.concatenate(list(parts), axis=2)) for parts in (qs, ks))
        mixed = attended(attention, q, k, joined(vs))
        out, start = {}, 0
        for name, x in xs.items():
            out[name] = self.streams[name].finish(x, mixed[start : start + len(x)], modulations[name])
            start += len(x)
        return out


class SingleBlock:
    def __init__(self, weights: Weights) -> None:
        self.runtime = weights.runtime
        self.linear1, self.linear2 = weights.linear("linear1"), weights.linear("linear2")
        self.query_norm, self.key_norm = (head_norm(weights, f"norm.{name}_norm", EPS) for name in ("query", "key"))

    def project(self, x: mx.array, modulation: Modulation) -> list[Scaled]:
        """Queries, keys, values, and the MLP's gate and up projection."""
        shift, scale, _ = modulation
        width = x.shape[1]
        widths = [width] * 3 + [(self.linear1.outputs - 3 * width) // 2] * 2
        return self.linear1.split(for_linears(modulated(x, scale, shift), self.runtime), widths)

    def keys_values(self, x: mx.array, modulation: Modulation, rope: Rope) -> KeysValues:
        _, k, v, *_ = self.project(x, modulation)
        return keys_values(rope(self.key_norm(k)), v)

    def __call__(
        self, x: mx.array, modulation: Modulation, rope: Rope, attention: Attention, queries: slice = ALL_TOKENS
    ) -> mx.array:
        q, k, v, gate, up = self.project(x, modulation)
        mixed = attended(attention, rope[queries](self.query_norm(q[queries])), rope(self.key_norm(k)), v)
        hidden = swiglu(gate[queries], up[queries], self.runtime)
        return add_gated(x[queries], modulation[2], *self.linear2.summands(mixed, hidden))


class Model(Denoiser):
    def __init__(self, weights: Weights) -> None:
        architecture = weights.checkpoint.architecture
        self.runtime = weights.runtime
        self.img_in, self.txt_in = weights.linear("img_in"), weights.linear("txt_in")
        self.time_in = TimeEmbedding(weights, "time_in.in_layer", "time_in.out_layer")
        self.double_modulation = {
            name: weights.linear(f"double_stream_modulation_{name}.lin") for name in ("txt", "img")
        }
        self.single_modulation = weights.linear("single_stream_modulation.lin")
        self.double_blocks = weights.blocks("double_blocks", architecture.double_depth, DoubleBlock).loaded()
        self.single_blocks = weights.blocks("single_blocks", architecture.single_depth, SingleBlock).loaded()
        self.final_modulation = weights.linear("final_layer.adaLN_modulation.1")
        self.final_linear = weights.linear("final_layer.linear")
        self.memo = Memo()

    def forward(self, step: Step[Floats]) -> Pass[mx.array]:
        """The velocity, [128, H, W] as the latent is.

        The KV variant isolates its references, so their keys and values depend on neither prompt, seed nor step.
        """
        latent, references, lengths = step.latent, step.references, list(map(len, step.prompts))
        past: Sequence[KeysValues | None] = [None] * (len(self.double_blocks) + len(self.single_blocks))
        if step.isolates_references and references:
            past = self.memo.get("reference keys", references, lambda: self._reference_keys(references), lasting=True)
            references = ()
        attentions = [guided(attention_with_past(each, self.runtime), step.guidance, lengths) for each in past]
        sizes = tuple(each.shape[1:] for each in (latent, *references))
        rope = self.memo.get("rope", (*lengths, sizes), lambda: self._rope(lengths, sizes))
        text_states = self.memo.get(
            "text", step.prompts, lambda: self.txt_in(self.runtime.array(np.concatenate(step.prompts)))
        )
        reference_states = self.memo.get("references", references, lambda: [self._embed(each) for each in references])
        time = silu(self.time_in(float(np.float32(step.sigma) * 1000)))
        modulations = {name: _modulation(layer(time), 6) for name, layer in self.double_modulation.items()}
        modulation = _modulation(self.single_modulation(time), 3)
        target = self._embed(latent)

        def double(block: DoubleBlock, xs: Streams, place: Place) -> Streams:
            return block(xs, modulations, rope, attentions[place.number])

        def single(block: SingleBlock, x: mx.array, place: Place) -> mx.array:
            queries = slice(sum(lengths), sum(lengths) + len(target)) if place.is_last else ALL_TOKENS
            return block(x, modulation, rope, attentions[len(self.double_blocks) + place.number], queries)

        def through_double_blocks() -> Pass[mx.array]:  # a function, so that no name holds an earlier state
            start = {"txt": text_states, "img": mx.concatenate([target, *reference_states])}
            return mx.concatenate(list((yield from self.double_blocks.in_turns(start, double, step.hooks)).values()))

        x = yield from self.single_blocks.in_turns((yield from through_double_blocks()), single, step.hooks)
        shift, scale = _modulation(self.final_modulation(time), 2)
        return self.final_linear(modulated(x, scale, shift)).T.reshape(latent.shape)

    def _embed(self, latent: Floats) -> mx.array:
        return self.img_in(self.runtime.array(latent).flatten(1).T)

    def _reference_keys(self, references: Sequence[Floats]) -> list[KeysValues]:
        rope = self._rope([], ((0, 0), *(each.shape[1:] for each in references)))
        time = silu(self.time_in(0))
        modulations = {"img": _modulation(self.double_modulation["img"](time), 6)}
        modulation = _modulation(self.single_modulation(time), 3)

        def double(block: DoubleBlock, state: Recorded, _: Place) -> Recorded:
            x, record = state
            return block({"img": x}, modulations, rope, recording(record, self.runtime.attend))["img"], record

        start: Recorded = mx.concatenate([self._embed(each) for each in references]), []
        x, record = self.double_blocks.run(start, double)
        singles = keys_values_of(
            self.single_blocks,
            x,
            lambda block, x, attention, _: block(x, modulation, rope, attention),
            lambda block, x: block.keys_values(x, modulation, rope),
            self.runtime.attend,
        )
        return [*record, *singles]

    def _rope(self, lengths: Sequence[int], sizes: Sequence[Sequence[int]]) -> Rope:
        """Each text counts along the fourth axis. `sizes` are the target's, then each reference's."""
        positions: list[NDArray[np.int64]] = [np.arange(length)[:, None] * np.array([0, 0, 0, 1]) for length in lengths]
        for number, (rows, columns) in enumerate(sizes):
            positions.append(np.pad(grid(number * REFERENCE_SPACING, rows, columns), ((0, 0), (0, 1))))
        return axial_rope(np.concatenate(positions), ROPE_AXES, ROPE_THETA)
