"""Qwen-Image 2.1's VAE and latent format under ComfyUI's own nodes."""

import comfy.model_management
import comfy.sd
import comfy.utils
import latent_preview
import mlx.core as mx
import nodes
import numpy as np
import pytest
import torch
from comfy.cli_args import LatentPreviewMethod, args
from diffusers import AutoencoderKLQwenImage21

from qwenbridge import QwenBridgeError, notices
from qwenbridge.bridge.machine import Engine
from qwenbridge.models import open_checkpoint
from qwenbridge.models.qwen_image_21.latent_format import QwenImage21Latent
from qwenbridge.models.qwen_image_21_vae.bridge import load_vae
from support import tiny
from support.compare import relative_error
from support.tiny_qwen_vae import decoded, encoded, single_file_tensors, tiny_qwen_vae, write_qwen_vae


@pytest.fixture(scope="module")
def oracle():
    return tiny_qwen_vae()


@pytest.fixture(scope="module")
def vae(oracle, tmp_path_factory):
    path = write_qwen_vae(oracle, tmp_path_factory.mktemp("vae") / "a.safetensors")
    return load_vae(open_checkpoint(path), Engine("mlx"))


def images(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def latents(*shape):
    return {"samples": torch.randn(shape, generator=torch.Generator().manual_seed(0))}


def expected_latents(oracle, pictures):
    opaque = torch.ones(*pictures.shape[:3], 4)
    opaque[..., : max(3, pictures.shape[3])] = pictures
    return encoded(oracle, opaque * 2 - 1).movedim(-1, 1)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_vae_encode_takes_batches_of_grey_rgb_and_rgba_and_crops_as_core_does(oracle, vae, channels):
    pictures = images(2, 38, 52, channels)
    (latent,) = nodes.VAEEncode().encode(vae, pictures)
    assert isinstance(vae, comfy.sd.VAE)
    assert relative_error(latent["samples"], expected_latents(oracle, pictures[:, 3:35, 2:50])) < 1e-4


def test_vae_decode_gives_rgba(oracle, vae):
    latent = latents(2, 64, 2, 3)
    (pictures,) = nodes.VAEDecode().decode(vae, latent)
    assert pictures.shape == (2, 32, 48, 4)
    assert relative_error(pictures, (decoded(oracle, latent["samples"].movedim(1, -1)) + 1) / 2) < 1e-4


def test_the_tiled_nodes_give_the_untiled_result_and_say_so(vae):
    pictures, latent = images(1, 96, 80, 3), latents(1, 64, 6, 5)
    with notices.collect() as given:
        (tiled_latent,) = nodes.VAEEncodeTiled().encode(vae, pictures, tile_size=64, overlap=32)
        (tiled_pictures,) = nodes.VAEDecodeTiled().decode(vae, latent, tile_size=64, overlap=32)
    assert torch.equal(tiled_latent["samples"], vae.encode(pictures))
    assert torch.equal(tiled_pictures, vae.decode(latent["samples"]))
    assert "tile size and overlap have no effect" in given[0]


@pytest.mark.parametrize("channels", [3, 4])
def test_vae_encode_for_inpaint_greys_what_the_mask_covers(oracle, vae, channels):
    pictures, mask = images(1, 32, 48, channels), torch.zeros(1, 32, 48)
    mask[:, :, 16:] = 1
    (latent,) = nodes.VAEEncodeForInpaint().encode(vae, pictures, mask, grow_mask_by=0)
    pictures[:, :, 16:, :3] = 0.5
    assert relative_error(latent["samples"], expected_latents(oracle, pictures)) < 1e-4
    assert torch.equal(latent["noise_mask"][0], mask)


def test_the_saving_nodes_get_the_files_tensors(oracle, vae):
    torch.testing.assert_close(vae.get_sd(), single_file_tensors(oracle), rtol=0, atol=0)


def test_progress_counts_the_rows_of_the_whole_batch(vae, monkeypatch):
    seen = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda done, total, *_, **__: seen.append((done, total)))
    vae.encode(images(2, 32, 16, 3))
    vae.decode(latents(2, 64, 3, 1)["samples"])
    assert seen == [(32, 64), (64, 64), (48, 96), (96, 96)]


def test_no_mlx_memory_stays_after_a_call_or_a_cancel(vae, monkeypatch):
    latent = latents(2, 64, 2, 2)["samples"]
    before = mx.get_active_memory()
    expected = vae.decode(latent)
    assert (mx.get_active_memory(), mx.get_cache_memory()) == (before, 0)

    with monkeypatch.context() as patch:
        cancel = comfy.model_management.interrupt_current_processing
        patch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: cancel())
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            vae.decode(latent)
    assert (mx.get_active_memory(), mx.get_cache_memory()) == (before, 0)
    assert torch.equal(vae.decode(latent), expected)


def test_an_infinite_result_is_an_error_and_no_white_picture(oracle, tmp_path):
    tensors = single_file_tensors(oracle)
    for name in ("decoder.head.2.bias", "conv1.bias"):
        tensors[name] = tensors[name] + torch.inf
    broken = load_vae(open_checkpoint(tiny.save(tensors, tmp_path / "broken.safetensors")), Engine("mlx"))
    with pytest.raises(QwenBridgeError, match=r"infinite values.*broken\.safetensors"):
        broken.decode(latents(1, 64, 1, 1)["samples"])
    with pytest.raises(QwenBridgeError, match="may be damaged"):
        broken.encode(images(1, 16, 16, 3))


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("decode", torch.zeros(1, 4, 8, 8), "has 4 channels, and Qwen-Image 2.1's have 64"),
        ("decode", torch.full((1, 64, 1, 1), torch.nan), "is to decode holds NaN"),
        ("encode", torch.zeros(1, 8, 40, 3), "40 x 8, and this VAE needs 16 pixels"),
    ],
)
def test_bad_input_is_refused_with_its_cause(vae, method, given, message):
    with pytest.raises(QwenBridgeError, match=message):
        getattr(vae, method)(given)


def test_the_latent_format_has_diffusers_constants():
    with torch.device("meta"):
        config = AutoencoderKLQwenImage21().config
    mean, std = (torch.tensor(values).view(1, 64, 1, 1) for values in (config.latents_mean, config.latents_std))
    latent, latent_format = latents(2, 64, 2, 3)["samples"], QwenImage21Latent()
    assert torch.equal(latent_format.process_in(latent), (latent - mean) / std)
    assert torch.equal(latent_format.process_out(latent), latent * std + mean)


@pytest.mark.parametrize("method", [LatentPreviewMethod.Auto, LatentPreviewMethod.TAESD])
def test_core_draws_live_previews(method, monkeypatch):
    monkeypatch.setattr(args, "preview_method", method)
    previewer = latent_preview.get_previewer(torch.device("cpu"), QwenImage21Latent())
    preview = previewer.decode_latent_to_preview(latents(1, 64, 4, 6)["samples"])
    assert (preview.mode, preview.size) == ("RGB", (6, 4))
    assert np.asarray(preview).std() > 10
