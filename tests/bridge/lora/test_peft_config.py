"""Adapters as PEFT and diffusers save them, against the weights that PEFT merges."""

import dataclasses
import json
import uuid

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError
from qwenbridge.bridge.lora import peft_options
from qwenbridge.bridge.lora.file import read_lora
from qwenbridge.nodes.lora import Lora
from support import calls, loras, oracles, tiny
from support.compare import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:The following rank_pattern keys did not match")

ORACLES = {
    "z_image": oracles.diffusers_z_image,
    "flux2_klein": oracles.diffusers_flux2_klein,
    "qwen_image_21": oracles.diffusers_qwen_image_21,
}
COMMON = {"r": 4, "target_modules": ["to_q", "to_v", "to_out.0"]}
PATTERNS = {
    "rank_pattern": {"to_v": 2, "o_q": 6},  # half a word matches nothing
    "alpha_pattern": {r"^(layers|transformer_blocks)\.1\..*to_q": 3, "to_[qv]": 5},
}
CONFIGS = {
    "alpha": lambda: peft.LoraConfig(lora_alpha=8, **COMMON),
    "patterns": lambda: peft.LoraConfig(lora_alpha=8, **PATTERNS, **COMMON),
    "rslora": lambda: peft.LoraConfig(lora_alpha=3, use_rslora=True, **PATTERNS, **COMMON),
    "dora": lambda: peft.LoraConfig(lora_alpha=8, use_dora=True, use_rslora=True, **PATTERNS, **COMMON),
    "loha": lambda: peft.LoHaConfig(alpha=8, **PATTERNS, **COMMON),
    "lokr": lambda: peft.LoKrConfig(alpha=8, **PATTERNS, **COMMON),
    "whole lokr": lambda: peft.LoKrConfig(**COMMON | {"r": 64, "alpha": 32}),
}
MODULE = "base_model.model.layers.0.attention.to_q"
TENSORS = loras.lora({MODULE: (256, 256)}, "peft")
PLAIN = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}


@pytest.fixture(scope="module")
def load(files):
    return calls.models_with_prompts(files)


def train(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator) + (parameter.ndim == 1)


def assert_merges_alike(files, family, patched, merged):
    weights = tiny.weights(files[family].architecture)
    changed = loras.changed_weights(patched, weights)
    result = ORACLES[family](files[family].architecture, weights | changed).state_dict()
    assert max(relative_error(result[name], weight) for name, weight in merged.state_dict().items()) < 1e-5
    assert min(relative_error(changed[name], weights[name]) for name in changed) > 1e-3


def oracle(files, family):
    return ORACLES[family](files[family].architecture, tiny.weights(files[family].architecture))


@pytest.mark.parametrize(
    ("family", "config"),
    [("z_image", config) for config in CONFIGS] + [("flux2_klein", "dora"), ("qwen_image_21", "rslora")],
)
def test_a_saved_adapter_gives_the_weights_that_peft_merges(models, files, load, family, config):
    adapted, folder = peft.get_peft_model(oracle(files, family), CONFIGS[config]()), uuid.uuid4().hex
    train(adapted)
    adapted.save_pretrained(models / "loras" / folder)
    name, merged = f"{folder}/adapter_model.safetensors", adapted.merge_and_unload()
    for engine in ("mlx",) if family == "qwen_image_21" else ("mlx", "torch"):
        model = load(family, engine)[0]
        assert_merges_alike(files, family, Lora.run(model, name, 1)[0], merged)
        assert len(calls.shown(Lora.run, model, name, 1).splitlines()) == 2  # the scale, and what matched


@pytest.mark.parametrize("config", ["rslora", "dora", "lokr"])
def test_diffusers_metadata_and_a_named_adapter_give_the_same(models, files, load, config):
    adapted = peft.get_peft_model(oracle(files, "z_image"), options := CONFIGS[config](), "student")
    train(adapted)
    inner = adapted.base_model.model.state_dict()
    tensors = {f"transformer.{key}": tensor for key, tensor in inner.items() if ".student" in key}
    settings = {f"transformer.{name}": value for name, value in options.to_dict().items()} | {"text_encoder.r": 1}
    name = loras.write(models, tensors, {"lora_adapter_metadata": json.dumps(settings, default=list)})
    assert_merges_alike(files, "z_image", Lora.run(load("z_image", "mlx")[0], name, 1)[0], adapted.merge_and_unload())


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_the_scale_reaches_the_picture(models, load, engine):
    (model, prompts), tensors = load("hidream_o1", engine), loras.lora({"t_embedder1.mlp.0": (64, 256)}, "peft")
    scaled = Lora.run(model, loras.write_adapter(models, tensors, PLAIN), 1)[0]
    doubled = Lora.run(model, loras.write(models, tensors), 2)[0]
    expected = calls.sample(doubled, prompts, steps=1)
    assert relative_error(calls.sample(scaled, prompts, steps=1), expected) < 1e-6
    assert relative_error(calls.sample(model, prompts, steps=1), expected) > 0.01


@pytest.mark.parametrize("config", [peft.LoraConfig, peft.LoHaConfig, peft.LoKrConfig])
def test_every_option_of_peft_is_classified(config):
    known = peft_options.HONOURED | peft_options.WITHOUT_EFFECT | peft_options.REFUSED.keys()
    assert {field.name for field in dataclasses.fields(config)} - known == set()


def scale(models, config, tensors=TENSORS, **options):
    read = read_lora(models / "loras" / loras.write_adapter(models, tensors, config, **options))
    return float(read.tensors[f"{MODULE}.lora_B.weight"][0, 0] / tensors[f"{MODULE}.lora_B.weight"][0, 0])


@pytest.mark.parametrize(
    "config",
    [
        json.dumps(PLAIN).encode("utf-8-sig"),
        json.dumps(PLAIN, indent=2).replace("\n", "\r\n").encode("utf-16"),
        {"r": "4", "lora_alpha": " 8.0", "use_rslora": "false", "use_dora": "False", "bias": "none"},
        {"lora_alpha": 4, "use_rslora": "true"},
        PLAIN | {"lora_alpha": 1, "alpha_pattern": {"to_q": "8"}, "rank_pattern": None, "use_rslora": None},
        PLAIN | {"init_lora_weights": "gaussian", "bias": "lora_only", "modules_to_save": []},
    ],
)
def test_a_config_as_users_save_it_gives_the_same_scale(models, config):
    assert scale(models, config) == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"", "is damaged"),
        (json.dumps(PLAIN).encode()[:-5], "is damaged"),
        (b"\xff\xfe\xfd", "is damaged"),
        (b"<!DOCTYPE html>", "is damaged"),
        ([], "holds no options"),
        ({}, "holds no options"),
        (PLAIN | {"lora_alpha": "eight"}, 'has "eight" in lora_alpha'),
        (PLAIN | {"lora_alpha": float("nan")}, "has NaN in lora_alpha"),
        (PLAIN | {"alpha_pattern": {"to_q": True}}, "has true in alpha_pattern"),
        (PLAIN | {"alpha_pattern": {"*.to_q": 1}}, "has alpha_pattern .* no table of regular expressions"),
        (PLAIN | {"rank_pattern": ["to_q"]}, "has rank_pattern"),
        (PLAIN | {"use_rslora": "maybe"}, 'has use_rslora "maybe"'),
        (PLAIN | {"r": 16}, "is for another file: .* rank 16, but the tensors have rank 4"),
        (PLAIN | {"use_dora": True}, "is for another file: it sets use_dora"),
        (PLAIN | {"peft_type": "LOKR"}, "is for another file: its peft_type is LOKR"),
        (PLAIN | {"peft_type": "ADALORA"}, 'sets peft_type to "ADALORA"'),
        (PLAIN | {"init_lora_weights": "pissa_niter_4"}, 'sets init_lora_weights to "pissa_niter_4"'),
        (PLAIN | {"modules_to_save": ["proj_out"]}, "sets modules_to_save"),
        (PLAIN | {"lora_bias": True}, "sets lora_bias"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(models, config, message):
    with pytest.raises(QwenBridgeError, match=f"The adapter_config.json beside adapter_model.safetensors {message}"):
        scale(models, config)


def test_trained_biases_are_refused(models):
    with pytest.raises(QwenBridgeError, match='sets bias to "all"'):
        scale(models, PLAIN | {"bias": "all"}, TENSORS | {"x_embedder.bias": torch.ones(256)})


@pytest.mark.parametrize(
    ("config", "name", "expected", "message"),
    [
        (PLAIN, "other.safetensors", 1, "beside other.safetensors is not read"),
        (b"damaged", "other.safetensors", 1, "beside other.safetensors is not read"),
        (None, "adapter_model.safetensors", 1, "has no adapter_config.json"),
        ({"r": 4}, "adapter_model.safetensors", 1, "does not give both lora_alpha and a rank"),
        (PLAIN | {"use_novelty": True}, "adapter_model.safetensors", 2, "does not know and leaves out: use_novelty"),
    ],
)
def test_what_is_left_out_gets_a_warning(models, config, name, expected, message):
    assert scale(models, config, name=name) == expected
    assert message in calls.shown(scale, models, config, name=name)


def test_metadata_for_keys_that_were_renamed_since_gets_a_warning(models):
    metadata = {"lora_adapter_metadata": json.dumps({f"transformer.{name}": PLAIN[name] for name in PLAIN})}
    for kind, is_told in (("peft", True), ("lora", False)):  # the second has its own alpha
        name = loras.write(models, loras.lora({"diffusion_model.layers.0.attention.to_q": (256, 256)}, kind), metadata)
        told = "no options for the keys that start with diffusion_model, so their scale is taken as 1"
        assert (told in calls.warned(read_lora, models / "loras" / name)) == is_told


def test_a_lora_with_its_own_alpha_is_left_alone(models):
    tensors = TENSORS | {f"{MODULE}.alpha": torch.tensor(2.0)}
    assert scale(models, PLAIN, tensors) == 1
    assert calls.shown(scale, models, PLAIN, tensors, name="other.safetensors") == ""


def test_any_config_gives_a_finite_scale_or_a_message(models):
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text("48.e-(to_q", max_size=4)
    values = leaves | st.lists(leaves, max_size=2) | st.dictionaries(st.sampled_from(["to_q", "(", ".*"]), leaves)
    names = st.sampled_from(sorted(peft_options.HONOURED | {"peft_type", "init_lora_weights"}))

    @given(st.dictionaries(names, values, max_size=2))
    def check(changes):
        try:
            assert torch.tensor(scale(models, PLAIN | changes)).isfinite()
        except QwenBridgeError as error:
            assert "adapter_config.json" in str(error)

    check()
