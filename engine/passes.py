"""A step's forward passes, such as positive and negative, go through each block together and so share its reading."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import mlx.core as mx

from .step import Step

T = TypeVar("T")
Pass = Generator[None, None, T]  # pauses between blocks, and returns its result


class Denoiser(ABC):
    @abstractmethod
    def forward(self, step: Step[Any]) -> Pass[mx.array]:
        """The velocity, in the shape of the latent. Stacks that run at every step go by `Blocks.in_turns`."""

    def __call__(self, step: Step[Any]) -> mx.array:
        return self.together([step])[0]

    def together(self, steps: Sequence[Step[Any]]) -> list[mx.array]:
        """The same numbers as one by one. Only one pass computes at a time, and the others hold their hidden states."""
        passes = [self.forward(step) for step in steps]
        velocities: dict[int, mx.array] = {}
        while len(velocities) < len(passes):
            for number in sorted(set(range(len(passes))) - velocities.keys()):
                try:
                    next(passes[number])
                except StopIteration as finished:
                    velocities[number] = finished.value
        return [velocities[number] for number in range(len(passes))]
