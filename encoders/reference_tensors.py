"""References between ComfyUI's tensors: its images in; core's `reference_latents`, a canvas and previews out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import QwenBridgeError
from ..families import FAMILIES, MAX_PICTURE_SIDE, Family
from ..notices import notify
from .layout import Layout
from .prepared import References
from .reference_names import reference_name
from .references import prepare_references, reference_rule, without_transparency
from .references_patch_budget import LayoutReferences

if TYPE_CHECKING:
    from comfy.sd import VAE


def encode_references(
    family: Family,
    batches: Sequence[torch.Tensor],
    vae: "VAE | None",
    *,
    width: int,
    height: int,
    resolution: int,
    layout: Layout | None,
    first_edition: bool = False,
) -> References:
    """Every image of every [B, H, W, C] batch as a reference, with `latents` as stock models expect them."""
    encoder = _checked_vae(family, vae) if reference_rule(family).uses_vae else None
    if odd := [list(batch.shape) for batch in batches if batch.ndim != 4]:
        raise QwenBridgeError(
            f"An image arrived with the shape {odd[0]}, not [batch, height, width, channels]. "
            "Check the node that made it; a mask needs Convert Mask to Image."
        )
    arrays = [image.detach().float().cpu().numpy() for batch in batches for image in batch]
    references = prepare_references(
        family, arrays, width=width, height=height, resolution=resolution, layout=layout, first_edition=first_edition
    )
    if max(references.width, references.height) > MAX_PICTURE_SIDE:
        raise QwenBridgeError(
            f"Following image 1, the new picture would be {references.width} x {references.height}. "
            f"The limit is {MAX_PICTURE_SIDE} x {MAX_PICTURE_SIDE}: set width and height, or crop the image."
        )
    _show_costs(references, arrays)
    # A stock model that works on pixels sizes its references by itself, so it gets them from before the last resize.
    if encoder is not None:
        latents = [encoder.encode(_as_image(picture)) for picture in references.pictures]
    elif isinstance(references, LayoutReferences):
        latents = [_as_image(source) for source in references.sources]
    else:
        latents = [_as_rgb(without_transparency(array)) for array in arrays]
    return replace(references, latents=tuple(latents))


def empty_latent(references: References, batch_size: int) -> dict[str, Any]:
    family = FAMILIES[references.family]
    samples = torch.zeros(family.latent_shape(batch_size, references.width, references.height))
    return {"samples": samples, "downscale_ratio_spacial": family.latent_scale}


def crop_region(references: References) -> dict[str, int]:
    """For the stock Crop Image: the new picture without any mirrored margin."""
    left, top, right, bottom = references.crop or (0, 0, references.width, references.height)
    return {"x": left, "y": top, "width": right - left, "height": bottom - top}


def previews(references: References) -> list[torch.Tensor]:
    """Each picture at its own size. Many nodes fail on four channels, so alpha stays only where it hides something."""
    return [
        _as_image(picture[..., :3] if np.all(picture[..., 3:] == 255) else picture) for picture in references.pictures
    ]


def _as_image(picture: NDArray[np.uint8]) -> torch.Tensor:
    return torch.tensor(picture)[None] / 255


def _as_rgb(image: np.ndarray) -> torch.Tensor:
    batch = _as_image(image) if image.dtype == np.uint8 else torch.from_numpy(image)[None]
    return batch[..., :3].expand(-1, -1, -1, 3).clamp(0, 1)


def _checked_vae(family: Family, vae: "VAE | None") -> "VAE":
    if vae is None:
        raise QwenBridgeError(
            f"{family.title} reads its references through its VAE, and none arrived. "
            "Choose a vae_name in the loader, and connect its VAE to this node."
        )
    channels, scale = vae.latent_channels, vae.spacial_compression_encode()
    if (channels, scale, vae.latent_dim) != (family.latent_channels, family.latent_scale, family.latent_rank - 2):
        raise QwenBridgeError(
            f"This VAE is another model's: it makes {channels} channels at 1/{scale} size, where {family.title} needs "
            f"{family.latent_channels} at 1/{family.latent_scale}. Connect {family.title}'s VAE."
        )
    return vae


def _show_costs(references: References, images: Sequence[np.ndarray]) -> None:
    family = FAMILIES[references.family]
    token_area = family.token_side**2
    width, height = references.width, references.height
    notify(f"Target: {width} x {height}, {width * height // token_area:,} tokens.")
    names = [f"Image {number}, {image.shape[1]} x {image.shape[0]}" for number, image in enumerate(images, 1)]
    for index, (name, picture) in enumerate(zip([*names, "Layout"], references.pictures, strict=False)):
        height, width = picture.shape[:2]
        in_prompt = f" and {references.vision.token_counts[index]:,} in the prompt" if references.vision else ""
        wording = f" {_wording(family, index + 1, len(images))}" if index < len(images) else ""
        notify(f"{name}: seen at {width} x {height}, {width * height // token_area:,} tokens{in_prompt}.{wording}")
    if references.crop:
        notify(
            "Image 1 is mirrored outward to whole tokens. Crop Image with this node's crop_region cuts the new "
            "picture back to {width} x {height}.".format(**crop_region(references))
        )
    if family.reference_note:
        notify(f"{family.title}: {family.reference_note}")


def _wording(family: Family, number: int, count: int) -> str:
    name = reference_name(family, number, count)
    return f"Call it: {name}" if name else "Call it by what it shows."
