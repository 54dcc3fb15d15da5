"""How references for a VAE are sized, against what diffusers' pipelines and ComfyUI's nodes give their models."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from comfy_extras.nodes_qwen import TextEncodeQwenImageEditPlus
from diffusers import Flux2KleinPipeline, QwenImage21Pipeline
from diffusers.modular_pipelines.flux3.image_processor import Flux3ImageProcessor
from diffusers.pipelines.qwenimage21.pipeline_qwenimage21 import calculate_dimensions
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError, prepare_references
from support.editing import on_white
from support.processors import as_image, picture, pillow, qwen3_vl_processor


class Reached(Exception):
    """Stops a pipeline where it would first need a model."""


def given_to(pipeline, method, **call):
    """The arguments of `method` in a run of the pipeline."""

    def stop(*arguments, **named):
        raise Reached(arguments, named)

    setattr(pipeline, method, stop)
    with pytest.raises(Reached) as reached:
        pipeline(**call)
    return reached.value.args


def as_bytes(signed):
    return ((signed.squeeze(0).squeeze(1).movedim(0, -1) + 1) * 127.5).round().byte().numpy()


@pytest.mark.parametrize(
    ("size", "channels"),
    [((256, 128), 3), ((333, 517), 4), ((70, 500), 1), ((1024, 1024), 3), ((1025, 1024), 3), ((2001, 1333), 3)],
)
def test_klein_gives_its_vae_diffusers_pixels(size, channels):
    pipeline = Flux2KleinPipeline(None, None, None, None, None, is_distilled=True)
    pipeline.transformer = SimpleNamespace(config=SimpleNamespace(in_channels=128))
    pipeline.vae = SimpleNamespace(dtype=torch.float32)
    image = picture(*size, channels)
    opaque = on_white(image) if channels == 4 else image  # diffusers would drop the alpha
    call = {"image": pillow(opaque), "prompt_embeds": torch.zeros(1, 1, 1), "guidance_scale": 1}
    (expected,) = given_to(pipeline, "prepare_image_latents", **call)[1]["images"]
    references = prepare_references("flux2_klein", [image / np.float32(255)])
    np.testing.assert_array_equal(references.pictures[0], as_bytes(expected))
    assert (references.height, references.width) == expected.shape[2:]


@pytest.mark.parametrize("family", ["flux2_klein", "hidream_o1"])
def test_a_family_without_alpha_sees_the_picture_over_white_before_it_shrinks(family):
    image = picture(1100, 1000, 4)
    with_alpha, without = (
        prepare_references(family, [each], width=256, height=256).pictures[0] for each in (image, on_white(image))
    )
    np.testing.assert_array_equal(with_alpha, without)


@pytest.mark.parametrize(
    ("size", "channels", "resolution"),
    [((333, 517), 4, 1024), ((900, 500), 3, 384), ((70, 500), 1, 512), ((320, 320), 4, 320), ((90, 50), 4, 64)],
)
def test_qwen_image_21_gives_its_vae_and_its_tower_diffusers_pixels(size, channels, resolution):
    processor, image = qwen3_vl_processor(), picture(*size, channels)
    pipeline = QwenImage21Pipeline(None, None, None, processor, None)
    pipeline.transformer = SimpleNamespace(config=SimpleNamespace(in_channels=64))
    pipeline.text_encoder = encoder = Encoder()
    call = {"image": pillow(image), "prompt": "a cat", "output_resolution": resolution}
    ((expected,), _, _, height, width, *_), _ = given_to(pipeline, "prepare_latents", **call)

    references = prepare_references("qwen_image_21", [image / np.float32(255)], resolution=resolution)
    np.testing.assert_array_equal(references.pictures[0], as_bytes(expected))
    assert (references.width, references.height) == (width, height)
    np.testing.assert_array_equal(references.vision.image_grid_thw, encoder.inputs["image_grid_thw"])
    np.testing.assert_allclose(references.vision.pixel_values, encoder.inputs["pixel_values"], rtol=0, atol=1e-6)


class Encoder:
    """Only notes what the pipeline gives its text encoder."""

    model = SimpleNamespace(norm=torch.nn.Identity())

    def __call__(self, **inputs):
        self.inputs = inputs
        return SimpleNamespace(hidden_states=[inputs["input_ids"][..., None].float()])


@given(st.integers(16, 300), st.integers(16, 300), st.integers(4, 9))
def test_qwen_image_21_sizes_are_diffusers(width, height, steps):
    references = prepare_references("qwen_image_21", [np.zeros((height, width, 1), np.uint8)], resolution=32 * steps)
    assert (references.width, references.height) == calculate_dimensions((32 * steps) ** 2, width / height)[:2]


@given(st.sampled_from([("flux2_klein", 16), ("qwen_image_21", 32)]), st.integers(16, 300), st.integers(16, 300))
def test_at_its_own_size_the_first_reference_shares_the_targets_grid(rule, width, height):
    family, step = rule
    references = prepare_references(family, [picture(width, height), picture(64, 96)], resolution=0)
    assert references.pictures[0].shape[:2] == (references.height, references.width)
    assert references.width % step == references.height % step == 0
    assert max(abs(references.width - width), abs(references.height - height)) <= 16


@pytest.mark.parametrize(
    "size", [(256, 128), (333, 517), (70, 9), (1, 1), (2048, 2048), (2049, 2047), (3001, 1999), (5000, 300)], ids=str
)
def test_flux3_klein_keeps_one_image_whole_and_crops_back_as_diffusers_does(size):
    image = picture(*size)
    expected, told = Flux3ImageProcessor().preprocess(pillow(image), "fill")
    references = prepare_references("flux3_klein", [image])
    np.testing.assert_array_equal(references.pictures[0], as_bytes(expected))
    assert (references.height, references.width) == expected.shape[2:]
    assert (references.crop or (0, 0, references.width, references.height)) == told["reference_crop"]


def test_flux3_klein_caps_each_of_several_images_as_diffusers_does():
    images = [picture(333, 517), picture(2001, 1333)]
    references = prepare_references("flux3_klein", images)
    for image, ours in zip(images, references.pictures, strict=True):
        np.testing.assert_array_equal(ours, as_bytes(Flux3ImageProcessor().preprocess(pillow(image), "crop")[0]))
    assert (references.width, references.height, references.crop) == (320, 512, None)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 32, 64, 1024]))
def test_a_whole_image_lies_in_its_crop_and_within_its_area(width, height, resolution):
    image = picture(width, height)
    references = prepare_references("flux3_klein", [image], resolution=resolution)
    (canvas,) = references.pictures
    left, top, right, bottom = references.crop or (0, 0, references.width, references.height)
    assert canvas.shape[0] % 16 == canvas.shape[1] % 16 == 0
    if resolution in (32, 64):
        assert canvas[..., 0].size <= 4 * resolution**2
    else:
        np.testing.assert_array_equal(canvas[top:bottom, left:right], image)


def test_flux3_klein_takes_ten_images_and_crops_nothing_from_a_size_that_was_asked_for():
    assert len(prepare_references("flux3_klein", [picture(64, 64)] * 10).pictures) == 10
    with pytest.raises(QwenBridgeError, match=r"11 reference images. The limit is 10"):
        prepare_references("flux3_klein", [picture(64, 64)] * 11)
    assert prepare_references("flux3_klein", [picture(70, 70)], width=128, height=96).crop is None


@pytest.mark.parametrize("size", [(333, 517), (1500, 1100), (1024, 1024)], ids=str)
def test_krea_2_gives_its_vae_the_stock_nodes_pixels_to_the_nearest_level(size):
    image, given_to_vae = picture(*size), []
    clip = SimpleNamespace(tokenize=lambda *_, **named: named, encode_from_tokens_scheduled=lambda _: [])
    TextEncodeQwenImageEditPlus.execute(
        clip, "", SimpleNamespace(encode=given_to_vae.append), torch.tensor(as_image(image))
    )
    (ours,) = prepare_references("krea_2", [image]).pictures
    np.testing.assert_allclose(ours, 255 * given_to_vae[0][0], atol=0.501)
