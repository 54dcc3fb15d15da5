"""Qwen3 and Qwen3-VL as encoders on MLX against transformers, and what they read from the file."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch

from qwenbridge.engine import text_encoder
from qwenbridge.engine.vision import encode_images
from qwenbridge.families import IMAGE_PAD_ID, PAD_ID
from support import oracles, tiny
from support.compare import relative_error
from support.engine import noise, open_weights
from support.prompts import VISION_END_ID, VISION_START_ID

# Two key heads, so that giving a query the wrong one shows.
QWEN3 = replace(tiny.QWEN3, decoder=replace(tiny.QWEN3.decoder, depth=5, heads=4, key_heads=2))
IDS = np.array([151644, 872, 198, 64, 8251, 64, 151645, 198])
POSITIONS = np.arange(len(IDS)).repeat(3).reshape(-1, 3)
GRIDS = np.array([[1, 4, 8], [1, 10, 2]])
IMAGES = (noise(52, 1536), GRIDS)


def built(tmp_path_factory, architecture, build):
    tensors = tiny.weights(architecture)
    return tiny.save(tensors, tmp_path_factory.mktemp("encoder") / "encoder.safetensors"), build(architecture, tensors)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return built(tmp_path_factory, QWEN3, oracles.transformers_qwen3)


@pytest.fixture(scope="module")
def qwen3_vl(tmp_path_factory):
    path, oracle = built(tmp_path_factory, tiny.QWEN3_VL, oracles.transformers_qwen3_vl)
    oracle.model.language_model.norm = torch.nn.Identity()
    return path, oracle.model


def with_images(*prompt):
    first, second = ([VISION_START_ID, *[IMAGE_PAD_ID] * (grid.prod() // 4), VISION_END_ID] for grid in GRIDS)
    return np.array([151644, 872, *first, 220, *second, *prompt, 151645])


def encoded_by_transformers(oracle, ids):
    ids, grids = torch.from_numpy(ids)[None], torch.from_numpy(GRIDS)
    kinds = (ids == IMAGE_PAD_ID).int()
    positions, _ = oracle.get_rope_index(ids, mm_token_type_ids=kinds, image_grid_thw=grids)
    output = oracle(ids, pixel_values=torch.from_numpy(IMAGES[0]), image_grid_thw=grids, mm_token_type_ids=kinds)
    return positions[:, 0].T.numpy(), output.last_hidden_state[0]


@pytest.mark.parametrize("streamed", [False, True])
def test_qwen3_equals_transformers(qwen3, streamed):
    path, oracle = qwen3
    model = text_encoder.Model(open_weights(path, kept=None if streamed else {}))
    expected = oracle.model(torch.from_numpy(IDS)[None], output_hidden_states=True).hidden_states[4][0]
    assert relative_error(model(IDS, POSITIONS, [4]), expected) < 1e-4


@pytest.mark.parametrize("length", [4, 8, 20])
def test_pad_tokens_are_kept_and_their_keys_masked(qwen3, length):
    path, oracle = qwen3
    padded = torch.tensor([[*IDS, *[PAD_ID] * (length - len(IDS))]])
    states = oracle.model(padded, attention_mask=padded != PAD_ID, output_hidden_states=True).hidden_states
    actual = text_encoder.Model(open_weights(path))(IDS, POSITIONS, [1, 2, 4], length)
    assert relative_error(actual, torch.cat([states[1], states[2], states[4]], dim=-1)[0]) < 1e-4


def test_only_the_used_layers_and_embedding_rows_are_read(qwen3, reads):
    path, _ = qwen3
    model = text_encoder.Model(open_weights(path, kept=None))
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(model(IDS, POSITIONS, [1, 3]))
    assert {name.split(".")[2] for name in reads if ".layers." in name} == {"0", "1", "2"}
    assert [name for name in reads if ".layers." not in name] == ["model.embed_tokens.weight"]
    one_layer = sum(4 * np.prod(shape) for name, shape in QWEN3.shapes().items() if ".layers.0." in name)
    assert mx.get_peak_memory() - before < 2.5 * one_layer  # the one in use, and the next


def test_qwen3_vl_equals_transformers_on_text(qwen3_vl, reads):
    path, oracle = qwen3_vl
    actual = text_encoder.Model(open_weights(path))(IDS, POSITIONS, [4])
    assert relative_error(actual, oracle(torch.from_numpy(IDS)[None]).last_hidden_state[0]) < 1e-4
    assert not [name for name in reads if "visual" in name or "lm_head" in name]


def test_the_vision_tower_equals_transformers(qwen3_vl):
    path, oracle = qwen3_vl
    expected = oracle.visual(*map(torch.from_numpy, IMAGES))
    embeddings, *deepstack = encode_images(open_weights(path).at("model.visual"), tiny.TOWER, *IMAGES)
    assert relative_error(embeddings, expected.pooler_output) < 1e-4
    assert relative_error(deepstack, torch.stack(expected.deepstack_features)) < 1e-4


def test_two_prompts_with_images_equal_transformers_and_share_the_tower(qwen3_vl, reads):
    path, oracle = qwen3_vl
    model = text_encoder.Model(open_weights(path))
    for ids in (with_images(64, 8251, 389), with_images(220)):
        positions, expected = encoded_by_transformers(oracle, ids)
        assert relative_error(model(ids, positions, [4], images=IMAGES), expected) < 1e-4
    assert reads.count("model.visual.patch_embed.proj.weight") == 1


def test_other_pixels_are_seen_afresh(qwen3_vl):
    path, oracle = qwen3_vl
    model, ids = text_encoder.Model(open_weights(path)), with_images(64)
    positions, expected = encoded_by_transformers(oracle, ids)
    model(ids, positions, [4], images=(-IMAGES[0], GRIDS))
    assert relative_error(model(ids, positions, [4], images=IMAGES), expected) < 1e-4
