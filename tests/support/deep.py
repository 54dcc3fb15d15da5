"""Tiny models with enough blocks to keep some and stream others, and jobs for them."""

import gc
import json
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath

import comfy.model_management
import mlx.core as mx
import node_helpers
import pytest
import torch

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge.bridge import machine
from qwenbridge.bridge.on_mlx.admission import Run
from qwenbridge.checkpoints.memory_plan import Job
from support import calls, gguf_files, quantised, tiny
from support.files import FILES

TOWER = replace(tiny.TOWER, depth=3, heads=1, deepstack_blocks=(1,))
DEEP = {
    "hidream_o1": replace(tiny.HIDREAM_O1, decoder=replace(tiny.HIDREAM_O1.decoder, depth=8), tower=TOWER),
    "z_image": replace(tiny.Z_IMAGE, width=128, depth=6),
    "flux2_klein": replace(tiny.FLUX2_KLEIN, single_depth=6),
    "qwen_image_21": replace(tiny.QWEN_IMAGE_21, depth=8),
    "krea_2": replace(tiny.KREA_2, depth=8),
    "flux3_klein": replace(tiny.FLUX3_KLEIN, joint_depth=6),
    "qwen_image": replace(tiny.QWEN_IMAGE, depth=6),
}


def _shards(tensors, path):
    paths = [path.with_stem(f"{path.stem}-0000{number}-of-00002") for number in (1, 2)]
    return min(tiny.save(dict(list(tensors.items())[start::2]), each) for start, each in enumerate(paths))


def _mixed(tensors, path):
    quantised.save(tensors, path, quantised.FORMATS)
    return path


def _gguf(tensors, path):
    gguf_files.write(path.with_suffix(".gguf"), tensors, gguf_files.in_turn(tensors))
    return path.with_suffix(".gguf")


WRITERS = {"plain": tiny.save, "shards": _shards, "mixed": _mixed, "gguf": _gguf}


@contextmanager
def deep_files(models):
    """A function from a family and a way of writing to its `Files`."""
    root, written = models / "diffusion_models", {}

    def files(family, way="plain"):
        if (family, way) not in written:
            path = root / "deep" / way / PurePath(FILES[family].model_name).name
            name = str(WRITERS[way](tiny.weights(DEEP[family]), path).relative_to(root))
            if settings := DEEP[family].settings:
                path.with_name("config.json").write_text(json.dumps(settings))
            written[family, way] = replace(FILES[family], architecture=DEEP[family], model_name=name)
        return written[family, way]

    yield files
    comfy.model_management.unload_all_models()
    shutil.rmtree(root / "deep")


@contextmanager
def budget_of(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(machine.BUDGET_VARIABLE, repr(size / 1e9))
        yield


def least_budget(run):
    """What the refusal of `run` names, rounded up."""
    with budget_of(1), pytest.raises(QwenBridgeError, match="needs about") as refusal:
        run()
    figure, unit = re.search(r"needs about ([\d.]+) ([MG])B", str(refusal.value)).groups()
    return round((float(figure) + 0.05) * {"M": 1e6, "G": 1e9}[unit])


def share_of_budget(run, budget):
    """MLX's peak over what the budget leaves beside the sampler's own tensors."""
    comfy.model_management.unload_all_models()
    gc.collect()
    outside, count = [0], Run.sampler_bytes
    limit, before = mx.set_cache_limit(0), mx.get_active_memory()
    with budget_of(budget), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "sampler_bytes", lambda own: outside.append(count(own)) or outside[-1])
        mx.reset_peak_memory()
        try:
            run()
        finally:
            mx.set_cache_limit(limit)
    return (mx.get_peak_memory() - before) / (budget - outside[-1])


def stream_all(monkeypatch):
    monkeypatch.setattr(Job, "plans", lambda job, plan: [job.all_streamed(plan)])


def with_references(family, prompts, count=1, side=32, batch=1):
    """Both conditionings with the same seeded references, as the stock nodes add them."""
    row, generator = FAMILIES[family], torch.Generator().manual_seed(side)
    if row.reference_rule is None or not count:
        return prompts[0], prompts[1]
    shape = (1, side, side, 3) if row.encoder is None else row.latent_shape(batch, side, side)
    references = {"reference_latents": [torch.rand(shape, generator=generator) for _ in range(count)]}
    references |= {"reference_latents_method": row.reference_method} if row.reference_method else {}
    return tuple(node_helpers.conditioning_set_values(each, references) for each in prompts[:2])


def prompts_for(files, words=2):
    """A positive and a negative of different lengths."""
    return calls.encode(calls.load(files).clip, "cat " * words, "blurry")
