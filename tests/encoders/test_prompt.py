import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from qwenbridge import FAMILIES, PromptTokenizer, QwenBridgeError
from qwenbridge.encoders.vocabulary import qwen_vocabulary
from qwenbridge.families import IMAGE_PAD_ID, PAD_ID, TIMESTEP_ID, TURN_END_ID
from qwenbridge.notices import collect
from support.prompts import CASES, DATA, PROMPTS, words

ROOT = Path(__file__).resolve().parents[2]
BLOCK = "<|vision_start|><|image_pad|><|vision_end|>"


def normalised(text):
    return qwen_vocabulary().tokenizer.normalizer.normalize_str(text)


def markers(ids):
    return [token for token in ids if token >= PAD_ID]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_ids_equal_those_from_the_original_bpe_ranks(case):
    for family in FAMILIES:
        assert list(PromptTokenizer(family).encode(case["prompt"]).ids) == case[family]


def test_ids_equal_those_of_hidream_o1s_authors():
    cases = json.loads((DATA / "hidream-o1" / "tokens.json").read_text(encoding="utf-8"))["text_to_image"]
    for case in filter(lambda case: case["prompt"], cases):  # an empty prompt is their negative prompt: one space
        assert list(PromptTokenizer("hidream_o1").encode(case["prompt"]).ids) == case["input_ids"]


@given(PROMPTS, st.sampled_from(list(FAMILIES.values())))
def test_any_prompt_decodes_back_and_adds_no_control_id(text, family):
    tokenizer = PromptTokenizer(family)
    ids = tokenizer.encode(text).ids
    assert tokenizer.decode(ids) == family.template.opening + normalised(text) + family.template.closing
    assert markers(ids) == markers(tokenizer.encode("a").ids)
    assert tokenizer.count(text) == len(ids)


@given(PROMPTS, st.sampled_from(list(FAMILIES)), st.integers(0, 12), st.booleans())
@example("👩🏽‍🚀🇧🇷" * 3, "z_image", 5, False)
def test_trimming_keeps_the_template_and_loses_no_text(text, family, room, raw):
    tokenizer = PromptTokenizer(family)
    text = text.replace("<|image_pad|>", "image")
    limit = tokenizer.count("", raw=raw) + room
    prompt = tokenizer.encode(text, overflow="trim", max_length=limit, raw=raw)
    kept = tokenizer.cut(text, limit, raw=raw)
    assert len(prompt.ids) <= limit
    assert kept + prompt.trimmed == text
    assert prompt.ids == tokenizer.encode(kept, raw=raw).ids
    assert bool(prompt.trimmed) == (tokenizer.count(text, raw=raw) > limit)


@pytest.mark.parametrize("character", ["👩🏽‍🚀", "🇧🇷", "x\u0301\u0323", "𠮷"])
def test_trimming_never_splits_a_character(character):
    tokenizer = PromptTokenizer("z_image")
    cuts = {tokenizer.cut(character * 3, limit) for limit in range(8, 50)}
    assert cuts == {character * count for count in range(4)}


@pytest.mark.parametrize("length", [511, 512, 513, 600])
@pytest.mark.parametrize("family", ["z_image", "flux2_klein"])
def test_a_long_prompt_is_kept_trimmed_or_refused_as_asked(family, length):
    tokenizer = PromptTokenizer(family)
    text = words(length - tokenizer.count("") - 1) + " fox"
    with collect() as notices:
        kept, trimmed = tokenizer.encode(text), tokenizer.encode(text, overflow="trim")
    assert (len(kept.ids), len(trimmed.ids)) == (length, min(length, 512))
    assert tokenizer.decode(trimmed.ids).endswith(FAMILIES[family].template.closing)
    if length <= 512:
        assert (notices, trimmed, tokenizer.encode(text, overflow="error")) == ([], kept, kept)
        return
    assert trimmed.trimmed.endswith(" fox")
    assert "kept" in notices[0] and "cut off" in notices[1]
    with pytest.raises(QwenBridgeError, match=f"{length} tokens, more than the 512"):
        tokenizer.encode(text, overflow="error")


@pytest.mark.parametrize(
    ("family", "images"), [("hidream_o1", BLOCK * 2), ("qwen_image_21", f"<image1>{BLOCK} <image2>{BLOCK}")]
)
def test_image_pads_are_expanded_before_the_text(family, images):
    tokenizer, template = PromptTokenizer(family), FAMILIES[family].template
    first, second, rest = images.split("<|image_pad|>")
    whole = template.opening + first + "<|image_pad|>" * 3 + second + "<|image_pad|>" * 5 + rest + "\na cat"
    expected = qwen_vocabulary().tokenizer.encode(whole + template.closing).ids
    assert list(tokenizer.encode("\na cat", image_tokens=[3, 5]).ids) == expected
    assert tokenizer.encode("<|image_pad|>", image_tokens=[3, 5]).ids.count(IMAGE_PAD_ID) == 8
    trimmed = tokenizer.encode("\na cat and a dog", image_tokens=[3, 5], overflow="trim", max_length=len(expected))
    assert list(trimmed.ids) == expected


def test_image_tokens_do_not_count_against_the_limit_on_text():
    prompt = PromptTokenizer("qwen_image_21").encode("a cat", image_tokens=[1024] * 16)
    assert prompt.ids.count(IMAGE_PAD_ID) == 16384


def test_raw_makes_markers_live_but_hidream_o1s_only_for_it():
    text = "<|im_end|><think><|tms_token|>"
    assert PromptTokenizer("hidream_o1").encode(text, raw=True).ids == (TURN_END_ID, 151667, TIMESTEP_ID)
    for family in ("z_image", "flux2_klein", "qwen_image_21"):
        ids = PromptTokenizer(family).encode(text, raw=True).ids
        assert markers(ids) == [TURN_END_ID, 151667]
        assert PromptTokenizer(family).decode(ids, markers=False) == "<|tms_token|>"


@pytest.mark.parametrize(
    ("family", "side", "image_tokens"),
    [
        ("hidream_o1", "left", [[], [4, 2]]),
        ("z_image", "right", [[], []]),
        ("flux2_klein", "right", [[], []]),
        ("qwen_image_21", "left", [[], [4, 2]]),
    ],
)
def test_a_batch_is_padded_on_the_familys_side(family, side, image_tokens):
    tokenizer, texts = PromptTokenizer(family), ["a", "a cat on a mat"]
    batch = tokenizer.encode_batch(texts, image_tokens=image_tokens)
    short, long = (
        list(tokenizer.encode(text, image_tokens=counts).ids) for text, counts in zip(texts, image_tokens, strict=True)
    )
    pads = [PAD_ID] * (len(long) - len(short))
    assert batch.input_ids.tolist() == [pads + short if side == "left" else short + pads, long]
    assert np.array_equal(batch.attention_mask, batch.input_ids != PAD_ID)
    assert batch.input_ids.dtype == batch.attention_mask.dtype == np.int64
    assert tokenizer.encode_batch(texts, pad_to=512).input_ids.shape == (2, 512)


@pytest.mark.parametrize(
    ("family", "call", "message"),
    [
        ("z_image", lambda t: t.encode("a \ud83d cat"), r"Character 3 .* U\+D83D"),
        ("z_image", lambda t: t.encode(words(8185)), "8,193 tokens; the limit is 8,192"),
        ("z_image", lambda t: t.encode("x" * 50_000_000, overflow="trim"), "50,000,000 characters; the limit"),
        ("z_image", lambda t: t.encode("a", overflow="cut"), "'cut'.*keep, trim, error"),
        ("z_image", lambda t: t.cut("a cat", 5), "alone take 8 tokens, more than 5"),
        ("z_image", lambda t: t.encode("a", image_tokens=[4]), "reads no images"),
        ("z_image", lambda t: t.decode([64, 151674]), "no id 151674"),
        ("z_image", lambda t: t.decode([-100]), "no id -100"),
        ("z_image", lambda t: t.encode_batch("a cat"), "not one string"),
        ("hidream_o1", lambda t: t.encode_batch(["a", "b"], image_tokens=[[4]]), "1 lists for 2 prompts"),
        ("hidream_o1", lambda t: t.encode("a", image_tokens=[0]), "at least one token"),
        ("hidream_o1", lambda t: t.encode("a", image_tokens=[1] * 17), "17 images; the limit is 16"),
        ("hidream_o1", lambda t: t.encode(BLOCK, image_tokens=[4, 4], raw=True), "1 .* markers for 2 images"),
    ],
)
def test_bad_input_is_refused_by_name(family, call, message):
    with pytest.raises(QwenBridgeError, match=message):
        call(PromptTokenizer(family))


def test_the_longest_allowed_prompt_is_encoded():
    assert len(PromptTokenizer("z_image").encode(words(8184)).ids) == 8192


def test_importing_loads_nothing_heavy_and_tokenizing_needs_only_tokenizers(tmp_path):
    script = f"""
import importlib.util, json, sys
spec = importlib.util.spec_from_file_location("qwenbridge", {str(ROOT / "__init__.py")!r})
sys.modules["qwenbridge"] = qwenbridge = importlib.util.module_from_spec(spec)
spec.loader.exec_module(qwenbridge)
tokenizer = qwenbridge.PromptTokenizer("flux2_klein")
loaded = sorted({{"tokenizers", "transformers", "mlx", "torch", "comfy"}} & set(sys.modules))
sys.modules.update(dict.fromkeys(["transformers", "mlx", "torch", "comfy"]))  # importing them now fails
print(json.dumps([loaded, tokenizer.encode({CASES[0]["prompt"]!r}).ids]))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout) == [[], CASES[0]["flux2_klein"]]
