"""The Flux VAEs on MLX against ComfyUI's and diffusers', and their strips against the whole."""

from functools import cache

import comfy.sd
import mlx.core as mx
import numpy as np
import pytest
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL as CoreAutoencoder
from diffusers import AutoencoderKL, AutoencoderKLFlux2
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from qwenbridge.checkpoints.memory import Plan
from qwenbridge.engine.maps import Map
from qwenbridge.engine.runtime import Runtime
from qwenbridge.engine.weights import Weights
from qwenbridge.models import open_checkpoint
from qwenbridge.models.flux_vae.autoencoder import Decoder, Encoder
from support import tiny
from support.compare import relative_error
from support.sparse import shapes_of, zero_file
from support.tiny_flux_vae import FLUX_1, FLUX_2, SMALL_DECODER, tiny_flux_vae

FAMILIES = ("z_image", "flux2_klein")


@pytest.fixture(scope="module")
def opened(models, files):
    """From a family to its weights on MLX, and ComfyUI's VAE of the same file."""

    @cache
    def both(family):
        path = models / "vae" / files[family].vae_name
        weights = Weights(open_checkpoint(path), Plan("float32"), Runtime("float32")).streamed()
        return weights, comfy.sd.VAE(load_file(path), dtype=torch.float32).first_stage_model

    return both


def through(function, values):
    with torch.inference_mode():
        return function(torch.from_numpy(values).movedim(-1, 0)[None])[0].movedim(0, -1).numpy()


def shaded(rows, columns, channels):
    """Noise on a slope, so that no strip has the statistics of the whole."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (rows, columns, channels))
    return (noise + np.linspace(-0.5, 0.5, rows)[:, None, None]).astype(np.float32)


@pytest.mark.parametrize("strip_values", [1, 30_000, 2**30])
@pytest.mark.parametrize("family", FAMILIES)
def test_strips_of_any_size_give_comfyuis_result_in_every_pixel_and_count_every_row(opened, family, strip_values):
    weights, core = opened(family)
    vae = weights.checkpoint.architecture
    picture, latent = shaded(7 * vae.scale, 16, 3), 3 * shaded(7, 3, vae.latent_channels)
    for half, theirs, given in ((Encoder, core.encode, picture), (Decoder, core.decode, latent)):
        counts, expected = [], through(theirs, given)
        actual = half(weights, strip_values)(given, counts.append)
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() < 1e-4 * min(1, expected.std())
        assert sum(counts) == 7 * vae.scale


def test_the_small_decoder_at_its_real_width_gives_comfyuis_result(tmp_path):
    """Its groups have 3, 6 and 12 channels."""
    tensors = tiny.weights(SMALL_DECODER)
    checkpoint = open_checkpoint(tiny.save(tensors, tmp_path / "small.safetensors"))
    decoder = Decoder(Weights(checkpoint, Plan("float32"), Runtime("float32")).streamed(), 1)
    core, latent = comfy.sd.VAE(tensors, dtype=torch.float32).first_stage_model, shaded(2, 1, 128)
    assert np.abs(decoder(latent) - through(core.decode, latent)).max() < 1e-4


def test_both_halves_agree_with_diffusers(opened):
    weights, oracle = opened("z_image")[0], tiny_flux_vae("z_image")
    picture, latent = shaded(8, 24, 3), shaded(1, 5, 16)
    assert relative_error(Encoder(weights)(picture), through(lambda x: oracle.encode(x)[0].mode(), picture)) < 1e-4
    assert relative_error(Decoder(weights)(latent), through(lambda x: oracle.decode(x).sample, latent)) < 1e-4


def test_statistics_keep_their_digits_under_a_large_offset():
    values = 1000 + shaded(50, 512, 4)
    mean, variance = Map(map(mx.array, np.array_split(values, 7)), Runtime()).statistics(groups=2)
    groups = values.astype(np.float64).reshape(-1, 2, 2)
    np.testing.assert_allclose(mean, groups.mean(axis=(0, 2)).repeat(2), rtol=1e-6)
    np.testing.assert_allclose(variance, groups.var(axis=(0, 2)).repeat(2), rtol=1e-4)


def test_decoding_holds_no_more_than_the_widest_map(opened, exact_memory):
    weights = opened("z_image")[0]

    def peak(rows):
        decoder = Decoder(weights, 1)
        mx.reset_peak_memory()
        decoder(shaded(rows, 4, 16))
        return mx.get_peak_memory()

    widest = 24 * 8 * 32 * 2 * weights.checkpoint.architecture.decoder_width * 4  # of the 24 rows added below
    assert peak(36) - peak(12) < 1.25 * widest


def test_no_convolution_is_computed_twice(opened, monkeypatch):
    (weights, core), latent, convolve, flops = opened("z_image"), shaded(7, 1, 16), mx.conv2d, []

    def counted(x, weight, **options):
        y = convolve(x, weight, **options)
        flops.append(2 * y.size * weight[0].size)
        return y

    monkeypatch.setattr(mx, "conv2d", counted)
    Decoder(weights, 1)(latent)
    with FlopCounterMode(display=False) as counter:
        through(core.decode, latent)
    theirs = counter.get_flop_counts()["Global"]
    # The rest of core's are 1 x 1, which are products here.
    assert 0.95 < sum(flops) / sum(count for name, count in theirs.items() if "conv" in str(name)) < 1


def core_model(vae):
    common = {"double_z": True, "z_channels": vae.cell_channels, "resolution": 256, "in_channels": 3, "out_ch": 3}
    common |= {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
    common |= {"batch_norm_latent": vae.is_packed}
    decoder = common | {"ch": vae.decoder_width}
    model = CoreAutoencoder(embed_dim=vae.cell_channels, ddconfig=common, decoder_ddconfig=decoder)
    if not vae.has_quant_convs:
        del model.quant_conv, model.post_quant_conv
    return model


def diffusers_model(vae):
    if vae.is_packed:
        return AutoencoderKLFlux2(decoder_block_out_channels=(96, 192, 384, 384) if vae is SMALL_DECODER else None)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    blocks |= {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    return AutoencoderKL(**blocks, latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)


@pytest.mark.parametrize(("vae", "count"), [(FLUX_1, 244), (FLUX_2, 250), (SMALL_DECODER, 250)])
def test_the_released_vaes_load_under_everyones_names(tmp_path, vae, count):
    with torch.device("meta"):
        core, diffusers = shapes_of(core_model(vae)), shapes_of(diffusers_model(vae))
    assert vae.shapes() == {name: shape for name, shape in core.items() if name != "bn.num_batches_tracked"}
    halves = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
    authors = {halves.get(name.partition(".")[0], "") + name: shape for name, shape in core.items()}
    older = {
        name.replace("to_q", "query")
        .replace("to_k", "key")
        .replace("to_v", "value")
        .replace("to_out.0", "proj_attn"): shape
        for name, shape in diffusers.items()
    }
    for number, shapes in enumerate((core, authors, diffusers, older)):
        checkpoint = open_checkpoint(zero_file(shapes, tmp_path / f"{number}.safetensors"))
        assert (checkpoint.architecture, len(checkpoint.tensors)) == (vae, count)
