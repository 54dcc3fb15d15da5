"""References as ComfyUI's TextEncodeQwenImageEditPlus sizes them: small for the vision tower, large for the VAE."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..families import Family
from .image_processor import ImageProcessor
from .pixels import Size, to_pillow
from .prepared import References
from .references_latent import SMALL_SIDE, check_area

TARGET_STEP = 16
_VAE_STEP = 8


def prepare(family: Family, images: Sequence[np.ndarray], target: Size | None, resolution: int) -> References:
    processor = ImageProcessor.of_stock_nodes(family)
    pictures, seen = [], []
    for number, image in enumerate(images, 1):
        check_area(size := _size(image, resolution, _VAE_STEP), number)
        levels = np.asarray(to_pillow(image, "RGB"))
        pictures.append(averaged(levels, size))
        small = Image.fromarray(averaged(levels, _size(image, SMALL_SIDE, 1)))
        seen.append(np.array(processor.resize(small, number)))
    target = target or _size(images[0], resolution, TARGET_STEP)
    return References(family.name, *target, tuple(pictures), tuple(seen), processor(seen))


def _size(image: np.ndarray, side: int, step: int) -> Size:
    """With about the area of a square of that side, or for 0 its own."""
    height, width = image.shape[:2]
    scale = math.sqrt(side**2 / (width * height)) if side else 1
    return max(1, round(width * scale / step)) * step, max(1, round(height * scale / step)) * step


def averaged(levels: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
    """Each new pixel is the mean of all old ones that it touches. Pillow's box filter takes only those it centres."""
    values: np.ndarray = levels
    for count in size[::-1]:
        old = len(values)
        runs = (values[index * old // count : -(-(index + 1) * old // count)] for index in range(count))
        values = np.stack([run.mean(axis=0, dtype=np.float32) for run in runs], axis=1)
    return np.rint(values).astype(np.uint8)
