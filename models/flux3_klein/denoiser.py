"""FLUX 3 klein: text, picture and references pass their own blocks, then one stack together."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ...engine.layers import (
    ALL_TOKENS,
    TimeEmbedding,
    add_gated_runs,
    attended,
    for_linears,
    head_norm,
    modulated,
    silu,
    swiglu,
)
from ...engine.memo import Memo
from ...engine.passes import Denoiser, Pass
from ...engine.rope import Rope, axial_rope, grid
from ...engine.step import Floats, Place, Step
from ...engine.weights import Weights
from ...errors import QwenBridgeError
from .tensors import EARLY_STACKS, PICTURE, REFERENCES, ROPE_AXES, ROPE_SCALE, ROPE_THETA, TEXT

EPS = 1e-6

Modulations = dict[str, mx.array]  # by stream, [3, width]: shift, scale and gate
Streams = dict[str, mx.array]  # hidden states, in the order of their positions


class Block:
    """Attention and the MLP read the same input, and their sum passes one gate."""

    def __init__(self, weights: Weights) -> None:
        self.runtime = weights.runtime
        self.qkv, self.attn_out = weights.linear("qkv"), weights.linear("attn_out")
        self.query_norm, self.key_norm = (head_norm(weights, f"norm.{name}_norm", EPS) for name in ("query", "key"))
        self.mlp_in, self.mlp_out = weights.linear("mlp_in"), weights.linear("mlp_out")

    def __call__(self, xs: Streams, modulations: Modulations, rope: Rope, picture_only: bool = False) -> Streams:
        parts = [modulated(x, modulations[name][1], modulations[name][0]) for name, x in xs.items()]
        normed, queries = for_linears(mx.concatenate(parts), self.runtime), ALL_TOKENS
        if picture_only:
            queries = slice(len(xs[TEXT]), len(xs[TEXT]) + len(xs[PICTURE]))
            xs = {PICTURE: xs[PICTURE]}
        q, k, v = self.qkv.split(normed, 3)
        mixed = attended(self.runtime.attend, rope[queries](self.query_norm(q[queries])), rope(self.key_norm(k)), v)
        gate, up = self.mlp_in.split(normed[queries], 2)
        changes = self.attn_out.scaled(mixed), self.mlp_out.scaled(swiglu(gate, up, self.runtime))
        gates = [modulations[name][2] for name in xs]
        return dict(zip(xs, add_gated_runs(list(xs.values()), gates, *changes), strict=True))


class Model(Denoiser):
    def __init__(self, weights: Weights) -> None:
        architecture = weights.checkpoint.architecture
        self.runtime = weights.runtime
        self.emb_in = {name: weights.linear(f"emb_in.{name}") for name in (PICTURE, REFERENCES)}
        self.txt_in = weights.linear("txt_in")
        self.time_in = TimeEmbedding(weights, "time_in.in_layer", "time_in.out_layer")
        self.next_time_in = (
            TimeEmbedding(weights, "ref_time_in.in_layer", "ref_time_in.out_layer")
            if architecture.is_flow_map
            else None
        )
        self.early_modulation, self.joint_modulation = (
            {name: weights.linear(f"{stage}_stream_modulations.{name}.lin") for name in EARLY_STACKS}
            for stage in ("early", "single")
        )
        self.early_blocks = {
            name: weights.blocks(stack, architecture.early_depth, Block).loaded()
            for name, stack in EARLY_STACKS.items()
        }
        self.joint_blocks = weights.blocks("single_blocks", architecture.joint_depth, Block).loaded()
        self.final_modulation = weights.linear("final_layer.image.adaLN_modulation.1")
        self.final_linear = weights.linear("final_layer.image.linear")
        self.memo = Memo()

    def forward(self, step: Step[Floats]) -> Pass[mx.array]:
        """The velocity, [128, H, W] as the latent is. A flow map's is the mean one up to the next sigma."""
        latent, text, references = step.latent, step.text, step.references
        sizes = tuple(each.shape[1:] for each in (latent, *references))
        rope = self.memo.get("rope", (len(text), sizes), lambda: _rope(len(text), sizes))
        start, end = len(text), len(text) + latent[0].size
        ropes = {TEXT: rope[:start], PICTURE: rope[start:end], REFERENCES: rope[end:]}
        times = self._times(step)

        def early(name: str, key: Any, embed: Callable[[], mx.array]) -> Pass[Streams]:
            blocks = self.early_blocks[name]
            modulations = {name: self.early_modulation[name](times[name]).reshape(3, -1)}

            def through(block: Block, xs: Streams, _: Place) -> Streams:
                return block(xs, modulations, ropes[name])

            if name != PICTURE and self.next_time_in is None:  # at time 0, whatever the step
                return self.memo.get(name, key, lambda: blocks.run({name: embed()}, through))
            begin = embed if name == PICTURE else lambda: self.memo.get(name, key, embed)
            time = step.sigma, step.next_sigma
            return (yield from blocks.shared(self.memo, time, key, lambda: {name: begin()}, through, step.hooks))

        def through_early_blocks() -> Pass[Streams]:  # a function, so that no name holds an earlier state
            of_references: Streams = {}
            if references:
                of_references = yield from early(REFERENCES, references, lambda: self._embed(REFERENCES, references))
            elif self.next_time_in is not None:
                yield from self.early_blocks[REFERENCES].sit_out()
            of_text = yield from early(TEXT, text, lambda: self.txt_in(self.runtime.array(text)))
            return of_text | (yield from early(PICTURE, latent, lambda: self._embed(PICTURE, [latent]))) | of_references

        modulations = {name: layer(times[name]).reshape(3, -1) for name, layer in self.joint_modulation.items()}

        def joint(block: Block, xs: Streams, place: Place) -> Streams:
            return block(xs, modulations, rope, picture_only=place.is_last)

        xs = yield from self.joint_blocks.in_turns((yield from through_early_blocks()), joint, step.hooks)
        shift, scale = mx.split(self.final_modulation(times[PICTURE])[0], 2)
        return self.final_linear(modulated(xs[PICTURE], scale, shift)).T.reshape(latent.shape)

    def _times(self, step: Step[Floats]) -> dict[str, mx.array]:
        """What each stream's modulations are made from."""
        now, clean = self.time_in(float(np.float32(step.sigma) * 1000)), self.time_in(0)
        if self.next_time_in is not None:
            if step.next_sigma is None:
                raise QwenBridgeError(
                    "The distilled FLUX 3 klein must be told the sigma that each step goes to, and the sampler asks "
                    f"for sigma {step.sigma:.4f}, which is no step of its schedule. Set the sampler to euler."
                )
            goal = self.next_time_in(float(np.float32(step.next_sigma) * 1000))
            now, clean = now + goal, clean + goal
        return {PICTURE: silu(now)} | dict.fromkeys((TEXT, REFERENCES), silu(clean))

    def _embed(self, name: str, latents: Sequence[Floats]) -> mx.array:
        return self.emb_in[name](mx.concatenate([self.runtime.array(each).flatten(1).T for each in latents]))


def _rope(text_length: int, sizes: Sequence[Sequence[int]]) -> Rope:
    """`sizes` are the target's, then each reference's. On the fourth axis text counts up, and references down."""
    positions = [np.arange(text_length)[:, None] * np.array([0, 0, 0, 1.0])]
    for number, (rows, columns) in enumerate(sizes):
        positions.append(np.pad(grid(0, rows, columns) * ROPE_SCALE, ((0, 0), (0, 1)), constant_values=-number))
    return axial_rope(np.concatenate(positions), ROPE_AXES, ROPE_THETA)
