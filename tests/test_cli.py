import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from comfy_server import REPOSITORY
from safetensors.torch import save_file

from qwenbridge import demo
from qwenbridge.checkpoints.architecture import under
from qwenbridge.cli import main
from qwenbridge.models import open_checkpoint
from support import gguf_files, tiny
from support.sparse import zero_file

DATA = Path(__file__).parent / "data"


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def test_tokens_prints_one_id_a_line_and_keeps_characters_whole(command):
    status, out, _ = command("tokens", "Swift 社区", "--family", "z_image", "--raw")
    assert status == 0
    assert out.splitlines() == [
        " 55336  'Swift'",
        " 76952  ''",
        "   122  ' 社'",
        " 23836  '区'",
        "4 tokens for Z-Image",
    ]


def test_tokens_uses_hidream_o1s_template_by_default(command):
    lines = command("tokens", "a")[1].splitlines()
    assert (lines[0], lines[-2]) == ("151644  '<|im_start|>'", "151673  '<|tms_token|>'")


def test_tokens_passes_on_notices_and_refusals(command):
    status, _, error = command("tokens", "a " * 600, "--family", "z_image")
    assert status == 0
    assert "more than the 512" in error
    status, out, error = command("tokens", "a " * 9000)
    assert (status, out) == (1, "")
    assert "8,192" in error


def test_describe_names_the_family_and_formats(command, tmp_path):
    status, out, _ = command("describe", demo.expand(tmp_path))
    assert status == 0
    assert "is a HiDream-O1 model" in out
    assert "x float32" in out


def test_describe_counts_the_memory_of_a_real_size_model(command, tmp_path):
    import comfy.ops
    from comfy.ldm.hidream_o1.model import HiDreamO1Transformer

    model = HiDreamO1Transformer(device="meta", dtype=torch.bfloat16, operations=comfy.ops.disable_weight_init)
    header, end = {}, 0
    for key, weight in model.state_dict().items():
        header[f"model.{key}"] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end + weight.nbytes]}
        end += weight.nbytes
    text = json.dumps(header).encode()
    with (tmp_path / "full.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)  # sparse

    out = " ".join(command("describe", tmp_path / "full.safetensors")[1].split())
    layers = sum(weight.numel() for weight in model.language_model.layers.parameters())
    around = (model.t_embedder1, model.x_embedder, model.final_layer2)
    others = sum(weight.nbytes for module in around for weight in module.parameters())
    assert f"quantize=none {(layers * 2 + others) / 1e9:.1f} GB" in out
    assert f"quantize=4bit {(layers * 4.5 / 8 + others) / 1e9:.1f} GB" in out
    assert "2048 x 2048" in out


def test_describe_knows_gguf_with_its_tower_and_the_file_that_quantize_makes_of_it(command, tmp_path):
    encoder = replace(tiny.QWEN3_VL, decoder=replace(tiny.QWEN3_VL.decoder, vocabulary=8))
    tensors = tiny.weights(encoder)
    gguf_files.write_decoder(tmp_path / "vl.gguf", encoder, tensors, gguf_files.in_turn(tensors, ["Q8_0"]))
    gguf_files.write_tower(tmp_path / "mmproj.gguf", encoder, tensors, {})
    out = command("describe", tmp_path / "vl.gguf")[1]
    assert re.search(r"is a Qwen3-VL text encoder.*\nStored as GGUF: .* in vl.gguf, mmproj.gguf\n.* 30 x Q8_0", out)
    command("quantize", tmp_path / "vl.gguf", "--bits", 4)
    out = command("describe", tmp_path / "vl_mlx_4bit.safetensors")[1]
    assert re.search(r"is a Qwen3-VL text encoder.*\nStored as QwenBridge's format 1: .*\n.* 28 x mlx_4bit", out)


def test_describe_lists_shards_and_each_part_of_an_all_in_one_file(command, models, files, tmp_path):
    parts = {
        "model.diffusion_model": tiny.Z_IMAGE.shapes(),
        "text_encoders.qwen3_4b.transformer": tiny.QWEN3.shapes(),
        "vae": open_checkpoint(models / "vae" / files["z_image"].vae_name).architecture.shapes(),
    }
    names = [f"all-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    for name, (prefix, shapes) in zip(names, parts.items(), strict=True):
        zero_file(under(prefix, shapes), tmp_path / name)
    out = command("describe", tmp_path / names[1])[1]
    assert f" in {', '.join(names)}\n" in out
    assert re.search(r"is a Z-Image model.*also holds a Qwen3 text encoder.*also holds a VAE with 16", out, re.DOTALL)


def test_describe_says_what_is_wrong_with_a_file(command, tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "other.safetensors")
    (tmp_path / "page.safetensors").write_text("<!DOCTYPE html><html></html>")
    for name in ("other.safetensors", "page.safetensors", "absent.safetensors"):
        status, _, error = command("describe", tmp_path / name)
        assert status == 1
        assert name in error
    assert "is a folder. Give the model's file in it" in command("describe", tmp_path)[2]


def test_link_replaces_an_earlier_link(command, tmp_path):
    custom_nodes = tmp_path / "custom_nodes"
    custom_nodes.mkdir()
    (custom_nodes / "qwenbridge").symlink_to(tmp_path / "an environment that is gone")
    assert [command("link", tmp_path)[0] for _ in range(2)] == [0, 0]
    assert [path.resolve() for path in custom_nodes.iterdir()] == [REPOSITORY]


@pytest.mark.parametrize("name", ["ComfyUI-QwenBridge", "qwenbridge", "ComfyUI-QwenBridge-main"])
def test_link_leaves_an_installed_copy_alone(command, tmp_path, name):
    installed = tmp_path / "custom_nodes" / name
    shutil.copytree(REPOSITORY / "web", installed / "web")
    status, _, error = command("link", tmp_path)
    assert status == 1
    assert str(installed) in error
    assert list(installed.parent.iterdir()) == [installed]


def test_link_refuses_a_folder_that_is_no_comfyui(command, tmp_path):
    status, _, error = command("link", tmp_path)
    assert status == 1
    assert "has no custom_nodes" in error
    assert not list(tmp_path.iterdir())
