"""The work in a real-size step, counted from the engine's own lazy graph with nothing run."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from bench import graph, jobs, synthetic

from qwenbridge.encoders.positions import text_positions
from qwenbridge.engine import text_encoder
from qwenbridge.families import IMAGE_PAD_ID

TERA = 1e12


@pytest.fixture(autouse=True)
def unfused(monkeypatch):
    # Showing an array evaluates it, so pytest would run a real-size model to explain a failure.
    monkeypatch.setattr(mx.array, "__repr__", lambda array: f"array{array.shape}")
    with graph.unfused():
        yield


@pytest.fixture
def lazy(tmp_path):
    return lambda job: job.model(synthetic.lazy_weights(job.architecture, tmp_path / "model.safetensors"))


def added(earlier, later):
    """TFLOP that `later` needs once `earlier` has been computed."""
    return (graph.flops([*earlier, later]) - graph.flops(earlier)) / TERA


def test_the_counter_knows_every_kind_of_product():
    x, image, q = graph.placeholder((5, 64)), graph.placeholder((1, 6, 6, 3)), graph.placeholder((1, 4, 5, 128))
    k, v = (graph.placeholder((1, 2, 7, 128)) for _ in "kv")
    for layer in (nn.Linear(64, 9), nn.Linear(64, 9, bias=False), nn.QuantizedLinear(64, 9)):
        assert graph.flops([layer(x)]) == 2 * 5 * 64 * 9
    assert graph.flops([nn.Conv2d(3, 8, 3)(image)]) == 2 * (4 * 4 * 8) * (3 * 3 * 3)
    assert graph.flops([mx.fast.scaled_dot_product_attention(q, k, v, scale=1)]) == 2 * 2 * (4 * 5 * 7 * 128)
    assert graph.flops([x @ graph.placeholder((64, 9)) for _ in range(2)]) == 2 * (2 * 5 * 64 * 9)


# The floors are one plain forward, worked out from the shapes. Far below one, the count has missed something.
@pytest.mark.parametrize(
    ("job", "floor", "allowance"),
    [
        pytest.param(jobs.HIDREAM_O1, 68.0, 1, id="HiDream-O1"),
        pytest.param(jobs.Z_IMAGE, 56.5, 1.01, id="Z-Image"),
        pytest.param(jobs.KLEIN_4B, 34.8, 1.01, id="klein 4B"),
        pytest.param(jobs.KLEIN_9B, 75.5, 1.01, id="klein 9B"),
        pytest.param(jobs.KREA_2, 116, 1.01, id="Krea 2"),
        pytest.param(jobs.FLUX3_KLEIN, 42, 1.01, id="FLUX 3 klein"),
        pytest.param(jobs.QWEN_IMAGE, 71, 1.01, id="Qwen-Image"),
    ],
)
def test_a_first_step_is_at_the_floor(lazy, job, floor, allowance):
    assert 0.99 * floor <= graph.flops([job.step(lazy(job))]) / TERA <= allowance * floor


@pytest.mark.parametrize(
    ("job", "floor", "once"),
    [
        pytest.param(jobs.QWEN_IMAGE_21, 66.2, 1.8, id="Qwen-Image 2.1"),
        pytest.param(jobs.QWEN_IMAGE_21_EDIT, 75.0, 68, id="Qwen-Image 2.1 edit"),
        pytest.param(jobs.KLEIN_9B_KV_EDIT, 85.3, 66, id="klein KV edit"),
    ],
)
def test_a_prefix_is_paid_once_for_all_steps_and_seeds(lazy, job, floor, once):
    model = lazy(job)
    first = job.step(model, 1)
    step = added([first], job.step(model, 0.5))
    assert step == pytest.approx(floor, rel=0.01)
    assert 0.95 * once <= graph.flops([first]) / TERA - step <= once
    model.memo.end_run(room=3e9)
    assert added([first], job.step(model, 1, seed=1)) == pytest.approx(step, rel=1e-3)


@pytest.mark.parametrize(
    ("job", "once"),
    [
        # Rows x 2 x weights: 35 layers over the text; two context refiners and the embedder; the text projection.
        pytest.param(jobs.HIDREAM_O1, 63 * 2 * 35 * 193e6, id="HiDream-O1"),
        pytest.param(jobs.Z_IMAGE, 128 * 2 * (2 * 177e6 + 2560 * 3840), id="Z-Image"),
        pytest.param(jobs.KLEIN_4B, 512 * 2 * 7680 * 3072, id="klein"),
        # Two fusion blocks over twelve rows a token and two over one, then the text's MLP.
        pytest.param(jobs.KREA_2, 128 * 2 * (26 * 85.9e6 + 53.5e6), id="Krea 2"),
    ],
)
def test_work_on_the_prompt_alone_is_not_repeated(lazy, job, once):
    model = lazy(job)
    first = job.step(model, 1)
    saved = graph.flops([first]) / TERA - added([first], job.step(model, 0.5))
    assert saved == pytest.approx(once / TERA, rel=0.02)


def test_z_image_refines_the_picture_once_for_both_prompts(lazy):
    model, negative = lazy(jobs.Z_IMAGE), replace(jobs.Z_IMAGE, text_tokens=8)
    alone = graph.flops([negative.step(lazy(negative))]) / TERA
    assert added([jobs.Z_IMAGE.step(model)], negative.step(model)) < 0.94 * alone


def test_flux3_klein_base_takes_a_reference_through_its_own_blocks_once_for_all_steps_and_prompts(lazy):
    job = replace(jobs.FLUX3_KLEIN_BASE, references=1)
    model, negative = lazy(job), replace(job, text_tokens=80)
    first = job.step(model, 1)
    later = added([first], job.step(model, 0.5))
    assert graph.flops([first]) / TERA - later == pytest.approx(6.1 + 0.2, rel=0.02)
    assert added([job.step(model, 0.5)], negative.step(model, 0.5)) < later - 6.1  # the picture's blocks are shared


def test_klein_spares_a_reference_most_of_the_last_block(lazy):
    job = replace(jobs.KLEIN_4B, references=1)
    assert 0.97 * 76.7 < graph.flops([job.step(lazy(job))]) / TERA < 0.99 * 76.7


@pytest.mark.parametrize(
    "job",
    [
        jobs.HIDREAM_O1,
        jobs.Z_IMAGE,
        jobs.KLEIN_9B_KV_EDIT,
        jobs.QWEN_IMAGE_21_EDIT,
        jobs.KREA_2,
        jobs.FLUX3_KLEIN,
        jobs.QWEN_IMAGE,
    ],
    ids=lambda job: job.family,
)
def test_products_are_bfloat16_and_no_mask_spans_the_picture(lazy, job):
    primitives = graph.primitives([job.step(lazy(job))])
    assert {each.dtype for each in primitives if each.flops} == {mx.bfloat16}
    assert not [each for each in primitives if each.name == "Gather" and len(each.output) > 2]  # each is a copy
    # Unfused, a mask is chosen or added between the scores' product and their softmax. Only text is causal.
    softmaxes = [each for each in primitives if each.name == "Softmax" and each.output[-2] >= 4096]
    scores = {each.output[-2:] for each in softmaxes}
    touching = {each.name for each in primitives if each.output[-2:] in scores and len(each.output) > 3}
    assert touching == {"Matmul", "Softmax"}


def test_an_encoder_runs_only_the_layers_and_tokens_that_count(tmp_path):
    model = text_encoder.Model(synthetic.lazy_weights(jobs.QWEN3_4B, tmp_path / "encoder.safetensors"))
    ids = np.arange(128)
    z_image, klein = (model(ids, text_positions(ids), *use) for use in (([35], 0), ([9, 18, 27], 512)))
    assert graph.flops([z_image]) / TERA == pytest.approx(0.91, rel=0.01)
    assert 2.6 < graph.flops([klein]) / TERA < 2.8


def test_the_negative_prompt_shares_the_work_on_images(tmp_path):
    model = text_encoder.Model(synthetic.lazy_weights(jobs.QWEN3_VL_8B, tmp_path / "encoder.safetensors"))
    images = jobs.noise(4096, 1536), np.array([[1, 64, 64]])

    def encode(words):
        ids = np.array([*range(20), *[IMAGE_PAD_ID] * 1024, *range(words)])
        return model(ids, text_positions(ids, [(32, 32)]), [36], images=images)

    positive = encode(128)
    assert 21 < graph.flops([positive]) / TERA < 24
    assert added([positive], encode(8)) < 0.2
    widths = {
        each.output[-1] for each in graph.primitives([positive]) if each.name == "Matmul" and len(each.output) > 3
    }
    assert 80 in widths and 72 not in widths  # Metal's fused attention takes heads of 80, but not of 72
