"""How prompts name reference images."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge.encoders.reference_names import check_named_images, named_images, reference_name
from qwenbridge.families import FAMILIES, FLUX2_KLEIN, HIDREAM_O1, MAX_REFERENCES, QWEN_IMAGE_21, Z_IMAGE
from support import calls

NAMING = [family for family in FAMILIES.values() if family.reference_name]


@pytest.mark.parametrize("wording", ["<image3>", "image 3", "Image3", "image_3", "Picture 3", "Figure 3", "图3"])
def test_each_usual_wording_is_found(wording):
    assert named_images(f"the hat from {wording}. 把{wording}的帽子") == {wording: 3}


@pytest.mark.parametrize(
    "prompt",
    [
        "make the image 2x larger, the picture 3 times brighter",
        "crop the image 4:3, turn the image 90 degrees, make the image 10% darker, scale the image 1.5 fold",
        "a figure 3D printed, an image 1024 wide, configure 2 lamps",
        'a sign that reads "image 3" or “图3”',
    ],
)
def test_other_numbers_and_lettering_name_no_image(prompt):
    assert named_images(prompt) == {}


@given(st.sampled_from(NAMING), st.integers(1, MAX_REFERENCES), st.integers(2, MAX_REFERENCES), st.text("ab ,.\n猫"))
def test_a_familys_own_wording_is_warned_of_only_past_the_last_image(family, number, count, words):
    prompt = f"{words} {reference_name(family, number, count)} {words}"
    assert bool(calls.shown(check_named_images, family, prompt, count)) == (number > count)


@pytest.mark.parametrize(
    ("family", "prompt", "count", "warning"),
    [
        (QWEN_IMAGE_21, "<image3>", 2, "names <image3>, but the images are 1 to 2."),
        (QWEN_IMAGE_21, "<image1>", 0, "names <image1>, but this node gets no references."),
        (QWEN_IMAGE_21, "image 2", 2, "says image 2, but Qwen-Image 2.1 knows that image as <image2>."),
        (QWEN_IMAGE_21, "<image1> or image 1", 1, None),
        (FLUX2_KLEIN, "image 0", 2, "names image 0, but the images are 1 to 2."),
        (FLUX2_KLEIN, "Figure 2", 2, None),
        (HIDREAM_O1, "image 2", 1, "there is only image 1."),
        (Z_IMAGE, "figure 2", 0, None),
    ],
)
def test_what_is_warned_of(family, prompt, count, warning):
    shown = calls.shown(check_named_images, family, prompt, count)
    assert warning in shown if warning else not shown
