"""A source of weights: its models by role, and tensors that lie in several files."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge.bridge.torch_tensors import state_dict
from qwenbridge.checkpoints.identify import find_components
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.checkpoints.safetensors_file import read_safetensors
from qwenbridge.checkpoints.source import Source
from qwenbridge.engine.runtime import Runtime
from qwenbridge.engine.weights import Weights
from qwenbridge.loading.companions import open_vae
from qwenbridge.models import architectures, open_checkpoint, open_file
from support import tiny
from support.engine import DENOISERS, open_weights, step
from support.sparse import zero_file


def prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


@pytest.fixture
def all_in_one(models, files):
    vae = {name: tuple(each.shape) for name, each in load_file(models / "vae" / files["z_image"].vae_name).items()}
    return (
        prefixed("model.diffusion_model.", tiny.Z_IMAGE.shapes())
        | prefixed("text_encoders.qwen3_4b.transformer.", tiny.QWEN3.shapes())
        | prefixed("vae.", vae)
    )


def test_a_file_gives_its_models_by_role(tmp_path, all_in_one):
    found = open_file(zero_file(all_in_one, tmp_path / "all.safetensors"))
    assert list(found) == ["diffusion model", "text encoder", "VAE"]
    assert (found["diffusion model"].architecture, found["text encoder"].architecture) == (tiny.Z_IMAGE, tiny.QWEN3)
    assert [family.name for family in found["VAE"].architecture.families] == ["z_image"]


def test_a_vae_serves_every_family_of_its_kind_and_channels(monkeypatch, files):
    twin, other_kind = (replace(FAMILIES["z_image"], name=name, vae_kind=name) for name in ("flux_vae", "wan_vae"))
    architectures()  # from the real table
    for family in (twin, other_kind):
        monkeypatch.setitem(FAMILIES, family.name, family)
    assert open_vae(files["z_image"].vae_name, twin).architecture.families == [FAMILIES["z_image"], twin]
    with pytest.raises(QwenBridgeError, match="needs its own VAE"):
        open_vae(files["z_image"].vae_name, other_kind)


def test_a_faulty_part_fails_only_when_it_is_asked_for(tmp_path, all_in_one):
    del all_in_one["text_encoders.qwen3_4b.transformer.model.layers.3.mlp.up_proj.weight"]
    path = zero_file(all_in_one, tmp_path / "all.safetensors")
    assert open_checkpoint(path).architecture == tiny.Z_IMAGE
    with pytest.raises(QwenBridgeError, match=r"has no tensor model.layers.3.mlp.up_proj.weight"):
        open_file(path)["text encoder"]


def test_a_denoiser_that_contains_a_decoder_is_one_model(tmp_path):
    path = zero_file(prefixed("model.", tiny.HIDREAM_O1.shapes()), tmp_path / "one.safetensors")
    assert list(open_file(path)) == ["diffusion model"]


def test_both_engines_read_each_tensor_from_its_own_file(tmp_path):
    architecture, build = DENOISERS["z_image"]
    tensors = tiny.weights(architecture)
    halves = [tiny.save(dict(list(tensors.items())[start::2]), tmp_path / f"{start}.safetensors") for start in (0, 1)]
    joined = Source(
        halves[0], {name: each for path in halves for name, each in read_safetensors(path).tensors.items()}, {}
    )
    checkpoint = find_components(joined, architectures())["diffusion model"]

    whole = open_weights(tiny.save(tensors, tmp_path / "whole.safetensors"))
    spread = Weights(checkpoint, Plan("float32"), Runtime("float32"))
    assert np.array_equal(step("z_image", build(spread)), step("z_image", build(whole)))
    torch.testing.assert_close(state_dict(checkpoint), tensors, rtol=0, atol=0)
