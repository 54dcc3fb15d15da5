"""Every family from prompt to picture through the server, and the two engines against each other."""

import pytest

from support.compare import relative_error
from support.files import FILES, empty, encode, sample
from support.graph import Graph


@pytest.mark.parametrize("family", FILES)
def test_a_prompt_becomes_a_picture_with_the_defaults(server, files, family):
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files[family].loader_inputs(quantize="auto", precision="auto"))
    sampler = sample(graph, loader[0], encode(graph, loader[1]), empty(graph, 96, 64))
    picture = graph.result(graph.add("VAEDecode", samples=sampler[0], vae=loader[2])[0])
    assert picture.shape[:3] == (1, 64, 96)
    assert picture.std() > 0
    assert "Engine: mlx" in graph.shown(sampler)
    assert f"Recipe: {family}" in graph.shown(sampler)
    assert "far from the sizes" in graph.shown(sampler)


@pytest.mark.parametrize("family", ["hidream_o1", "z_image", "flux2_klein"])
def test_the_engines_agree(server, files, family):
    results = []
    for engine in ("mlx", "torch"):
        graph = Graph(server)
        loader = graph.add("QwenBridgeLoader", **files[family].loader_inputs(engine))
        prompts = encode(graph, loader[1], "a (red) cat", "blurry")
        sampler = sample(graph, loader[0], prompts, empty(graph, 96, 64, batch=2), cfg=2, steps=3)
        results.append(graph.result(sampler[0]))
        assert f"Engine: {engine}" in graph.shown(sampler)
    assert relative_error(*results) < 1e-4
