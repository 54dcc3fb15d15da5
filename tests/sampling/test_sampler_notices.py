"""What a sampler says about its job, ours and the stock ones: sizes, the negative prompt, masks, LoRAs and cost."""

import re
from contextlib import contextmanager
from functools import cache

import mlx.core as mx
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_execution.graph import DynamicPrompt
from comfy_execution.progress import reset_progress_state
from comfy_execution.utils import CurrentNodeContext
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from qwenbridge import FAMILIES, QwenBridgeError, notices
from qwenbridge.bridge.workflow import lora_names, typed_size
from qwenbridge.sampling.latent import starting_latent
from support import calls, loras, tiny
from support.files import empty, encode, ksample, sample
from support.graph import Graph
from support.stock_nodes import call

NOT_READ = "The negative prompt is not read at cfg 1"
EVERY_MODEL = [*((family, "mlx") for family in FAMILIES), ("hidream_o1", "torch"), ("z_image", "torch")]


@pytest.fixture(scope="module")
def loaded(files):
    """A function from a family and an engine to its model and prompts, whose negative is empty."""
    return calls.models_with_prompts(files)


@pytest.fixture(scope="module")
def blurry(files):
    """A function from a family to a typed negative."""
    return cache(lambda family: calls.encode(calls.load(files[family]).clip, "blurry").positive)


@torch.inference_mode()
def stock_sample(model, prompts, latent=None, **changes):
    inputs = {"positive": prompts[0], "negative": prompts[1], "latent_image": latent or calls.empty_latent(32, 32)}
    return call("KSampler", model=model, **inputs | {"steps": 1, "cfg": 1.0} | changes)[0]["samples"]


def our_sample(model, prompts, latent=None, **changes):
    return calls.sample(model, prompts, latent or calls.empty_latent(32, 32), **{"steps": 1} | changes)


@contextmanager
def running(graph, node):
    """As ComfyUI's executor has it while that node runs."""
    reset_progress_state("job", DynamicPrompt(graph.workflow))
    with CurrentNodeContext("job", node.id):
        yield


def size_of(family, latent):
    return tuple(side * FAMILIES[family].latent_scale for side in (latent.shape[-1], latent.shape[-2]))


# Sizes


@pytest.mark.parametrize("family", ["flux2_klein", "qwen_image_21"])
def test_a_rounded_size_is_named(loaded, family):
    with notices.collect() as shown:
        assert size_of(family, our_sample(*loaded(family, "mlx"), calls.empty_latent(72, 88))) == (64, 96)
    assert any("will be 64 x 96, not 72 x 88" in text and "multiples of 16" in text for text in shown)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_asked_for_survives_rebatch_latents(loaded, family):
    ((latent,),) = call("RebatchLatents", latents=calls.empty_latent(64, 32))
    assert "downscale_ratio_spacial" not in latent
    with notices.collect() as shown:
        assert size_of(family, our_sample(*loaded(family, "mlx"), latent)) == (64, 32)
    assert "will be" not in " ".join(shown)


@given(
    st.sampled_from(list(FAMILIES)),
    st.sampled_from(["EmptyLatentImage", "EmptySD3LatentImage", "EmptyFlux2LatentImage", "EmptyHiDreamO1LatentImage"]),
    st.integers(1, 8),
    st.integers(1, 8),
)
def test_any_empty_latent_gives_its_size_without_its_tag(loaded, family, node_type, columns, rows):
    (latent,) = call(node_type, width=32 * columns, height=32 * rows)
    start = starting_latent(loaded(family, "mlx")[0], FAMILIES[family], {"samples": latent["samples"]})
    assert size_of(family, start) == (32 * columns, 32 * rows)


def test_an_empty_latent_of_an_unknown_kind_is_mentioned(loaded):
    warned = calls.warned(our_sample, *loaded("z_image", "mlx"), {"samples": torch.zeros(1, 48, 4, 6)})
    assert "48 channels does not say its size, so it is taken for 48 x 32" in warned


def test_a_latent_with_the_right_channels_and_a_frame_is_told_what_differs(loaded):
    """Qwen-Image's VAE gives these."""
    with pytest.raises(QwenBridgeError, match=r"\[1, 16, 1, 4, 4\].* 16 channels, then only a height and a width"):
        our_sample(*loaded("z_image", "mlx"), {"samples": torch.ones(1, 16, 1, 4, 4)})


@pytest.mark.parametrize(
    ("size", "is_rebatched", "told"),
    [
        ((72, 88), False, "will be 64 x 96, not 72 x 88. The size was rounded"),
        ((32, 32), True, "will be 64 x 64, not 32 x 32. The empty latent arrives without its scale"),
        ((32, 32), False, ""),
    ],
)
def test_a_stock_sampler_names_a_size_that_is_not_the_typed_one(loaded, size, is_rebatched, told):
    graph, latent = Graph(None), calls.empty_latent(*size)
    link = empty(graph, graph.add("PrimitiveInt", value=size[0])[0], size[1])
    if is_rebatched:
        link, ((latent,),) = graph.add("RebatchLatents", latents=link)[0], call("RebatchLatents", latents=latent)
    with running(graph, ksample(graph, None, (None, None), link)):
        warned = calls.warned(stock_sample, *loaded("flux2_klein", "mlx"), latent)
    assert told in warned if told else not warned


def test_a_size_that_another_node_changes_or_computes_is_not_taken_for_the_typed_one():
    graph = Graph(None)
    scaled = graph.add("LatentUpscaleBy", samples=empty(graph), scale_by=2)[0]
    for link in (scaled, empty(graph, graph.add("GetImageSize")[0])):
        with running(graph, ksample(graph, None, (None, None), link)):
            assert typed_size() is None


def test_a_size_past_the_limit_is_refused_before_it_takes_memory(loaded):
    (model, prompts), latent = loaded("hidream_o1", "mlx"), calls.empty_latent(8192, 8192)
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled,
        pytest.raises(QwenBridgeError, match=r"The size is 8192 x 8192\. The limit"),
    ):
        our_sample(model, prompts, latent)
    assert max(event.cpu_memory_usage for event in profiled.events()) < latent["samples"].nbytes


# The negative prompt


@pytest.mark.parametrize("run", [our_sample, stock_sample])
@pytest.mark.parametrize(("family", "engine"), EVERY_MODEL)
def test_only_a_typed_negative_is_said_to_be_unread(loaded, blurry, family, engine, run):
    model, (positive, blank, _) = loaded(family, engine)
    (zeroed,) = call("ConditioningZeroOut", conditioning=blurry(family))
    assert NOT_READ in calls.warned(run, model, (positive, blurry(family)))
    for negative in (blank, zeroed, positive):
        assert NOT_READ not in calls.shown(run, model, (positive, negative))


def test_the_images_in_a_negatives_text_do_not_count_as_typed(files, loaded):
    (model, prompts), clip = loaded("qwen_image_21", "mlx"), calls.load(files["qwen_image_21"]).clip
    for text in ("", "blurry"):
        negative = clip.encode_from_tokens_scheduled(clip.tokenize(text, images=[torch.ones(1, 32, 32, 3)] * 2))
        assert (NOT_READ in calls.shown(our_sample, model, (prompts[0], negative))) == bool(text)


@pytest.mark.parametrize("family", ["z_image", "flux2_klein"])
def test_a_negative_without_ids_is_judged_by_its_mask(files, loaded, family):
    """Core's encoders give no ids."""
    (model, prompts), clip = loaded(family, "torch"), calls.load(files[family], "torch").clip
    for text in ("", "blurry"):
        ((states, extras),) = nodes.CLIPTextEncode().encode(clip, text)[0]
        negative = [[states, {"attention_mask": extras["attention_mask"]}]]
        assert (NOT_READ in calls.shown(our_sample, model, (prompts[0], negative))) == bool(text)


@pytest.mark.parametrize(
    ("settings", "override", "is_read"),
    [
        ({"cfg": 2.0}, None, True),
        ({"sampler_name": "euler_cfg_pp"}, None, True),
        ({"steps": 4}, {"cfg": 3.0, "start_percent": 0.5}, True),
        ({"cfg": 2.0}, {"cfg": 1.0}, False),
    ],
)
def test_the_warning_follows_what_the_run_reads(loaded, blurry, settings, override, is_read):
    model, prompts = loaded("hidream_o1", "mlx")
    model = call("CFGOverride", model=model, **override)[0] if override else model
    shown = calls.shown(stock_sample, model, (prompts[0], blurry("hidream_o1")), **settings)
    assert (NOT_READ not in shown) == is_read


@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_perp_neg_reads_the_negative_at_cfg_1_unless_its_scale_is_0(loaded, blurry, scale):
    model, (positive, blank, _) = loaded("hidream_o1", "mlx")
    prompts = {"positive": positive, "negative": blurry("hidream_o1"), "empty_conditioning": blank}
    (guider,) = call("PerpNegGuider", model=model, cfg=1.0, neg_scale=scale, **prompts)
    inputs = {"noise": call("RandomNoise")[0], "sampler": call("KSamplerSelect")[0], "sigmas": torch.tensor([0.9, 0])}
    shown = calls.shown(call, "SamplerCustomAdvanced", guider=guider, latent_image=calls.empty_latent(), **inputs)
    assert (NOT_READ in shown) == (scale == 0)


# Masks


@pytest.mark.parametrize("run", [our_sample, stock_sample])
@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize(
    ("painted", "told"), [([0, 0], "mask is empty, so"), ([1, 0], "empty for picture 2 of the batch"), ([1, 0.1], "")]
)
def test_an_empty_noise_mask_is_mentioned(loaded, engine, run, painted, told):
    mask = torch.tensor(painted).float().view(2, 1, 1, 1).expand(2, 1, 64, 64)
    warned = calls.warned(run, *loaded("hidream_o1", engine), {"samples": torch.ones(2, 3, 32, 32), "noise_mask": mask})
    assert told in warned if told else "mask" not in warned


def test_a_stroke_that_is_lost_between_the_latents_cells_is_explained(loaded):
    mask = torch.zeros(1, 1, 64, 64)
    mask[..., :2, :] = 1
    warned = calls.warned(our_sample, *loaded("flux2_klein", "mlx"), calls.empty_latent() | {"noise_mask": mask})
    assert "use a wider brush: a stroke under 16 pixels wide" in warned


# LoRAs


def test_the_loras_on_a_model_are_found_through_other_nodes_and_switches():
    graph = Graph(None)
    model = graph.add("LoraLoader", model=graph.add("UNETLoader")[0], lora_name="stock", strength_model=1)[0]
    model = graph.add("LoraLoaderModelOnly", model=model, lora_name="at zero", strength_model=0.0)[0]
    skipped = graph.add("LoraLoaderModelOnly", model=model, lora_name="switched off", strength_model=1)[0]
    is_on = graph.add("PrimitiveBoolean", value=False)[0]
    model = graph.add("ComfySwitchNode", switch=is_on, on_true=skipped, on_false=model)[0]
    model = graph.add("QwenBridgeLora", model=graph.add("CFGNorm", model=model)[0], lora_name="ours", strength=1)[0]
    with running(graph, sample(graph, model, (None, None))):
        assert list(lora_names()) == ["ours", "stock"]
    assert not list(lora_names())


def test_a_server_tells_the_sampler_of_a_stock_loaders_lora_and_of_the_typed_size(server, models, files):
    name = "notices/lightning_4steps.safetensors"
    tiny.save(loras.lora(loras.matrices(tiny.Z_IMAGE)), models / "loras" / name)
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files["z_image"].loader_inputs())
    model = graph.add("LoraLoaderModelOnly", model=loader[0], lora_name=name, strength_model=1)[0]
    sampler = sample(graph, model, encode(graph, loader[1]), empty(graph, 35, 32), recipe="z_image_base", steps=1)
    graph.result(sampler[0])
    assert f'{name} says "lightning", and z_image_base is a base recipe' in graph.shown(sampler)
    assert "will be 32 x 32, not 35 x 32" in graph.shown(sampler)


# When it is said


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_all_but_the_cost_is_said_before_the_first_step(loaded, blurry, engine):
    (model, prompts), early = loaded("flux2_klein", engine), []

    def before_a_pass(executor, *args, **named):
        early.append(list(shown))
        return executor(*args, **named)

    model = model.clone()
    model.add_wrapper(WrappersMP.APPLY_MODEL, before_a_pass)
    latent = calls.empty_latent(40, 32) | {"noise_mask": torch.zeros(1, 1, 64, 64)}
    with notices.collect() as shown:
        our_sample(model, (prompts[0], blurry("flux2_klein")), latent, steps=2)
    assert early[0] == shown[:-1]
    for said in (f"Engine: {engine}", "Recipe: ", "far from the sizes", "not 40 x 32", "mask is empty", NOT_READ):
        assert said in " ".join(early[0])
    peak = r" MLX's peak memory: [\d.]+ [MG]B\." if engine == "mlx" else ""
    assert re.fullmatch(rf"\d+\.\d\d s a step, \d+\.\d s in all\.{peak}", shown[-1])


def test_the_peak_is_this_runs_and_holds_the_weights(loaded):
    model, prompts = loaded("z_image", "mlx")
    our_sample(model, prompts)
    held = mx.get_active_memory()
    mx.eval(mx.zeros(50_000_000, mx.uint8) + 1)
    number, unit = re.search(r"peak memory: ([\d.]+) (.)B", calls.shown(our_sample, model, prompts)).groups()
    assert model.model_size() <= mx.get_peak_memory() < held + 50e6
    assert float(number) == round(mx.get_peak_memory() / {"M": 1e6, "G": 1e9}[unit], 1)
