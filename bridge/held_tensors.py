"""A torch module's weights as a source, so that MLX can stream what a stock loader already holds."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from ..checkpoints.reading import Bytes
from ..checkpoints.source import FileTensor, Source
from ..errors import QwenBridgeError

_TYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


@dataclass(frozen=True)
class HeldTensor(FileTensor):
    """It is looked up for each read, since ComfyUI may have moved the module to another device meanwhile."""

    module: Callable[[], Any] = field(compare=False)

    def read(self, rows: Sequence[int] | None = None) -> NDArray[Any]:
        return super().read() if rows is None else super().read()[list(rows)]

    def read_into(self, target: Bytes) -> None:
        target[:] = self.module().get_parameter(self.name).detach().cpu().reshape(-1).view(torch.uint8).numpy()

    def read_uncached(self, target: Bytes, is_wanted: Callable[[], bool]) -> None:
        self.read_into(target)


def held_source(module: torch.nn.Module, title: str, remedy: str) -> Source:
    """`title` stands for a file's name in messages. The source does not keep the module alive."""
    path, tensors = Path(title), {}
    for number, (name, weight) in enumerate(module.named_parameters()):
        if type(weight.data) is not torch.Tensor or weight.dtype not in _TYPES or weight.is_meta:
            raise QwenBridgeError(f"{title} holds {name} in a form that MLX cannot take from torch. {remedy}")
        shape, stamp = tuple(weight.shape), (0, 0)
        tensors[name] = HeldTensor(name, _TYPES[weight.dtype], shape, path, number, stamp, weakref.ref(module))
    return Source(path, tensors, {})
