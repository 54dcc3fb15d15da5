"""The image processor of Qwen3-VL and Qwen2.5-VL: resize to whole tokens, normalise, and cut into patches."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import QwenBridgeError
from ..families import Family, get_family
from ..notices import notify
from .arguments import folder_path, is_whole, listed, refuse_argument
from .pixels import ImageLike, Size, as_list, checked_array, to_pillow
from .prepared import VisionInput

# transformers 5 saves the settings in the first, under "image_processor", and prefers it when loading.
_CONFIG_NAMES = ("processor_config.json", "preprocessor_config.json")
# What may stand under "size". All four are areas.
_SIZE_NAMES = {
    "shortest_edge": "min_pixels",
    "longest_edge": "max_pixels",
    "min_pixels": "min_pixels",
    "max_pixels": "max_pixels",
}
_SWITCHES = ("do_resize", "do_rescale", "do_normalize")
# By kind of encoder, the settings that are not Qwen3-VL's.
_OTHER_SETTINGS: dict[str, dict[str, Any]] = {
    "Qwen2.5-VL": {
        "min_pixels": 56 * 56,
        "max_pixels": 3584 * 3584,
        "patch_size": 14,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    }
}


@dataclass(frozen=True)
class ImageProcessor:
    """Settings named as in `preprocessor_config.json`, with Qwen3-VL's values. Resampling is Pillow's."""

    min_pixels: int = 256 * 256
    max_pixels: int = 4096 * 4096
    patch_size: int = 16
    temporal_patch_size: int = 2
    merge_size: int = 2
    image_mean: float | tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: float | tuple[float, ...] = (0.5, 0.5, 0.5)
    rescale_factor: float = 1 / 255
    resample: int = Image.Resampling.BICUBIC
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True

    def __post_init__(self) -> None:
        for name in ("min_pixels", "max_pixels", "patch_size", "temporal_patch_size", "merge_size"):
            value = getattr(self, name)
            if not is_whole(value) or value < 1:
                raise QwenBridgeError(f"The image processor's {name} is {value!r}. Give a whole number above 0.")
            object.__setattr__(self, name, int(value))
        for name in ("image_mean", "image_std"):
            values = np.atleast_1d(np.array(getattr(self, name), object))
            if values.shape not in ((1,), (3,)) or not all(map(_is_number, values)):
                raise QwenBridgeError(f"The image processor's {name} is {values.tolist()}. Give one or three numbers.")
        for name, is_right, wanted in (
            ("image_std", np.all(self.image_std) or not self.do_normalize, "numbers other than 0"),
            ("rescale_factor", _is_number(self.rescale_factor), "a number"),
            ("resample", is_whole(self.resample) and 0 <= self.resample <= 5, "one of Pillow's filters, from 0 to 5"),
            *((name, getattr(self, name) in (True, False), "true or false") for name in _SWITCHES),
        ):
            if not is_right:
                raise QwenBridgeError(f"The image processor's {name} is {getattr(self, name)!r}. Give {wanted}.")

    @classmethod
    def for_family(cls, family: str | Family) -> "ImageProcessor":
        """With the settings that come with the family's vision tower."""
        use = get_family(family).encoder
        return cls(**_OTHER_SETTINGS.get(use.kind, {})) if use else cls()

    @classmethod
    def of_stock_nodes(cls, family: Family) -> "ImageProcessor":
        """The same, but resampling as ComfyUI's encoder for the family does."""
        assert family.encoder is not None
        return replace(cls.for_family(family), resample=Image.Resampling[family.encoder.resample])

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str], family: str | Family | None = None) -> "ImageProcessor":
        """The settings saved in a model folder, at its top or under `processor/`. Any others are the family's."""
        saved = _read_settings(folder_path(folder))
        size = saved.get("size") or {}
        if not isinstance(size, dict) or any(size[key] is not None for key in size.keys() - _SIZE_NAMES.keys()):
            raise QwenBridgeError(f"The image processor's size is {size!r}. Give shortest_edge and longest_edge.")
        settings = {setting: size[key] for key, setting in _SIZE_NAMES.items() if size.get(key) is not None}
        settings |= {field.name: saved[field.name] for field in fields(cls) if saved.get(field.name) is not None}
        given: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in settings.items()
            if value is not None
        }
        return replace(cls() if family is None else cls.for_family(family), **given)

    def __call__(self, images: ImageLike | Sequence[ImageLike]) -> VisionInput:
        """Pillow images, or [H, W, C] arrays of uint8 or of floats in 0..1. RGB floats are rounded only to resize."""
        sized = [self.resize(image, number) for number, image in enumerate(as_list(images), 1)]
        side = self.patch_size
        grids = np.array([(1, image.shape[0] // side, image.shape[1] // side) for image in sized], np.int64)
        grids = grids.reshape(-1, 3)
        counts = grids.prod(axis=1)
        values = np.empty((counts.sum(), 3, self.temporal_patch_size, side * side), np.float32)
        for image, patches in zip(sized, np.split(values, counts.cumsum()), strict=False):
            self._write_patches(image, patches)
        return VisionInput(values.reshape(-1, math.prod(values.shape[1:])), grids, self.merge_size)

    def resized_size(self, size: Size) -> Size:
        """The nearest size in whole tokens whose area lies within the limits."""
        sides = listed("size", size)
        if len(sides) != 2 or not all(is_whole(side) and side > 0 for side in sides):
            refuse_argument("size", size, "a width and a height, as whole numbers above 0")
        step, area = self.patch_size * self.merge_size, math.prod(sides)
        across, down = (round(side / step) for side in sides)
        if across * down * step**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            across, down = (max(1, math.floor(side / shrink / step)) for side in sides)
        elif across * down * step**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            across, down = (math.ceil(side * grow / step) for side in sides)
        return across * step, down * step

    def resize(self, image: ImageLike, number: int = 1) -> np.ndarray:
        """[H, W, 3]: the picture that is cut into patches. White shows through any transparency."""
        array = checked_array(image, number)
        height, width, channels = array.shape
        if channels == 4:
            white = Image.new("RGBA", (width, height), "white")
            array = np.asarray(Image.alpha_composite(white, to_pillow(array, "RGBA")))[..., :3]
        step = self.patch_size * self.merge_size
        if not self.do_resize and (width % step or height % step):
            raise QwenBridgeError(
                f"Image {number} is {width} x {height}, and do_resize is off. Give sides that are multiples of {step}."
            )
        size = self.resized_size((width, height)) if self.do_resize else (width, height)
        if size == (width, height):
            return np.broadcast_to(array, (height, width, 3))
        return np.array(to_pillow(array, "RGB").resize(size, int(self.resample)))

    def _write_patches(self, image: np.ndarray, patches: NDArray[np.float32]) -> None:
        """Fill `patches`, [count, channel, frame, pixel]. Every frame is the same picture."""
        side, merge = self.patch_size, self.merge_size
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        gain = (self.rescale_factor if self.do_rescale else 1) * (1 if image.dtype == np.uint8 else 255)
        scale, offset = (np.float32(np.divide(value, std)).reshape(-1, 1) for value in (gain, mean))
        bands = len(image) // (side * merge)
        # One row of tokens at a time, which stays in the processor's cache.
        for band, band_patches in zip(np.split(image, bands), np.split(patches, bands), strict=True):
            blocks = band.reshape(merge, side, -1, merge, side, 3).transpose(2, 0, 3, 5, 1, 4)
            values = blocks.astype(np.float32, order="C").reshape(-1, 3, side * side)
            if image.dtype != np.uint8:
                values.clip(0, 1, out=values)
            values *= scale
            values -= offset
            band_patches[:] = values[:, :, None]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _read_settings(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise QwenBridgeError(f"There is no folder {folder}. Give the model folder, not a file inside it.")
    for path in (place / name for place in (folder, folder / "processor") for name in _CONFIG_NAMES):
        if not path.is_file():
            continue
        try:
            saved = json.loads(path.read_bytes())
        except ValueError as error:
            raise QwenBridgeError(f"{path} is not valid JSON ({error}). Download it again.") from error
        if not isinstance(saved, dict):
            raise QwenBridgeError(f"{path} holds no settings. Download it again.")
        if path.name == "preprocessor_config.json" or "image_processor" in saved:
            settings = saved.get("image_processor", saved)
            if not isinstance(settings, dict):
                raise QwenBridgeError(f"In {path}, image_processor holds no settings. Download it again.")
            return settings
    notify(f"{folder.name} has no preprocessor_config.json, so images get the usual settings.")
    return {}
