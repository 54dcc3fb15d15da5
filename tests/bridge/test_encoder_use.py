"""The row's final norm and cut, which no family so far uses together, against transformers."""

from dataclasses import replace

import pytest
import torch

from qwenbridge import FAMILIES, PromptTokenizer
from qwenbridge.bridge.on_mlx.clip import load_clip
from qwenbridge.models import open_checkpoint
from support import oracles, tiny
from support.compare import relative_error


@pytest.mark.parametrize(("turns", "tokens"), [(1, 3), (0, 17)])
def test_the_final_norm_and_the_cut_follow_the_row(models, files, turns, tokens):
    z_image = FAMILIES["z_image"]
    use = replace(z_image.encoder, layers=(-1,), final_norm=True, dropped_turns=turns, dropped_tokens=tokens)
    family = replace(z_image, template=FAMILIES["qwen_image_21"].template, encoder=use)
    checkpoint = open_checkpoint(models / "text_encoders" / files["z_image"].text_encoder_name)
    clip = load_clip(family, checkpoint, "none", "float32")
    ((states, _),) = clip.encode_from_tokens_scheduled(clip.tokenize("a cat"))

    tokenizer = PromptTokenizer(family)
    ids = tokenizer.encode("a cat").ids
    expected = oracles.transformers_qwen3(tiny.QWEN3, tiny.weights(tiny.QWEN3)).model(torch.tensor([ids]))
    kept = states.shape[1]
    assert tokenizer.decode(ids[-kept:]).startswith("a cat<|im_end|>")
    assert relative_error(states, expected.last_hidden_state[:, -kept:]) < 1e-5
