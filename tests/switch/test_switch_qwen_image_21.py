"""An edit shaped as ComfyUI's own Qwen-Image 2.1 template, through the switch."""

import numpy as np

from support.compare import relative_error
from support.files import empty, ksample
from support.graph import Graph
from support.switch import stock_loaders, switched_on

# One must be scaled to the grid, and the other has transparency.
REFERENCES = [np.random.default_rng(0).random(shape) for shape in ((1, 50, 110, 3), (1, 64, 64, 4))]
WIDTH, HEIGHT = 96, 32  # the first one's, at resolution 64


def edit(graph, model, clip, vae, references):
    images = {f"images.image_{number}": graph.feed(each, "IMAGE") for number, each in enumerate(references, 1)}
    prompts = graph.add(
        "TextEncodeQwenImage21", clip=clip, vae=vae, prompt="swap the hats", negative_prompt="", resolution=64, **images
    )
    cached = graph.add("QwenImage21Cache", model=model, device="auto", dtype="default")
    sampler = ksample(graph, cached[0], prompts, prompts[2] if references else empty(graph, WIDTH, HEIGHT), cfg=2)
    return graph.result(graph.add("VAEDecode", samples=sampler[0], vae=vae)[0])


def switched_edit(server, files, references):
    graph = Graph(server)
    loaders = stock_loaders(graph, files)
    with switched_on(server):
        picture = edit(graph, *(loader[0] for loader in loaders), references)
    assert all("Engine: mlx" in graph.shown(loader) for loader in loaders)
    return picture


def test_an_edit_with_two_references_gives_what_the_hand_wired_loader_gives(server, files):
    tiny_files = files["qwen_image_21"]
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **tiny_files.loader_inputs())
    expected = edit(graph, loader[0], loader[1], loader[2], REFERENCES)

    picture = switched_edit(server, tiny_files, REFERENCES)
    assert picture.shape == (1, HEIGHT, WIDTH, 4)
    assert np.array_equal(picture, expected)
    assert relative_error(switched_edit(server, tiny_files, REFERENCES[:1]), picture) > 1e-3
    assert relative_error(switched_edit(server, tiny_files, []), picture) > 1e-3
