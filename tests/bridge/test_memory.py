"""MLX models under ComfyUI's memory manager, on machines made small by QWENBRIDGE_MEMORY_GB."""

import gc
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import comfy.model_management as management
import comfy.utils
import mlx.core as mx
import node_helpers
import nodes
import pytest
import torch

from qwenbridge import FAMILIES, QwenBridgeError, notices
from qwenbridge.bridge import machine
from qwenbridge.checkpoints.memory import Plan, weight_bytes
from qwenbridge.engine.runtime import Runtime
from support import calls, loras, quantised, tiny
from support.deep import least_budget
from support.files import empty, encode, sample
from support.graph import Graph


@pytest.fixture(autouse=True)
def nothing_loaded():
    management.unload_all_models()
    gc.collect()
    mx.clear_cache()


@pytest.fixture
def budget(monkeypatch):
    return lambda size: monkeypatch.setenv(machine.BUDGET_VARIABLE, repr(size / 1e9))


@pytest.fixture(scope="module")
def prompts(files):
    return calls.encode(calls.load(files["z_image"], "torch").clip)


def size_at(model, quantize):
    return weight_bytes(model.module.checkpoint, Plan("float32", quantize))


def is_loaded(patcher):
    return any(
        entry.model is not None and entry.model.model is patcher.model for entry in management.current_loaded_models
    )


@pytest.mark.parametrize("quantize", ["none", "8bit", "4bit"])
def test_the_manager_is_told_the_true_size_and_unloading_frees_it(files, prompts, quantize):
    before = mx.get_active_memory()
    model = calls.load(files["z_image"], quantize=quantize).model
    announced = model.model_size()
    assert (model.loaded_size(), mx.get_active_memory()) == (0, before)
    calls.sample(model, prompts, steps=1)
    assert mx.get_active_memory() - before == pytest.approx(announced, rel=0.01)
    assert model.loaded_size() == pytest.approx(announced, rel=0.01)
    management.unload_all_models()
    assert (model.loaded_size(), mx.get_active_memory(), mx.get_cache_memory()) == (0, before, 0)


@pytest.mark.parametrize("kind", ["lora", "loha"])
def test_what_a_lora_adds_is_counted(models, files, prompts, kind):
    before, model = mx.get_active_memory(), calls.load(files["z_image"], quantize="4bit").model
    name = loras.write(models, loras.lora(loras.matrices(tiny.Z_IMAGE, within="layers"), kind))
    (patched,) = nodes.LoraLoaderModelOnly().load_lora_model_only(model, name, 1)
    announced = patched.model_size()
    assert announced > model.model_size()
    calls.sample(patched, prompts, steps=1)
    assert mx.get_active_memory() - before == pytest.approx(announced, rel=0.01)


@pytest.mark.parametrize(("fits", "chosen"), [("none", "none"), ("8bit", "8bit"), ("6bit", "none"), ("4bit", "none")])
def test_auto_takes_8_bits_only_where_that_makes_it_fit_and_says_so(files, budget, fits, chosen):
    z_image = files["z_image"]
    budget(FAMILIES["z_image"].reserve_bytes + size_at(calls.load(z_image).model, fits) + 1000)
    assert calls.load(z_image, quantize="auto").model.module.plan.quantize == chosen
    expected = "as stored" if chosen == "none" else "quantised to 8bit.* quantize=auto chose this to fit in 3.0 GB"
    assert re.search(f"z_image_turbo_bf16.safetensors: {expected}", calls.shown(calls.load, z_image, quantize="auto"))


def test_a_quantised_file_is_narrowed_only_when_asked(models, files, budget):
    name = f"int8/{files['z_image'].model_name}"
    quantised.save(tiny.weights(tiny.Z_IMAGE), models / "diffusion_models" / name, ["int8_convrot", "bf16"])
    stored = calls.load(files["z_image"], model_name=name).model
    budget(FAMILIES["z_image"].reserve_bytes + stored.model_size() - 1000)
    assert calls.load(files["z_image"], model_name=name, quantize="auto").model.module.plan.quantize == "none"
    shown = calls.shown(calls.load, files["z_image"], model_name=name, quantize="4bit")
    assert "already quantised, so it loses precision a second time" in shown


def test_a_job_that_cannot_fit_is_refused_unread_with_a_setting_that_does(files, prompts, budget, reads):
    run = partial(calls.sample, prompts=prompts, latent=calls.empty_latent(256, 256), steps=1)
    model = calls.load(files["z_image"]).model
    budget(0.9 * least_budget(partial(run, model)))
    reads.clear()
    with pytest.raises(QwenBridgeError, match="Even with its blocks streamed") as refusal:
        run(model)
    assert reads == []
    found = re.search(r"room for [\d.]+ MB\. Set quantize to (\w+)(?: and precision to (\w+))?", str(refusal.value))
    assert run(calls.load(files["z_image"], quantize=found[1], precision=found[2] or "float32").model).any()


def test_where_no_setting_is_enough_a_size_that_fits_is_named(files, prompts, budget):
    model = calls.load(files["z_image"], quantize="4bit", precision="bfloat16").model
    budget(least_budget(partial(calls.sample, model, prompts, calls.empty_latent(128, 128))))
    with pytest.raises(QwenBridgeError, match=r"A picture of 128 x 128 fits"):
        calls.sample(model, prompts, calls.empty_latent(512, 512))
    assert calls.sample(model, prompts, calls.empty_latent(128, 128), steps=1).any()


def test_our_model_evicts_others_only_when_room_is_short(files, prompts, budget):
    ours, other = (calls.load(files["z_image"], engine).model for engine in ("mlx", "torch"))
    calls.sample(other, prompts, steps=1)
    calls.sample(ours, prompts, steps=1)
    assert is_loaded(other)
    budget(1.5 * ours.model_size())
    calls.sample(ours, prompts, steps=1)
    assert is_loaded(ours)
    assert not is_loaded(other)


def test_our_model_leaves_when_another_needs_the_room(files, prompts):
    before, ours = mx.get_active_memory(), calls.load(files["z_image"]).model
    calls.sample(ours, prompts, steps=1)
    # What ComfyUI calls before it loads a model on any device but the CPU.
    management.free_memory(1, management.get_torch_device())
    assert is_loaded(ours)
    management.free_memory(management.get_total_memory(), management.get_torch_device())
    assert not is_loaded(ours)
    assert mx.get_active_memory() == before


def test_an_encoder_stays_in_memory_only_where_there_is_room(files, budget):
    before, kept = mx.get_active_memory(), calls.load(files["z_image"]).clip
    expected = calls.encode(kept).positive[0][0]
    size = mx.get_active_memory() - before
    assert size == pytest.approx(kept.patcher.loaded_size(), rel=0.01)
    management.unload_all_models()

    budget(3 * size)
    streamed = calls.load(files["z_image"]).clip
    mx.reset_peak_memory()
    assert torch.equal(calls.encode(streamed).positive[0][0], expected)
    assert mx.get_peak_memory() - before < size / 4
    assert mx.get_active_memory() == before


def test_references_too_large_to_encode_are_refused(files, budget):
    clip = calls.load(files["qwen_image_21"]).clip
    budget(40_000_000)

    def encode(side):
        return clip.encode_from_tokens_scheduled(clip.tokenize("a cat", images=[torch.rand(1, side, side, 3)]))

    with pytest.raises(QwenBridgeError, match=r"Encoding 4,1\d\d tokens needs .* room for 40.0 MB. .*lower resolution"):
        encode(2048)
    assert encode(256)[0][0].any()


def test_memory_is_flat_over_runs_of_other_seeds_and_sizes(files):
    model, clip, _ = calls.load(files["qwen_image_21"])
    prompts, held = calls.encode(clip), set()
    for seed in range(10):
        calls.sample(model, prompts, calls.empty_latent(64 + 32 * (seed % 3), 64), seed=seed, steps=1)
        held.add(mx.get_active_memory() + mx.get_cache_memory())
    assert len(held) == 1


def test_a_new_seed_of_qwen_image_21_pays_only_for_the_target(monkeypatch, files, budget):
    model, clip, _ = calls.load(files["qwen_image_21"])
    cat, dog, queries, attend = calls.encode(clip, "a cat"), calls.encode(clip, "a dog"), [], Runtime.attend

    def counting(runtime, q, *others, **options):
        queries.append(q.shape[2])
        return attend(runtime, q, *others, **options)

    def runs_prefix(model, prompts, seed):
        queries.clear()
        calls.sample(model, prompts, seed=seed)
        return queries != [16] * 2 * tiny.QWEN_IMAGE_21.depth

    monkeypatch.setattr(Runtime, "attend", counting)
    assert [runs_prefix(model, cat, 1), runs_prefix(model, cat, 2), runs_prefix(model, dog, 2)] == [True, False, True]
    # What current ComfyUI's QwenImage21Cache node sets.
    uncached = model.clone()
    uncached.model_options["transformer_options"]["qwen_image21_cache"] = {"device": "off", "dtype": "default"}
    assert [runs_prefix(uncached, cat, 1), runs_prefix(uncached, cat, 2)] == [True, True]
    budget(FAMILIES["qwen_image_21"].reserve_bytes)
    assert [runs_prefix(model, cat, 1), runs_prefix(model, cat, 2)] == [True, True]


def test_qwen_image_21_gives_up_its_cache_to_fit_and_draws_the_same(models, files, budget):
    deep = replace(tiny.QWEN_IMAGE_21, depth=48, mlp_width=64)
    name = f"deep/{files['qwen_image_21'].model_name}"
    tiny.save(tiny.weights(deep), models / "diffusion_models" / name)
    model, clip, _ = calls.load(files["qwen_image_21"], model_name=name)
    plain = calls.encode(clip)
    edit = node_helpers.conditioning_set_values(plain[0], {"reference_latents": [torch.ones(1, 64, 8, 8)]})
    weights, cache = model.model_size(), 4 * deep.cached_values(10, 64)

    def run():
        calls.sample(model, plain, steps=1)  # so that the weights are loaded and no edit is kept
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        with notices.collect() as shown:
            return calls.sample(model, (edit, edit)), mx.get_peak_memory() - before, "\n".join(shown)

    expected, peak, shown = run()
    assert peak > cache and "no room" not in shown
    budget(weights + cache)
    result, _, shown = run()
    assert "streamed from the disk" in shown and "no room" not in shown
    assert torch.equal(result, expected)
    budget(least_budget(partial(calls.sample, model, (edit, edit))))
    management.unload_all_models()
    result, peak, shown = run()
    assert peak < cache and "so each step repeats it" in shown
    assert torch.equal(result, expected)


def test_loading_shows_progress_and_a_cancel_leaves_nothing(monkeypatch, files, prompts):
    before, model, told = mx.get_active_memory(), calls.load(files["z_image"]).model, []

    def cancel_halfway(done, total, *_, **__):
        told.append(done / total)
        management.interrupt_current_processing(done / total > 0.5)

    with monkeypatch.context() as context, pytest.raises(management.InterruptProcessingException):
        context.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel_halfway)
        context.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
        calls.sample(model, prompts)
    assert told[0] < 0.1 and 0.5 < told[-1] < 0.6
    assert (mx.get_active_memory(), mx.get_cache_memory()) == (before, 0)
    assert calls.sample(model, prompts, steps=1).any()


def test_runs_on_two_other_threads_give_the_same(files):
    model, clip, _ = calls.load(files["qwen_image_21"])
    results = []
    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            results.append(thread.submit(lambda: calls.sample(model, calls.encode(clip))).result())
    assert torch.equal(*results)


def server_bytes(server, graph=None, after=None):
    graph = graph or Graph(server)
    probe = graph.add("ProbeMemory", name=uuid.uuid4().hex, **({"value": after} if after else {}))
    return sum(graph.run()[probe.id]["bytes"])


@pytest.mark.parametrize("how", ["Unload Models", "dropping the loader"])
def test_the_server_gives_all_mlx_memory_back(server, files, how):
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files["qwen_image_21"].loader_inputs())
    sampler = sample(graph, loader[0], encode(graph, loader[1]), empty(graph, 32, 32), seed=len(how))
    assert server_bytes(server, graph, graph.add("VAEDecode", samples=sampler[0], vae=loader[2])[0]) > 1_000_000
    if how == "Unload Models":
        server.post("/free", {"unload_models": True})
        server_bytes(server, graph)  # the queue takes the request up between jobs
        assert server_bytes(server, graph) < 1000
    else:
        server_bytes(server)
        assert server_bytes(server) < 1000
