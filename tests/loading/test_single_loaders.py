"""The Model Loader and the VAE Loader, a VAE's channels, and what torch is kept from on MPS."""

import comfy.supported_models
import comfy.utils
import nodes
import numpy as np
import pytest
import torch

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge.bridge import machine, torch_engine
from qwenbridge.bridge.on_mlx.vae import MlxVae
from qwenbridge.loading import loaders
from support import calls, tiny
from support.files import FILES
from support.graph import Graph
from support.machines import APPLE_SILICON, NO_MLX, steer
from support.switch import picture

QWEN = FILES["qwen_image_21"]
LATENT = torch.randn(2, 64, 2, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_three_loaders_give_what_one_gives(server, files, engine):
    klein, graph = files["flux2_klein"], Graph(server)
    one = graph.add("QwenBridgeLoader", **klein.loader_inputs(engine))
    shared = {"engine": engine, "precision": "float32"}
    model = graph.add("QwenBridgeModelLoader", model_name=klein.model_name, quantize="none", **shared)
    vae = graph.add("QwenBridgeVaeLoader", vae_name=klein.vae_name, **shared)
    expected = graph.save(picture(graph, one[0], one[1], one[2]))
    assert np.array_equal(graph.result(picture(graph, model[0], one[1], vae[0])), np.load(expected))
    assert f"FLUX.2 klein. Engine: {engine}" in graph.shown(model)
    assert f"FLUX.2 klein or FLUX 3 klein. Engine: {engine}" in graph.shown(vae)


def test_the_vae_loader_names_the_files_that_it_takes(models, files):
    tensors = {"decoder.conv_in.weight": torch.ones(8, 4, 3, 3), "decoder.conv_out.weight": torch.ones(3, 8, 3, 3)}
    tiny.save(tensors | {"decoder.norm_out.weight": torch.ones(8)}, models / "vae" / "sdxl_vae.safetensors")
    with pytest.raises(QwenBridgeError, match=r"is a VAE with 4 latent channels. Choose ae.safetensors for Z-Image, "):
        loaders.load_vae("sdxl_vae.safetensors")


def test_rgb_is_the_rgba_picture_over_white_from_either_loader(files):
    rgba = calls.load(QWEN).vae.decode(LATENT)
    assert rgba.shape[-1] == 4, "A workflow from before vae_channels keeps its alpha."
    expected = rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:]
    for vae in (calls.load(QWEN, vae_channels="rgb").vae, loaders.load_vae(QWEN.vae_name, "mlx", "float32", "rgb")):
        torch.testing.assert_close(nodes.VAEDecode().decode(vae, {"samples": LATENT})[0], expected)
        torch.testing.assert_close(nodes.VAEDecodeTiled().decode(vae, {"samples": LATENT}, 512)[0], expected)
        assert not torch.equal(vae.encode(rgba), vae.encode(rgba[..., :3])), "Alpha still goes in."


@pytest.fixture
def on_mps(monkeypatch):
    steer(monkeypatch, APPLE_SILICON)
    monkeypatch.setattr(machine, "torch_device", lambda role: torch.device("mps"))


def test_qwen_image_21s_vae_stays_off_mps_on_the_torch_engine(monkeypatch, files, on_mps):
    assert isinstance(loaders.load_vae(QWEN.vae_name, "torch"), MlxVae)
    assert "encode wrongly on MPS, so it runs on MLX" in calls.shown(loaders.load_vae, QWEN.vae_name, "torch")

    steer(monkeypatch, APPLE_SILICON, NO_MLX)
    if not hasattr(comfy.supported_models, "QwenImage21"):
        with pytest.raises(QwenBridgeError, match=r"Update ComfyUI to 0.37.0"):
            loaders.load_vae(QWEN.vae_name, "torch")
    monkeypatch.setattr(torch_engine, "require_family", lambda family: None)
    monkeypatch.setattr(torch_engine, "load_vae", lambda checkpoint, device: device)
    assert loaders.load_vae(QWEN.vae_name, "torch") == torch.device("cpu")


@pytest.fixture(scope="module")
def fp8_names(models, files):
    names = {}
    for name, folder, architecture in (
        ("z_image_turbo_fp8_e4m3fn", "diffusion_models", tiny.Z_IMAGE),
        ("qwen_3_4b_fp8_mixed", "text_encoders", tiny.QWEN3),
    ):
        tensors = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in tiny.weights(architecture).items()}
        names[folder] = tiny.save(tensors, models / folder / f"{name}.safetensors").name
    return names


def test_an_fp8_file_is_refused_unread_where_torch_cannot_cast_it(monkeypatch, files, fp8_names):
    model, encoder = fp8_names.values()
    assert calls.load(files["z_image"], "torch", model_name=model).model.model_size() > 0

    # No machine has both, so the cast to one of them really fails.
    device = torch.device("xpu" if torch.backends.mps.is_available() else "mps")
    monkeypatch.setattr(machine, "torch_device", lambda role: device)
    monkeypatch.setattr(comfy.utils, "load_torch_file", lambda *_, **__: pytest.fail("weights were read"))
    for load, bf16 in (
        (lambda: loaders.load_model(model, "torch"), "z_image_turbo_bf16"),
        (lambda: calls.load(files["z_image"], "torch", model_name=model), "z_image_turbo_bf16"),
        (lambda: calls.load(files["z_image"], "torch", text_encoder_name=encoder), "qwen_3_4b"),
        (lambda: loaders.load_text_encoder(encoder, FAMILIES["z_image"], "torch"), "qwen_3_4b"),
    ):
        with pytest.raises(QwenBridgeError, match=rf"torch cannot use on {device.type} .*such as {bf16}.safetensors"):
            load()
    assert loaders.load_model(model, "mlx").model_size() > 0
