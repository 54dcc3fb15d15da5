"""Z-Image, FLUX.2 klein and Qwen-Image 2.1 on MLX against ComfyUI's and diffusers' modules, in float32."""

from dataclasses import replace

import pytest
import torch
from diffusers import Flux2KleinPipeline

from qwenbridge.engine.step import Step
from qwenbridge.models import denoiser_class
from support import oracles, tiny
from support.compare import relative_error
from support.engine import noise, open_weights

SIGMA = 0.7
# Two heads, so that mixing them up shows.
KLEIN = replace(tiny.FLUX2_KLEIN, width=256, mlp_width=768)
QWEN = replace(tiny.QWEN_IMAGE_21, width=256, mlp_width=768)


def batch(array):
    return torch.from_numpy(array)[None]


def tokens(*latents):
    return torch.cat([batch(latent).flatten(2).mT for latent in latents], dim=1)


def built(tmp_path_factory, architecture, *builders):
    tensors = tiny.weights(architecture)
    path = tiny.save(tensors, tmp_path_factory.mktemp("denoiser") / "model.safetensors")
    return denoiser_class(architecture.family)(open_weights(path)), *(
        build(architecture, tensors) for build in builders
    )


@pytest.fixture(scope="module")
def z_images(tmp_path_factory):
    return built(tmp_path_factory, tiny.Z_IMAGE, oracles.core_z_image, oracles.diffusers_z_image)


@pytest.fixture(scope="module")
def kleins(tmp_path_factory):
    return built(tmp_path_factory, KLEIN, oracles.core_flux2_klein, oracles.diffusers_flux2_klein)


@pytest.fixture(scope="module")
def qwens(tmp_path_factory):
    return built(tmp_path_factory, QWEN, oracles.diffusers_qwen_image_21)


@pytest.mark.parametrize("size", [(8, 16), (7, 9), (1, 1)], ids=["no pad tokens", "odd", "one cell"])
def test_z_image_equals_core(z_images, size):
    ours, core, _ = z_images
    latent = noise(16, *size)
    for length in (5, 33):  # as with guidance: the second prompt may share the refined picture
        text = noise(length, tiny.TEXT_WIDTH)
        expected = core(batch(latent), torch.tensor([SIGMA]), batch(text), length)[0]
        assert relative_error(ours(Step(latent, SIGMA, text)), expected) < 1e-4


def test_z_image_equals_diffusers(z_images):
    ours, _, theirs = z_images
    latent, text = noise(16, 6, 10), noise(32, tiny.TEXT_WIDTH)
    (expected,) = theirs([batch(latent).movedim(0, 1)], torch.tensor([1 - SIGMA]), [batch(text)[0]]).sample
    assert relative_error(ours(Step(latent, SIGMA, text)), -expected[:, 0]) < 1e-4


@pytest.mark.parametrize("sizes", [(), ((2, 3), (5, 1))], ids=["text to image", "two references"])
def test_klein_equals_core(kleins, sizes):
    ours, core, _ = kleins
    latent, text = noise(128, 3, 5), noise(7, KLEIN.text_width)
    references = tuple(noise(128, *size) for size in sizes)
    expected = core(batch(latent), torch.tensor([SIGMA]), batch(text), ref_latents=list(map(batch, references)))[0]
    assert relative_error(ours(Step(latent, SIGMA, text, references)), expected) < 1e-4


@pytest.mark.parametrize("cached", [False, True], ids=["plain", "KV"])
def test_klein_equals_diffusers(kleins, cached):
    ours, _, theirs = kleins
    latent, text = noise(128, 3, 5), noise(7, KLEIN.text_width)
    references = (noise(128, 2, 3), noise(128, 4, 1))
    reference_ids = Flux2KleinPipeline._prepare_image_ids(list(map(batch, references)))
    output = theirs(
        tokens(*references, latent),
        batch(text),
        torch.tensor([SIGMA]),
        torch.cat([reference_ids, Flux2KleinPipeline._prepare_latent_ids(batch(latent))], dim=1),
        Flux2KleinPipeline._prepare_text_ids(batch(text)),
        **({"kv_cache_mode": "extract", "num_ref_tokens": 10} if cached else {}),
    )
    expected = output.sample[0, -15:].T.reshape(latent.shape)
    assert relative_error(ours(Step(latent, SIGMA, text, references, isolates_references=cached)), expected) < 1e-4


@pytest.mark.parametrize(
    ("size", "sizes", "slots"),
    [
        ((4, 6), (), ()),
        ((3, 4), ((2, 6), (4, 1)), (2, 5)),
        ((2, 2), ((2, 2), (2, 4)), (9, 9)),
        ((2, 2), ((2, 2),), (0,)),
    ],
    ids=["text to image", "two references", "references after the text", "a reference first"],
)
def test_qwen_image_21_equals_diffusers(qwens, size, sizes, slots):
    ours, theirs = qwens
    latent, text = noise(64, *size), noise(9, QWEN.text_width)
    references = tuple(noise(64, *each, seed=1) for each in sizes)

    # diffusers keeps a row of the encoder's, marked as an image's, for every four latent cells.
    rows = [(row, False) for row in torch.from_numpy(text)]
    for slot, (height, width) in reversed(list(zip(slots, sizes, strict=True))):
        rows[slot:slot] = [(torch.zeros(QWEN.text_width), True)] * (height * width // 4)
    is_image = [flag for _, flag in rows] + [True] * (latent[0].size // 4)
    output = theirs(
        tokens(*references, latent),
        torch.stack([row for row, _ in rows])[None],
        torch.tensor([SIGMA]),
        [[(1, *each) for each in (*sizes, size)]],
        torch.tensor([is_image]),
    )
    expected = output.sample[0, -latent[0].size :].T.reshape(latent.shape)
    assert relative_error(ours(Step(latent, SIGMA, text, references, slots=slots)), expected) < 1e-4
