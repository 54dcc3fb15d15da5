"""The two samplers of HiDream-O1's authors that ComfyUI lacks, as functions for its KSAMPLER."""

import math
from collections.abc import Callable
from typing import Any

import torch
from comfy.utils import model_trange

from ...families import HIDREAM_O1

Model = Callable[..., torch.Tensor]  # a noisy batch and its sigma to the clean batch
Callback = Callable[[dict[str, Any]], None]

_PATCH = HIDREAM_O1.token_side


def flash(
    model: Model,
    x: torch.Tensor,
    sigmas: torch.Tensor,
    extra_args: dict[str, Any],
    callback: Callback,
    disable: bool,
    *,
    noise_scale: float,
    noise_clip: float,
) -> torch.Tensor:
    """Each step mixes the prediction with fresh noise, clipped at `noise_clip` of its standard deviations."""
    generator = torch.Generator().manual_seed(extra_args["seed"])
    batch, channels, height, width = x.shape
    for step in model_trange(len(sigmas) - 1, disable=disable):
        clean = model(x, sigmas[step].expand(batch), **extra_args)
        callback({"i": step, "x": x, "denoised": clean})
        # Drawn patch by patch, as the authors do.
        patches = torch.randn(batch, height // _PATCH, width // _PATCH, channels, _PATCH, _PATCH, generator=generator)
        noise = patches.permute(0, 3, 1, 4, 2, 5).reshape(x.shape)
        bound = noise_clip * noise.std(dim=(1, 2, 3), keepdim=True)
        x = torch.lerp(clean, noise_scale * noise.clamp(-bound, bound).to(x), sigmas[step + 1])
    return x


def unipc(
    model: Model, x: torch.Tensor, sigmas: torch.Tensor, extra_args: dict[str, Any], callback: Callback, disable: bool
) -> torch.Tensor:
    """UniPC of order 2 (bh2, data prediction) on the flow's own sigmas. The last step returns the prediction."""
    values: list[float] = sigmas[:-1].tolist()
    log_ratios = [math.log((1 - sigma) / sigma) for sigma in values]
    mask = extra_args["denoise_mask"]

    def predict(step: int, noisy: torch.Tensor) -> torch.Tensor:
        # The model is told whole timesteps, while its velocity is followed from the exact sigma.
        told = (sigmas[step] * 1000).floor().clamp(min=1) / 1000
        clean = model(noisy, told.expand(len(noisy)), **extra_args)
        callback({"i": step, "x": noisy, "denoised": clean})
        further = (sigmas[step] / told - 1) * (clean - noisy)
        return clean + (further if mask is None else further * mask)

    corrected = earlier = latest = x
    for step in model_trange(len(values), disable=disable):
        if step == 0:
            earlier = latest = predict(0, x)
            continue
        h = log_ratios[step] - log_ratios[step - 1]
        decay = math.expm1(-h)
        weight = (1 - values[step]) * decay
        first_order = values[step] / values[step - 1] * corrected - weight * latest
        if step == 1:
            slope, past_share, new_share = torch.zeros_like(x), 0.0, 0.5
        else:
            r = (log_ratios[step - 2] - log_ratios[step - 1]) / h
            slope = (earlier - latest) / r
            phi1 = -decay / h - 1
            phi2 = -phi1 / h - 0.5
            past_share = (phi1 - 2 * phi2) / (decay * (1 - r))
            new_share = phi1 / decay - past_share
        earlier, latest = latest, predict(step, first_order - weight * slope / 2)
        corrected = first_order - weight * (past_share * slope + new_share * (latest - earlier))
    return latest
