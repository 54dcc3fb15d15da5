"""The judge of the demo's pictures, on pictures drawn by Pillow."""

import itertools

import numpy as np
import pytest
from PIL import Image, ImageDraw

from qwenbridge.demo import COLOURS, SHAPES
from support.shapes import centre, describe


def drawn(colour, shape, background, x=60, y=70, radius=30):
    image = Image.new("RGB", (128, 128), COLOURS[background])
    pen = ImageDraw.Draw(image)
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    corners = {
        "square": [(left, top), (right, top), (right, bottom), (left, bottom)],
        "triangle": [(x, top), (right, bottom), (left, bottom)],
        "diamond": [(x, top), (right, y), (x, bottom), (left, y)],
    }
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), fill=COLOURS[colour])
    else:
        pen.polygon(corners[shape], fill=COLOURS[colour])
    return np.asarray(image) / 255


def test_every_drawn_picture_is_described_rightly():
    for (colour, background), shape in itertools.product(itertools.permutations(COLOURS, 2), SHAPES):
        assert describe(drawn(colour, shape, background)) == (colour, shape, background)


def test_the_centre_is_where_the_shape_was_drawn():
    assert centre(drawn("red", "circle", "blue", x=40, y=90)) == pytest.approx((40, 90), abs=0.5)


BAD_PICTURES = {
    "noise": np.random.default_rng(0).random((128, 128, 3)),
    "blank": drawn("red", "circle", "red"),
    "another shape": drawn("red", "diamond", "blue"),
    "upside down": drawn("red", "triangle", "blue")[::-1],
    "washed out": 0.3 + 0.4 * drawn("red", "circle", "blue"),
    "double exposure": (drawn("red", "circle", "blue", 48, 48) + drawn("red", "circle", "blue", 80, 80)) / 2,
    "two shapes": np.maximum(drawn("white", "square", "black", 48, 48), drawn("white", "square", "black", 80, 80)),
}


@pytest.mark.parametrize("fault", BAD_PICTURES)
def test_a_bad_picture_is_not_passed(fault):
    with pytest.raises(AssertionError):
        describe(BAD_PICTURES[fault])
