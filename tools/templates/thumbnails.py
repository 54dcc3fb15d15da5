"""A card for each workflow: its name and a line drawing of the task, which nobody would take for a model's output."""

from collections.abc import Sequence
from itertools import pairwise

from PIL import Image, ImageDraw, ImageFont

from .canvas import Workflow

SIDE = 400
ZOOM = 3  # Pillow draws without antialiasing
INK = "#f4f1ea"
BACKGROUNDS = {
    "QwenBridge": "#33394a",
    "HiDream-O1": "#5a3f86",
    "Z-Image": "#17646b",
    "FLUX.2 klein": "#8a4a26",
    "Qwen-Image 2.1": "#2b4f94",
    "Krea 2": "#7d2f4f",
    "FLUX 3 klein": "#4d6324",
    "Qwen-Image": "#1f5f7d",
}

# A stroke is "box" or "ring" with two corners, or "line" with its points, on a card of SIDE x SIDE.
Stroke = tuple[str, Sequence[int]]


def _picture(x: int, y: int = 110) -> list[Stroke]:
    hills = (x, y + 88, x + 36, y + 50, x + 62, y + 78, x + 78, y + 64, x + 110, y + 92)
    return [("box", (x, y, x + 110, y + 110)), ("line", hills), ("ring", (x + 70, y + 18, x + 92, y + 40))]


def _lines(x: int, y: int, *lengths: int) -> list[Stroke]:
    return [("line", (x, y + 22 * row, x + length, y + 22 * row)) for row, length in enumerate(lengths)]


def _boxes(y: int, *edges: int) -> list[Stroke]:
    return [("box", (left, y, right - 10, y + 32)) for left, right in pairwise(edges)]


_ARROW: list[Stroke] = [("line", (180, 165, 220, 165)), ("line", (206, 151, 220, 165, 206, 179))]

SYMBOLS: dict[str, list[Stroke]] = {
    "shapes": [
        ("ring", (55, 125, 135, 205)),
        ("box", (160, 125, 240, 205)),
        ("line", (303, 205, 260, 205, 303, 125, 346, 205, 303, 205)),
    ],
    "tokens": [*_boxes(105, 70, 120, 220, 260, 340), *_boxes(149, 70, 180, 230, 340), *_boxes(193, 70, 140, 200, 280)],
    "write": [*_lines(55, 132, 100, 84, 100, 56), *_ARROW, *_picture(240)],
    "edit": [*_picture(50), *_ARROW, *_picture(240), ("ring", (256, 124, 264, 132)), ("ring", (282, 134, 290, 142))],
    "style": [
        *_picture(50),
        ("line", (184, 165, 216, 165)),
        ("line", (200, 149, 200, 181)),
        *_lines(245, 132, 100, 84, 100, 56),
    ],
    "edges": [("ring", (70, 125, 150, 205)), *_ARROW, *_picture(240)],
    "layout": [("box", (105, 95, 295, 235)), ("box", (124, 135, 190, 218)), ("box", (208, 112, 276, 218))],
    "mask": [*_picture(145), ("line", (160, 142, 176, 124, 168, 152, 192, 126, 184, 152, 202, 134))],
    "cut out": [*_picture(50), *_ARROW, ("ring", (270, 140, 320, 190))],
    "stack": [*_picture(75), ("line", (204, 165, 236, 165)), ("line", (220, 149, 220, 181)), *_boxes(149, 255, 335)],
    "grow": [*_lines(75, 165, 80), *_ARROW, *_lines(245, 110, 100, 84, 100, 92, 100, 56)],
}


def thumbnail(workflow: Workflow) -> Image.Image:
    card = Image.new("RGB", (SIDE * ZOOM, SIDE * ZOOM), BACKGROUNDS[workflow.model])
    pen = ImageDraw.Draw(card)
    for kind, coordinates in SYMBOLS[workflow.symbol]:
        points, width = [ZOOM * value for value in coordinates], 5 * ZOOM
        if kind == "box":
            pen.rounded_rectangle(points, 8 * ZOOM, outline=INK, width=width)
        elif kind == "ring":
            pen.ellipse(points, outline=INK, width=width)
        else:
            pen.line(points, INK, width, joint="curve")
    for text, size, y in ((workflow.model, 40, 290), (workflow.task, 28, 335)):
        pen.text((SIDE * ZOOM / 2, y * ZOOM), text, INK, ImageFont.load_default(size * ZOOM), anchor="mm")
    return card.reduce(ZOOM)
