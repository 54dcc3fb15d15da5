"""One model in a file: its architecture, and where each of its tensors is stored."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from .architecture import Architecture
from .formats import Stored
from .source import Shape, Source

A = TypeVar("A", bound=Architecture, covariant=True)


@dataclass(frozen=True, eq=False)
class Checkpoint(Generic[A]):
    source: Source
    architecture: A
    # By their names in ComfyUI's single files. A weight that the file splits has several parts, top to bottom.
    tensors: Mapping[str, tuple[Stored, ...]]
    unused: tuple[str, ...]  # tensors that the architecture has no place for
    is_part: bool = False  # the text encoder or the VAE of an all-in-one file

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def has_fp8(self) -> bool:
        return any(part.format.has_fp8 for parts in self.tensors.values() for part in parts)

    def shape(self, name: str) -> Shape:
        return joined_shape(self.tensors[name])

    def formats(self) -> Counter[str]:
        """How many matrices are in each number format."""
        return Counter(
            part.format.name + (" (rotated)" if part.rotation else "")
            for parts in self.tensors.values()
            for part in parts
            if len(part.shape) > 1
        )


def joined_shape(parts: tuple[Stored, ...]) -> Shape:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
