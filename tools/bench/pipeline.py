"""The pack as a workflow uses it, through ComfyUI's MODEL and sampler, without a server."""

from typing import Any

import comfy.utils
import torch

from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.loading.loaders import load
from qwenbridge.models import all_recipes
from qwenbridge.sampling.run import sample

from . import synthetic
from .host import Setting
from .jobs import Job
from .measure import PRECISION

comfy.utils.set_progress_bar_enabled(False)


def loaded(setting: Setting, job: Job, engine: str = "mlx") -> tuple[Any, Any]:
    """A MODEL of the job's dimensions, and a conditioning for it."""
    path = synthetic.write(job.architecture, setting.model_file("diffusion_models", job.family))
    model, clip, _ = load(path.name, engine=engine, quantize="none", precision=PRECISION)
    if job.architecture.family.encoder is None:
        return model, encode_prompts(clip, "a cat").positive
    return model, [[torch.from_numpy(job.text())[None], {}]]


def draw(job: Job, model: Any, conditioning: Any, steps: int, seed: int = 0) -> torch.Tensor:
    """The latent after a run without guidance."""
    recipe = next(each for each in all_recipes().values() if each.family.name == job.family and each.cfg == 1)
    empty = {"samples": torch.zeros(1, *job.latent().shape)}
    with torch.inference_mode():
        latent: torch.Tensor = sample(model, conditioning, conditioning, empty, seed, recipe, steps=steps)["samples"]
    return latent
