"""What a step costs outside the engine, at each family's usual size. Only sizes matter, so the models are narrow."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unittest import mock

import mlx.core as mx

from qwenbridge.bridge.on_mlx.model import MlxDenoiser
from qwenbridge.checkpoints.qwen import Decoder
from qwenbridge.models.flux2_klein.tensors import Flux2Klein
from qwenbridge.models.hidream_o1.tensors import HiDreamO1
from qwenbridge.models.qwen_image_21.tensors import QwenImage21
from qwenbridge.models.z_image.tensors import ZImage

from . import jobs, pipeline
from .host import Setting
from .measure import clock
from .rows import Row, row, spread

STEPS = 6
LIMIT_MS = 10
NARROW = {
    job.family: job
    for job in (
        jobs.Job(
            HiDreamO1(Decoder(128, 128, depth=2, heads=1, key_heads=1), tower=None, bottleneck=32), jobs.HIDREAM_O1.side
        ),
        jobs.Job(ZImage(128, 128, depth=1, refiner_depth=1)),
        replace(jobs.KLEIN_4B, architecture=Flux2Klein(128, 384, double_depth=1, single_depth=1)),
        jobs.Job(QwenImage21(128, 384, depth=1)),
    )
}

Spans = list[tuple[float, float]]


def rows(setting: Setting) -> list[Row]:
    return [_of_family(setting, family) for family in NARROW]


def _of_family(setting: Setting, family: str) -> Row:
    job = NARROW[family]
    model, conditioning = pipeline.loaded(setting, job)
    engine: Spans = []
    bridge: Spans = []
    with _timing(job.model_class, "together", engine, mx.eval), _timing(MlxDenoiser, "forward", bridge):
        pipeline.draw(job, model, conditioning, STEPS)
    inside = [1000 * ((b[1] - b[0]) - (e[1] - e[0])) for b, e in zip(bridge, engine, strict=True)]
    between = [1000 * (following[0] - step[1]) for step, following in pairwise(engine)]
    figures = {"bridge_ms": spread(inside[1:]), "with_the_sampler_ms": spread(between)}
    met = figures["bridge_ms"]["median"] < LIMIT_MS
    return row(f"overhead.{family}", f"under {LIMIT_MS} ms", met, side_pixels=job.side, **figures)


def _timing(owner: type, name: str, spans: Spans, finish: Callable[[Any], Any] = lambda _: None) -> Any:
    """While this is entered, the start and end of each call go into `spans`."""
    method = getattr(owner, name)

    def timed(*arguments: Any, **named: Any) -> Any:
        start = clock()
        finish(result := method(*arguments, **named))
        spans.append((start, clock()))
        return result

    return mock.patch.object(owner, name, timed)
