"""FLUX 3 klein, distilled and base."""

from dataclasses import dataclass
from typing import ClassVar

from ...checkpoints.architecture import HEAD_WIDTH, TIME_FEATURES, Denoiser, Shapes, count_blocks, linear, norms, stack
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import FLUX3_KLEIN

ROPE_AXES = (32, 32, 32, 32)
ROPE_THETA = 10000.0
ROPE_SCALE = 0.5  # of rows and columns

TEXT, PICTURE, REFERENCES = "txt", "image", "image_cond"  # the streams, as the weights name them
EARLY_STACKS = {
    REFERENCES: f"content_mode_blocks.{REFERENCES}",
    TEXT: "txt_mode_blocks",
    PICTURE: f"content_mode_blocks.{PICTURE}",
}

_DIFFUSERS_STACKS = {
    "content_mode_blocks": "mode_blocks",
    "txt_mode_blocks": "txt_mode_blocks",
    "single_blocks": "single_transformer_blocks",
}
_DIFFUSERS_BLOCK = {
    "qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "attn_out": ("attn.to_out.0",),
    "norm.query_norm": ("attn.norm_q",),
    "norm.key_norm": ("attn.norm_k",),
    "mlp_in": ("ff.linear_in",),
    "mlp_out": ("ff.linear_out",),
}


@dataclass(frozen=True)
class Flux3Klein(Denoiser):
    width: int = 3072
    mlp_width: int = 9216
    early_depth: int = 5
    joint_depth: int = 28
    text_width: int = 20480
    is_flow_map: bool = True  # the distilled variant, which is told the sigma that each step goes to

    family = FLUX3_KLEIN
    signature = ("emb_in.image.weight", "emb_in.image_cond.weight", "early_stream_modulations.txt.lin.weight")
    other_names: ClassVar = {
        "*.qkv": ("*.q_proj", "*.k_proj", "*.v_proj"),  # the authors'
        "emb_in.*": ("x_embedders.*",),
        "txt_in": ("context_embedder",),
        "time_in.in_layer": ("timestep_embedder.linear_1",),
        "time_in.out_layer": ("timestep_embedder.linear_2",),
        "ref_time_in.in_layer": ("target_timestep_embedder.linear_1",),
        "ref_time_in.out_layer": ("target_timestep_embedder.linear_2",),
        "early_stream_modulations.*.lin": ("early_stream_modulations.*.linear",),
        "single_stream_modulations.*.lin": ("single_stream_modulations.*.linear",),
        "final_layer.image.linear": ("proj_out",),
        **{
            f"{ours}.*.{module}": tuple(f"{theirs}.*.{part}" for part in parts)
            for ours, theirs in _DIFFUSERS_STACKS.items()
            for module, parts in _DIFFUSERS_BLOCK.items()
        },
    }
    swapped_names: ClassVar = {"final_layer.image.adaLN_modulation.1": "norm_out.linear"}
    renames = ((r"\.attn\.to_out\.weight", ".attn.to_out.0.weight"),)  # mflux's
    ignored_prefixes = ("repa_projectors.",)  # for training
    released_depths: ClassVar = {3072: 43}

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "Flux3Klein":
        width, text_width = shapes["txt_in.weight"]
        return cls(
            width=width,
            mlp_width=shapes["single_blocks.0.mlp_out.weight"][1],
            early_depth=max(count_blocks(shapes, name) for name in EARLY_STACKS.values()),
            joint_depth=count_blocks(shapes, "single_blocks"),
            text_width=text_width,
            is_flow_map=any(name.startswith("ref_time_in.") for name in shapes),
        )

    def shapes(self) -> dict[str, Shape]:
        width, channels = self.width, self.family.latent_channels
        block = (
            linear("qkv", 3 * width, width)
            | norms(HEAD_WIDTH, "norm.query_norm", "norm.key_norm")
            | linear("attn_out", width, width)
            | linear("mlp_in", 2 * self.mlp_width, width)
            | linear("mlp_out", width, self.mlp_width)
        )
        shapes = (
            linear(f"emb_in.{PICTURE}", width, channels)
            | linear(f"emb_in.{REFERENCES}", width, channels)
            | linear("txt_in", width, self.text_width)
        )
        for name in ("time_in", "ref_time_in")[: 1 + self.is_flow_map]:
            shapes |= linear(f"{name}.in_layer", width, TIME_FEATURES) | linear(f"{name}.out_layer", width, width)
        for stream, name in EARLY_STACKS.items():
            shapes |= (
                linear(f"early_stream_modulations.{stream}.lin", 3 * width, width)
                | linear(f"single_stream_modulations.{stream}.lin", 3 * width, width)
                | stack(name, self.early_depth, block)
            )
        return (
            shapes
            | stack("single_blocks", self.joint_depth, block)
            | linear("final_layer.image.adaLN_modulation.1", 2 * width, width)
            | linear("final_layer.image.linear", channels, width)
        )

    @property
    def prompt_stacks(self) -> tuple[str, ...]:
        return (EARLY_STACKS[REFERENCES],) if self.is_flow_map else (EARLY_STACKS[REFERENCES], EARLY_STACKS[TEXT])

    def cached_values(self, text_tokens: int, reference_tokens: int) -> int:
        """Text and references after their early blocks. A flow map keeps them as they go in, too."""
        return (1 + self.is_flow_map) * (text_tokens + reference_tokens) * self.width


ARCHITECTURE = Flux3Klein
SMALL = (Flux3Klein(width=256, mlp_width=384, early_depth=1, joint_depth=2, text_width=256),)
