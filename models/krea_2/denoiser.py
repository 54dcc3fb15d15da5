"""Krea 2: twelve of the encoder's layers are fused into one text, which passes one stack along with the picture."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from ...engine.guidance import guided
from ...engine.layers import (
    ALL_TOKENS,
    Attention,
    TimeEmbedding,
    add_gated_runs,
    attended,
    for_linears,
    gelu_tanh,
    heads,
    in_runs,
    swiglu,
)
from ...engine.memo import Memo
from ...engine.passes import Denoiser, Pass
from ...engine.patches import from_patches, to_patches, token_grid
from ...engine.rope import Rope, axial_rope, grid
from ...engine.runtime import Runtime, fused
from ...engine.scaled import HEADROOM, Scaled
from ...engine.step import Floats, Place, Step
from ...engine.weights import Weights
from .tensors import FUSION_DEPTH, FUSION_STACKS, ROPE_AXES, ROPE_THETA, TEXT_LAYERS

EPS = 1e-5

Runs = list[mx.array]  # of tokens. There are two where references have a time of their own


@fused
def _shifted(normed: mx.array, shift: mx.array, factor: mx.array, dtype: str) -> mx.array:
    return ((normed + shift) * factor).astype(getattr(mx, dtype))


@fused
def _gated(x: mx.array, gate: mx.array, gate_scale: mx.array) -> mx.array:
    return (x * mx.sigmoid(gate * gate_scale)).astype(x.dtype)


class Norm:
    """RMSNorm times 1 + its stored scale. A modulation's scale is folded into that, in float32."""

    def __init__(self, weights: Weights, module: str) -> None:
        self.stored, self.runtime = weights.tensor(f"{module}.scale"), weights.runtime

    def __call__(self, x: mx.array, scale: mx.array | None = None) -> mx.array:
        weight = self._weight if scale is None else self._weight * (1 + scale.astype(mx.float32))
        return mx.fast.rms_norm(x, weight.astype(x.dtype), EPS)

    def of_heads(self, x: Scaled) -> mx.array:
        return heads(x.normed(self._weight, EPS), len(self.stored))

    def modulated(self, xs: Runs, scales: Sequence[mx.array], shifts: Sequence[mx.array]) -> Scaled:
        """The runs as one input for products. The pass that adds the shift also brings it into float16's range."""
        precision = self.runtime.precision
        factor = HEADROOM if precision == "float16" else 1.0
        parts = [
            _shifted(self(x, scale), shift, mx.array(1 / factor), precision)
            for x, scale, shift in zip(xs, scales, shifts, strict=True)
        ]
        return Scaled(mx.concatenate(parts), factor)

    @property
    def _weight(self) -> mx.array:
        return 1 + self.stored.astype(mx.float32)


class Layers:
    """What the blocks of the text's fusion and of the main stack have in common."""

    def __init__(self, weights: Weights) -> None:
        self.runtime = weights.runtime
        self.prenorm, self.postnorm = Norm(weights, "prenorm"), Norm(weights, "postnorm")
        self.qnorm, self.knorm = Norm(weights, "attn.qknorm.qnorm"), Norm(weights, "attn.qknorm.knorm")
        self.wq, self.wk, self.wv, self.wo = (weights.linear(f"attn.w{name}") for name in "qkvo")
        self.attention_gate = weights.linear("attn.gate")
        self.gate, self.up, self.down = (weights.linear(f"mlp.{name}") for name in ("gate", "up", "down"))

    def attention(self, x: Scaled, attend: Attention, rope: Rope | None = None, queries: slice = ALL_TOKENS) -> Scaled:
        asking = x[queries]
        q, k = self.qnorm.of_heads(self.wq.scaled(asking)), self.knorm.of_heads(self.wk.scaled(x))
        if rope is not None:
            q, k = rope[queries](q), rope(k)
        mixed, gate = attended(attend, q, k, self.wv.scaled(x)), self.attention_gate.scaled(asking)
        return self.wo.scaled(Scaled(_gated(mixed.values, gate.values, gate.scale), mixed.factor))

    def mlp(self, x: Scaled) -> Scaled:
        return self.down.scaled(swiglu(self.gate.scaled(x), self.up.scaled(x), self.runtime))


class FusionBlock(Layers):
    def __call__(self, x: mx.array, attend: Attention) -> mx.array:
        x = self.attention(for_linears(self.prenorm(x), self.runtime), attend).added_to(x)
        return self.mlp(for_linears(self.postnorm(x), self.runtime)).added_to(x)


class Block(Layers):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.own_modulation = weights.tensor("mod.lin")

    def __call__(
        self, xs: Runs, times: Sequence[mx.array], rope: Rope, attend: Attention, queries: slice | None = None
    ) -> Runs:
        """`times` has all blocks' modulation for each run. `queries` are the only tokens wanted, in the first run."""
        modulations = [mx.split(time + self.own_modulation, 6) for time in times]
        scales, shifts, gates = ([each[index] for each in modulations] for index in range(3))
        change = self.attention(self.prenorm.modulated(xs, scales, shifts), attend, rope, queries or ALL_TOKENS)
        if queries:
            xs, gates, modulations = [xs[0][queries]], gates[:1], modulations[:1]
        xs = add_gated_runs(xs, gates, change)
        scales, shifts, gates = ([each[index] for each in modulations] for index in range(3, 6))
        return add_gated_runs(xs, gates, self.mlp(self.postnorm.modulated(xs, scales, shifts)))


class Model(Denoiser):
    def __init__(self, weights: Weights) -> None:
        self.runtime = weights.runtime
        self.first = weights.linear("first")
        self.tmlp, self.tproj = TimeEmbedding(weights, "tmlp.0", "tmlp.2", gelu_tanh), weights.linear("tproj.1")
        self.layerwise_blocks, self.refiner_blocks = (
            weights.blocks(name, FUSION_DEPTH, FusionBlock).loaded() for name in FUSION_STACKS
        )
        self.projector = weights.linear("txtfusion.projector")
        self.text_norm = Norm(weights, "txtmlp.0")
        self.text_in, self.text_out = weights.linear("txtmlp.1"), weights.linear("txtmlp.3")
        self.blocks = weights.blocks("blocks", weights.checkpoint.architecture.depth, Block).loaded()
        self.last_norm, self.last_linear = Norm(weights, "last.norm"), weights.linear("last.linear")
        self.last_modulation = weights.tensor("last.modulation.lin")
        self.memo = Memo()

    def forward(self, step: Step[Floats]) -> Pass[mx.array]:
        """The velocity, [16, H, W] as the latent is."""
        latent, references = step.latent, step.references
        grids = tuple(map(token_grid, (latent, *references)))
        lengths = list(map(len, step.prompts))
        (rows, columns), length = grids[0], sum(lengths)
        attend = guided(self.runtime.attend, step.guidance, lengths)
        rope = self.memo.get("rope", (length, grids), lambda: _rope(length, grids))
        texts = [self.memo.get("text", text, partial(self._text, text)) for text in step.prompts]
        embedded = self.memo.get("references", references, lambda: list(map(self._embed, references)))
        time = self.tmlp(float(np.float32(step.sigma) * 1000))
        is_split = step.clean_references and bool(references)
        times = [self.tproj(gelu_tanh(each))[0] for each in (time, self.tmlp(0))[: 1 + is_split]]

        def start() -> Runs:  # a function, so that no name holds an earlier state
            return in_runs([*texts, self._embed(latent)], embedded, step.clean_references)

        def through(block: Block, xs: Runs, place: Place) -> Runs:
            return block(xs, times, rope, attend, slice(length, length + rows * columns) if place.is_last else None)

        (x,) = yield from self.blocks.in_turns(start(), through, step.hooks)
        scale, shift = time + self.last_modulation
        return from_patches(self.last_linear(self.last_norm(x, scale) + shift), latent.shape)

    def _text(self, text: Floats) -> mx.array:
        """[T, 12 * the encoder's width] to [T, width]."""
        by_layer = text.reshape(len(text), TEXT_LAYERS, -1).swapaxes(0, 1)
        across_layers = _across_layers(self.runtime)
        x = self.layerwise_blocks.run(
            self.runtime.array(by_layer).flatten(0, 1), lambda block, x, _: block(x, across_layers)
        )
        x = self.projector(x.reshape(TEXT_LAYERS, -1).T).reshape(len(text), -1)
        x = self.refiner_blocks.run(x, lambda block, x, _: block(x, self.runtime.attend))
        return self.text_out(gelu_tanh(self.text_in(self.text_norm(x))))

    def _embed(self, latent: Floats) -> mx.array:
        return self.first(to_patches(latent, self.runtime))


def _across_layers(runtime: Runtime) -> Attention:
    """For rows that go layer by layer. Each token's heads count as further heads of one sequence of twelve."""

    def by_token(x: mx.array) -> mx.array:
        return heads(x.transpose(0, 2, 1, 3).reshape(TEXT_LAYERS, -1), x.shape[-1])

    return lambda q, k, v: runtime.attend(by_token(q), by_token(k), by_token(v)).reshape(q.shape[2], -1)


def _rope(text_length: int, grids: Sequence[tuple[int, int]]) -> Rope:
    """All text is at the origin. `grids` are the target's, then each reference's, counted along the first axis."""
    pictures = (grid(number, *each) for number, each in enumerate(grids))
    return axial_rope(np.concatenate([np.zeros((text_length, 3)), *pictures]), ROPE_AXES, ROPE_THETA)
