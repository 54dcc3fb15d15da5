"""Each recipe's sigmas against its sources, and which recipe a file takes."""

import json
import subprocess
import sys

import comfy.samplers
import numpy as np
import pytest
import torch
from comfy_extras.nodes_flux import Flux2Scheduler
from comfy_server import REPOSITORY
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge.models import all_recipes
from qwenbridge.sampling import names
from qwenbridge.sampling.recipes import choose_recipe, mention_distilled_loras, variant_metadata
from support import calls
from support.compare import relative_error
from support.hidream_o1 import DATA

AUTHORS = json.loads((DATA / "sigmas.json").read_text())


def from_diffusers(steps, mu=None, **config):
    scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=mu is not None, **config)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
    return scheduler.sigmas


@pytest.mark.parametrize(
    ("recipe", "steps", "recorded"),
    [
        ("hidream_o1_full", 50, "unipc_steps50_shift3"),
        ("hidream_o1_full", 28, "unipc_steps28_shift3"),
        ("hidream_o1_full", 5, "unipc_steps5_shift3"),
        ("hidream_o1_dev", 28, "dev_flash"),
        ("hidream_o1_dev_2604", 28, "dev_flow_match"),
    ],
)
def test_hidream_o1_sigmas_are_the_authors(recipe, steps, recorded):
    assert all_recipes()[recipe].schedule(steps, 4096).tolist() == pytest.approx(AUTHORS[recorded]["sigmas"], abs=1e-6)


@pytest.mark.parametrize("name", ["z_image_turbo", "z_image_base"])
def test_z_image_sigmas_equal_core_and_diffusers(files, name):
    recipe, model = all_recipes()[name], calls.load(files["z_image"], "torch").model
    sigmas = recipe.schedule(recipe.steps, 4096)
    assert torch.equal(sigmas, comfy.samplers.calculate_sigmas(model.model.model_sampling, "simple", recipe.steps))
    assert relative_error(sigmas, from_diffusers(recipe.steps, shift=3)) < 1e-6


@pytest.mark.parametrize("side", [512, 1024, 2048])
@pytest.mark.parametrize("name", ["flux2_klein_distilled", "flux2_klein_base", "flux2_klein_kv"])
def test_klein_sigmas_equal_core_and_diffusers(name, side):
    steps, tokens = all_recipes()[name].steps, (side // 16) ** 2
    sigmas = all_recipes()[name].schedule(steps, tokens)
    assert torch.equal(sigmas, Flux2Scheduler.execute(steps, side, side)[0])
    assert relative_error(sigmas, from_diffusers(steps, compute_empirical_mu(tokens, steps))) < 1e-6


@pytest.mark.parametrize(("steps", "tokens"), [(40, 4096), (25, 16384), (2, 16)])
def test_qwen_image_21_sigmas_equal_diffusers(steps, tokens):
    expected = from_diffusers(steps, calculate_shift(tokens, 256, 8192, 0.5, 0.9), shift_terminal=0.02)
    assert relative_error(all_recipes()["qwen_image_21"].schedule(steps, tokens), expected) < 1e-6


@pytest.mark.parametrize(
    ("name", "tokens", "mu"),
    [("krea_2_turbo", 16384, 1.15), *(("krea_2_raw", each, calculate_shift(each, 256, 6400)) for each in (256, 4096))],
)
def test_krea_2_sigmas_equal_diffusers(name, tokens, mu):
    recipe = all_recipes()[name]
    assert relative_error(recipe.schedule(recipe.steps, tokens), from_diffusers(recipe.steps, mu)) < 1e-6


@pytest.mark.parametrize(("family", "name"), [("krea_2", "krea_2_turbo"), ("flux3_klein", "flux3_klein_distilled")])
def test_ksamplers_simple_schedule_is_the_recipes(files, family, name):
    recipe, model = all_recipes()[name], calls.load(files[family]).model
    stock = comfy.samplers.calculate_sigmas(model.model.model_sampling, "simple", recipe.steps)
    assert relative_error(stock, recipe.schedule(recipe.steps, 4096)) < 1e-6


@given(st.sampled_from(list(all_recipes())), st.integers(1, 1000), st.integers(1, 65536))
def test_sigmas_fall_from_noise_to_nothing(name, steps, tokens):
    sigmas = all_recipes()[name].schedule(steps, tokens)
    assert len(sigmas) == steps + 1
    assert 0.99 < sigmas[0] <= 1
    assert sigmas[-1] == 0
    # klein's are ComfyUI's own. At the largest sizes, float32 cannot tell the first of many steps apart.
    may_repeat = all_recipes()[name].family.name == "flux2_klein" and tokens > 50_000
    assert (sigmas.diff() <= 0 if may_repeat else sigmas.diff() < 0).all()


@pytest.mark.parametrize(
    ("file_name", "recipe"),
    [
        ("hidream_o1_image_bf16", "hidream_o1_full"),
        ("hidream_o1_image_mxfp8", "hidream_o1_full"),
        ("hidream_o1_image_dev_fp8_scaled", "hidream_o1_dev"),
        ("hidream_o1_image_dev_2604_bf16", "hidream_o1_dev_2604"),
        ("z_image_turbo_int8_convrot", "z_image_turbo"),
        ("Z-Image/Z_Image_Turbo_bf16 (1)", "z_image_turbo"),
        ("z_image_bf16", "z_image_base"),
        ("flux-2-klein-4b", "flux2_klein_distilled"),
        ("flux-2-klein-9b-fp8", "flux2_klein_distilled"),
        ("flux-2-klein-base-9b-fp8", "flux2_klein_base"),
        ("flux-2-klein-9b-kv-fp8", "flux2_klein_kv"),
        ("qwen_image_2.1_int8_convrot", "qwen_image_21"),
        ("qwen_image_2.1_turbo_bf16", "qwen_image_21_turbo"),
        ("krea2_turbo_fp8_scaled", "krea_2_turbo"),
        ("krea2_raw_bf16", "krea_2_raw"),
        ("flux3-image-klein-int8-convrot", "flux3_klein_distilled"),
        ("flux3-image-klein-base-bf16", "flux3_klein_base"),
        ("qwen_image_fp8_e4m3fn", "qwen_image"),
        ("qwen_image_2512_fp8_e4m3fn", "qwen_image"),
        ("qwen_image_edit_fp8_e4m3fn", "qwen_image"),
        ("Qwen-Image-Edit-2509-Q4_K_M", "qwen_image"),
        ("qwen_image_edit_2511_fp8mixed", "qwen_image_edit_2511"),
        ("qwen_image_edit_2511_fp8_e4m3fn_scaled_lightning_comfyui_4steps_v1.0", "qwen_image_lightning_4_steps"),
    ],
)
def test_auto_knows_the_official_names(file_name, recipe):
    assert (
        choose_recipe("auto", all_recipes().values(), all_recipes()[recipe].family, f"{file_name}.safetensors", {}).name
        == recipe
    )


def auto(family, stem, metadata=None):
    return choose_recipe("auto", all_recipes().values(), family, f"{stem}.safetensors", metadata or {}).name


@pytest.mark.parametrize(
    ("stem", "recipe", "reason"),
    [
        ("z-image-turbo-fp8-e4m3fn", "z_image_turbo", 'name says "turbo"'),
        ("z-image-turbo_fp8_scaled_e4m3fn_KJ", "z_image_turbo", 'name says "turbo"'),
        ("cyberrealisticZImage_v20Turbo", "z_image_turbo", 'name says "turbo"'),
        ("base\\zimageturbo_8steps", "z_image_turbo", 'name says "turbo"'),
        ("z_image_base_bf16", "z_image_base", 'name says "base"'),
        ("turbo/ZImage-fp8-e5m2 (2)", "z_image_base", "official name"),
        ("Flux2-Klein-4B-w4a8", "flux2_klein_distilled", "official name"),
        ("myKleinBase9B_v2", "flux2_klein_base", 'name says "base"'),
        ("FLUX.2-klein-9B-KV-4bit", "flux2_klein_kv", 'name says "kv"'),
        ("HiDream-O1-Image-Dev-2604-FP8", "hidream_o1_dev_2604", 'name says "dev 2604"'),
        ("HiDream-O1-2604-Dev", "hidream_o1_dev_2604", 'name says "2604 dev"'),
        ("HiDream-O1-Image-Dev/model", "hidream_o1_dev", 'name says "dev"'),
        ("Z-Image-Turbo/transformer/diffusion_pytorch_model-00001-of-00003", "z_image_turbo", 'name says "turbo"'),
        ("turbo\\FLUX.2-klein-4B\\diffusion_pytorch_model.fp16", "flux2_klein_distilled", "official name"),
        ("Z-Image-Turbo-mflux-4bit/transformer/0", "z_image_turbo", 'name says "turbo"'),
        ("turbo/Z-Image/Transformer/12-00001-of-00003", "z_image_base", "official name"),
        ("base/model.turbo", "z_image_turbo", 'name says "turbo"'),
        ("mlx-Qwen-Image-2.1-00001-of-00003", "qwen_image_21", "official name"),
        ("HiDream-O1-Full", "hidream_o1_full", 'name says "full"'),
        ("QwenImage21Turbo_mix", "qwen_image_21_turbo", 'name says "turbo"'),
    ],
)
def test_auto_takes_the_variant_that_a_name_says_and_says_why(stem, recipe, reason):
    family = all_recipes()[recipe].family
    assert auto(family, stem) == recipe
    shown = calls.shown(auto, family, stem)
    assert shown.startswith(f"recipe=auto chose {recipe}, because") and reason in shown


@pytest.mark.parametrize(
    "ending",
    [
        *(f"-{part}.gguf" for part in ("q4_k_m", "Q8_0", "q5_1", "iq4_xs", "Q6_K", "F16")),
        *(f"-{part}/model.safetensors" for part in ("GGUF", "mflux-4bit", "MLX-8-bit")),
        "-mflux-q4",  # a folder
        "/transformer",
        "/transformer/diffusion_pytorch_model.safetensors.index.json",
        ".safetensors [checkpoints]",
    ],
)
@pytest.mark.parametrize(
    ("name", "recipe"),
    [("FLUX.2-klein-4B", "flux2_klein_distilled"), ("Qwen-Image-2.1", "qwen_image_21"), ("z_image", "z_image_base")],
)
def test_an_official_name_counts_in_any_format_and_so_does_a_copy_of_its_file(name, recipe, ending):
    recipes, family = all_recipes().values(), all_recipes()[recipe].family
    assert choose_recipe("auto", recipes, family, name + ending, {}).name == recipe
    assert auto(family, "turbo_base_copy", variant_metadata(recipes, family, name + ending, {})) == recipe


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({}, {}),
        ({"qwenbridge.recipe": "hidream_o1_dev"}, {}),
        ({"qwenbridge.recipe": "z_image_base"}, {"qwenbridge.recipe": "z_image_base"}),
        ({"modelspec.title": "Z-Image Turbo"}, {"qwenbridge.recipe": "z_image_turbo"}),
    ],
)
def test_only_a_known_variant_is_recorded(metadata, expected):
    assert variant_metadata(all_recipes().values(), FAMILIES["z_image"], "mix.safetensors", metadata) == expected


def test_a_variant_is_told_without_torch_comfyui_or_mlx(tmp_path):
    (tmp_path / "qwenbridge").symlink_to(REPOSITORY)
    script = """
import sys
sys.modules.update(torch=None, comfy=None, mlx=None)
from qwenbridge import FAMILIES
from qwenbridge.models import all_recipes
from qwenbridge.sampling.recipes import variant_metadata
print(variant_metadata(all_recipes().values(), FAMILIES["hidream_o1"], "hidream_o1_image_dev.safetensors", {}))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "{'qwenbridge.recipe': 'hidream_o1_dev'}"


def test_the_title_in_the_metadata_counts_where_the_name_says_nothing():
    family, metadata = FAMILIES["z_image"], {"modelspec.title": "Z-Image Turbo"}
    assert 'z_image_turbo, because the file\'s title in its metadata says "turbo"' in calls.shown(
        auto, family, "mix", metadata
    )
    assert auto(family, "mix_base", metadata) == "z_image_base"
    with pytest.raises(QwenBridgeError, match="cannot tell"):
        auto(family, "mix_deturbo", metadata)


@pytest.mark.parametrize("stem", ["flux-2-klein-4b-anime", "klein_base_turbo", "klein_4b_undistilled", "klein_base_kv"])
def test_auto_does_not_take_a_klein_fine_tune_for_the_distilled_model(stem):
    with pytest.raises(QwenBridgeError, match="cannot tell"):
        auto(FAMILIES["flux2_klein"], stem)


@given(st.lists(st.text("abcdefgh", min_size=2), min_size=1), st.sampled_from(["_", "-", " ", ".", ""]))
def test_words_are_found_whatever_joins_them(words, separator):
    assert names.words_of(separator.join(word.title() for word in words)) == " ".join(words)


@given(st.text(), st.text(), st.sampled_from(list(FAMILIES.values())))
def test_any_name_gives_one_of_the_familys_recipes_or_a_question(stem, title, family):
    try:
        assert all_recipes()[auto(family, stem, {"modelspec.title": title})].family is family
    except QwenBridgeError as error:
        assert "Set recipe to one of" in str(error)


@pytest.mark.parametrize(
    ("recipe", "stem", "words"),
    [
        ("z_image_base", "Z-Image-Fun-Lora-Distill-8-Steps-2602", "distill"),
        ("z_image_base", "fast/zimage-8-Steps-2602", "8 steps"),
        ("qwen_image_21", "Qwen-Image-Lightning-4steps-V1.0", "lightning"),
        ("flux2_klein_base", "klein4B_TurboLoRA", "turbo"),
        ("flux2_klein_base", "klein_4step_r64", "4 step"),
        ("hidream_o1_full", "hidream_o1_dev_lora_rank_64", "dev"),
        ("z_image_base", "my_lightning/adapter_model", "lightning"),
        ("z_image_base", "zimage-4step/pytorch_lora_weights", "4 step"),
        ("z_image_turbo", "lightning_4steps", None),
        ("z_image_base", "style_3000steps", None),
        ("z_image_base", "style-v2-step00002000", None),
        ("z_image_base", "style_for_de_turbo", None),
        ("z_image_base", "turbo/turbocharger", None),
    ],
)
def test_a_lora_for_few_steps_is_mentioned_under_a_base_recipe(recipe, stem, words):
    recipes, name = all_recipes(), f"{stem}.safetensors"
    shown = calls.shown(mention_distilled_loras, recipes[recipe], recipes.values(), [name])
    assert f'{name} says "{words}", and {recipe} is a base recipe' in shown if words else not shown


@pytest.mark.parametrize(
    "file_name",
    [
        "my_mix.safetensors",
        "z_image_turbo_de_distilled.safetensors",
        "Z-Image-De-Turbo.safetensors",
        "z_image_base_turbo_merge.safetensors",
        "z_image_base_8steps.safetensors",
        "z_image_database.safetensors",
        "z_image_anime.safetensors",
        "model.safetensors",
        "turbo/model-anime.safetensors",
        "turbo/anime/transformer/0.safetensors",
        None,
    ],
)
def test_auto_does_not_guess(file_name):
    with pytest.raises(QwenBridgeError, match=r"cannot tell.*one of: z_image_turbo, z_image_base\."):
        choose_recipe("auto", all_recipes().values(), FAMILIES["z_image"], file_name, {})


def test_metadata_goes_before_the_name():
    chosen = choose_recipe(
        "auto",
        all_recipes().values(),
        FAMILIES["z_image"],
        "z_image.safetensors",
        {"qwenbridge.recipe": "z_image_turbo"},
    )
    assert chosen.name == "z_image_turbo"


def test_another_familys_recipe_is_refused():
    with pytest.raises(QwenBridgeError, match="hidream_o1_dev is not for Z-Image"):
        choose_recipe("hidream_o1_dev", all_recipes().values(), FAMILIES["z_image"], None, {})


def test_other_steps_on_fixed_sigmas_follow_the_same_curve_with_a_notice(files):
    turbo = all_recipes()["qwen_image_21_turbo"].schedule
    assert torch.equal(turbo(4, 1), turbo(8, 1)[::2])
    model, clip, _ = calls.load(files["hidream_o1"])
    shown = calls.shown(calls.sample, model, calls.encode(clip), recipe="hidream_o1_dev")
    assert "distilled for 28 steps, so its curve is resampled to 2" in shown


def test_latents_of_the_same_channels_have_the_same_scale():
    """The size of an empty latent that has lost its tag is told from its channels."""
    kinds = {(family.latent_channels, family.latent_scale) for family in FAMILIES.values()}
    assert len(kinds) == len(dict(kinds))
