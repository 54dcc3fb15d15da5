"""The loaders with stock nodes on either side, and what users get wrong."""

from dataclasses import replace

import comfy.sd
import comfy.supported_models
import comfy.utils
import nodes
import numpy as np
import pytest
import torch
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import z_image
from comfy_server import JobError

from qwenbridge import FAMILIES, PromptTokenizer, QwenBridgeError
from qwenbridge.checkpoints.source import FileTensor
from qwenbridge.loading import loaders
from support import calls, tiny
from support.compare import relative_error
from support.files import FILES, empty, encode, ksample, sample
from support.graph import Graph


def official_z_image(graph, loader):
    positive = graph.add("CLIPTextEncode", clip=loader[1], text="a cat")
    negative = graph.add("ConditioningZeroOut", conditioning=positive[0])
    model = graph.add("ModelSamplingAuraFlow", model=loader[0], shift=3)
    latent = graph.add("EmptySD3LatentImage", width=64, height=48, batch_size=1)
    return ksample(graph, model[0], (positive[0], negative[0]), latent[0], sampler_name="res_multistep")


def official_klein_edit(graph, loader):
    picture = graph.feed(np.random.default_rng(0).random((1, 48, 64, 3)), "IMAGE")
    reference = graph.add("VAEEncode", pixels=picture, vae=loader[2])
    text = graph.add("CLIPTextEncode", clip=loader[1], text="a cat")
    positive = graph.add("ReferenceLatent", conditioning=text[0], latent=reference[0])
    negative = graph.add("ConditioningZeroOut", conditioning=positive[0])
    return graph.add(
        "SamplerCustomAdvanced",
        noise=graph.add("RandomNoise", noise_seed=1)[0],
        guider=graph.add("CFGGuider", model=loader[0], positive=positive[0], negative=negative[0], cfg=1)[0],
        sampler=graph.add("KSamplerSelect", sampler_name="euler")[0],
        sigmas=graph.add("Flux2Scheduler", steps=2, width=64, height=48)[0],
        latent_image=graph.add("EmptyFlux2LatentImage", width=64, height=48, batch_size=1)[0],
    )


@pytest.mark.parametrize(("family", "build"), [("z_image", official_z_image), ("flux2_klein", official_klein_edit)])
def test_an_official_workflow_runs_with_only_its_loaders_swapped(server, files, family, build):
    pictures = []
    for engine in ("mlx", "torch"):
        graph = Graph(server)
        loader = graph.add("QwenBridgeLoader", **files[family].loader_inputs(engine))
        pictures.append(graph.result(graph.add("VAEDecode", samples=build(graph, loader)[0], vae=loader[2])[0]))
    assert pictures[0].shape == (1, 48, 64, 3)
    assert relative_error(*pictures) < 1e-4


def test_a_stock_encoder_drives_the_mlx_model(files):
    # Load CLIP knows the released width only, so this builds the same classes at the tiny one.
    decoder = tiny.QWEN3.decoder
    stock = comfy.sd.CLIP(
        ClipTarget(z_image.ZImageTokenizer, z_image.te(dtype_llama=torch.float32)),
        state_dict=[tiny.weights(tiny.QWEN3)],
        model_options={"qwen3_4b_model_config": decoder.config()},
    )
    (conditioning,) = nodes.CLIPTextEncode().encode(stock, "a cat")
    model, clip, _ = calls.load(files["z_image"])
    expected = calls.sample(model, calls.encode(clip))
    assert relative_error(calls.sample(model, (conditioning, conditioning)), expected) < 1e-4


def test_the_text_encoder_loader_drives_a_stock_model(server, files):
    klein, results = files["flux2_klein"], []
    for engine in ("mlx", "torch"):
        graph = Graph(server)
        model = graph.add("UNETLoader", unet_name=klein.model_name, weight_dtype="default")
        settings = {"family": klein.family, "engine": engine, "quantize": "none", "precision": "float32"}
        clip = graph.add("QwenBridgeTextEncoderLoader", text_encoder_name=klein.text_encoder_name, **settings)
        text = graph.add("CLIPTextEncode", clip=clip[0], text="a cat")
        results.append(graph.result(ksample(graph, model[0], (text[0], text[0]))[0]))
        assert f"Engine: {engine}" in graph.shown(clip)
    assert relative_error(*results) < 1e-4


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_an_encoders_conditioning_carries_the_ids(files, engine):
    ((states, extras),) = nodes.CLIPTextEncode().encode(calls.load(files["z_image"], engine).clip, "a cat")[0]
    assert extras["text_input_ids"].tolist() == [list(PromptTokenizer("z_image").encode("a cat").ids)]
    assert states.shape == (1, extras["text_input_ids"].shape[1], tiny.TEXT_WIDTH)


def test_qwen_image_21_conditioning_follows_current_comfyui(files):
    """The calls of its TextEncodeQwenImage21, which ComfyUI 0.30.0 lacks."""
    model, clip, vae = calls.load(files["qwen_image_21"])
    images = [torch.rand(1, 64, 64, 3), torch.rand(1, 64, 96, 3)]

    def conditioning(images, keep_vision):
        tokens = clip.tokenize("a cat", images=images, keep_vision=keep_vision, prevent_empty_text=True)
        return clip.encode_from_tokens_scheduled(tokens)[0]

    (states, extras), (seen, without_slots) = conditioning(images, False), conditioning(images, True)
    assert (states.shape[1], extras["image_slots"]) == (22, [8, 14])
    assert seen.shape[1] > 22 and "image_slots" not in without_slots
    assert conditioning([], True)[0].shape[1] == 10
    edit = [[states, extras | {"reference_latents": [vae.encode(image) for image in images]}]]
    assert calls.sample(model, (edit, edit), {"samples": torch.zeros(1, 64, 4, 4)}).shape == (1, 64, 4, 4)


@pytest.fixture(scope="module")
def strays(models, files):
    narrow = replace(tiny.QWEN3, decoder=replace(tiny.QWEN3.decoder, width=32, vocabulary=8))
    tiny.save(tiny.weights(narrow), models / "text_encoders" / "narrow.safetensors")
    tiny.save(tiny.weights(narrow), models / "diffusion_models" / "misplaced_encoder.safetensors")


KLEIN, QWEN = FILES["flux2_klein"], FILES["qwen_image_21"]


@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text_encoder_name": "narrow.safetensors"}, r"narrow.safetensors is .*qwen_3_4b.safetensors"),
        ({"text_encoder_name": QWEN.text_encoder_name}, r"qwen3vl_8b_bf16.safetensors is .*VL.*qwen_3_4b.safetensors"),
        ({"text_encoder_name": "gone.safetensors"}, "gone.safetensors is not in models/text_encoders.*qwen_3_4b"),
        ({"vae_name": "gone.safetensors"}, "gone.safetensors is not in models/vae.*takes ae.safetensors"),
        ({"vae_name": KLEIN.vae_name}, r"flux2-vae.safetensors is .*choose ae.safetensors"),
        ({"vae_name": QWEN.vae_name}, r"vae_bf16.safetensors is .*choose ae.safetensors"),
        ({"vae_name": "none", "vae_is_used": True}, r"vae_name is none.*Choose ae.safetensors"),
        ({"model_name": "misplaced_encoder.safetensors"}, "is .*text encoder.*, not a diffusion model"),
        ({"model_name": "../text_encoders/narrow.safetensors"}, "is not in models/diffusion_models or models/checkp"),
        ({"model_name": "z_image_turbo-Q4_K_M.gguf"}, "Q4_K_M.gguf is not in models/diffusion_models"),
        ({"quantize": "3bit"}, "quantize is '3bit'. Choose one of: auto, none, 8bit, 6bit, 4bit"),
    ],
)
def test_files_that_do_not_belong_together_are_refused_unread(monkeypatch, files, strays, engine, changes, message):
    for owner, reader in ((FileTensor, "read_into"), (comfy.utils, "load_torch_file")):
        monkeypatch.setattr(owner, reader, lambda *_, **__: pytest.fail("weights were read"))
    with pytest.raises(QwenBridgeError, match=message):
        calls.load(files["z_image"], engine, **changes)


def test_the_text_encoder_loader_checks_the_family(files):
    with pytest.raises(QwenBridgeError, match=r"Qwen-Image 2.1 needs another text encoder.*qwen3vl_8b_int8_convrot"):
        loaders.load_text_encoder(KLEIN.text_encoder_name, FAMILIES["qwen_image_21"], "mlx")


def test_qwen_image_21_on_torch_names_the_comfyui_that_has_it(files):
    if hasattr(comfy.supported_models, "QwenImage21"):
        assert calls.load(QWEN, "torch").model.model.model_config.unet_config["image_model"] == "qwen_image21"
        return
    with pytest.raises(QwenBridgeError, match=r"Update ComfyUI to 0.37.0 or newer, or set engine to mlx"):
        calls.load(QWEN, "torch")


def test_settings_without_effect_are_mentioned(files):
    unused = {"text_encoder_name": KLEIN.text_encoder_name, "vae_name": KLEIN.vae_name}
    shown = calls.shown(calls.load, files["hidream_o1"], "torch", quantize="4bit", **unused)
    assert "quantize=4bit is for MLX" in shown
    assert f"{KLEIN.text_encoder_name} is not loaded" in shown
    assert f"{KLEIN.vae_name} is not loaded" in shown


def tokenizer(family):
    return lambda graph, loader: {"prompts": encode(graph, graph.add("QwenBridgeTokenizer", family=family)[0])}


def latent(width, height):
    return lambda graph, loader: {"latent": empty(graph, width, height)}


def other_family(family):
    def inputs(graph, loader):
        chosen = graph.workflow[loader.id]["inputs"]
        same = {name: chosen[name] for name in ("text_encoder_name", "engine", "quantize", "precision")}
        clip = graph.add("QwenBridgeTextEncoderLoader", **same, family=family)
        return {"prompts": encode(graph, clip[0])}

    return inputs


def fed(array):
    return lambda graph, loader: {"latent": graph.feed(array, "LATENT")}


@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize(
    ("family", "fault", "message"),
    [
        ("hidream_o1", tokenizer("z_image"), "tokenized for Z-Image, but the model is HiDream-O1"),
        ("hidream_o1", latent(1080, 720), "1080 x 720. HiDream-O1 needs multiples of 32: the nearest is 1088 x 704"),
        ("hidream_o1", latent(4128, 64), "4128 x 64. The limit is 4096 x 4096"),
        ("hidream_o1", fed(np.ones((1, 4, 64, 64))), "Encode the image with this model's VAE"),
        ("hidream_o1", fed(np.full((1, 3, 64, 64), np.nan)), "latent to start from holds NaN"),
        ("z_image", other_family("flux2_klein"), "the model is Z-Image.*Text Encoder Loader's family to z_image"),
        ("z_image", tokenizer("z_image"), "token ids alone, and Z-Image needs a text encoder. Choose .*qwen_3_4b"),
    ],
)
def test_a_bad_job_fails_on_the_sampler_and_the_next_runs(server, files, engine, family, fault, message):
    def run(fault):
        graph = Graph(server)
        loader = graph.add("QwenBridgeLoader", **files[family].loader_inputs(engine))
        inputs = {"prompts": encode(graph, loader[1])} | fault(graph, loader)
        return graph.result(sample(graph, loader[0], steps=1, **inputs)[0])

    with pytest.raises(JobError, match=message) as failure:
        run(fault)
    assert failure.value.node_type == "QwenBridgeSampler"
    assert run(lambda *_: {}).any()


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_a_nan_during_sampling_is_an_error_and_not_a_black_picture(models, files, engine):
    tensors = tiny.weights(tiny.HIDREAM_O1)
    tensors["final_layer2.linear.bias"][7] = torch.nan
    tiny.save(tensors, models / "checkpoints" / "damaged.safetensors")
    model, clip, _ = calls.load(files["hidream_o1"], engine, model_name="damaged.safetensors")
    with pytest.raises(QwenBridgeError, match=r"gave NaN or infinite values .*set precision to"):
        calls.sample(model, calls.encode(clip), recipe="hidream_o1_dev")


def test_a_broken_download_is_named_and_loads_once_it_is_whole(server, models, files):
    whole = (models / "diffusion_models" / files["hidream_o1"].model_name).read_bytes()
    path = models / "checkpoints" / "arriving.safetensors"
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files["hidream_o1"].loader_inputs(model_name=path.name))
    picture = graph.save(sample(graph, loader[0], encode(graph, loader[1]), recipe="hidream_o1_dev")[0])
    for content in (whole[: len(whole) // 2], b"<!DOCTYPE html><html>", b"version https://git-lfs.github.com/spec/v1"):
        path.write_bytes(content)
        with pytest.raises(JobError, match=r"arriving.safetensors .*[Dd]ownload") as failure:
            graph.run()
        assert failure.value.node_type == "QwenBridgeLoader"
    path.write_bytes(whole)
    graph.run()
    assert picture.is_file()
