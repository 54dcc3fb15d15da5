"""What users are told who give Krea 2 or FLUX 3 klein the wrong file, sampler, latent or reference."""

from dataclasses import replace
from functools import partial

import comfy.ops
import comfy.sample
import comfy.samplers
import node_helpers
import pytest
import torch
from bench import jobs
from comfy.ldm.wan.model import WanModel
from diffusers import WanTransformer3DModel

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge.encoders.reference_names import check_named_images
from support import calls
from support.compare import relative_error
from support.deep import least_budget, prompts_for, share_of_budget
from support.sparse import shapes_of, zero_file
from support.stock_nodes import call

RELEASED = {"krea_2": jobs.KREA_2.architecture, "flux3_klein": jobs.FLUX3_KLEIN.architecture}


@pytest.fixture(scope="module")
def loaded(files):
    return calls.models_with_prompts(files)


@pytest.fixture
def hollow(models):
    paths = []

    def write(folder, shapes):
        paths.append(zero_file(shapes, models / folder / "chosen.safetensors"))
        return paths[-1].name

    yield write
    for path in paths:
        path.unlink()


@pytest.mark.parametrize("family", RELEASED)
@pytest.mark.parametrize(
    ("encoder", "title"),
    [(jobs.QWEN3_VL_8B, "Qwen3-VL text encoder of width 4096"), (jobs.QWEN3_4B, "Qwen3 text encoder of width 2560")],
    ids=["8B", "Qwen3"],
)
def test_another_encoder_is_named_with_the_one_that_fits(files, hollow, family, encoder, title):
    names = {
        "model_name": hollow("diffusion_models", RELEASED[family].shapes()),
        "text_encoder_name": hollow("text_encoders", encoder.shapes()),
    }
    with pytest.raises(QwenBridgeError, match=f"chosen.safetensors is a {title}.*choose qwen3vl_4b_"):
        calls.load(replace(files[family], **names))


@pytest.mark.parametrize(
    ("family", "other", "title"),
    [
        ("krea_2", "flux3_klein", "FLUX.2"),
        ("krea_2", "z_image", "Z-Image"),
        ("krea_2", "qwen_image_21", "Qwen-Image 2.1"),
        ("flux3_klein", "krea_2", "Krea 2 and Qwen-Image, or of Wan 2.1"),
        ("z_image", "krea_2", "Krea 2 and Qwen-Image, or of Wan 2.1"),
    ],
)
def test_another_familys_vae_is_named_with_the_one_that_fits(files, family, other, title):
    with pytest.raises(QwenBridgeError, match=f"is .*{title}.*choose {FAMILIES[family].official_vae}"):
        calls.load(files[family], vae_name=files[other].vae_name)


@pytest.mark.parametrize(
    "build",
    [partial(WanModel, operations=comfy.ops.disable_weight_init), WanTransformer3DModel],
    ids=["core", "diffusers"],
)
def test_a_wan_video_model_is_named(files, hollow, build):
    with torch.device("meta"):
        name = hollow("diffusion_models", shapes_of(build(num_layers=1)))
    with pytest.raises(QwenBridgeError, match=r"chosen.safetensors is a Wan video model.*Krea 2"):
        calls.load(files["krea_2"], model_name=name)


def test_flux3_klein_on_torch_asks_for_a_newer_comfyui(files):
    with pytest.raises(QwenBridgeError, match=r"FLUX 3 klein.*0\.41\.0"):
        calls.load(files["flux3_klein"], "torch")


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_krea_2_refuses_a_video_as_its_latent_or_its_reference(loaded, engine):
    (model, prompts), video = loaded("krea_2", engine), torch.ones(1, 16, 2, 8, 8)
    with pytest.raises(QwenBridgeError, match=r"The latent is a video of 2 latent frames.*QwenBridge VAE Loader"):
        calls.sample(model, prompts, {"samples": video})
    values = {"reference_latents": [video], "reference_latents_method": "index"}
    with pytest.raises(QwenBridgeError, match="Reference 1 is a video of 2 latent frames"):
        calls.sample(model, [node_helpers.conditioning_set_values(prompts[0], values), prompts[1]])


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_krea_2_says_that_reference_latents_need_a_method(loaded, engine):
    model, prompts = loaded("krea_2", engine)
    positive = node_helpers.conditioning_set_values(prompts[0], {"reference_latents": [torch.ones(1, 16, 1, 4, 4)]})
    assert "no reference latents without a method" in calls.warned(calls.sample, model, (positive, prompts[1]))
    assert torch.equal(calls.sample(model, (positive, prompts[1])), calls.sample(model, prompts))


@pytest.mark.parametrize("method", ["index", "index_timestep_zero"])
def test_krea_2_follows_the_reference_method_as_core_does(loaded, method):
    prompts = loaded("krea_2", "mlx")[1]
    values = {"reference_latents": [torch.ones(1, 16, 1, 8, 8)], "reference_latents_method": method}
    conds = node_helpers.conditioning_set_values(prompts[0], values), prompts[1]
    assert relative_error(*(calls.sample(loaded("krea_2", each)[0], conds) for each in ("mlx", "torch"))) < 1e-5


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_krea_2_inpaints_each_picture_of_a_batch_under_its_own_mask_or_says_that_it_does_not(loaded, engine):
    (model, prompts), masks = loaded("krea_2", engine), torch.zeros(2, 32, 32)
    masks[0, :, :16] = masks[1, :, 16:] = 1
    (latent,) = call("SetLatentNoiseMask", samples={"samples": torch.ones(2, 16, 1, 4, 4)}, mask=masks)
    changed = (calls.sample(model, prompts, latent) - 1).abs().amax(dim=(1, 2, 3)) > 1e-4
    assert changed.tolist() == [[True, True, False, False], [False, False, True, True]]
    inputs = {"positive": prompts[0], "negative": prompts[1], "latent_image": latent, "steps": 1}
    with torch.inference_mode():
        assert "have the same noise mask" in calls.warned(call, "KSampler", model=model, **inputs)


def test_krea_2_counts_the_fusion_of_a_long_prompt_beside_a_small_picture(files, loaded):
    model, prompts = loaded("krea_2", "mlx")[0], prompts_for(files["krea_2"], 1500)
    run = partial(calls.sample, model, prompts, calls.empty_latent(16, 16), steps=1)
    assert share_of_budget(run, least_budget(run)) <= 1


@torch.inference_mode()
def sampled(loaded, sampler, sigmas=(1, 0.8, 0.4, 0)):
    (model, prompts), start = loaded("flux3_klein", "mlx"), torch.zeros(1, 128, 2, 2)
    chosen = comfy.samplers.sampler_object(sampler)
    return comfy.sample.sample_custom(model, start + 1, 1, chosen, torch.tensor(sigmas), *prompts[:2], start, seed=0)


@pytest.mark.parametrize("sampler", ["euler_ancestral", "dpmpp_2m", "er_sde"])
def test_the_distilled_flux3_klein_warns_of_a_sampler_that_is_not_euler(loaded, sampler):
    assert f"which only euler does. {sampler} takes" in calls.warned(sampled, loaded, sampler)
    assert calls.warned(sampled, loaded, "euler") == ""


@pytest.mark.parametrize("sampler", ["dpm_2", "dpmpp_sde", "dpm_adaptive"])
def test_it_refuses_a_sampler_that_leaves_the_schedule(loaded, sampler):
    with pytest.raises(
        QwenBridgeError, match=r"sigma 0\.\d+, which is no step of its schedule. Set the sampler to euler"
    ):
        sampled(loaded, sampler)


def test_it_refuses_a_schedule_that_rises(loaded):
    with pytest.raises(QwenBridgeError, match=r"rises from 0.4000 to 0.6000"):
        sampled(loaded, "euler", (1, 0.4, 0.6, 0))


def test_flux3_klein_mentions_the_other_variants_recipe_and_fluxguidance(loaded):
    model, prompts = loaded("flux3_klein", "mlx")
    guided = call("FluxGuidance", conditioning=prompts[0], guidance=4.0)[0], prompts[1]
    warned = calls.warned(calls.sample, model, guided, recipe="flux3_klein_base")
    assert "takes flux3_klein_distilled, not flux3_klein_base" in warned
    assert "FluxGuidance has no effect" in warned


@pytest.mark.parametrize(
    ("prompt", "warning"),
    [
        ("put <ref_image_0> into <ref_image_1>", ""),
        ("put <ref_image_1> into <ref_image_2>", "names <ref_image_2>, which is image 3, but the images are 1 to 2"),
        ("put image 1 in a frame", "knows that image as <ref_image_0>"),
    ],
)
def test_flux3_klein_counts_its_images_from_0(prompt, warning):
    warned = calls.warned(check_named_images, FAMILIES["flux3_klein"], prompt, 2)
    assert warning in warned and bool(warned) == bool(warning)
