"""What every family in the registry must do. A new one inherits these tests once it has tiny files."""

import gc
from dataclasses import replace

import comfy.model_management
import comfy.sample
import comfy.samplers
import mlx.core as mx
import nodes
import numpy as np
import pytest
import torch
from mlx.utils import tree_map

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge import models as registry
from qwenbridge.bridge import machine, torch_engine
from qwenbridge.bridge.lora.apply import apply_lora
from qwenbridge.checkpoints.architecture import is_block_matrix
from qwenbridge.checkpoints.memory import weight_bytes
from qwenbridge.engine.blocks import Blocks
from qwenbridge.engine.step import Hook
from support import calls, loras, quantised, tiny
from support.compare import relative_error
from support.engine import DENOISERS, open_weights, step


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def own(family, files):
    return files[family.name]


@pytest.fixture(scope="module")
def loaded(own):
    return calls.load(own)


@pytest.fixture(scope="module")
def prompts(loaded):
    return calls.encode(loaded.clip, "a cat", "blurry")


@pytest.fixture(scope="module")
def draw(own, prompts):
    """Samples with a model, by the family's first recipe."""

    def call(model, **changes):
        return calls.sample(model, prompts, **{"recipe": recipe} | changes)

    recipe = next(each.name for each in registry.all_recipes().values() if each.family.name == own.family)
    return call


def from_file(own, path):
    return calls.load(own, model_name=path.name).model


def test_its_parts_agree_and_its_files_are_known_by_their_headers(family, own, models):
    bridge = registry.bridge_of(family)
    assert bridge.family is family and bridge.architecture in registry.architectures()
    assert bridge.recognises(bridge.model_config(own.architecture).unet_config)
    checkpoint = registry.open_checkpoint(models / "diffusion_models" / own.model_name)
    assert (checkpoint.architecture, checkpoint.unused) == (own.architecture, ())
    if family.vae_kind:
        assert registry.open_checkpoint(models / "vae" / own.vae_name).architecture.fits(family)


def test_every_recipe_draws_a_picture_of_the_size_asked_for(family, loaded, prompts):
    recipes = [recipe for recipe in registry.all_recipes().values() if recipe.family is family]
    assert recipes
    for recipe in recipes:
        latent = calls.sample(loaded.model, prompts, calls.empty_latent(96, 64), recipe=recipe.name, cfg=0)
        assert family.is_latent(latent.shape)
    with torch.inference_mode():
        (picture,) = nodes.VAEDecode().decode(loaded.vae, {"samples": latent})
    assert picture.shape == (1, 64, 96, 4 if family.vae_has_alpha else 3) and picture.std() > 0


def test_the_engines_agree_where_this_comfyui_has_the_family(family, own, loaded, draw):
    if torch_engine.missing_family(family):
        with pytest.raises(QwenBridgeError, match=f"Update ComfyUI to {family.hand_over.first_version}"):
            calls.load(own, "torch")
    else:
        assert relative_error(draw(loaded.model, cfg=2), draw(calls.load(own, "torch").model, cfg=2)) < 1e-4


def test_a_file_in_every_number_format_equals_its_float32_twin(own, models, draw):
    mixed, twin = (models / "diffusion_models" / f"contract_{name}.safetensors" for name in ("mixed", "twin"))
    tiny.save(quantised.save(tiny.weights(own.architecture), mixed, quantised.FORMATS), twin)
    assert len(registry.open_checkpoint(mixed).formats()) > 5
    assert relative_error(draw(from_file(own, mixed), steps=1), draw(from_file(own, twin), steps=1)) < 1e-4


def test_a_lora_equals_the_weights_with_it_merged(family, own, models, loaded, draw):
    weights = tiny.weights(own.architecture)
    shapes = {
        name.removesuffix(".weight"): each.shape for name, each in weights.items() if is_block_matrix(name, each.shape)
    }
    lora = loras.lora(shapes, "peft")
    for name in shapes:
        weights[f"{name}.weight"] += 0.5 * lora[f"{name}.lora_B.weight"] @ lora[f"{name}.lora_A.weight"]
    merged = tiny.save(weights, models / "diffusion_models" / "contract_merged.safetensors")
    path = models / "loras" / loras.write(models, lora)
    patched, _ = apply_lora(loaded.model, registry.bridge_of(family).architecture, None, path, 0.5)
    expected = draw(from_file(own, merged))
    assert relative_error(draw(patched), expected) < 1e-4 < 1e-2 < relative_error(draw(loaded.model), expected)


def test_it_holds_the_memory_that_was_counted_and_gives_it_back(own, draw):
    comfy.model_management.unload_all_models()
    gc.collect()
    before = mx.get_active_memory()
    model = calls.load(own, quantize="8bit").model
    assert mx.get_active_memory() == before, "Loading reads no weights."
    comfy.model_management.load_models_gpu([model])
    counted = weight_bytes(model.module.checkpoint, model.module.plan)
    assert mx.get_active_memory() - before == pytest.approx(counted, rel=0.05)
    comfy.model_management.unload_all_models()
    assert mx.get_active_memory() == before


def test_a_job_that_cannot_fit_is_refused(monkeypatch, loaded, draw):
    monkeypatch.setenv(machine.BUDGET_VARIABLE, "0.0001")
    with pytest.raises(QwenBridgeError, match="this job needs about"):
        draw(loaded.model)


def test_a_step_knows_its_sigma_and_the_next(monkeypatch, family, loaded, draw):
    steps, model_class = [], registry.denoiser_class(family)
    forward = model_class.forward
    monkeypatch.setattr(
        model_class, "forward", lambda model, each: steps.append(each) or forward(model, replace(each, next_sigma=0))
    )
    model = loaded.model
    sigmas = torch.tensor([0.9, 0.5, 0.0])
    prompts = calls.encode(loaded.clip)
    start = torch.zeros(family.latent_shape(1, 64, 64))
    for sampler, expected in (("euler", [(0.9, 0.5), (0.5, 0)]), ("dpm_2", [(0.9, 0.5), (0.67, None), (0.5, 0)])):
        steps.clear()
        with torch.inference_mode():
            sampling = comfy.samplers.sampler_object(sampler)
            comfy.sample.sample_custom(model, start + 1, 1, sampling, sigmas, prompts[0], prompts[1], start, seed=0)
        assert [(round(each.sigma, 2), each.next_sigma) for each in steps] == expected


@pytest.fixture
def engine_file(family, tmp_path):
    return tiny.save(tiny.weights(DENOISERS[family.name][0]), tmp_path / "model.safetensors")


def test_streamed_it_keeps_no_block_and_gives_the_same(family, engine_file):
    build = registry.denoiser_class(family)
    expected = step(family.name, build(open_weights(engine_file)))
    gc.collect()
    before, weights = mx.get_active_memory(), open_weights(engine_file)
    model = build(weights.streamed())
    assert np.array_equal(step(family.name, model), expected)
    model.memo.end_run(0)
    checkpoint = weights.checkpoint
    outside_blocks = [name for name in checkpoint.tensors if not is_block_matrix(name, checkpoint.shape(name))]
    assert mx.get_active_memory() - before <= weight_bytes(checkpoint, weights.plan, outside_blocks)


def test_a_hook_meets_every_block_of_a_step_in_order_and_changes_the_result(monkeypatch, family, engine_file):
    places = []

    class Halving(Hook):
        def after_block(self, state, place):
            places.append(place)
            return tree_map(lambda array: array / 2, state) if place.number == 0 else state

    weights = open_weights(engine_file)
    model = registry.denoiser_class(family)(weights)
    plain = step(family.name, model)
    assert np.array_equal(step(family.name, model, hooks=(Hook(),)), plain)
    assert relative_error(step(family.name, model, hooks=(Halving(),)), plain) > 1e-2
    stacks, states = set(), Blocks.states
    monkeypatch.setattr(
        Blocks, "states", lambda own, *rest, **more: stacks.add(own._stack) or states(own, *rest, **more)
    )
    step(family.name, model, sigma=0.25)
    assert stacks == {place.stack for place in places}, "These run again at a new sigma."
    for stack in stacks:
        found = [(place.number, place.is_last) for place in places if place.stack == stack]
        assert found == [(number, number == len(found) - 1) for number in range(len(found))]
        assert not any(f"{stack}.{len(found)}." in name for name in weights.checkpoint.tensors)
