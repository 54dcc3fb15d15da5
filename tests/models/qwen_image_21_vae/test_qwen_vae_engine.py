"""Qwen-Image 2.1's VAE on MLX against diffusers, and its strips against the whole."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from comfy.ldm.wan import vae2_2 as wan_22
from diffusers import AutoencoderKLQwenImage21
from hypothesis import given, settings
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.engine.runtime import Runtime
from qwenbridge.engine.weights import Weights
from qwenbridge.loading.loaders import load_vae
from qwenbridge.models import open_checkpoint
from qwenbridge.models.qwen_image_21_vae.autoencoder import Decoder, Encoder
from qwenbridge.models.qwen_image_21_vae.tensors import QwenImage21Vae
from support.compare import relative_error
from support.sparse import shapes_of, zero_file
from support.tiny_qwen_vae import decoded, encoded, single_file_tensors, tiny_qwen_vae, write_qwen_vae

WHOLE = 2**30


@pytest.fixture(scope="module")
def oracle():
    return tiny_qwen_vae()


@pytest.fixture(scope="module")
def checkpoint(oracle, tmp_path_factory):
    return open_checkpoint(write_qwen_vae(oracle, tmp_path_factory.mktemp("vae") / "vae.safetensors"))


def weights(checkpoint):
    return Weights(checkpoint, Plan("float32"), Runtime("float32")).streamed()


def picture(rows, columns):
    return np.random.default_rng(0).uniform(-1, 1, (16 * rows, 16 * columns, 4)).astype(np.float32)


def latent(rows, columns):
    return np.random.default_rng(0).standard_normal((rows, columns, 64), np.float32)


def test_both_halves_agree_with_diffusers(oracle, checkpoint):
    given_picture, given_latent = picture(3, 5), latent(3, 5)
    actual_latent = Encoder(weights(checkpoint))(given_picture)
    actual_picture = Decoder(weights(checkpoint))(given_latent).clip(-1, 1)
    assert relative_error(actual_latent, encoded(oracle, given_picture[None])[0]) < 1e-4
    assert relative_error(actual_picture, decoded(oracle, given_latent[None])[0]) < 1e-4


@settings(max_examples=8)
@given(st.integers(1, 19), st.integers(1, 2), st.integers(1, 12_000))
def test_strips_of_any_size_give_the_whole_pictures_result_and_count_every_row(checkpoint, rows, columns, values):
    for half, source in ((Encoder, picture(rows, columns)), (Decoder, latent(rows, columns))):
        counts = []
        in_strips = half(weights(checkpoint), values)(source, counts.append)
        assert relative_error(in_strips, half(weights(checkpoint), WHOLE)(source)) < 1e-5
        assert sum(counts) == 16 * rows


@pytest.mark.parametrize(("half", "source"), [(Encoder, picture), (Decoder, latent)])
def test_only_maps_at_the_latents_resolution_grow_with_the_height(checkpoint, exact_memory, half, source):
    def peak(rows, values):
        model = half(weights(checkpoint), values)
        mx.clear_cache()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        model(source(rows, 2))
        return mx.get_peak_memory() - before

    one_map = 48 * 2 * checkpoint.architecture.decoder_stages[0].inputs * 4  # of the 48 rows added below
    growth = peak(96, 2**14) - peak(48, 2**14)
    assert growth <= 8 * one_map
    assert growth < 0.02 * (peak(96, WHOLE) - peak(48, WHOLE))


def test_the_released_vaes_238_tensors_load(tmp_path):
    with torch.device("meta"):
        tensors = single_file_tensors(AutoencoderKLQwenImage21())
    checkpoint = open_checkpoint(zero_file({name: each.shape for name, each in tensors.items()}, tmp_path / "vae.sft"))
    assert (checkpoint.architecture, len(checkpoint.tensors), checkpoint.unused) == (QwenImage21Vae(), 238, ())
    assert checkpoint.shape("decoder.head.2.weight") == (4, 144, 1, 3, 3)

    before = mx.get_active_memory()
    halves = Encoder(weights(checkpoint)), Decoder(weights(checkpoint))
    used = [tensor for name, tensor in tensors.items() if "time_conv" not in name]
    needed = sum(tensor.numel() * (2 if tensor.shape[-2:] == (3, 3) else 4) for tensor in used)
    assert mx.get_active_memory() - before == pytest.approx(needed, rel=0.001)
    assert [len(half.stages) for half in halves] == [5, 5]


def test_wan_22s_vae_is_refused_by_name(models):
    with torch.device("meta"):
        other = wan_22.WanVAE(dim=160, z_dim=48, temperal_downsample=[False, True, True])
    path = zero_file(shapes_of(other), models / "vae" / "other.safetensors")
    with pytest.raises(QwenBridgeError, match=r"other\.safetensors is the video VAE of Wan 2\.2"):
        load_vae(path.name)
