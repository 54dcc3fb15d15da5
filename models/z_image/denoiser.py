"""Z-Image: caption and picture are refined apart, then pass one stack of blocks together."""

from functools import partial

import mlx.core as mx
import numpy as np

from ...engine.guidance import guided
from ...engine.layers import (
    ALL_TOKENS,
    Attention,
    TimeEmbedding,
    add_gated,
    attended,
    for_linears,
    head_norm,
    modulated,
    rms_norm,
    silu,
    swiglu,
)
from ...engine.memo import Memo
from ...engine.passes import Denoiser, Pass
from ...engine.rope import Rope, axial_rope, grid
from ...engine.scaled import Scaled
from ...engine.step import Floats, Place, Step
from ...engine.weights import Weights
from .tensors import PATCH, ROPE_AXES, ROPE_THETA, TOKEN_MULTIPLE

EPS = 1e-5


class Block:
    def __init__(self, weights: Weights) -> None:
        self.runtime = weights.runtime
        self.qkv, self.out = weights.linear("attention.qkv"), weights.linear("attention.out")
        self.q_norm, self.k_norm = (head_norm(weights, f"attention.{name}", EPS) for name in ("q_norm", "k_norm"))
        self.w1, self.w2, self.w3 = (weights.linear(f"feed_forward.{name}") for name in ("w1", "w2", "w3"))
        # Before and after attention, before and after the MLP: the order of the modulation's scales and gates.
        names = ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")
        self.norm_scales = [weights.tensor(f"{name}.weight") for name in names]
        self.modulation = weights.linear("adaLN_modulation.0") if "adaLN_modulation.0.weight" in weights else None

    def __call__(
        self,
        x: mx.array,
        rope: Rope,
        time: mx.array | None = None,
        queries: slice = ALL_TOKENS,
        attention: Attention | None = None,
    ) -> mx.array:
        scales = self.norm_scales
        if self.modulation is not None and time is not None:
            # Folded into the norms' weights, modulation costs no pass over the sequence.
            scale, gate, mlp_scale, mlp_gate = mx.split(self.modulation(time)[0], 4)
            factors = (1 + scale, mx.tanh(gate), 1 + mlp_scale, mx.tanh(mlp_gate))
            scales = [weight * factor for weight, factor in zip(scales, factors, strict=True)]

        q, k, v = self.qkv.split(for_linears(mx.fast.rms_norm(x, scales[0], EPS), self.runtime), 3)
        q_heads, k_heads = rope[queries](self.q_norm(q[queries])), rope(self.k_norm(k))
        mixed = attended(attention or self.runtime.attend, q_heads, k_heads, v)
        x = add_gated(x[queries], scales[1], Scaled(self.out.scaled(mixed).normed(None, EPS)))
        normed = for_linears(mx.fast.rms_norm(x, scales[2], EPS), self.runtime)
        hidden = swiglu(self.w1.scaled(normed), self.w3.scaled(normed), self.runtime)
        return add_gated(x, scales[3], Scaled(self.w2.scaled(hidden).normed(None, EPS)))


class Model(Denoiser):
    def __init__(self, weights: Weights) -> None:
        architecture = weights.checkpoint.architecture
        self.runtime = weights.runtime
        self.x_pad_token, self.cap_pad_token = weights.tensor("x_pad_token"), weights.tensor("cap_pad_token")
        self.x_embedder = weights.linear("x_embedder")
        self.cap_norm, self.cap_embedder = rms_norm(weights, "cap_embedder.0", EPS), weights.linear("cap_embedder.1")
        self.t_embedder = TimeEmbedding(weights, "t_embedder.mlp.0", "t_embedder.mlp.2")
        self.context_refiner = weights.blocks("context_refiner", architecture.refiner_depth, Block).loaded()
        self.noise_refiner = weights.blocks("noise_refiner", architecture.refiner_depth, Block).loaded()
        self.layers = weights.blocks("layers", architecture.depth, Block).loaded()
        self.final_modulation = weights.linear("final_layer.adaLN_modulation.1")
        self.final_linear = weights.linear("final_layer.linear")
        self.memo = Memo()

    def forward(self, step: Step[Floats]) -> Pass[mx.array]:
        """The velocity, [16, H, W] as the latent is."""
        latent, sigma = step.latent, step.sigma
        channels, height, width = latent.shape
        rows, columns = -(-height // PATCH), -(-width // PATCH)
        captions = [self.memo.get("caption", text, partial(self._caption, text)) for text in step.prompts]
        lengths = list(map(len, captions))
        start, end = sum(lengths), sum(lengths) + rows * columns
        rope = self.memo.get("rope", (*lengths, rows, columns), lambda: self._rope(lengths, rows, columns))
        time = self.t_embedder(float((1 - np.float32(sigma)) * 1000))
        steerings = [model.begin(hint, strength, rope[start:], time) for model, hint, strength in step.controls]

        # Positive and negative share the refined picture. The caption's length moves all its tokens alike, which
        # rotary attention cannot see, unless there are pad tokens: those stay at position 0.
        key = (latent, lengths[-1] if rows * columns % TOKEN_MULTIPLE else 0)
        refined = yield from self.noise_refiner.shared(
            self.memo,
            sigma,
            key,
            lambda: self._embed(latent),
            lambda block, x, _: block(x, rope[start:], time),
            [*step.hooks, *(each.of_refiner(self._embed(latent)) for each in steerings)],
        )
        attention = guided(self.runtime.attend, step.guidance, lengths)

        def through(block: Block, x: mx.array, place: Place) -> mx.array:
            return block(x, rope, time, slice(start, end) if place.is_last else ALL_TOKENS, attention)

        hooks = [*step.hooks, *(each.of_layers(refined, len(self.layers), start) for each in steerings)]
        x = yield from self.layers.in_turns(mx.concatenate([*captions, refined]), through, hooks)
        x = self.final_linear(modulated(x, self.final_modulation(silu(time))[0]))
        patches = x.reshape(rows, columns, PATCH, PATCH, channels).transpose(4, 0, 2, 1, 3)
        return -patches.reshape(channels, rows * PATCH, columns * PATCH)[:, :height, :width]

    def _caption(self, text: Floats) -> mx.array:
        x = _filled(self.cap_embedder(self.cap_norm(self.runtime.array(text))), self.cap_pad_token)
        rope = self._rope([len(x)], 0, 0)
        return self.context_refiner.run(x, lambda block, x, _: block(x, rope))

    def _embed(self, latent: Floats) -> mx.array:
        _, height, width = latent.shape
        even = np.pad(latent, ((0, 0), (0, -height % PATCH), (0, -width % PATCH)), mode="wrap")
        return _filled(self.x_embedder(patches_of(self.runtime.array(even))), self.x_pad_token)

    def _rope(self, lengths: list[int], rows: int, columns: int) -> Rope:
        """The last caption counts from 1, and the picture follows it. A negative one ends at the same place."""
        after = lengths[-1] + 1
        captions = [np.arange(after - length, after)[:, None] * np.array([1, 0, 0]) for length in lengths]
        pads = np.zeros((-(rows * columns) % TOKEN_MULTIPLE, 3))
        positions = np.concatenate([*captions, grid(after, rows, columns), pads])
        return axial_rope(positions, ROPE_AXES, ROPE_THETA)


def patches_of(x: mx.array) -> mx.array:
    """[C, H, W] with even sides to [T, values]."""
    patches = x.reshape(len(x), -1, PATCH, x.shape[2] // PATCH, PATCH)
    return patches.transpose(1, 3, 2, 4, 0).flatten(2).flatten(0, 1)


def _filled(x: mx.array, pad_token: mx.array) -> mx.array:
    return mx.concatenate([x, mx.repeat(pad_token, -len(x) % TOKEN_MULTIPLE, axis=0)])
