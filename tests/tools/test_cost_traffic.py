"""The kernels of a real-size step as Metal would launch them, and the bytes that they move."""

import sys
from collections import Counter
from dataclasses import replace
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from bench import graph, jobs, kernels, synthetic, traffic
from bench.graph import placeholder
from bench.strides import Layout, viewed
from dev_setup import PEERS
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge.engine.runtime import FLOPS_OF_A_CALL

each_family = pytest.mark.parametrize("family", traffic.JOBS)
U = 100 * 64 * 2  # the bytes of `rows()`


@pytest.fixture(autouse=True)
def never_shown(monkeypatch):
    # Showing an array evaluates it, so pytest would run a real-size model to explain a failure.
    monkeypatch.setattr(mx.array, "__repr__", lambda array: f"array{array.shape}")


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    return cache(lambda family, case: traffic.ours(traffic.JOBS[family], case, folder))


@pytest.fixture
def mflux(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(PEERS)])
    from bench import traffic_of_mflux

    return traffic_of_mflux


def rows():
    return placeholder((100, 64))


def heads(x):
    return x.reshape(1, 100, 4, 16).transpose(0, 2, 1, 3)


def normed(x):
    return mx.fast.rms_norm(x, None, 1e-6)


def attended(x):
    return mx.fast.scaled_dot_product_attention(x, x, x, scale=1).transpose(0, 2, 1, 3).reshape(100, 64)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: rows() + rows(), {"Add": 3 * U}),
        (lambda: rows() * placeholder((64,)), {"Multiply": 2 * U + 128}),
        (lambda: rows().astype(mx.float32), {"AsType": 3 * U}),
        (lambda: mx.concatenate([rows(), rows()]), {"Concatenate": 4 * U}),
        (lambda: rows()[:, :32] @ rows().T[:32], {}),
        (lambda: heads(normed(rows().reshape(100, 4, 16))), {"norm": 2 * U}),
        (lambda: normed(heads(rows())), {"copy": 2 * U, "norm": 2 * U}),
        (lambda: normed(rows()[:, :32]), {"copy": U, "norm": U}),
        (lambda: rows().T.reshape(-1), {"copy": 2 * U}),
        (lambda: attended(heads(rows())), {}),
    ],
)
def test_the_counter_on_graphs_that_can_be_worked_out(build, expected):
    with kernels.as_on_metal():
        assert kernels.traffic(kernels.kernels_of([build()])) == expected


def test_work_that_is_done_already_is_not_counted_again():
    with kernels.as_on_metal():
        first = rows() + rows()
        assert kernels.traffic(kernels.kernels_of([-first], after=[first])) == {"Negative": 2 * U}


@given(st.data())
def test_a_reshape_is_a_view_exactly_where_numpys_is(data):
    array = np.empty((4, 6, 2, 3), np.uint8)
    array = array[tuple(data.draw(st.sampled_from([slice(None), slice(2), slice(None, None, 2)])) for _ in range(4))]
    array = array.transpose(data.draw(st.permutations(range(4))))
    cut = data.draw(st.integers(1, 3))
    shape = (int(np.prod(array.shape[:cut])), *array.shape[cut:])
    view = viewed("Reshape", [], Layout(array.shape, array.strides, 1), Layout.dense(shape, 1))
    reshaped = array.reshape(shape)
    assert (view is not None) == np.shares_memory(array, reshaped)
    assert view is None or view.axes == Layout(shape, reshaped.strides, 1).axes


def chains(x, y, scale):
    shared = mx.exp(x) * (1 + scale)
    long = y
    for _ in range(8):
        long = mx.sin(long) + x
    halves = mx.split(shared * mx.sigmoid(shared) + y, 2, axis=-1)
    return mx.concatenate([halves[0] * 2 - halves[1], mx.tanh(shared) * scale, long.astype(mx.float32)], axis=-1)


def test_the_counter_fuses_as_mlx_does():
    def inputs():
        return [mx.array(jobs.noise(*shape, seed=seed)) for seed, shape in enumerate([(5, 8), (5, 8), (8,)])]

    launched = kernels.launches(mx.compile(chains)(*inputs()))
    with kernels.as_on_metal():
        assert len(kernels.kernels_of([chains(*inputs())], compiled=True)) == len(launched) > 5


@each_family
@pytest.mark.parametrize("case", ["int8", "fp8", "float16"])
def test_a_number_format_adds_little_to_bf16(ours, family, case):
    assert ours(family, case).total() <= traffic.CASES[case].over_bfloat16 * ours(family, "bf16").total()


@each_family
def test_bf16_is_near_the_floor_and_copies_nothing_for_a_kernel(ours, family):
    count = ours(family, "bf16")
    # In each of Qwen-Image's blocks, q, k and v take a pass for their biases, and one to join the two streams.
    own = 60 * 3 * 2 * (4096 + 128) * 3072 * 4 if family == "qwen_image" else 0
    assert 1 < (count.total() - own) / traffic.floor(traffic.JOBS[family]) < 1.55
    assert count["copy"] < 0.005 * count.total()


@pytest.mark.parametrize("family", traffic.SHARE_OF_MFLUX)
@pytest.mark.parametrize("case", ["bf16", "int8"])
def test_less_is_moved_than_by_mflux(ours, mflux, family, case):
    theirs = mflux.count(traffic.JOBS[family], case).total()
    assert ours(family, case).total() <= traffic.SHARE_OF_MFLUX[family] * theirs


@pytest.mark.parametrize(
    ("family", "today"), [("z_image", 0.9), ("flux2_klein", 0.61), ("qwen_image_21", 1.64), ("flux3_klein", 0.66)]
)
def test_float16_gets_no_worse_beside_mflux(ours, mflux, family, today):
    """Two of these miss the benchmark's target. docs/performance.md says why."""
    assert ours(family, "float16").total() <= today * mflux.count(traffic.JOBS[family], "float16").total()


def test_a_precision_that_mflux_lacks_is_left_out(mflux):
    assert mflux.count(jobs.KREA_2, "float16") is None


def deeper(job, **changes):
    architecture = job.architecture
    if job.family == "hidream_o1":
        changes = {"decoder": replace(architecture.decoder, **changes)}
    return replace(job, architecture=replace(architecture, **changes))


@pytest.mark.parametrize(
    ("job", "stack", "today"),
    [
        (jobs.HIDREAM_O1, "depth", 19),
        (jobs.Z_IMAGE, "depth", 30),
        (jobs.KLEIN_4B, "double_depth", 34),
        (jobs.KLEIN_4B, "single_depth", 15),
        (jobs.QWEN_IMAGE_21, "depth", 19),
        (jobs.KREA_2, "depth", 30),
        (jobs.FLUX3_KLEIN, "joint_depth", 18),
        (jobs.QWEN_IMAGE, "depth", 42),
    ],
    ids=[
        "HiDream-O1",
        "Z-Image",
        "klein double",
        "klein single",
        "Qwen-Image 2.1",
        "Krea 2",
        "FLUX 3 klein",
        "Qwen-Image",
    ],
)
def test_kernels_of_one_more_block(tmp_path, job, stack, today):
    more, fewer = (
        Counter(each.name for each in traffic.later_step(deeper(job, **{stack: depth}), "bf16", tmp_path))
        for depth in (3, 2)
    )
    assert 0 < (more - fewer).total() <= today, more - fewer


@pytest.mark.parametrize("job", [jobs.Z_IMAGE, jobs.KLEIN_9B, jobs.QWEN_IMAGE_21], ids=lambda job: job.family)
def test_no_call_is_long_enough_for_macos_to_kill_at_4096_by_4096(tmp_path, job):
    depths = {"double_depth": 1, "single_depth": 2} if job.family == "flux2_klein" else {"depth": 1}
    job = replace(deeper(job, **depths), side=4096)
    with graph.unfused():
        model = job.model(synthetic.lazy_weights(job.architecture, tmp_path / "model.safetensors"))
        products = [each for each in graph.primitives([job.step(model)]) if each.flops]
    # Spelled out, one call of attention is two products over four axes.
    calls = [each.flops * (2 if len(each.output) > 3 else 1) for each in products]
    assert sum(calls) > 60 * FLOPS_OF_A_CALL
    assert 0.8 * FLOPS_OF_A_CALL < max(calls) <= FLOPS_OF_A_CALL


@pytest.mark.parametrize("form", ["asym_w4a8_int8", "Q6_K"])
def test_a_token_moves_a_small_share_once_a_format_is_converted(tmp_path, form):
    decoded, converted = (traffic.of_a_token(form, tmp_path, widens) for widens in (False, True))
    assert converted < decoded / 10
