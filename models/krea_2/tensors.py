"""Krea 2, Turbo and Raw."""

from dataclasses import dataclass
from typing import ClassVar

from ...checkpoints.architecture import HEAD_WIDTH, TIME_FEATURES, Denoiser, Shapes, count_blocks, linear, stack
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import KREA_2

PATCH_VALUES = KREA_2.token_values
ROPE_AXES = (32, 48, 48)
ROPE_THETA = 1000.0
TEXT_LAYERS = 12  # of the encoder's, side by side in each token
FUSION_DEPTH = 2
FUSION_STACKS = ("txtfusion.layerwise_blocks", "txtfusion.refiner_blocks")

_DIFFUSERS_STACKS = {"blocks": "transformer_blocks", "txtfusion": "text_fusion"}
_DIFFUSERS_BLOCK = {
    **{f"attn.w{part}": f"attn.to_{part}" for part in "qkv"},
    "attn.gate": "attn.to_gate",
    "attn.wo": "attn.to_out.0",
    **{f"mlp.{part}": f"ff.{part}" for part in ("gate", "up", "down")},
}
_DIFFUSERS_VECTORS = {
    r"norm1\.weight": "prenorm.scale",
    r"norm2\.weight": "postnorm.scale",
    r"attn\.norm_q\.weight": "attn.qknorm.qnorm.scale",
    r"attn\.norm_k\.weight": "attn.qknorm.knorm.scale",
    "scale_shift_table": "mod.lin",
}


def _block(width: int, mlp_width: int, key_width: int, head_width: int) -> dict[str, Shape]:
    return (
        dict.fromkeys(("prenorm.scale", "postnorm.scale"), (width,))
        | dict.fromkeys(("attn.qknorm.qnorm.scale", "attn.qknorm.knorm.scale"), (head_width,))
        | linear("attn.wq", width, width)
        | linear("attn.wk", key_width, width)
        | linear("attn.wv", key_width, width)
        | linear("attn.gate", width, width)
        | linear("attn.wo", width, width)
        | linear("mlp.gate", mlp_width, width)
        | linear("mlp.up", mlp_width, width)
        | linear("mlp.down", width, mlp_width)
    )


@dataclass(frozen=True)
class Krea2(Denoiser):
    width: int = 6144
    mlp_width: int = 16384
    depth: int = 28
    key_heads: int = 12
    text_width: int = TEXT_LAYERS * 2560
    fusion_mlp_width: int = 6912
    fusion_head_width: int = HEAD_WIDTH

    family = KREA_2
    signature = ("txtfusion.projector.weight", "first.weight")
    norm_ending = "scale"
    other_names: ClassVar = {
        "first": ("img_in",),
        "tmlp.0": ("time_embed.linear_1",),
        "tmlp.2": ("time_embed.linear_2",),
        "tproj.1": ("time_mod_proj",),
        "txtmlp.1": ("txt_in.linear_1",),
        "txtmlp.3": ("txt_in.linear_2",),
        "txtfusion.projector": ("text_fusion.projector",),
        "last.linear": ("final_layer.linear",),
        **{
            f"{ours}.*.{module}": (f"{theirs}.*.{other}",)
            for ours, theirs in _DIFFUSERS_STACKS.items()
            for module, other in _DIFFUSERS_BLOCK.items()
        },
    }
    renames = (
        # diffusers' vectors, whose endings differ too
        *(
            (rf"^{theirs}\.(.*)\.{other}$", rf"{ours}.\1.{name}")
            for ours, theirs in _DIFFUSERS_STACKS.items()
            for other, name in _DIFFUSERS_VECTORS.items()
        ),
        (r"^txt_in\.norm\.weight", "txtmlp.0.scale"),
        (r"^txtmlp\.norm\.", "txtmlp.0."),  # mflux's
        (r"^final_layer\.norm\.weight", "last.norm.scale"),
        (r"^final_layer\.scale_shift_table", "last.modulation.lin"),
    )
    aliases: ClassVar = {  # mflux's
        "tmlp.linear_in": "tmlp.0",
        "tmlp.linear_out": "tmlp.2",
        "tproj.linear": "tproj.1",
        "txtmlp.linear_in": "txtmlp.1",
        "txtmlp.linear_out": "txtmlp.3",
    }
    ignored_prefixes = ("last.up.", "last.down.")
    released_depths: ClassVar = {6144: 32}

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "Krea2":
        (width,), fusion = shapes["last.norm.scale"], f"{FUSION_STACKS[0]}.0"
        return cls(
            width=width,
            mlp_width=shapes["blocks.0.mlp.up.weight"][0],
            depth=count_blocks(shapes, "blocks"),
            key_heads=shapes["blocks.0.attn.wk.weight"][0] // HEAD_WIDTH,
            text_width=TEXT_LAYERS * shapes["txtmlp.0.scale"][0],
            fusion_mlp_width=shapes[f"{fusion}.mlp.up.weight"][0],
            fusion_head_width=shapes[f"{fusion}.attn.qknorm.qnorm.scale"][0],
        )

    @property
    def fusion_width(self) -> int:
        return self.text_width // TEXT_LAYERS

    @property
    def prompt_stacks(self) -> tuple[str, ...]:
        return FUSION_STACKS

    def shapes(self) -> dict[str, Shape]:
        width, fusion_width = self.width, self.fusion_width
        fusion = _block(fusion_width, self.fusion_mlp_width, fusion_width, self.fusion_head_width)
        block = {"mod.lin": (6 * width,)} | _block(width, self.mlp_width, self.key_heads * HEAD_WIDTH, HEAD_WIDTH)
        return (
            linear("first", width, PATCH_VALUES, bias=True)
            | linear("tmlp.0", width, TIME_FEATURES, bias=True)
            | linear("tmlp.2", width, width, bias=True)
            | linear("tproj.1", 6 * width, width, bias=True)
            | stack(FUSION_STACKS[0], FUSION_DEPTH, fusion)
            | linear("txtfusion.projector", 1, TEXT_LAYERS)
            | stack(FUSION_STACKS[1], FUSION_DEPTH, fusion)
            | {"txtmlp.0.scale": (fusion_width,)}
            | linear("txtmlp.1", width, fusion_width, bias=True)
            | linear("txtmlp.3", width, width, bias=True)
            | stack("blocks", self.depth, block)
            | {"last.norm.scale": (width,), "last.modulation.lin": (2, width)}
            | linear("last.linear", PATCH_VALUES, width, bias=True)
        )

    def cached_values(self, text_tokens: int, reference_tokens: int) -> int:
        return (text_tokens + reference_tokens) * self.width


ARCHITECTURE = Krea2
SMALL = (Krea2(width=256, mlp_width=384, depth=2, key_heads=1, text_width=TEXT_LAYERS * 128, fusion_mlp_width=128),)
