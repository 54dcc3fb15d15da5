"""A job that is admitted fits: it is refused, or what it takes stays within the budget."""

import gc
import tracemalloc
import weakref
from functools import cache, partial

import comfy.model_management as management
import comfy.samplers
import mlx.core as mx
import pytest
import torch
from comfy.patcher_extension import CallbacksMP
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge.bridge.on_mlx import run as run_module
from qwenbridge.bridge.on_mlx.admission import Run
from qwenbridge.bridge.on_mlx.module import MlxModule
from qwenbridge.checkpoints.memory import Plan, conversion_bytes, encoding_bytes, weight_bytes
from qwenbridge.checkpoints.memory_plan import Job, Work
from qwenbridge.checkpoints.source import FileTensor
from qwenbridge.engine.adapters import Patch
from qwenbridge.engine.runtime import Runtime
from qwenbridge.engine.weights import Weights
from support import calls, deep, loras
from support.deep import budget_of, least_budget, share_of_budget, with_references
from support.stock_nodes import call


@pytest.fixture(scope="module")
def deep_files(models, files):
    with deep.deep_files(models) as written:
        yield written


@pytest.fixture(scope="module")
def prompts(files):
    return cache(lambda family, words=2: deep.prompts_for(files[family], words))


JOBS = st.fixed_dictionaries(
    {
        "way": st.sampled_from(["plain"] * 4 + ["mixed", "gguf"]),
        "precision": st.sampled_from(["float32"] * 6 + ["bfloat16", "float16"]),  # which are slow on a CPU
        "quantize": st.sampled_from(["none", "none", "none", "8bit"]),
        "lora": st.sampled_from([None, None, "lora", "dora"]),
        "tokens": st.tuples(st.integers(1, 14), st.integers(1, 14)),
        "batch": st.integers(1, 3),
        "cfg": st.sampled_from([1, 3]),
        "words": st.sampled_from([2, 40, 200]),
        "references": st.tuples(st.integers(0, 2), st.sampled_from([32, 128]), st.integers(1, 3)),
        "spare": st.sampled_from([0.95, 1, 1, 1.1, 1.5, 3]),
    }
)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=10)
@given(job=JOBS)
def test_a_job_is_refused_or_mlxs_peak_is_within_the_budget(models, deep_files, prompts, family, job):
    files, side = deep_files(family, job["way"]), FAMILIES[family].token_side
    model = calls.load(files, precision=job["precision"], quantize=job["quantize"]).model
    if job["lora"]:
        name = loras.write(models, loras.lora(loras.matrices(files.architecture, within="1."), job["lora"]))
        model = call("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=1.0)[0]
    conds = with_references(family, prompts(family, job["words"]), *job["references"])
    latent = calls.empty_latent(*(side * count for count in job["tokens"]), job["batch"])
    run = partial(calls.sample, model, conds, latent, cfg=job["cfg"], steps=1)
    least = least_budget(run)
    try:
        share = share_of_budget(run, least * job["spare"])
    except QwenBridgeError as refusal:
        assert job["spare"] < 1 and "needs about" in str(refusal)
    else:
        assert share <= 1


@pytest.mark.parametrize(("way", "quantize"), [("plain", "6bit"), ("mixed", "6bit"), ("gguf", "none")])
def test_merging_into_a_quantised_layer_takes_no_more_than_is_counted(exact_memory, deep_files, way, quantize):
    checkpoint, plan = calls.load(deep_files("qwen_image_21", way)).model.module.checkpoint, Plan("bfloat16", quantize)
    for name in (name for name in checkpoint.tensors if name.endswith("gate_up.weight")):
        weights = Weights(checkpoint, plan, Runtime(plan.precision), {name: Patch(rewrite=lambda weight, _: weight)})
        counted = sum(count(checkpoint, plan, [name], [name]) for count in (weight_bytes, conversion_bytes))
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        weights.linear(name.removesuffix(".weight"))
        assert mx.get_peak_memory() - before <= counted


def test_the_block_in_use_and_the_one_being_read_are_both_counted(deep_files):
    module = calls.load(deep_files("qwen_image_21")).model.module
    job, plan = module.job, module.job.all_streamed(module.plan)
    block = job.streamed_bytes(plan) // len(job.blocks)
    norms = 2 * 128 * 4  # which are copied out of the buffers, where the matrices stay
    assert job.need(plan, Work(passing=10**9)) == job.weight_bytes(plan) + 2 * block + norms + 10**9


class TorchPeak(TorchDispatchMode):
    """The most bytes that tensors made inside the block, and numpy's arrays, take at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if not any(storage is other for other in given):
                self.sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()) + tracemalloc.get_traced_memory()[0])
        return result


@pytest.mark.parametrize(
    ("sampler", "cfg", "is_masked"),
    [("auto", 3, False), ("euler", 1, False), ("dpmpp_3m_sde", 3, True), ("uni_pc", 1, True)],
)
def test_the_samplers_own_tensors_are_counted(monkeypatch, files, sampler, cfg, is_masked):
    model, clip, _ = calls.load(files["hidream_o1"])
    conds, counted, count = calls.encode(clip, "a cat", "blurry"), [], Run.sampler_bytes
    monkeypatch.setattr(Run, "sampler_bytes", lambda own: counted.append(count(own)) or counted[-1])

    @torch.inference_mode()
    def run(batch):
        latent = {"samples": torch.ones(batch, 3, 256, 256)} | (
            {"noise_mask": torch.ones(1, 64, 64)} if is_masked else {}
        )
        if sampler == "auto":
            return calls.sample(model, conds, latent, cfg=cfg, steps=4)
        inputs = {"sampler_name": sampler, "cfg": cfg, "steps": 5, "denoise": 0.5, "latent_image": latent}
        return call("KSampler", model=model, positive=conds[0], negative=conds[1], **inputs)

    with TorchPeak():  # so that all is loaded and imported
        run(1)
    tracemalloc.start()
    with TorchPeak() as measured:
        run(3)
    tracemalloc.stop()
    assert counted[-1] / 3 < measured.peak <= counted[-1]


def test_a_batch_that_is_too_large_is_refused_with_one_that_fits(files):
    model, clip, _ = calls.load(files["hidream_o1"])
    run = partial(calls.sample, model, calls.encode(clip), steps=1)
    with budget_of(320e6):
        with pytest.raises(QwenBridgeError, match=r"1\.\d GB for 16 pictures of 512 x 512.*A batch of 2 fits"):
            run(calls.empty_latent(512, 512, 16))
        assert run(calls.empty_latent(512, 512, 2)).any()


def dual(first, second, conds):
    (guider,) = call(
        "DualModelGuider", model=first, model_negative=second, positive=conds[0], negative=conds[1], cfg=3.0
    )
    inputs = {
        "noise": call("RandomNoise")[0],
        "sampler": call("KSamplerSelect")[0],
        "sigmas": torch.tensor([0.9, 0.5, 0]),
    }
    with torch.inference_mode():
        return call("SamplerCustomAdvanced", guider=guider, latent_image=calls.empty_latent(32, 32), **inputs)[0][
            "samples"
        ]


@pytest.mark.parametrize("first_engine", ["mlx", "torch"])
def test_a_guiders_second_model_is_admitted_too(deep_files, prompts, first_engine):
    first, second = (calls.load(deep_files("flux2_klein"), engine).model for engine in (first_engine, "mlx"))
    run = partial(dual, first, second, prompts("flux2_klein"))
    expected, alone = run(), least_budget(run)
    if first_engine == "mlx":
        with budget_of(alone), pytest.raises(QwenBridgeError, match="of it for the guider's other model"):
            run()
    budget = alone * (2 if first_engine == "mlx" else 1)
    assert share_of_budget(run, budget) <= 1
    assert second.module.plan.streamed and second.module.run is None
    with budget_of(budget):
        assert torch.equal(run(), expected)


def test_a_guiders_clone_loads_no_patches_that_were_not_admitted(monkeypatch, models, deep_files, prompts):
    files = deep_files("qwen_image_21")
    model = calls.load(files).model
    name = loras.write(models, loras.lora(loras.matrices(files.architecture, within="blocks"), "loha"))
    (clone,) = call("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=1.0)
    run, loaded, load = partial(dual, model, clone, prompts("qwen_image_21")), [], MlxModule.load
    monkeypatch.setattr(MlxModule, "load", lambda own, patches: loaded.append(len(patches)) or load(own, patches))
    assert "both run with the first one's LoRAs" in calls.warned(run)
    assert loaded == [0]


def test_a_guiders_second_model_is_counted_with_the_options_that_it_runs_with(deep_files, prompts):
    first, second = (calls.load(deep_files("flux2_klein")).model for _ in range(2))
    cached = [call("FluxKVCache", model=model)[0] for model in (first, second)]
    conds, needs = with_references("flux2_klein", prompts("flux2_klein"), 2, 128), []
    for other in (second, cached[1]):
        other.add_callback(CallbacksMP.ON_PRE_RUN, lambda patcher: needs.append(patcher.module.run.need))
        dual(cached[0], other, conds)
    assert needs[0] == needs[1]


def test_the_remedy_for_a_slow_disk_leaves_room_for_a_guiders_other_model(monkeypatch, deep_files, prompts):
    first, second = (calls.load(deep_files("qwen_image_21")).model for _ in range(2))
    run = partial(dual, first, second, prompts("qwen_image_21"))
    monkeypatch.setattr(run_module, "_TOLERABLE_WAIT", 0)
    with budget_of(least_budget(run) + first.model_size()):
        warned = calls.warned(run)
    assert "for the disk" in warned and "quantize to none" not in warned


def test_a_negative_prompt_that_a_sampler_reads_at_cfg_1_is_admitted_then(deep_files, prompts):
    model = calls.load(deep_files("qwen_image_21")).model
    conds = with_references("qwen_image_21", prompts("qwen_image_21"), 2, 256)

    @torch.inference_mode()
    def run(sampler):
        inputs = {"sampler_name": sampler, "cfg": 1.0, "steps": 2, "latent_image": calls.empty_latent(32, 32)}
        return call("KSampler", model=model, positive=conds[0], negative=conds[1], **inputs)[0]["samples"]

    assert "euler_cfg_pp" in comfy.samplers.SAMPLER_NAMES
    expected, budget = run("euler_cfg_pp"), least_budget(partial(run, "euler")) + 7_000_000
    with budget_of(budget):
        assert "each step repeats it" not in calls.warned(run, "euler")
        assert "each step repeats it" in calls.warned(run, "euler_cfg_pp")
        assert torch.equal(run("euler_cfg_pp"), expected)


def test_a_prompt_that_a_node_brings_along_is_admitted_then(deep_files, prompts):
    model, conds = calls.load(deep_files("qwen_image_21")).model, prompts("qwen_image_21")
    own, _ = with_references("qwen_image_21", conds, 2, 256)
    (patched,) = call("PerpNeg", model=model, empty_conditioning=own)
    run = partial(calls.sample, prompts=conds, latent=calls.empty_latent(32, 32), cfg=3, steps=1)
    with budget_of(least_budget(partial(run, model))), pytest.raises(QwenBridgeError, match="needs about"):
        run(patched)
    assert model.module.run is None


def test_the_last_runs_cache_does_not_stay_in_the_room_of_waiting_passes(monkeypatch, deep_files, prompts):
    model, conds, held = calls.load(deep_files("flux2_klein")).model.clone(), prompts("flux2_klein"), []
    calls.sample(call("FluxKVCache", model=model)[0], with_references("flux2_klein", conds, 1, 256), steps=1)
    assert model.module.engine_model.memo.nbytes
    monkeypatch.setattr(Job, "plans", lambda job, plan: [job.all_streamed(plan)])
    model.add_callback(CallbacksMP.ON_PRE_RUN, lambda patcher: held.append(patcher.module.engine_model.memo.nbytes))
    calls.sample(model, conds, calls.empty_latent(32, 32, 3), steps=1)
    assert held == [0]


@settings(max_examples=8)
@given(st.integers(1, 300), st.lists(st.sampled_from([32, 96, 256]), max_size=2), st.sampled_from([1, 1.2, 8]))
def test_a_prompt_is_refused_or_its_encoding_is_within_the_budget(files, words, sides, spare):
    clip = calls.load(files["qwen_image_21"]).clip

    def run():
        images = [torch.rand(1, side, side, 3) for side in sides]
        return clip.encode_from_tokens_scheduled(clip.tokenize("cat " * words, images=images))

    assert share_of_budget(run, spare * least_budget(run)) <= 1


def generated(clip):
    with torch.inference_mode():
        return clip.generate(clip.tokenize("a cat"), do_sample=False, max_length=2)


def test_the_layers_that_only_generation_read_are_counted_and_given_up(files):
    clip = calls.load(files["flux2_klein"]).clip
    encoder, run = clip.cond_stage_model, partial(calls.encode, clip)
    least = least_budget(run)
    generated(clip)
    whole, used = clip.patcher.loaded_size(), encoder.job.weight_bytes(encoder.plan)
    assert whole > used
    assert encoder.resident.shed(whole) == whole
    for budget in (
        least,
        encoder.job.need(encoder.plan, Work(encoding_bytes(encoder.checkpoint, encoder.plan, 512, 0))),
    ):
        generated(clip)
        with budget_of(budget):
            run(f"{budget} cats")
        assert clip.patcher.loaded_size() == 0


def test_a_cancelled_generation_leaves_no_block_of_the_tower(monkeypatch, files):
    clip = calls.load(files["qwen_image_21"]).clip
    tokens = clip.tokenize("a cat", images=[torch.rand(1, 32, 32, 3)])
    generated(clip)
    gc.collect()
    before = mx.get_active_memory()
    monkeypatch.setattr(FileTensor, "read_uncached", lambda *_: management.interrupt_current_processing())
    with pytest.raises(management.InterruptProcessingException), torch.inference_mode():
        clip.generate(tokens, do_sample=False, max_length=2)
    gc.collect()
    assert mx.get_active_memory() == before
