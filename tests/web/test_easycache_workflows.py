"""The bypassed EasyCache in the workflows with many steps, on a real server."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from templates import definitions
from templates.canvas import api_format
from templates.definitions import PICTURE, WORKFLOWS

from qwenbridge import FAMILIES, demo
from support.compare import relative_error
from support.files import empty, encode, ksample
from support.graph import Graph
from support.processors import picture
from support.shapes import describe

OFFERING = [workflow for workflow in WORKFLOWS if workflow.bypassed]
DEMO, *OTHERS = OFFERING
# Made-up weights change too much from step to step for the usual threshold.
QUICK = {"width": 64, "height": 64, "resolution": 64, "megapixels": 0.01, "steps": 6, "reuse_threshold": 3}


def enabled(workflow):
    return replace(workflow, bypassed=())


@pytest.fixture(scope="module")
def run(server):
    """Gives the saved picture, and how many steps EasyCache says that it skipped, if it ran."""
    schemas = server.get("/object_info")

    def run(workflow, **values):
        nodes, logged = api_format(workflow, schemas), server.log.stat().st_size
        for inputs in (node["inputs"] for node in nodes.values()):
            inputs |= {name: value for name, value in values.items() if name in inputs}
            if inputs.get("image") == PICTURE:
                inputs["image"] = "half masked.png"
        (saved,) = (output["images"][0] for output in server.run(nodes).values() if "images" in output)
        said = re.search(rb"EasyCache - skipped (\d+)/", server.log.read_bytes()[logged:])
        return np.asarray(Image.open(server.saved_file(saved))) / 255, said and int(said[1])

    alpha = np.repeat(np.uint8([[255, 0]]), 32, axis=1).repeat(64, axis=0)
    Image.fromarray(np.dstack([picture(64, 64), alpha])).save(server.base / "input" / "half masked.png")
    return run


def test_only_the_models_with_twenty_steps_or_more_offer_it_and_their_notes_say_how():
    assert [each for each in WORKFLOWS if re.search(r"EasyCache.*Ctrl\+B", each.note)] == OFFERING
    assert [DEMO.task, *OTHERS] == [
        "demo",
        *(each for each in WORKFLOWS if each.model.startswith(("HiD", "Qwen-Image 2.1"))),
    ]
    assert "Ctrl+B" in definitions.lora(replace(definitions.Z_IMAGE, files=("z_image_bf16.safetensors",))).note


@pytest.mark.parametrize("workflow", OTHERS, ids=lambda workflow: workflow.name)
def test_bypassed_it_changes_nothing_and_enabled_it_skips_steps(run, files, steered, workflow, monkeypatch):
    monkeypatch.setattr(definitions, "MANY_STEPS", math.inf)
    (plain,) = (each for each in definitions.all_workflows() if each.name == workflow.name)
    assert len(plain.ids) == len(workflow.ids) - 1
    (family,) = (family.name for family in FAMILIES.values() if family.title == workflow.model)
    values = (steered if "ControlNet" in workflow.task else files)[family].loader_inputs("mlx") | QUICK
    values["name"] = "qwen.safetensors"
    (without, _), (bypassed, ran) = run(plain, **values), run(workflow, **values)
    assert ran is None
    np.testing.assert_array_equal(bypassed, without)
    faster, skipped = run(enabled(workflow), **values)
    assert skipped > 0
    assert faster.shape == without.shape and not np.array_equal(faster, without)


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_the_demo_keeps_its_picture_with_half_of_its_steps_skipped(run, engine):
    values = {"engine": engine, "precision": "float32", "recipe": "hidream_o1_full", "steps": 20}
    (whole, _), (faster, skipped) = run(DEMO, **values), run(enabled(DEMO), **values)
    assert skipped >= 10
    assert describe(faster) == describe(whole) == ("red", "circle", "blue")
    assert np.abs(faster - whole).mean() < 1 / 255


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_a_stock_sampler_keeps_the_picture_too(server, files, engine):
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files["hidream_o1"].loader_inputs(engine, model_name=demo.NAME))
    settings = {"reuse_threshold": 0.2, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
    prompts, latent = encode(graph, loader[1], "a red circle on blue"), empty(graph, 128, 128)
    models = graph.add("EasyCache", model=loader[0], **settings), loader
    faster, whole = (graph.result(ksample(graph, model[0], prompts, latent, steps=20)[0]) for model in models)
    assert 0 < relative_error(faster, whole) < 0.01


def test_with_fresh_noise_at_each_step_it_skips_none_as_the_note_says(run):
    (whole, _), (same, skipped) = run(DEMO, engine="mlx"), run(enabled(DEMO), engine="mlx")
    assert skipped == 0 and "no gain" in DEMO.note
    np.testing.assert_array_equal(same, whole)
