"""Seconds for a step of text to image, against mflux on the same weights and the same MLX."""

from dataclasses import replace
from itertools import count
from typing import Any

import mlx.core as mx

from qwenbridge.engine.runtime import to_numpy

from . import graph, jobs, measure, peer_mflux, synthetic
from .flops_of_peers import text_to_image
from .host import Setting, isolated
from .jobs import Job
from .measure import PRECISION
from .rows import Row, figures_row, row, verdict

ROUNDS = 3


def rows(setting: Setting) -> list[Row]:
    return [isolated("steps.compared", setting, family) for family in jobs.REAL]


def compared(setting: Setting, family: str) -> Row:
    job = (jobs.REAL if setting.full else jobs.SHALLOW)[family]
    dtype = peer_mflux.set_precision(PRECISION)
    path = synthetic.write(job.architecture, setting.folder / "denoiser.safetensors")
    model = job.model(synthetic.loaded_weights(path, PRECISION))
    peer = peer_mflux.loaded_transformer(job.architecture, path)
    mx.eval(peer.parameters())
    step = job.inputs()
    their_latent, their_text = mx.array(step.latent).astype(dtype), mx.array(step.text).astype(dtype)[None]
    # A new time for every call, as in a run, so that nothing is answered from a cache.
    our_sigmas, their_sigmas = count(0.5, 1 / 64), count(0.5, 1 / 64)

    with peer_mflux.stepping(job, peer) as their_step:
        runs = {
            "ours_seconds": lambda: to_numpy(model(replace(step, sigma=next(our_sigmas)))),
            "mflux_seconds": lambda: to_numpy(their_step(their_latent, next(their_sigmas), their_text)),
        }
        error = measure.agreement("mflux", runs["mflux_seconds"](), runs["ours_seconds"]())
        times = measure.interleaved(runs, ROUNDS)

    ours, theirs = times.values()
    # Few blocks make much of the work that we skip. So only the real size has a target, and the FLOPs of both sizes
    # belong beside the time.
    figures: dict[str, Any] = {
        **times,
        "verdict": verdict(ours, theirs),
        "speedup": theirs["median"] / ours["median"],
        "speedup_from_flops_alone": _flops_ratio(setting, job),
        "the_same_at_real_size": _flops_ratio(setting, jobs.REAL[family]),
        "relative_error": error,
    }
    if not setting.full:
        return figures_row(f"steps.{family}", **figures)
    return row(f"steps.{family}", "no slower than mflux", figures["verdict"] != "slower", **figures)


def _flops_ratio(setting: Setting, job: Job) -> float:
    """mflux's FLOPs in a later step, over ours."""
    with graph.unfused():
        model = job.model(synthetic.lazy_weights(job.architecture, setting.folder / "hollow.safetensors"))
        pairs = text_to_image(job), [job.step(model, sigma) for sigma in (1, 0.5)]
        theirs, ours = (graph.flops(both) - graph.flops(both[:1]) for both in pairs)
    return theirs / ours
