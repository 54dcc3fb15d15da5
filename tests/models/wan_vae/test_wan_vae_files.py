"""Wan 2.1's VAE in every container, and the files that only look like it."""

from functools import partial

import pytest
import torch
from comfy.ldm.wan import vae as wan_21
from comfy.ldm.wan import vae2_2 as wan_22
from diffusers import AutoencoderKLQwenImage, AutoencoderKLQwenImage21, AutoencoderKLWan

from qwenbridge import QwenBridgeError
from qwenbridge.bridge.machine import Engine
from qwenbridge.checkpoints.architecture import under
from qwenbridge.loading import loaders
from qwenbridge.models import open_checkpoint
from qwenbridge.models.qwen_image_21_vae.tensors import QwenImage21Vae
from qwenbridge.models.wan_vae.bridge import load_vae
from qwenbridge.models.wan_vae.tensors import WanVae
from qwenbridge.selfcheck.run import run_check
from support import calls, gguf_files, mlx_saves, tiny
from support.compare import relative_error
from support.sparse import shapes_of, zero_file
from support.tiny_qwen_vae import decoded, encoded
from support.tiny_wan_vae import single_file_tensors, tiny_wan_vae, write_wan_vae

CORE = partial(wan_21.WanVAE, dim=96, z_dim=16, temperal_downsample=[False, True, True])  # as Load VAE builds it


@pytest.fixture(scope="module")
def oracle():
    return tiny_wan_vae()


def full_size(build, path):
    with torch.device("meta"):
        return zero_file(shapes_of(build()), path)


@pytest.mark.parametrize("build", [CORE, AutoencoderKLQwenImage, AutoencoderKLWan])
def test_the_released_vaes_194_tensors_are_found(tmp_path, build):
    checkpoint = open_checkpoint(full_size(build, tmp_path / "vae.safetensors"))
    assert (checkpoint.architecture, len(checkpoint.tensors), checkpoint.unused) == (WanVae(), 194, ())


def from_diffusers(vae, folder):
    return tiny.save(vae.state_dict(), folder / "diffusion_pytorch_model.safetensors")


def all_in_one(vae, folder):
    tensors = under("model.diffusion_model", tiny.weights(tiny.QWEN_IMAGE_21)) | under("vae", single_file_tensors(vae))
    return tiny.save(tensors, folder / "all.safetensors")


def in_gguf(vae, folder):
    folded = {name: each.flatten(0, 1) if each.ndim == 5 else each for name, each in single_file_tensors(vae).items()}
    gguf_files.write(folder / "vae.gguf", folded, {})
    return folder / "vae.gguf"


def from_mflux(vae, folder):
    mlx_saves.save(mlx_saves.mflux_wan_vae(vae), folder / "vae", bits=8)
    return folder / "vae" / "0.safetensors"


@pytest.mark.parametrize(
    "write", [from_diffusers, all_in_one, in_gguf, pytest.param(from_mflux, marks=mlx_saves.needs_mflux)]
)
def test_every_container_gives_the_same_results_on_both_engines(oracle, tmp_path, write):
    checkpoint = open_checkpoint(write(oracle, tmp_path), "VAE")
    picture = torch.rand(1, 16, 24, 3, generator=torch.Generator().manual_seed(0))
    latent = encoded(oracle, picture * 2 - 1)
    assert checkpoint.unused == ()
    for engine in map(Engine, ("mlx", "torch")):
        assert calls.warned(load_vae, checkpoint, engine) == ""
        vae = load_vae(checkpoint, engine)
        with torch.inference_mode():
            assert relative_error(vae.encode(picture)[:, :, 0], latent.movedim(-1, 1)) < 1e-4
            assert relative_error(vae.decode(latent.movedim(-1, 1))[:, 0] * 2 - 1, decoded(oracle, latent)) < 1e-4


@pytest.mark.parametrize(
    ("build", "title"),
    [
        (partial(wan_22.WanVAE, dim=160, z_dim=48), "the video VAE of Wan 2.2"),
        (partial(AutoencoderKLWan, z_dim=48, is_residual=True), "the video VAE of Wan 2.2"),
        (partial(CORE, image_channels=4), "a variant of Wan 2.1's VAE"),
        (partial(CORE, conv_out_channels=12), "a variant of Wan 2.1's VAE"),
        (partial(CORE, z_dim=48), "a variant of Wan 2.1's VAE"),
    ],
)
def test_a_related_vae_is_refused_by_name(models, build, title):
    path = full_size(build, models / "vae" / "other.safetensors")
    with pytest.raises(QwenBridgeError, match=f"other.safetensors is {title}.*needs Load VAE"):
        loaders.load_vae(path.name)


def test_qwen_image_21s_vae_in_diffusers_names_is_not_taken_for_it(tmp_path):
    path = full_size(AutoencoderKLQwenImage21, tmp_path / "vae.safetensors")
    assert open_checkpoint(path).architecture == QwenImage21Vae()


def test_the_self_check_passes_a_block_of_a_file(tmp_path):
    lines = []
    assert run_check(write_wan_vae(tmp_path / "vae.safetensors"), lines.append), lines
