"""Qwen2.5-VL: the decoder of `qwen.py` with other settings, and a vision tower that attends in windows."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from .architecture import Shapes, count_blocks, linear, norms, stack
from .config import Config
from .qwen import Decoder, TextEncoder, Tower
from .source import Shape

DECODER = Decoder(
    width=3584,
    mlp_width=18944,
    depth=28,
    heads=28,
    key_heads=4,
    vocabulary=152064,
    theta=1e6,
    rope_sections=(16, 24, 24),
    axes_take_turns=False,
    has_head_norms=False,
    has_biases=True,
)


@dataclass(frozen=True)
class WindowedTower(Tower):
    width: int = 1280
    mlp_width: int = 3420
    depth: int = 32
    patch: int = 14
    positions: int = 0
    deepstack_blocks: tuple[int, ...] = ()
    window: int = 112  # pixels on each side
    full_blocks: tuple[int, ...] = (7, 15, 23, 31)  # those that attend across the whole image

    @classmethod
    def from_shapes(cls, shapes: Shapes, prefix: str, config: Config) -> "WindowedTower | None":
        if not any(name.startswith(f"{prefix}.") for name in shapes):
            return None
        (width,) = shapes[f"{prefix}.merger.ln_q.weight"]
        vision = config.section("vision_config", width)
        return cls(
            width=width,
            mlp_width=shapes[f"{prefix}.blocks.0.mlp.up_proj.bias"][0],
            depth=count_blocks(shapes, f"{prefix}.blocks"),
            heads=vision.count("num_heads", cls.heads),
            window=vision.count("window_size", cls.window),
            full_blocks=vision.counts("fullatt_block_indexes", cls.full_blocks),
        )

    @property
    def fault(self) -> str | None:
        if self.width % (4 * self.heads) == 0 and self.window % (self.merge * self.patch) == 0:
            return None
        return (
            f"has a vision tower of width {self.width}, which {self.heads} heads and windows of {self.window} pixels "
            "do not fit. Put the model's own config.json beside it."
        )

    @property
    def settings(self) -> dict[str, Any]:
        return {"num_heads": self.heads, "window_size": self.window, "fullatt_block_indexes": self.full_blocks}

    def shapes(self, output_width: int) -> dict[str, Shape]:
        merged = self.width * self.merge**2
        block = (
            norms(self.width, "norm1", "norm2")
            | linear("attn.qkv", 3 * self.width, self.width, bias=True)
            | linear("attn.proj", self.width, self.width, bias=True)
            | linear("mlp.gate_proj", self.mlp_width, self.width, bias=True)
            | linear("mlp.up_proj", self.mlp_width, self.width, bias=True)
            | linear("mlp.down_proj", self.width, self.mlp_width, bias=True)
        )
        return (
            {"patch_embed.proj.weight": (self.width, 3, 2, self.patch, self.patch)}
            | stack("blocks", self.depth, block)
            | norms(self.width, "merger.ln_q")
            | linear("merger.mlp.0", merged, merged, bias=True)
            | linear("merger.mlp.2", output_width, merged, bias=True)
        )


@dataclass(frozen=True)
class Qwen25Encoder(TextEncoder):
    decoder: Decoder = DECODER
    tower: Tower | None = field(default_factory=WindowedTower)

    generation = "Qwen2.5"
    signature = ("model.layers.0.self_attn.k_proj.bias", "model.layers.0.mlp.gate_proj.weight")
    released_depths: ClassVar = {DECODER.width: DECODER.depth}
    renames: ClassVar = (
        (r"^encoder\.", "model."),  # mflux's, down to the tables of frequencies that nobody reads
        (r"merger\.mlp_0\.", "merger.mlp.0."),
        (r"merger\.mlp_1\.", "merger.mlp.2."),
        (r"^model\.layers\.\d+\.self_attn\.(?=rotary_emb)", ""),
        *TextEncoder.renames,
    )
    other_names: ClassVar = {
        "model.visual.blocks.*.attn.qkv": tuple(f"model.visual.blocks.*.attn_{part}" for part in "qkv"),  # llama.cpp's
        **TextEncoder.other_names,
    }

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "Qwen25Encoder":
        config = config.of("qwen2_5_vl")
        tower = WindowedTower.from_shapes(shapes, "model.visual", config)
        lacks_tower = tower is None and str(config.values.get("model_type")).endswith("_vl")
        decoder = DECODER.sized_as(shapes, "model").set_as(config)
        return cls(decoder, tower, "model.norm.weight" in shapes, "lm_head.weight" in shapes, lacks_tower)
