"""A VAE's job is refused or stays within the budget, and it unloads other models only where it must."""

import re
from dataclasses import replace
from unittest import mock

import comfy.model_management as management
import mlx.core as mx
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError
from qwenbridge.bridge import machine
from qwenbridge.bridge.machine import Engine
from qwenbridge.bridge.on_mlx.vae import VaeJob
from qwenbridge.checkpoints.source import FileTensor
from qwenbridge.models import open_checkpoint, vae_loader
from qwenbridge.models.qwen_image_21_vae.tensors import QwenImage21Vae
from qwenbridge.models.wan_vae.tensors import WanVae
from support import calls, tiny
from support.sparse import zero_file
from support.tiny_flux_vae import FLUX_1, FLUX_2, SMALL_DECODER

NARROW = {
    "flux_1": replace(FLUX_1, encoder_width=32, decoder_width=32),
    "flux_2": replace(FLUX_2, encoder_width=32, decoder_width=32),
    "qwen": QwenImage21Vae(4, 6),
    "wan": WanVae(8, 8),
}
RELEASED = {
    "flux_1": FLUX_1,
    "flux_2": FLUX_2,
    "small_decoder": SMALL_DECODER,
    "qwen": QwenImage21Vae(),
    "wan": WanVae(),
}
DIRECTIONS = ("encode", "decode")


def opened(architecture, path):
    return vae_loader(architecture.kind)(open_checkpoint(path), Engine("mlx"))


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    return {name: opened(each, tiny.save(tiny.weights(each), folder / f"{name}.sft")) for name, each in NARROW.items()}


@pytest.fixture(scope="module", params=RELEASED)
def released(request, tmp_path_factory):
    architecture = RELEASED[request.param]
    return opened(architecture, zero_file(architecture.shapes(), tmp_path_factory.mktemp("real") / "vae.safetensors"))


def budget(size):
    return mock.patch.object(machine, "memory_budget", lambda: int(size))


def run(vae, job):
    if job.direction == "encode":
        return vae.encode(torch.zeros(1).expand(job.batch, job.height, job.width, 3))
    cells = job.height // vae.upscale_ratio, job.width // vae.upscale_ratio
    return vae.decode(torch.ones(1).expand(job.batch, vae.latent_channels, *cells))


@settings(max_examples=16, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(list(NARROW)),
    direction=st.sampled_from(DIRECTIONS),
    cells=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    batch=st.integers(1, 3),
    share=st.sampled_from([1, 0.5, 0.999, 1.2, 2, 5]),
)
@example(name="flux_1", direction="decode", cells=(8, 12), batch=1, share=1)
@example(name="flux_2", direction="encode", cells=(12, 8), batch=1, share=1)
@example(name="qwen", direction="decode", cells=(6, 24), batch=1, share=1)
@example(name="qwen", direction="encode", cells=(24, 6), batch=1, share=1)
@example(name="wan", direction="decode", cells=(6, 12), batch=1, share=1)
@example(name="wan", direction="encode", cells=(12, 6), batch=1, share=1)
def test_a_job_is_refused_or_stays_within_the_budget(narrow, exact_memory, name, direction, cells, batch, share):
    vae = narrow[name]
    job = VaeJob(vae.checkpoint, direction, 16 * cells[0], 16 * cells[1], batch)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with budget(room := share * job.least):
        if share < 1:
            with pytest.raises(QwenBridgeError, match="the machine has room for"):
                run(vae, job)
        else:
            run(vae, job)
    assert mx.get_peak_memory() - before + batch * job.picture_bytes <= room


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_released_vae_fits_a_small_mac_and_its_familys_reserve(released, direction):
    job = VaeJob(released.checkpoint, direction, 1024, 1024)
    with budget(5.3e9):
        job.require_room()
    assert job.least < min(family.reserve_bytes for family in released.checkpoint.architecture.families)
    cells = 1024 if direction == "encode" else 1024 // released.upscale_ratio
    assert getattr(released, f"memory_used_{direction}")((1, 3, cells, cells), torch.float32) == job.least


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_refusal_reads_and_unloads_nothing_and_names_what_fits(released, monkeypatch, direction):
    monkeypatch.setattr(FileTensor, "read", None)
    monkeypatch.setattr(management, "load_models_gpu", None)
    large, many = (
        VaeJob(released.checkpoint, direction, 8192, 4096),
        VaeJob(released.checkpoint, direction, 1024, 1024, 99),
    )
    with budget(3e9):
        with pytest.raises(QwenBridgeError, match=f"To {direction} 8192 x 4096, .* room for 3.0 GB") as refusal:
            run(released, large)
        width, height = map(int, re.search(r"picture of (\d+) x (\d+) fits", str(refusal.value)).groups())
        assert replace(large, width=width, height=height).fits()
        assert not replace(large, width=width + 256, height=height + 128).fits()

        with pytest.raises(QwenBridgeError, match="99 pictures of 1024 x 1024") as refusal:
            run(released, many)
        batch = int(re.search(r"batch of (\d+) fits", str(refusal.value))[1])
        assert replace(many, batch=batch).fits()
        assert not replace(many, batch=batch + 1).fits()


@pytest.mark.parametrize("name", ["flux_1", "qwen"])
def test_a_denoiser_leaves_only_if_the_smallest_strips_need_its_room(narrow, files, exact_memory, name):
    management.unload_all_models()
    vae, model = narrow[name], calls.load(files["z_image"]).model
    management.load_models_gpu([model])
    job, held, before = VaeJob(vae.checkpoint, "decode", 64, 96), model.loaded_size(), mx.get_active_memory()
    mx.reset_peak_memory()
    with budget(held + job.least):
        run(vae, job)
    assert model.loaded_size() == held > 0
    assert mx.get_peak_memory() - before <= job.least
    with budget(held + job.least - 1):
        run(vae, job)
    assert model.loaded_size() < held
