"""The engine's models without ComfyUI, and seeded inputs for them."""

from dataclasses import replace

import numpy as np

from qwenbridge.checkpoints.memory import Plan
from qwenbridge.engine.runtime import Runtime, to_numpy
from qwenbridge.engine.step import Step, TokenPrompt
from qwenbridge.engine.weights import Weights
from qwenbridge.models import denoiser_class, open_checkpoint
from support import tiny
from support.files import FILES

# A short embedding table keeps the file small; the ids below stay inside it.
HIDREAM_O1 = replace(tiny.HIDREAM_O1, decoder=replace(tiny.HIDREAM_O1.decoder, vocabulary=128), tower=None)
DENOISERS = {
    architecture.family.name: (architecture, denoiser_class(architecture.family))
    for architecture in (files.architecture if files.encoder else HIDREAM_O1 for files in FILES.values())
}


def open_weights(path, precision="float32", quantize="none", **options):
    return Weights(open_checkpoint(path), Plan(precision, quantize), Runtime(precision), **options)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def step(family, model, seed=0, prompt=0, sigma=0.5, reference=0, **more):
    """One forward on a small picture, with a reference where the family takes any. Each argument seeds one input."""
    architecture, _ = DENOISERS[family]
    row = architecture.family
    if row.encoder is None:
        text = TokenPrompt(np.random.default_rng(prompt).integers(128, size=6), np.arange(3 * 9).reshape(9, 3))
        size, reference_size = (32, 64), (32, 32)
    else:
        text, size, reference_size = noise(5, architecture.text_width, seed=prompt), (4, 4), (2, 2)
    references = (noise(row.latent_channels, *reference_size, seed=reference),) if row.reference_rule else ()
    latent = noise(row.latent_channels, *size, seed=seed)
    return to_numpy(
        model(
            Step(
                latent,
                sigma,
                text,
                references,
                sigma / 2,
                slots=(2,),
                isolates_references=True,
                clean_references=True,
                **more,
            )
        )
    )
