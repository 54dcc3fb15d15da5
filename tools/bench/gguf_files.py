"""GGUF files of real sizes, by the gguf package's writer."""

import json
import math
from pathlib import Path

import gguf
import numpy as np
from comfy_server import REPOSITORY

from qwenbridge.checkpoints.architecture import Architecture
from qwenbridge.checkpoints.qwen import TextEncoder
from qwenbridge.checkpoints.source import Shape

_WIDER = {"qkv": "Q5_K", "w2": "Q6_K", "v_proj": "Q6_K", "down_proj": "Q6_K"}  # than the rest of a Q4_K_M file


def write_q4_k_m(architecture: Architecture, path: Path) -> Path:
    """Its weights are zeros that take no disk space. An encoder has llama.cpp's names, and Qwen's vocabulary."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_encoder = isinstance(architecture, TextEncoder)
    writer, size = gguf.GGUFWriter(path, "qwen3" if is_encoder else "pig"), 0
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 100)
    if is_encoder:
        tokenizer = json.loads((REPOSITORY / "tokenizer_data" / "tokenizer.json").read_bytes())["model"]
        writer.add_token_list(list(tokenizer["vocab"]))
        writer.add_token_types([1] * len(tokenizer["vocab"]))
        writer.add_token_merges([" ".join(pair) if isinstance(pair, list) else pair for pair in tokenizer["merges"]])
    for name, shape in architecture.shapes().items():
        kind = gguf.GGMLQuantizationType[_type(name, shape)]
        stored = gguf.quants.quant_shape_to_byte_shape(shape, kind)
        own = names.get_name(name, [".weight"]) if is_encoder else name
        writer.add_tensor_info(str(own), stored, np.dtype(np.uint8), math.prod(stored), kind)
        size += writer.ggml_pad(math.prod(stored), writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(writer.ggml_pad(file.tell(), writer.data_alignment) + size)
    return path


def _type(name: str, shape: Shape) -> str:
    if len(shape) != 2:
        return "F32"
    return _WIDER.get(name.split(".")[-2], "Q4_K") if "layers." in name or "blocks." in name else "BF16"
