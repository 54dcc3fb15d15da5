"""Names in any spelling find their weight, and a change that a file holds twice is applied once."""

import re
from functools import cache
from pkgutil import resolve_name

import nodes
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge.bridge.lora.names import encoder_names, model_names
from qwenbridge.checkpoints.architecture import other_names_of
from qwenbridge.nodes.lora import Lora
from support import calls, loras, mlx_saves, tiny
from support.files import FILES

FUSED = {
    "z_image": "layers.0.attention.qkv",
    "flux2_klein": "double_blocks.0.img_attn.qkv",
    "qwen_image_21": "transformer_blocks.0.img_mlp.gate_up",
    "flux3_klein": "single_blocks.0.qkv",
}
OUT = {"layers.0.attention.out": (256, 256)}
weights = cache(tiny.weights)


@pytest.fixture(scope="module")
def load(files):
    return cache(lambda family, engine="mlx": calls.load(files[family], engine))


def same(first, second, architecture=tiny.Z_IMAGE):
    first, second = (loras.changed_weights(each, weights(architecture)) for each in (first, second))
    return bool(first) and first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def ours(model, models, tensors):
    return Lora.run(model, loras.write(models, tensors), 1)[0]


def stock(model, models, tensors):
    return nodes.LoraLoaderModelOnly().load_lora_model_only(model, loras.write(models, tensors), 1)[0]


def shown(model, models, tensors):
    return calls.shown(Lora.run, model, loras.write(models, tensors), 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_wrapping_of_any_module_finds_its_weight(files, load, family):
    architecture = files[family].architecture
    names = model_names(load(family).model.model, type(architecture))
    wrappers = ["base_model.model.", "transformer.", "lora_unet_", "_", "diffusion_model.", "_orig_mod.", "module."]
    modules = [name.removesuffix(".weight") for name in architecture.shapes() if name.endswith(".weight")]

    assert [names.target(module) for module in modules] == [f"diffusion_model.{module}.weight" for module in modules]

    @given(st.lists(st.sampled_from(wrappers), max_size=3), st.sampled_from(modules), st.sampled_from("._-"))
    def check(prefixes, module, separator):
        name = "".join(prefixes) + module.replace(".", separator)
        assert names.target(name) == names.target(name.lower()) == f"diffusion_model.{module}.weight"
        assert names.target(f"text_encoder.{name}") is None
        assert names.target(f"controlnet.{name}") is None

    check()


@mlx_saves.needs_mflux
@pytest.mark.parametrize(
    ("family", "mapping"),
    [
        ("krea_2", "krea2.weights.krea2_lora_mapping:Krea2LoRAMapping"),
        ("flux3_klein", "flux3.weights.flux3_lora_mapping:Flux3LoRAMapping"),
        ("qwen_image", "qwen.weights.qwen_lora_mapping:QwenLoRAMapping"),
    ],
)
def test_all_names_that_mflux_takes_for_a_layer_find_the_same_rows(files, load, family, mapping):
    names = model_names(load(family).model.model, type(files[family].architecture))
    layers = resolve_name(f"mflux.models.{mapping}").get_mapping()
    found = []
    for layer in layers:
        spellings = {re.sub(r"\.lora[._].*", "", each.format(block=0)) for each in layer.possible_down_patterns}
        targets = {each: names.target(each) for each in spellings}
        assert None not in targets.values(), targets
        found += set(targets.values())
    assert len(set(found)) == len(found) == len(layers)


def test_load_lora_takes_the_names_of_diffusers_and_of_split_weights(models, load):
    for family, theirs, usual in (
        ("krea_2", "transformer.text_fusion.refiner_blocks.0.attn.to_q", "txtfusion.refiner_blocks.0.attn.wq"),
        ("krea_2", "lycoris_transformer_blocks_1_attn_to_gate", "blocks.1.attn.gate"),
        ("flux3_klein", "diffusion_model.content_mode_blocks.image.0.k_proj", "content_mode_blocks.image.0.qkv"),
    ):
        model, architecture = load(family).model, FILES[family].architecture
        key = f"{usual}.weight"
        width = architecture.shapes()[key][1]
        tensors = loras.lora({theirs: (width, width)})
        assert same(stock(model, models, tensors), ours(model, models, tensors), architecture)
        (changed,) = loras.changed_weights(stock(model, models, tensors), weights(architecture)).items()
        rows = (changed[1] != weights(architecture)[key]).any(dim=1).nonzero().flatten().tolist()
        first = width if usual.endswith("qkv") else 0
        assert (changed[0], rows) == (key, list(range(first, first + width)))


def test_a_denoisers_names_do_not_reach_an_encoder_with_the_same_modules(load):
    names = encoder_names(load("qwen_image_21").clip.cond_stage_model)
    assert names.target("model.language_model.layers.0.mlp.up_proj") is None
    assert names.target("text_encoder.model.language_model.layers.0.mlp.up_proj").endswith("0.mlp.up_proj.weight")


@pytest.mark.parametrize(
    ("family", "engine"), [(family, "mlx") for family in FUSED] + [("z_image", "torch"), ("flux2_klein", "torch")]
)
@pytest.mark.parametrize("prefix", ["lora_unet_", "diffusion_model.", "base_model.model."])
def test_a_fused_weight_wins_over_its_parts(models, files, load, family, engine, prefix):
    architecture, model, module = files[family].architecture, load(family, engine).model, FUSED[family]
    rows, columns = architecture.shapes()[f"{module}.weight"]

    def spelled(name):
        return prefix + (name.replace(".", "_") if prefix.endswith("_") else name)

    fused = loras.lora({spelled(module): (rows, columns)})
    parts = loras.lora(
        {spelled(part.name): (part.rows, columns) for part in other_names_of(architecture, module, rows)}
    )
    expected = stock(model, models, loras.lora({f"diffusion_model.{module}": (rows, columns)}))
    assert same(ours(model, models, fused | parts), expected, architecture)
    text = shown(model, models, fused | parts)
    assert f"Keys passed over ({len(parts)}): {min(parts)}" in text
    assert "Matched 1 layer " in text
    assert "did not match" not in text


@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize(
    "spellings",
    [
        [("lora_unet_layers_0_attention_out", "lora"), ("lora_unet_layers_0_attention_to_out_0", "lora")],
        [("lora_unet_layers_0_attention_out", "lora"), ("transformer.layers.0.attention.to_out.0", "peft")],
        [("diffusion_model.layers.0.attention.out", "lora"), ("model.layers.0.attention.out", "lokr")],
        [("diffusion_model.layers.0.attention.out", kind) for kind in ("lora", "peft")],
        [("diffusion_model.layers.0.attention.out", kind) for kind in ("peft", "diff")],
        [("transformer.layers.0.attention.to_q", "peft"), ("transformer.layers.0.attention.qkv", "peft")],
    ],
)
def test_of_two_spellings_the_stock_loaders_is_applied(models, load, engine, spellings):
    model, tensors = load("z_image", engine).model, {}
    for seed, (name, kind) in enumerate(spellings):
        tensors |= loras.lora({name: (768 if name.endswith("qkv") else 256, 256)}, kind, seed)
    assert same(ours(model, models, tensors), stock(model, models, tensors))
    text = shown(model, models, tensors)
    assert "Keys passed over" in text
    assert "did not match" not in text


def named(adapter, seed):
    return {key.replace(".weight", f".{adapter}.weight"): each for key, each in loras.lora(OUT, "peft", seed).items()}


def test_several_adapters_are_ambiguous_unless_one_is_the_default(models, load):
    model = load("z_image").model
    with pytest.raises(QwenBridgeError, match=r"holds 2 adapters \(critic, student\), and does not say which"):
        ours(model, models, named("student", 0) | named("critic", 1))
    both = named("default", 0) | named("critic", 1)
    assert same(ours(model, models, both), ours(model, models, loras.lora(OUT, "peft", 0)))
    assert "(critic, default). Only default is applied" in shown(model, models, both)


def test_keys_are_reported_as_the_file_has_them(models, load):
    tensors = loras.lora(OUT, "peft") | named("default", 1) | {"other.lora_A.default.weight": torch.ones(4, 4)}
    text = shown(load("z_image").model, models, tensors)
    assert "passed over (2): layers.0.attention.out.lora_A.default.weight" in text
    assert "did not match (1): other.lora_A.default.weight." in text
