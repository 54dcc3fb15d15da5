"""From the file that a user chose to one source of weights, whatever the container and however many files it has."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import QwenBridgeError
from . import llama_cpp, quantized_file, shards
from .config import CONFIG_NAME
from .gguf_file import GGUF, GGUF_SUFFIX, MAGIC, read_gguf
from .qwen import QWEN3_VL_THETA
from .reading import Stamp, file_stamp
from .safetensors_file import read_safetensors
from .source import Source


def open_source(path: Path) -> Source:
    if path.is_dir():
        raise QwenBridgeError(f"{path} is a folder. Give the model's file in it, or the first of its shards.")
    files = shards.files_of(path)
    if files != [path]:
        shards.require_all(path, files)
    source = shards.joined(path, [_read(file) for file in files])
    if source.container == GGUF:
        return llama_cpp.as_transformers(source)
    if _is_vl_without_tower(source):
        source = replace(source, config={"model_type": "qwen3_vl"})
    return quantized_file.opened(source)


def checkpoint_stamp(path: Path) -> tuple[tuple[str, Stamp], ...]:
    """Changes whenever opening the file could give something else."""
    files = [path, path.with_name(CONFIG_NAME)]
    with suppress(QwenBridgeError, OSError):  # which opening it will raise again
        files += shards.files_of(path)
        files += llama_cpp.tower_files(path) if path.suffix.lower() == GGUF_SUFFIX else ()
    return tuple((file.name, file_stamp(file)) for file in dict.fromkeys(files) if file.is_file())


def _read(path: Path) -> Source:
    with path.open("rb") as file:
        is_gguf = file.read(len(MAGIC)) == MAGIC
    return read_gguf(path) if is_gguf else read_safetensors(path)


def _is_vl_without_tower(source: Source) -> bool:
    """A model for text alone has the same tensors. MLX's saves differ in their names or their rotary frequencies."""
    if "encoder.rotary_emb.inv_freq" in source.tensors or all(
        name.startswith("language_model.") for name in source.tensors
    ):
        return True
    table = source.tensors.get("rotary_emb.inv_freq")
    if table is None or table.dtype != "F32" or len(table.shape) != 1 or table.shape[0] < 2:
        return False
    lowest_of_vl = QWEN3_VL_THETA ** (1 / table.shape[0] - 1)
    return bool(abs(table.read()[-1] / lowest_of_vl - 1) < 0.01)
