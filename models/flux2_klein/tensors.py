"""FLUX.2 klein: 4B and 9B, distilled, base and KV."""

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
from ...families import FLUX2_KLEIN

ROPE_AXES = (32, 32, 32, 32)
ROPE_THETA = 2000.0
REFERENCE_SPACING = 10  # reference k lies at 10 k on the first axis


@dataclass(frozen=True)
class Flux2Klein(Denoiser):
    width: int = 3072
    mlp_width: int = 9216
    double_depth: int = 5
    single_depth: int = 20
    text_width: int = 7680

    family = FLUX2_KLEIN
    signature = ("double_stream_modulation_img.lin.weight", "img_in.weight")
    other_names: ClassVar = {
        "img_in": ("x_embedder",),
        "txt_in": ("context_embedder",),
        "time_in.in_layer": ("time_guidance_embed.timestep_embedder.linear_1",),
        "time_in.out_layer": ("time_guidance_embed.timestep_embedder.linear_2",),
        "double_stream_modulation_*.lin": ("double_stream_modulation_*.linear",),
        "single_stream_modulation.lin": ("single_stream_modulation.linear",),
        "final_layer.linear": ("proj_out",),
        "double_blocks.*.img_attn.qkv": tuple(f"transformer_blocks.*.attn.to_{part}" for part in "qkv"),
        "double_blocks.*.txt_attn.qkv": tuple(f"transformer_blocks.*.attn.add_{part}_proj" for part in "qkv"),
        "double_blocks.*.img_attn.proj": ("transformer_blocks.*.attn.to_out.0",),
        "double_blocks.*.txt_attn.proj": ("transformer_blocks.*.attn.to_add_out",),
        "double_blocks.*.img_attn.norm.query_norm": ("transformer_blocks.*.attn.norm_q",),
        "double_blocks.*.img_attn.norm.key_norm": ("transformer_blocks.*.attn.norm_k",),
        "double_blocks.*.txt_attn.norm.query_norm": ("transformer_blocks.*.attn.norm_added_q",),
        "double_blocks.*.txt_attn.norm.key_norm": ("transformer_blocks.*.attn.norm_added_k",),
        "double_blocks.*.img_mlp.0": ("transformer_blocks.*.ff.linear_in",),
        "double_blocks.*.img_mlp.2": ("transformer_blocks.*.ff.linear_out",),
        "double_blocks.*.txt_mlp.0": ("transformer_blocks.*.ff_context.linear_in",),
        "double_blocks.*.txt_mlp.2": ("transformer_blocks.*.ff_context.linear_out",),
        "single_blocks.*.linear1": ("single_transformer_blocks.*.attn.to_qkv_mlp_proj",),
        "single_blocks.*.linear2": ("single_transformer_blocks.*.attn.to_out",),
        "single_blocks.*.norm.query_norm": ("single_transformer_blocks.*.attn.norm_q",),
        "single_blocks.*.norm.key_norm": ("single_transformer_blocks.*.attn.norm_k",),
    }
    swapped_names: ClassVar = {"final_layer.adaLN_modulation.1": "norm_out.linear"}
    renames = (  # mflux's
        (r"^time_guidance_embed\.linear", "time_guidance_embed.timestep_embedder.linear"),
        (r"^(transformer_blocks\.\d+\.attn\.to_out)\.weight", r"\1.0.weight"),
    )
    released_depths: ClassVar = {3072: 25, 4096: 32}
    lookalikes = tuple(
        (("double_stream_modulation_img.", guidance), "FLUX.2 dev, not klein")
        for guidance in ("guidance_in.", ".guidance_embedder.", ".guidance_linear")
    )

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "Flux2Klein":
        width, text_width = shapes["txt_in.weight"]
        return cls(
            width=width,
            mlp_width=shapes["double_blocks.0.img_mlp.2.weight"][1],
            double_depth=count_blocks(shapes, "double_blocks"),
            single_depth=count_blocks(shapes, "single_blocks"),
            text_width=text_width,
        )

    def shapes(self) -> dict[str, Shape]:
        width, channels = self.width, self.family.latent_channels
        double: dict[str, Shape] = {}
        for stream in ("img", "txt"):
            double |= (
                linear(f"{stream}_attn.qkv", 3 * width, width)
                | norms(HEAD_WIDTH, f"{stream}_attn.norm.query_norm", f"{stream}_attn.norm.key_norm")
                | linear(f"{stream}_attn.proj", width, width)
                | linear(f"{stream}_mlp.0", 2 * self.mlp_width, width)
                | linear(f"{stream}_mlp.2", width, self.mlp_width)
            )
        single = (
            linear("linear1", 3 * width + 2 * self.mlp_width, width)
            | linear("linear2", width, width + self.mlp_width)
            | norms(HEAD_WIDTH, "norm.query_norm", "norm.key_norm")
        )
        return (
            linear("img_in", width, channels)
            | linear("txt_in", width, self.text_width)
            | linear("time_in.in_layer", width, TIME_FEATURES)
            | linear("time_in.out_layer", width, width)
            | linear("double_stream_modulation_img.lin", 6 * width, width)
            | linear("double_stream_modulation_txt.lin", 6 * width, width)
            | linear("single_stream_modulation.lin", 3 * width, width)
            | stack("double_blocks", self.double_depth, double)
            | stack("single_blocks", self.single_depth, single)
            | linear("final_layer.adaLN_modulation.1", 2 * width, width)
            | linear("final_layer.linear", channels, width)
        )

    def cached_values(self, text_tokens: int, reference_tokens: int) -> int:
        return (text_tokens + reference_tokens) * self.width

    def reference_cache_values(self, reference_tokens: int) -> int:
        """The KV variant's keys and values, which all conditionings share."""
        return cache_values(self.double_depth + self.single_depth, self.width, reference_tokens)


ARCHITECTURE = Flux2Klein
SMALL = (Flux2Klein(width=256, mlp_width=384, double_depth=1, single_depth=2, text_width=384),)
