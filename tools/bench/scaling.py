"""Ten times the prompt, the references and the runs: time should follow the FLOPs, and memory stay where it was."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import psutil

from qwenbridge.checkpoints.architecture import Architecture
from qwenbridge.encoders.positions import text_positions
from qwenbridge.engine import text_encoder
from qwenbridge.engine.weights import Weights
from qwenbridge.models.flux2_klein.tensors import Flux2Klein
from qwenbridge.models.qwen_image_21.tensors import QwenImage21

from . import graph, jobs, measure, pipeline, synthetic
from .host import Setting, isolated
from .jobs import Job
from .measure import GIGA, PRECISION
from .rows import Row, row

ROUNDS = 3
SLACK = 1.25  # how much faster than the FLOPs the time may grow
FLAT = 1.02
NARROW_EDITS = (
    Job(Flux2Klein(1024, 3072, double_depth=1, single_depth=2), side=128, text_tokens=64),
    Job(QwenImage21(1024, 3072, depth=3), side=128, text_tokens=32),
)
REAL_EDITS = (replace(jobs.KLEIN_4B, side=512), replace(jobs.QWEN_IMAGE_21, side=512))


def rows(setting: Setting) -> list[Row]:
    encoder = jobs.QWEN3_4B if setting.full else jobs.with_depth(jobs.QWEN3_4B, 1)

    def encode(weights: Weights, times: int) -> mx.array:
        ids = np.arange(100 * times)
        return text_encoder.Model(weights)(ids, text_positions(ids.tolist()), [encoder.decoder.depth])

    def edit(job: Job, weights: Weights, times: int) -> mx.array:
        return replace(job, references=times).step(job.model(weights))

    edits = REAL_EDITS if setting.full else NARROW_EDITS
    return [
        _tenfold(setting, "prompt", encoder, encode),
        *(_tenfold(setting, f"references_{job.family}", job.architecture, partial(edit, job)) for job in edits),
        isolated("scaling.runs", setting),
    ]


def _tenfold(setting: Setting, name: str, architecture: Architecture, work: Callable[[Weights, int], mx.array]) -> Row:
    """`work` builds its model anew on weights that stay, so nothing comes from a cache."""
    path = setting.folder / "model.safetensors"
    with graph.unfused():
        lazy = synthetic.lazy_weights(architecture, path)
        predicted = graph.flops([work(lazy, 10)]) / graph.flops([work(lazy, 1)])
    weights = synthetic.loaded_weights(synthetic.write(architecture, path), PRECISION)
    runs = {"once_seconds": lambda: mx.eval(work(weights, 1)), "tenfold_seconds": lambda: mx.eval(work(weights, 10))}
    runs["once_seconds"]()
    times = measure.interleaved(runs, ROUNDS)
    growth = times["tenfold_seconds"]["median"] / times["once_seconds"]["median"]
    target = f"time grows at most {SLACK} times as much as the FLOPs"
    return row(
        f"scaling.{name}", target, growth <= SLACK * predicted, **times, time_ratio=growth, flops_ratio=predicted
    )


def runs(setting: Setting) -> Row:
    """Ten runs after a first, each with a new prompt and seed, of the family that keeps the most between runs."""
    job = (REAL_EDITS if setting.full else NARROW_EDITS)[1]
    model, conditioning = pipeline.loaded(setting, job)
    taken: list[float] = []
    peaks: list[float] = []
    processes: list[float] = []

    def run(seed: int) -> None:
        prompt: Any = [[conditioning[0][0] + seed, {}]]
        taken.append(measure.seconds(lambda: pipeline.draw(job, model, prompt, steps=4, seed=seed)))

    for seed in range(11):
        peaks.append(measure.mlx_peak(partial(run, seed)))
        processes.append(psutil.Process().memory_info().rss / GIGA)
    growth = sum(taken[1:]) / float(np.median(taken[1:4]))
    return row(
        "scaling.runs",
        "ten runs take ten times as long, and memory is flat",
        growth <= 10 * SLACK and peaks[-1] <= FLAT * peaks[1] and processes[-1] <= FLAT * processes[1],
        time_ratio=growth,
        first_mlx_peak_gb=peaks[1],
        tenth_mlx_peak_gb=peaks[-1],
        first_process_gb=processes[1],
        tenth_process_gb=processes[-1],
    )
