"""The engine's models without ComfyUI, and seeded inputs for them."""

from dataclasses import replace

import numpy as np

from qwenbridge.checkpoints import open_checkpoint
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.engine import flux2_klein, hidream_o1, qwen_image_21, z_image
from qwenbridge.engine.runtime import Runtime, to_numpy
from qwenbridge.engine.weights import Weights
from support import tiny

# A short embedding table keeps the file small; the ids below stay inside it.
HIDREAM_O1 = replace(tiny.HIDREAM_O1, decoder=replace(tiny.HIDREAM_O1.decoder, vocabulary=128), tower=None)
DENOISERS = {
    "hidream_o1": (HIDREAM_O1, hidream_o1.Model),
    "z_image": (tiny.Z_IMAGE, z_image.Model),
    "flux2_klein": (tiny.FLUX2_KLEIN, flux2_klein.Model),
    "qwen_image_21": (tiny.QWEN_IMAGE_21, qwen_image_21.Model),
}


def open_weights(path, precision="float32", quantize="none", **options):
    return Weights(open_checkpoint(path), Plan(precision, quantize), Runtime(precision), **options)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def step(family, model, seed=0, prompt=0, sigma=0.5, reference=0):
    """One forward on a small picture, with a reference where the family takes any. Each argument seeds one input."""
    architecture, _ = DENOISERS[family]
    if family == "hidream_o1":
        rng = np.random.default_rng(prompt)
        ids, positions = rng.integers(128, size=6), np.arange(3 * 9).reshape(9, 3)
        references = (noise(3, 32, 32, seed=reference),)
        return to_numpy(model(noise(3, 32, 64, seed=seed), 1000 * sigma, ids, positions, references))
    channels = architecture.family.latent_channels
    references = (noise(channels, 2, 2, seed=reference),)
    more = {"z_image": (), "flux2_klein": (references, True), "qwen_image_21": (references, (2,))}[family]
    return to_numpy(
        model(noise(channels, 4, 4, seed=seed), sigma, noise(5, architecture.text_width, seed=prompt), *more)
    )
