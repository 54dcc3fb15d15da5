"""Model files as users really have them: parts, unfinished downloads, replaced files, and what lies beside them."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import diffusers
import folder_paths
import numpy as np
import pytest
import torch
from comfy_server import REPOSITORY
from safetensors.torch import load_file

from qwenbridge import FAMILIES, QwenBridgeError, demo
from qwenbridge.bridge import machine
from qwenbridge.checkpoints.qwen import QWEN3_THETA, Decoder, TextEncoder
from qwenbridge.cli import main
from qwenbridge.loading import loaders
from qwenbridge.models import open_checkpoint
from qwenbridge.models.z_image.tensors import ZImage
from support import calls, oracles, tiny
from support.compare import relative_error
from support.files import FILES, encode, sample
from support.graph import Graph
from support.sparse import shapes_of, zero_file

FOLDERS = {"model_name": "diffusion_models", "text_encoder_name": "text_encoders", "vae_name": "vae"}
EVERY_FILE = [(family, name) for family, files in FILES.items() for name in FOLDERS if getattr(files, name) != "none"]
each_engine = pytest.mark.parametrize("engine", ["mlx", "torch"])


@pytest.fixture(scope="module")
def shards(models, files):
    """As transformers writes them. Only the first has arrived, and it ends after a whole layer."""
    model, folder = (
        oracles.transformers_qwen3(tiny.QWEN3, tiny.weights(tiny.QWEN3)),
        models / "text_encoders" / "shards",
    )
    first = (model.model.embed_tokens, *model.model.layers[:12])
    model.save_pretrained(folder, max_shard_size=sum(each.nbytes for part in first for each in part.parameters()))
    path = min(folder.glob("*.safetensors"))
    shutil.copy(path, folder / "renamed.safetensors")
    max(folder.glob("model-*.safetensors")).unlink()
    assert open_checkpoint(folder / "renamed.safetensors").architecture.decoder.depth == 12
    return f"shards/{path.name}", "shards/renamed.safetensors"


@each_engine
def test_a_shard_of_an_encoder_is_never_taken_for_the_whole(files, shards, engine):
    for name, message in zip(
        shards,
        ("is one of 2 shards.*lacks model-00002-of-00002", "ends after layer 12 with no final norm"),
        strict=True,
    ):
        with pytest.raises(QwenBridgeError, match=message):
            calls.load(files["z_image"], engine, text_encoder_name=name)


def test_a_model_with_fewer_blocks_than_the_released_one_is_doubted(models):
    def shown(architecture):
        path = zero_file(architecture.shapes(), models / "diffusion_models" / "shallow.safetensors")
        return calls.shown(loaders.load_model, path.name, "mlx")

    assert "has 16 blocks, and the released model has 34" in shown(ZImage(depth=12))
    assert "blocks" not in shown(ZImage()).replace("noise_refiner", "")


def test_a_released_encoder_needs_no_final_norm(models):
    path = zero_file(
        TextEncoder(Decoder(2560, 9728), has_final_norm=False).shapes(), models / "text_encoders" / "bare.sft"
    )
    assert loaders.load_text_encoder(path.name, FAMILIES["z_image"], "mlx").cond_stage_model.checkpoint.path == path


@pytest.mark.parametrize(("family", "name"), EVERY_FILE)
def test_a_download_whose_end_is_still_zeros_is_named(models, files, family, name):
    whole = (models / FOLDERS[name] / getattr(files[family], name)).read_bytes()
    path = models / FOLDERS[name] / "downloading.safetensors"
    path.write_bytes(whole[: len(whole) * 9 // 10].ljust(len(whole), b"\0"))
    assert "downloading.safetensors has only zeros" in calls.shown(calls.load, files[family], **{name: path.name})
    assert "zeros" not in calls.shown(calls.load, files[family])


@each_engine
def test_a_hole_in_the_middle_is_named_too(models, files, engine):
    content = bytearray((models / "diffusion_models" / files["z_image"].model_name).read_bytes())
    content[len(content) // 2 : len(content) * 7 // 10] = bytes(len(content) * 7 // 10 - len(content) // 2)
    (models / "diffusion_models" / "holed.safetensors").write_bytes(content)
    assert "holed.safetensors has only zeros" in calls.shown(loaders.load_model, "holed.safetensors", engine)
    assert "zeros" not in calls.shown(loaders.load_model, demo.NAME, engine)


def test_a_name_that_arrives_by_a_link_follows_its_file_and_its_config(server, models, files):
    path = models / "checkpoints" / "linked" / "hidream_o1_image.safetensors"
    graph = Graph(server)
    name = graph.add("ComfySwitchNode", switch=True, on_true=f"linked/{path.name}", on_false="")
    loader = graph.add("QwenBridgeLoader", **files["hidream_o1"].loader_inputs(model_name=name[0]))
    latent = sample(graph, loader[0], encode(graph, loader[1]), steps=1)[0]
    results = []
    for seed in (0, 1):
        tiny.save(tiny.weights(tiny.HIDREAM_O1, seed), path)
        results.append(graph.result(latent))
    path.with_name("config.json").write_text('{"model_type": "qwen3_vl", "text_config": {"rope_theta": 10}}')
    results.append(graph.result(latent))
    assert min(map(relative_error, results, results[1:])) > 1e-3


def test_the_demo_runs_again_after_the_temp_folder_is_cleared(server):
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **FILES["hidream_o1"].loader_inputs(model_name=demo.NAME))
    for prompt in ("a red circle on blue", "a white square on black"):
        graph.workflow = {loader.id: graph.workflow[loader.id]}
        assert graph.result(sample(graph, loader[0], encode(graph, loader[1], prompt), steps=1)[0]).any()
        demo.path_in(server.base / "temp").unlink()


def test_a_temp_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(folder_paths, "temp_directory", str(tmp_path / "file" / "temp"))
    with pytest.raises(QwenBridgeError, match=r"The demo needs \d+ MB in .*temp, and cannot write there.*--temp-dir"):
        loaders.load(demo.NAME)


def beside(tmp_path, architecture, config):
    (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config), "utf-8-sig")
    return open_checkpoint(zero_file(architecture.shapes(), tmp_path / "model.safetensors")).architecture


@pytest.mark.parametrize("architecture", [tiny.Z_IMAGE, tiny.FLUX2_KLEIN, tiny.QWEN_IMAGE_21, tiny.QWEN3])
def test_a_config_does_not_matter_to_a_model_that_uses_none(tmp_path, architecture):
    assert beside(tmp_path, architecture, "") == architecture


def test_a_configs_quoted_numbers_count_and_null_is_the_default(tmp_path):
    rope = {"rope_theta": "1e4", "mrope_section": ["16", 24.0, 24]}
    text = {"hidden_size": "64", "rms_norm_eps": None, "rope_parameters": None, "rope_scaling": rope}
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": {"hidden_size": 64.0, "num_heads": "2"}}
    found = beside(tmp_path, tiny.QWEN3_VL, config)
    assert found.decoder == replace(tiny.QWEN3_VL.decoder, theta=1e4, rope_sections=(16, 24, 24))
    assert found.tower == replace(tiny.TOWER, heads=2)


@pytest.mark.parametrize("value", [float("nan"), -1, "many", True, [1], {"a": 1}])
@pytest.mark.parametrize(
    ("section", "name"),
    [
        *(("text_config", name) for name in ("hidden_size", "rms_norm_eps", "rope_theta", "mrope_section")),
        *(("vision_config", name) for name in ("num_heads", "deepstack_visual_indexes")),
    ],
)
def test_any_other_value_in_a_config_is_named(tmp_path, section, name, value):
    with pytest.raises(QwenBridgeError, match=f"In the config.json beside model.safetensors, {name} is"):
        beside(tmp_path, tiny.HIDREAM_O1, {"model_type": "qwen3_vl", section: {name: value}})


@each_engine
def test_klein_reads_a_qwen3_vl_file_as_comfyui_does_without_its_tower(models, files, engine):
    tower = tiny.weights(replace(tiny.QWEN3, tower=tiny.TOWER))
    tiny.save(tower | tiny.weights(tiny.QWEN3), models / "text_encoders" / "with_tower.safetensors")
    changes = {"text_encoder_name": "with_tower.safetensors"}
    assert "its vision tower is not used" in calls.shown(calls.load, files["flux2_klein"], engine, **changes)
    assert tiny.QWEN3.decoder.theta == QWEN3_THETA
    plain, towered = (calls.encode(calls.load(files["flux2_klein"], engine, **each).clip) for each in ({}, changes))
    assert torch.equal(plain.positive[0][0], towered.positive[0][0])


@pytest.mark.parametrize("family", ["z_image", "qwen_image_21"])
def test_the_older_qwen_vae_in_diffusers_layout_is_named(models, files, family):
    with torch.device("meta"):
        path = zero_file(shapes_of(diffusers.AutoencoderKLQwenImage()), models / "vae" / "related.safetensors")
    message = f"related.safetensors is the VAE of Krea 2 and Qwen-Image.*choose {FAMILIES[family].official_vae}"
    with pytest.raises(QwenBridgeError, match=message):
        calls.load(files[family], vae_name=path.name)


def test_a_flux_vae_that_comfyui_cannot_fill_is_named(models, files):
    tensors = load_file(models / "vae" / files["z_image"].vae_name)
    tiny.save(tensors | {"decoder.conv_out.bias": torch.ones(5)}, models / "vae" / "odd.safetensors")
    with pytest.raises(QwenBridgeError, match=r"cannot build a VAE from odd.safetensors .*Use ae.safetensors"):
        loaders.load_vae("odd.safetensors")
    tiny.save({name: tensors[name] for name in tensors if "mid_block" not in name}, models / "vae" / "odd.safetensors")
    assert "tensors, so pictures may be wrong" in calls.shown(loaders.load_vae, "odd.safetensors")


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("qwen_image_21", "Or keep the file, and set family to z_image or flux2_klein"),
        ("hidream_o1", "use QwenBridge Loader's, .* set family to that one: z_image, "),
    ],
)
def test_the_text_encoder_loader_names_the_family_that_fits(files, family, message):
    with pytest.raises(QwenBridgeError, match=message):
        loaders.load_text_encoder(files["z_image"].text_encoder_name, FAMILIES[family], "mlx")


@pytest.mark.parametrize("text", ["16384", "1e300"])
def test_more_memory_than_the_machine_has_is_refused(monkeypatch, text):
    monkeypatch.setenv(machine.BUDGET_VARIABLE, text)
    with pytest.raises(QwenBridgeError, match=f"is '{text}', more than this machine has"):
        machine.memory_budget()


def test_describe_gives_a_flux_vaes_size(capsys, models, files):
    path = models / "vae" / files["z_image"].vae_name
    assert main(["describe", str(path)]) == 0
    printed = capsys.readouterr().out
    assert f"safetensors: {np.floor(path.stat().st_size / 1e6):.0f}." in printed
    assert "computes in float32" in printed and "quantize" not in printed


def test_tokens_prints_on_a_console_without_the_prompts_characters(tmp_path):
    (tmp_path / "qwenbridge").symlink_to(REPOSITORY)
    command = [sys.executable, "-c", "from qwenbridge.cli import main; exit(main(['tokens', '\\u732b']))"]
    result = subprocess.run(command, cwd=tmp_path, env={"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert rb"'\u732b'" in result.stdout
