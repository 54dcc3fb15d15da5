"""Noise levels for a run, falling to 0: a schedule takes the steps and the picture's tokens, and gives steps + 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import comfy.model_sampling
import comfy.samplers
import numpy as np
import torch

Schedule = Callable[[int, int], torch.Tensor]


@dataclass(frozen=True)
class Fixed:
    """The levels that a model was distilled for. Another step count reads the same curve at other points."""

    sigmas: tuple[float, ...]

    def __call__(self, steps: int, tokens: int) -> torch.Tensor:
        places = np.linspace(0, len(self.sigmas), steps + 1)
        return torch.tensor(np.interp(places, np.arange(len(self.sigmas) + 1), (*self.sigmas, 0)), dtype=torch.float32)


HIDREAM_O1_DEV = Fixed(
    tuple(
        timestep / 1000
        for timestep in (
            999, 987, 974, 960, 945, 929, 913, 895, 877, 857, 836, 814, 790, 764,
            737, 707, 675, 640, 602, 560, 515, 464, 409, 347, 278, 199, 110, 8,
        )
    )
)  # fmt: skip
QWEN_IMAGE_21_TURBO = Fixed((1, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568))


def hidream_o1_full(steps: int, tokens: int) -> torch.Tensor:
    """The authors shift the first level twice, which puts it just under 1."""
    first = _shifted(torch.tensor(0.999, dtype=torch.float64), 3)
    return _shifted(first * _falling(steps), 3).float()


def z_image(steps: int, tokens: int) -> torch.Tensor:
    """KSampler's `simple` at shift 3."""
    levels = comfy.model_sampling.ModelSamplingDiscreteFlow()
    levels.set_parameters(shift=3.0, multiplier=1.0)
    return comfy.samplers.calculate_sigmas(levels, "simple", steps)


def flux2_klein(steps: int, tokens: int) -> torch.Tensor:
    """Flux2Scheduler's: the shift depends on the size and on the steps."""
    from comfy_extras.nodes_flux import get_schedule

    return get_schedule(steps, tokens)


def qwen_image_21(steps: int, tokens: int) -> torch.Tensor:
    """The shift grows with the picture, and the curve is stretched so that its last step starts at 0.02."""
    mu = 0.5 + (0.9 - 0.5) * (tokens - 256) / (8192 - 256)
    sigmas = _shifted(_falling(steps), math.exp(mu))
    if steps > 1:
        sigmas[:-1] = 1 - (1 - sigmas[:-1]) * (1 - 0.02) / (1 - sigmas[-2])
    return sigmas.float()


def _falling(steps: int) -> torch.Tensor:
    return torch.linspace(1, 0, steps + 1, dtype=torch.float64)


def _shifted(sigmas: torch.Tensor, shift: float) -> torch.Tensor:
    return shift * sigmas / (1 + (shift - 1) * sigmas)
