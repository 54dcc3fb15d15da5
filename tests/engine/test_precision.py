"""The 16-bit precisions against float32, also where activations outgrow float16."""

import pytest
import torch

from qwenbridge.engine.runtime import to_numpy
from qwenbridge.engine.step import Step
from qwenbridge.models.z_image import denoiser as z_image
from support import oracles, quantised, tiny
from support.compare import relative_error
from support.engine import DENOISERS, noise, open_weights, step


@pytest.mark.parametrize("family", DENOISERS)
def test_a_step_in_16_bits_is_near_float32(tmp_path, family):
    architecture, build = DENOISERS[family]
    path = tiny.save(tiny.weights(architecture), tmp_path / "model.safetensors")
    exact, half, brain = (step(family, build(open_weights(path, each))) for each in ("float32", "float16", "bfloat16"))
    # Ten times the rounding of one number, which is 2 ** -11 and 2 ** -8.
    assert 0 < relative_error(half, exact) < 10 * 2**-11
    assert 0 < relative_error(brain, exact) < 10 * 2**-8


@pytest.mark.parametrize("family", DENOISERS)
@pytest.mark.parametrize("chosen", ["bf16", "fp8", "int8_convrot", "nvfp4"])
@pytest.mark.parametrize("growth", [1, 300])
def test_float16_is_right_in_each_format_and_where_the_mlp_passes_its_range(tmp_path, family, chosen, growth):
    architecture, build = DENOISERS[family]
    # Every product after a norm grows, and SwiGLU's result by the square. That then hides what attention adds.
    after_norm = ("qkv", "v_proj", "to_v", "gate_proj", "up_proj", "gate_up", "w1", "w3", "_mlp.0", "linear1")
    after_norm += ("wv", "mlp.gate", "mlp.up", "mlp_in")
    tensors = {
        name: tensor * (growth if name.removesuffix(".weight").endswith(after_norm) and "embedder" not in name else 1)
        for name, tensor in tiny.weights(architecture).items()
    }
    quantised.save(tensors, path := tmp_path / "model.safetensors", [chosen])
    exact, half = (step(family, build(open_weights(path, each))) for each in ("float32", "float16"))
    assert relative_error(half, exact) < 10 * 2**-11


def test_krea_2_in_float16_is_right_where_its_modulation_is_large(tmp_path):
    architecture, build = DENOISERS["krea_2"]
    growth = {"tproj.1.weight": 300, "wv.weight": 300, "mlp.up.weight": 300}
    tensors = {
        name: tensor * next((factor for ending, factor in growth.items() if name.endswith(ending)), 1)
        for name, tensor in tiny.weights(architecture).items()
    }
    path = tiny.save(tensors, tmp_path / "model.safetensors")
    exact, half = (step("krea_2", build(open_weights(path, each))) for each in ("float32", "float16"))
    assert relative_error(half, exact) < 10 * 2**-11


@pytest.mark.parametrize("quantize", ["none", "8bit"])
def test_z_image_in_float16_is_right_where_activations_pass_its_range(tmp_path, quantize):
    growth = {"w1.weight": 500, "w3.weight": 500, "attention.out.weight": 50, "attention_norm1.weight": 2}
    tensors = {
        name: tensor * next((factor for ending, factor in growth.items() if name.endswith(ending)), 1)
        for name, tensor in tiny.weights(tiny.Z_IMAGE).items()
    }
    latent, text, largest = noise(16, 8, 8), 10_000 * noise(5, tiny.TEXT_WIDTH), []
    core = oracles.core_z_image(tiny.Z_IMAGE, tensors)
    core.layers[0].feed_forward.w2.register_forward_hook(
        lambda _, inputs, output: largest.extend(each.abs().max() for each in (*inputs, output))
    )
    expected = core(torch.from_numpy(latent)[None], torch.tensor([0.5]), torch.from_numpy(text)[None], 5)[0]
    assert min(largest) > 65_504

    model = z_image.Model(open_weights(tiny.save(tensors, tmp_path / "model.safetensors"), "float16", quantize))
    assert relative_error(to_numpy(model(Step(latent, 0.5, text))), expected) < (0.005 if quantize == "none" else 0.05)
