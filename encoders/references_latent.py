"""References that reach the denoiser through a VAE: each capped at an area, or all scaled to one."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ..errors import QwenBridgeError
from ..families import MAX_PICTURE_SIDE, MAX_REFERENCE_ASPECT, Family
from ..notices import warn
from .image_processor import ImageProcessor
from .pixels import Size, crop_centre, to_pillow
from .prepared import References

CAPPED_STEP = 16
COMMON_AREA_STEP = 32  # one of Qwen3-VL's tokens
SMALL_SIDE = 384  # of the square whose area an image gets, where the vision tower sees it smaller than the VAE does

# The authors of the capped rule refuse references that are smaller or longer than this.
_SHORTEST_SIDE = 64
_LONGEST_ASPECT = 8


def prepare_capped(family: Family, images: Sequence[np.ndarray], target: Size | None, resolution: int) -> References:
    """Shrink what exceeds `resolution` squared, never enlarge, and crop to whole tokens."""
    pictures = [_capped(family, image, resolution, number) for number, image in enumerate(images, 1)]
    return References(family.name, *(target or pictures[0].size), tuple(map(np.array, pictures)))


def _capped(family: Family, image: np.ndarray, resolution: int, number: int) -> Image.Image:
    height, width = image.shape[:2]
    scale = min(1.0, math.sqrt(resolution**2 / (width * height))) if resolution else 1.0
    scaled = int(width * scale), int(height * scale)
    cropped = scaled[0] // CAPPED_STEP * CAPPED_STEP, scaled[1] // CAPPED_STEP * CAPPED_STEP
    if min(cropped) == 0:
        remedy = "Enlarge it." if min(width, height) < CAPPED_STEP else "Raise resolution."
        raise QwenBridgeError(
            f"Image {number} comes to {scaled[0]} x {scaled[1]}, and {family.title} needs {CAPPED_STEP} pixels "
            f"each way. {remedy}"
        )
    check_area(cropped, number)
    if min(width, height) < _SHORTEST_SIDE or max(width, height) > _LONGEST_ASPECT * min(width, height):
        warn(
            f"Image {number} is {width} x {height}. {family.title} is meant for sides of {_SHORTEST_SIDE} "
            f"or more and shapes up to {_LONGEST_ASPECT}:1, so it may follow this one poorly."
        )
    return crop_centre(to_pillow(image, "RGB").resize(scaled, Image.Resampling.LANCZOS), cropped)


def prepare_common_area(
    family: Family, images: Sequence[np.ndarray], target: Size | None, resolution: int
) -> References:
    """Scale each to about `resolution` squared. The VAE gets its alpha; the vision tower sees it over white."""
    sizes = [_common_area_size(image, resolution, number) for number, image in enumerate(images, 1)]
    pictures = [
        to_pillow(image, "RGBA").resize(size, Image.Resampling.LANCZOS)
        for image, size in zip(images, sizes, strict=True)
    ]
    processor = ImageProcessor()  # it enlarges only what has under 256 x 256 pixels
    seen = tuple(np.array(processor.resize(over_white(picture), number)) for number, picture in enumerate(pictures, 1))
    return References(family.name, *(target or sizes[0]), tuple(map(np.array, pictures)), seen, processor(seen))


def prepare_without_alpha(
    family: Family, images: Sequence[np.ndarray], target: Size | None, resolution: int, seen_side: int
) -> References:
    """The same in RGB. The vision tower's copy is scaled from the original, to about `seen_side` squared."""
    processor, pictures, seen = ImageProcessor.for_family(family), [], []
    for number, image in enumerate(images, 1):
        sizes = (_common_area_size(image, side, number) for side in (resolution, seen_side))
        picture, copy = (to_pillow(image, "RGB").resize(size, Image.Resampling.LANCZOS) for size in sizes)
        pictures.append(picture)
        seen.append(np.array(processor.resize(copy, number)))
    arrays = tuple(map(np.array, pictures))
    return References(family.name, *(target or pictures[0].size), arrays, tuple(seen), processor(seen))


def _common_area_size(image: np.ndarray, resolution: int, number: int) -> Size:
    height, width = image.shape[:2]
    if resolution:
        aspect = width / height
        width = math.sqrt(resolution**2 * aspect)
        height = width / aspect
    size = (
        max(1, round(width / COMMON_AREA_STEP)) * COMMON_AREA_STEP,
        max(1, round(height / COMMON_AREA_STEP)) * COMMON_AREA_STEP,
    )
    check_area(size, number)
    if max(size) > MAX_REFERENCE_ASPECT * min(size):
        raise QwenBridgeError(
            f"Image {number} is {image.shape[1]} x {image.shape[0]} and comes to {size[0]} x {size[1]}, which is "
            f"longer than the limit of {MAX_REFERENCE_ASPECT}:1. Crop it."
        )
    return size


def over_white(picture: Image.Image) -> Image.Image:
    white = Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture if picture.mode == "RGBA" else None)
    return white


def check_area(size: Size, number: int) -> None:
    if math.prod(size) > MAX_PICTURE_SIDE**2:
        raise QwenBridgeError(
            f"Image {number} comes to {size[0]} x {size[1]}, more pixels than the limit of {MAX_PICTURE_SIDE} x "
            f"{MAX_PICTURE_SIDE}. Give a smaller resolution, such as 1024."
        )
