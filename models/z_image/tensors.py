"""Z-Image, Turbo and base."""

from dataclasses import dataclass
from typing import ClassVar

from ...checkpoints.architecture import HEAD_WIDTH, TIME_FEATURES, Denoiser, Shapes, count_blocks, linear, norms, stack
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import Z_IMAGE

PATCH = 2
PATCH_VALUES = Z_IMAGE.latent_channels * PATCH**2
ROPE_AXES = (32, 48, 48)
ROPE_THETA = 256.0
TOKEN_MULTIPLE = 32  # caption and picture are each filled up to a multiple with learned pad tokens


def block_shapes(width: int, mlp_width: int, modulation_width: int) -> dict[str, Shape]:
    return (
        linear("attention.qkv", 3 * width, width)
        | linear("attention.out", width, width)
        | norms(HEAD_WIDTH, "attention.q_norm", "attention.k_norm")
        | linear("feed_forward.w1", mlp_width, width)
        | linear("feed_forward.w2", width, mlp_width)
        | linear("feed_forward.w3", mlp_width, width)
        | norms(width, "attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")
        | (linear("adaLN_modulation.0", 4 * width, modulation_width, bias=True) if modulation_width else {})
    )


@dataclass(frozen=True)
class ZImage(Denoiser):
    width: int = 3840
    mlp_width: int = 10240
    depth: int = 30
    refiner_depth: int = 2
    text_width: int = 2560
    time_width: int = 1024
    modulation_width: int = 256

    family = Z_IMAGE
    signature = ("cap_embedder.1.weight", "cap_pad_token", "x_embedder.weight", "final_layer.linear.weight")
    other_names: ClassVar = {
        "*.attention.qkv": ("*.attention.to_q", "*.attention.to_k", "*.attention.to_v"),
        "*.attention.out": ("*.attention.to_out.0",),
        "*.attention.q_norm": ("*.attention.norm_q",),
        "*.attention.k_norm": ("*.attention.norm_k",),
        "x_embedder": ("all_x_embedder.2-1",),
        "final_layer.*": ("all_final_layer.2-1.*",),
    }
    renames = (  # mflux's
        (r"^t_embedder\.linear1", "t_embedder.mlp.0"),
        (r"^t_embedder\.linear2", "t_embedder.mlp.2"),
        (r"(final_layer.*adaLN_modulation)\.0", r"\1.1"),
    )
    released_depths: ClassVar = {3840: 34}
    ignored_prefixes = ("norm_final.",)
    lookalikes = ((("cap_embedder.", "siglip_embedder."), "Z-Image Omni, not Z-Image Turbo or base"),)

    @property
    def prompt_stacks(self) -> tuple[str, ...]:
        return ("context_refiner",)

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "ZImage":
        width, text_width = shapes["cap_embedder.1.weight"]
        modulation_width, time_width = shapes["t_embedder.mlp.2.weight"]
        return cls(
            width=width,
            mlp_width=shapes["layers.0.feed_forward.w1.weight"][0],
            depth=count_blocks(shapes, "layers"),
            refiner_depth=count_blocks(shapes, "noise_refiner"),
            text_width=text_width,
            time_width=time_width,
            modulation_width=modulation_width,
        )

    def shapes(self) -> dict[str, Shape]:
        block, modulated = (block_shapes(self.width, self.mlp_width, each) for each in (0, self.modulation_width))
        return (
            {"x_pad_token": (1, self.width), "cap_pad_token": (1, self.width)}
            | linear("x_embedder", self.width, PATCH_VALUES, bias=True)
            | norms(self.text_width, "cap_embedder.0")
            | linear("cap_embedder.1", self.width, self.text_width, bias=True)
            | linear("t_embedder.mlp.0", self.time_width, TIME_FEATURES, bias=True)
            | linear("t_embedder.mlp.2", self.modulation_width, self.time_width, bias=True)
            | stack("context_refiner", self.refiner_depth, block)
            | stack("noise_refiner", self.refiner_depth, modulated)
            | stack("layers", self.depth, modulated)
            | linear("final_layer.adaLN_modulation.1", self.width, self.modulation_width, bias=True)
            | linear("final_layer.linear", PATCH_VALUES, self.width, bias=True)
        )


ARCHITECTURE = ZImage
SMALL = (ZImage(width=256, mlp_width=384, depth=2, refiner_depth=1, text_width=128, time_width=256),)
