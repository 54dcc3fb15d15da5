"""Checks images as callers hold them, and turns them into 8 bits."""

import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..errors import QwenBridgeError
from ..families import MAX_REFERENCE_ASPECT, MAX_REFERENCE_PIXELS
from ..notices import notify

Size = tuple[int, int]  # width, height
ImageLike = Image.Image | np.ndarray

# Resizing and sharpening overshoot 0..1 by less than this. Further out, the image is on another scale.
_OVERSHOOT = 0.5
_ROWS_AT_ONCE = 128


def check_size(size: Size, number: int) -> None:
    width, height = size
    described = f"Image {number} is {width} x {height}"
    if min(size) == 0:
        raise QwenBridgeError(f"{described}, so it has no pixels. Check the crop or resize that made it.")
    if width * height > MAX_REFERENCE_PIXELS:
        raise QwenBridgeError(
            f"{described}, which is {width * height:,} pixels. The limit is {MAX_REFERENCE_PIXELS:,}: scale it down."
        )
    if max(size) > MAX_REFERENCE_ASPECT * min(size):
        raise QwenBridgeError(
            f"{described}, which is {max(size) / min(size):.1f}:1. The limit is {MAX_REFERENCE_ASPECT}:1: crop it."
        )


def as_list(images: Any) -> list[ImageLike]:
    """One image, or any number of them."""
    if isinstance(images, Image.Image) or getattr(images, "ndim", 4) < 4:
        return [images]
    if isinstance(images, str | bytes | dict) or not isinstance(images, Iterable):
        raise QwenBridgeError(f"The images are {reprlib.repr(images)}. Give Pillow images or arrays, in a list.")
    return list(images)


def checked_array(image: ImageLike, number: int) -> np.ndarray:
    """[H, W, 1, 3 or 4] in uint8, or in floats near 0..1. Anything else is refused."""
    if isinstance(image, Image.Image):
        check_size(image.size, number)
        try:
            image.load()  # Pillow reads a file only now
        except (OSError, ValueError) as error:
            raise QwenBridgeError(f"Image {number} cannot be read ({error}). Give a whole file, still open.") from error
        image = ImageOps.exif_transpose(image) if image.getexif() else image  # upright, as Load Image gives it
        if image.getbands() in (("I",), ("F",)):  # converting would clip 16-bit and float values, not scale them
            image = np.asarray(image)[..., None]
        else:
            image = image.convert("RGBA" if "A" in image.getbands() or "transparency" in image.info else "RGB")
    try:
        array = np.asarray(image)
    except (ValueError, TypeError, RuntimeError) as error:  # a ragged list, or a tensor that is not on the CPU
        raise QwenBridgeError(f"Image {number} is no array ({error}). Give a Pillow image or an array.") from error
    _check_array(array, number)
    return array


def _check_array(image: np.ndarray, number: int) -> None:
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4):
        raise QwenBridgeError(
            f"Image {number} has the shape {list(image.shape)}. Give [height, width, channels] with 1, 3 or 4 channels."
        )
    check_size((image.shape[1], image.shape[0]), number)
    if image.dtype == np.uint8:
        return
    if image.dtype.kind != "f":
        raise QwenBridgeError(f"Image {number} holds {image.dtype} values. Give uint8, or floats from 0 to 1.")
    low, high = float(image.min()), float(image.max())
    if not np.isfinite([low, high]).all():
        raise QwenBridgeError(f"Image {number} holds NaN or infinite values. Check the step that made it.")
    described = f"Image {number} has values from {low:.3g} to {high:.3g}"
    if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
        raise QwenBridgeError(f"{described}. Scale them to run from 0 to 1.")
    if round(low * 255) < 0 or round(high * 255) > 255:
        notify(f"{described}; they were clipped to 0 and 1.")


def to_8_bits(image: np.ndarray) -> NDArray[np.uint8]:
    if image.dtype == np.uint8:
        return image
    levels = np.empty(image.shape, np.uint8)
    for top in range(0, len(image), _ROWS_AT_ONCE):  # a whole copy in floats could take over a gigabyte
        rows = slice(top, top + _ROWS_AT_ONCE)
        levels[rows] = np.rint(np.clip(image[rows], 0, 1, dtype=np.float32) * 255)
    return levels


def to_pillow(image: np.ndarray, mode: str) -> Image.Image:
    """A checked array as RGB, where alpha is dropped, or as RGBA, where a missing alpha is opaque."""
    levels = to_8_bits(image)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels).convert(mode)


def crop_centre(picture: Image.Image, size: Size) -> Image.Image:
    left, top = (picture.width - size[0]) // 2, (picture.height - size[1]) // 2
    return picture.crop((left, top, left + size[0], top + size[1]))
