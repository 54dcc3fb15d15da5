"""Blocks that do not fit are read from the disk at each step, and the result stays the same."""

import errno
import gc
import os
import re
import threading
from collections import Counter
from functools import cache, partial
from itertools import cycle

import comfy.model_management as management
import mlx.core as mx
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from qwenbridge import FAMILIES, QwenBridgeError, notices
from qwenbridge.bridge import memory
from qwenbridge.bridge.on_mlx import run as run_module
from qwenbridge.checkpoints import source
from qwenbridge.checkpoints.source import FileTensor
from qwenbridge.engine import block_store
from support import calls, deep, loras
from support.deep import budget_of, least_budget, stream_all, with_references
from support.stock_nodes import call

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def deep_files(models, files):
    with deep.deep_files(models) as written:
        yield written


@pytest.fixture(scope="module")
def prompts(files):
    return cache(lambda family: deep.prompts_for(files[family]))


@pytest.fixture(autouse=True)
def no_thread_is_left():
    management.unload_all_models()
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("qwenbridge")]


def guided(model, prompts, batch=1, **changes):
    return calls.sample(model, prompts, calls.empty_latent(32, 32, batch), **{"cfg": 3} | changes)


def half_streamed(model, run):
    """A budget under which `run` keeps some of the model's blocks."""
    job = model.module.job
    return budget_of(least_budget(run) + job.streamed_bytes(job.all_streamed(model.module.plan)) // 3)


def with_lora(models, model, files, kind, within="2."):
    name = loras.write(models, loras.lora(loras.matrices(files.architecture, within=within), kind))
    return call("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=1.0)[0]


@each_family
@pytest.mark.parametrize(
    ("way", "settings", "lora"),
    [
        ("plain", {}, "lora"),
        ("shards", {"quantize": "6bit", "precision": "bfloat16"}, None),
        ("mixed", {}, "dora"),
        ("gguf", {}, "lokr"),
    ],
)
def test_streamed_gives_the_same_latent(monkeypatch, models, deep_files, prompts, family, way, settings, lora):
    files = deep_files(family, way)
    model = calls.load(files, **settings).model
    model = with_lora(models, model, files, lora) if lora else model
    is_plain = way == "plain"  # the other products are slow on a CPU
    conds = with_references(family, prompts(family), count=is_plain)
    run = partial(guided, model, conds, steps=1 + is_plain, cfg=1 + is_plain)
    expected = run()
    assert not model.module.plan.streamed
    stream_all(monkeypatch)
    assert torch.equal(run(), expected)
    assert model.module.plan.streamed == {*model.module.job.blocks}


@pytest.mark.parametrize(("family", "lengths"), [("z_image", [40]), ("qwen_image_21", [1, 2, 3])])
def test_streamed_gives_the_same_latent_for_prompts_of_any_lengths(monkeypatch, files, family, lengths):
    model, clip, _ = calls.load(files[family])
    positive = [cond for words in lengths for cond in calls.encode(clip, "cat " * words)[0]]
    latent = calls.empty_latent(128, 64)  # whose tokens need no pads
    run = partial(calls.sample, model, (positive, calls.encode(clip, "blurry")[0]), latent, cfg=3, steps=1)
    expected = run()
    stream_all(monkeypatch)
    assert torch.equal(run(), expected)


@pytest.mark.parametrize("kind", [WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL])
def test_a_node_around_the_forward_sees_each_prompt_as_it_is(monkeypatch, files, prompts, kind):
    model, conds, seen = calls.load(files["qwen_image_21"]).model.clone(), prompts("qwen_image_21"), []

    def watch(executor, x, *args, **options):
        seen.append(next(each.shape for each in args if getattr(each, "ndim", 0) == 3))
        return executor(x, *args, **options)

    model.add_wrapper(kind, watch)
    stream_all(monkeypatch)
    guided(model, conds, steps=1)
    assert seen == [each[0][0].shape for each in conds[:2]]


@each_family
def test_a_steps_passes_share_one_read_of_each_block(monkeypatch, deep_files, prompts, reads, family):
    model, counts = calls.load(deep_files(family)).model, []
    conds = with_references(family, prompts(family))
    expected = guided(model, conds, batch=2, steps=3)

    def counted(executor, *args, **options):
        built = Counter()
        with monkeypatch.context() as patch:
            arrived = block_store.BlockStore._arrived
            patch.setattr(
                block_store.BlockStore, "_arrived", lambda store, name: built.update([name]) or arrived(store, name)
            )
            result = executor(*args, **options)
        counts.append(built)
        return result

    model = model.clone()
    model.add_wrapper(WrappersMP.PREDICT_NOISE, counted)
    stream_all(monkeypatch)
    reads.clear()
    assert torch.equal(guided(model, conds, batch=2, steps=3), expected)
    # A flow map's references are modulated anew at each step, so their blocks join the cycle.
    of_references = [block for block in model.module.job.blocks if "image_cond" in block]
    assert counts[1] == counts[2] == Counter(model.module.job.cycle + of_references)
    # Beside those, only the block after the last step's end and a wrong guess after each prompt's prefix are read.
    wasted = len([name for name in reads if "visual" not in name and "embed_tokens" not in name]) - sum(
        len(model.module.job.blocks.get(block, ())) * count for built in counts for block, count in built.items()
    )
    assert wasted <= 3 * max(map(len, model.module.job.blocks.values()))


def test_kept_blocks_are_read_once_and_streamed_ones_ahead_on_another_thread(monkeypatch, deep_files, prompts, reads):
    model, threads = calls.load(deep_files("qwen_image_21")).model, set()
    read = FileTensor.read_uncached
    monkeypatch.setattr(
        FileTensor, "read_uncached", lambda *given: threads.add(threading.current_thread()) or read(*given)
    )
    run = partial(guided, model, prompts("qwen_image_21"), cfg=1, steps=4)
    with half_streamed(model, run):
        reads.clear()
        shown = calls.shown(run)
    streamed, counts = model.module.plan.streamed, Counter(reads)
    assert 2 <= len(streamed) <= 6
    for block, names in model.module.job.blocks.items():
        assert counts[names[0]] in ((5, 6) if block in streamed else (1,))  # the prefix, 4 steps, and one ahead
    assert threads and threading.current_thread() not in threads
    assert re.search(r"MB kept in memory and [\d.]+ MB streamed from the disk. Waited [\d.]+ s for the disk", shown)


def test_a_lora_is_converted_once_and_a_merged_layer_stays(monkeypatch, models, deep_files, prompts, reads):
    files = deep_files("qwen_image_21")
    model = with_lora(models, with_lora(models, calls.load(files).model, files, "dora", "to_q"), files, "lora", "to_k")
    converted, convert = [], type(model.engine_patches()).__getitem__
    monkeypatch.setattr(
        type(model.engine_patches()), "__getitem__", lambda own, name: converted.append(name) or convert(own, name)
    )
    run = partial(guided, model, prompts("qwen_image_21"), steps=3)
    with budget_of(least_budget(run)):
        run()
    assert len(converted) == len({*converted}) == 16
    assert Counter(reads)["transformer_blocks.3.attn.to_q.weight"] == 1
    assert Counter(reads)["transformer_blocks.3.attn.to_k.weight"] >= 3


def test_merged_layers_that_do_not_fit_are_refused_by_name(models, deep_files, prompts):
    files = deep_files("qwen_image_21")
    plain = calls.load(files).model
    merged = with_lora(models, plain, files, "loha", "blocks")
    budget = least_budget(partial(guided, plain, prompts("qwen_image_21")))
    with budget_of(budget), pytest.raises(QwenBridgeError, match=r"LoHa.* makes 48 of its tensors anew.*plain LoRA"):
        guided(merged, prompts("qwen_image_21"))


@pytest.mark.parametrize(("way", "remedy"), [("plain", "set quantize to .bit in the .*, or make"), ("gguf", "")])
def test_a_long_wait_for_the_disk_names_what_would_end_it(monkeypatch, deep_files, prompts, way, remedy):
    model = calls.load(deep_files("qwen_image_21", way)).model
    run = partial(guided, model, prompts("qwen_image_21"))
    clock = iter(range(10**6))
    monkeypatch.setattr(block_store, "perf_counter", lambda: next(clock))  # so each wait takes a second
    with budget_of(least_budget(run) + (1_500_000 if remedy else 0)):
        for total, is_warned in ((1000, False), (40, True)):
            monkeypatch.setattr(run_module, "perf_counter", partial(next, cycle([0, total])))
            warned = calls.warned(run)
            assert ("for the disk" in warned) == is_warned
    command = f'qwenbridge quantize "{model.module.checkpoint.path}" --bits '
    assert re.search(remedy, warned) and command in warned
    if remedy:
        with budget_of(least_budget(run) + 1_500_000):
            smaller = calls.load(deep_files("qwen_image_21"), quantize=re.search(r"to (.bit)", warned)[1]).model
            assert "streamed" not in calls.shown(guided, smaller, prompts("qwen_image_21"))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def replaced(path):
    (other := path.with_suffix(".new")).write_bytes(path.read_bytes()[::-1])
    other.replace(path)


def overwritten(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("mishap", [cut, replaced, overwritten, os.unlink])
def test_a_file_that_changes_during_a_run_gives_a_message(deep_files, prompts, mishap):
    model = calls.load(deep_files("z_image")).model.clone()
    path, steps = model.module.checkpoint.path, iter(range(9))
    content, expected = path.read_bytes(), guided(model, prompts("z_image"))

    def at_the_second_step(executor, *args, **options):
        if next(steps) == 1:
            mishap(path)
        return executor(*args, **options)

    model.add_wrapper(WrappersMP.PREDICT_NOISE, at_the_second_step)
    run = partial(guided, model, prompts("z_image"))
    with budget_of(least_budget(run)):
        with pytest.raises(QwenBridgeError, match=f"{path.name} has changed or gone .*Run the workflow again"):
            run()
        path.write_bytes(content)
        assert torch.equal(guided(calls.load(deep_files("z_image")).model, prompts("z_image")), expected)


def test_a_failed_read_on_the_thread_reaches_the_user_and_the_next_run_works(monkeypatch, deep_files, prompts):
    model = calls.load(deep_files("z_image")).model
    run = partial(guided, model, prompts("z_image"))
    expected, fill, fills = run(), source.fill_uncached, iter(range(10**6))

    def failing(*arguments):
        if next(fills) == 50:
            raise OSError(errno.EIO, "Input/output error")
        fill(*arguments)

    monkeypatch.setattr(source, "fill_uncached", failing)
    with budget_of(least_budget(run)):
        with pytest.raises(QwenBridgeError, match=r"cannot be read \(Input/output error\). Check its disk"):
            run()
        assert torch.equal(run(), expected)


def test_a_cancel_does_not_wait_for_the_disk_and_leaves_no_buffer(monkeypatch, deep_files, prompts):
    model = calls.load(deep_files("z_image")).model
    run = partial(guided, model, prompts("z_image"))

    def endless(tensor, target, is_wanted):
        management.interrupt_current_processing()
        while is_wanted():
            threading.Event().wait(0.001)

    with budget_of(least_budget(run)):
        run()
        gc.collect()
        before = mx.get_active_memory()
        monkeypatch.setattr(FileTensor, "read_uncached", endless)
        with pytest.raises(management.InterruptProcessingException):
            run()
    gc.collect()
    assert mx.get_active_memory() == before


def test_a_model_gives_up_only_the_blocks_that_another_needs_room_for(deep_files, prompts, reads):
    model = calls.load(deep_files("qwen_image_21")).model
    run = partial(guided, model, prompts("qwen_image_21"), cfg=1)
    expected, whole, job = run(), model.loaded_size(), model.module.job
    block = job.streamed_bytes(job.all_streamed(model.module.plan)) // 8
    with budget_of(whole + block):
        memory.make_room(2 * block + 1)
    assert model.loaded_size() == whole - 2 * block
    reads.clear()
    assert torch.equal(run(), expected)
    assert (len(reads), model.loaded_size()) == (2 * len(job.blocks["transformer_blocks.0"]), whole)


def test_the_loader_says_how_much_is_kept_and_streamed(deep_files):
    files = deep_files("qwen_image_21")
    assert re.search(r"as stored \(float32\), .* MB, all kept in memory", calls.shown(calls.load, files))
    with budget_of(1e6), notices.collect() as shown:
        calls.load(files, quantize="auto")
    assert re.search(r"as stored \(float32\), .* MB kept in memory and [\d.]+ MB streamed", "\n".join(shown))
    assert re.search(r"from the disk for a picture of \d+ x \d+", "\n".join(shown))
