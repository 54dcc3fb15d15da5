import json

import nodes
import pytest
import torch
from comfy.text_encoders.hidream_o1 import HiDreamO1TE
from hypothesis import example, given
from hypothesis import strategies as st

from qwenbridge import FAMILIES, PromptTokenizer, QwenBridgeError
from qwenbridge.encoders.prepared import CONDITIONING_KEY, Prepared
from qwenbridge.nodes.inspect import Inspect
from support.prompts import CASES, PROMPTS, words


def conditioning(family, text, **options):
    prompt = PromptTokenizer(family).encode(text, **options)
    ids = torch.tensor([prompt.ids])
    return [[ids[..., None].float(), {"text_input_ids": ids, CONDITIONING_KEY: Prepared(prompt)}]]


def entries(conditioning):
    output = Inspect.execute(conditioning)
    assert output.ui["qwenbridge_report"] == [output.args[0]]
    return json.loads(output.args[0])["entries"]


def texts(entry, role):
    return [piece["text"] for piece in entry["pieces"] if piece["role"] == role]


def test_the_report_has_the_documented_shape():
    def piece(role, text, token):
        return {"role": role, "text": text, "ids": [token], "count": 1}

    start, newline = piece("template", "<|im_start|>", 151644), piece("template", "\n", 198)
    pieces = [start, piece("template", "user", 872), newline, piece("prompt", "a", 64), piece("prompt", " cat", 8251)]
    pieces += [piece("template", "<|im_end|>", 151645), newline, start, piece("template", "assistant", 77091), newline]
    header = {"family": "z_image", "title": "Z-Image", "token_count": 10, "trained_length": 512, "raw": False}
    assert entries(conditioning("z_image", "a cat")) == [{**header, "trimmed": "", "pieces": pieces, "notes": []}]


@given(PROMPTS, st.sampled_from(list(FAMILIES)))
@example("Swift 社区非常活跃 \ufffd𠮷\ufffd", "z_image")
def test_pieces_hold_every_id_and_spell_the_prompt_in_whole_characters(text, family):
    tokenizer = PromptTokenizer(family)
    ids = list(tokenizer.encode(text).ids)
    [entry] = entries(conditioning(family, text))
    assert [token for piece in entry["pieces"] for token in piece["ids"]] == ids
    assert sum(piece["count"] for piece in entry["pieces"]) == entry["token_count"] == len(ids)
    typed = tokenizer.vocabulary.tokenizer.normalizer.normalize_str(text)
    # The template's newline can share a token with white space that opens the prompt.
    assert "".join(texts(entry, "prompt")) in (typed, "\n" + typed)


def test_a_character_of_several_tokens_is_one_piece():
    [entry] = entries(conditioning("z_image", "👩🏽‍🚀🇧🇷鱻"))
    assert texts(entry, "prompt") == ["👩🏽‍🚀", "🇧🇷", "鱻"]


@pytest.mark.parametrize("family", ["hidream_o1", "qwen_image_21"])
def test_each_image_is_one_piece_and_its_label_is_template(family):
    [entry] = entries(conditioning(family, "a <|image_pad|>", image_tokens=[144, 80]))
    assert [piece["count"] for piece in entry["pieces"] if piece["role"] == "image"] == [144, 80]
    assert "".join(texts(entry, "prompt")) == "a <|image_pad|>"


def test_overflow_shows_as_trimmed_text_or_as_a_note():
    [trimmed] = entries(conditioning("z_image", words(504) + " red fox", overflow="trim"))
    assert (trimmed["token_count"], trimmed["trimmed"], trimmed["notes"]) == (512, " red fox", [])
    [kept] = entries(conditioning("z_image", words(504) + " red fox"))
    assert kept["trimmed"] == "" and kept["notes"][0].startswith("2 tokens lie past")


def test_in_a_raw_prompt_only_markers_are_template():
    [entry] = entries(conditioning("z_image", "<|im_start|>poet\na cat", raw=True))
    assert (entry["raw"], texts(entry, "template"), entry["notes"]) == (True, ["<|im_start|>"], [])


@pytest.mark.parametrize(
    "habit",
    [
        "(fox:1.3)",
        "(fox:2)",
        "((fox))",
        "\\(",
        "embedding:fox",
        "<lora:fox:1>",
        "{red|blue}",
        "BREAK",
        "--ar 16:9",
        "<think>",
    ],
)
def test_habits_from_other_tools_are_pointed_out(habit):
    [entry] = entries(conditioning("flux2_klein", f"a photo, {habit} at dusk"))
    [note] = entry["notes"]
    assert note.startswith(f"{habit} is read literally")


def test_ordinary_writing_gets_no_notes():
    text = 'a wide (16:9) photo (at 10:30) of a coffee break (age: 7) {"sign": "OPEN"}'
    assert entries(conditioning("flux2_klein", text))[0]["notes"] == []


def test_cores_own_hidream_o1_conditioning_is_recognised():
    tensor, _, extras = HiDreamO1TE().encode_token_weights({"hidream_o1": [[(t, 1.0) for t in CASES[0]["hidream_o1"]]]})
    [entry] = entries([[tensor, {**extras, "reference_latents": [torch.zeros(1, 32, 32, 3)]}]])
    assert (entry["family"], "".join(texts(entry, "prompt"))) == ("hidream_o1", CASES[0]["prompt"])
    assert "at sampling time" in entry["notes"][0]


def test_ids_of_no_known_family_are_still_shown():
    [entry] = entries([[torch.ones(1, 2, 4), {"text_input_ids": torch.tensor([[64, 8251]])}]])
    assert (entry["family"], entry["trained_length"], texts(entry, "prompt")) == (None, None, ["a", " cat"])


def test_stock_conditioning_nodes_are_accounted_for():
    cat, dog = conditioning("hidream_o1", "a cat"), conditioning("hidream_o1", "a dog")
    combined = entries(nodes.ConditioningCombine().combine(cat, dog)[0])
    assert ["".join(texts(entry, "prompt")) for entry in combined] == ["a cat", "a dog"]
    assert "zeroed out" in entries(nodes.ConditioningZeroOut().zero_out(cat)[0])[0]["notes"][0]
    assert "Concat" in entries(nodes.ConditioningConcat().concat(cat, dog)[0])[0]["notes"][0]


def test_a_conditioning_without_ids_is_refused_with_the_remedy():
    embeddings = [[torch.ones(1, 2, 4), {}]]
    with pytest.raises(QwenBridgeError, match=r"This conditioning has no token ids.*QwenBridge Encode"):
        entries(embeddings)
    with pytest.raises(QwenBridgeError, match="Entry 2 of this conditioning"):
        entries(conditioning("z_image", "a cat") + embeddings)
