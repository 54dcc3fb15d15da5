"""Puts what a model painted back into the picture that it started from."""

import comfy.utils
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from ..errors import QwenBridgeError
from ..notices import notify, warn


def paste_inpainted(
    original: torch.Tensor, inpainted: torch.Tensor, mask: torch.Tensor, soft_edge: int
) -> torch.Tensor:
    """`original`, with `inpainted` inside the mask. Both of those are stretched to its size, as a noise mask is."""
    for name, image in (("original", original), ("inpainted", inpainted)):
        if image.ndim != 4 or image.shape[3] not in (3, 4) or not image.numel():
            raise QwenBridgeError(
                f"{name} has the shape {list(image.shape)}. Give [batch, height, width, 3 or 4 channels]."
            )
    masks = mask.reshape(-1, *mask.shape[-2:], 1)
    counts = [len(original), len(inpainted), len(masks)]
    if len(set(counts) - {1}) > 1:
        raise QwenBridgeError(
            "original, inpainted and mask are batches of {}, {} and {}. Make them equal, or 1.".format(*counts)
        )
    height, width = original.shape[1:3]
    masks = _stretched(masks, width, height, "bilinear")[..., 0]
    weights = torch.from_numpy(np.stack([soften(each, soft_edge) for each in masks.numpy()]))[..., None].to(original)
    if weights.any():
        notify(f"{width} x {height}: {(weights > 0).float().mean():.1%} is new, and the rest is the original.")
    else:
        warn("The mask is empty, so the picture is unchanged. Paint a mask on Load Image.")
    painted = _with_channels(_stretched(inpainted, width, height, "lanczos"), original.shape[3])
    return torch.lerp(original, painted.to(original), weights)


def soften(mask: NDArray[np.float32], soft_edge: int) -> NDArray[np.float32]:
    """The mask, fading in over `soft_edge` pixels inside its outline. A thinner stroke still is full at its middle."""
    inside = mask > 0
    if inside.all() or not inside.any():
        return mask
    depth = ndimage.distance_transform_edt(inside)
    strokes, count = ndimage.label(inside)
    deepest = np.array([1, *ndimage.maximum(depth, strokes, range(1, count + 1))])
    return np.minimum(mask, depth / np.minimum(deepest, soft_edge + 1)[strokes], dtype=np.float32)


def _stretched(images: torch.Tensor, width: int, height: int, method: str) -> torch.Tensor:
    images = images.float().cpu()
    if images.shape[1:3] != (height, width):
        images = comfy.utils.common_upscale(images.movedim(-1, 1), width, height, method, "disabled").movedim(1, -1)
    return images.clamp(0, 1)


def _with_channels(images: torch.Tensor, channels: int) -> torch.Tensor:
    """A missing alpha is opaque, and one too many shows white."""
    if images.shape[3] > channels:
        return torch.lerp(torch.ones(()), images[..., :3], images[..., 3:])
    return torch.nn.functional.pad(images, (0, channels - images.shape[3]), value=1)
