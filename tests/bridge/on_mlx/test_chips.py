"""What depends on the chip and on Metal: what `auto` chooses, Metal's errors, and an MLX that is too old."""

import importlib
import sys
from dataclasses import replace
from functools import partial

import comfy.model_management
import comfy.sampler_helpers
import mlx.core as mx
import nodes
import pytest
import torch
from bench import official

from qwenbridge import FAMILIES, QwenBridgeError, notices
from qwenbridge.bridge import machine
from qwenbridge.bridge.on_mlx.admission import Run, admit
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.checkpoints.memory_plan import Job, plan_memory, usual_work
from qwenbridge.models import open_checkpoint
from support import calls, loras, tiny
from support.compare import relative_error
from support.deep import budget_of, least_budget

FAILED = "[METAL] Command buffer execution failed: "
INTERRUPTED = f"{FAILED}Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)."


@pytest.fixture
def chip(monkeypatch):
    yield lambda name: monkeypatch.setattr(machine, "chip", lambda: name)
    comfy.model_management.unload_all_models()


@pytest.fixture(scope="module")
def prompts(files):
    return calls.encode(calls.load(files["z_image"]).clip)


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("Apple M1", "float16"),
        ("Apple M2 Ultra", "float16"),
        ("Apple M3 Max", "bfloat16"),
        ("Apple M10", "bfloat16"),
        ("AMD EPYC", "bfloat16"),
    ],
)
def test_auto_is_float16_on_m1_and_m2_and_the_loader_says_so(files, chip, name, chosen):
    chip(name)
    load = partial(calls.load, files["z_image"], precision="auto")
    model, clip, _ = load()
    assert (model.module.plan.precision, clip.patcher.module.plan.precision) == (chosen, "bfloat16")
    assert (f"precision=auto chose float16, because {name} has no" in calls.shown(load)) == (chosen == "float16")
    assert load(precision="bfloat16").model.module.plan.precision == "bfloat16"


def test_only_a_cpu_dequantises_first(monkeypatch, files):
    for is_gpu, rows in ((True, None), (False, 64)):
        monkeypatch.setattr(machine, "is_gpu", lambda is_gpu=is_gpu: is_gpu)
        model, clip, _ = calls.load(files["z_image"])
        assert model.module.plan.dequantize_from == clip.patcher.module.plan.dequantize_from == rows


def test_auto_stays_with_bfloat16_where_float16_would_start_streaming(files, chip):
    chip("Apple M1")
    load = partial(calls.load, files["z_image"], precision="auto", quantize="none")
    job = load().model.module.job
    with budget_of(job.need(Plan(), usual_work(job.checkpoint.architecture, Plan())) + 1000):
        assert load().model.module.plan.precision == "bfloat16"
        assert "float16 needs more memory than there is to spare" in calls.shown(load)


def test_a_job_too_large_for_an_automatic_float16_runs_in_bfloat16_and_the_next_does_not(models, files, chip, prompts):
    chip("Apple M2")
    name = loras.write(models, loras.lora(loras.matrices(tiny.Z_IMAGE, within="layers"), "lora"))

    def load(precision):
        model = calls.load(files["z_image"], precision=precision).model
        return nodes.LoraLoaderModelOnly().load_lora_model_only(model, name, 1)[0]

    auto, half, brain = map(load, ("auto", "float16", "bfloat16"))
    small = partial(calls.sample, prompts=prompts, steps=1)
    large = partial(small, latent=calls.empty_latent(256, 256))
    expected = small(half), large(brain)
    assert not torch.equal(expected[0], small(brain))
    assert torch.equal(small(auto), expected[0])
    with budget_of(least_budget(partial(large, brain))):
        with pytest.raises(QwenBridgeError, match="precision to bfloat16"):
            large(half)
        assert "too large for float16, so it runs in bfloat16" in calls.shown(large, auto)
        assert torch.equal(large(auto), expected[1])
    assert torch.equal(small(auto), expected[0])


def test_auto_gives_up_no_bits_and_reads_no_more_for_float16(tmp_path):
    chosen = set()
    for name in ("z_image_turbo_bf16", "qwen_image_2.1_int8_convrot"):
        job = Job.sampling(open_checkpoint(official.FILES[name].write(tmp_path)))
        job = replace(job, reserve=0)  # which would hide the difference between the two precisions' work
        work = partial(usual_work, job.checkpoint.architecture)
        for budget in range(5 * 10**9, 16 * 10**9, 25 * 10**7):
            usual, plan = (
                plan_memory(job, "auto", "auto", budget, work, Plan(each)) for each in ("bfloat16", "float16")
            )
            assert (plan.quantize, job.bytes_a_step(plan)) == (usual.quantize, job.bytes_a_step(usual))
            chosen.add((plan.precision, plan.quantize))
    assert len(chosen) == 4


def test_a_job_that_would_stream_only_in_float16_falls_back_and_a_refused_one_does_not_say_so(files, chip, prompts):
    chip("Apple M1")
    model = calls.load(files["z_image"], precision="auto").model
    latent = calls.empty_latent(128, 128)
    conds = comfy.sampler_helpers.convert_cond(prompts[0])
    half, brain = (Run(model, conds, (1, 16, 16, 16), {}, falls_back=each) for each in (False, True))
    whole = half.job.need(half.plan, half.work(half.plan, {}))
    with budget_of(whole - 1000):
        assert half.least_need() < whole - 1000
        assert "runs in bfloat16" in (shown := calls.shown(calls.sample, model, prompts, latent, steps=1))
        assert "streamed" not in shown
    with budget_of(brain.least_need() // 2), notices.collect() as given, pytest.raises(QwenBridgeError, match="needs"):
        calls.sample(model, prompts, latent)
    assert "bfloat16" not in "".join(given)


def test_two_models_that_fit_only_in_bfloat16_both_fall_back(files, chip, prompts):
    chip("Apple M1")
    conds = comfy.sampler_helpers.convert_cond(prompts[0])
    runs = [Run(calls.load(files["z_image"], precision="auto").model, conds, (1, 16, 64, 64), {}) for _ in range(2)]
    with budget_of(2 * replace(runs[0], falls_back=True).least_need() + 1000):
        admit(runs)
    assert [run.arrangement.plan.precision for run in runs] == ["bfloat16"] * 2


def test_a_failure_while_the_precision_changes_leaves_the_model_usable(monkeypatch, files, chip, prompts):
    chip("Apple M1")
    model = calls.load(files["z_image"], precision="auto").model
    small = partial(calls.sample, model, prompts, steps=1)
    large = partial(small, latent=calls.empty_latent(256, 256))
    expected = small()
    with budget_of(least_budget(large)), pytest.raises(QwenBridgeError, match="macOS stopped"):
        fail_once(monkeypatch, INTERRUPTED, after=3)
        large()
    assert torch.equal(small(), expected)


def fail_once(monkeypatch, message, after=0):
    """MLX raises Metal's errors from whichever evaluation comes next."""
    evaluate, passed = mx.eval, []

    def failing(*arrays):
        evaluate(*arrays)
        passed.append(None)
        if len(passed) == after + 1:
            raise RuntimeError(message)

    monkeypatch.setattr(mx, "eval", failing)


@pytest.mark.parametrize(
    ("message", "told"),
    [
        (INTERRUPTED, "macOS stopped the GPU's work.*smaller picture"),
        (f"{FAILED}Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout).", "macOS stopped"),
        (f"{FAILED}Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory).", "out of memory"),
        ("[metal::malloc] Attempting to allocate 9 bytes which is greater than the", "QWENBRIDGE_MEMORY_GB to less"),
        ("[malloc] Unable to allocate 9 bytes.", "out of memory"),
        ("[metal::Device] Unable to build metal library from source\nerror", "The GPU failed.*QwenBridge Check"),
    ],
)
def test_metals_errors_get_a_cause_and_a_remedy(monkeypatch, files, prompts, message, told):
    model = calls.load(files["z_image"]).model
    fail_once(monkeypatch, message)
    with pytest.raises(QwenBridgeError, match=f"{told}.* MLX said: "):
        calls.sample(model, prompts)
    fail_once(monkeypatch, "something else")
    with pytest.raises(RuntimeError, match=r"^something else$"):
        calls.sample(model, prompts)


@pytest.mark.parametrize("part", ["sample", "encode", "generate", "decode"])
def test_after_metal_fails_nothing_of_that_work_is_kept_and_the_next_job_runs(monkeypatch, files, part):
    model, clip, vae = calls.load(files["qwen_image_21"])
    prompts, words = calls.encode(clip), iter(("a dog", "a fox", "a fox"))
    run = {
        "sample": lambda: calls.sample(model, prompts),
        "encode": lambda: calls.encode(clip, next(words)).positive[0][0],
        "generate": lambda: torch.tensor(clip.generate(clip.tokenize("a"), do_sample=False, max_length=2)),
        "decode": lambda: vae.decode(torch.ones(1, FAMILIES["qwen_image_21"].latent_channels, 2, 2)),
    }[part]
    before = run()
    fail_once(monkeypatch, INTERRUPTED, after=1)
    with pytest.raises(QwenBridgeError, match="macOS stopped"):
        run()
    if part == "sample":
        assert model.module.engine_model.memo.nbytes == 0
    assert run().shape == before.shape if part == "encode" else relative_error(run(), before) == 0


@pytest.mark.parametrize(("version", "is_too_old"), [("0.32.0", True), ("0.9.1", True), ("0.32.1.dev2026+ab", False)])
def test_an_mlx_that_gives_wrong_products_is_not_used(monkeypatch, files, version, is_too_old):
    engine = importlib.import_module("qwenbridge.engine")
    monkeypatch.setattr(engine, "runtime", importlib.import_module("qwenbridge.engine.runtime"))
    monkeypatch.delitem(sys.modules, "qwenbridge.engine.runtime")
    monkeypatch.setattr(mx, "__version__", version)
    assert (machine.mlx_problem() is not None) == is_too_old
    if is_too_old:
        with pytest.raises(QwenBridgeError, match=rf"version {version}, and 0\.32\.1 or newer .*pip install -U"):
            calls.load(files["z_image"])
