"""Says what a picture of one flat shape on a flat background shows, without knowing how it was drawn."""

import numpy as np

from qwenbridge.demo import COLOURS, SHAPES

# A picture is clean when this share of its pixels has one of the two colours, and the rest are edges.
CLEAN_SHARE = 0.9
COLOUR_DISTANCE = 0.3


def _outline(shape, height, width):
    """The ideal shape that fills a box."""
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    return {"circle": x**2 + y**2 <= 1, "square": abs(x) <= 1, "triangle": 2 * abs(x) <= y + 1}[shape]


def _separate(image):
    """The names of the shape's colour and the background's, and the shape's mask."""
    image = np.asarray(image, dtype=np.float64)
    distances = np.linalg.norm(image[:, :, None] - np.array(list(COLOURS.values())) / 255, axis=-1)  # [H, W, colours]
    nearest = distances.argmin(axis=-1)
    border = np.concatenate([nearest[0], nearest[-1], nearest[:, 0], nearest[:, -1]])
    background = np.bincount(border).argmax()
    assert (nearest != background).mean() > 0.02, "The picture shows no shape."
    colour = np.bincount(nearest[nearest != background]).argmax()
    clean = (distances[:, :, [colour, background]].min(axis=-1) < COLOUR_DISTANCE).mean()
    assert clean > CLEAN_SHARE, f"Only {clean:.0%} of the picture has one of its two main colours."
    names = list(COLOURS)
    return names[colour], names[background], distances[:, :, colour] < distances[:, :, background]


def describe(image):
    """(colour, shape, background) of an image [H, W, 3] in 0..1. Fails on a muddy or misshapen picture."""
    colour, background, mask = _separate(image)
    rows, columns = (np.flatnonzero(mask.sum(axis=axis) > 2) for axis in (1, 0))
    box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    height, width = mask[box].shape
    assert 0.8 < height / width < 1.25, f"The shape is stretched to {width} x {height}."
    overlaps = {}
    for shape in SHAPES:
        ideal = np.zeros_like(mask)
        ideal[box] = _outline(shape, height, width)
        overlaps[shape] = (mask & ideal).sum() / (mask | ideal).sum()
    shape = max(overlaps, key=overlaps.get)
    assert overlaps[shape] > 0.87, f"The picture shows none of the shapes: {overlaps}."
    return colour, shape, background


def centre(image):
    """(x, y) of the shape's centre of mass, in pixels."""
    rows, columns = np.nonzero(_separate(image)[2])
    return float(columns.mean()), float(rows.mean())
