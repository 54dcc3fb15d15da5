"""The denoisers that take a text encoder, on MLX, against ComfyUI's and diffusers' modules, in float32."""

from dataclasses import replace

import pytest
import torch
from diffusers import Flux2KleinPipeline, Krea2Pipeline
from diffusers.modular_pipelines.flux3.before_denoise import Flux3TextRoPEInputsStep, _prepare_image_ids
from einops import rearrange

from qwenbridge.engine.step import Step
from qwenbridge.models import denoiser_class
from support import oracles, tiny
from support.compare import relative_error
from support.engine import noise, open_weights

SIGMA = 0.7
# Two heads, so that mixing them up shows.
KLEIN = replace(tiny.FLUX2_KLEIN, width=256, mlp_width=768)
QWEN = replace(tiny.QWEN_IMAGE_21, width=256, mlp_width=768)
KREA = replace(tiny.KREA_2, width=512, mlp_width=1408, key_heads=2)
FLUX3 = replace(tiny.FLUX3_KLEIN, width=256, mlp_width=768, early_depth=2)
QWEN_IMAGE = replace(tiny.QWEN_IMAGE, width=256, mlp_width=1024, depth=3)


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


@pytest.fixture(scope="module")
def kreas(tmp_path_factory):
    return built(tmp_path_factory, KREA, oracles.core_krea_2, oracles.diffusers_krea_2)


@pytest.mark.parametrize(
    ("size", "sizes", "method"),
    [((7, 9), (), None), ((4, 6), ((3, 4), (6, 2)), "index"), ((5, 6), ((3, 4), (6, 2)), "index_timestep_zero")],
    ids=["odd", "references at the picture's sigma", "references at 0"],
)
def test_krea_2_equals_core(kreas, size, sizes, method):
    ours, core, _ = kreas
    latent, text = noise(16, *size), noise(7, KREA.text_width)
    references = tuple(noise(16, *each) for each in sizes)
    conds = {"ref_latents": list(map(batch, references)), "ref_latents_method": method}
    expected = core(batch(latent), torch.tensor([SIGMA]), batch(text), **conds)[0]
    step = Step(latent, SIGMA, text, references, clean_references=method == "index_timestep_zero")
    assert relative_error(ours(step), expected) < 1e-4


def test_krea_2_equals_diffusers(kreas):
    ours, _, theirs = kreas
    latent, text = noise(16, 6, 10), noise(9, KREA.text_width)
    patches = rearrange(batch(latent), "b c (h y) (w x) -> b (h w) (c y x)", y=2, x=2)
    positions = Krea2Pipeline.prepare_position_ids(len(text), 3, 5, "cpu")
    (output,) = theirs(patches, batch(text).unflatten(2, (12, -1)), torch.tensor([SIGMA]), positions).sample
    expected = rearrange(output, "(h w) (c y x) -> c (h y) (w x)", h=3, y=2, x=2)
    assert relative_error(ours(Step(latent, SIGMA, text)), expected) < 1e-4


@pytest.mark.parametrize("is_flow_map", [False, True], ids=["base", "distilled"])
def test_flux3_klein_equals_diffusers_for_passes_that_share_some_of_their_work(tmp_path_factory, is_flow_map):
    ours, theirs = built(tmp_path_factory, replace(FLUX3, is_flow_map=is_flow_map), oracles.diffusers_flux3_klein)

    def expected(step):
        ids = [
            _prepare_image_ids(*each.shape[1:], 0.5, -number)
            for number, each in enumerate((step.latent, *step.references))
        ]
        output = theirs(
            tokens(step.latent),
            batch(step.text),
            torch.tensor([step.sigma]),
            ids[0],
            Flux3TextRoPEInputsStep._prepare_text_ids(batch(step.text)),
            *((tokens(*step.references), torch.cat(ids[1:])) if step.references else ()),
            target_timestep=torch.tensor([step.next_sigma]) if is_flow_map else None,
        )
        return output.sample[0].T.reshape(step.latent.shape)

    references = noise(128, 2, 3), noise(128, 4, 1)
    for sigma, next_sigma in ((SIGMA, 0.4), (SIGMA, 0.1), (0.3, 0.1)):
        edit = Step(noise(128, 3, 5), sigma, noise(7, FLUX3.text_width), references, next_sigma)
        steps = [
            replace(edit, references=()),
            edit,
            replace(edit, text=noise(4, FLUX3.text_width)),
            replace(edit, latent=noise(128, 2, 2), references=references[::-1]),
        ]
        for step, velocity in zip(steps, ours.together(steps), strict=True):
            assert relative_error(velocity, expected(step)) < 1e-4


@pytest.mark.parametrize("is_clean", [False, True], ids=["index", "index_timestep_zero"])
@pytest.mark.parametrize("sizes", [(), ((4, 14), (6, 2))], ids=["text alone", "a larger reference"])
def test_qwen_image_equals_diffusers_on_odd_grids(tmp_path_factory, is_clean, sizes):
    architecture = replace(QWEN_IMAGE, has_clean_references=is_clean)
    ours, theirs = built(tmp_path_factory, architecture, oracles.diffusers_qwen_image)
    latent, *references = latents = [noise(16, *each) for each in ((6, 10), *sizes)]
    text = noise(9, architecture.text_width)
    patches = torch.cat([rearrange(batch(each), "b c (h y) (w x) -> b (h w) (c y x)", y=2, x=2) for each in latents], 1)
    grids = [[(1, each.shape[1] // 2, each.shape[2] // 2) for each in latents]]
    (output,) = theirs(patches, batch(text), timestep=torch.tensor([SIGMA]), img_shapes=grids).sample
    expected = rearrange(output[:15], "(h w) (c y x) -> c (h y) (w x)", h=3, y=2, x=2)
    step = Step(latent, SIGMA, text, tuple(references), 0.1, clean_references=is_clean)
    for schedule in ((), (1, SIGMA, 0.1, 0)):
        assert relative_error(ours(replace(step, schedule=schedule)), expected) < 1e-4


@pytest.mark.parametrize("method", ["index", "index_timestep_zero"])
def test_qwen_image_equals_core_on_even_grids_with_half_a_patch(tmp_path_factory, method):
    ours, core = built(tmp_path_factory, QWEN_IMAGE, oracles.core_qwen_image)
    latent, text, references = noise(16, 7, 12), noise(7, QWEN_IMAGE.text_width), (noise(16, 3, 4), noise(16, 8, 4))
    conds = {"ref_latents": [batch(each).unsqueeze(2) for each in references], "ref_latents_method": method}
    expected = core(batch(latent).unsqueeze(2), torch.tensor([SIGMA]), batch(text), **conds)[0, :, 0]
    step = Step(latent, SIGMA, text, references, clean_references=method == "index_timestep_zero")
    assert relative_error(ours(step), expected) < 1e-4
