"""Each of GGUF's types against the gguf package, one layer at a time."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch

from qwenbridge.checkpoints import memory
from qwenbridge.checkpoints.formats import GGUF_FORMATS
from qwenbridge.checkpoints.qwen import Decoder, TextEncoder, Tower
from qwenbridge.engine import matrix
from qwenbridge.engine.packed import Packed
from qwenbridge.engine.runtime import to_numpy
from support import gguf_files, tiny
from support.compare import relative_error
from support.engine import noise, open_weights

ENCODER = TextEncoder(Decoder(512, 96, depth=1, heads=1, key_heads=1, vocabulary=200))
TENSORS = tiny.weights(ENCODER)
LAYER, TABLE, DOWN = "model.layers.0.self_attn.q_proj", "model.embed_tokens", "model.layers.0.mlp.down_proj"
WITH_MLXS_CODES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K")

each_type = pytest.mark.parametrize("chosen", gguf_files.TYPES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "encoder.gguf"


def save(path, chosen, layer=LAYER):
    """Returns the layer's weight as the package reads it."""
    return gguf_files.write_decoder(path, ENCODER, TENSORS, {f"{layer}.weight": chosen})[f"{layer}.weight"].numpy()


def product_error(weights, expected, layer=LAYER):
    x = noise(8, expected.shape[1])
    return relative_error(to_numpy(weights.linear(layer)(weights.runtime.array(x))), x @ expected.T)


def test_the_tests_cover_the_table_of_types():
    assert {*GGUF_FORMATS} == {*gguf_files.TYPES}


@pytest.mark.parametrize("chosen", gguf_files.TYPES + gguf_files.FLOATS)
def test_weights_are_exactly_the_packages(path, chosen):
    expected = save(path, chosen)
    np.testing.assert_array_equal(open_weights(path).tensor(f"{LAYER}.weight"), expected)
    assert product_error(open_weights(path), expected) < 1e-5


@each_type
def test_mlx_multiplies_by_the_same_codes_or_else_the_bytes_stay(path, chosen):
    expected, weights = save(path, chosen), open_weights(path)
    (stored,), (kept,) = weights.checkpoint.tensors[f"{LAYER}.weight"], weights.linear(LAYER).matrices
    assert relative_error(kept.decode(), expected) < 1e-7
    if chosen in WITH_MLXS_CODES:
        assert isinstance(kept.values, Packed)
        assert (kept.values.group_size, kept.values.bits) == (32, int(chosen[1]))
    else:
        assert bytes(kept.values.parts["weight"]) == stored.parts["weight"].read().tobytes()


@each_type
@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.04), ("float16", 0.005)])
def test_in_half_precision_it_multiplies_and_takes_what_was_counted(exact_memory, path, chosen, precision, tolerance):
    expected, weights = save(path, chosen), open_weights(path, precision)
    before = mx.get_active_memory()
    weights.linear(LAYER)
    mx.synchronize()
    counted = memory.weight_bytes(weights.checkpoint, weights.plan, [f"{LAYER}.weight"])
    assert mx.get_active_memory() - before == pytest.approx(counted, rel=0.01)
    assert product_error(weights, expected) < tolerance


@pytest.mark.parametrize("chosen", sorted({*gguf_files.TYPES} - {*WITH_MLXS_CODES}))
def test_decoding_for_a_product_goes_in_strips_and_within_what_was_counted(exact_memory, monkeypatch, path, chosen):
    for module in (memory, matrix):
        monkeypatch.setattr(module, "STRIP_WEIGHTS", 9 * 512)
    expected, weights = save(path, chosen), open_weights(path)
    layer, x = weights.linear(LAYER), weights.runtime.array(noise(1, 512))
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(layer(x))
    assert mx.get_peak_memory() - before < memory.decoding_bytes(weights.checkpoint, weights.plan) < expected.nbytes
    assert product_error(weights, expected) < 1e-5


@each_type
def test_rows_of_an_embedding_table(path, chosen):
    expected, ids = save(path, chosen, TABLE), np.array([199, 0, 130, 7, 7])
    np.testing.assert_array_equal(open_weights(path).rows(TABLE, ids), expected[ids])


@each_type
def test_a_tensor_that_the_converter_cut_into_rows_of_whole_blocks(path, chosen):
    name, shape = f"{DOWN}.weight", TENSORS[f"{DOWN}.weight"].shape

    def describe(writer):
        writer.add_array(f"comfy.gguf.orig_shape.{name}", tuple(shape))

    twin = gguf_files.write(
        path, TENSORS | {name: TENSORS[name].reshape(-1, 256)}, {name: chosen}, "pig", str, describe
    )
    assert product_error(open_weights(path), torch.reshape(twin[name], shape).numpy(), DOWN) < 1e-5


def test_the_patch_kernel_of_five_axes_as_each_converter_fits_it_into_four(path):
    """A picture repeats its frame, so no picture would show the frames' order."""
    encoder, kernel = replace(ENCODER, tower=Tower(64, 32, 9, deepstack_blocks=(8,))), "model.visual.patch_embed.proj"
    tensors = tiny.weights(encoder)
    expected = tensors[f"{kernel}.weight"]
    gguf_files.write_decoder(path, encoder, tensors, {})
    gguf_files.write_tower(path.with_name("mmproj.gguf"), encoder, tensors, {})
    np.testing.assert_array_equal(open_weights(path).tensor(f"{kernel}.weight"), expected)

    tensors = {name: each for name, each in tensors.items() if "deepstack" not in name}
    gguf_files.write(path, tensors | {f"{kernel}.weight": expected.flatten(0, 1)}, {})  # as stable-diffusion.cpp does
    np.testing.assert_array_equal(open_weights(path).tensor(f"{kernel}.weight"), expected)


def test_quantize_narrows_only_what_has_more_bits(path):
    for chosen, is_narrowed in (("Q8_0", True), ("Q6_K", True), ("Q4_K", False), ("Q3_K", False)):
        expected = save(path, chosen)
        assert (product_error(open_weights(path, quantize="4bit"), expected) > 0.01) == is_narrowed
