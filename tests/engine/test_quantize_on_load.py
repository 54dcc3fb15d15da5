"""`quantize`: which layers it narrows, how far they move, and that the counted memory is what MLX holds."""

import gc
import re

import mlx.core as mx
import pytest

from qwenbridge.checkpoints.memory import Plan, weight_bytes
from qwenbridge.checkpoints.memory_plan import Job
from qwenbridge.engine.resident import Resident
from qwenbridge.models import open_checkpoint
from qwenbridge.models.flux2_klein.tensors import Flux2Klein
from qwenbridge.models.hidream_o1.tensors import HiDreamO1
from qwenbridge.models.qwen_image_21.tensors import QwenImage21
from qwenbridge.models.z_image.tensors import ZImage
from support import quantised, tiny
from support.compare import relative_error
from support.engine import DENOISERS, noise, open_weights, step
from support.sparse import zero_file

LAYER = "transformer_blocks.0.img_mlp.gate_up"
TENSORS = tiny.weights(tiny.QWEN_IMAGE_21)
# Rounding Gaussian weights to 2^bits even levels between each group's extremes moves them by about this much.
ROUNDING = {"8bit": 0.0053, "6bit": 0.022, "4bit": 0.091}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """By family, a file whose block matrices take turns among all the formats."""
    paths = {family: tmp_path_factory.mktemp(family) / "model.safetensors" for family in DENOISERS}
    for family, path in paths.items():
        quantised.save(tiny.weights(DENOISERS[family][0]), path, quantised.FORMATS)
    return paths


@pytest.mark.parametrize("quantize", ROUNDING)
@pytest.mark.parametrize("chosen", quantised.FORMATS)
def test_a_layer_is_narrowed_but_never_widened_or_quantised_again_to_its_own_bits(tmp_path, chosen, quantize):
    path = tmp_path / "model.safetensors"
    weight = quantised.save(TENSORS, path, {f"{LAYER}.weight": chosen})[f"{LAYER}.weight"].numpy()
    weights, x = open_weights(path, quantize=quantize), noise(8, 128)
    error = relative_error(weights.linear(LAYER)(mx.array(x)), x @ weight.T)
    stored_bits = {"bf16": 16, "fp16": 16, "nvfp4": 4, "nvfp4_awq": 4, "w4a4": 4}.get(chosen, 8)
    if int(quantize[0]) < stored_bits:
        assert error == pytest.approx(ROUNDING[quantize], rel=0.2)
        assert weights.linear(LAYER).matrices[0].values.codes.nbytes == weight.size * int(quantize[0]) // 8
    else:
        assert error < 1e-5


@pytest.mark.parametrize(
    ("architecture", "matrices"),
    [(ZImage(), 34 * 5), (Flux2Klein(), 5 * 8 + 20 * 2), (QwenImage21(), 32 * 6), (HiDreamO1(), 36 * 7)],
)
def test_only_the_blocks_attention_and_mlp_are_narrowed(tmp_path, architecture, matrices):
    checkpoint, plan = open_checkpoint(zero_file(architecture.shapes(), tmp_path / "a")), Plan(quantize="4bit")
    narrowed = [name for name, (stored,) in checkpoint.tensors.items() if plan.narrowed_bits(name, stored)]
    assert len(narrowed) == matrices
    assert not re.search("embed|modulation|final|norm|visual|img_in|txt_in|proj_out", " ".join(narrowed))
    assert 4.5 / 16 < weight_bytes(checkpoint, plan) / weight_bytes(checkpoint, Plan()) < 0.33


@pytest.mark.parametrize("family", DENOISERS)
def test_a_model_strays_further_with_fewer_bits(tmp_path, family):
    architecture, model = DENOISERS[family]
    path = tiny.save(tiny.weights(architecture), tmp_path / "model.safetensors")
    expected = step(family, model(open_weights(path)))
    for quantize, rounding in ROUNDING.items():
        error = relative_error(step(family, model(open_weights(path, quantize=quantize))), expected)
        assert rounding / 4 < error < 4 * rounding


@pytest.mark.usefixtures("exact_memory")
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("quantize", ["none", *ROUNDING])
@pytest.mark.parametrize("family", DENOISERS)
def test_the_counted_bytes_are_what_mlx_holds(mixed, family, quantize, precision):
    checkpoint, plan = open_checkpoint(mixed[family]), Plan(precision, quantize)
    resident = Resident(DENOISERS[family][1], Job.sampling(checkpoint), plan, lambda: None)
    resident.load({}, lambda: None)
    assert resident.nbytes == weight_bytes(checkpoint, plan)
    loaded = mx.get_active_memory()
    resident.unload()
    assert loaded - mx.get_active_memory() == pytest.approx(weight_bytes(checkpoint, plan), rel=0.01)


def test_loading_converts_one_tensor_at_a_time(tmp_path):
    deep = QwenImage21(width=128, mlp_width=384, depth=16, text_width=64)
    checkpoint, plan = open_checkpoint(zero_file(deep.shapes(), tmp_path / "a")), Plan(quantize="4bit")
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    Resident(DENOISERS["qwen_image_21"][1], Job.sampling(checkpoint), plan, lambda: None).load({}, lambda: None)
    largest_in_float32 = 4 * 768 * 128
    assert mx.get_peak_memory() - before < weight_bytes(checkpoint, plan) + 3 * largest_in_float32
