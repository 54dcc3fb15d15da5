"""Model files of any size with made-up weights, written without holding them in memory."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from qwenbridge.checkpoints.architecture import Architecture, is_block_matrix
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.checkpoints.source import FileTensor, Shape
from qwenbridge.engine.runtime import Runtime
from qwenbridge.engine.weights import Weights
from qwenbridge.models import open_checkpoint

from .graph import placeholder

_POOL = 1_048_573  # random numbers that a tensor repeats; a prime, so that no two of its rows are equal
_SIZES = {"BF16": 2, "F32": 4, "I8": 1, "F8_E4M3": 1}
_CODE_SPREAD = 32
_DESCRIPTIONS = {"I8": {"format": "int8_tensorwise", "convrot": True}, "F8_E4M3": {"format": "float8_e4m3fn"}}


@dataclass(frozen=True)
class _Tensor:
    name: str
    dtype: str
    shape: Shape
    mean: float
    spread: float

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _SIZES[self.dtype]

    def pool(self, generator: np.random.Generator) -> bytes:
        count = min(_POOL, math.prod(self.shape))
        values = self.mean + self.spread * generator.standard_normal(count, dtype=np.float32)
        if self.dtype == "I8":
            return values.clip(-127, 127).astype(np.int8).tobytes()
        if self.dtype == "F8_E4M3":
            return bytes(mx.to_fp8(mx.array(values)))
        return (values if self.dtype == "F32" else (values.view(np.uint32) >> 16).astype(np.uint16)).tobytes()


def _tensors(name: str, shape: Shape, blocks: str) -> list[_Tensor]:
    spread = math.prod(shape[1:]) ** -0.5
    if blocks in _DESCRIPTIONS and is_block_matrix(name, shape):
        scale = _Tensor(f"{name}_scale", "F32", (shape[0], 1) if blocks == "I8" else (), spread / _CODE_SPREAD, 0)
        return [_Tensor(name, blocks, shape, 0, _CODE_SPREAD), scale]
    if is_block_matrix(name, shape):
        return [_Tensor(name, blocks, shape, 0, spread)]
    if name.endswith(("embed_tokens.weight", "pad_token")):
        return [_Tensor(name, "BF16", shape, 0, 1)]
    if len(shape) > 1 and not name.endswith("gamma"):
        return [_Tensor(name, "BF16", shape, 0, spread)]
    return [_Tensor(name, "BF16", shape, 0 if name.endswith("bias") else 1, 0.1)]


def write(architecture: Architecture, path: Path, *, blocks: str = "BF16", hollow: bool = False) -> Path:
    """In bfloat16 but for the matrices in `blocks`, as ComfyUI's files have them. A `hollow` file takes no space."""
    tensors = [tensor for name, shape in architecture.shapes().items() for tensor in _tensors(name, shape, blocks)]
    layers = {
        each.name.removesuffix(".weight"): _DESCRIPTIONS[blocks] for each in tensors if each.dtype in _DESCRIPTIONS
    }
    table: dict[str, Any] = {"__metadata__": {"_quantization_metadata": json.dumps({"layers": layers})}}
    size = 0
    for tensor in tensors:
        table[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": [size, size + tensor.nbytes],
        }
        size += tensor.nbytes
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)

    path.parent.mkdir(parents=True, exist_ok=True)
    if not hollow and size > (free := shutil.disk_usage(path.parent).free):
        raise OSError(f"{path} needs {size / 1e9:.1f} GB and {free / 1e9:.1f} GB is free. Set TMPDIR to a larger disk.")
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
        for tensor in () if hollow else tensors:
            pool = tensor.pool(generator)
            for start in range(0, tensor.nbytes, len(pool)):
                file.write(pool[: tensor.nbytes - start])
    return path


def loaded_weights(path: Path, precision: str) -> Weights:
    return Weights(open_checkpoint(path), Plan(precision), Runtime(precision))


class Placeholders(Weights):
    def read(self, entry: FileTensor, rows: NDArray[np.int64] | None = None) -> mx.array:
        if entry.name.endswith("_scale"):  # which the engine looks at
            return mx.full(entry.shape, 0.003)
        dtype = mx.bfloat16 if entry.dtype == "BF16" else mx.array(np.empty(0, entry.storage_type)).dtype
        shape = entry.storage_shape
        return placeholder(shape if rows is None else (len(rows), *shape[1:]), dtype)


def lazy_weights(architecture: Architecture, path: Path, blocks: str = "BF16", precision: str = "bfloat16") -> Weights:
    """Weights on which a model builds its graph as usual, at any size, and evaluates nothing."""
    checkpoint = open_checkpoint(write(architecture, path, blocks=blocks, hollow=True))
    return Placeholders(checkpoint, Plan(precision), Runtime(precision, poll=None))
