"""Seconds for a step against ComfyUI's own torch model, on MPS where there is one, with each of its attentions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.modules import attention

from qwenbridge.engine.runtime import to_numpy

from . import jobs, measure, pipeline, synthetic
from .host import Setting, isolated
from .measure import PRECISION
from .rows import Row, row, verdict

ROUNDS = 3
# By the flags that choose them: --use-quad-cross-attention and so on.
ATTENTIONS = {
    "quad": attention.attention_sub_quad,
    "split": attention.attention_split,
    "pytorch": attention.attention_pytorch,
}


def rows(setting: Setting) -> list[Row]:
    return [isolated("core.compared", setting, family) for family in ("z_image", "flux2_klein")]


@torch.inference_mode()
def compared(setting: Setting, family: str) -> Row:
    job = (jobs.REAL if setting.full else jobs.SHALLOW)[family]
    patcher, _ = pipeline.loaded(setting, job, engine="torch")
    comfy.model_management.load_models_gpu([patcher], force_full_load=True)
    model = job.model(synthetic.loaded_weights(setting.model_file("diffusion_models", family), PRECISION))
    step, device = job.inputs(), patcher.load_device
    x, text = (torch.from_numpy(each)[None].to(device, getattr(torch, PRECISION)) for each in (step.latent, step.text))
    more = {"num_tokens": job.text_tokens} if family == "z_image" else {}

    def core_step(function: Callable[..., Any]) -> Any:
        options = {"optimized_attention_override": lambda _, *args, **named: function(*args, **named)}
        time = torch.tensor([0.5], device=device)
        return patcher.model.diffusion_model(x, time, text, transformer_options=options, **more)[0].float().cpu()

    sigmas = count(0.5, 1 / 64)
    runs: dict[str, Callable[[], Any]] = {"ours_seconds": lambda: to_numpy(model(replace(step, sigma=next(sigmas))))}
    runs |= {f"core_{name}_seconds": partial(core_step, function) for name, function in ATTENTIONS.items()}
    expected, *theirs = (run() for run in runs.values())
    error = max(measure.agreement("core", each, expected) for each in theirs)
    times = measure.interleaved(runs, ROUNDS)
    ours, *others = (each["median"] for each in times.values())
    speedup, outcome = min(others) / ours, verdict(*times.values())
    figures = {"core_device": device.type, **times, "verdict": outcome, "speedup": speedup, "relative_error": error}
    return row(f"core.{family}", "no slower than core's fastest attention", outcome != "slower", **figures)
