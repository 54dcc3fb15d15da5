"""`qwenbridge check`: it passes here, catches faults that are planted in MLX, and gives nothing private away."""

import getpass
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import yaml
from comfy_server import REPOSITORY

from qwenbridge import FAMILIES
from qwenbridge.bridge import machine
from qwenbridge.checkpoints import source
from qwenbridge.checkpoints.architecture import by_block, under
from qwenbridge.checkpoints.formats import COMFYUI_FORMATS, Format
from qwenbridge.cli import main
from qwenbridge.engine import adapters, device
from qwenbridge.engine.formats import CODECS
from qwenbridge.models import open_checkpoint
from qwenbridge.selfcheck import disk, products, run
from qwenbridge.selfcheck.case import Case, Comparison, worst_error
from qwenbridge.selfcheck.table import public_message
from support import gguf_files, quantised, tiny
from support.machines import APPLE_SILICON, NO_MLX, steer
from support.sparse import zero_file

CASES = {case.title: case for cases in run.seeded_sections().values() for case in cases}


@pytest.fixture
def check(capsys, monkeypatch):
    """Runs the command, or only the seeded rows named in `only`."""
    monkeypatch.setattr(disk, "_TRIAL_CHUNKS", 1)

    def command(*arguments, only=()):
        if only:
            monkeypatch.setattr(run, "seeded_sections", lambda: {"Some": [CASES[title] for title in only]})
        return main(["check", *map(str, arguments)]), *capsys.readouterr()

    return command


def verdicts(table):
    return dict(re.findall(r"^  (\S.*?)  .* (ok|FAILED)$", table, re.MULTILINE))


def plant(monkeypatch, owner, name, spoil):
    """`spoil` gets the function's result and its arguments."""
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **options: spoil(real(*given, **options), *given))


def test_everything_passes_and_nothing_is_left_behind(check, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(machine, "chip", lambda: "Apple M1 Max")
    monkeypatch.setenv(machine.BUDGET_VARIABLE, "1.5")
    before = mx.default_device(), device._is_compiling(), mx.get_active_memory()
    status, table, errors = check()
    assert (status, errors) == (0, ""), table
    assert verdicts(table) == dict.fromkeys(CASES, "ok")
    assert re.match(r"Chip +Apple M1 Max.*MLX \d.*budget of 1.5 GB.*Disk +[\d.]+ GB/s", table, re.DOTALL)
    words = set(re.findall(r"[\w.-]+", table))
    assert not words & {getpass.getuser(), socket.gethostname()}
    assert not re.search(r"[/\\]", table.replace("GB/s", ""))
    assert (mx.default_device(), device._is_compiling()) == before[:2]
    assert mx.get_active_memory() < before[2] + 2**16  # a compiled function keeps its constants
    assert not list(tmp_path.iterdir())


def test_every_family_vae_and_format_has_a_row():
    assert CODECS.keys() <= CASES.keys()
    for family in FAMILIES.values():
        assert family.title in CASES
        assert any(title.startswith("VAE of") and family.title in title for title in CASES) == bool(family.vae_kind)


def test_a_format_that_cannot_be_made_up_fails(monkeypatch):
    monkeypatch.setitem(COMFYUI_FORMATS, "int3", Format("int3", 3, ("U8",), scales=("weight_steps",)))
    (case,) = (each for each in products.cases() if each.title == "int3")
    assert not any(cell.has_passed for cell in run.run_case(case, has_tf32=False).values())


def last_row_lost(y, *_):
    """As a kernel would that mishandles a tile which is not full."""
    return mx.concatenate([y[..., :-1, :], 0 * y[..., -1:, :]], axis=-2)


def in_16_bits(y, *_):
    return y if y.dtype == mx.float32 else y * 1.3


@pytest.mark.parametrize(
    ("owner", "name", "spoil", "title"),
    [
        (mx, "quantized_matmul", lambda y, *_: y * 1.05, "nvfp4"),
        (mx, "quantized_matmul", lambda y, x, *_: y * math.nan if len(x) == 1 else y, "Q4_K"),
        (mx, "quantize", lambda parts, *_: (parts[0], parts[1], 0 * parts[2]), "quantize=4bit"),
        (mx.fast, "scaled_dot_product_attention", last_row_lost, "attention, picture"),
        (mx.fast, "scaled_dot_product_attention", lambda y, q, k, v: y * (k.shape[2] < 4096), "attention, one token"),
        (mx.fast, "rms_norm", lambda y, x, *_: y * 1.05 if x.shape[-1] > 4096 else y, "norms"),
        (mx, "conv2d", last_row_lost, "convolutions"),
        (mx, "conv2d", lambda y, *_: y.astype(mx.bfloat16).astype(y.dtype), "convolution, Winograd"),
        (mx.fast, "rms_norm", in_16_bits, "text generation"),
        (mx.fast, "layer_norm", in_16_bits, "FLUX.2 klein"),
        (mx.fast, "rope", lambda y, x, *_: x, "RoPE, one token"),
        (
            adapters.LoadedBranch,
            "multiply",
            lambda y, branch, x: 0 * y if branch.kronecker else y,
            "LoRA and LoKr",
        ),
    ],
)
def test_a_planted_fault_fails_its_row(check, monkeypatch, owner, name, spoil, title):
    plant(monkeypatch, owner, name, spoil)
    monkeypatch.setitem(CASES, title, replace(CASES[title], precisions=CASES[title].precisions[:1]))  # the most lenient
    status, table, _ = check(only=[title])
    assert (status, verdicts(table)) == (1, {title: "FAILED"})
    assert "Error" not in table
    assert "1 of 1 FAILED" in table


def test_a_streamed_read_that_leaves_the_last_blocks_bytes_is_caught(check, monkeypatch):
    real, count = source.fill_uncached, iter(range(10**6))

    def sometimes_stale(target, *others):
        if len(target) < 2**16 or next(count) < 12:
            real(target, *others)

    monkeypatch.setattr(source, "fill_uncached", sometimes_stale)
    monkeypatch.setitem(CASES, "streaming", replace(CASES["streaming"], precisions=("bfloat16",)))
    assert verdicts(check(only=["streaming"])[1]) == {"streaming": "FAILED"}


def test_one_bad_row_or_number_among_thousands_shows():
    expected = np.random.default_rng(0).standard_normal((2051, 128), dtype=np.float32)
    found = expected.copy()
    found[-1] *= 1.1
    assert worst_error([expected, found], [expected, expected]) > CASES["nvfp4"].limit("bfloat16", has_tf32=False)
    found[5, 5] = math.inf
    assert math.isnan(worst_error([expected, found], [expected, expected]))


def test_a_device_that_rounds_float32_to_tf32_is_noticed_and_allowed_that_much(check, monkeypatch):
    def cut(x):
        return (mx.contiguous(x).view(mx.uint32) >> 13 << 13).view(mx.float32) if x.dtype == mx.float32 else x

    monkeypatch.setattr(mx.array, "__matmul__", lambda a, b: mx.matmul(cut(a), cut(b)))
    status, table, _ = check(only=["float32"])
    assert (status, "rounded to TF32" in table) == (0, True)
    monkeypatch.setattr(run, "rounds_to_tf32", lambda: False)
    assert check(only=["float32"])[0] == 1


def test_a_case_that_raises_is_a_failed_row_without_the_path(check, monkeypatch):
    def refuse(*_):
        raise RuntimeError("[metal::Device] Unable to load kernel from /Users/Jane Doe/My Models/a b.metallib\nmore")

    plant(monkeypatch, mx, "conv2d", refuse)
    status, table, _ = check(only=["convolutions", "norms"])
    assert (status, verdicts(table)) == (1, {"convolutions": "FAILED", "norms": "ok"})
    assert "\n    RuntimeError: [metal::Device] Unable to load kernel from (a path)\n" in table


def test_no_kind_of_message_keeps_a_name(tmp_path):
    file = tmp_path / "Jane Doe.gguf"
    for error in (OSError(5, "I/O error", str(file)), ValueError(f"{file.name} went"), KeyError(r"C:\Jane Doe\x")):
        assert not re.search("Jane|Doe", public_message(error, [file]))


def test_a_cancel_is_no_failed_row_and_restores_mlx(monkeypatch):
    def prepare(workspace):
        assert (mx.default_device(), device._is_compiling()) == (mx.cpu, False)
        raise KeyboardInterrupt

    before = mx.default_device(), device._is_compiling()
    with pytest.raises(KeyboardInterrupt):
        run.run_case(Case("cancelled", prepare), has_tf32=False)
    assert (mx.default_device(), device._is_compiling()) == before


def test_compiling_stays_off_for_whoever_turned_it_off():
    mx.disable_compile()
    try:
        run.run_case(Case("empty", lambda workspace: Comparison([], lambda precision: [])), has_tf32=False)
        assert not device._is_compiling()
    finally:
        mx.enable_compile()


def test_without_mlx_it_names_the_remedy(check, monkeypatch):
    steer(monkeypatch, APPLE_SILICON, NO_MLX)
    status, table, errors = check()
    assert (status, table) == (1, "")
    assert "pip install -U mlx" in errors


def test_it_needs_neither_comfyui_nor_torch(files, models, tmp_path):
    (tmp_path / "qwenbridge").symlink_to(REPOSITORY)
    script = (
        "import sys; sys.modules.update(torch=None, psutil=None); from qwenbridge.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "check", "--model", models / "vae" / files["z_image"].vae_name]
    assert "All 2 passed" in subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("family", FAMILIES)
def test_of_a_users_file_one_block_is_read_and_its_name_is_not_shown(check, files, models, reads, family):
    path = models / "diffusion_models" / files[family].model_name
    status, table, errors = check("--model", path)
    assert (status, errors) == (0, ""), table
    assert FAMILIES[family].title in table
    assert path.stem not in table
    assert "tiny" not in table
    ((_, names),) = by_block(reads).items()
    assert len(names) == len(reads)


def test_a_quantised_file_passes_in_strips_and_shows_a_fault(check, monkeypatch, tmp_path):
    monkeypatch.setattr(products, "STRIP_WEIGHTS", 2**14)
    path = tmp_path / "mixed.safetensors"
    quantised.save(tiny.weights(tiny.Z_IMAGE), path, ["int8_convrot", "nvfp4_awq", "fp8", "mxfp8", "w4a4"])
    status, table, _ = check("--model", path)
    assert status == 0, table
    assert "int8_tensorwise (rotated)" in table
    plant(monkeypatch, mx, "quantized_matmul", lambda y, *_: y * 1.05)
    assert check("--model", path)[0] == 1


def test_an_encoder_in_gguf(check, tmp_path):
    encoder = replace(tiny.QWEN3, decoder=replace(tiny.QWEN3.decoder, depth=2, vocabulary=8))
    tensors = tiny.weights(encoder)
    gguf_files.write_decoder(tmp_path / "text.gguf", encoder, tensors, gguf_files.in_turn(tensors, ["Q8_0", "Q4_0"]))
    status, table, _ = check("--model", tmp_path / "text.gguf")
    assert status == 0, table
    assert re.search(r"GGUF, with a Qwen3 text encoder.*q_proj 256 x 64 Q", table, re.DOTALL)


def test_each_part_of_an_all_in_one_file_in_shards(check, files, models, tmp_path):
    encoder = replace(tiny.QWEN3, decoder=replace(tiny.QWEN3.decoder, depth=1, vocabulary=8))
    parts = {
        "model.diffusion_model": tiny.QWEN_IMAGE_21,
        "text_encoders.qwen3_4b.transformer": encoder,
        "vae": open_checkpoint(models / "vae" / files["qwen_image_21"].vae_name).architecture,
    }
    for number, (prefix, architecture) in enumerate(parts.items(), 1):
        path = tiny.save(under(prefix, tiny.weights(architecture)), tmp_path / f"all-0000{number}-of-00003.safetensors")
    status, table, _ = check("--model", path)
    assert status == 0, table
    assert re.findall(r"^(\w.*?) +bfloat16", table, re.MULTILINE) == ["Diffusion model", "Text encoder", "VAE"]


def test_a_file_of_zeros_or_with_nan_fails(check, tmp_path):
    zero_file(tiny.QWEN_IMAGE_21.shapes(), tmp_path / "empty.safetensors")
    status, table, _ = check("--model", tmp_path / "empty.safetensors")
    assert (status, "a download that is not finished" in table) == (1, True)
    tensors = tiny.weights(tiny.QWEN_IMAGE_21)
    tensors["transformer_blocks.0.attn.norm_q.weight"][3] = math.nan
    status, table, _ = check("--model", tiny.save(tensors, tmp_path / "nan.safetensors"))
    assert (status, re.findall(r"^  (.*?) +NaN .*FAILED", table, re.MULTILINE)) == (1, ["norms and biases"])


def test_a_file_that_goes_during_the_check_is_not_named(tmp_path):
    path, lines = tiny.save(tiny.weights(tiny.QWEN_IMAGE_21), tmp_path / "Jane Doe.safetensors"), []
    assert not run.run_check(path, lambda line: (lines.append(line), os.truncate(path, 0)))
    assert "Not measured. QwenBridgeError: the file has changed or gone" in "\n".join(lines)
    assert "Jane" not in "\n".join(lines)


def test_a_bad_file_gives_the_usual_error(check, tmp_path):
    (tmp_path / "page.safetensors").write_text("<!DOCTYPE html><html></html>")
    zero_file(
        {"decoder.conv_in.weight": (8, 4, 3, 3), "decoder.conv_out.weight": (3, 8, 3, 3)}
        | {"decoder.norm_out.weight": (8,)},
        tmp_path / "other.safetensors",
    )
    for name, cause in (("page", "is a web page"), ("absent", "No such file"), ("other", "MLX does not run it")):
        status, table, errors = check("--model", tmp_path / f"{name}.safetensors")
        assert (status, table) == (1, "")
        assert cause in errors


def test_the_bug_report_asks_for_the_table_and_the_mac_job_makes_it():
    form = yaml.safe_load((REPOSITORY / ".github" / "ISSUE_TEMPLATE" / "bug_report.yml").read_text("utf-8"))
    required = [field["attributes"]["description"] for field in form["body"] if "validations" in field]
    assert any("`qwenbridge check`" in text for text in required)
    steps = yaml.safe_load((REPOSITORY / ".github" / "workflows" / "test.yml").read_text("utf-8"))["jobs"]["test"][
        "steps"
    ]
    assert any('qwenbridge" check' in step.get("run", "") and "macOS" in step["if"] for step in steps)
