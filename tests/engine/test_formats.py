"""Each number format against ComfyUI's own quantiser, one layer at a time."""

from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from qwenbridge import QwenBridgeError
from qwenbridge.checkpoints import formats
from qwenbridge.checkpoints.qwen import Decoder, TextEncoder
from qwenbridge.engine.runtime import to_numpy
from qwenbridge.models import open_checkpoint
from support import quantised, tiny
from support.compare import relative_error
from support.engine import noise, open_weights

# More than one tile of 128 rows each way. The MLP's width is no multiple of 16, so block formats pad it.
ENCODER = TextEncoder(Decoder(256, 172, depth=1, heads=3, key_heads=1, vocabulary=200))
TENSORS = tiny.weights(ENCODER)
LAYER, TABLE = "model.layers.0.self_attn.q_proj", "model.embed_tokens"
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
W4A8 = load_file(Path(__file__).parent.parent / "data" / "w4a8" / "layers.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "encoder.safetensors"


def save(path, chosen, *layers, **options):
    return quantised.save(TENSORS, path, {f"{layer}.weight": chosen for layer in layers or [LAYER]}, **options)


def product_error(weights, twin, layer=LAYER):
    weight = twin[f"{layer}.weight"].numpy()
    x = noise(8, weight.shape[1])
    return relative_error(to_numpy(weights.linear(layer)(weights.runtime.array(x))), x @ weight.T)


def test_the_tests_cover_the_table_of_formats():
    covered = {recorded for recorded, _, _ in quantised.LAYOUTS.values()} | {"asym_w4a8_int8", "w6a8_int8"}
    assert covered == {name for name, row in formats.COMFYUI_FORMATS.items() if not row.is_dense}


@pytest.mark.parametrize("record", ["marker", "metadata"])
@pytest.mark.parametrize("chosen", quantised.FORMATS)
def test_weights_and_products_equal_comfyuis_dequantised_ones(path, chosen, record):
    twin = save(path, chosen, record=record)
    weights, expected = open_weights(path), twin[f"{LAYER}.weight"]
    assert 1e-5 < relative_error(expected, TENSORS[f"{LAYER}.weight"]) < 0.2
    assert relative_error(weights.tensor(f"{LAYER}.weight"), expected) < 1e-5
    weights = open_weights(path)
    assert relative_error(weights.linear(LAYER).matrices[0].decode(), expected) < 1e-5
    assert product_error(weights, twin) < 1e-5
    assert weights.checkpoint.unused == ()


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.04), ("float16", 0.005)])
@pytest.mark.parametrize("chosen", quantised.FORMATS)
def test_every_format_multiplies_in_half_precision(path, chosen, precision, tolerance):
    twin = save(path, chosen)
    weights = open_weights(path, precision)
    assert product_error(weights, twin) < tolerance
    assert weights.linear(LAYER)(weights.runtime.array(noise(2, 256))).dtype == weights.runtime.dtype


@pytest.mark.parametrize("quantize", ["none", "6bit"])
@pytest.mark.parametrize("chosen", quantised.LAYOUTS)
def test_float16_stays_finite_for_an_input_along_a_row(path, chosen, quantize):
    weight = save(path, chosen)[f"{LAYER}.weight"].numpy()
    y = open_weights(path, "float16", quantize).linear(LAYER)(mx.array(weight[:4]))
    assert relative_error(y, weight[:4] @ weight.T) < 0.05


@pytest.mark.parametrize("chosen", quantised.FORMATS)
def test_a_layer_stays_at_its_stored_size(exact_memory, path, chosen):
    save(path, chosen)
    weights = open_weights(path, "bfloat16")
    (stored,) = weights.checkpoint.tensors[f"{LAYER}.weight"]
    before = mx.get_active_memory()
    layer = weights.linear(LAYER)
    mx.eval(layer(weights.runtime.array(noise(2, 256))))
    mx.synchronize()  # until then the stream's thread may still hold the product
    held = mx.get_active_memory() - before
    assert stored.parts["weight"].nbytes <= held < 1.07 * sum(part.nbytes for part in stored.parts.values())


@pytest.mark.parametrize("chosen", quantised.FORMATS)
def test_widths_that_need_padding_or_that_mlx_cannot_pack(path, chosen):
    # The MLP's own width is read from the gate, which stays dense.
    twin = save(path, chosen, *([UP] if chosen == "w4a4" else [UP, DOWN]))
    weights = open_weights(path)
    assert max(product_error(weights, twin, layer) for layer in (UP, DOWN)) < 1e-5


@pytest.mark.parametrize("chosen", quantised.FORMATS)
def test_rows_of_an_embedding_table(path, chosen):
    twin, ids = save(path, chosen, TABLE), np.array([199, 0, 130, 7, 7])
    assert relative_error(open_weights(path).rows(TABLE, ids), twin[f"{TABLE}.weight"][ids]) < 1e-5


@pytest.mark.parametrize("case", ["codebook", "uniform", "corrected", "six_bits"])
def test_w4a8_and_w6a8_equal_comfy_kitchen(path, case):
    form = "w6a8_int8" if case == "six_bits" else "asym_w4a8_int8"
    table = replace(ENCODER, decoder=replace(ENCODER.decoder, vocabulary=4), has_head=True)
    tensors, expected = tiny.weights(table), W4A8[f"{case}.expected"]
    for layer in (TABLE, "lm_head"):
        tensors |= {
            name.replace(case, layer, 1): part.clone() for name, part in W4A8.items() if f"{case}.weight" in name
        }
        tensors[f"{layer}.comfy_quant"] = quantised.marker({"format": form, "convrot_groupsize": 256})
    weights = open_weights(tiny.save(tensors, path))
    assert product_error(weights, {"lm_head.weight": expected}, "lm_head") < 1e-5
    assert relative_error(weights.rows(TABLE, np.array([3, 1])), expected[[3, 1]]) < 1e-5


def test_the_old_scaled_form(path):
    stored, _, twin = quantised.quantise(TENSORS, {f"{LAYER}.weight": "fp8"}, "old")
    stored[f"{LAYER}.scale_weight"] = stored[f"{LAYER}.scale_weight"].reshape(1)
    weights = open_weights(tiny.save(stored | {f"{LAYER}.scale_input": torch.tensor([3.0])}, path))
    assert product_error(weights, twin) < 1e-5
    assert weights.checkpoint.unused == ()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_file_cast_to_fp8_norms_and_all(path, dtype):
    weights = open_weights(tiny.save({name: tensor.to(dtype) for name, tensor in TENSORS.items()}, path))
    for name, tensor in TENSORS.items():
        np.testing.assert_array_equal(weights.tensor(name), tensor.to(dtype).float())


@pytest.mark.parametrize("chosen", ["fp8", "fp8_e5m2", "mxfp8", "nvfp4"])
def test_fp8_bytes_stored_as_uint8(path, chosen):
    stored, _, twin = quantised.quantise(TENSORS, {f"{LAYER}.weight": chosen})
    as_bytes = {name: part.view(torch.uint8) if part.itemsize == 1 else part for name, part in stored.items()}
    assert product_error(open_weights(tiny.save(as_bytes, path)), twin) < 1e-5


def test_rotation_settings_may_lie_under_params_and_default_to_256(path):
    stored, _, twin = quantised.quantise(TENSORS, {f"{LAYER}.weight": "int8_convrot"})
    stored[f"{LAYER}.comfy_quant"] = quantised.marker({"format": "int8_tensorwise", "params": {"convrot": True}})
    assert product_error(open_weights(tiny.save(stored, path)), twin) < 1e-5


def test_metadata_overrides_a_marker(path):
    stored, metadata, twin = quantised.quantise(TENSORS, {f"{LAYER}.weight": "int8_convrot"}, "metadata")
    stored[f"{LAYER}.comfy_quant"] = quantised.marker({"format": "int8_tensorwise"})
    assert product_error(open_weights(tiny.save(stored, path, metadata=metadata)), twin) < 1e-5


def described(**description):
    return {"comfy_quant": quantised.marker(description)}


@pytest.mark.parametrize(
    ("chosen", "changes", "cause"),
    [
        ("int8", described(format="w3a8_int8"), "is in the number format 'w3a8_int8'"),
        ("int8", described(format="w6a8_int8"), "is marked w6a8_int8 but holds I8"),
        ("int8", described(), "is in the number format None"),
        ("int8", described(format=["int8"]), r"is in the number format \['int8'\]"),
        ("int8", described(format="nvfp4"), "is marked nvfp4 but holds I8"),
        ("int8", described(format="int8_tensorwise", convrot=True, convrot_groupsize=128), "is rotated in runs of 128"),
        ("int8", described(format="int8_tensorwise", convrot=True, convrot_groupsize=1024), "is rotated in runs"),
        ("int8", described(format="int8_tensorwise", convrot=True, convrot_groupsize="x"), "is rotated in runs of 'x'"),
        ("int8", {"comfy_quant": None}, "holds I8 numbers with no record"),
        ("int8", {"weight_scale": None}, "is int8_tensorwise but has no weight_scale"),
        ("int8", {"weight_scale": torch.ones(3, 2)}, r"is int8_tensorwise but has a weight_scale of F32 \[3, 2\]"),
        ("int8", {"weight_zero_point": torch.ones(1)}, "is quantised with a weight_zero_point"),
        ("plain_fp8", {"weight_scale_inv": torch.ones(3, 2)}, "is quantised with a weight_scale_inv"),
        ("mxfp8", {"comfy_quant": None}, "is float8_e4m3fn but has a weight_scale of"),
        ("nvfp4", {"weight_scale": torch.ones(384, 15, dtype=torch.uint8)}, "is nvfp4 but has a weight_scale of"),
        ("nvfp4", {"weight_scale_2": None}, "is nvfp4 but has no weight_scale_2"),
        ("bf16", {"weight": None, "qweight": torch.ones(2, dtype=torch.int8)}, "is packed for Nunchaku, AWQ or GPTQ"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(path, chosen, changes, cause):
    stored, _, _ = quantised.quantise(TENSORS, {f"{LAYER}.weight": chosen})
    stored |= {f"{LAYER}.{ending}": part for ending, part in changes.items()}
    tiny.save({name: part for name, part in stored.items() if part is not None}, path)
    with pytest.raises(QwenBridgeError, match=rf"In encoder.safetensors, {LAYER}\S* {cause}.*Use the model's bf16"):
        open_checkpoint(path)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": "int8_tensorwise", "params": 3}'])
def test_a_damaged_marker_is_refused(path, text):
    stored, _, _ = quantised.quantise(TENSORS, {f"{LAYER}.weight": "int8"})
    tiny.save(stored | {f"{LAYER}.comfy_quant": torch.tensor(list(text.encode()), dtype=torch.uint8)}, path)
    with pytest.raises(QwenBridgeError, match=f"damaged quantisation record for {LAYER}"):
        open_checkpoint(path)


@pytest.mark.parametrize("text", ["{", "{}", '{"layers": []}', f'{{"layers": {{"{LAYER}": 8}}}}'])
def test_damaged_metadata_is_refused(path, text):
    with pytest.raises(QwenBridgeError, match="damaged quantisation record"):
        open_checkpoint(tiny.save(TENSORS, path, metadata={"_quantization_metadata": text}))
