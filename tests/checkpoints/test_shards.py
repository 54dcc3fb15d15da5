"""Models in several files, and how the loaders list them."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError
from qwenbridge.checkpoints.containers import checkpoint_stamp
from qwenbridge.loading.folders import LORAS, MODELS, TEXT_ENCODERS
from qwenbridge.models import open_checkpoint
from support import gguf_files, tiny
from support.sparse import zero_file

SHAPES = tiny.QWEN_IMAGE_21.shapes()
NUMBERED = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
MFLUX = [f"{number}.safetensors" for number in range(3)]
INDEX = "model.safetensors.index.json"


def write(folder, names, index=True, places=None):
    """Returns the index's map. By default the tensors take turns, so that no layer is in one file."""
    folder.mkdir(parents=True, exist_ok=True)
    table = {name: names[place % len(names)] for name, place in zip(SHAPES, places or range(999), strict=False)}
    for file in names:
        zero_file({name: shape for name, shape in SHAPES.items() if table[name] == file}, folder / file)
    if index:
        (folder / INDEX).write_text(json.dumps({"weight_map": table}))
    return table


@given(st.lists(st.integers(0, 2), min_size=len(SHAPES), max_size=len(SHAPES)), st.sampled_from(NUMBERED))
def test_any_shard_opens_the_whole_however_the_tensors_are_spread(tmp_path_factory, places, chosen):
    folder = tmp_path_factory.mktemp("shards")
    table = write(folder, NUMBERED, places=places)
    checkpoint = open_checkpoint(folder / chosen)
    assert checkpoint.architecture == tiny.QWEN_IMAGE_21
    assert {name: parts[0].parts["weight"].path.name for name, parts in checkpoint.tensors.items()} == table


@pytest.mark.parametrize(("names", "index"), [(NUMBERED, True), (NUMBERED, False), (MFLUX, True)])
def test_a_missing_shard_is_named_and_each_one_counts_for_a_reload(tmp_path, names, index):
    write(tmp_path, names, index)
    stamp = checkpoint_stamp(tmp_path / names[0])
    (tmp_path / names[1]).unlink()
    assert checkpoint_stamp(tmp_path / names[0]) != stamp
    with pytest.raises(QwenBridgeError, match=f"one of 3 shards, and its folder lacks {names[1]}. Download"):
        open_checkpoint(tmp_path / names[0])


@pytest.mark.parametrize(
    "outside", ["../x.safetensors", "..\\x.safetensors", "sub/x.safetensors", "C:x", "..", "ABSOLUTE"]
)
def test_an_index_cannot_point_outside_its_folder(tmp_path, outside):
    table = write(tmp_path / "model", NUMBERED)
    (tmp_path / "model" / NUMBERED[2]).rename(tmp_path / "x.safetensors")
    outside = outside.replace("ABSOLUTE", str(tmp_path / "x.safetensors"))
    moved = {name: outside if file == NUMBERED[2] else file for name, file in table.items()}
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": moved}))
    with pytest.raises(QwenBridgeError, match=f"{INDEX} names .*, which is not in its folder"):
        open_checkpoint(tmp_path / "model" / NUMBERED[0])


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"weight_map": [1]}', '{"weight_map": {"a": 1}}', "<html>"])
def test_a_damaged_index_is_named(tmp_path, text):
    write(tmp_path, NUMBERED)
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(QwenBridgeError, match=f"{INDEX}, beside {NUMBERED[0]}, is damaged"):
        open_checkpoint(tmp_path / NUMBERED[0])


def test_the_index_of_another_model_is_passed_over(tmp_path):
    write(tmp_path, NUMBERED)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "model-00001-of-00004.safetensors"}}))
    assert open_checkpoint(tmp_path / NUMBERED[0]).architecture == tiny.QWEN_IMAGE_21


def test_shards_of_two_models_are_not_mixed(tmp_path):
    write(tmp_path, NUMBERED)
    shutil.copy(tmp_path / NUMBERED[0], tmp_path / NUMBERED[1])
    with pytest.raises(QwenBridgeError, match=r"both hold .*not shards of one model"):
        open_checkpoint(tmp_path / NUMBERED[0])


def test_gguf_in_shards(tmp_path):
    tensors = list(tiny.weights(tiny.QWEN_IMAGE_21).items())
    for number in (1, 2):
        gguf_files.write(tmp_path / f"model-Q8_0-0000{number}-of-00002.gguf", dict(tensors[number - 1 :: 2]), {})
    assert open_checkpoint(tmp_path / "model-Q8_0-00002-of-00002.gguf").architecture == tiny.QWEN_IMAGE_21


@pytest.mark.parametrize(("folders", "kind"), [(MODELS, "diffusion_models"), (TEXT_ENCODERS, "text_encoders")])
def test_each_model_is_listed_once_and_a_saved_workflow_may_name_any_shard(models, folders, kind):
    root = models / kind / "listed"
    write(root / "a", NUMBERED)
    write(root / "b", MFLUX)
    write(root / "numbers", MFLUX, index=False)
    write(root / "unfinished", NUMBERED[1:])
    for part in ("transformer", "text_encoder", "vae"):
        write(root / "whole" / part, MFLUX)
    parts = ["transformer"] if folders is MODELS else ["text_encoder", "transformer", "vae"]
    listed = [name.removeprefix("listed/") for name in folders.names() if name.startswith("listed/")]
    assert listed == [
        f"a/{NUMBERED[0]}",
        f"b/{MFLUX[0]}",
        *(f"numbers/{name}" for name in MFLUX),
        f"unfinished/{NUMBERED[1]}",
        *(f"whole/{part}/{MFLUX[0]}" for part in parts),
    ]
    assert folders.path(f"listed/a/{NUMBERED[2]}") == root / "a" / NUMBERED[2]
    shutil.rmtree(root)


@pytest.mark.parametrize("name", ["epoch_{}_of_10", "step-{}000-of-9000"])
def test_a_trainers_numbered_files_are_each_whole(models, name):
    paths = [models / "loras" / f"{name.format(number)}.safetensors" for number in (1, 2)]
    for path in paths:
        zero_file(SHAPES, path)
    assert {path.name for path in paths} <= {*LORAS.names()}
    assert open_checkpoint(paths[1]).source.paths == paths[1:]
    for path in paths:
        path.unlink()


def test_a_folder_on_a_disk_where_macos_gives_each_file_a_hidden_companion(models):
    root = models / "diffusion_models" / "exfat"
    for part in ("transformer", "vae"):
        write(root / part, NUMBERED)
    for path in list(root.glob("*/*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X".ljust(4096))
    (name,) = (each for each in MODELS.names() if each.startswith(root.name))
    assert open_checkpoint(MODELS.path(name)).architecture == tiny.QWEN_IMAGE_21
    assert MODELS.parts(name) == {"VAE": root / "vae" / NUMBERED[0]}
    shutil.rmtree(root)


def test_a_models_stamp_covers_the_parts_in_its_folder(models):
    root, name = models / "diffusion_models" / "stamped", f"stamped/transformer/{MFLUX[0]}"
    write(root / "transformer", MFLUX)
    alone = MODELS.stamp(name)
    write(root / "vae", MFLUX)
    assert MODELS.stamp(name) != alone
    shutil.rmtree(root)


def test_gguf_names_stay_in_their_folder_and_out_of_the_loras(models):
    paths = [models / folder / "stray.gguf" for folder in ("loras", "text_encoders")]
    for path in paths:
        path.touch()
    assert "stray.gguf" in {*TEXT_ENCODERS.names()} - {*LORAS.names()}
    for name in ("../text_encoders/stray.gguf", str(paths[1])):
        with pytest.raises(QwenBridgeError, match="is not in models/diffusion_models"):
            MODELS.path(name)
    for path in paths:
        path.unlink()
