"""How FLUX.2 klein's and Qwen-Image 2.1's references are sized, against what diffusers' pipelines give their models."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import Flux2KleinPipeline, QwenImage21Pipeline
from diffusers.pipelines.qwenimage21.pipeline_qwenimage21 import calculate_dimensions
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import prepare_references
from support.editing import on_white
from support.processors import picture, pillow, qwen3_vl_processor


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
