"""HiDream-O1 on MLX against forwards recorded from the authors' code."""

import numpy as np
import pytest

from qwenbridge.engine.runtime import to_numpy
from qwenbridge.engine.step import Step, TokenPrompt
from qwenbridge.engine.vision import encode_images
from qwenbridge.models.hidream_o1 import denoiser as hidream_o1
from support.compare import relative_error
from support.engine import open_weights
from support.hidream_o1 import CASES, DATA, picture, write_model

FORWARDS = CASES["forward"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return open_weights(write_model(tmp_path_factory.mktemp("authors") / "model.safetensors"))


def signed(levels):
    return levels.astype(np.float32) / 127.5 - 1


def vision_input(recorded):
    return signed(recorded["pixel_values_u8"]), recorded["image_grid_thw"].astype(np.int64)


def prediction_error(model, case, expected="x_pred"):
    recorded = np.load(DATA / f"forward_{case}.npz")
    rows, sigma = FORWARDS[case]["height"] // 32, FORWARDS[case]["sigma"]
    noisy = picture(recorded["z"], rows)
    # The recorded positions place each reference patch, so one strip stands for all the pictures.
    references = () if case == "t2i" else (picture(signed(recorded["ref_patches_u8"]), 1),)
    prompt = TokenPrompt(
        recorded["input_ids"], recorded["position_ids"].T, vision_input(recorded) if references else None
    )
    velocity = model(Step(noisy, sigma, prompt, references))
    return relative_error(noisy - sigma * to_numpy(velocity), picture(recorded[expected], rows))


@pytest.mark.parametrize("case", FORWARDS)
def test_a_forward_equals_the_authors(weights, case):
    model = hidream_o1.Model(weights)
    assert prediction_error(model, case) < 1e-5
    assert prediction_error(model, case) < 1e-5, "with the prefix kept"


def test_a_file_without_deepstack_equals_the_authors_first_release(tmp_path):
    weights = open_weights(write_model(tmp_path / "model.safetensors", deepstack=False))
    assert weights.checkpoint.architecture.tower.deepstack_blocks == ()
    assert prediction_error(hidream_o1.Model(weights), "ref1", "x_pred_no_deepstack") < 1e-5


def test_the_vision_tower_equals_the_authors(weights):
    recorded = np.load(DATA / "forward_ref1.npz")
    embeddings, *deepstack = encode_images(
        weights.at("visual"), weights.checkpoint.architecture.tower, *vision_input(recorded)
    )
    assert relative_error(embeddings, recorded["image_embeds"]) < 1e-5
    assert relative_error(deepstack, recorded["deepstack_embeds"]) < 1e-5


def test_two_prompts_share_one_pass_of_the_tower(weights, monkeypatch):
    passes = []
    monkeypatch.setattr(hidream_o1, "encode_images", lambda *arguments: passes.append(1) or encode_images(*arguments))
    model = hidream_o1.Model(weights)
    recorded = np.load(DATA / "forward_ref1.npz")
    other_ids = recorded["input_ids"].copy()
    other_ids[-8] = other_ids[-9]
    references = (picture(signed(recorded["ref_patches_u8"]), 1),)
    prompt = TokenPrompt(other_ids, recorded["position_ids"].T, vision_input(recorded))
    model(Step(picture(recorded["z"], 3), 0.5, prompt, references))
    assert prediction_error(model, "ref1") < 1e-5
    assert len(passes) == 1
