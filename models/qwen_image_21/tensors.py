"""Qwen-Image 2.1, base and Turbo."""

from dataclasses import dataclass
from typing import ClassVar

from ...checkpoints.architecture import (
    HEAD_WIDTH,
    TIME_FEATURES,
    Denoiser,
    Shapes,
    cache_values,
    count_blocks,
    linear,
    norms,
    stack,
)
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import QWEN_IMAGE_21

ROPE_AXES = (16, 56, 56)
ROPE_THETA = 10000.0


def block_shapes(width: int, mlp_width: int) -> dict[str, Shape]:
    return (
        {f"attn.{name}.weight": (width, width) for name in ("to_q", "to_k", "to_v", "to_out.0")}
        | norms(HEAD_WIDTH, "attn.norm_q", "attn.norm_k")
        | linear("img_mlp.gate_up", 2 * mlp_width, width)
        | linear("img_mlp.out", width, mlp_width)
    )


@dataclass(frozen=True)
class QwenImage21(Denoiser):
    width: int = 4096
    mlp_width: int = 12288
    depth: int = 32
    text_width: int = 4096

    family = QWEN_IMAGE_21
    signature = ("txt_in.text_norm.weight", "modulation.1.weight", "img_in.weight", "proj_out.weight")
    other_names: ClassVar = {"*.img_mlp.gate_up": ("*.img_mlp.gate_layer", "*.img_mlp.proj")}
    renames = ((r"^modulation\.layers\.", "modulation."),)  # mflux's
    released_depths: ClassVar = {4096: 32}
    lookalikes = (
        ((".linear_attn.",), "a Qwen3.5 language model, such as Qwen-Image 2.1's prompt rewriter, not a text encoder"),
    )

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "QwenImage21":
        width, mlp_width = shapes["transformer_blocks.0.img_mlp.out.weight"]
        return cls(width, mlp_width, count_blocks(shapes, "transformer_blocks"), shapes["txt_in.text_norm.weight"][0])

    def shapes(self) -> dict[str, Shape]:
        width, channels = self.width, self.family.latent_channels
        return (
            linear("img_in", width, channels)
            | norms(self.text_width, "txt_in.text_norm")
            | linear("txt_in.in_layer", width, self.text_width)
            | linear("txt_in.out_layer", width, width)
            | linear("time_text_embed.timestep_embedder.linear_1", width, TIME_FEATURES)
            | linear("time_text_embed.timestep_embedder.linear_2", width, width)
            | linear("modulation.1", 4 * width, width)
            | stack("transformer_blocks", self.depth, block_shapes(width, self.mlp_width))
            | linear("norm_out.linear", width, width)
            | linear("proj_out", channels, width)
        )

    def cached_values(self, text_tokens: int, reference_tokens: int) -> int:
        return cache_values(self.depth, self.width, text_tokens + reference_tokens)


ARCHITECTURE = QwenImage21
SMALL = (QwenImage21(width=256, mlp_width=384, depth=3, text_width=128),)
