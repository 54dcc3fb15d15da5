"""Qwen-Image 1.0 and 2512, and Qwen-Image-Edit, 2509 and 2511."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ...checkpoints.architecture import HEAD_WIDTH, TIME_FEATURES, Denoiser, Shapes, count_blocks, linear, norms, stack
from ...checkpoints.config import Config
from ...checkpoints.source import Shape, UnknownFileError
from ...families import CLEAN_REFERENCES, QWEN_IMAGE

ROPE_AXES = (16, 56, 56)
ROPE_THETA = 10000.0
BLOCKS = "transformer_blocks"
TEXT, PICTURE = "txt", "img"
# Of each stream's attention: queries, keys, values, output, and the norms of the first two.
ATTENTION = {
    TEXT: ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "norm_added_q", "norm_added_k"),
    PICTURE: ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k"),
}
MARKER = f"__{CLEAN_REFERENCES}__"  # an empty tensor, in ComfyUI's files of Edit-2511
SIGMAS_AT_ONCE = 50  # whose modulations are kept, at 4.4 MB each in bfloat16. No recipe has more


@dataclass(frozen=True)
class QwenImage(Denoiser):
    width: int = 3072
    mlp_width: int = 12288
    depth: int = 60
    text_width: int = 3584
    has_clean_references: bool = False  # it was trained with them at sigma 0

    family = QWEN_IMAGE
    signature = ("txt_norm.weight", "proj_out.weight", f"{BLOCKS}.0.img_mlp.net.2.weight")
    renames = (  # mflux's
        (r"_mod_linear\.", "_mod.1."),
        (r"_ff\.mlp_in\.", "_mlp.net.0.proj."),
        (r"_ff\.mlp_out\.", "_mlp.net.2."),
        (r"\.attn_to_out\.", ".to_out."),
    )
    ignored_prefixes = (MARKER, "pos_embed.")
    released_depths: ClassVar = {3072: 60}
    lookalikes = ((("time_text_embed.addition_t_embedding.",), "Qwen-Image-Layered, which QwenBridge does not run"),)

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "QwenImage":
        if shapes["proj_out.weight"][0] != cls.family.token_values:
            raise UnknownFileError(config.model_file, "built as Qwen-Image but for another latent, as Mage-Flow is")
        width, mlp_width = shapes[f"{BLOCKS}.0.img_mlp.net.2.weight"]
        is_clean = MARKER in shapes or config.of("QwenImageTransformer2DModel").values.get("zero_cond_t") is True
        return cls(width, mlp_width, count_blocks(shapes, BLOCKS), shapes["txt_norm.weight"][0], is_clean)

    @property
    def settings(self) -> dict[str, Any]:
        return {"zero_cond_t": True} if self.has_clean_references else {}

    def shapes(self) -> dict[str, Shape]:
        width, values = self.width, self.family.token_values
        block: dict[str, Shape] = {}
        for stream, names in ATTENTION.items():
            block |= linear(f"{stream}_mod.1", 6 * width, width, bias=True)
            for name in names[:4]:
                block |= linear(f"attn.{name}", width, width, bias=True)
            block |= norms(HEAD_WIDTH, *(f"attn.{name}" for name in names[4:]))
            block |= linear(f"{stream}_mlp.net.0.proj", self.mlp_width, width, bias=True)
            block |= linear(f"{stream}_mlp.net.2", width, self.mlp_width, bias=True)
        return (
            linear("img_in", width, values, bias=True)
            | norms(self.text_width, "txt_norm")
            | linear("txt_in", width, self.text_width, bias=True)
            | linear("time_text_embed.timestep_embedder.linear_1", width, TIME_FEATURES, bias=True)
            | linear("time_text_embed.timestep_embedder.linear_2", width, width, bias=True)
            | stack(BLOCKS, self.depth, block)
            | linear("norm_out.linear", 2 * width, width, bias=True)
            | linear("proj_out", values, width, bias=True)
        )

    def cached_values(self, text_tokens: int, reference_tokens: int) -> int:
        return (text_tokens + reference_tokens) * self.width

    @property
    def schedule_values(self) -> int:
        """The schedule's sigmas and one between them, each with 0 beside it."""
        return (SIGMAS_AT_ONCE + 3) * self.depth * len(ATTENTION) * 6 * self.width


ARCHITECTURE = QwenImage
SMALL = (QwenImage(width=256, mlp_width=384, depth=2, text_width=128),)
