"""Stock nodes around a model on MLX, through the server: the same result as on torch, or a refusal by name."""

import json
from contextlib import closing

import numpy as np
import pytest
import websocket
from comfy_server import JobError

from support.compare import relative_error
from support.files import empty, encode, ksample, sample
from support.graph import Graph

PICTURE = np.random.default_rng(0).random((1, 64, 64, 3))
LEFT_HALF = np.tile(np.arange(64) < 32, (1, 64, 1))


def start(server, files, family="hidream_o1", engine="mlx"):
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files[family].loader_inputs(engine))
    return graph, loader, encode(graph, loader[1], "a cat", "blurry")


def custom(graph, loader, prompts):
    sigmas = graph.add("BasicScheduler", model=loader[0], scheduler="normal", steps=3, denoise=1)
    sampler = graph.add("KSamplerSelect", sampler_name="dpmpp_2m")
    inputs = {"add_noise": True, "noise_seed": 3, "cfg": 2, "positive": prompts[0], "negative": prompts[1]}
    return graph.add(
        "SamplerCustom", model=loader[0], sampler=sampler[0], sigmas=sigmas[0], latent_image=empty(graph), **inputs
    )


def encoded(graph, loader):
    return graph.add("VAEEncode", pixels=graph.feed(PICTURE, "IMAGE"), vae=loader[2])[0]


def masked(graph, loader):
    return graph.add("SetLatentNoiseMask", samples=encoded(graph, loader), mask=graph.feed(LEFT_HALF, "MASK"))[0]


def patched(node_type, steps=3, **inputs):
    def build(graph, loader, prompts):
        model = graph.add(node_type, model=loader[0], **inputs)[0] if node_type else loader[0]
        return ksample(graph, model, prompts, empty(graph, 96, 96), steps=steps, cfg=2)

    return build


def combined(graph, loader, prompts):
    both = graph.add("ConditioningCombine", conditioning_1=prompts[0], conditioning_2=prompts[1])
    return ksample(graph, loader[0], (both[0], prompts[1]))


def perp_neg(graph, loader, prompts):
    model = graph.add("PerpNeg", model=loader[0], empty_conditioning=encode(graph, loader[1], "")[0], neg_scale=1)
    return ksample(graph, model[0], prompts, cfg=2)


AREA = {"width": 64, "height": 64, "x": 0, "y": 0, "strength": 1}
SEAMS = {"pattern": "single_shift", "passes": "2", "blend": "average", "strength": 1}
WHOLE_RUN = {"start_percent": 0, "end_percent": 1}
PATCHES = {
    "HiDreamO1PatchSeamSmoothing": {**SEAMS, **WHOLE_RUN},
    "EasyCache": {"steps": 8, "reuse_threshold": 3, "verbose": False, **WHOLE_RUN},
    "ModelNoiseScale": {"noise_scale": 5},
    "CFGNorm": {"strength": 0.5},
}
WORKFLOWS = {
    "an ancestral sampler": lambda g, loader, prompts: ksample(g, loader[0], prompts, sampler_name="euler_ancestral"),
    "a batch with cfg": lambda g, loader, prompts: ksample(g, loader[0], prompts, empty(g, batch=3), cfg=3),
    "SamplerCustom": custom,
    "image to image": lambda g, loader, prompts: ksample(g, loader[0], prompts, encoded(g, loader), denoise=0.5),
    "a noise mask": lambda g, loader, prompts: ksample(g, loader[0], prompts, masked(g, loader)),
    "ConditioningCombine": combined,
    "Perp-Neg": perp_neg,
}


def results(server, files, build, family="hidream_o1", engines=("mlx", "torch")):
    started = [start(server, files, family, engine) for engine in engines]
    return [graph.result(build(graph, loader, prompts)[0]) for graph, loader, prompts in started]


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_workflow_gives_the_same_on_both_engines(server, files, name):
    assert relative_error(*results(server, files, WORKFLOWS[name])) < 1e-4


@pytest.mark.parametrize("node_type", PATCHES)
def test_a_patch_around_the_model_takes_effect_as_on_torch(server, files, node_type):
    on_mlx, on_torch = results(server, files, patched(node_type, **PATCHES[node_type]))
    (without,) = results(server, files, patched(None, PATCHES[node_type].get("steps", 3)), engines=["mlx"])
    assert relative_error(on_mlx, on_torch) < 1e-4 < 1e-2 < relative_error(on_mlx, without)


@pytest.mark.parametrize("recipe", ["hidream_o1_full", "hidream_o1_dev"])
def test_our_sampler_paints_only_inside_a_mask(server, files, recipe):
    graph, loader, prompts = start(server, files)
    (result,) = graph.result(sample(graph, loader[0], prompts, masked(graph, loader), recipe=recipe, steps=4)[0])
    original = 2 * PICTURE[0].transpose(2, 0, 1) - 1
    assert relative_error(result[..., 32:], original[..., 32:]) < 1e-5
    assert relative_error(result[..., :32], original[..., :32]) > 0.5


def test_our_sampler_equals_ksampler_where_the_recipe_is_a_stock_one(server, files):
    graph, loader, prompts = start(server, files, "z_image")
    settings = {"seed": 5, "steps": 3, "denoise": 0.6}
    ours = graph.save(sample(graph, loader[0], prompts, encoded(graph, loader), **settings)[0])
    shifted = graph.add("ModelSamplingAuraFlow", model=loader[0], shift=3)
    stock = ksample(graph, shifted[0], prompts, encoded(graph, loader), sampler_name="res_multistep", **settings)
    assert relative_error(graph.result(stock[0]), np.load(ours)) < 1e-6


def test_zero_out_stands_for_the_empty_prompt_in_hidream_o1(server, files):
    graph, loader, prompts = start(server, files)
    zeroed = graph.add("ConditioningZeroOut", conditioning=prompts[0])
    expected = graph.save(ksample(graph, loader[0], encode(graph, loader[1], "a cat", ""), cfg=3)[0])
    result = graph.result(ksample(graph, loader[0], (prompts[0], zeroed[0]), cfg=3)[0])
    assert np.array_equal(result, np.load(expected))


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_blending_ids_is_refused(server, files, engine):
    graph, loader, prompts = start(server, files, engine=engine)
    joined = graph.add("ConditioningConcat", conditioning_to=prompts[0], conditioning_from=prompts[1])
    with pytest.raises(JobError, match="Conditioning Concat, Average and Multiply cannot blend"):
        graph.result(ksample(graph, loader[0], (joined[0], prompts[1]))[0])


@pytest.mark.parametrize(
    ("node_type", "message"),
    [("ConditioningSetArea", "cannot draw a prompt into an area"), ("ReferenceLatent", "not from ReferenceLatent")],
)
def test_what_hidream_o1_cannot_read_is_refused(server, files, node_type, message):
    graph, loader, prompts = start(server, files)
    inputs = AREA if node_type == "ConditioningSetArea" else {"latent": encoded(graph, loader)}
    changed = graph.add(node_type, conditioning=prompts[0], **inputs)
    with pytest.raises(JobError, match=message):
        graph.result(ksample(graph, loader[0], (changed[0], prompts[1]))[0])


@pytest.mark.parametrize(("family", "shape"), [("hidream_o1", (1, 3, 64, 96)), ("z_image", (1, 16, 8, 12))])
def test_our_sampler_takes_its_size_from_any_empty_latent(server, files, family, shape):
    for node_type in ("EmptySD3LatentImage", "EmptyFlux2LatentImage", "EmptyHiDreamO1LatentImage"):
        graph, loader, prompts = start(server, files, family)
        latent = graph.add(node_type, width=96, height=64, batch_size=1)
        assert graph.result(sample(graph, loader[0], prompts, latent[0], steps=1)[0]).shape == shape


def test_z_image_takes_blended_conditioning(server, files):
    def build(graph, loader, prompts):
        joined = graph.add("ConditioningConcat", conditioning_to=prompts[0], conditioning_from=prompts[1])
        zeroed = graph.add("ConditioningZeroOut", conditioning=prompts[0])
        return ksample(graph, loader[0], (joined[0], zeroed[0]), cfg=2, steps=1)

    assert relative_error(*results(server, files, build, "z_image")) < 1e-4


def listen(server, client):
    return websocket.create_connection(f"ws://127.0.0.1:{server.port}/ws?clientId={client}", timeout=120)


def events(socket):
    """A job's JSON events, and one of the type "picture" for each preview, up to its end."""
    while True:
        message = socket.recv()
        event = json.loads(message) if isinstance(message, str) else {"type": "picture" if message[3] == 1 else "text"}
        yield event
        if event["type"] in ("execution_success", "execution_error", "execution_interrupted"):
            return


@pytest.mark.parametrize("family", ["hidream_o1", "qwen_image_21"])
def test_each_step_sends_a_preview(server, files, family):
    graph, loader, prompts = start(server, files, family)
    graph.save(sample(graph, loader[0], prompts, steps=3, seed=77)[0])
    with closing(listen(server, family)) as socket:
        server.submit(graph.workflow, client_id=family)
        kinds = [event["type"] for event in events(socket)]
    assert kinds.count("picture") == 3
    assert kinds[-1] == "execution_success"


def test_cancel_stops_a_run_and_the_next_is_right(server, files):
    graph, loader, prompts = start(server, files)
    sampler = sample(graph, loader[0], prompts, empty(graph, 256, 256), steps=1000)
    graph.save(sampler[0])
    with closing(listen(server, "cancel")) as socket:
        job = server.submit(graph.workflow, client_id="cancel")
        next(event for event in events(socket) if event["type"] == "picture")
        server.post("/interrupt", {})
    with pytest.raises(JobError, match="interrupted"):
        server.wait(job)
    assert relative_error(*results(server, files, lambda g, loader, prompts: sample(g, loader[0], prompts))) < 1e-4
