"""HiDream-O1 from prompt text and image files, on both engines, against what the authors' code gave."""

import json
from dataclasses import replace
from functools import cache

import comfy.sample
import comfy.samplers
import comfy.supported_models
import numpy as np
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_hidream_o1 import HiDreamO1ReferenceImages

from qwenbridge.encoders.reference_tensors import encode_references
from qwenbridge.families import HIDREAM_O1
from qwenbridge.loading import loaders
from qwenbridge.models import all_recipes
from qwenbridge.models.hidream_o1.context import read_contexts
from qwenbridge.sampling import run
from support import calls, files
from support.compare import relative_error
from support.graph import Graph
from support.hidream_o1 import CASES, DATA, authors_tensors, images, picture, write_model

ENGINES = ("mlx", "torch")
WHOLE, WITHOUT_DEEPSTACK = "authors/whole.safetensors", "authors/without_deepstack.safetensors"
RECIPE_OF = {"unipc": "hidream_o1_full", "flash": "hidream_o1_dev", "flow_match": "hidream_o1_dev"}


@pytest.fixture(scope="module")
def load(models):
    write_model(models / "checkpoints" / WHOLE)
    write_model(models / "checkpoints" / WITHOUT_DEEPSTACK, deepstack=False)
    return cache(lambda engine, name=WHOLE: loaders.load(name, engine=engine, precision="float32"))


def references_for(pictures, width, height):
    return encode_references(HIDREAM_O1, pictures, None, width=width, height=height, resolution=0, layout=None)


def prompts_for(clip, case):
    references = references_for(images(case), case["width"], case["height"]) if case["references"] else None
    return calls.encode(clip, case["prompt"], references=references)


@torch.inference_mode()
def forward_errors(model, prompts, name, expected="x_pred"):
    """Of the first forward of a run, and of a second, which finds the prompt's keys and values kept."""
    case, recorded = CASES["forward"][name], np.load(DATA / f"forward_{name}.npz")
    noisy, wanted = (torch.from_numpy(picture(recorded[key], case["height"] // 32))[None] for key in ("z", expected))
    errors = []

    def twice(denoise, x, sigmas, extra_args, **_):
        errors.extend(relative_error(denoise(noisy, sigmas[:1], **extra_args), wanted) for _ in range(2))
        return x

    sigmas, blank = torch.tensor([case["sigma"], 0]), torch.zeros_like(noisy)
    comfy.sample.sample_custom(model, blank, 1, comfy.samplers.KSAMPLER(twice), sigmas, prompts[0], prompts[1], blank)
    return errors


@pytest.mark.parametrize("name", CASES["forward"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_forward_equals_the_authors(load, engine, name):
    model, clip, _ = load(engine)
    assert max(forward_errors(model, prompts_for(clip, CASES["forward"][name]), name)) < 1e-5


@pytest.mark.parametrize("engine", ENGINES)
def test_a_file_without_deepstack_runs_without_and_says_so(load, engine):
    model, clip, _ = load(engine, WITHOUT_DEEPSTACK)
    prompts = prompts_for(clip, CASES["forward"]["ref1"])
    assert max(forward_errors(model, prompts, "ref1", "x_pred_no_deepstack")) < 1e-5
    assert "lacks the deepstack weights" in calls.shown(forward_errors, model, prompts, "ref1")


@pytest.mark.parametrize("engine", ENGINES)
def test_the_stock_reference_node_gives_the_authors_result_too(load, engine):
    model, clip, _ = load(engine)
    case = CASES["forward"]["ref3"]
    named = {f"image_{number}": image for number, image in enumerate(images(case), 1)}
    positive, negative, _ = calls.encode(clip, case["prompt"])
    prompts = HiDreamO1ReferenceImages.execute(positive=positive, negative=negative, images=named)
    assert max(forward_errors(model, prompts, "ref3")) < 1e-5


@pytest.fixture(scope="module")
def stock_model():
    """ComfyUI's own model with the authors' weights. Its loader knows the released size only."""
    config = json.loads((DATA / "config.json").read_text())
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    text = {name: config["text_config"][name] for name in sizes}
    stock = comfy.supported_models.HiDreamO1(
        {"image_model": "hidream_o1", "text_config_overrides": text, "vision_config_overrides": config["vision_config"]}
    )
    stock.set_inference_dtype(torch.float32, None)
    model = stock.get_model({})
    model.load_model_weights(authors_tensors(), "model.")
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def test_our_conditioning_drives_comfyuis_own_model(load, stock_model):
    assert max(forward_errors(stock_model, prompts_for(load("mlx").clip, CASES["forward"]["t2i"]), "t2i")) < 1e-5


def test_comfyuis_own_model_reads_our_references_as_it_reads_its_own(load, stock_model):
    case, clip = CASES["forward"]["ref1"], load("mlx").clip
    positive, negative, _ = calls.encode(clip, case["prompt"])
    its_own = HiDreamO1ReferenceImages.execute(
        positive=positive, negative=negative, images={"image_1": images(case)[0]}
    )
    ours, expected, without = (
        calls.sample(stock_model, prompts, calls.empty_latent(128, 96), recipe="hidream_o1_full")
        for prompts in (prompts_for(clip, case), its_own, (positive, negative))
    )
    assert relative_error(ours, expected) < 1e-6 < 0.01 < relative_error(without, expected)


def test_positions_at_a_real_size_equal_the_authors(load):
    case, recorded = CASES["positions_full_size"], np.load(DATA / "positions_full_size.npz")
    size = case["width"], case["height"]
    references = references_for([torch.zeros(1, height, width, 3) for width, height in case["reference_sizes"]], *size)
    ((_, entry),) = calls.encode(load("mlx").clip, case["prompt"], references=references).positive
    (context,) = read_contexts([entry], *size)
    assert np.array_equal(context.ids, recorded["input_ids"])
    assert np.array_equal(context.positions(*size[::-1]).T, recorded["position_ids"])


@pytest.mark.parametrize("name", RECIPE_OF)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_recipe_follows_the_authors_whole_trajectory(load, engine, name):
    model, clip, _ = load(engine)
    case, recorded = CASES["trajectories"][name], np.load(DATA / f"trajectory_{name}.npz")
    # The authors add 1 to the seed.
    settings = {"recipe": RECIPE_OF[name], "seed": case["seed"] + 1, "steps": 0, "cfg": 0}
    result = calls.sample(model, prompts_for(clip, case), **settings)
    assert relative_error(result[0], picture(recorded["z_final_long"], 2)) < 1e-3


@pytest.mark.parametrize("name", RECIPE_OF)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_short_run_on_the_recorded_sigmas_ends_where_the_authors_does(load, engine, name):
    model, clip, _ = load(engine)
    case, recorded = CASES["trajectories"][name], np.load(DATA / f"trajectory_{name}.npz")
    recipe = replace(all_recipes()[RECIPE_OF[name]], schedule=lambda *_: torch.from_numpy(recorded["sigmas"]).float())
    positive, negative, _ = prompts_for(clip, case)
    with torch.inference_mode():
        result = run.sample(model, positive, negative, calls.empty_latent(), case["seed"] + 1, recipe, steps=5)
    assert relative_error(result["samples"][0], picture(recorded["z"][-1], 2)) < 1e-3


@pytest.mark.parametrize("name", RECIPE_OF)
def test_a_run_starts_from_the_authors_noise_with_no_factor_for_the_first_level(load, name):
    model, clip, _ = load("mlx")
    case, starts = CASES["trajectories"][name], []
    recipe = all_recipes()[RECIPE_OF[name]].for_references(len(case["references"]))
    recipe = replace(recipe, sampler=lambda model, x, *_, **__: starts.append(x) or x)
    run.sample(model, *calls.encode(clip)[:2], calls.empty_latent(), case["seed"] + 1, recipe)
    expected = case["noise_scale_start"] * np.load(DATA / f"trajectory_{name}.npz")["noise"]
    assert relative_error(starts[0][0], expected) < 1e-6


def test_an_edit_through_the_server_equals_the_authors(server, load):
    case, recorded = CASES["trajectories"]["flow_match"], np.load(DATA / "trajectory_flow_match.npz")
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files.FILES["hidream_o1"].loader_inputs(model_name=WHOLE))
    inputs = {"images.image_1": graph.feed(images(case)[0], "IMAGE"), "resolution": 1024, "batch_size": 1}
    prepared = graph.add("QwenBridgeImages", clip=loader[1], width=64, height=64, **inputs)
    prompts = files.encode(graph, loader[1], case["prompt"], references=prepared[0])
    sampler = files.sample(graph, loader[0], prompts, prepared[1], recipe="hidream_o1_dev", seed=33, steps=0)
    assert relative_error(graph.result(sampler[0])[0], picture(recorded["z_final_long"], 2)) < 1e-3
    assert "28 steps of euler" in graph.shown(sampler)


@pytest.mark.parametrize("recipe", ["hidream_o1_dev", "hidream_o1_dev_2604"])
@pytest.mark.parametrize(("count", "sampler"), [(0, "flash"), (1, "euler"), (2, "flash")])
def test_dev_changes_its_sampler_for_exactly_one_reference(recipe, count, sampler):
    assert all_recipes()[recipe].for_references(count).sampler_name == sampler
