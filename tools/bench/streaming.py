"""Real-size models on the smallest Mac's budget, what streaming costs a step, and how often a kept model is read."""

import os
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any
from unittest import mock

import comfy.model_management
import mlx.core as mx
import numpy as np
import psutil
import torch

from qwenbridge.bridge import memory
from qwenbridge.bridge.on_mlx.vae import VaeJob
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.checkpoints.memory_plan import Job
from qwenbridge.checkpoints.source import FileTensor
from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.engine.matrix import Dense, Encoded
from qwenbridge.engine.reader import ReadAhead
from qwenbridge.engine.resident import Resident
from qwenbridge.engine.runtime import to_numpy
from qwenbridge.loading.loaders import load
from qwenbridge.models import open_checkpoint
from qwenbridge.models.qwen_image_21_vae.tensors import QwenImage21Vae
from qwenbridge.models.z_image.tensors import ZImage

from . import jobs, measure, official, pipeline, synthetic
from .host import Setting, isolated, side_by_side
from .rows import Row, row, spread, verdict

SMALLEST_BUDGET_GB = official.BUDGETS[8]
SLOWDOWN = 1.15
ROUNDS = 3
# The largest official file of each family, and its encoder.
LARGEST = {
    "flux-2-klein-9b": "qwen_3_8b",
    "qwen_image_edit_2511_bf16": "qwen_2.5_vl_7b_fp8_scaled",
    "krea2_raw_bf16": "qwen3vl_4b_fp8_scaled",
    "flux3-image-klein-bf16": "qwen3vl_4b_int8_convrot",
    "qwen_image_2.1_bf16": "qwen3vl_8b_bf16",
    "hidream_o1_image_bf16": None,
    "z_image_turbo_bf16": "qwen_3_4b",
}


def rows(setting: Setting) -> list[Row]:
    grown = side_by_side(setting, *(("streaming.growth", name) for name in LARGEST))
    return [*grown, *isolated("streaming.steps", setting), isolated("streaming.ten_pictures", setting)]


@torch.inference_mode()
def growth(setting: Setting, name: str, side: int | None = None) -> Row:
    """From prompt to latent, in one step, with the loader's defaults. On a CPU the picture has 256 tokens."""
    measure.set_budget(SMALLEST_BUDGET_GB)
    file, encoder = official.FILES[name], LARGEST[name]
    denoiser = open_checkpoint(file.write(setting.folder / "models" / "diffusion_models")).architecture
    encoder_name = (
        official.FILES[encoder].write(setting.folder / "models" / "text_encoders").name if encoder else "none"
    )
    side = side or (denoiser.family.trained_sizes[0][0] if setting.full else 16 * denoiser.family.token_side)
    before = psutil.Process().memory_info().rss / measure.GIGA
    model, clip, _ = load(f"{name}.safetensors", encoder_name, engine="mlx")

    def run() -> None:
        pipeline.draw(jobs.Job(denoiser, side), model, encode_prompts(clip, "a red fox").positive, steps=1)

    with nullcontext() if measure.ON_GPU else mock.patch.object(Dense, "multiply", _by_way_of_float32):
        peak, module = measure.mlx_peak(run), model.model.diffusion_model
    grown = measure.process_peak() - before
    return row(
        f"streaming.{name}",
        f"the process grows by at most {SMALLEST_BUDGET_GB} GB, with no quantising",
        grown <= SMALLEST_BUDGET_GB and module.plan.quantize == "none",
        side_pixels=side,
        process_growth_gb=grown,
        mlx_peak_gb=peak,
        kept_gb=module.job.weight_bytes(module.plan) / measure.GIGA,
        streamed_gb=module.job.streamed_bytes(module.plan) / measure.GIGA,
    )


def _by_way_of_float32(dense: Dense, x: mx.array) -> mx.array:
    """A CPU's bfloat16 product would take hours. This one takes memory that the plan does not know of."""
    strips = Encoded({"weight": dense.weight}, lambda parts: parts["weight"], strip_rows=512)
    return strips.multiply(x.astype(mx.float32)).astype(x.dtype)


def steps(setting: Setting) -> list[Row]:
    """Every block is streamed, past the system's cache, from a file in the type that is computed in. Wall time."""
    architecture = ZImage() if setting.full else ZImage(depth=4, refiner_depth=1)
    stored = {"float32": "F32", "bfloat16": "BF16"}[measure.PRECISION]
    path = synthetic.write(architecture, setting.folder / "denoiser.safetensors", blocks=stored)
    os.sync()
    job, plan = Job.sampling(open_checkpoint(path)), Plan(measure.PRECISION)
    kept, streamed = (
        Resident(jobs.Z_IMAGE.model_class, job, each, lambda: None) for each in (plan, job.all_streamed(plan))
    )
    models = [resident.load({}, lambda: None) for resident in (kept, streamed)]
    reading = spread([_reading_seconds(job) for _ in range(ROUNDS)])
    measured = []
    for side in (1024,) if setting.full else (256,):
        picture, sigmas = jobs.Job(architecture, side, text_tokens=32), count(0.5, 1 / 64)
        times: list[list[float]] = [[], []]
        is_same = True
        for sigma in (next(sigmas) for _ in range(ROUNDS)):
            velocities = []
            for model, seconds in zip(models, times, strict=True):
                to_numpy(picture.step(model, sigma / 2))  # the step before, which leaves the first block being read
                start = time.perf_counter()
                velocities.append(to_numpy(picture.step(model, sigma)))
                seconds.append(time.perf_counter() - start)
                streamed.end_run()
            is_same &= np.array_equal(velocities[0], velocities[1])
        resident_seconds, streamed_seconds = map(spread, times)
        ratio = streamed_seconds["median"] / resident_seconds["median"]
        figures: dict[str, Any] = {"resident_seconds": resident_seconds, "streamed_seconds": streamed_seconds}
        figures["verdict_on_streaming"] = verdict(streamed_seconds, resident_seconds)
        target = f"the same velocity, in at most {SLOWDOWN} times the time where computing takes as long as reading"
        met = is_same and ratio <= SLOWDOWN
        measured.append(row(f"streaming.step_{side}", target, met, **figures, ratio=ratio, reading_seconds=reading))
    return measured


def _reading_seconds(job: Job) -> float:
    """For one step's blocks, with nothing else going on."""
    start = time.perf_counter()
    spare: list[Any] = []
    for names in map(job.blocks.__getitem__, job.cycle):
        reader = ReadAhead(
            (each for name in names for piece in job.checkpoint.tensors[name] for each in piece.needed), spare
        )
        reader.result(lambda: None)
        spare = reader.buffers
        reader.close()
    return time.perf_counter() - start


@torch.inference_mode()
def ten_pictures(setting: Setting) -> Row:
    """Qwen-Image 2.1's default file. On a CPU a picture is one token, and the VAE only asks for a real one's room."""
    measure.set_budget(measure.SMALL_MAC_GB)
    job = replace(jobs.QWEN_IMAGE_21, side=1024 if setting.full else 16, text_tokens=1)
    path = official.FILES["qwen_image_2.1_int8_convrot"].write(setting.folder / "models" / "diffusion_models")
    vae_path = synthetic.write(QwenImage21Vae(), setting.model_file("vae", "qwen"), hollow=True)
    model, _, vae = load(path.name, vae_name=vae_path.name, engine="mlx")
    conditioning, reads = [[torch.from_numpy(job.text())[None], {}]], Counter[str]()
    with (
        mock.patch.object(FileTensor, "read_into", autospec=True, side_effect=FileTensor.read_into) as now,
        mock.patch.object(FileTensor, "read_uncached", autospec=True, side_effect=FileTensor.read_uncached) as ahead,
    ):
        for seed in range(10):
            latent = pipeline.draw(job, model, conditioning, steps=1, seed=seed)
            memory.make_room(VaeJob(vae.checkpoint, "decode", 1024, 1024).least)
            vae.decode(latent)
            reads.update(call.args[0].name for call in now.mock_calls + ahead.mock_calls if call.args[0].path == path)
            now.reset_mock()
            ahead.reset_mock()
    comfy.model_management.unload_all_models()
    most = max(reads.values())
    return row("streaming.ten_pictures", "the denoiser is read once", most == 1, most_reads_of_a_tensor=most)
