import json

import comfy.sd
import nodes
import numpy as np
import pytest
import torch
from comfy.ldm.hidream_o1.conditioning import build_extra_conds
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import flux, z_image

from qwenbridge import FAMILIES, PromptTokenizer, QwenBridgeError
from qwenbridge.encoders.clip_tokenizer import sequence_ids, sequence_images
from qwenbridge.encoders.image_processor import ImageProcessor
from qwenbridge.encoders.passthrough import passthrough_clip
from qwenbridge.encoders.prepared import CONDITIONING_KEY, References
from qwenbridge.families import FLUX2_KLEIN, HIDREAM_O1, IMAGE_PAD_ID, QWEN_IMAGE_21, Z_IMAGE
from qwenbridge.nodes.encode import Encode
from support.graph import Graph
from support.prompts import CASES, VISION_START_ID, words

BLOCK = "<|vision_start|><|image_pad|><|vision_end|>"


def encode(clip, prompt, negative_prompt="", overflow="keep", raw=False, references=None):
    """The extras of both outputs, the token count, and the text shown on the node."""
    output = Encode.execute(clip, prompt, negative_prompt, overflow, raw, references)
    [[_, positive]], [[_, negative]], count = output.args
    return positive, negative, count, "\n".join(output.ui["text"])


def ids_of(family, text, **options):
    return list(PromptTokenizer(family).encode(text, **options).ids)


def two_references(family):
    """With 80 and 64 tokens, where the family has a vision tower."""
    random = np.random.default_rng(0)
    pictures = tuple(random.integers(0, 256, (256, width, 3), dtype=np.uint8) for width in (320, 256))
    latents = tuple(torch.tensor(picture)[None] / 255 for picture in pictures)
    if family.template.image_marker is None:
        return References(family.name, 256, 256, pictures, latents=latents)
    return References(family.name, 256, 256, pictures, pictures, ImageProcessor()(pictures), latents=latents)


def tiny_stock_clip(tokenizer, encoder, layers):
    config = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    options = {"qwen3_4b_model_config": config, "dtype": torch.float32}
    clip = comfy.sd.CLIP(ClipTarget(tokenizer, encoder), model_options=options)
    generator = torch.Generator().manual_seed(0)
    for parameter in clip.cond_stage_model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.3
    return clip


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_both_outputs_carry_the_exact_ids_and_the_count_is_shown(family):
    plain, empty = CASES[0], CASES[1]
    positive, negative, count, shown = encode(passthrough_clip(family), plain["prompt"], empty["prompt"])
    for extras, case in ((positive, plain), (negative, empty)):
        assert extras["text_input_ids"].tolist() == [case[family.name]]
        assert list(extras[CONDITIONING_KEY].prompt.ids) == case[family.name]
        assert "reference_latents" not in extras
    assert count == len(plain[family.name])
    assert f"{family.title}: {count} tokens, negative {len(empty[family.name])}" in shown


@pytest.mark.parametrize(
    ("family", "tokenizer", "encoder", "layers"),
    [(Z_IMAGE, z_image.ZImageTokenizer, z_image.te(), 3), (FLUX2_KLEIN, flux.KleinTokenizer, flux.klein_te(), 28)],
    ids=["z_image", "flux2_klein"],
)
def test_a_stock_clip_gives_its_own_embeddings_with_our_ids(family, tokenizer, encoder, layers):
    clip = tiny_stock_clip(tokenizer, encoder, layers)
    with torch.inference_mode():
        [[expected, _]] = nodes.CLIPTextEncode().encode(clip, "a cat")[0]
        [[tensor, extras]], [[other, other_extras]], _ = Encode.execute(clip, "a cat", "<think>", "keep", False).args
    assert torch.equal(tensor, expected) and not torch.equal(other, expected)
    assert extras["text_input_ids"].tolist() == [ids_of(family, "a cat")]
    assert other_extras["attention_mask"].sum() == len(ids_of(family, "<think>"))


def test_overflow_says_which_prompt_is_too_long():
    clip = passthrough_clip(Z_IMAGE)
    positive, _, count, shown = encode(clip, words(600), "blur")
    assert count == positive["text_input_ids"].shape[1] == 608
    assert "The prompt has 608 tokens" in shown and "The negative prompt" not in shown

    _, negative, _, shown = encode(clip, "a cat", words(600), "trim")
    assert negative["text_input_ids"].tolist() == [ids_of(Z_IMAGE, words(504))]
    assert negative[CONDITIONING_KEY].prompt.trimmed == " " + words(96)
    assert "The negative prompt has 608 tokens" in shown and "cut off" in shown

    with pytest.raises(QwenBridgeError, match="The negative prompt has 608 tokens"):
        encode(clip, "a cat", words(600), "error")


@pytest.mark.parametrize("family", [HIDREAM_O1, FLUX2_KLEIN, QWEN_IMAGE_21], ids=lambda family: family.name)
def test_references_travel_on_both_outputs_under_cores_keys_and_ours(family):
    references = two_references(family)
    image_tokens = [] if family is FLUX2_KLEIN else [80, 64]
    core_images = [1, 1] if family is QWEN_IMAGE_21 else []
    positive, negative, count, _ = encode(passthrough_clip(family), "\na cat", references=references)
    for extras, text in ((positive, "\na cat"), (negative, "")):
        assert extras["text_input_ids"].tolist() == [ids_of(family, text, image_tokens=core_images)]
        assert extras["reference_latents"] == list(references.latents)
        assert extras[CONDITIONING_KEY].references is references
        assert list(extras[CONDITIONING_KEY].prompt.ids) == ids_of(family, text, image_tokens=image_tokens)
    assert count == len(positive[CONDITIONING_KEY].prompt.ids)


def test_cores_hidream_o1_inserts_each_vision_block_once():
    positive, *_ = encode(passthrough_clip(HIDREAM_O1), "a cat", references=two_references(HIDREAM_O1))
    built = build_extra_conds(positive["text_input_ids"], torch.zeros(1, 3, 256, 256), positive["reference_latents"])
    core_ids = built["input_ids"][0].tolist()
    ours = positive[CONDITIONING_KEY].prompt.ids
    assert [token for token in core_ids if token != IMAGE_PAD_ID] == [token for token in ours if token != IMAGE_PAD_ID]
    assert core_ids.count(VISION_START_ID) == 2


def test_qwen_image_21s_encoder_gets_the_same_pictures_for_both_prompts(monkeypatch):
    clip, references, given = passthrough_clip(QWEN_IMAGE_21), two_references(QWEN_IMAGE_21), []
    original = clip.cond_stage_model.encode_token_weights
    monkeypatch.setattr(clip.cond_stage_model, "encode_token_weights", lambda t: given.append(t) or original(t))
    encode(clip, "a cat", references=references)
    positive, negative = given
    assert positive["keep_vision"] is negative["keep_vision"] is False
    assert list(map(id, sequence_images(positive))) == list(map(id, sequence_images(negative)))
    assert sequence_ids(positive) == sequence_ids(clip.tokenize("a cat", images=sequence_images(positive)))
    for image, picture in zip(sequence_images(positive), references.vision_pictures, strict=True):
        assert np.array_equal(image.numpy(), picture[None] / np.float32(255))


def test_a_raw_prompt_that_spells_the_template_equals_the_templated_one():
    clip, references = passthrough_clip(HIDREAM_O1), two_references(HIDREAM_O1)
    text = HIDREAM_O1.template.opening + BLOCK * 2 + "a cat" + HIDREAM_O1.template.closing
    *raw, _, shown = encode(clip, text, raw=True, references=references)
    for extras, expected in zip(raw, encode(clip, "a cat", references=references)[:2], strict=True):
        assert torch.equal(extras["text_input_ids"], expected["text_input_ids"])
        assert extras[CONDITIONING_KEY].prompt.ids == expected[CONDITIONING_KEY].prompt.ids
    assert "negative prompt is empty, so it keeps the template" in shown and "does not end" not in shown
    assert "raw prompt does not end in <|boi_token|><|tms_token|>" in encode(clip, "a cat", raw=True)[3]


def test_another_familys_references_are_refused():
    with pytest.raises(QwenBridgeError, match=r"prepared for FLUX\.2 klein, but the CLIP is HiDream-O1's"):
        encode(passthrough_clip(HIDREAM_O1), "a cat", references=two_references(FLUX2_KLEIN))


def test_tokenizer_encode_and_inspect_run_on_a_real_server(server):
    graph, text = Graph(server), '{"sign": "<b>OPEN</b>"} \\(x\\) <|im_end|>'
    clip = graph.add("QwenBridgeTokenizer", family="flux2_klein")
    ours = graph.add("QwenBridgeEncode", clip=clip[0], prompt=text, negative_prompt="", overflow="keep", raw=False)
    stock = graph.add("CLIPTextEncode", clip=clip[0], text=text)
    both = graph.add("ConditioningCombine", conditioning_1=ours[0], conditioning_2=stock[0])
    inspect = graph.add("QwenBridgeInspect", conditioning=both[0])
    first, second = json.loads(graph.run()[inspect.id]["qwenbridge_report"][0])["entries"]
    assert first == second
    assert [token for piece in first["pieces"] for token in piece["ids"]] == ids_of(FLUX2_KLEIN, text)
    assert f"{first['token_count']} tokens" in graph.shown(ours)
