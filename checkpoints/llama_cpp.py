"""A Qwen model as llama.cpp stores it: its names, its settings, and the vision tower in a second file."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import QwenBridgeError
from .architecture import count_blocks
from .gguf_file import GGUF_SUFFIX, read_gguf
from .source import FileTensor, Source, UnknownFileError

# From llama.cpp's architectures to transformers'.
_MODEL_TYPES = {"qwen3": "qwen3", "qwen3vl": "qwen3_vl", "qwen2vl": "qwen2_5_vl"}

# Each part of a dotted name, and what transformers calls it.
_DECODER_WORDS = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "blk": "model.layers",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
}  # fmt: skip
_TOWER_WORDS = {
    "v": "model.visual", "patch_embd": "patch_embed.proj", "position_embd": "pos_embed", "blk": "blocks",
    "ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2", "post_ln": "merger.norm",
    "deepstack": "deepstack_merger_list", "fc1": "linear_fc1", "fc2": "linear_fc2",
}  # fmt: skip
_WINDOWED_TOWER_WORDS = _TOWER_WORDS | {
    "mm": "model.visual.merger.mlp", "post_ln": "merger.ln_q",
    "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
}  # fmt: skip
_DEEPSTACK = re.compile(r"v\.deepstack\.(\d{1,3})\.")  # numbered by the block that it follows


def is_tower_file(path: Path) -> bool:
    return path.suffix.lower() == GGUF_SUFFIX and "mmproj" in path.name.lower()


def tower_files(encoder: Path) -> list[Path]:
    return sorted(filter(is_tower_file, encoder.parent.iterdir()))


def as_transformers(source: Source) -> Source:
    """Under transformers' names, with its tower if that lies beside it. Any other GGUF source stays as it is."""
    if "v.patch_embd.weight" in source.tensors:
        raise UnknownFileError(source.path, "a vision tower, which is read with the text encoder that it lies beside")
    if "token_embd.weight" not in source.tensors:
        return source
    architecture = source.metadata.get("general.architecture", "unnamed")
    if architecture not in _MODEL_TYPES:
        raise UnknownFileError(source.path, f"a language model of llama.cpp's kind {architecture}")
    sections = _setting(source, f"{architecture}.rope.dimension_sections")
    text = {
        "rope_theta": _setting(source, f"{architecture}.rope.freq_base"),
        "rms_norm_eps": _setting(source, f"{architecture}.attention.layer_norm_rms_epsilon"),
        "mrope_section": sections[:3] if isinstance(sections, list) else sections,  # padded to four
    }
    config = {"model_type": _MODEL_TYPES[architecture], "text_config": text}
    decoder = replace(source, tensors=_renamed(source.tensors, _DECODER_WORDS), config=config)
    return _with_tower(decoder, _TOWERS[architecture]) if architecture in _TOWERS else decoder


class _Tower(NamedTuple):
    tensors: Mapping[str, FileTensor]
    settings: Mapping[str, Any]


def _with_tower(decoder: Source, read: Callable[[Source], _Tower | None]) -> Source:
    """Of the towers that fit the decoder, the one whose name is the most like its name."""
    width, towers, notes = decoder.tensors["model.embed_tokens.weight"].shape[-1], {}, []
    for path in tower_files(decoder.path):
        try:
            tower = read_gguf(path)
        except (QwenBridgeError, OSError) as error:  # it may be another model's, and text needs no tower
            notes.append(f"A vision tower was passed over: {error}")
            continue
        merger = tower.tensors.get("mm.2.weight")
        if merger is not None and merger.shape[0] == width and (found := read(tower)):
            towers[path.name] = found._replace(
                settings={**found.settings, "num_heads": _setting(tower, "clip.vision.attention.head_count")}
            )
    if not towers:
        return replace(decoder, notes=tuple(notes))
    name = max(towers, key=lambda each: SequenceMatcher(None, each.lower(), decoder.path.name.lower()).ratio())
    return replace(
        decoder,
        tensors={**decoder.tensors, **towers[name].tensors},
        config={**decoder.config, "vision_config": towers[name].settings},
        notes=(f"{decoder.path.name} sees images through {name}.",),
    )


def _deepstack_tower(tower: Source) -> _Tower | None:
    """Qwen3.5's towers have the same projector type and widths. Only their lack of deepstack mergers tells them."""
    blocks = sorted({int(found[1]) for found in map(_DEEPSTACK.match, tower.tensors) if found})
    if tower.metadata.get("clip.projector_type") != "qwen3vl_merger" or not blocks:
        return None

    def numbered(name: str) -> str:
        name = name.replace("mm.0.", "v.merger.fc1.").replace("mm.2.", "v.merger.fc2.")
        return _DEEPSTACK.sub(lambda found: f"v.deepstack.{blocks.index(int(found[1]))}.", name)

    tensors = _renamed({numbered(name): tensor for name, tensor in tower.tensors.items()}, _TOWER_WORDS)
    return _Tower(tensors, {"deepstack_visual_indexes": blocks})


def _windowed_tower(tower: Source) -> _Tower | None:
    if tower.metadata.get("clip.projector_type") != "qwen2.5vl_merger":
        return None
    period, depth = _setting(tower, "clip.vision.n_wa_pattern"), count_blocks(tower.tensors, "v.blk")
    full_blocks = list(range(period - 1, depth, period)) if isinstance(period, int) and period > 0 else period
    return _Tower(_renamed(tower.tensors, _WINDOWED_TOWER_WORDS), {"fullatt_block_indexes": full_blocks})


_TOWERS = {"qwen3vl": _deepstack_tower, "qwen2vl": _windowed_tower}


def _renamed(tensors: Mapping[str, FileTensor], words: Mapping[str, str]) -> dict[str, FileTensor]:
    def renamed(name: str) -> str:
        parts = name.replace("patch_embd.weight.1", "patch_embd.second_frame").split(".")
        return ".".join(words.get(word, word) for word in parts)

    return {renamed(name): replace(tensor, name=renamed(name)) for name, tensor in tensors.items()}


def _setting(source: Source, key: str) -> Any:
    """None if it is missing. Text is left for the reader of the config to refuse."""
    try:
        return json.loads(source.metadata.get(key, "null"))
    except (ValueError, RecursionError):
        return source.metadata[key]
