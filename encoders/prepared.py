"""What the encoders hand to the models. Plain data, which travels inside a conditioning."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

CONDITIONING_KEY = "qwenbridge"  # holds a `Prepared`


@dataclass(frozen=True)
class Prompt:
    """A prompt as one family's model reads it."""

    family: str
    ids: tuple[int, ...]  # template included, no padding, each image's <|image_pad|> repeated to its token count
    trimmed: str = ""  # the end of the user's text, where it was cut off
    raw: bool = False  # no template was added, and typed markers are live


@dataclass(frozen=True, eq=False)
class VisionInput:
    """Images as a vision tower takes them."""

    pixel_values: NDArray[np.float32]  # [patches of all images, numbers in one], each 2 x 2 block consecutive
    image_grid_thw: NDArray[np.int64]  # [images, 3]: 1, rows and columns of patches
    merge_size: int = 2

    @property
    def token_grids(self) -> list[tuple[int, int]]:
        """Rows and columns of <|image_pad|> tokens for each image."""
        return [(int(h) // self.merge_size, int(w) // self.merge_size) for _, h, w in self.image_grid_thw]

    @property
    def token_counts(self) -> list[int]:
        return [rows * columns for rows, columns in self.token_grids]


@dataclass(frozen=True, eq=False)
class References:
    """Reference images, sized by one family's rule."""

    family: str
    width: int  # of the target picture
    height: int
    # [H, W, 3 or 4] each: exactly what is cut into patches or given to the VAE. A layout picture comes last.
    pictures: tuple[NDArray[np.uint8], ...]
    vision_pictures: tuple[NDArray[np.uint8], ...] = ()  # [H, W, 3] each: what the vision tower sees
    vision: VisionInput | None = None  # of `vision_pictures`
    has_layout: bool = False
    latents: tuple["torch.Tensor", ...] = ()  # core's `reference_latents`; filled in by the Images node
    # Left, top, right and bottom of the first image in the target, where it was mirrored outward to whole tokens.
    crop: tuple[int, int, int, int] | None = None
    is_first_edition: bool = False  # prepared for the family's `first_edition`, which has another template too


@dataclass(frozen=True, eq=False)
class Prepared:
    prompt: Prompt
    references: References | None = None
