"""Qwen-Image: in every block, text and picture have their own weights and attend together."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import mlx.core as mx
import numpy as np

from ...engine.guidance import guided
from ...engine.layers import (
    Attention,
    TimeEmbedding,
    add_gated,
    attended,
    for_linears,
    gelu_tanh_of_sum,
    head_norm,
    in_runs,
    modulated,
    rms_norm,
    silu,
)
from ...engine.memo import Memo
from ...engine.passes import Denoiser, Pass
from ...engine.patches import from_patches, to_patches, token_grid
from ...engine.rope import Rope, axial_rope, grid
from ...engine.scaled import Scaled, joined
from ...engine.step import Floats, Place, Step
from ...engine.weights import Weights
from .modulation import Modulation, Modulations, in_row
from .tensors import ATTENTION, BLOCKS, PICTURE, ROPE_AXES, ROPE_THETA, TEXT

EPS = 1e-6

# For each run of a stream's tokens, an array. The picture has a second run where references are at sigma 0.
Runs = list[mx.array]
Streams = dict[str, Runs]


class Stream:
    """The text's or the picture's half of a block."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.runtime = weights.runtime
        self.to_q, self.to_k, self.to_v, self.to_out = (weights.linear(f"attn.{each}") for each in ATTENTION[name][:4])
        self.norm_q, self.norm_k = (head_norm(weights, f"attn.{each}", EPS) for each in ATTENTION[name][4:])
        self.mlp_in, self.mlp_out = weights.linear(f"{name}_mlp.net.0.proj"), weights.linear(f"{name}_mlp.net.2")

    def normed(self, xs: Runs, modulations: Sequence[Modulation]) -> Scaled:
        parts = [modulated(x, each[1], each[0]) for x, each in zip(xs, modulations, strict=True)]
        return for_linears(mx.concatenate(parts), self.runtime)

    def queries(self, normed: Scaled) -> mx.array:
        return self.norm_q(Scaled.plus(*self.to_q.terms(normed)))

    def keys(self, normed: Scaled) -> mx.array:
        return self.norm_k(Scaled.plus(*self.to_k.terms(normed)))

    def values(self, normed: Scaled) -> Scaled:
        return Scaled.plus(*self.to_v.terms(normed))

    def finish(self, x: mx.array, mixed: Scaled, modulation: Modulation) -> mx.array:
        """One run, from its part of the attention's result on."""
        x = add_gated(x, modulation[2], *self.to_out.terms(mixed))
        normed = for_linears(modulated(x, modulation[4], modulation[3]), self.runtime)
        hidden = gelu_tanh_of_sum(*self.mlp_in.terms(normed), self.runtime)
        return add_gated(x, modulation[5], *self.mlp_out.terms(hidden))


class Block:
    def __init__(self, weights: Weights) -> None:
        self.streams = {name: Stream(weights, name) for name in ATTENTION}

    def __call__(
        self, xs: Streams, modulations: dict[str, list[Modulation]], rope: Rope, attend: Attention, only: int = 0
    ) -> Streams:
        """With `only`, nothing is wanted but so many of the picture's first tokens."""
        normed = {name: stream.normed(xs[name], modulations[name]) for name, stream in self.streams.items()}
        k = rope(mx.concatenate([self.streams[name].keys(x) for name, x in normed.items()], axis=2))
        v = joined([self.streams[name].values(x) for name, x in normed.items()])
        if only:
            rope = rope[len(normed[TEXT]) :][:only]
            xs, normed = {PICTURE: [xs[PICTURE][0][:only]]}, {PICTURE: normed[PICTURE][:only]}
        q = rope(mx.concatenate([self.streams[name].queries(x) for name, x in normed.items()], axis=2))
        mixed, ends = attended(attend, q, k, v), accumulate(len(x) for runs in xs.values() for x in runs)
        return {
            name: [
                self.streams[name].finish(x, mixed[end - len(x) : end], modulation)
                for x, modulation, end in zip(runs, modulations[name], ends, strict=False)
            ]
            for name, runs in xs.items()
        }


class Model(Denoiser):
    def __init__(self, weights: Weights) -> None:
        self.runtime = weights.runtime
        self.img_in = weights.linear("img_in")
        self.txt_norm, self.txt_in = rms_norm(weights, "txt_norm", EPS), weights.linear("txt_in")
        self.time_in = TimeEmbedding(weights.at("time_text_embed.timestep_embedder"), "linear_1", "linear_2")
        self.blocks = weights.blocks(BLOCKS, weights.checkpoint.architecture.depth, Block).loaded()
        self.norm_out, self.proj_out = weights.linear("norm_out.linear"), weights.linear("proj_out")
        self.memo = Memo()
        self.modulations = Modulations(weights, partial(_time, self.time_in), self.memo)

    def forward(self, step: Step[Floats]) -> Pass[mx.array]:
        """The velocity, [16, H, W] as the latent is."""
        references, lengths = step.references, list(map(len, step.prompts))
        table, row = self.modulations.at(step)
        grids = tuple(map(token_grid, (step.latent, *references)))
        attend = guided(self.runtime.attend, step.guidance, lengths)
        rope = self.memo.get("rope", (*lengths, grids), lambda: _rope(lengths, grids))
        text = self.memo.get("text", step.prompts, lambda: self._text(np.concatenate(step.prompts)))
        embedded = self.memo.get("references", references, lambda: list(map(self._embed, references)))

        def start() -> Streams:  # a function, so that no name holds an earlier state
            return {TEXT: [text], PICTURE: in_runs([self._embed(step.latent)], embedded, step.clean_references)}

        def through(block: Block, xs: Streams, place: Place) -> Streams:
            modulations = {
                name: [in_row(values, each) for each in (row, -1)[: len(xs[name])]]
                for name, values in table[place.number].items()
            }
            return block(xs, modulations, rope, attend, only=math.prod(grids[0]) * place.is_last)

        (x,) = (yield from self.blocks.in_turns(start(), through, step.hooks))[PICTURE]
        scale, shift = mx.split(self.norm_out(_time(self.time_in, step.sigma)).squeeze(0), 2)
        return from_patches(self.proj_out(modulated(x, scale, shift)), step.latent.shape)

    def _text(self, text: Floats) -> mx.array:
        return self.txt_in(self.txt_norm(self.runtime.array(text)))

    def _embed(self, latent: Floats) -> mx.array:
        return self.img_in(to_patches(latent, self.runtime))


def _time(embedding: TimeEmbedding, sigma: float) -> mx.array:
    return silu(embedding(float(np.float32(sigma) * 1000)))


def _rope(lengths: Sequence[int], grids: Sequence[tuple[int, int]]) -> Rope:
    """Pictures are centred, and counted along the first axis. Each text runs along all three, from past the largest."""
    start = max(map(max, grids)) // 2
    texts = (np.arange(start, start + length).repeat(3).reshape(-1, 3) for length in lengths)
    pictures = (
        grid(number, rows, columns) - (0, rows - rows // 2, columns - columns // 2)
        for number, (rows, columns) in enumerate(grids)
    )
    return axial_rope(np.concatenate([*texts, *pictures]), ROPE_AXES, ROPE_THETA)
