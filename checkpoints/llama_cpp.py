"""A Qwen3 or Qwen3-VL model as llama.cpp stores it: its names, its settings, and the vision tower in a second file."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from ..errors import QwenBridgeError
from .gguf_file import GGUF_SUFFIX, read_gguf
from .source import FileTensor, Source, UnknownFileError

_MODEL_TYPES = {"qwen3": "qwen3", "qwen3vl": "qwen3_vl"}  # from llama.cpp's architectures to transformers'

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
    return _with_tower(decoder) if architecture == "qwen3vl" else decoder


def _with_tower(decoder: Source) -> Source:
    """Of the towers that fit the decoder, the one whose name is the most like its name."""
    width, towers, notes = decoder.tensors["model.embed_tokens.weight"].shape[-1], [], []
    for path in tower_files(decoder.path):
        try:
            tower = read_gguf(path)
        except (QwenBridgeError, OSError) as error:  # it may be another model's, and text needs no tower
            notes.append(f"A vision tower was passed over: {error}")
            continue
        if _fits(tower, width):
            towers.append(tower)
    if not towers:
        return replace(decoder, notes=tuple(notes))
    tower = max(
        towers, key=lambda each: SequenceMatcher(None, each.path.name.lower(), decoder.path.name.lower()).ratio()
    )
    blocks = sorted({int(found[1]) for found in map(_DEEPSTACK.match, tower.tensors) if found})

    def numbered(name: str) -> str:
        name = name.replace("mm.0.", "v.merger.fc1.").replace("mm.2.", "v.merger.fc2.")
        name = name.replace("patch_embd.weight.1", "patch_embd.second_frame")
        return _DEEPSTACK.sub(lambda found: f"v.deepstack.{blocks.index(int(found[1]))}.", name)

    tensors = _renamed({numbered(name): tensor for name, tensor in tower.tensors.items()}, _TOWER_WORDS)
    vision = {"num_heads": _setting(tower, "clip.vision.attention.head_count"), "deepstack_visual_indexes": blocks}
    return replace(
        decoder,
        tensors={**decoder.tensors, **tensors},
        config={**decoder.config, "vision_config": vision},
        notes=(f"{decoder.path.name} sees images through {tower.path.name}.",),
    )


def _fits(tower: Source, width: int) -> bool:
    """Qwen3.5's towers have the same projector type and widths. Only their lack of deepstack mergers tells them."""
    merger, projector = tower.tensors.get("mm.2.weight"), tower.metadata.get("clip.projector_type")
    is_qwen3_vl = projector == "qwen3vl_merger" and any(map(_DEEPSTACK.match, tower.tensors))
    return is_qwen3_vl and merger is not None and merger.shape[0] == width


def _renamed(tensors: Mapping[str, FileTensor], words: Mapping[str, str]) -> dict[str, FileTensor]:
    names = {".".join(words.get(word, word) for word in name.split(".")): each for name, each in tensors.items()}
    return {name: replace(tensor, name=name) for name, tensor in names.items()}


def _setting(source: Source, key: str) -> Any:
    """None if it is missing. Text is left for the reader of the config to refuse."""
    try:
        return json.loads(source.metadata.get(key, "null"))
    except (ValueError, RecursionError):
        return source.metadata[key]
