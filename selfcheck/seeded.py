"""Made-up numbers that are the same on every machine, and files of them."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..checkpoints.architecture import Architecture
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.layers import stored_tensor
from ..checkpoints.memory import GROUP
from ..checkpoints.quantized_file import Slot, header
from ..checkpoints.safetensors_file import read_safetensors
from ..checkpoints.source import BLOCK_TYPES, Shape
from ..engine.step import Floats


class Tensor(NamedTuple):
    """As a file holds it."""

    dtype: str
    shape: Shape
    content: NDArray[Any]


def generator(label: str, shape: Shape) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(label.encode()), *shape])


def noise(label: str, *shape: int, spread: float = 1) -> Floats:
    values = generator(label, shape).standard_normal(shape, dtype=np.float32)
    values *= spread
    return values


def around_one(label: str, *shape: int) -> Floats:
    return generator(label, shape).uniform(0.6, 1.4, shape).astype(np.float32)


def floats(values: Floats, dtype: str = "BF16") -> Tensor:
    if dtype == "BF16":
        return Tensor(dtype, values.shape, (values.view(np.uint32) >> 16).astype(np.uint16))
    return Tensor(dtype, values.shape, values.astype({"F32": np.float32, "F16": np.float16}[dtype]))


def model_file(architecture: Architecture, folder: Path) -> Checkpoint[Any]:
    """In bfloat16. No norm, bias or gate is 0 or 1, which would hide a kernel that leaves it out."""
    tensors = {name: floats(_weight(name, shape)) for name, shape in architecture.shapes().items()}
    return written(tensors, list(tensors), folder, architecture)


def _weight(name: str, shape: Shape) -> Floats:
    if name.endswith(("embed_tokens.weight", "pad_token")):
        return noise(name, *shape)
    if name.endswith(("bias", ".scale", ".lin")):  # each is added to something, a scale to 1
        return noise(name, *shape, spread=0.25)
    if len(shape) == 1 or name.endswith("gamma"):
        return around_one(name, *shape)
    return noise(name, *shape, spread=math.prod(shape[1:]) ** -0.5)


def written(
    tensors: Mapping[str, Tensor],
    names: list[str],
    folder: Path,
    architecture: Any = None,
    described: Mapping[str, Any] | None = None,
) -> Checkpoint[Any]:
    """A file of `tensors`, as a checkpoint of those in `names`. The others are their scales.

    GGUF's types go into the same container as bytes, as they do in a file from `qwenbridge quantize`.
    """
    path = folder / "seeded.safetensors"
    slots = [
        Slot(name, "U8" if dtype in BLOCK_TYPES else dtype, content.shape, content.nbytes)
        for name, (dtype, _, content) in tensors.items()
    ]
    with path.open("wb") as file:
        file.write(header(slots, {}))
        file.writelines(tensor.content.tobytes() for tensor in tensors.values())
    source = read_safetensors(path)
    typed = {name: replace(source.tensors[name], dtype=each.dtype, shape=each.shape) for name, each in tensors.items()}
    source = replace(source, tensors=typed)
    stored = {name: (stored_tensor(source, name, "", described or {}, GROUP),) for name in names}
    return Checkpoint(source, architecture, stored, ())
