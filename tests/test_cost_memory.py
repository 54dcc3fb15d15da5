"""MLX's peak memory on narrow models: bounded by one block, and flat over runs."""

import gc
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from bench import jobs, synthetic

from qwenbridge.checkpoints.memory import Plan, weight_bytes, working_bytes
from qwenbridge.encoders.positions import text_positions
from qwenbridge.engine import text_encoder
from qwenbridge.engine.runtime import to_numpy
from support import tiny

# 64 image tokens each.
JOBS = {
    job.family: job
    for job in (
        jobs.Job(replace(tiny.HIDREAM_O1, tower=None), 256, 8, references=1),
        jobs.Job(replace(tiny.Z_IMAGE, width=128), 128, 8),
        jobs.Job(tiny.FLUX2_KLEIN, 128, 8, references=1, caches_references=True),
        jobs.Job(tiny.QWEN_IMAGE_21, 128, 8, references=1),
    )
}


def built(job, folder):
    return job.model(
        synthetic.loaded_weights(synthetic.write(job.architecture, folder / "model.safetensors"), "float32")
    )


@pytest.fixture(autouse=True, scope="module")
def exact_memory():
    """MLX would hand out larger buffers from its cache, and Python free other tests' arrays at any moment."""
    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    gc.disable()
    yield
    gc.enable()
    mx.set_cache_limit(limit)


def held():
    mx.synchronize()
    return mx.get_active_memory()


def peak(run):
    """Bytes that `run` needs on top of what is held."""
    before = held()
    mx.reset_peak_memory()
    to_numpy(run())
    return mx.get_peak_memory() - before


@pytest.mark.parametrize("family", JOBS)
def test_memory_is_flat_over_runs_with_new_prompts(family, tmp_path):
    model = built(JOBS[family], tmp_path)
    after = []
    for run in range(6):
        job = replace(JOBS[family], text_rows=8 + run % 3)
        for sigma in (1, 0.5):
            to_numpy(job.step(model, sigma, seed=run))
        model.memo.end_run(room=1e9)
        after.append(held())
    assert after[3:] == after[:3]


@pytest.mark.parametrize(
    ("family", "stack"), [("z_image", "depth"), ("flux2_klein", "single_depth"), ("qwen_image_21", "depth")]
)
def test_a_step_needs_the_memory_of_one_block_at_any_depth(family, stack, tmp_path):
    peaks = []
    for depth in (3, 9):
        job = replace(JOBS[family], architecture=replace(JOBS[family].architecture, **{stack: depth}), references=0)
        model = built(job, tmp_path)
        to_numpy(job.step(model, 1))
        peaks.append(peak(lambda job=job, model=model: job.step(model)))
    assert peaks[1] < 1.1 * peaks[0]
    assert peaks[1] < working_bytes(job.architecture, Plan("float32"), 64 + 32)


def test_attention_keeps_scores_but_no_mask(tmp_path):
    """The CPU's attention holds one table of scores for each head. Metal's holds none."""
    small = jobs.Job(replace(tiny.QWEN_IMAGE_21, mlp_width=128, depth=1), 384, 8)
    model, tokens = built(small, tmp_path), 24 * 24
    to_numpy(small.step(model))
    once, fourfold = (peak(lambda job=job: job.step(model)) for job in (small, replace(small, side=768)))
    bytes_per_pair = (fourfold - 4 * once) / (12 * tokens**2)
    assert 3.5 < bytes_per_pair < 4.5


def test_a_streamed_encoder_holds_one_layer_and_no_embedding_table(tmp_path):
    encoder = replace(tiny.QWEN3, decoder=replace(tiny.QWEN3.decoder, width=256, mlp_width=1024, depth=12))
    weights = synthetic.loaded_weights(synthetic.write(encoder, tmp_path / "encoder.safetensors"), "bfloat16")
    model, ids = text_encoder.Model(weights.streamed()), np.arange(4)
    layer = weight_bytes(weights.checkpoint, weights.plan) / 12
    assert layer < peak(lambda: model(ids, text_positions(ids), [12])) < 2.2 * layer
