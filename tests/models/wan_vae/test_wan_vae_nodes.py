"""Wan 2.1's VAE on both engines under ComfyUI's own nodes, against Load VAE with one picture at a time."""

import comfy.sd
import nodes
import pytest
import torch

from qwenbridge import QwenBridgeError
from qwenbridge.loading.loaders import load_vae
from support import calls
from support.compare import relative_error
from support.tiny_wan_vae import write_wan_vae

NAME = "wan.safetensors"


@pytest.fixture(autouse=True)
def as_in_a_job():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def stock(models):
    write_wan_vae(models / "vae" / NAME)
    return nodes.VAELoader().load_vae(NAME)[0]


@pytest.fixture(scope="module", params=["mlx", "torch"])
def vae(stock, request):
    return load_vae(NAME, request.param)


def images(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def latents(*shape):
    return {"samples": torch.randn(shape, generator=torch.Generator().manual_seed(0))}


def one_by_one(call, batch):
    return torch.cat([call(item) for item in batch.split(1)])


@pytest.mark.parametrize("channels", [3, 4])
def test_a_batch_of_images_gives_a_batch_of_latents_with_one_frame(stock, vae, channels):
    pictures = images(3, 19, 28, channels)
    (latent,) = nodes.VAEEncode().encode(vae, pictures)
    assert isinstance(vae, comfy.sd.VAE)
    assert (vae.latent_dim, vae.latent_channels, vae.spacial_compression_encode()) == (3, 16, 8)
    assert latent["samples"].shape == (3, 16, 1, 2, 3)
    assert relative_error(latent["samples"], one_by_one(stock.encode, pictures)) < 1e-4


def test_it_says_that_a_batch_is_no_video_and_load_vae_still_makes_one(stock, vae):
    assert "5 images are encoded as a batch" in calls.shown(vae.encode, images(5, 8, 8, 3))
    assert calls.shown(vae.encode, images(1, 8, 8, 3)) == ""
    assert stock.encode(images(5, 8, 8, 3)).shape == (1, 16, 2, 1, 1)


@pytest.mark.parametrize("frames", [(1,), ()])
def test_a_batch_of_latents_decodes_with_or_without_its_axis_of_frames(stock, vae, frames):
    latent = latents(2, 16, *frames, 2, 3)
    expected = stock.decode(latent["samples"].view(2, 16, 1, 2, 3))
    assert vae.decode(latent["samples"]).shape == expected.shape
    for (pictures,) in (nodes.VAEDecode().decode(vae, latent), nodes.VAEDecodeTiled().decode(vae, latent, 64)):
        assert pictures.shape == (2, 16, 24, 3)
        assert relative_error(pictures, expected[:, 0]) < 1e-4


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_the_tiled_nodes_keep_a_batch_and_cut_tiles_only_on_torch(stock, engine):
    def both(vae, pictures, latent, tile_size):
        (encoded,) = nodes.VAEEncodeTiled().encode(vae, pictures, tile_size, overlap=16)
        return encoded["samples"], nodes.VAEDecodeTiled().decode(vae, {"samples": latent}, tile_size, overlap=16)[0]

    pictures, latent = images(2, 16, 96, 3), latents(2, 16, 1, 2, 12)["samples"]
    actual = both(load_vae(NAME, engine), pictures, latent, 64)
    alone = [both(stock, pictures[[item]], latent[[item]], 64 if engine == "torch" else 128) for item in range(2)]
    for found, expected in zip(actual, map(torch.cat, zip(*alone, strict=True)), strict=True):
        assert found.shape == expected.shape
        assert relative_error(found, expected) < 1e-4


def test_vae_encode_for_inpaint_greys_what_each_mask_covers(stock, vae):
    pictures, masks = images(2, 16, 24, 3), torch.zeros(2, 16, 24)
    masks[0, :, 8:] = masks[1, 8:] = 1
    (latent,) = nodes.VAEEncodeForInpaint().encode(vae, pictures, masks, grow_mask_by=0)
    pictures[masks.bool()] = 0.5
    assert relative_error(latent["samples"], one_by_one(stock.encode, pictures)) < 1e-4
    assert torch.equal(latent["noise_mask"][:, 0], masks)


def test_a_video_is_refused_on_mlx_and_decoded_on_torch(stock):
    video, on_mlx = latents(1, 16, 3, 1, 1)["samples"], load_vae(NAME, "mlx")
    for decode in (on_mlx.decode, on_mlx.decode_tiled):
        with pytest.raises(QwenBridgeError, match=r"video of 3 latent frames.*Load VAE"):
            decode(video)
    assert torch.equal(load_vae(NAME, "torch").decode(video), stock.decode(video))
