"""The Qwen3-VL processor against transformers'."""

import json
import subprocess
import sys

import numpy as np
import pytest
from comfy_server import REPOSITORY
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from transformers import Qwen2VLImageProcessor, Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from qwenbridge import ImageProcessor, PromptTokenizer, QwenBridgeError, encode_with_images
from support.processors import SETTINGS, picture, pillow, qwen3_vl_processor

BLOCK = "<|vision_start|><|image_pad|><|vision_end|>"
OTHER_SETTINGS = {
    "size": {"shortest_edge": 3136, "longest_edge": 40_000},
    "patch_size": 14,
    "temporal_patch_size": 1,
    "merge_size": 3,
    "image_mean": [0.48, 0.46, 0.41],
    "image_std": [0.27, 0.26, 0.28],
    "resample": 2,
}


def assert_same(ours, theirs, tolerance=1e-6):
    np.testing.assert_array_equal(ours.image_grid_thw, theirs["image_grid_thw"])
    np.testing.assert_allclose(ours.pixel_values, theirs["pixel_values"], rtol=0, atol=tolerance)
    assert ours.pixel_values.dtype == np.float32


@pytest.mark.parametrize("size", [(320, 256), (333, 517), (40, 50), (1, 1), (2000, 10)])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "CMYK"])
def test_pillow_images_of_any_size_and_mode(size, mode):
    image = pillow(picture(*size, 4)).convert(mode)
    assert_same(ImageProcessor()([image]), Qwen2VLImageProcessorPil(**SETTINGS)([image]))


def test_a_palette_with_a_transparent_colour():
    image = pillow(picture(320, 256)).quantize(4)
    image.info["transparency"] = 2
    assert_same(ImageProcessor()([image]), Qwen2VLImageProcessorPil(**SETTINGS)([image]))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_arrays_of_bytes_and_of_floats(channels):
    arrays = [picture(320, 256, channels), picture(100, 700, channels)]
    expected = Qwen2VLImageProcessorPil(**SETTINGS)(list(map(pillow, arrays)))
    assert_same(ImageProcessor()(arrays), expected)
    assert_same(ImageProcessor()([array.astype(np.float32) / 255 for array in arrays]), expected)


def test_the_torchvision_backend_differs_only_by_how_it_rounds_a_resize():
    theirs, whole, odd = Qwen2VLImageProcessor(**SETTINGS), pillow(picture(320, 256)), pillow(picture(333, 517))
    assert_same(ImageProcessor()([whole]), theirs([whole], return_tensors="pt"))
    assert_same(ImageProcessor()([odd]), theirs([odd], return_tensors="pt"), tolerance=2.01 / 127.5)


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_every_size_is_transformers(width, height):
    assume(max(width, height) <= 200 * min(width, height))
    assert ImageProcessor().resized_size((width, height)) == smart_resize(height, width, 32, 65536, 16777216)[::-1]


def test_a_batch_with_differing_image_counts_is_padded_on_the_left():
    texts = ["join them", "a cat", "make it blue, 蓝色"]
    images = [[pillow(picture(320, 256)), pillow(picture(50, 90))], [], [pillow(picture(400, 300))]]
    opening = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n<|im_start|>user\n"
    markers = [f"<image1>{BLOCK} <image2>{BLOCK}", "", f"<image1>{BLOCK}"]
    expected = qwen3_vl_processor()(
        text=[f"{opening}{a}{b}<|im_end|>\n<|im_start|>assistant\n" for a, b in zip(markers, texts, strict=True)],
        images=[image for group in images for image in group],
        padding=True,
        padding_side="left",
    )
    batch = encode_with_images(PromptTokenizer("qwen_image_21"), texts, images)
    assert_same(batch, expected)
    np.testing.assert_array_equal(batch.input_ids, expected["input_ids"])
    np.testing.assert_array_equal(batch.attention_mask, expected["attention_mask"])
    assert batch.attention_mask[:, 0].tolist() == [1, 0, 0]


def test_a_batch_without_images_has_no_patches():
    batch = encode_with_images(PromptTokenizer("qwen_image_21"), ["a cat"], [[]])
    assert (batch.pixel_values.shape, batch.image_grid_thw.shape) == ((0, 1536), (0, 3))


@pytest.mark.parametrize("place", [".", "processor"])
@pytest.mark.parametrize("older", [{}, {"min_pixels": 10_000, "max_pixels": 20_000}, {"do_normalize": False}])
def test_a_folders_preprocessor_config_is_followed(tmp_path, place, older):
    (tmp_path / place).mkdir(exist_ok=True)
    (tmp_path / place / "preprocessor_config.json").write_text(json.dumps(OTHER_SETTINGS | older))
    images = [pillow(picture(333, 517)), pillow(picture(20, 30))]
    assert_same(
        ImageProcessor.from_folder(tmp_path)(images), Qwen2VLImageProcessorPil.from_pretrained(tmp_path / place)(images)
    )


def test_a_folder_saved_by_transformers_gives_both_tokenizer_and_settings(tmp_path):
    theirs = qwen3_vl_processor()
    theirs.image_processor = Qwen2VLImageProcessorPil(**OTHER_SETTINGS)
    theirs.save_pretrained(tmp_path)
    text, image = f"{BLOCK}a cat", pillow(picture(333, 517))
    batch = encode_with_images(PromptTokenizer("qwen_image_21", tmp_path), [text], [[image]], raw=True)
    expected = theirs(text=[text], images=[image])
    assert_same(batch, expected)
    np.testing.assert_array_equal(batch.input_ids, expected["input_ids"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<html>", "preprocessor_config.json is not valid JSON"),
        ("[]", "holds no settings"),
        ('{"patch_size": 0}', "patch_size is 0"),
        ('{"size": 224}', "size is 224"),
        ('{"image_std": [1, 1]}', r"image_std is \[1, 1\]"),
    ],
)
def test_damaged_settings_are_refused(tmp_path, text, message):
    (tmp_path / "preprocessor_config.json").write_text(text)
    with pytest.raises(QwenBridgeError, match=message):
        ImageProcessor.from_folder(tmp_path)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 64, 64), np.float32), r"has the shape \[3, 64, 64\]"),
        (np.zeros((64, 64, 3), np.int64), "holds int64 values"),
        (np.full((64, 64, 3), 255.0), "has values from 255 to 255"),
        (np.zeros((1, 201, 3), np.uint8), "is 201 x 1.*200:1"),
        (np.broadcast_to(np.float32(0), (10_001, 10_000, 3)), "is 10000 x 10001.*100,000,000"),
    ],
    ids=["channels first", "integers", "floats to 255", "too long", "too large"],
)
def test_a_bad_image_is_refused_by_its_number(image, message):
    with pytest.raises(QwenBridgeError, match=f"Image 2 {message}"):
        ImageProcessor()([picture(8, 8), image])


def test_the_documented_examples_run_without_comfyui_torch_or_transformers(tmp_path):
    (tmp_path / "qwenbridge").symlink_to(REPOSITORY)
    page = (REPOSITORY / "docs" / "python-api.md").read_text("utf-8")
    examples = [part.partition("```")[0] for part in page.split("```python\n")[1:]]
    assert any("encode_with_images" in example for example in examples)
    check = "import sys\nassert not {'comfy', 'torch', 'transformers', 'mlx'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", "\n".join([*examples, check])], cwd=tmp_path, check=True)


def test_deep_pillow_images_are_not_clipped_to_8_bits():
    ramp = np.linspace(0, 1, 256 * 256, dtype=np.float32).reshape(256, 256)
    from_pillow, from_array = (ImageProcessor()([each]) for each in (Image.fromarray(ramp), ramp[..., None]))
    assert np.array_equal(from_pillow.pixel_values, from_array.pixel_values)
    with pytest.raises(QwenBridgeError, match="holds uint16 values"):
        ImageProcessor()([Image.fromarray((ramp * 65535).astype(np.uint16))])
