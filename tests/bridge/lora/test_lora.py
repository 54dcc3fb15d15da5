"""The stock LoRA loaders on MLX models, against ComfyUI's torch models and its own arithmetic."""

import comfy.lora
import mlx.core as mx
import nodes
import pytest
import torch

from qwenbridge import QwenBridgeError
from support import calls, loras, quantised, tiny
from support.compare import relative_error
from support.files import encode, sample
from support.graph import Graph

IMG_IN = "diffusion_model.img_in"


@pytest.fixture(scope="module")
def load(files):
    return calls.models_with_prompts(files)


def with_lora(model, name, strength=1.0):
    return nodes.LoraLoaderModelOnly().load_lora_model_only(model, name, strength)[0]


def merged_twin(models, files, tensors, lora, strength):
    """A model whose file holds `tensors` with the LoRA merged in by ComfyUI."""
    keys = {f"diffusion_model.{name.removesuffix('.weight')}": name for name in tensors}
    merged = {
        name: comfy.lora.calculate_weight([(strength, patch, 1, None, None)], tensors[name].clone(), name)
        for name, patch in comfy.lora.load_lora(lora, keys).items()
    }
    name = f"merged/{len(list(models.glob('diffusion_models/merged/*')))}/{files.model_name}"
    tiny.save(tensors | merged, models / "diffusion_models" / name)
    return calls.load(files, model_name=name).model


@pytest.mark.parametrize(
    ("family", "kind"),
    [("hidream_o1", kind) for kind in loras.KINDS]
    + [("z_image", kind) for kind in ("lora", "lokr", "dora")]
    + [("flux2_klein", kind) for kind in ("lora", "loha")],
)
def test_every_kind_matches_cores_torch_model(models, files, load, family, kind):
    name = loras.write(models, loras.lora(loras.matrices(files[family].architecture), kind))
    (on_mlx, prompts), (on_torch, _) = load(family, "mlx"), load(family, "torch")
    expected = calls.sample(with_lora(on_torch, name, 0.7), prompts, steps=1)
    assert relative_error(calls.sample(with_lora(on_mlx, name, 0.7), prompts, steps=1), expected) < 1e-4
    assert relative_error(calls.sample(on_torch, prompts, steps=1), expected) > 0.01


@pytest.mark.parametrize("kind", ["lora", "lokr", "dora", "loha", "diff"])
def test_qwen_image_21_matches_the_merged_weights(models, files, load, kind):
    qwen, (model, prompts) = files["qwen_image_21"], load("qwen_image_21", "mlx")
    lora = loras.lora(loras.matrices(qwen.architecture), kind)
    expected = calls.sample(merged_twin(models, qwen, tiny.weights(qwen.architecture), lora, 0.7), prompts)
    assert relative_error(calls.sample(with_lora(model, loras.write(models, lora), 0.7), prompts), expected) < 1e-4
    assert relative_error(calls.sample(model, prompts), expected) > 0.01


def test_a_stack_keeps_its_order_and_leaves_no_trace(models, load):
    shapes = loras.matrices(tiny.HIDREAM_O1)
    norms = {"diffusion_model.language_model.norm": (tiny.TEXT_WIDTH,)}
    biases = {"diffusion_model.final_layer2.linear.diff_b": torch.linspace(-1, 1, 3072)}
    stack = [
        (loras.write(models, loras.lora(shapes, "lora", 1)), 1.5),
        (loras.write(models, loras.lora(shapes, "dora", 2)), 0.5),
        (loras.write(models, loras.lora(shapes, "lokr", 3)), -0.8),
        (loras.write(models, loras.lora(norms, "diff", 4) | biases), 1),
    ]
    results = []
    for engine in ("mlx", "torch"):
        model, prompts = load("hidream_o1", engine)
        before, patched = calls.sample(model, prompts), model
        for name, strength in stack:
            patched = with_lora(patched, name, strength)
        # The same prompt as just before, so a cache that outlived the change would show.
        results.append(calls.sample(patched, prompts))
        assert torch.equal(calls.sample(model, prompts), before)
    assert relative_error(*results) < 1e-4


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_a_run_after_a_change_of_patches_equals_a_fresh_one(models, files, load, engine):
    name = loras.write(models, loras.lora(loras.matrices(tiny.HIDREAM_O1, within="language_model")))
    model, prompts = load("hidream_o1", engine)
    calls.sample(model, prompts)
    fresh = calls.load(files["hidream_o1"], engine).model
    assert torch.equal(calls.sample(with_lora(model, name), prompts), calls.sample(with_lora(fresh, name), prompts))


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
def test_split_q_k_v_land_on_the_fused_weight(models, load, kind):
    shapes = {f"diffusion_model.layers.1.attention.to_{part}": (256, 256) for part in "qkv"}
    name = loras.write(models, loras.lora(shapes, kind))
    (on_mlx, prompts), (on_torch, _) = load("z_image", "mlx"), load("z_image", "torch")
    expected = calls.sample(with_lora(on_torch, name), prompts, steps=1)
    assert relative_error(calls.sample(with_lora(on_mlx, name), prompts, steps=1), expected) < 1e-4
    assert relative_error(calls.sample(on_torch, prompts, steps=1), expected) > 0.01


@pytest.mark.parametrize("prefix", ["transformer.", "", "diffusion_model."])
def test_qwen_image_21s_split_mlp_lands_on_the_fused_weight(models, load, prefix):
    model, prompts = load("qwen_image_21", "mlx")
    fused = loras.lora({"diffusion_model.transformer_blocks.0.img_mlp.gate_up": (768, 128)}, "peft")
    (up, down), split = fused.values(), {}
    for part, rows in zip(("gate_layer", "proj"), up.chunk(2), strict=True):
        stem = f"{prefix}transformer_blocks.0.img_mlp.{part}"
        split |= {f"{stem}.lora_B.weight": rows.clone(), f"{stem}.lora_A.weight": down.clone()}
    expected, result = (calls.sample(with_lora(model, loras.write(models, each)), prompts) for each in (fused, split))
    assert relative_error(result, expected) < 1e-5


@pytest.mark.parametrize("kind", ["lora", "diff"])
def test_only_the_prompts_rows_of_the_embedding_table_are_patched(models, load, kind):
    table = {"diffusion_model.language_model.embed_tokens": (151936, tiny.TEXT_WIDTH)}
    name = loras.write(models, loras.lora(table, kind))
    (on_mlx, prompts), (on_torch, _) = load("hidream_o1", "mlx"), load("hidream_o1", "torch")
    expected = calls.sample(with_lora(on_torch, name, 8), prompts)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert relative_error(calls.sample(with_lora(on_mlx, name, 8), prompts), expected) < 1e-4
    assert mx.get_peak_memory() - before < 151936 * tiny.TEXT_WIDTH  # a quarter of the table
    assert relative_error(calls.sample(on_torch, prompts), expected) > 0.01


def test_load_lora_changes_model_and_encoder_through_the_server(server, models, files):
    tensors = loras.lora(loras.matrices(tiny.Z_IMAGE))
    tensors |= loras.lora(loras.matrices(tiny.QWEN3, "text_encoders.qwen3_4b.transformer."), "lora", 1)
    name, results = loras.write(models, tensors), []
    for engine, strength_clip in (("mlx", 0.6), ("torch", 0.6), ("mlx", 0)):
        graph = Graph(server)
        loader = graph.add("QwenBridgeLoader", **files["z_image"].loader_inputs(engine))
        strengths = {"strength_model": 0.8, "strength_clip": strength_clip}
        lora = graph.add("LoraLoader", model=loader[0], clip=loader[1], lora_name=name, **strengths)
        results.append(graph.result(sample(graph, lora[0], encode(graph, lora[1]))[0]))
    assert relative_error(results[0], results[1]) < 1e-4
    assert relative_error(results[2], results[1]) > 1e-3


@pytest.mark.parametrize("kind", ["lora", "lokr", "dora"])
def test_on_quantised_and_rotated_weights_it_matches_the_merged_twin(models, files, load, kind):
    z_image, (_, prompts) = files["z_image"], load("z_image", "mlx")
    name = f"mixed_{kind}/{z_image.model_name}"
    formats = ["int8_convrot", "fp8", "nvfp4_awq", "w4a4"]
    twin = quantised.save(tiny.weights(tiny.Z_IMAGE), models / "diffusion_models" / name, formats)
    lora = loras.lora(loras.matrices(tiny.Z_IMAGE), kind)
    model = with_lora(calls.load(z_image, model_name=name).model, loras.write(models, lora))
    expected = calls.sample(merged_twin(models, z_image, twin, lora, 1), prompts, steps=1)
    assert relative_error(calls.sample(model, prompts, steps=1), expected) < 1e-4


def test_a_weak_lora_keeps_its_effect_on_4_bit_weights(models, files, load):
    full, prompts = load("z_image", "mlx")
    name = loras.write(models, loras.lora(loras.matrices(tiny.Z_IMAGE, within="feed_forward")))

    def effect(model):
        return calls.sample(with_lora(model, name, 0.02), prompts, steps=1) - calls.sample(model, prompts, steps=1)

    # Merged and quantised again, the change would be rounding noise of many times its size.
    assert relative_error(effect(calls.load(files["z_image"], quantize="4bit").model), effect(full)) < 0.5


def test_another_strength_reads_no_weights_again(reads, models, files, load):
    _, prompts = load("z_image", "mlx")
    model = calls.load(files["z_image"], quantize="8bit").model
    name = loras.write(models, loras.lora(loras.matrices(tiny.Z_IMAGE)))
    first = calls.sample(with_lora(model, name), prompts, steps=1)
    reads.clear()
    assert relative_error(calls.sample(with_lora(model, name, 0.5), prompts, steps=1), first) > 0.01
    assert reads == []


@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"diffusion_model.input_blocks.1.proj_in": (64, 64)}, "No layer of this LoRA matches"),
        ({"diffusion_model.layers.0.attention.out": (256, 512)}, r"out.weight is \[256, 512\].*\[256, 256\]"),
        ({"diffusion_model.layers.0.attention.to_k": (128, 256)}, r"qkv.weight is \[128, 256\].*\[256, 256\]"),
    ],
)
def test_a_lora_for_another_model_is_an_error(models, load, engine, shapes, message):
    with pytest.raises(QwenBridgeError, match=message):
        with_lora(load("z_image", engine)[0], loras.write(models, loras.lora(shapes)))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (loras.lora({"transformer.transformer_blocks.0.norm1.linear": (768, 128)}), "No layer of this LoRA matches"),
        (loras.lora({IMG_IN: (128, 128)}) | {f"{IMG_IN}.dora_scale": torch.ones(128)}, r"is \[128\], where"),
        ({f"{IMG_IN}.oft_blocks": torch.ones(4, 16, 16)}, r"is \[64, 128\], where"),
    ],
    ids=["a layer of FLUX.1", "magnitudes without an axis", "OFT"],
)
def test_what_core_would_take_and_then_not_apply_is_an_error(models, load, tensors, message):
    with pytest.raises(QwenBridgeError, match=message):
        with_lora(load("flux2_klein", "mlx")[0], loras.write(models, tensors))
