"""MLX's peak memory on narrow models: bounded by one block, and flat over runs.

MLX's own peak is a race. The calling thread allocates each result as it queues the operation, and the stream's thread
frees the inputs once it has run, so the peak grows with the lead of one over the other. These tests therefore read
memory when the stream is idle, count from the graph, or use a bound that holds even if nothing is freed in between.
"""

import gc
import math
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from bench import graph, jobs, synthetic

from qwenbridge.checkpoints.memory import Plan, weight_bytes, working_bytes
from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.encoders.positions import text_positions
from qwenbridge.engine import text_encoder
from qwenbridge.engine.memo import arrays_in
from qwenbridge.engine.runtime import Runtime, to_numpy
from qwenbridge.families import FAMILIES
from qwenbridge.loading.loaders import load_text_encoder
from support import tiny

VIEWS = ("Broadcast", "ExpandDims", "Reshape", "Transpose", "Unflatten")  # which take no memory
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
        job = replace(JOBS[family], text_tokens=8 + run % 3)
        for sigma in (1, 0.5):
            to_numpy(job.step(model, sigma, seed=run))
        model.memo.end_run(room=1e9)
        after.append(held())
    assert after[3:] == after[:3]


@pytest.mark.parametrize(
    ("family", "stack"), [("z_image", "depth"), ("flux2_klein", "single_depth"), ("qwen_image_21", "depth")]
)
def test_a_step_needs_the_memory_of_one_block_at_any_depth(family, stack, tmp_path, monkeypatch):
    """`working_bytes` counts a block's arrays as if none were freed early."""
    depth = 16
    job = replace(JOBS[family], architecture=replace(JOBS[family].architecture, **{stack: depth}), references=0)
    model, after_blocks, settle = built(job, tmp_path), [], Runtime.evaluate
    to_numpy(job.step(model, 1))
    monkeypatch.setattr(Runtime, "evaluate", lambda *arguments: settle(*arguments) or after_blocks.append(held()))
    assert peak(partial(job.step, model)) < working_bytes(job.architecture, Plan("float32"), 64 + 32)
    assert len(after_blocks) >= depth
    assert len(set(after_blocks[-depth + 1 : -1])) == 1  # the last block leaves out the text's rows


def test_the_cpus_attention_holds_the_scores_of_a_few_queries_at_a_time_and_no_mask(tmp_path, monkeypatch):
    job, queries, keys = jobs.Job(replace(tiny.QWEN_IMAGE_21, mlp_width=128, depth=1), 1024, 8), 4096, 4096 + 8
    evaluations, settle = [], Runtime.evaluate

    def noting_scores(runtime, *arrays):
        made = graph.primitives(list(arrays_in(arrays)))
        evaluations.append(
            [each for each in made if len(each.output) > 3 and each.output[-1] == keys and each.name not in VIEWS]
        )
        settle(runtime, *arrays)

    with graph.unfused():
        model = built(job, tmp_path)
        monkeypatch.setattr(Runtime, "evaluate", noting_scores)
        job.step(model)
    # Only what one evaluation makes can exist at once. A mask would be one more array of the scores' shape.
    rows = [sum(math.prod(each.output[:-1]) for each in made) for made in evaluations]
    assert sum(rows) == 2 * queries  # the products, and their softmax
    assert max(rows) == 2 * 128


def test_a_streamed_encoder_holds_one_layer_and_no_embedding_table(tmp_path):
    encoder = replace(tiny.QWEN3, decoder=replace(tiny.QWEN3.decoder, width=256, mlp_width=1024, depth=12))
    weights = synthetic.loaded_weights(synthetic.write(encoder, tmp_path / "encoder.safetensors"), "bfloat16")
    model, ids = text_encoder.Model(weights.streamed()), np.arange(4)
    layer = weight_bytes(weights.checkpoint, weights.plan) / 12
    assert layer < peak(lambda: model(ids, text_positions(ids), [12])) < 2.2 * layer


def test_fewer_bits_never_make_an_encoder_stay_in_memory(files, monkeypatch):
    name, family = files["z_image"].text_encoder_name, FAMILIES["z_image"]
    stored = load_text_encoder(name, family, "mlx", "none").patcher.model_size()
    monkeypatch.setenv("QWENBRIDGE_MEMORY_GB", str(3 * stored / 1e9))
    clip, before = load_text_encoder(name, family, "mlx", "4bit"), held()
    encode_prompts(clip, "a cat")
    assert held() - before < stored / 100
