"""`qwenbridge quantize`, and the format that it writes."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from qwenbridge import QwenBridgeError
from qwenbridge.checkpoints.memory import Plan, weight_bytes
from qwenbridge.checkpoints.qwen import Decoder, TextEncoder, Tower
from qwenbridge.cli import main
from qwenbridge.engine import quantizer
from qwenbridge.engine.runtime import to_numpy
from qwenbridge.models import open_checkpoint, open_file
from support import calls, gguf_files, quantised, tiny
from support.compare import relative_error
from support.engine import DENOISERS, noise, open_weights, step

FROZEN = Path(__file__).parent.parent / "frozen" / "quantized-1"
TOWER = Tower(width=32, mlp_width=32, depth=2, heads=2, positions=4, deepstack_blocks=(1,))
ENCODER = TextEncoder(Decoder(256, 256, 2, heads=1, key_heads=1, vocabulary=8, theta=3e6, eps=2**-20), TOWER)


@pytest.fixture
def quantize(capsys):
    """Returns the status and all that was printed."""

    def run(path, bits=4, output=None):
        status = main(["quantize", str(path), "--bits", str(bits), *(["--output", str(output)] if output else [])])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def original(tmp_path):
    return tiny.save(tiny.weights(tiny.Z_IMAGE), tmp_path / "z_image_turbo_bf16.safetensors")


def same_layers(path, output, bits):
    """Whether every tensor is what quantising on load makes of it, to the bit."""
    on_load, saved = open_weights(path, "bfloat16", f"{bits}bit"), open_weights(output, "bfloat16")
    assert (saved.checkpoint.architecture, saved.checkpoint.unused) == (on_load.checkpoint.architecture, ())

    def result(weights, name, shape):
        if len(shape) != 2 or not name.endswith(".weight"):
            return to_numpy(weights.tensor(name))
        return to_numpy(weights.linear(name.removesuffix(".weight"))(weights.runtime.array(noise(2, shape[1]))))

    shapes = saved.checkpoint.architecture.shapes().items()
    return all(np.array_equal(result(on_load, *each), result(saved, *each)) for each in shapes)


@pytest.mark.parametrize("bits", [4, 6, 8])
@pytest.mark.parametrize("family", DENOISERS)
def test_the_file_gives_what_quantising_on_load_gives(tmp_path, quantize, family, bits):
    architecture, build = DENOISERS[family]
    path = tiny.save(tiny.weights(architecture), tmp_path / "model.safetensors")
    status, printed = quantize(path, bits)
    output = tmp_path / f"model_mlx_{bits}bit.safetensors"
    assert (status, sorted(tmp_path.iterdir())) == (0, [path, output])
    assert all(text in printed for text in ("100% of", f"Wrote {output}"))
    assert printed.count("% of") > 10
    on_load, saved = open_weights(path, "bfloat16", f"{bits}bit"), open_weights(output, "bfloat16")
    assert np.array_equal(step(family, build(on_load)), step(family, build(saved)))
    assert weight_bytes(saved.checkpoint, Plan()) == weight_bytes(on_load.checkpoint, on_load.plan)


@pytest.mark.parametrize("record", ["marker", "metadata"])
def test_from_comfyuis_formats_with_a_config_that_can_then_go(tmp_path, quantize, record):
    path, output = tmp_path / "encoder.safetensors", tmp_path / "elsewhere" / "small.safetensors"
    quantised.save(tiny.weights(ENCODER), path, list(quantised.FORMATS), record)
    (tmp_path / "config.json").write_text(json.dumps(ENCODER.settings))
    output.parent.mkdir()
    assert "loses precision a second time" in quantize(path, 4, output)[1]
    assert same_layers(path, output, 4)
    assert open_checkpoint(output).architecture == ENCODER
    assert "mlx_4bit (rotated)" in open_checkpoint(output).formats()


def test_from_gguf_with_its_tower_and_again_from_its_own_file(tmp_path, quantize):
    path, tensors = tmp_path / "encoder.gguf", tiny.weights(ENCODER)
    gguf_files.write_decoder(path, ENCODER, tensors, types := gguf_files.in_turn(tensors))
    gguf_files.write_tower(tmp_path / "mmproj.gguf", ENCODER, tensors, types)
    for bits in (6, 4):
        output = tmp_path / f"{bits}_bits.safetensors"
        assert quantize(path, bits, output)[0] == 0
        assert same_layers(path, output, bits)
        path = output
    assert {"Q4_K", "Q2_K", "mlx_4bit"} <= {*open_checkpoint(output).formats()}


def test_an_all_in_one_file_keeps_its_parts(tmp_path, models, files, quantize):
    parts = {
        "model.diffusion_model.": tiny.weights(tiny.Z_IMAGE),
        "text_encoders.qwen3_4b.transformer.": tiny.weights(replace(ENCODER, tower=None)),
        "vae.": load_file(models / "vae" / files["z_image"].vae_name),
    }
    tensors = {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}
    quantize(tiny.save(tensors, tmp_path / "all.safetensors"), 8)
    found = open_file(tmp_path / "all_mlx_8bit.safetensors")
    assert {role: "mlx_8bit" in each.formats() for role, each in found.items()} == {
        "diffusion model": True,
        "text encoder": True,
        "VAE": False,
    }


def test_other_readers_take_it_for_safetensors(quantize, original):
    quantize(original, 6, output := original.with_name("small.safetensors"))
    ours, theirs = open_checkpoint(output).source.tensors, load_file(output)
    assert all(tensor.offset % tensor.storage_type.itemsize == 0 for tensor in ours.values())
    assert {name: bytes(each.read()) for name, each in ours.items()} == {
        name: each.view(torch.uint8).numpy().tobytes() for name, each in theirs.items()
    }
    with safe_open(output, "pt") as file:
        recipe = json.loads(file.metadata()["qwenbridge.quantize"])
    assert recipe == {"bits": 6, "group_size": 64, "original": original.name}


def test_the_loader_reads_it_as_stored_and_knows_its_recipe_under_any_name(models, files, quantize, original):
    quantize(original, 4, output := models / "diffusion_models" / "tiny" / "mine.safetensors")
    changes = {"model_name": "tiny/mine.safetensors", "quantize": "auto"}
    assert "mine.safetensors: as stored (" in calls.shown(calls.load, files["z_image"], **changes)
    model, clip, _ = calls.load(files["z_image"], **changes)
    assert "chose z_image_turbo" in calls.shown(calls.sample, model, calls.encode(clip), steps=1)
    with pytest.raises(QwenBridgeError, match=r"holds mlx_4bit numbers, which torch cannot use. Set engine to mlx"):
        calls.load(files["z_image"], "torch", **changes)
    output.unlink()


def test_it_holds_about_one_tensor(tmp_path, quantize):
    deep = replace(tiny.Z_IMAGE, depth=12)
    path = tiny.save(tiny.weights(deep), tmp_path / "deep.safetensors")
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    quantize(path)
    largest = 4 * max(map(np.prod, deep.shapes().values()))
    assert mx.get_peak_memory() - before < 2.5 * largest < path.stat().st_size / 10


def test_it_never_overwrites(monkeypatch, quantize, original):
    content, late = original.read_bytes(), original.with_name("late.safetensors")
    status, printed = quantize(original, 4, original)
    assert (status, original.read_bytes()) == (1, content)
    assert "is already there" in printed
    monkeypatch.setattr(quantizer, "release_cache", lambda: late.write_text("made meanwhile"))
    assert quantize(original, 4, late)[0] == 1
    assert (late.read_text(), sorted(original.parent.iterdir())) == ("made meanwhile", [late, original])


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (OSError("No space left on device"), 1)])
def test_a_run_that_is_stopped_leaves_nothing(monkeypatch, quantize, original, failure, status):
    calls_left = iter(range(5))

    def fail_late():
        if next(calls_left, None) is None:
            raise failure

    monkeypatch.setattr(quantizer, "release_cache", fail_late)
    assert (quantize(original)[0], list(original.parent.iterdir())) == (status, [original])


def test_what_cannot_work_is_refused_before_anything_is_written(monkeypatch, quantize, original):
    quantize(original, 4, small := original.with_name("small.safetensors"))
    for path, output, message in (
        (small, None, "no blocks with matrices of more than 4 bits"),
        (original, original.with_name("new.gguf"), "ends in .safetensors"),
        (original, original.with_name("new-00001-of-00002.safetensors"), "is no shard's"),
        (original, original.parent / "absent" / "new.safetensors", "absent"),
    ):
        status, printed = quantize(path, 4, output)
        assert (status, message in printed) == (1, True)
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1000))
    assert "Make room" in quantize(original)[1]
    assert sorted(original.parent.iterdir()) == [small, original]


@pytest.mark.parametrize("name", ["from_gguf", "from_int8"])
def test_the_frozen_samples_still_give_their_numbers(name):
    weights, expected = open_weights(FROZEN / f"{name}.safetensors"), load_file(FROZEN / "expected.safetensors")
    encoder = weights.checkpoint.architecture
    assert (encoder.kind, encoder.decoder.theta) == {"from_gguf": ("Qwen3-VL", 3e6), "from_int8": ("Qwen3", 1e6)}[name]
    for tensor, shape in encoder.shapes().items():
        product = to_numpy(weights.tensor(tensor)) @ np.cos(np.arange(shape[-1]))
        assert relative_error(product, expected[f"{name}.{tensor}"]) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qwenbridge.format": "2"}, "written by a newer QwenBridge, in its format 2. Update"),
        ({"qwenbridge.config": "["}, "damaged metadata"),
        ({"qwenbridge.block_types": '{"model.embed_tokens.weight": ["Q8_0", [8, 32]]}'}, "damaged metadata"),
        ({"qwenbridge.block_types": '{"model.embed_tokens.weight": ["Q9", [8, 68]]}'}, "damaged metadata"),
    ],
)
def test_a_later_version_or_damaged_metadata_is_refused(tmp_path, changes, message):
    metadata = {**open_checkpoint(FROZEN / "from_gguf.safetensors").source.metadata, **changes}
    path = tiny.save(load_file(FROZEN / "from_gguf.safetensors"), tmp_path / "changed.safetensors", metadata=metadata)
    with pytest.raises(QwenBridgeError, match=message):
        open_checkpoint(path)
