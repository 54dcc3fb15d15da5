"""The Qwen decoder and the Qwen3-VL vision tower, and the text encoder files made of them."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ..errors import QwenBridgeError
from .architecture import HEAD_WIDTH, Architecture, Shapes, cache_values, count_blocks, linear, norms, stack, under
from .checkpoint import Checkpoint
from .config import Config
from .source import Shape

QWEN3_THETA = 1e6
QWEN3_VL_THETA = 5e6
_SMALL_TOWER_DEEPSTACK = {24: (5, 11, 17)}  # by depth: Qwen3-VL 2B and 4B
# Up to the 4B models, the embeddings double as the output head. The wider ones have a head of their own.
WIDEST_TIED = 2560


@dataclass(frozen=True)
class Decoder:
    width: int = 4096
    mlp_width: int = 12288
    depth: int = 36
    heads: int = 32
    key_heads: int = 8
    head_width: int = HEAD_WIDTH
    vocabulary: int = 151936
    theta: float = QWEN3_VL_THETA
    rope_sections: tuple[int, ...] = (24, 20, 20)  # frequencies given to the time, row and column axes
    eps: float = 1e-6
    # Where Qwen2.5 differs.
    axes_take_turns: bool = True  # among the frequencies. Otherwise each has one run of them
    has_head_norms: bool = True  # of queries and keys
    has_biases: bool = False  # in queries, keys and values

    @classmethod
    def from_shapes(cls, shapes: Shapes, prefix: str, config: Config, is_vl: bool = True) -> "Decoder":
        (head_width,) = shapes[f"{prefix}.layers.0.self_attn.q_norm.weight"]
        plain = cls(head_width=head_width, theta=QWEN3_THETA).sized_as(shapes, prefix)
        if not (is_vl or config.own):  # a Qwen3-VL's config.json in a shared folder says nothing about plain Qwen3
            return plain
        return replace(plain, theta=QWEN3_VL_THETA if is_vl else QWEN3_THETA).set_as(config)

    def sized_as(self, shapes: Shapes, prefix: str) -> "Decoder":
        layer = f"{prefix}.layers.0"
        mlp_width, width = shapes[f"{layer}.mlp.gate_proj.weight"]
        return replace(
            self,
            width=width,
            mlp_width=mlp_width,
            depth=count_blocks(shapes, f"{prefix}.layers"),
            heads=shapes[f"{layer}.self_attn.q_proj.weight"][0] // self.head_width,
            key_heads=shapes[f"{layer}.self_attn.k_proj.weight"][0] // self.head_width,
            vocabulary=shapes[f"{prefix}.embed_tokens.weight"][0],
        )

    def set_as(self, config: Config) -> "Decoder":
        text = config.section("text_config", self.width).within("rope_parameters", "rope_scaling")
        return replace(
            self,
            theta=text.number("rope_theta", self.theta),
            rope_sections=text.counts("mrope_section", self.rope_sections, length=3),
            eps=text.number("rms_norm_eps", self.eps),
        )

    def config(self) -> dict[str, Any]:
        """The dimensions that vary among released models, as transformers' and ComfyUI's configurations name them."""
        return {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
        }

    def cache_values(self, tokens: int) -> int:
        """How many numbers the key-value cache of all layers holds."""
        return cache_values(self.depth, self.key_heads * self.head_width, tokens)

    def shapes(self, final_norm: bool = True) -> dict[str, Shape]:
        queries, keys = self.heads * self.head_width, self.key_heads * self.head_width
        layer = (
            linear("self_attn.q_proj", queries, self.width, self.has_biases)
            | linear("self_attn.k_proj", keys, self.width, self.has_biases)
            | linear("self_attn.v_proj", keys, self.width, self.has_biases)
            | linear("self_attn.o_proj", self.width, queries)
            | (norms(self.head_width, "self_attn.q_norm", "self_attn.k_norm") if self.has_head_norms else {})
            | linear("mlp.gate_proj", self.mlp_width, self.width)
            | linear("mlp.up_proj", self.mlp_width, self.width)
            | linear("mlp.down_proj", self.width, self.mlp_width)
            | norms(self.width, "input_layernorm", "post_attention_layernorm")
        )
        ends = linear("embed_tokens", self.vocabulary, self.width) | (norms(self.width, "norm") if final_norm else {})
        return ends | stack("layers", self.depth, layer)


@dataclass(frozen=True)
class Tower:
    width: int = 1152
    mlp_width: int = 4304
    depth: int = 27
    heads: int = 16
    patch: int = 16
    positions: int = 2304
    deepstack_blocks: tuple[int, ...] = (8, 16, 24)  # empty for a file without the deepstack mergers

    merge: ClassVar[int] = 2  # patches on each side of a token

    @classmethod
    def from_shapes(cls, shapes: Shapes, prefix: str, config: Config) -> "Tower | None":
        if not any(name.startswith(f"{prefix}.") for name in shapes):
            return None
        positions, width = shapes[f"{prefix}.pos_embed.weight"]
        vision, depth = config.section("vision_config", width), count_blocks(shapes, f"{prefix}.blocks")
        released = _SMALL_TOWER_DEEPSTACK.get(depth, cls.deepstack_blocks)
        mergers = count_blocks(shapes, f"{prefix}.deepstack_merger_list")
        return cls(
            width=width,
            mlp_width=shapes[f"{prefix}.blocks.0.mlp.linear_fc1.bias"][0],  # a quantised weight may be padded
            depth=depth,
            heads=vision.count("num_heads", cls.heads),
            patch=shapes[f"{prefix}.patch_embed.proj.weight"][-1],
            positions=positions,
            deepstack_blocks=vision.counts("deepstack_visual_indexes", released, mergers) if mergers else (),
        )

    @property
    def fault(self) -> str | None:
        """Where the released model's head count or deepstack blocks cannot be this tower's."""
        if self.heads > 0 and self.width % (4 * self.heads) == 0 and max(self.deepstack_blocks, default=0) < self.depth:
            return None
        return (
            f"has a vision tower of width {self.width} with {self.depth} blocks, which {self.heads} heads and the "
            f"deepstack blocks {list(self.deepstack_blocks)} do not fit. Put the model's own config.json beside it."
        )

    @property
    def settings(self) -> dict[str, Any]:
        return {"num_heads": self.heads, "deepstack_visual_indexes": self.deepstack_blocks}

    def shapes(self, output_width: int) -> dict[str, Shape]:
        merged = self.width * self.merge**2
        block = (
            norms(self.width, "norm1", "norm2", bias=True)
            | linear("attn.qkv", 3 * self.width, self.width, bias=True)
            | linear("attn.proj", self.width, self.width, bias=True)
            | linear("mlp.linear_fc1", self.mlp_width, self.width, bias=True)
            | linear("mlp.linear_fc2", self.width, self.mlp_width, bias=True)
        )
        merger = linear("linear_fc1", merged, merged, bias=True) | linear("linear_fc2", output_width, merged, bias=True)
        return (
            {
                "patch_embed.proj.weight": (self.width, 3, 2, self.patch, self.patch),
                "patch_embed.proj.bias": (self.width,),
            }
            | linear("pos_embed", self.positions, self.width)
            | stack("blocks", self.depth, block)
            | under("merger", merger | norms(self.width, "norm", bias=True))
            | stack("deepstack_merger_list", len(self.deepstack_blocks), merger | norms(merged, "norm", bias=True))
        )


def settings_of(decoder: Decoder, tower: Tower | None, model_type: str = "qwen3_vl") -> dict[str, Any]:
    """What the two `from_shapes` read from a config."""
    text = {"rope_theta": decoder.theta, "mrope_section": decoder.rope_sections, "rms_norm_eps": decoder.eps}
    return {"model_type": model_type, "text_config": text, "vision_config": tower.settings if tower else {}}


@dataclass(frozen=True)
class TextEncoder(Architecture):
    """Qwen3 or Qwen3-VL."""

    decoder: Decoder = field(default_factory=Decoder)
    tower: Tower | None = None
    has_final_norm: bool = True  # most families need neither this nor the head, but generation does
    has_head: bool = False
    lacks_tower: bool = False  # it is a VL model, but saved for text alone

    role = "text encoder"
    generation: ClassVar[str] = "Qwen3"
    signature = ("model.layers.0.self_attn.q_norm.weight", "model.layers.0.mlp.gate_proj.weight")
    released_depths: ClassVar = {2560: 36, 4096: 36}
    ignored_prefixes = ("rotary_emb.", "model.rotary_emb.", "model.visual.rotary_pos_emb.")
    renames: ClassVar[tuple[tuple[str, str], ...]] = (
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"^language_model\.(model\.)?", "model."),
        (r"^(?=(embed_tokens|layers|norm)\.)", "model."),
        (r"^vision_tower\.", "visual."),
    )
    other_names: ClassVar[dict[str, tuple[str, ...]]] = {
        "model.*": ("model.language_model.*",),
        "model.visual.*": ("visual.*",),
        "lm_head": ("model.lm_head",),
    }

    @property
    def width(self) -> int:
        return self.decoder.width

    @property
    def kind(self) -> str:
        return self.generation + "-VL" * bool(self.tower or self.lacks_tower)

    @property
    def can_generate(self) -> bool:
        return self.has_final_norm and (self.has_head or self.decoder.width <= WIDEST_TIED)

    @property
    def title(self) -> str:
        return f"a {self.kind} text encoder of width {self.decoder.width} with {self.decoder.depth} layers"

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "TextEncoder":
        tower = Tower.from_shapes(shapes, "model.visual", config)
        lacks_tower = tower is None and config.own.get("model_type") == "qwen3_vl"
        decoder = Decoder.from_shapes(shapes, "model", config, is_vl=tower is not None or lacks_tower)
        return cls(decoder, tower, "model.norm.weight" in shapes, "lm_head.weight" in shapes, lacks_tower)

    def shapes(self) -> dict[str, Shape]:
        return (
            under("model", self.decoder.shapes(self.has_final_norm))
            | (under("model.visual", self.tower.shapes(self.decoder.width)) if self.tower else {})
            | (linear("lm_head", self.decoder.vocabulary, self.decoder.width) if self.has_head else {})
        )

    @property
    def fault(self) -> str | None:
        return self.tower.fault if self.tower else None

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.decoder, self.tower, re.sub("[.-]", "_", self.kind.lower()))

    def is_resident(self, name: str) -> bool:
        return name.startswith("model.layers.")

    def layer_numbers(self, layers: tuple[int, ...]) -> list[int]:
        """A family's layers, all counted from 1."""
        return [layer if layer > 0 else self.decoder.depth + 1 + layer for layer in layers]


def without_tower(checkpoint: Checkpoint[TextEncoder]) -> Checkpoint[TextEncoder]:
    """A Qwen3-VL file as ComfyUI reads it where Qwen3 is due: its decoder alone, with Qwen3's rotary base."""
    encoder = checkpoint.architecture
    plain = replace(encoder, decoder=replace(encoder.decoder, theta=QWEN3_THETA), tower=None, lacks_tower=False)
    return replace(checkpoint, architecture=plain, tensors={name: checkpoint.tensors[name] for name in plain.shapes()})


def without_head(checkpoint: Checkpoint[TextEncoder]) -> Checkpoint[TextEncoder]:
    """For a file that lacks its last layers, from which a head would make nonsense."""
    plain = replace(checkpoint.architecture, has_final_norm=False, has_head=False)
    return replace(checkpoint, architecture=plain, tensors={name: checkpoint.tensors[name] for name in plain.shapes()})


def require_head(checkpoint: Checkpoint[TextEncoder]) -> None:
    if not checkpoint.architecture.can_generate:
        raise QwenBridgeError(
            f"{checkpoint.name} was saved without its output head, so it can encode prompts but not generate text. "
            "Use a file of the whole model, or a chat model in models/LLM."
        )


def require_tower(checkpoint: Checkpoint[TextEncoder]) -> None:
    if checkpoint.architecture.tower is None:
        raise QwenBridgeError(
            f"{checkpoint.name} has no vision tower, so it reads text but no images. For a GGUF file, put the model's "
            "mmproj file into the same folder. Otherwise use a file of the whole model."
        )
