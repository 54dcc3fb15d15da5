"""Sigmas for a run, falling to 0: a schedule takes the steps and the picture's tokens, and gives steps + 1.

torch is imported late, here and in each family's recipes, so that a file's variant can be told without it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

Schedule = Callable[[int, int], "torch.Tensor"]


@dataclass(frozen=True)
class Fixed:
    """The sigmas that a model was distilled for. Another step count reads the same curve at other points."""

    sigmas: tuple[float, ...]

    def __call__(self, steps: int, tokens: int) -> "torch.Tensor":
        import torch

        places = np.linspace(0, len(self.sigmas), steps + 1)
        return torch.tensor(np.interp(places, np.arange(len(self.sigmas) + 1), (*self.sigmas, 0)), dtype=torch.float32)


def falling(steps: int) -> "torch.Tensor":
    import torch

    return torch.linspace(1, 0, steps + 1, dtype=torch.float64)


def shifted(sigmas: "torch.Tensor", shift: float) -> "torch.Tensor":
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def at_shift(shift: float) -> Schedule:
    """At any size."""
    return lambda steps, tokens: shifted(falling(steps), shift).float()


def growing_shift(tokens: int, top_tokens: int, top_mu: float) -> float:
    """Its logarithm, mu, follows a line from 0.5 at 256 tokens through `top_mu` at `top_tokens`."""
    return math.exp(0.5 + (top_mu - 0.5) * (tokens - 256) / (top_tokens - 256))


def stretched(steps: int, tokens: int) -> "torch.Tensor":
    """The Qwen team's. The curve is stretched so that its last step starts at 0.02."""
    sigmas = shifted(falling(steps), growing_shift(tokens, 8192, 0.9))
    if steps > 1:
        sigmas[:-1] = 1 - (1 - sigmas[:-1]) * (1 - 0.02) / (1 - sigmas[-2])
    return sigmas.float()
