"""The Python API with what callers really pass: it works, or raises QwenBridgeError."""

import io
import json
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

from qwenbridge import (
    ImageProcessor,
    PromptTokenizer,
    QwenBridgeError,
    encode_with_images,
    parse_layout,
    prepare_references,
)

PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8))
TOKENIZER = PromptTokenizer("qwen_image_21")
SLIPS = (None, 7, 0.5, "a cat", b"a cat", ["a cat"], [None], [[1], [1, 2]], {"a": 1}, PHOTO, [PHOTO], np.zeros((2, 2)))
CALLS = {
    "PromptTokenizer": lambda value: PromptTokenizer(value),
    "encode": TOKENIZER.encode,
    "image_tokens": lambda value: TOKENIZER.encode("a cat", image_tokens=value),
    "encode_batch": TOKENIZER.encode_batch,
    "count": TOKENIZER.count,
    "cut": lambda value: TOKENIZER.cut(value, 30),
    "decode": TOKENIZER.decode,
    "processor": ImageProcessor(),
    "texts": lambda value: encode_with_images(TOKENIZER, value, [[]]),
    "images": lambda value: encode_with_images(TOKENIZER, ["a cat"], value),
    "parse_layout": parse_layout,
    "references": lambda value: prepare_references("flux2_klein", value),
    "layout": lambda value: prepare_references("hidream_o1", [PHOTO], width=64, height=64, layout=value),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_value_of_another_type_works_or_is_named(call):
    refused = 0
    for value in SLIPS:
        refused += 1
        with suppress(QwenBridgeError):
            CALLS[call](value)
            refused -= 1
    assert refused >= len(SLIPS) - 3


OPTIONS = {
    "max_length": lambda value: TOKENIZER.encode("a cat " * 99, max_length=value, overflow="trim").ids,
    "max_length of cut": lambda value: TOKENIZER.cut("a cat " * 99, value),
    "pad_to": lambda value: TOKENIZER.encode_batch(["a cat"], pad_to=value).input_ids.shape,
    "width": lambda value: prepare_references("flux2_klein", PHOTO, width=value, height=64).width,
    "height": lambda value: prepare_references("hidream_o1", PHOTO, width=64, height=value).height,
    "resolution": lambda value: prepare_references("qwen_image_21", PHOTO, resolution=value).width,
    "size": lambda value: ImageProcessor().resized_size((value, 64)),
    "patch_size": lambda value: ImageProcessor(patch_size=value)(PHOTO).token_counts,
}


@pytest.mark.parametrize("option", OPTIONS)
def test_a_whole_number_may_be_of_any_type_and_nothing_else_is_taken_for_one(option):
    assert repr(OPTIONS[option](64.0)) == repr(OPTIONS[option](64))
    assert OPTIONS[option](np.int64(64)) == OPTIONS[option](64)
    for value in ("64", 64.5, float("nan"), float("inf"), True, [64]):
        with pytest.raises(QwenBridgeError, match=f"{option.split()[0]} is .*whole number"):
            OPTIONS[option](value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TOKENIZER.encode("a cat", system_prompt=["Draw."]), r"system_prompt is \['Draw.'\]"),
        (lambda: PromptTokenizer("z_image", 512).encode("a cat"), "folder is 512"),
        (lambda: ImageProcessor.from_folder(None), "folder is None"),
        (lambda: ImageProcessor(resample=np.array([1, 2])), "resample is array"),
        (lambda: ImageProcessor().resized_size(PHOTO), "size is <PIL"),
        (lambda: ImageProcessor()(np.zeros((48, 64), np.uint8)), r"has the shape \[48, 64\]"),
        (lambda: encode_with_images("qwen_image_21", ["a cat"], [[]]), "tokenizer is 'qwen_image_21'"),
        (lambda: encode_with_images(TOKENIZER, ["a cat"], [[]], processor="models"), "processor is 'models'"),
    ],
)
def test_another_wrong_argument_is_named(call, message):
    with pytest.raises(QwenBridgeError, match=message):
        call()


def test_a_size_may_be_any_two_whole_numbers():
    assert ImageProcessor().resized_size(map(int, ["640", "480"])) == (640, 480)


def test_a_photo_whose_file_is_cut_short_is_named():
    file = io.BytesIO()
    PHOTO.save(file, "JPEG")
    with pytest.raises(QwenBridgeError, match=r"Image 2 cannot be read \(image file is truncated"):
        ImageProcessor()([PHOTO, Image.open(io.BytesIO(file.getvalue()[:2000]))])


@pytest.mark.parametrize(
    ("value", "message"), [(None, "The prompt is None. Give a string"), (["a cat"], "For several, use encode_batch")]
)
def test_a_prompt_that_is_no_string_is_not_taken_for_an_empty_one(value, message):
    with pytest.raises(QwenBridgeError, match=message):
        TOKENIZER.encode(value)


def test_one_image_needs_no_list():
    expected = ImageProcessor()([PHOTO]).pixel_values
    for image in (PHOTO, np.asarray(PHOTO), torch.tensor(np.asarray(PHOTO))):
        assert np.array_equal(ImageProcessor()(image).pixel_values, expected)


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (8, 1), (3, 2), (6, 3)])
def test_a_jpeg_with_an_exif_rotation_is_upright(orientation, turns):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    PHOTO.save(file, "JPEG", exif=exif)
    upright = np.rot90(np.asarray(Image.open(file)), turns)
    assert np.array_equal(ImageProcessor()([Image.open(file)]).pixel_values, ImageProcessor()([upright]).pixel_values)
    assert np.array_equal(prepare_references("flux2_klein", [Image.open(file)]).pictures[0], upright)


def from_config(folder, **settings):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return ImageProcessor.from_folder(folder)


@pytest.mark.parametrize("names", [("min_pixels", "max_pixels"), ("shortest_edge", "longest_edge")])
def test_either_spelling_of_size_is_honoured(tmp_path, names):
    processor = from_config(tmp_path, size=dict(zip(names, (3136, 200704), strict=True)))
    assert processor == ImageProcessor(min_pixels=3136, max_pixels=200704)


def test_whole_numbers_with_a_point_are_honoured(tmp_path):
    processor = from_config(tmp_path, size={"min_pixels": 3136.0, "max_pixels": 4096.0}, patch_size=8.0, resample=2.0)
    expected = ImageProcessor(min_pixels=3136, max_pixels=4096, patch_size=8, resample=2)
    assert np.array_equal(processor(PHOTO).pixel_values, expected(PHOTO).pixel_values)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *product(
            ("image_mean", "image_std", "rescale_factor", "max_pixels", "resample"), (float("nan"), "1", [[1], 2])
        ),
        ("image_std", [0.5, 0, 0.5]),
        ("image_mean", [0.5, float("inf"), 0.5]),
        ("do_resize", "false"),
        ("size", {"height": 224, "width": 224}),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(tmp_path, name, value):
    with pytest.raises(QwenBridgeError, match=f"processor's {name} is"):
        from_config(tmp_path, **{name: value})
