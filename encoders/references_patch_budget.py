"""References as pixel patches: the more there are, the smaller each one's patch copy and vision copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import QwenBridgeError
from .image_processor import ImageProcessor
from .layout import Layout
from .layout_drawing import COLOURS, draw_layout, paint_border
from .pixels import Size, crop_centre, to_pillow
from .prepared import References

PATCH = 32
OWN_ASPECT_SIDE = 2048  # a target that keeps its one reference's aspect has this side squared as its area

# Up to this many pictures: the patch budget in eighths of the target's longer side, and the vision budget.
_BUDGETS = ((1, 8, 384), (2, 6, 384), (4, 4, 384), (8, 3, 288), (math.inf, 2, 192))


@dataclass(frozen=True, eq=False)
class LayoutReferences(References):
    # The bordered images and the layout picture before their last resize, for a model that resizes by itself.
    sources: tuple[NDArray[np.uint8], ...] = ()


def budgets(count: int, target: Size) -> tuple[int, int]:
    """The sides of the squares whose areas each patch copy and each vision copy may fill."""
    eighths, vision_side = next(row[1:] for row in _BUDGETS if count <= row[0])
    return max(target) * eighths // 8, vision_side


def _halvings(size: Size, side: int) -> list[Size]:
    sizes = [size]
    while min(sizes[-1]) >= 2 * side:
        sizes.append((sizes[-1][0] // 2, sizes[-1][1] // 2))
    return sizes


def patch_copy_size(size: Size, side: int) -> Size:
    """The largest size in whole patches that keeps the aspect and stays within `side` squared."""
    width, height = _halvings(size, side)[-1]
    scale = math.sqrt(side * side / (width * height))
    widths, heights = (
        [whole(length * scale) // PATCH * PATCH for whole in (round, math.floor)] for length in (width, height)
    )
    return max(((w, h) for w in widths for h in heights if w * h <= side * side), key=math.prod)


def vision_copy_size(size: Size, side: int) -> Size:
    aspect = size[0] / size[1]
    width = math.sqrt(side * side * aspect)
    return int(width / PATCH) * PATCH, int(width / aspect / PATCH) * PATCH


def fit(picture: Image.Image, side: int, number: int) -> Image.Image:
    """Scale to cover the patch copy's size, then crop: nothing is stretched."""
    width, height = _require_area(patch_copy_size(picture.size, side), number)
    for half in _halvings(picture.size, side)[1:]:
        picture = picture.resize(half, Image.Resampling.BOX)
    shrink = min(picture.width / width, picture.height / height)
    cover = round(picture.width / shrink), round(picture.height / shrink)
    return crop_centre(picture.resize(cover, Image.Resampling.BICUBIC), (width, height))


def _require_area(size: Size, number: int) -> Size:
    if min(size) == 0:
        raise QwenBridgeError(
            f"Image {number} would be under {PATCH} pixels across at the size that the model gives it. "
            "Crop it closer to a square, use fewer images, or raise width and height."
        )
    return size


def prepare(family: str, images: Sequence[np.ndarray], target: Size | None, layout: Layout | None) -> References:
    """With no `target`, the one image keeps its aspect and the target shares its grid."""
    count = len(images) + (layout is not None)
    side, vision_side = budgets(count, target or (OWN_ASPECT_SIDE, OWN_ASPECT_SIDE))
    copies = [fit(to_pillow(image, "RGB"), side, number) for number, image in enumerate(images, 1)]
    width, height = target or copies[0].size
    if layout is not None:
        sources = _apply_layout(copies, layout, (width, height))
        # The authors fit the bordered images a second time, which can crop into the border.
        copies = [fit(source, side, number) for number, source in enumerate(sources, 1)]

    processor = ImageProcessor()
    seen = tuple(
        processor.resize(
            copy.resize(_require_area(vision_copy_size(copy.size, vision_side), number), Image.Resampling.LANCZOS),
            number,
        )
        for number, copy in enumerate(copies, 1)
    )
    prepared = (family, width, height, tuple(map(np.array, copies)), seen, processor(seen))
    if layout is None:
        return References(*prepared)
    return LayoutReferences(*prepared, has_layout=True, sources=tuple(map(np.array, sources)))


def _apply_layout(copies: list[Image.Image], layout: Layout, target: Size) -> list[Image.Image]:
    """Each copy bordered in its box's colour, then the layout picture."""
    picture, colours = draw_layout(layout, target)
    bordered = [
        paint_border(copy, colours.get(index, COLOURS[index % len(COLOURS)])) for index, copy in enumerate(copies)
    ]
    return [*bordered, picture]
