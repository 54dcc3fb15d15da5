"""The Images node in a graph, and what it should make of transparency."""

import numpy as np

from support.processors import as_image


def on_white(rgba):
    alpha = rgba[..., 3:] / 255
    return np.rint(rgba[..., :3] * alpha + 255 * (1 - alpha)).astype(np.uint8)


def images_node(graph, clip, pictures, vae=None, **changes):
    """`pictures` are [H, W, C] in uint8, or whole IMAGE batches in floats."""
    inputs = {"width": 0, "height": 0, "resolution": 1024, "batch_size": 1} | ({"vae": vae} if vae else {}) | changes
    for number, picture in enumerate(pictures, 1):
        inputs[f"images.image_{number}"] = graph.feed(as_image(picture) if picture.ndim == 3 else picture, "IMAGE")
    return graph.add("QwenBridgeImages", clip=clip, **inputs)
