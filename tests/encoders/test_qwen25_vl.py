"""Qwen-Image's prompts and images, from text and pixels to conditioning, against transformers, diffusers and core."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import nodes
import numpy as np
import pytest
import torch
from comfy.text_encoders.qwen_image import QwenImageTokenizer
from comfy_extras.nodes_qwen import TextEncodeQwenImageEdit, TextEncodeQwenImageEditPlus
from comfy_extras.nodes_textgen import TextGenerate
from diffusers import QwenImagePipeline
from hypothesis import given, settings
from hypothesis import strategies as st

from qwenbridge import (
    FAMILIES,
    ImageProcessor,
    PromptTokenizer,
    QwenBridgeError,
    encode_with_images,
    prepare_references,
)
from qwenbridge.encoders.clip_tokenizer import family_of, sequence_ids
from qwenbridge.encoders.passthrough import passthrough_clip
from qwenbridge.encoders.positions import text_positions
from qwenbridge.encoders.report import conditioning_report
from qwenbridge.engine import text_encoder
from qwenbridge.engine.vision import encode_images
from qwenbridge.loading.loaders import load_text_encoder
from support import calls, oracles, tiny
from support.compare import relative_error
from support.engine import noise, open_weights
from support.processors import as_image, picture, pillow, qwen25_vl_processor, qwen_tokenizer
from support.prompts import CASES

FAMILY = FAMILIES["qwen_image"]
PLAIN = [case["prompt"] for case in CASES if "<|" not in case["prompt"] and "<think>" not in case["prompt"]]
both_engines = pytest.mark.parametrize("engine", ["mlx", "torch"])


@pytest.fixture(autouse=True)
def as_in_a_job():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def clips(files):
    return cache(lambda engine: calls.load(files["qwen_image"], engine).clip)


@pytest.fixture(scope="module")
def encoder():
    return oracles.transformers_qwen25_vl(tiny.QWEN25_VL, tiny.weights(tiny.QWEN25_VL))


@pytest.fixture(scope="module")
def pipeline(encoder):
    return QwenImagePipeline(None, None, encoder, qwen_tokenizer(), None)


def test_ids_equal_diffusers(pipeline):
    for prompt in PLAIN:
        expected = qwen_tokenizer()(pipeline.prompt_template_encode.format(prompt)).input_ids
        assert list(PromptTokenizer(FAMILY).encode(prompt).ids) == expected


@pytest.mark.parametrize(("node", "images"), [(TextEncodeQwenImageEdit, 1), (TextEncodeQwenImageEditPlus, 2)])
def test_the_stock_edit_nodes_get_cores_ids_and_the_packs_templates(node, images):
    def ids(tokenizer, count):
        clip = SimpleNamespace(tokenize=tokenizer.tokenize_with_weights, encode_from_tokens_scheduled=sequence_ids)
        return node.execute(clip, "a cat", None, *torch.rand(count, 1, 32, 32, 3))[0]

    core, ours = QwenImageTokenizer(), passthrough_clip(FAMILY).tokenizer
    assert family_of(SimpleNamespace(tokenizer=core)) is FAMILY
    assert [ids(ours, count) for count in (0, images)] == [ids(core, count) for count in (0, images)]
    edition = FAMILY.first_edition if images == 1 else FAMILY
    assert list(PromptTokenizer(edition).encode("a cat", image_tokens=[1] * images).ids) == ids(core, images)


@both_engines
@pytest.mark.parametrize("prompt", ["", "\na (red:1.2) cat, “你好”"], ids=["empty", "newline"])
def test_the_conditioning_equals_diffusers(clips, pipeline, engine, prompt):
    clip, expected = clips(engine), pipeline.encode_prompt(prompt, "cpu")[0]
    for ((states, _),) in (nodes.CLIPTextEncode().encode(clip, prompt)[0], calls.encode(clip, prompt).positive):
        assert states.shape == expected.shape
        assert relative_error(states, expected) < 1e-4


def test_heads_share_their_keys_as_in_transformers(tmp_path):
    decoder = replace(tiny.QWEN25_VL.decoder, width=512, heads=4, key_heads=2, vocabulary=64)
    architecture, ids = replace(tiny.QWEN25_VL, decoder=decoder), np.arange(20)
    model = text_encoder.Model(open_weights(tiny.save(tiny.weights(architecture), tmp_path / "wide.safetensors")))
    theirs = oracles.transformers_qwen25_vl(architecture, tiny.weights(architecture)).model
    ours = model.final_norm(model(ids, text_positions(ids), [3]))
    assert relative_error(ours, theirs(torch.tensor(ids)[None]).last_hidden_state[0]) < 1e-4


@pytest.fixture(scope="module")
def tower_weights(models, files):
    return open_weights(models / "text_encoders" / files["qwen_image"].text_encoder_name).at("model.visual")


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 10), st.integers(1, 10)), min_size=1, max_size=3))
def test_the_tower_equals_transformers_with_whole_and_cut_windows(tower_weights, encoder, tokens):
    grids = np.array([(1, 2 * rows, 2 * columns) for rows, columns in tokens])
    pixels = noise(grids.prod(axis=1).sum(), 1176)
    (ours,) = encode_images(tower_weights, tiny.QWEN25_VL.tower, pixels, grids)
    assert relative_error(ours, encoder.model.visual(torch.tensor(pixels), torch.tensor(grids)).pooler_output) < 1e-4


def test_the_python_api_gives_what_transformers_processor_does(tmp_path):
    images, processor = [picture(100, 37), picture(20, 20), picture(310, 290)], qwen25_vl_processor()
    ours = encode_with_images(PromptTokenizer("qwen_image"), ["a cat"], [images])
    text = PromptTokenizer(FAMILY).decode(PromptTokenizer(FAMILY).encode("a cat", image_tokens=[1] * 3).ids)
    theirs = processor(text=[text], images=list(map(pillow, images)), return_tensors="np")
    assert np.array_equal(ours.input_ids, theirs.input_ids)
    assert np.array_equal(ours.image_grid_thw, theirs.image_grid_thw)
    assert np.allclose(ours.pixel_values, theirs.pixel_values, atol=1e-5)
    processor.save_pretrained(tmp_path)
    assert ImageProcessor.from_folder(tmp_path) == ImageProcessor.for_family("qwen_image")


def test_the_stock_node_gives_on_mlx_what_cores_encoder_does(clips):
    """But for the rounding to 8 bits in Pillow's resize."""
    images = [torch.from_numpy(as_image(picture(*size))) for size in ((48, 48), (60, 60))]
    ours, core = (
        TextEncodeQwenImageEditPlus.execute(clips(each), "a cat", None, *images)[0] for each in ("mlx", "torch")
    )
    assert relative_error(ours[0][0], core[0][0]) < 1e-2
    whole_tokens = [torch.from_numpy(as_image(picture(140, 56)))]
    ours, core = (
        clips(each).encode_from_tokens(clips(each).tokenize("a", images=whole_tokens)) for each in ("mlx", "torch")
    )
    assert relative_error(ours, core) < 1e-4


def test_clip_set_last_layer_leaves_out_the_final_norm_on_both_engines(clips):
    for layer in (-1, -2):
        changed = (nodes.CLIPSetLastLayer().set_last_layer(clips(each), layer)[0] for each in ("mlx", "torch"))
        ours, core, plain = (calls.encode(clip).positive[0][0] for clip in (*changed, clips("mlx")))
        assert relative_error(ours, core) < 1e-4 < 1e-2 < relative_error(ours, plain)


@both_engines
@pytest.mark.parametrize("images", [0, 1])
def test_generate_text_writes_what_transformers_does(clips, encoder, engine, images):
    image = picture(140, 56)
    shown = {"image": torch.from_numpy(as_image(image))} if images else {}
    (text,) = TextGenerate.execute(clips(engine), "a cat", 6, {"sampling_mode": "off"}, thinking=False, **shown)
    markers = "<|vision_start|><|image_pad|><|vision_end|>" * images
    chat = f"<|im_start|>user\n{markers}a cat<|im_end|>\n<|im_start|>assistant\n"
    inputs = qwen25_vl_processor()(text=[chat], images=[pillow(image)] * images or None, return_tensors="pt")
    reply = encoder.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert text == qwen_tokenizer().decode(reply)


def test_the_first_edition_takes_one_image_and_the_inspector_knows_its_template(clips):
    image = picture(64, 64)
    with pytest.raises(QwenBridgeError, match="The limit is 1: use fewer"):
        prepare_references(FAMILY, [image, image], first_edition=True)
    assert "first_edition has no effect" in calls.warned(prepare_references, "krea_2", [image], first_edition=True)
    references = prepare_references(FAMILY, [image], resolution=64, first_edition=True)
    (entry,) = conditioning_report(calls.encode(clips("mlx"), references=references).positive)["entries"]
    assert "".join(piece["text"] for piece in entry["pieces"] if piece["role"] == "prompt") == "a cat"


@both_engines
def test_a_file_without_a_tower_may_be_plain_qwen25_and_says_so(models, clips, engine):
    tensors = {name: each for name, each in tiny.weights(tiny.QWEN25_VL).items() if "visual" not in name}
    path, loaded = tiny.save(tensors, models / "text_encoders" / "no_tower.safetensors"), []
    warning = calls.warned(lambda: loaded.append(load_text_encoder(path.name, FAMILY, engine, "none", "float32")))
    assert "may be plain Qwen2.5" in warning
    assert torch.equal(*(calls.encode(clip).positive[0][0] for clip in (*loaded, clips(engine))))
    with pytest.raises(QwenBridgeError, match="has no vision tower"):
        TextEncodeQwenImageEditPlus.execute(loaded[0], "a cat", None, torch.rand(1, 32, 32, 3))
    path.unlink()
