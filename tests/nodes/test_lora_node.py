"""QwenBridge LoRA: every trainer's naming gives the result of ComfyUI's own, and the node says what matched."""

import json
from functools import partial

import nodes
import pytest
import torch
from comfy_server import JobError

from qwenbridge import QwenBridgeError
from qwenbridge.bridge.lora.file import read_lora
from qwenbridge.nodes.lora import Lora
from support import calls, loras, tiny
from support.compare import relative_error
from support.files import encode, sample
from support.graph import Graph

# By family: a module in ComfyUI's files, its name or the names of its parts in diffusers, and its shape.
MODULES = {
    "hidream_o1": [
        ("language_model.layers.0.self_attn.q_proj", None, (256, 64)),
        ("t_embedder1.mlp.0", None, (64, 256)),
    ],
    "z_image": [
        ("layers.0.attention.qkv", [f"layers.0.attention.to_{part}" for part in "qkv"], (768, 256)),
        ("layers.1.attention.out", ["layers.1.attention.to_out.0"], (256, 256)),
        ("final_layer.linear", ["all_final_layer.2-1.linear"], (64, 256)),
    ],
    "flux2_klein": [
        ("double_blocks.0.txt_attn.qkv", [f"transformer_blocks.0.attn.add_{p}_proj" for p in "qkv"], (384, 128)),
        ("single_blocks.1.linear1", ["single_transformer_blocks.1.attn.to_qkv_mlp_proj"], (1152, 128)),
        ("single_stream_modulation.lin", ["single_stream_modulation.linear"], (384, 128)),
    ],
    "qwen_image_21": [
        (
            "transformer_blocks.0.img_mlp.gate_up",
            ["transformer_blocks.0.img_mlp.gate_layer", "transformer_blocks.0.img_mlp.proj"],
            (768, 128),
        ),
    ],
}
KOHYA, PEFT, PEFT_NAMED = ("lora_down", "lora_up"), ("lora_A", "lora_B"), ("lora_A.default", "lora_B.default")
STYLES = {
    "diffusion_model.": PEFT, "diffusion_model.model.": PEFT, "model.": PEFT_NAMED, "transformer.": PEFT,
    "": PEFT_NAMED, "base_model.model.": PEFT, "base_model.model.model.": PEFT,
    "lora_unet_": KOHYA, "lora_transformer_": KOHYA, "lycoris_": KOHYA, "lora_unet__": KOHYA,
    "pipe.dit._orig_mod.": ("lora_A.student", "lora_B.student"),
}  # fmt: skip
ON_BOTH = [(family, engine) for family in MODULES for engine in ("mlx", "torch")][:-1]


@pytest.fixture(scope="module")
def load(files):
    return calls.models_with_prompts(files)


def spelled(family, prefix, in_parts):
    """One and the same change to a family's modules, in a trainer's style."""
    tensors, (down_name, up_name) = {}, STYLES[prefix]
    for module, parts, shape in MODULES[family]:
        up, down = loras.lora({"": shape}, "peft").values()
        names = parts if in_parts and parts else [module]
        for name, rows in zip(names, up.chunk(len(names)), strict=True):
            stem = prefix + (name.replace(".", "_") if prefix.endswith("_") else name)
            tensors |= {f"{stem}.{down_name}.weight": down.clone(), f"{stem}.{up_name}.weight": rows.clone()}
    return tensors


def stock(model, name):
    return nodes.LoraLoaderModelOnly().load_lora_model_only(model, name, 1)[0]


@pytest.mark.parametrize(("family", "engine"), ON_BOTH)
def test_every_naming_gives_the_same_picture(models, load, family, engine):
    model, prompts = load(family, engine)
    native = loras.write(models, spelled(family, "diffusion_model.", False))
    expected = calls.sample(stock(model, native), prompts, steps=1)
    assert relative_error(calls.sample(model, prompts, steps=1), expected) > 0.01
    for in_parts in (False, True):
        targets = []
        for prefix in STYLES:
            name = loras.write(models, spelled(family, prefix, in_parts))
            assert "did not match" not in calls.shown(Lora.run, model, name, 1)
            patched = Lora.run(model, name, 1)[0]
            targets.append({key: [patch[3] for patch in patches] for key, patches in patched.patches.items()})
        assert all(each == targets[0] for each in targets)
        assert relative_error(calls.sample(patched, prompts, steps=1), expected) < 1e-5


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_kleins_last_modulation_has_its_halves_swapped_in_diffusers(models, load, engine):
    model, prompts = load("flux2_klein", engine)
    native = loras.lora({"diffusion_model.final_layer.adaLN_modulation.1": (256, 128)}, "peft")
    up, down = native.values()
    swapped = {"norm_out.linear.lora_B.weight": up.roll(128, 0), "norm_out.linear.lora_A.weight": down}
    expected = calls.sample(stock(model, loras.write(models, native)), prompts, steps=1)
    patched = Lora.run(model, loras.write(models, swapped), 1)[0]
    assert relative_error(calls.sample(patched, prompts, steps=1), expected) < 1e-5


def test_an_alpha_in_diffusers_metadata_counts(models, load):
    model, prompts = load("hidream_o1", "mlx")
    tensors = spelled("hidream_o1", "transformer.", False)
    metadata = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 2, "transformer.r": loras.RANK})}
    with_alpha = Lora.run(model, loras.write(models, tensors, metadata), 1)[0]
    halved = Lora.run(model, loras.write(models, tensors), 0.5)[0]
    assert relative_error(calls.sample(with_alpha, prompts), calls.sample(halved, prompts)) < 1e-6


@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize("stem", ["text_encoder.model.layers.0.mlp.up_proj", "lora_te_layers_0_mlp_up_proj"])
def test_a_text_encoders_layers_match_too(models, files, engine, stem):
    model, clip, _ = calls.load(files["z_image"], engine)
    native = loras.write(models, loras.lora({"text_encoders.transformer.model.layers.0.mlp.up_proj": (64, 64)}))
    changed = nodes.LoraLoader().load_lora(model, clip, native, 1, 1)[1]
    ours = Lora.run(model, loras.write(models, loras.lora({stem: (64, 64)})), 1, clip)[1]
    plain, expected, result = (calls.encode(each).positive[0][0] for each in (clip, changed, ours))
    assert relative_error(result, expected) < 1e-6 < 1e-3 < relative_error(plain, expected)


@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize("ending", ["lora_magnitude_vector", "lora_magnitude_vector.weight", "magnitude"])
def test_a_peft_dora_scales_each_changed_row_to_its_magnitude(models, load, engine, ending):
    (model, prompts), stem = load("z_image", engine), "transformer.layers.0.attention.to_v"
    tensors, magnitudes = loras.lora({stem: (256, 256)}, "peft"), torch.linspace(0.5, 2, 256)
    (up, down), weight = tensors.values(), tiny.weights(tiny.Z_IMAGE)["layers.0.attention.qkv.weight"][512:]
    changed = weight + up @ down
    diff = {f"{stem}.diff": changed * (magnitudes / changed.norm(dim=1))[:, None] - weight}
    result, expected, plain = (
        calls.sample(Lora.run(model, loras.write(models, each), 0.7)[0], prompts, steps=1)
        for each in (tensors | {f"{stem}.{ending}": magnitudes}, diff, tensors)
    )
    assert relative_error(result, expected) < 1e-5 < 1e-3 < relative_error(plain, expected)


def test_layers_and_biases_that_the_model_lacks_do_not_count_as_matched(models, load):
    tensors = spelled("flux2_klein", "transformer.", True) | {"diffusion_model.img_in.diff_b": torch.ones(128)}
    tensors |= loras.lora({"transformer.transformer_blocks.0.norm1.linear": (768, 128)}, "diff")
    shown = calls.shown(Lora.run, load("flux2_klein", "mlx")[0], loras.write(models, tensors), 1)
    assert "Matched 5 layers" in shown
    assert "did not match (2): diffusion_model.img_in.diff_b, transformer.transformer_blocks.0.norm1" in shown


def test_the_node_shows_what_matched_and_what_did_not(server, models, files):
    def run(tensors):
        graph = Graph(server)
        loader = graph.add("QwenBridgeLoader", **files["hidream_o1"].loader_inputs())
        lora = graph.add("QwenBridgeLora", model=loader[0], lora_name=loras.write(models, tensors), strength=1)
        graph.result(sample(graph, lora[0], encode(graph, loader[1]))[0])
        return graph.shown(lora)

    stranger = loras.lora({"unet.mid_block": (8, 8)}, "diff")
    with pytest.raises(JobError, match=r"No layer of .* matches this HiDream-O1 model. Its keys look like unet.mid"):
        run(stranger)
    shown = run(spelled("hidream_o1", "model.", False) | stranger)
    assert "Matched 2 layers of the model and 0 of the text encoder." in shown
    assert "Keys that did not match (1): unet.mid_block.diff." in shown


@pytest.mark.parametrize("kind", loras.KINDS)
def test_wrong_shapes_are_an_error(models, load, kind):
    name = loras.write(models, loras.lora({"model.t_embedder1.mlp.0": (128, 256)}, kind))
    with pytest.raises(QwenBridgeError, match=r"is \[128, 256\], where the model's is \[64, 256\]"):
        Lora.run(load("hidream_o1", "mlx")[0], name, 1)


@pytest.mark.parametrize(
    ("kind", "lost"),
    [("lora", "lora_down.weight"), ("loha", "hada_w2_b"), ("lokr", "lokr_w1"), ("lokr_split", "lokr_w2")],
)
def test_half_a_lora_is_an_error(models, load, kind, lost):
    tensors = {key: each for key, each in loras.lora(HEAD, kind).items() if not key.endswith((lost, f"{lost}_a"))}
    with pytest.raises(QwenBridgeError, match=f"lacks model.t_embedder1.mlp.0.{lost}: it is incomplete"):
        Lora.run(load("hidream_o1", "mlx")[0], loras.write(models, tensors), 1)


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_a_full_rank_lokr_does_not_use_its_alpha(models, load, engine):
    """ai-toolkit's is infinite in float16."""
    (model, prompts), tensors = load("hidream_o1", engine), loras.lora(HEAD, "lokr")
    infinite = tensors | {"model.t_embedder1.mlp.0.alpha": torch.tensor(9999999999.0).half()}
    patched = (Lora.run(model, loras.write(models, each), 1)[0] for each in (tensors, infinite))
    assert torch.equal(*(calls.sample(each, prompts, steps=1) for each in patched))


def test_a_lora_of_rank_0_is_an_error(models, load):
    empty = {"lora_up.weight": torch.ones(64, 0), "lora_down.weight": torch.ones(0, 256)}
    name = loras.write(models, loras.lora(HEAD) | {f"model.t_embedder1.mlp.0.{key}": empty[key] for key in empty})
    with pytest.raises(QwenBridgeError, match=r"does not fit this model: .* is \[64, 0, 0, 256\]"):
        Lora.run(load("hidream_o1", "mlx")[0], name, 1)


@pytest.mark.parametrize(("alpha", "shown"), [([1.0, 2.0], r"\[1.0, 2.0\]"), (float("nan"), "nan")])
def test_an_alpha_that_is_not_one_number_is_named(models, load, alpha, shown):
    name = loras.write(models, loras.lora(HEAD) | {"model.t_embedder1.mlp.0.alpha": torch.tensor(alpha)})
    with pytest.raises(QwenBridgeError, match=f"mlp.0.alpha is {shown}, not one number"):
        Lora.run(load("hidream_o1", "mlx")[0], name, 1)


def test_a_name_cannot_leave_the_lora_folder(models, load):
    tiny.save(spelled("hidream_o1", "model.", False), models / "outside.safetensors")
    with pytest.raises(QwenBridgeError, match="is not in models/loras"):
        Lora.run(load("hidream_o1", "mlx")[0], "../outside.safetensors", 1)


HEAD = {"model.t_embedder1.mlp.0": (64, 256)}
FOR_ENCODER = {"lora_te_layers_0_mlp_up_proj": (64, 64)}


def test_one_layer_is_counted_once_and_in_the_singular(models, load):
    tensors = loras.lora(HEAD) | {"model.t_embedder1.mlp.0.diff_b": torch.ones(64)}
    shown = calls.shown(Lora.run, load("hidream_o1", "mlx")[0], loras.write(models, tensors), 1)
    assert shown == "Matched 1 layer of the model and 0 of the text encoder."


def test_the_clip_is_asked_for_only_where_it_would_help(models, files):
    model, clip, _ = calls.load(files["z_image"])
    stranger, for_encoder = loras.lora({"unet.mid_block": (8, 8)}), loras.lora(FOR_ENCODER)
    for given in (None, clip):
        with pytest.raises(QwenBridgeError, match=r"Choose a LoRA that was made for this model\.$") as raised:
            Lora.run(model, loras.write(models, stranger), 1, given)
        assert "clip" not in str(raised.value)
    with pytest.raises(QwenBridgeError, match=r"changes only a text encoder\. Connect the clip"):
        Lora.run(model, loras.write(models, for_encoder), 1)
    both = loras.write(models, for_encoder | spelled("z_image", "transformer.", True))
    assert "Connect the clip to apply the keys for the text encoder (3)" in calls.shown(Lora.run, model, both, 1)
    assert calls.shown(Lora.run, model, both, 1, clip) == "Matched 5 layers of the model and 1 of the text encoder."


def test_no_clip_is_asked_for_by_a_model_without_a_text_encoder(models, load):
    model, for_encoder = load("hidream_o1", "mlx")[0], loras.lora(FOR_ENCODER)
    with pytest.raises(QwenBridgeError, match=r"matches this HiDream-O1 model\. Its keys look like lora_te_"):
        Lora.run(model, loras.write(models, for_encoder), 1)
    warned = calls.warned(Lora.run, model, loras.write(models, for_encoder | loras.lora(HEAD)), 1)
    assert warned.startswith("Keys that did not match (3): lora_te_")


def test_a_clip_output_without_its_input_names_the_lora_node(models, load):
    name = loras.write(models, loras.lora(HEAD))
    model, clip = Lora.run(load("hidream_o1", "mlx")[0], name, 1).args
    _, clip = Lora.run(model, name, 1, clip).args  # a chain works while nothing uses its CLIP
    for use in (calls.encode, partial(nodes.CLIPTextEncode().encode, text="a cat")):
        with pytest.raises(QwenBridgeError, match="from a QwenBridge LoRA whose clip input is not connected"):
            use(clip)


@pytest.mark.parametrize("linked", [False, True])
def test_a_replaced_file_or_config_runs_the_node_again(server, models, files, linked):
    name = loras.write_adapter(models, loras.lora(HEAD, "peft"), None)
    path = models / "loras" / name
    config = path.with_name("adapter_config.json")
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files["hidream_o1"].loader_inputs())
    chosen = graph.add("ComfySwitchNode", switch=True, on_true=name, on_false=name)[0] if linked else name
    lora = graph.add("QwenBridgeLora", model=loader[0], lora_name=chosen, strength=1)
    graph.add("PreviewAny", source=lora[0])

    def shown():
        graph.run()
        return graph.shown(lora)

    assert "has no adapter_config.json" in shown()
    for alpha, scale in ((8, 2), (12, 3)):
        config.write_text(json.dumps({"r": 4, "lora_alpha": alpha}))
        assert f"sets the scale to {scale}." in shown()
    path.unlink()
    tiny.save(spelled("hidream_o1", "model.", False), path)
    assert "Matched 2 layers" in shown()


@pytest.mark.parametrize(("family", "engine"), ON_BOTH)
@pytest.mark.parametrize("form", ["official", "set_weight", "lora"])
def test_a_pdd_lora_is_refused_for_its_heads(models, files, load, family, engine, form):
    shapes = loras.matrices(files[family].architecture)
    head = next(name for name in shapes if name.endswith(("proj_out", "layer.linear", "layer2.linear")))
    (rows, columns), (body, body_shape) = shapes[head], next(iter(shapes.items()))
    heads = {
        "official": {f"{head.removeprefix('diffusion_model.')}.weight": torch.ones(4, rows, columns)},
        "set_weight": {f"{head}.set_weight": torch.ones(4 * rows, columns)},
        "lora": loras.lora({head: (4 * rows, columns)}),
    }
    name = loras.write(models, loras.lora({body: body_shape}) | heads[form])
    for apply in (partial(Lora.run, strength=1), stock)[: 1 if form == "official" else 2]:
        with pytest.raises(QwenBridgeError, match="PDD acceleration LoRA with 4 output heads"):
            apply(load(family, engine)[0], name)


def test_another_models_wider_output_layer_is_not_taken_for_heads(models, load):
    name = loras.write(models, loras.lora({"proj_out": (128, 128), "txt_in.out_layer": (256, 256)}))
    with pytest.raises(QwenBridgeError, match="made for another model or size"):
        Lora.run(load("qwen_image_21", "mlx")[0], name, 1)


@pytest.mark.parametrize(
    ("kind", "shape", "starts_at_zero"),
    [
        ("lora", (32768, 8192), "lora_up"),
        ("lokr", (1024, 1024), "lokr_w2"),
        ("lokr", (1024, 1024), "lokr_w1"),  # as in PEFT
        ("loha", (32768, 8192), "hada_w2_a"),
    ],
)
def test_an_unfinished_download_is_named_and_an_untrained_layer_is_not(models, kind, shape, starts_at_zero):
    tensors = loras.lora({f"layers.{index}.attention.qkv": shape for index in range(4)}, kind)
    tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(".alpha")}
    untrained = {key: tensor * (starts_at_zero not in key) for key, tensor in tensors.items()}
    assert not calls.shown(read_lora, models / "loras" / loras.write(models, untrained))
    path = models / "loras" / loras.write(models, tensors)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    assert f"{path.name} has only zeros" in calls.warned(read_lora, path)
