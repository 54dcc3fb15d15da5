"""Qwen-Image 2.1: a block-causal prefix of text and references at time 0, then the target, which sees it all."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...engine.guidance import blended
from ...engine.layers import (
    Attention,
    KeysValues,
    TimeEmbedding,
    add_gated,
    attended,
    attention_with_past,
    for_linears,
    gelu_tanh,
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
from ...engine.scaled import Scaled
from ...engine.step import Control, Floats, Guidance, Place, Step
from ...engine.weights import Weights
from .tensors import ROPE_AXES, ROPE_THETA

EPS = 1e-6


class Modulation(NamedTuple):
    """One for all blocks."""

    scale: mx.array
    gate: mx.array
    mlp_scale: mx.array
    mlp_gate: mx.array


class Prefix(NamedTuple):
    # For each block, computed when asked for: its own, and then those of each ControlNet's block that follows it.
    keys_values: Iterable[list[KeysValues]]
    next_position: int

    def computed(self) -> "Prefix":
        return Prefix(list(self.keys_values), self.next_position)


class Block:
    def __init__(self, weights: Weights) -> None:
        self.runtime = weights.runtime
        self.to_q, self.to_k, self.to_v = (weights.linear(f"attn.to_{name}") for name in "qkv")
        self.to_out = weights.linear("attn.to_out.0")
        self.norm_q, self.norm_k = head_norm(weights, "attn.norm_q", EPS), head_norm(weights, "attn.norm_k", EPS)
        self.gate_up, self.out = weights.linear("img_mlp.gate_up"), weights.linear("img_mlp.out")

    def project(self, x: mx.array, modulation: Modulation, rope: Rope) -> tuple[mx.array, mx.array, Scaled]:
        normed = for_linears(modulated(x, modulation.scale), self.runtime)
        q, k, v = (layer.scaled(normed) for layer in (self.to_q, self.to_k, self.to_v))
        return rope(self.norm_q(q)), rope(self.norm_k(k)), v

    def __call__(self, x: mx.array, modulation: Modulation, rope: Rope, attention: Attention) -> mx.array:
        x = add_gated(x, modulation.gate, self.to_out.scaled(attended(attention, *self.project(x, modulation, rope))))
        gate, up = self.gate_up.split(for_linears(modulated(x, modulation.mlp_scale), self.runtime), 2)
        return add_gated(x, modulation.mlp_gate, self.out.scaled(swiglu(gate, up, self.runtime)))


class Model(Denoiser):
    def __init__(self, weights: Weights) -> None:
        self.runtime = weights.runtime
        self.img_in = weights.linear("img_in")
        self.text_norm = weights.tensor("txt_in.text_norm.weight")  # stored as the scale minus 1
        self.text_in, self.text_out = weights.linear("txt_in.in_layer"), weights.linear("txt_in.out_layer")
        self.time_embed = TimeEmbedding(weights.at("time_text_embed.timestep_embedder"), "linear_1", "linear_2")
        self.modulation = weights.linear("modulation.1")
        self.blocks = weights.blocks("transformer_blocks", weights.checkpoint.architecture.depth, Block).loaded()
        self.norm_out, self.proj_out = weights.linear("norm_out.linear"), weights.linear("proj_out")
        self.memo = Memo()

    def forward(self, step: Step[Floats]) -> Pass[mx.array]:
        """The velocity, [64, H, W] as the latent is.

        Unless it is kept, the prefix passes each block just ahead of the target, and needs one block's memory.
        """
        latent, guidance = step.latent, step.guidance
        self.memo.forget_on_change("prefix", [(model.serial, strength) for model, _, strength in step.controls])
        prefix = self._prefix_of(step, step)
        place = (prefix.next_position, *latent.shape[1:])
        rope = self.memo.get("rope", place, lambda: self._rope(_centred_grid(*place)))
        time = silu(self.time_embed(self._rounded_time(step.sigma)))
        modulation = self._modulation(time)
        prefixes = iter(prefix.keys_values)
        pasts: list[KeysValues] = []
        negatives = None if guidance is None else self._beside(prefix, self._prefix_of(guidance.negative, step))

        def with_next_past() -> Attention:
            return attention_with_past(pasts.pop(0), self.runtime)

        def through(block: Block, x: mx.array, _: Place) -> mx.array:
            pasts.extend(next(prefixes))
            attention = with_next_past()
            if guidance and negatives:
                attention = _guided(attention, attention_with_past(next(negatives), self.runtime), guidance)
            return block(x, modulation, rope, attention)

        def through_control(block: Block, states: mx.array) -> mx.array:
            return block(states, modulation, rope, with_next_past())

        hooks = [
            model.of_target(self._embed(latent), hint, strength, len(self.blocks), through_control)
            for model, hint, strength in step.controls
        ]
        x = yield from self.blocks.in_turns(self._embed(latent), through, [*step.hooks, *hooks])
        return self.proj_out(modulated(x, self.norm_out(time)[0])).T.reshape(latent.shape)

    def _prefix_of(self, prompt: Step[Floats], step: Step[Floats]) -> Prefix:
        key = prompt.slots, prompt.text, prompt.references
        if step.keeps_prefix:
            return self.memo.get("prefix", key, lambda: self._prefix(*key, step.controls).computed(), lasting=True)
        self.memo.forget("prefix")
        return self._prefix(*key, step.controls)

    def _beside(self, positive: Prefix, negative: Prefix) -> Iterator[KeysValues]:
        """The target lies after the positive. The negative's keys are turned to be as far from it as from their own."""
        turn = self._rope(np.array([[positive.next_position - negative.next_position, 0, 0]]))
        return ((turn(k), v) for (k, v), *_ in negative.keys_values)

    def _rounded_time(self, sigma: float) -> float:
        """The authors round to the type of activations before dividing by 1000, and again after."""
        time = np.float32(sigma) * np.float32(1000)
        if self.runtime.dtype == mx.bfloat16:
            time = _bfloat16(_bfloat16(time) / np.float32(1000)) * np.float32(1000)
        return float(time)

    def _modulation(self, time: mx.array) -> Modulation:
        scale, gate, mlp_scale, mlp_gate = mx.split(self.modulation(time)[0], 4)
        return Modulation(scale, mx.tanh(gate), mlp_scale, mx.tanh(mlp_gate))

    def _embed(self, latent: Floats) -> mx.array:
        return self.img_in(self.runtime.array(latent).flatten(1).T)

    def _rope(self, positions: NDArray[np.int64]) -> Rope:
        return axial_rope(positions, ROPE_AXES, ROPE_THETA)

    def _prefix(
        self, slots: Sequence[int], text: Floats, references: Sequence[Floats], controls: Sequence[Control]
    ) -> Prefix:
        normed = mx.fast.rms_norm(mx.array(text), 1 + self.text_norm.astype(mx.float32), EPS)
        text_states = self.text_out(gelu_tanh(self.text_in(normed.astype(self.runtime.dtype))))

        runs: list[tuple[mx.array, bool]] = []  # hidden states, and whether they attend causally
        positions = []
        position = start = 0
        for slot, reference in zip((*slots, len(text)), (*references, None), strict=True):
            if slot > start:
                runs.append((text_states[start:slot], True))
                positions.append(np.arange(position, position + slot - start).repeat(3).reshape(-1, 3))
                position, start = position + slot - start, slot
            if reference is not None:
                runs.append((self._embed(reference), False))
                positions.append(_centred_grid(position, *reference.shape[1:]))
                position += max(reference.shape[1:])

        x, rope = mx.concatenate([states for states, _ in runs]), self._rope(np.concatenate(positions))
        attention = self._block_causal([(len(states), causal) for states, causal in runs])
        return Prefix(self._keys_values(x, rope, attention, controls), position)

    def _keys_values(
        self, x: mx.array, rope: Rope, attention: Attention, controls: Sequence[Control]
    ) -> Iterator[list[KeysValues]]:
        modulation = self._modulation(silu(self.time_embed(0)))
        of_controls: list[KeysValues] = []

        def through_control(block: Block, states: mx.array) -> mx.array:
            return block(states, modulation, rope, recording(of_controls, attention))

        def with_those_of_controls(own: KeysValues) -> list[KeysValues]:
            together = [own, *of_controls]
            of_controls.clear()
            self.runtime.evaluate(together)
            return together

        owns = keys_values_of(
            self.blocks,
            x,
            lambda block, x, attention, _: block(x, modulation, rope, attention),
            lambda block, x: keys_values(*block.project(x, modulation, rope)[1:]),
            attention,
            [model.of_prefix(x, strength, len(self.blocks), through_control) for model, _, strength in controls],
        )
        return map(with_those_of_controls, owns)

    def _block_causal(self, runs: Sequence[tuple[int, bool]]) -> Attention:
        """Each run attends to all before it and to itself. One call a run stands in for a T x T mask."""

        def attention(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
            out, end = [], 0
            for length, causal in runs:
                end += length
                out.append(self.runtime.attend(q[:, :, end - length : end], k[:, :, :end], v[:, :, :end], causal))
            return mx.concatenate(out)

        return attention


def _guided(towards: Attention, away: Attention, guidance: Guidance) -> Attention:
    return lambda q, k, v: blended(towards(q, k, v), away(q, k, v), guidance)


def _centred_grid(position: int, rows: int, columns: int) -> NDArray[np.int64]:
    return grid(position, rows, columns) - np.array([0, rows - rows // 2, columns - columns // 2])


def _bfloat16(value: np.float32) -> np.float32:
    """Round half to even, in numpy, where it costs no evaluation."""
    bits = int(value.view(np.uint32))
    return np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
