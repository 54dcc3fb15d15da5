"""Generation on MLX: the decoder with its cache, and the sampler, against transformers and core."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from comfy.text_encoders.llama import BaseGenerate

from qwenbridge.encoders.positions import text_positions
from qwenbridge.engine import generation
from qwenbridge.engine.qwen3 import DecoderLayer
from qwenbridge.engine.text_encoder import Model
from qwenbridge.engine.token_sampler import Sampler, Sampling
from support import oracles, tiny
from support.chat_models import greedy
from support.engine import open_weights

# With a head of its own: random embeddings as the head would only repeat the last token.
QWEN3 = replace(tiny.QWEN3, decoder=replace(tiny.QWEN3.decoder, depth=3, vocabulary=512), has_head=True)
IDS = np.random.default_rng(0).integers(512, size=9)
LOGITS = np.array([[0.9, 3.0, -1.0, 2.5, 0.55, 2.05, -0.2, 1.45]], dtype=np.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.save(tiny.weights(QWEN3), tmp_path_factory.mktemp("writer") / "qwen3.safetensors")


def generated(path, count, ids=IDS, **plan):
    return list(generation.generate(Model(open_weights(path, **plan)), ids, text_positions(ids), count, Sampling()))


def test_greedy_tokens_are_those_of_transformers_while_the_cache_grows(path, monkeypatch):
    monkeypatch.setattr(generation, "SPARE_TOKENS", 4)
    expected = greedy(oracles.transformers_qwen3(QWEN3, tiny.weights(QWEN3)), IDS, 30)
    assert generated(path, 30) == expected
    assert len(set(expected)) > 15


@pytest.mark.parametrize("plan", [{"quantize": "4bit"}, {"precision": "float16"}])
def test_the_cache_changes_no_token_in_other_number_formats(path, plan):
    tokens = generated(path, 6, **plan)
    assert tokens == [generated(path, 1, np.array([*IDS, *tokens[:count]]), **plan)[0] for count in range(6)]


def test_each_new_token_passes_once_through_each_layer(path, monkeypatch):
    rows, call = [], DecoderLayer.__call__

    def counted(layer, x, *others, **options):
        rows.append(len(x))
        return call(layer, x, *others, **options)

    monkeypatch.setattr(DecoderLayer, "__call__", counted)
    generated(path, 5)
    assert rows == [len(IDS)] * 3 + [1] * 3 * 4


@pytest.mark.parametrize(
    ("sampling", "cuts"),
    [
        (Sampling(0.7), []),
        (Sampling(1, top_p=0.7), [transformers.TopPLogitsWarper(0.7)]),
        (Sampling(1, min_p=0.3), [transformers.MinPLogitsWarper(0.3)]),
        (Sampling(2, top_k=5, top_p=0.8), [transformers.TopKLogitsWarper(5), transformers.TopPLogitsWarper(0.8)]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_of_transformers(sampling, cuts):
    draws, sampler = 300, Sampler(sampling)
    tokens = np.array(mx.concatenate([sampler(mx.array(LOGITS)) for _ in range(draws)]))
    scores = transformers.LogitsProcessorList(cuts)(None, torch.tensor(LOGITS) / sampling.temperature)
    shares, expected = np.bincount(tokens, minlength=8) / draws, scores.softmax(-1)[0].numpy()
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / draws)).all()


@pytest.mark.parametrize(("repetition", "presence"), [(3, 0), (1, 1.7), (2, 3)])
@pytest.mark.parametrize("shift", [0, -3.3])
def test_penalties_lower_what_was_generated_as_in_core(repetition, presence, shift):
    sampler, expected = Sampler(Sampling(1, top_k=1, repetition_penalty=repetition, presence_penalty=presence)), []
    for _ in range(8):
        settings = (1, 1, 1, 0, repetition, expected, None)
        expected.append(int(BaseGenerate().sample_token(torch.tensor(LOGITS + shift), *settings, True, presence)))
    assert [sampler(mx.array(LOGITS + shift)).item() for _ in range(8)] == expected
    assert len(set(expected)) > 1
