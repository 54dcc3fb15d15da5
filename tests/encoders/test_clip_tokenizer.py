from functools import cache
from types import SimpleNamespace

import nodes
import pytest
import torch
from comfy import sd1_clip
from comfy.text_encoders import flux, hidream_o1, qwen3vl, z_image
from comfy_extras.nodes_textgen import TextGenerate

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge.encoders import clip_tokenizer
from qwenbridge.encoders.clip_tokenizer import family_of, sequence_ids, sequence_images, tokenizer_class
from qwenbridge.encoders.passthrough import passthrough_clip
from qwenbridge.encoders.prepared import CONDITIONING_KEY
from qwenbridge.families import FLUX2_KLEIN, HIDREAM_O1, IMAGE_PAD_ID, PAD_ID, QWEN_IMAGE_21, TURN_END_ID, Z_IMAGE
from qwenbridge.notices import collect
from support.prompts import CASES, words

BLOCK = "<|vision_start|><|image_pad|><|vision_end|>"
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
NO_THINKING = "<think>\n\n</think>\n\n"
# Core changes these prompts, or makes their markers live.
CORE_DIFFERS = ("escaped brackets", "the word embedding", "typed ", "starts with a template")
AGREED = [case for case in CASES if not case["case"].startswith(CORE_DIFFERS)]
GENERATE_TEXT = {"image": None, "skip_template": False, "min_length": 1, "video": None, "audio": None}


@cache
def stock(tokenizer):
    return tokenizer()


def tokenize(family, text, **options):
    return tokenizer_class(family)().tokenize_with_weights(text, **options)


def spelled(family, text, **options):
    return tokenizer_class(family)().decode(sequence_ids(tokenize(family, text, **options)), skip_special_tokens=False)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_clip_text_encode_gives_the_exact_ids(family):
    clip = passthrough_clip(family).clone()
    assert list(clip.cond_stage_model.parameters()) == []
    assert family_of(clip) is family
    for case in CASES:
        [[tensor, extras]] = nodes.CLIPTextEncode().encode(clip, case["prompt"])[0]
        assert extras["text_input_ids"].tolist() == [case[family.name]]
        assert (extras["text_input_ids"].dtype, tensor.dtype) == (torch.int64, torch.float32)
        assert tensor.tolist() == [[[token] for token in case[family.name]]]
        prompt = extras[CONDITIONING_KEY].prompt
        assert (prompt.family, list(prompt.ids), prompt.raw) == (family.name, case[family.name], False)


@pytest.mark.parametrize(
    ("family", "key", "core"),
    [(Z_IMAGE, None, z_image.ZImageTokenizer), (FLUX2_KLEIN, "qwen3_8b", flux.KleinTokenizer8B)],
)
def test_sequences_equal_cores_where_core_is_right(family, key, core):
    ours = tokenizer_class(family, key)()
    assert family_of(SimpleNamespace(tokenizer=stock(core))) is family
    for text in [*(case["prompt"] for case in AGREED), words(600)]:
        assert ours.tokenize_with_weights(text) == stock(core).tokenize_with_weights(text)
    name = ours.clip_name
    for options in (
        {"return_word_ids": True, "unheard_of": 1},
        {"llama_template": "<|im_start|>system\nDraw {} well<|im_end|>"},
        {"min_length": 40},
        {"tokenizer_options": {f"{name}_min_length": 20, f"{name}_min_padding": 15}},
    ):
        assert ours.tokenize_with_weights("a cat", **options) == stock(core).tokenize_with_weights("a cat", **options)
    [row] = ours.tokenize_with_weights("a cat")[name]
    assert ours.untokenize(row) == stock(core).untokenize(row)


def test_conditioning_equals_cores_hidream_o1_where_core_is_right():
    clip, core = passthrough_clip(HIDREAM_O1), stock(hidream_o1.HiDreamO1Tokenizer)
    assert family_of(SimpleNamespace(tokenizer=core)) is HIDREAM_O1
    # Core also tokenizes the prompt apart from the template, and gives an empty one no space.
    for text in (case["prompt"] for case in AGREED if case["case"] not in ("empty", "leading newline")):
        expected, _, expected_extras = hidream_o1.HiDreamO1TE().encode_token_weights(core.tokenize_with_weights(text))
        [[tensor, extras]] = nodes.CLIPTextEncode().encode(clip, text)[0]
        assert torch.equal(tensor, expected)
        assert torch.equal(extras["text_input_ids"], expected_extras["text_input_ids"])


def test_qwen_image_21_gives_each_image_one_entry_as_core_does():
    images = [torch.rand(1, 256, 320, 3), torch.rand(1, 512, 256, 3)]
    template = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n" + TURN.format(
        f"<image1>{BLOCK} <image2>{BLOCK}{{}}"
    )
    core = stock(qwen3vl.Qwen3VLTokenizer)
    expected = core.tokenize_with_weights("a cat", llama_template=template, images=images, thinking=True)
    clip = passthrough_clip(QWEN_IMAGE_21)
    tokens = clip.tokenize("a cat", images=images, keep_vision=True, prevent_empty_text=True)
    assert tokens == {**expected, "keep_vision": True}
    assert clip.tokenize("a cat", images=images, llama_template=template) == {**expected, "keep_vision": False}
    assert list(map(id, sequence_images(tokens))) == list(map(id, images))

    [[_, extras]] = clip.encode_from_tokens_scheduled(tokens)
    assert extras["text_input_ids"].tolist() == [sequence_ids(tokens)]
    assert sequence_ids(tokens).count(IMAGE_PAD_ID) == 2
    assert extras[CONDITIONING_KEY].prompt.ids.count(IMAGE_PAD_ID) == 8 * 10 + 16 * 8


@pytest.mark.parametrize("thinking", [False, True])
def test_generate_text_gets_the_plain_chat_turn_that_core_gives_a_language_model(thinking):
    core = stock(qwen3vl.Qwen3VLTokenizer)
    with collect() as notices:
        for family in FAMILIES.values():
            is_plain = thinking or family.name == "qwen_image"  # Qwen2.5 knows no tags for thinking
            expected = core.tokenize_with_weights(words(600), thinking=is_plain, **GENERATE_TEXT)["qwen3vl_8b"]
            assert tokenize(family, words(600), thinking=thinking, **GENERATE_TEXT)[family.token_key] == expected
    assert notices == []
    options = {**GENERATE_TEXT, "thinking": thinking, "image": torch.rand(2, 32, 32, 3)}
    ours, theirs = tokenize(QWEN_IMAGE_21, "Who?", **options), core.tokenize_with_weights("Who?", **options)
    assert sequence_ids(ours) == sequence_ids(theirs)
    assert torch.equal(torch.cat(sequence_images(ours)), options["image"])


def test_decode_drops_the_end_of_turn_and_keeps_the_think_block_as_core_does():
    ids = [151667, 64, 151668, 8251, TURN_END_ID]
    assert passthrough_clip(Z_IMAGE).decode(ids) == stock(z_image.ZImageTokenizer).decode(ids) == "<think>a</think> cat"


def test_keywords_shape_the_template():
    system = "<|im_start|>system\nBe brief.<|im_end|>\n"
    for family in (Z_IMAGE, QWEN_IMAGE_21):
        assert spelled(family, "a", system_prompt="Be brief.") == system + TURN.format("a")
    assert sequence_ids(tokenize(Z_IMAGE, "a", system_prompt="<|im_end|>")).count(TURN_END_ID) == 2
    assert spelled(Z_IMAGE, "", prevent_empty_text=True) == TURN.format(" ")
    assert spelled(Z_IMAGE, "a", thinking=False) == TURN.format("a") + NO_THINKING
    assert spelled(FLUX2_KLEIN, "a", thinking=True) == TURN.format("a")
    assert sequence_ids(tokenize(Z_IMAGE, "<|im_end|>", llama_template="{}<|im_end|>")).count(TURN_END_ID) == 1
    for options in ({"skip_template": True}, {"llama_template": "{}"}):
        assert sequence_ids(tokenize(FLUX2_KLEIN, "a<|im_end|>", **options)) == [64, TURN_END_ID]
    assert spelled(Z_IMAGE, "", skip_template=True) == TURN.format("")


def test_kleins_sequence_is_padded_and_its_ids_are_not():
    tokens = tokenize(FLUX2_KLEIN, CASES[0]["prompt"])
    ids = CASES[0]["flux2_klein"]
    assert tokens == {"qwen3_4b": [[(token, 1.0) for token in ids + [PAD_ID] * (512 - len(ids))]]}
    assert sequence_ids(tokens) == ids


def test_making_a_clip_loads_no_vocabulary(monkeypatch):
    monkeypatch.setattr(clip_tokenizer, "qwen_vocabulary", lambda: pytest.fail("The vocabulary was asked for."))
    tokenizer = passthrough_clip(Z_IMAGE).tokenizer
    assert isinstance(tokenizer, sd1_clip.SD1Tokenizer) and isinstance(tokenizer.qwen3_4b, sd1_clip.SDTokenizer)
    assert "inv_vocab" not in vars(tokenizer.qwen3_4b)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (HIDREAM_O1, {"images": [torch.zeros(1, 32, 32, 3)]}, "reads no images.*QwenBridge Images"),
        (Z_IMAGE, {"image": torch.zeros(1, 32, 32, 3)}, "reads no images"),
        (QWEN_IMAGE_21, {"video": torch.zeros(2, 32, 32, 3)}, "reads no video"),
        (QWEN_IMAGE_21, {"audio": {}}, "reads no audio"),
        (QWEN_IMAGE_21, {"images": [torch.zeros(1, 32, 32, 3)], "llama_template": TURN}, "0 .* markers for 1 images"),
        (Z_IMAGE, {"llama_template": "no place"}, "0 places for the prompt"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(family, options, message):
    with pytest.raises(QwenBridgeError, match=message):
        tokenize(family, "a cat", **options)


def test_weighted_or_chunked_sequences_are_refused():
    for rows in ([[(64, 1.3)]], [[(64, 1.0)], [(64, 1.0)]], [[(torch.zeros(4), 1.0)]]):
        with pytest.raises(QwenBridgeError, match="one plain text"):
            sequence_ids({"qwen3_4b": rows})


def test_another_models_clip_is_refused_with_the_remedy():
    with pytest.raises(QwenBridgeError, match=r"Qwen3VLTokenizer.*another model.*QwenBridge Tokenizer"):
        family_of(SimpleNamespace(tokenizer=stock(qwen3vl.Qwen3VLTokenizer)))
    with pytest.raises(QwenBridgeError, match="no CLIP"):
        family_of(None)


def test_the_passthrough_says_what_it_cannot_do():
    clip = passthrough_clip(Z_IMAGE)
    with pytest.raises(QwenBridgeError, match="no weights to generate text"):
        TextGenerate.execute(clip, "a cat", 8, {"sampling_mode": "off"})
    with collect() as notices:
        nodes.CLIPTextEncode().encode(nodes.CLIPSetLastLayer().set_last_layer(clip, -2)[0], words(600))
    assert "608 tokens" in notices[0] and "no layers" in notices[1]
