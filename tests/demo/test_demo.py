"""The built-in demo: its file, and its pictures through a real server."""

import itertools
import os
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_tensors

from qwenbridge import PromptTokenizer, demo
from support import quantised
from support.graph import Graph
from support.shapes import centre, describe

COLOURS = list(demo.COLOURS)
# Every colour as the shape's and as the background's, and every shape twice.
SCENES = list(zip(COLOURS, itertools.cycle(demo.SHAPES), COLOURS[2:] + COLOURS[:2], strict=False))
ENGINES = ["mlx", "torch"]


def draw(server, prompt, engine, *, model=demo.NAME, quantize="auto", sampler="QwenBridgeSampler", **settings):
    """The picture, and all that the nodes said."""
    graph = Graph(server)
    files = {"model_name": model, "text_encoder_name": "none", "vae_name": "none"}
    loader = graph.add("QwenBridgeLoader", **files, engine=engine, quantize=quantize, precision="auto")
    text = graph.add("QwenBridgeEncode", clip=loader[1], prompt=prompt, negative_prompt="", overflow="keep", raw=False)
    latent = graph.add("EmptyLatentImage", width=128, height=128, batch_size=1)
    defaults = {"recipe": "auto", "steps": 0, "cfg": 0} if sampler == "QwenBridgeSampler" else {}
    inputs = {"seed": 0, "denoise": 1, **defaults, **settings}
    samples = graph.add(sampler, model=loader[0], positive=text[0], negative=text[1], latent_image=latent[0], **inputs)
    (picture,) = graph.result(graph.add("VAEDecode", samples=samples[0], vae=loader[2])[0])
    return picture, "\n".join(notice for shown in graph.outputs.values() for notice in shown.get("text", []))


@pytest.mark.parametrize("engine", ENGINES)
def test_pictures_show_what_the_prompt_says(server, engine):
    for seed, scene in enumerate(SCENES):
        assert describe(draw(server, "a {} {} on {}".format(*scene), engine, seed=seed)[0]) == scene


@pytest.mark.parametrize("engine", ENGINES)
def test_the_seed_moves_the_shape(server, engine):
    pictures = [draw(server, "a red circle on blue", engine, seed=seed)[0] for seed in range(4)]
    assert {describe(picture) for picture in pictures} == {("red", "circle", "blue")}
    assert np.ptp([centre(picture) for picture in pictures], axis=0).max() > 24


@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "hidream_o1_full", "steps": 10},
        {"sampler": "KSampler", "sampler_name": "euler", "scheduler": "normal", "steps": 12, "cfg": 8},
    ],
    ids=["the full recipe", "a stock KSampler"],
)
def test_the_picture_survives(server, settings):
    assert describe(draw(server, "a white triangle on red", "mlx", **settings)[0]) == ("white", "triangle", "red")


@pytest.mark.parametrize(("quantize", "scene"), list(zip(["8bit", "6bit", "4bit"], SCENES, strict=False)))
def test_the_picture_follows_the_prompt_at_every_bit_width(server, quantize, scene):
    picture, said = draw(server, "a {} {} on {}".format(*scene), "mlx", quantize=quantize)
    assert f"quantised to {quantize}" in said
    assert describe(picture) == scene


@pytest.mark.parametrize(("name", "scene"), list(zip(quantised.FORMATS, itertools.cycle(SCENES), strict=False)))
def test_the_picture_follows_the_prompt_in_every_number_format(server, models, name, scene):
    ordinary, path = (
        demo.expand(models.parent / "demo"),
        models / "checkpoints" / "demo_formats" / f"{name}.safetensors",
    )
    tensors = {key.removeprefix("model."): tensor for key, tensor in load_tensors(ordinary).items()}
    twin = quantised.save(tensors, path, name, prefix="model.")
    assert sum(not twin[key].equal(tensors[key]) for key in tensors) >= (0 if name == "fp16" else 28)
    model = f"demo_formats/{path.name}"
    picture, _ = draw(server, "a {} {} on {}".format(*scene), "mlx", model=model, recipe="hidream_o1_dev", steps=8)
    path.unlink()
    assert describe(picture) == scene


@pytest.mark.parametrize("engine", ENGINES)
def test_capitals_and_other_words_do_no_harm_and_the_words_are_named(server, engine):
    picture, said = draw(server, "A fluffy Green square on a black background.", engine)
    assert describe(picture) == ("green", "square", "black")
    assert "fluffy" in said


def test_the_stored_file_is_small_and_labelled():
    assert demo.STORED.stat().st_size < 4_000_000
    with safe_open(demo.STORED, "numpy") as file:
        metadata = file.metadata()
    assert (metadata["qwenbridge.recipe"], metadata["qwenbridge.size"]) == ("hidream_o1_dev", "128x128")
    assert all(word in metadata["qwenbridge.note"] for word in ("demo", *demo.COLOURS, *demo.SHAPES))


def test_it_is_expanded_once_and_again_when_the_stored_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "STORED", tmp_path / shutil.copy(demo.STORED, tmp_path))
    os.utime(demo.STORED, (0, 0))  # or the change below may fall within one tick of the file system's clock
    first = demo.expand(tmp_path / "cache")
    written = first.stat()
    assert demo.expand(tmp_path / "cache").stat().st_mtime_ns == written.st_mtime_ns
    assert list(first.parent.iterdir()) == [first]

    stored = load_file(demo.STORED)
    stored[demo.EMBEDDING_KEY] *= 2
    save_file(stored, demo.STORED)
    table = load_file(demo.expand(tmp_path / "cache"))[demo.EMBEDDING_KEY]
    assert len(table) == 151936
    assert np.array_equal(table[stored[demo.KNOWN_IDS_KEY]], stored[demo.EMBEDDING_KEY])


@pytest.mark.parametrize(
    ("prompt", "unknown"),
    [
        ("", []),
        *(("A {} {} on the {} background.".format(*scene), []) for scene in SCENES),
        ("Red circle, on BLUE\n", []),
        ("a fluffy axolotl on red, a fluffy 社区", ["fluffy", "axolotl", "社区"]),
    ],
)
def test_words_that_it_never_learnt_are_found(prompt, unknown):
    tokenizer = PromptTokenizer("hidream_o1")
    assert demo.unknown_words(tokenizer.encode(prompt).ids, tokenizer.decode) == unknown
