"""Wan 2.1's VAE on MLX against diffusers, and its strips against the whole."""

import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qwenbridge.bridge.on_mlx.vae import VaeJob
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.engine.runtime import Runtime
from qwenbridge.engine.weights import Weights
from qwenbridge.models import open_checkpoint
from qwenbridge.models.wan_vae.autoencoder import Decoder, Encoder
from qwenbridge.models.wan_vae.tensors import WanVae
from support.compare import relative_error
from support.sparse import zero_file
from support.tiny_qwen_vae import decoded, encoded
from support.tiny_wan_vae import tiny_wan_vae, write_wan_vae

WHOLE = 2**30


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_wan_vae(tmp_path_factory.mktemp("vae") / "vae.safetensors"))


def weights(checkpoint):
    return Weights(checkpoint, Plan("float32"), Runtime("float32")).streamed()


def picture(rows, columns):
    return np.random.default_rng(0).uniform(-1, 1, (8 * rows, 8 * columns, 3)).astype(np.float32)


def latent(rows, columns):
    return np.random.default_rng(0).standard_normal((rows, columns, 16), np.float32)


def test_both_halves_agree_with_diffusers(checkpoint):
    oracle, given_picture, given_latent = tiny_wan_vae(), picture(3, 5), latent(3, 5)
    actual_latent = Encoder(weights(checkpoint))(given_picture)
    actual_picture = Decoder(weights(checkpoint))(given_latent).clip(-1, 1)
    assert relative_error(actual_latent, encoded(oracle, given_picture[None])[0]) < 1e-4
    assert relative_error(actual_picture, decoded(oracle, given_latent[None])[0]) < 1e-4


@settings(max_examples=5)
@given(st.integers(1, 19), st.integers(1, 2), st.integers(1, 6_000))
@example(17, 2, 1)
def test_strips_of_any_size_give_the_whole_pictures_result_and_count_every_row(checkpoint, rows, columns, values):
    for half, source in ((Encoder, picture(rows, columns)), (Decoder, latent(rows, columns))):
        counts = []
        in_strips = half(weights(checkpoint), values)(source, counts.append)
        assert relative_error(in_strips, half(weights(checkpoint), WHOLE)(source)) < 1e-5
        assert sum(counts) == 8 * rows


def test_the_released_decoder_holds_one_frame_of_each_kernel_and_is_read_within_its_estimate(tmp_path, exact_memory):
    checkpoint = open_checkpoint(zero_file(WanVae().shapes(), tmp_path / "vae.safetensors"))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    decoder = Decoder(weights(checkpoint))
    held, peak = mx.get_active_memory() - before, mx.get_peak_memory() - before
    used = WanVae().half_shapes("decoder").values()
    needed = sum(2 * 9 * shape[0] * shape[1] if shape[-2:] == (3, 3) else 4 * math.prod(shape) for shape in used)
    assert len(decoder.stages) == 4
    assert held == pytest.approx(needed, rel=0.001)
    assert peak <= VaeJob(checkpoint, "decode", 8, 8).least < 3 * held  # which all three frames would take
