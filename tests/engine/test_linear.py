"""A layer's ways to its result give the same numbers: in parts, by either route, converted, and in short calls."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwenbridge.checkpoints.formats import COMFYUI_FORMATS, GGUF_FORMATS, MLX_AFFINE, MLX_FLOATS
from qwenbridge.checkpoints.memory import Plan, conversion_bytes, weight_bytes
from qwenbridge.engine import matrix, runtime
from qwenbridge.engine.adapters import Branch, Patch
from qwenbridge.engine.matrix import Dense, Encoded, Matrix
from qwenbridge.engine.memo import array_bytes
from qwenbridge.engine.packed import Packed
from qwenbridge.engine.runtime import Runtime, runs_within_a_call, to_numpy
from qwenbridge.engine.scaled import Scaled, from_norm
from qwenbridge.engine.weights import Weights
from qwenbridge.selfcheck.seeded import floats, written
from qwenbridge.selfcheck.seeded_formats import matrix_tensors
from support.compare import relative_error
from support.engine import noise

FORMATS = COMFYUI_FORMATS | GGUF_FORMATS | {each.name: each for each in (*MLX_AFFINE.values(), *MLX_FLOATS.values())}
DECODED = [name for name, form in FORMATS.items() if not (form.is_dense or form.packing)]
OUTPUTS, INPUTS, NAME = 128, 512, "layer.weight"
X = noise(5, INPUTS)
each_format = pytest.mark.parametrize("form", FORMATS)


@pytest.fixture
def layer(tmp_path):
    """A function that gives a layer, its weight as plain decoding has it, and its `Weights`."""

    def layer(form, precision="float32", patch=None, more=None, **plan):
        tensors = matrix_tensors(FORMATS[form], OUTPUTS, INPUTS) | (more or {})
        described = {"layer": {"format": form}} if form in COMFYUI_FORMATS and not FORMATS[form].is_dense else {}
        checkpoint = written({f"layer.{end}": each for end, each in tensors.items()}, [NAME], tmp_path, None, described)
        weights = Weights(checkpoint, Plan(precision, **plan), Runtime(precision), {NAME: patch} if patch else {})
        exact = Weights(checkpoint, Plan("float32"), Runtime("float32")).tensor(NAME)
        return weights.linear("layer"), to_numpy(exact), weights

    return layer


def numbers(scaled):
    return to_numpy(scaled.array(mx.float32))


@each_format
def test_outputs_in_runs_and_inputs_in_parts(layer, form):
    linear, weight, _ = layer(form)
    runs = linear.split(Scaled(mx.array(X / 4), 4.0), [32, 8, 88])
    assert relative_error(np.hstack([numbers(each) for each in runs]), X @ weight.T) < 1e-5
    for border in (256, 40):  # the second lies inside every group and rotation
        left, right = Scaled(mx.array(X[:, :border] / 2), 2.0), Scaled(mx.array(X[:, border:]))
        assert relative_error(sum(map(numbers, linear.summands(left, right))), X @ weight.T) < 1e-5


@pytest.mark.parametrize("form", ["float32", "float8_e4m3fn"])
def test_branches_reach_the_runs_that_they_overlap(layer, form):
    low_rank = Branch(noise(50, 4), noise(4, INPUTS), first_row=20)
    kronecker = Branch(noise(4, 8), noise(32, 64), kronecker=True)
    linear, weight, _ = layer(form, patch=Patch((low_rank, kronecker)))
    weight = weight + np.kron(kronecker.first, kronecker.second)
    weight[20:70] += low_rank.first @ low_rank.second
    runs = linear.split(Scaled(mx.array(X / 4), 4.0), 4)
    assert relative_error(np.hstack([numbers(each) for each in runs]), X @ weight.T) < 1e-5
    halves = (Scaled(mx.array(half)) for half in np.hsplit(X, 2))
    assert relative_error(sum(map(numbers, linear.summands(*halves))), X @ weight.T) < 1e-5


@pytest.mark.parametrize("scales", [[0.0], [-0.3], [700.0], [1e-9], np.linspace(-1, 1, OUTPUTS)], ids=str)
def test_any_factor_of_an_fp8_weight(layer, scales):
    scale = floats(np.array(scales, np.float32).reshape(-1, 1), "F32")
    linear, weight, _ = layer("float8_e4m3fn", more={"weight_scale": scale})
    y, expected = linear.scaled(Scaled(mx.array(X))), X @ weight.T
    np.testing.assert_allclose(numbers(y), expected, atol=1e-5 * np.abs(expected).max())
    normed = expected / np.sqrt((expected.astype(float) ** 2).mean(axis=1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(y.normed(None, 1e-6), normed, atol=1e-4 * np.abs(normed).max())


@each_format
def test_float16_holds_a_norms_output_with_a_large_gain(layer, form):
    linear, weight, _ = layer(form, "float16")
    x = X * (300_000 / np.abs(X @ weight.T).max())
    x *= min(1, 300_000 / np.abs(x).max())
    assert relative_error(numbers(linear.scaled(from_norm(mx.array(x), mx.float16))), x @ weight.T) < 10 * 2**-11


@pytest.mark.parametrize("form", [name for name, form in FORMATS.items() if form.packing])
def test_many_rows_dequantise_first_and_few_do_not(monkeypatch, layer, form):
    monkeypatch.setattr(matrix, "STRIP_WEIGHTS", 50 * INPUTS)
    linear, weight, _ = layer(form, dequantize_from=5)
    fused, product = [], mx.quantized_matmul
    monkeypatch.setattr(mx, "quantized_matmul", lambda x, *others: fused.append(len(x)) or product(x, *others))
    for rows in (4, 5):
        assert relative_error(linear(mx.array(X[:rows])), X[:rows] @ weight.T) < 1e-5
    assert fused == [4]


@pytest.mark.parametrize(("form", "correction_group"), [*((form, 0) for form in DECODED), ("asym_w4a8_int8", 16)])
def test_a_format_converted_for_generation_has_the_same_numbers(monkeypatch, layer, form, correction_group):
    monkeypatch.setattr(matrix, "STRIP_WEIGHTS", 50 * INPUTS)
    more = {"weight_correction": floats(noise(INPUTS // correction_group, OUTPUTS), "F32")} if correction_group else {}
    assert isinstance(layer(form, more=more)[0].matrices[0].values, Encoded)
    linear, weight, weights = layer(form, more=more, widened=frozenset({NAME}))
    (kept,) = linear.matrices
    assert not isinstance(kept.values, Encoded)
    assert isinstance(kept.values, Dense) == (form == "float8_e5m2" or bool(more))
    assert relative_error(kept.decode(), weight) < 1e-6
    assert relative_error(kept.decode_rows(mx.array([77, 3])), weight[[77, 3]]) < 1e-6
    assert relative_error(linear(mx.array(X)), X @ weight.T) < 1e-5
    assert array_bytes(kept) == weight_bytes(weights.checkpoint, weights.plan, [NAME])
    (narrow,) = layer(form, "bfloat16", more=more, widened=frozenset({NAME}))[0].matrices
    assert relative_error(narrow.decode(), weight) < 2 * 2**-8  # a scale and an offset are rounded


@pytest.mark.parametrize("form", DECODED)
def test_converting_takes_no_more_memory_than_is_counted(exact_memory, layer, form):
    weights = layer(form, widened=frozenset({NAME}))[2].streamed()
    counted = sum(count(weights.checkpoint, weights.plan, [NAME]) for count in (weight_bytes, conversion_bytes))
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    weights.linear("layer")
    assert mx.get_peak_memory() - before <= counted


def test_float16_keeps_the_bits_of_a_very_small_int8_matrix(layer):
    scales = floats(np.linspace(1e-8, 3e-8, OUTPUTS, dtype=np.float32)[:, None], "F32")
    linear, weight, _ = layer("int8_tensorwise", "float16", more={"weight_scale": scales})
    assert relative_error(linear(mx.array(X)), X @ weight.T) < 10 * 2**-11


def test_float16_holds_the_largest_sum_of_an_nvfp4_matrix_as_wide_as_an_mlp():
    codes, scales = mx.full((32, 12288 // 8), 0x77777777, mx.uint32), mx.full((32, 12288 // 16), 0x7E, mx.uint8)
    largest = Matrix(Packed(codes, scales, None, 16, 4, "nvfp4", factor=1 / 2688), (32, 12288))
    y = largest.multiply(from_norm(mx.ones((1, 12288)), mx.float16), dequantizes=True)
    np.testing.assert_allclose(numbers(y), 12288, rtol=2**-10)


@settings(max_examples=200)
@given(st.integers(0, 70_000), st.integers(1, 10**10), st.sampled_from([None, 80, 128]))
def test_runs_cover_the_rows_and_each_is_short_enough(rows, flops, most):
    runs = runs_within_a_call(rows, flops, most)
    assert [0, *(run.stop for run in runs)] == [*(run.start for run in runs), rows]
    longest = max(run.stop - run.start for run in runs)
    assert longest * flops <= runtime.FLOPS_OF_A_CALL and longest <= (most or rows)


def test_products_and_attention_in_short_calls_give_the_same(monkeypatch, layer):
    linear, weight, _ = layer("int8_tensorwise")
    x, q = noise(200, INPUTS), mx.array(noise(1, 2, 150, 128))
    k, v = (mx.array(noise(1, 1, 170, 128, seed=seed)) for seed in (1, 2))
    lazy = replace(Runtime(), poll=None)  # which attends as the fused backend does
    whole = [lazy.attend(q, k, v, causal) for causal in (False, True)]
    monkeypatch.setattr(runtime, "FLOPS_OF_A_CALL", 1)
    assert relative_error(linear(mx.array(x)), x @ weight.T) < 1e-5
    for causal in (False, True):
        assert relative_error(lazy.attend(q, k, v, causal), whole[causal]) < 1e-6
