"""Draws a layout as the model saw it in training: outlines on black, and a matching border on each reference."""

import math

from PIL import Image, ImageDraw, ImageOps

from ..errors import QwenBridgeError
from ..notices import warn
from .layout import Box, Layout
from .pixels import Size

Colour = tuple[int, int, int]
Corners = tuple[int, int, int, int]  # left, top, right, bottom, all inclusive

DRAWN_BOXES = 5
COLOURS: tuple[Colour, ...] = (
    (255, 0, 0),
    (0, 180, 0),
    (0, 0, 255),
    (204, 180, 0),
    (255, 0, 255),
    (0, 255, 255),
    (128, 0, 0),
    (0, 128, 0),
    (0, 0, 128),
    (128, 128, 0),
)
_ORDER = "The order is x1, x2, y1, y2: left, right, top, bottom."


def box_corners(box: Box, size: Size, number: int = 1) -> Corners:
    """A box in pixels. Its largest number tells the unit: up to 1 fractions, up to 100 percent, else pixels."""
    width, height = size
    described = f"Box {number}, [{', '.join(f'{value:g}' for value in box)}],"
    largest = max(map(abs, box))
    sides = (width, width, height, height)
    unit = 1 if largest <= 1 else 100
    pixels = [round(value if largest > 100 else value / unit * side) for value, side in zip(box, sides, strict=True)]
    x1, x2, y1, y2 = (min(max(value, 0), side - 1) for value, side in zip(pixels, sides, strict=True))
    if x1 == x2 or y1 == y2:
        raise QwenBridgeError(f"{described} covers no area of a {width} x {height} picture. {_ORDER}")
    if 1 < largest < 2:
        warn(f"{described} has a number over 1, so it is read as percent and is tiny. Keep fractions within 0 to 1.")
    if x1 > x2 or y1 > y2:
        warn(f"{described} ends before it starts, so its ends were swapped. {_ORDER}")
    if any(not 0 <= value <= side for value, side in zip(pixels, sides, strict=True)):
        warn(f"{described} was cut to the {width} x {height} picture.")
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def draw_layout(layout: Layout, size: Size) -> tuple[Image.Image, dict[int, Colour]]:
    """The layout picture, and the colour of each drawn box by its index. Larger boxes get thicker lines."""
    boxes = [box_corners(box, size, number) for number, box in enumerate(layout.boxes, 1)]
    areas = [(right - left) * (bottom - top) for left, top, right, bottom in boxes]
    ranked = sorted(range(len(boxes)), key=lambda index: -areas[index])
    if left_out := sorted(ranked[DRAWN_BOXES:]):
        numbers = ", ".join(str(index + 1) for index in left_out)
        warn(f"The model is shown only the {DRAWN_BOXES} largest boxes. Left out: {numbers}.")
    thickest = int(math.sqrt(size[0] * size[1]) * 0.05)
    thinning = max(1, thickest // DRAWN_BOXES)
    picture = Image.new("RGB", size)
    pen = ImageDraw.Draw(picture)
    for rank, index in enumerate(ranked[:DRAWN_BOXES]):
        pen.rectangle(boxes[index], outline=COLOURS[rank], width=max(thickest - rank * thinning, 5))
    return picture, dict(zip(ranked[:DRAWN_BOXES], COLOURS, strict=False))


def paint_border(picture: Image.Image, colour: Colour) -> Image.Image:
    """A copy whose outermost pixels have the colour."""
    thickness = int(math.sqrt(picture.width * picture.height) * 0.04)
    if 2 * thickness >= min(picture.size):
        return Image.new("RGB", picture.size, colour)
    return ImageOps.expand(ImageOps.crop(picture, thickness), thickness, colour)
