"""Each container against its twin in plain safetensors files, from prompt to picture through the server."""

import shutil
from dataclasses import replace

import comfy.sd
import mlx.core as mx
import numpy as np
import pytest
import torch
from comfy_server import JobError
from conftest import ROOT
from mlx_lm.convert import convert
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast

from qwenbridge import FAMILIES
from support import calls, gguf_files, mlx_saves, oracles, quantised, tiny
from support.compare import relative_error
from support.editing import images_node
from support.files import FILES, encode, sample
from support.graph import Graph
from support.processors import picture
from support.switch import picture as stock_picture
from support.switch import switched_on

WITH_ENCODER = [family for family, files in FILES.items() if files.encoder]
ON_BOTH_ENGINES = [(family, "mlx") for family in WITH_ENCODER] + [
    (family, "torch") for family in WITH_ENCODER if not FAMILIES[family].hand_over
]
RECIPES = {
    "hidream_o1": "hidream_o1_full",
    "z_image": "z_image_turbo",
    "flux2_klein": "flux2_klein_distilled",
    "krea_2": "krea_2_turbo",
    "flux3_klein": "auto",
    "qwen_image": "qwen_image",
}
GGUF_ARCHITECTURES = {
    "z_image": "lumina2",
    "flux2_klein": "flux",
    "qwen_image_21": "qwen_image",
    "qwen_image": "qwen_image",
}


class Place:
    """A subfolder of each model folder. Every test has its own, so that no loader's result is cached from another."""

    def __init__(self, models, name):
        self.name, self.root = name, models
        self.models, self.checkpoints, self.encoders, self.vaes = self.folders = [
            models / kind / name for kind in ("diffusion_models", "checkpoints", "text_encoders", "vae")
        ]

    def listed(self, path):
        return str(path.relative_to(next(each for each in self.folders if path.is_relative_to(each)).parent))

    def files(self, chosen, model, encoder=None, vae=None):
        """`chosen` with these paths instead of its own."""
        names = ["none" if path is None else self.listed(path) for path in (model, encoder, vae)]
        return replace(chosen, model_name=names[0], text_encoder_name=names[1], vae_name=names[2])

    def twin(self, chosen, denoiser, encoder=None, vae=None):
        """`chosen` with plain files of these tensors instead of its own."""
        parts = {"model_name": (denoiser, self.models), "text_encoder_name": (encoder, self.encoders)}
        parts |= {"vae_name": (vae, self.vaes)}
        saved = {key: tiny.save(each, folder / "twin.safetensors") for key, (each, folder) in parts.items() if each}
        return replace(chosen, **{key: self.listed(path) for key, path in saved.items()})

    def vae_tensors(self, chosen):
        return load_file(self.root / "vae" / chosen.vae_name)


@pytest.fixture
def place(models, files, tmp_path):
    made = Place(models, tmp_path.name)
    yield made
    for folder in filter(lambda folder: folder.exists(), made.folders):
        shutil.rmtree(folder)


def draw(graph, files, engine="mlx", edits=True, lora=None):
    """The loader, and the links of the latent and the picture."""
    loader = graph.add("QwenBridgeLoader", **files.loader_inputs(engine))
    more, model = {}, loader[0]
    if edits and files.family in ("qwen_image_21", "qwen_image"):
        more["references"] = images_node(graph, loader[1], [picture(32, 32)], loader[2], resolution=0)[0]
    if lora:
        model = graph.add("LoraLoaderModelOnly", model=model, lora_name=lora, strength_model=1.0)[0]
    recipe = RECIPES.get(files.family, files.family)
    latent = sample(graph, model, encode(graph, loader[1], **more), recipe=recipe, steps=1)[0]
    return loader, latent, graph.add("VAEDecode", samples=latent, vae=loader[2])[0]


def compare(server, files, twin, **options):
    """Returns what the first loader shows."""
    graph = Graph(server)
    (loader, *results), (_, *expected) = draw(graph, files, **options), draw(graph, twin, **options)
    pairs = [(graph.save(ours), graph.save(theirs)) for ours, theirs in zip(results, expected, strict=True)]
    graph.run()
    assert max(relative_error(*map(np.load, pair)) for pair in pairs) < 1e-5
    assert "does not use" not in graph.shown(loader)
    return graph.shown(loader)


def offered(server, node, field, place):
    choices = server.get(f"/object_info/{node}")[node]["input"]["required"][field]
    names = choices[0] if isinstance(choices[0], list) else choices[1]["options"]
    return [name.removeprefix(f"{place.name}/") for name in names if name.startswith(place.name)]


def write_gguf(place, chosen, tower=True):
    """The files, and their twins."""
    tensors = tiny.weights(chosen.architecture)
    model, encoder_path = place.models / "model-Q4_K_M.gguf", place.encoders / "Qwen3-Q4_K_M.gguf"
    architecture = GGUF_ARCHITECTURES.get(chosen.family, "pig")
    denoiser = gguf_files.write(model, tensors, gguf_files.in_turn(tensors), architecture)
    if chosen.encoder is None:
        return place.files(chosen, model), place.twin(chosen, denoiser)
    tensors = tiny.weights(chosen.encoder)
    types = gguf_files.in_turn(tensors)
    encoder = gguf_files.write_decoder(encoder_path, chosen.encoder, tensors, types)
    if chosen.encoder.tower:
        encoder |= gguf_files.write_tower(place.encoders / "mmproj-Qwen3-F16.gguf", chosen.encoder, tensors, types)
    if not tower:
        (place.encoders / "mmproj-Qwen3-F16.gguf").unlink()
    files = replace(place.files(chosen, model, encoder_path), vae_name=chosen.vae_name)
    return files, place.twin(chosen, denoiser, encoder)


@pytest.mark.parametrize("family", FILES)
def test_gguf_of_every_type(server, place, family):
    shown = compare(server, *write_gguf(place, FILES[family]))
    assert all(name in shown for name in ("as stored", "Q4_0", "Q8_0", "IQ4_NL"))
    assert ("sees images through mmproj-Qwen3-F16.gguf" in shown) == ("vl" in FILES[family].text_encoder_name)


def test_gguf_is_listed_by_the_packs_loaders_alone(server, place):
    write_gguf(place, FILES["qwen_image_21"])
    for node, field, names in (
        ("QwenBridgeLoader", "model_name", ["model-Q4_K_M.gguf"]),
        ("QwenBridgeModelLoader", "model_name", ["model-Q4_K_M.gguf"]),
        ("QwenBridgeLoader", "text_encoder_name", ["Qwen3-Q4_K_M.gguf"]),
        ("QwenBridgeTextEncoderLoader", "text_encoder_name", ["Qwen3-Q4_K_M.gguf"]),
        ("UNETLoader", "unet_name", []),
        ("CLIPLoader", "clip_name", []),
    ):
        assert offered(server, node, field, place) == [*names, "twin.safetensors"]


@pytest.mark.parametrize("family", ["qwen_image_21", "qwen_image"])
def test_a_vl_model_without_its_mmproj_reads_text_and_asks_for_the_file_to_see(server, place, family):
    files, twin = write_gguf(place, FILES[family], tower=False)
    compare(server, files, twin, edits=False)
    with pytest.raises(JobError, match=r"Qwen3-Q4_K_M.gguf has no vision tower.*mmproj"):
        compare(server, files, twin)
    write_gguf(place, FILES[family])
    compare(server, files, twin)


@pytest.mark.parametrize("family", ["z_image", "qwen_image_21"])
def test_gguf_of_stable_diffusion_cpp(server, place, family):
    """No metadata, a prefix, quantised norms, pad tokens without their row, and a fused weight in two parts."""
    chosen, model = FILES[family], place.models / "model.gguf"
    original = tiny.weights(chosen.architecture)
    tensors = {name: each[0] if name.endswith("pad_token") else each for name, each in original.items()}
    fused = [name for name in tensors if "gate_up" in name]
    halves = {name: [name.replace("gate_up", part) for part in ("gate_layer", "proj")] for name in fused}
    for name in fused:
        tensors |= zip(halves[name], tensors.pop(name).chunk(2), strict=True)
    types = gguf_files.in_turn(tensors, ("Q8_0", "Q5_1"), vectors=True)
    twin = gguf_files.write(model, tensors, types, rename="model.diffusion_model.{}".format)
    twin |= {name: torch.cat([twin.pop(half) for half in halves[name]]) for name in fused}
    twin = {name: tensor.reshape(original[name].shape) for name, tensor in twin.items()}
    assert bool(fused) == (family == "qwen_image_21")
    compare(server, replace(chosen, model_name=place.listed(model)), place.twin(chosen, twin))


def test_a_lora_and_a_merged_change_on_gguf(server, place, models):
    files, twin = write_gguf(place, FILES["z_image"])
    generator, lora = torch.Generator().manual_seed(0), {}
    for name, shape in files.architecture.shapes().items():
        layer = f"diffusion_model.{name.removesuffix('.weight')}"
        if "feed_forward" in name:
            lora[f"{layer}.lora_A.weight"] = 0.1 * torch.randn(4, shape[1], generator=generator)
            lora[f"{layer}.lora_B.weight"] = 0.1 * torch.randn(shape[0], 4, generator=generator)
        elif "attention.out" in name or "qkv" in name:
            lora[f"{layer}.diff"] = 0.02 * torch.randn(shape, generator=generator)
    path = tiny.save(lora, models / "loras" / f"{place.name}.safetensors")
    compare(server, files, twin, lora=path.name)
    graph = Graph(server)
    results = [graph.save(draw(graph, files, lora=name)[1]) for name in (path.name, None)]
    graph.run()
    path.unlink()
    assert relative_error(*map(np.load, results)) > 0.01


def test_the_enhancer_on_gguf(server, place):
    graph, nodes = Graph(server), []
    for files in write_gguf(place, FILES["z_image"]):
        inputs = {"text_encoder_name": files.text_encoder_name, "engine": "mlx", "quantize": "none"}
        clip = graph.add("QwenBridgeTextEncoderLoader", family="z_image", precision="float32", **inputs)[0]
        defaults = server.get("/object_info/QwenBridgeEnhance")["QwenBridgeEnhance"]["input"]["required"]
        settings = {
            name: options.get("default", options.get("options", [""])[0]) for name, (_, options) in defaults.items()
        }
        enhance = graph.add("QwenBridgeEnhance", clip=clip, **settings | {"prompt": "a cat", "max_tokens": 16})
        nodes.append(graph.add("PreviewAny", source=enhance[0]))
    graph.run()
    assert graph.shown(nodes[0]) == graph.shown(nodes[1]) != "a cat"


def test_the_switch_moves_comfyui_ggufs_loaders(server, place):
    files, twin = write_gguf(place, FILES["z_image"])
    graph, vae = Graph(server), {"vae_name": files.vae_name}
    options = {"dequant_dtype": "float16", "patch_dtype": "default", "patch_on_device": False}
    clip = graph.add("CLIPLoaderGGUF", clip_name=files.text_encoder_name, type="lumina2")
    loaders = [
        (graph.add("UnetLoaderGGUF", unet_name=files.model_name), clip),
        (graph.add("UnetLoaderGGUFAdvanced", unet_name=files.model_name, **options), clip),
        (
            graph.add("UNETLoader", unet_name=twin.model_name, weight_dtype="default"),
            graph.add("CLIPLoader", clip_name=twin.text_encoder_name, type="lumina2"),
        ),
    ]
    decoder = graph.add("VAELoader", **vae)
    *results, expected = [graph.save(stock_picture(graph, model[0], text[0], decoder[0])) for model, text in loaders]
    with switched_on(server):
        graph.run()
    assert max(relative_error(np.load(result), np.load(expected)) for result in results) < 1e-5


def write_all_in_one(place, chosen, without=()):
    parts = {
        "model.diffusion_model.": tiny.weights(chosen.architecture),
        "text_encoders.some_qwen.transformer.": tiny.weights(chosen.encoder),
        "text_encoders.some_qwen.": {"logit_scale": torch.tensor(4.6)},
        "vae.": place.vae_tensors(chosen),
    }
    tensors = {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(without)}
    return place.files(chosen, tiny.save(kept, place.checkpoints / "all.safetensors"))


@pytest.mark.parametrize(("family", "engine"), ON_BOTH_ENGINES)
def test_all_in_one(server, place, family, engine):
    shown = compare(server, write_all_in_one(place, FILES[family]), FILES[family], engine=engine)
    assert "Uses the text encoder inside all.safetensors." in shown
    assert "Uses the VAE inside all.safetensors." in shown


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_what_save_checkpoint_writes_from_scaled_fp8_files(server, place, engine):
    chosen, paths = FILES["flux2_klein"], [place.models / "fp8.safetensors", place.encoders / "fp8.safetensors"]
    for architecture, path in zip((chosen.architecture, chosen.encoder), paths, strict=True):
        quantised.save(tiny.weights(architecture), path, "fp8", "old")
    apart = replace(place.files(chosen, *paths), vae_name=chosen.vae_name)
    place.checkpoints.mkdir()
    with torch.inference_mode():
        comfy.sd.save_checkpoint(str(place.checkpoints / "all.safetensors"), *calls.load(apart, "torch"))
    compare(server, place.files(chosen, place.checkpoints / "all.safetensors"), apart, engine=engine)


def test_a_chosen_file_goes_before_the_part_inside(server, place):
    chosen = FILES["z_image"]
    other = place.twin(chosen, None, tiny.weights(chosen.encoder, seed=1))
    shown = compare(server, replace(write_all_in_one(place, chosen), text_encoder_name=other.text_encoder_name), other)
    assert "Uses the VAE inside" in shown
    assert "Uses the text encoder" not in shown


def test_a_faulty_part_is_named_and_stops_only_the_job_that_needs_it(server, place):
    chosen = FILES["z_image"]
    files = write_all_in_one(place, chosen, without="text_encoders.some_qwen.transformer.model.layers.3.mlp.up_proj")
    graph = Graph(server)
    loader, other = (graph.add("QwenBridgeLoader", **each.loader_inputs()) for each in (files, chosen))
    assert graph.result(sample(graph, loader[0], encode(graph, other[1]), recipe="z_image_turbo")[0]).std() > 0
    assert "text encoder that comes with the model is not loaded" in graph.shown(loader)
    assert "model.layers.3.mlp.up_proj.weight" in graph.shown(loader)
    with pytest.raises(JobError, match="needs a text encoder"):
        compare(server, files, chosen)


@pytest.mark.parametrize("family", WITH_ENCODER)
def test_the_switch_moves_load_checkpoint_with_all_three_outputs(server, place, family):
    graph = Graph(server)
    stock = graph.add("CheckpointLoaderSimple", ckpt_name=write_all_in_one(place, FILES[family]).model_name)
    ours = graph.add("QwenBridgeLoader", **FILES[family].loader_inputs())
    results = [graph.save(stock_picture(graph, loader[0], loader[1], loader[2])) for loader in (stock, ours)]
    with switched_on(server):
        graph.run()
    assert relative_error(*map(np.load, results)) < 1e-5
    assert "Uses the VAE inside all.safetensors." in graph.shown(stock)


@pytest.mark.parametrize(("family", "engine"), ON_BOTH_ENGINES)
def test_a_diffusers_folder_in_shards(server, place, family, engine):
    chosen = FILES[family]
    parts = mlx_saves.diffusers_parts(chosen, tiny.weights(chosen.architecture), tiny.weights(chosen.encoder))
    for name, model in parts.items():
        model.save_pretrained(place.models / name, max_shard_size="100MB" if name == "vae" else "1MB")
    (listed,) = offered(server, "QwenBridgeLoader", "model_name", place)
    assert listed.startswith("transformer/diffusion_pytorch_model-00001-of-")
    assert len(list(place.models.glob("text_encoder/*.safetensors"))) > 2
    shown = compare(server, place.files(chosen, place.models / listed), chosen, engine=engine)
    assert "Uses the text encoder in the folder text_encoder beside it." in shown


@mlx_saves.needs_mflux
@pytest.mark.parametrize(
    ("family", "bits", "engine"),
    [
        ("z_image", 4, "mlx"),
        ("flux2_klein", 6, "mlx"),
        ("qwen_image_21", 8, "mlx"),
        ("flux2_klein", None, "torch"),
        ("krea_2", 4, "mlx"),
        ("krea_2", None, "torch"),
        ("flux3_klein", 8, "mlx"),
        ("qwen_image", None, "mlx"),
    ],
)
def test_a_folder_that_mflux_saved(server, place, family, bits, engine):
    chosen = FILES[family]
    tensors = [tiny.weights(chosen.architecture), tiny.weights(chosen.encoder), place.vae_tensors(chosen)]
    for name, module in mlx_saves.mflux_parts(chosen, *tensors[:2]).items():
        mlx_saves.save(module, place.models / name, bits)
    twin = place.twin(chosen, *(mlx_saves.rounded(each, bits) for each in tensors)) if bits else chosen
    files = place.files(chosen, place.models / "transformer" / "0.safetensors")
    shown = compare(server, files, twin, edits=family == "qwen_image", engine=engine)
    assert bits is None or f"as stored (mlx_{bits}bit" in shown or f", mlx_{bits}bit" in shown


@mlx_saves.needs_mflux
def test_the_encoder_that_mflux_saved_for_editing(server, place):
    chosen, tensors = FILES["qwen_image_21"], tiny.weights(tiny.QWEN3_VL)
    mlx_saves.save(mlx_saves.mflux_editing_encoder(chosen.encoder, tensors), place.encoders / "text_encoder", 5)
    files = replace(chosen, text_encoder_name=f"{place.name}/text_encoder/0.safetensors")
    compare(server, files, place.twin(chosen, None, mlx_saves.rounded(tensors, 5)))


def converted_by_mlx_lm(place, folder, chosen, bits, group, mode="affine"):
    """`chosen` with its encoder as mlx-lm saves it, config.json included, and the twin."""
    tensors = tiny.weights(chosen.encoder)
    model = oracles.transformers_encoder(chosen.encoder, tensors)
    settings = {"tie_word_embeddings": not chosen.encoder.has_head, "rope_theta": chosen.encoder.decoder.theta}
    model.config.get_text_config().update(settings)
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_file=str(ROOT / "tokenizer_data" / "tokenizer.json")).save_pretrained(folder)
    quantisation = {"quantize": True, "q_group_size": group, "q_bits": bits, "q_mode": mode}
    convert(str(folder), str(place.encoders), dtype="float32", **quantisation)
    files = replace(chosen, text_encoder_name=f"{place.name}/model.safetensors")
    return files, place.twin(chosen, None, mlx_saves.rounded(tensors, bits, group, mode))


@pytest.mark.parametrize(
    ("bits", "group", "mode"),
    [(8, 32, "affine"), (3, 64, "affine"), (4, 32, "mxfp4"), (8, 32, "mxfp8"), (4, 16, "nvfp4")],
)
def test_an_encoder_that_mlx_lm_converted(server, place, tmp_path, bits, group, mode):
    """8 bits in groups of 32 have the shapes of 4 bits in groups of 64."""
    compare(server, *converted_by_mlx_lm(place, tmp_path, FILES["z_image"], bits, group, mode))


def test_qwen3_vl_stays_one_though_mlx_lm_drops_its_tower(server, place, tmp_path):
    compare(server, *converted_by_mlx_lm(place, tmp_path, FILES["qwen_image_21"], 8, 64), edits=False)


def test_hidream_o1_as_mlx_community_has_it(server, place):
    """A Qwen3-VL under mlx-vlm's names, and the layers that a language model lacks in a second file."""
    chosen, tensors = FILES["hidream_o1"], tiny.weights(tiny.HIDREAM_O1)
    decoder = {name: each for name, each in tensors.items() if name.startswith("language_model.")}
    backbone, heads = {}, {}
    for name, array in mlx_saves.arrays(tensors).items():
        if name in decoder:
            layer = name.replace("language_model.", "language_model.model.").removesuffix(".weight")
            parts = mx.quantize(array, 64, 6) if array.ndim == 2 else [array]
            backbone |= zip((f"{layer}.{ending}" for ending in ("weight", "scales", "biases")), parts, strict=False)
        elif name.startswith("visual."):
            backbone[name.replace("visual.", "vision_tower.")] = mx.moveaxis(array, 1, -1) if array.ndim == 5 else array
        else:
            heads[name.replace("mlp.0", "fc1").replace("mlp.2", "fc2")] = array
    (place.models / "extras").mkdir(parents=True)
    mx.save_safetensors(str(place.models / "model.safetensors"), backbone)
    mx.save_safetensors(str(place.models / "extras" / "custom_heads.safetensors"), heads)
    assert offered(server, "QwenBridgeLoader", "model_name", place) == ["model.safetensors"]
    twin = place.twin(chosen, tensors | mlx_saves.rounded(decoder, 6))
    compare(server, place.files(chosen, place.models / "model.safetensors"), twin)
