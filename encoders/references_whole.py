"""A single reference that stays whole: it is mirrored outward to whole tokens, for the result to be cropped back."""

import math

import numpy as np
from PIL import Image

from ..families import MAX_PICTURE_SIDE, Family
from .pixels import Size, to_pillow
from .prepared import References
from .references_latent import CAPPED_STEP

_AREAS = 4  # it may have the area of so many references
_SHORTEST_SIDE = 64
_SHRINK = 0.995  # for another try, where rounding up to whole tokens has passed the area


def prepare(family: Family, image: np.ndarray, target: Size | None, resolution: int) -> References:
    area = max(_AREAS * resolution**2, _SHORTEST_SIDE**2) if resolution else math.inf
    width, height = size = _fitting((image.shape[1], image.shape[0]), area)
    canvas = _canvas(size)
    left, top = (canvas[0] - width) // 2, (canvas[1] - height) // 2
    margins = (top, canvas[1] - height - top), (left, canvas[0] - width - left), (0, 0)
    shrunk = np.array(to_pillow(image, "RGB").resize(size, Image.Resampling.LANCZOS))
    picture = np.pad(shrunk, margins, mode="reflect" if min(size) > CAPPED_STEP else "symmetric")
    crop = (left, top, left + width, top + height) if target in (None, canvas) and size != canvas else None
    return References(family.name, *(target or canvas), (picture,), crop=crop)


def _fitting(size: Size, area: float) -> Size:
    scale = min(1.0, math.sqrt(area / math.prod(size)), MAX_PICTURE_SIDE / max(size))
    while True:
        scaled = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
        if math.prod(_canvas(scaled)) <= area:
            return scaled
        scale *= _SHRINK


def _canvas(size: Size) -> Size:
    width, height = (max(side + -side % CAPPED_STEP, _SHORTEST_SIDE) for side in size)
    return width, height
