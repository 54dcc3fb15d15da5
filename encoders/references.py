"""Reference images and the target's size, by each family's rule. Needs no ComfyUI or torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import QwenBridgeError
from ..families import FAMILIES, MAX_PICTURE_SIDE, Family, get_family
from ..notices import warn
from . import references_latent, references_patch_budget, references_two_areas, references_whole
from .arguments import whole_number
from .layout import Layout, parse_layout
from .pixels import ImageLike, Size, as_list, checked_array, to_pillow
from .prepared import References

DEFAULT_RESOLUTION = 1024
_SAME_SHAPE = 0.02  # aspects this close differ by no more than rounding to whole patches makes them


@dataclass(frozen=True)
class _Request:
    family: Family
    images: Sequence[np.ndarray]
    target: Size | None  # None to follow the first image
    resolution: int
    layout: Layout | None


@dataclass(frozen=True)
class Rule:
    prepare: Callable[[_Request], References]
    size_step: int  # the target's sides are multiples of this
    sizing: str  # what it does with `resolution`, to follow a family's title
    keeps_alpha: bool = False
    takes_layout: bool = False
    uses_vae: bool = True


def _patch_budget(request: _Request) -> References:
    family, images, target = request.family, request.images, request.target
    if request.resolution != DEFAULT_RESOLUTION:
        warn(f"{family.title} sizes its references by the target, so resolution has no effect.")
    if target is None and (len(images) > 1 or request.layout is not None):
        target = nearest_trained_size(family, images[0].shape[1], images[0].shape[0])
        _mention_new_shape(family, (images[0].shape[1], images[0].shape[0]), target)
    return references_patch_budget.prepare(family.name, images, target, request.layout)


def _mention_new_shape(family: Family, first: Size, target: Size) -> None:
    if math.isclose(first[0] / first[1], target[0] / target[1], rel_tol=_SAME_SHAPE):
        return
    width, height = references_patch_budget.patch_copy_size(first, references_patch_budget.OWN_ASPECT_SIDE)
    example = f" to {width} and {height}" if max(width, height) <= MAX_PICTURE_SIDE else ""
    warn(
        f"The shape changes: image 1 is {first[0]} x {first[1]}, and the new picture {target[0]} x {target[1]}. With "
        f"several images or a layout, {family.title} takes a trained size. To keep the shape, set width and "
        f"height{example}."
    )


def _megapixel_cap(request: _Request) -> References:
    return references_latent.prepare_capped(request.family, request.images, request.target, request.resolution)


def _common_area(request: _Request) -> References:
    return references_latent.prepare_common_area(request.family, request.images, request.target, request.resolution)


def _whole_or_capped(request: _Request) -> References:
    if len(request.images) > 1:
        return _megapixel_cap(request)
    return references_whole.prepare(request.family, request.images[0], request.target, request.resolution)


def _two_areas(request: _Request) -> References:
    return references_two_areas.prepare(request.family, request.images, request.target, request.resolution)


def _seen_small(request: _Request) -> References:
    return references_latent.prepare_without_alpha(
        request.family, request.images, request.target, request.resolution, references_latent.SMALL_SIDE
    )


def _seen_whole(request: _Request) -> References:
    return references_latent.prepare_without_alpha(
        request.family, request.images, request.target, request.resolution, request.resolution
    )


_RULES = {
    "patch_budget": Rule(
        _patch_budget,
        references_patch_budget.PATCH,
        "goes by width and height instead",
        takes_layout=True,
        uses_vae=False,
    ),
    "megapixel_cap": Rule(_megapixel_cap, references_latent.CAPPED_STEP, "only shrinks"),
    "common_area": Rule(_common_area, references_latent.COMMON_AREA_STEP, "also enlarges", keeps_alpha=True),
    "whole_or_capped": Rule(
        _whole_or_capped, references_latent.CAPPED_STEP, "only shrinks, and leaves a single image four times that area"
    ),
    "two_areas": Rule(_two_areas, references_two_areas.TARGET_STEP, "also enlarges"),
    "seen_small": Rule(_seen_small, references_two_areas.TARGET_STEP, "also enlarges"),
    "seen_whole": Rule(_seen_whole, references_two_areas.TARGET_STEP, "also enlarges"),
}


def reference_rule(family: Family) -> Rule:
    if family.reference_rule is None:
        editors = ", ".join(other.title for other in FAMILIES.values() if other.reference_rule)
        raise QwenBridgeError(f"{family.title} takes no reference images. To edit, use one of: {editors}.")
    return _RULES[family.reference_rule]


def takes_layout(family: Family) -> bool:
    return family.reference_rule is not None and reference_rule(family).takes_layout


def nearest_trained_size(family: str | Family, width: int, height: int) -> Size:
    """The size that the family was trained on whose aspect is nearest."""
    return min(get_family(family).trained_sizes, key=lambda size: abs(size[0] / size[1] - width / height))


def prepare_references(
    family: str | Family,
    images: ImageLike | Sequence[ImageLike],
    *,
    width: int = 0,
    height: int = 0,
    resolution: int = DEFAULT_RESOLUTION,
    layout: Layout | str | Sequence[Sequence[float]] | None = None,
    first_edition: bool = False,
) -> References:
    """Size `images`, each from Pillow or [H, W, 1, 3 or 4] in 0..1 or uint8, as the family's authors do.

    With `width` and `height` 0 the target follows the first image. `resolution` is the side of the square whose
    area each reference gets, or 0 for its own size; a family that sizes them by the target has no use for it.
    `first_edition` is for the family's earliest editing model, where that takes its image in another way.
    """
    family = get_family(family)
    if first_edition and family.first_edition is None:
        warn(f"All variants of {family.title} take images in one way, so first_edition has no effect.")
    elif first_edition and family.first_edition:
        family = family.first_edition
    rule = reference_rule(family)
    target = _checked_target(family, whole_number("width", width), whole_number("height", height), rule.size_step)
    resolution = whole_number("resolution", resolution)
    if not 0 <= resolution <= MAX_PICTURE_SIDE:
        raise QwenBridgeError(
            f"resolution is {resolution}. Give 0 for each image's own size, or up to {MAX_PICTURE_SIDE}."
        )
    if layout is not None and not rule.takes_layout:
        raise QwenBridgeError(f"{family.title} takes no layout. Disconnect it, and say in the prompt where things go.")
    if not isinstance(layout, Layout | None):
        layout = parse_layout(layout)
    images = as_list(images)
    _check_count(len(images), layout, family.max_references)
    arrays = [checked_array(image, number) for number, image in enumerate(images, 1)]
    for number, image in enumerate(arrays, 1):
        if not rule.keeps_alpha and _has_transparency(image):
            warn(f"{family.title} reads no transparency, so it sees image {number} over white.")
            arrays[number - 1] = without_transparency(image)
    references = rule.prepare(_Request(family, arrays, target, resolution, layout))
    return replace(references, is_first_edition=family == FAMILIES[family.name].first_edition)


def without_transparency(image: np.ndarray) -> np.ndarray:
    """Over white and in uint8 if any of it is transparent, and else as it is."""
    return np.array(references_latent.over_white(to_pillow(image, "RGBA"))) if _has_transparency(image) else image


def _has_transparency(image: np.ndarray) -> bool:
    return image.shape[2] == 4 and image[..., 3].min() < (255 if image.dtype == np.uint8 else 254.5 / 255)


def _checked_target(family: Family, width: int, height: int, step: int) -> Size | None:
    if width == height == 0:
        return None
    if min(width, height) <= 0:
        raise QwenBridgeError(
            f"The size is {width} x {height}. Set both width and height, or set both to 0 to follow the first image."
        )
    family.check_size(width, height, step)
    return width, height


def _check_count(count: int, layout: Layout | None, limit: int) -> None:
    if count == 0:
        raise QwenBridgeError("There is no reference image. Connect at least one.")
    if count + (layout is not None) > limit:
        given = f"{count} reference images" + (" and a layout, which counts as one more" if layout else "")
        raise QwenBridgeError(f"There are {given}. The limit is {limit}: use fewer.")
    if layout is not None and len(layout.boxes) > count:
        raise QwenBridgeError(
            f"The layout has more boxes ({len(layout.boxes)}) than there are images ({count}). "
            "Each box places one image: remove a box or add an image."
        )
