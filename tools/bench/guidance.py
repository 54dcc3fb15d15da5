"""FLOPs of one real-size step with a negative prompt, by attention guidance and by cfg, and with a ControlNet."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from qwenbridge.engine.step import Control, Guidance, Step
from qwenbridge.models import bridge_of
from qwenbridge.models.qwen_image_21.control_tensors import QwenImage21Control
from qwenbridge.models.z_image.control_tensors import ZImageControl

from . import graph, jobs, synthetic
from .host import Setting
from .jobs import Job
from .pictures import TERA
from .rows import Row, figures_row

JOBS = (jobs.Z_IMAGE, jobs.KLEIN_4B, jobs.KREA_2, jobs.QWEN_IMAGE_21, jobs.QWEN_IMAGE)
NEGATIVE_TOKENS = 32  # where a family does not pad it
_LATER = ZImageControl(hint_channels=33, adds_to_refiner=True)
CONTROLS = (
    *((jobs.Z_IMAGE, each) for each in (ZImageControl(), replace(_LATER, depth=15), replace(_LATER, depth=3))),
    (jobs.QWEN_IMAGE_21, QwenImage21Control()),
)


def rows(setting: Setting) -> list[Row]:
    found = []
    with graph.unfused():
        for job in JOBS:
            plain, nag, cfg = tflop(job, setting.folder)
            found.append(figures_row(f"guidance.{job.family}", plain_tflop=plain, nag_tflop=nag, cfg_tflop=cfg))
        for job, architecture in CONTROLS:
            bridge: Any = bridge_of(architecture.family).control
            model = bridge.model_class()(synthetic.lazy_weights(architecture, setting.folder / "control.safetensors"))
            control = Control(model, jobs.noise(architecture.hint_channels, *job.latent().shape[1:]), 1.0)
            total = _later_step(job, setting.folder, replace(job.inputs(), controls=(control,)))
            found.append(figures_row(f"guidance.{job.family}.controlnet_{architecture.depth}", tflop=total))
    return found


def tflop(job: Job, folder: Path) -> list[float]:
    """Without a negative prompt, with attention guidance, and with cfg."""
    use = job.architecture.family.encoder
    assert use is not None
    positive = job.inputs()
    negative = replace(positive, text=jobs.noise(use.padded_length or NEGATIVE_TOKENS, positive.text.shape[1], seed=1))
    guided = replace(positive, guidance=Guidance(negative, 5.0, 0.5, 1.5))
    return [_later_step(job, folder, *passes) for passes in ([positive], [guided], [positive, negative])]


def _later_step(job: Job, folder: Path, *passes: Step[Any]) -> float:
    model = job.model(synthetic.lazy_weights(job.architecture, folder / "hollow.safetensors"))
    first, second = (model.together([replace(each, sigma=sigma) for each in passes]) for sigma in (1.0, 0.5))
    return (graph.flops(first + second) - graph.flops(first)) / TERA
