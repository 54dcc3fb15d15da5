"""The decoder of Qwen3 and Qwen2.5: a text encoder, a chat model, and the backbone of a denoiser that reads ids."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..checkpoints import qwen
from ..families import IMAGE_PAD_ID
from .layers import (
    ALL_TOKENS,
    Attention,
    KeysValues,
    attended,
    for_linears,
    head_norm,
    heads,
    keys_values,
    rms_norm,
    swiglu,
)
from .rope import Rope, frequencies_float32
from .scaled import Scaled
from .step import Ids
from .weights import Weights


class DecoderLayer:
    def __init__(self, weights: Weights, dimensions: qwen.Decoder) -> None:
        self.runtime = weights.runtime
        self.input_layernorm = rms_norm(weights, "input_layernorm", dimensions.eps)
        self.q_proj = weights.linear("self_attn.q_proj")
        self.k_proj = weights.linear("self_attn.k_proj")
        self.v_proj = weights.linear("self_attn.v_proj")
        self.o_proj = weights.linear("self_attn.o_proj")
        self.q_norm, self.k_norm = (
            head_norm(weights, f"self_attn.{name}", dimensions.eps)
            if dimensions.has_head_norms
            else lambda x: heads(x.array(weights.runtime.dtype), dimensions.head_width)
            for name in ("q_norm", "k_norm")
        )
        self.post_attention_layernorm = rms_norm(weights, "post_attention_layernorm", dimensions.eps)
        self.gate_proj = weights.linear("mlp.gate_proj")
        self.up_proj = weights.linear("mlp.up_proj")
        self.down_proj = weights.linear("mlp.down_proj")

    def keys_values(self, x: mx.array, rope: Rope) -> KeysValues:
        return keys_values(*self._project(for_linears(self.input_layernorm(x), self.runtime), rope))

    def __call__(
        self, x: mx.array, rope: Rope, attention: Attention, queries: slice = ALL_TOKENS, keys: slice = ALL_TOKENS
    ) -> mx.array:
        """The output for the tokens `queries` of `x` [T, width], which attend to the tokens `keys`."""
        normed = for_linears(self.input_layernorm(x), self.runtime)
        q = rope[queries](self.q_norm(self.q_proj.scaled(normed[queries])))
        x = self.o_proj.scaled(attended(attention, q, *self._project(normed[keys], rope[keys]))).added_to(x[queries])
        normed = for_linears(self.post_attention_layernorm(x), self.runtime)
        hidden = swiglu(self.gate_proj.scaled(normed), self.up_proj.scaled(normed), self.runtime)
        return self.down_proj.scaled(hidden).added_to(x)

    def _project(self, normed: Scaled, rope: Rope) -> tuple[mx.array, Scaled]:
        return rope(self.k_norm(self.k_proj.scaled(normed))), self.v_proj.scaled(normed)


@dataclass(frozen=True)
class Embedded:
    """A prompt's embeddings, and what the vision tower adds to them after the first layers."""

    embeddings: mx.array  # [T, width]
    image_tokens: mx.array | None = None  # their indices
    deepstack: Sequence[mx.array] = ()

    def with_deepstack(self, x: mx.array, layer: int) -> mx.array:
        return x.at[self.image_tokens].add(self.deepstack[layer]) if layer < len(self.deepstack) else x


class Decoder:
    """The layers and what they need. Each caller says what a layer does, since each keeps and skips other tokens."""

    def __init__(self, weights: Weights, dimensions: qwen.Decoder) -> None:
        self.weights = weights
        self.dimensions = dimensions
        self.layers = weights.blocks("layers", dimensions.depth, lambda layer: DecoderLayer(layer, dimensions))

    def embed(self, ids: Ids, vision: Sequence[mx.array] = ()) -> Embedded:
        """`vision` is the tower's output: the embeddings for the <|image_pad|> ids, then the deepstack features."""
        embeddings = self.weights.rows("embed_tokens", ids)
        if not vision:
            return Embedded(embeddings)
        image_tokens = mx.array(np.flatnonzero(ids == IMAGE_PAD_ID))
        embeddings[image_tokens] = vision[0]
        return Embedded(embeddings, image_tokens, vision[1:])

    def rope(self, positions: Ids) -> Rope:
        """`positions` is [T, 3]: time, row and column, all equal for text. Each frequency follows one of the axes."""
        frequencies = frequencies_float32(self.dimensions.head_width, self.dimensions.theta)
        axes, sections = np.zeros(len(frequencies), dtype=int), self.dimensions.rope_sections
        for axis in (1, 2):
            in_turns, in_a_run = slice(axis, 3 * sections[axis], 3), slice(sum(sections[:axis]), None)
            axes[in_turns if self.dimensions.axes_take_turns else in_a_run] = axis
        return Rope.of(positions[:, axes].astype(np.float32) * frequencies, adjacent=False)
