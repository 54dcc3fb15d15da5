"""The loader, encoder and sampler called in this process, where a test can steer the machine and look inside."""

from functools import cache

import torch

from qwenbridge import notices
from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.loading import loaders
from qwenbridge.nodes.sampler import Sampler


def load(files, engine="mlx", **changes):
    return loaders.load(**files.loader_inputs(engine, **changes))


def empty_latent(width=64, height=64, batch=1):
    """What EmptyLatentImage gives."""
    return {"samples": torch.zeros(batch, 4, height // 8, width // 8), "downscale_ratio_spacial": 8}


@torch.inference_mode()
def encode(clip, prompt="a cat", negative="", **options):
    return encode_prompts(clip, prompt, negative, **options)


@torch.inference_mode()
def sample(model, prompts, latent=None, **changes):
    """The final latent of QwenBridge Sampler, after two steps unless told otherwise."""
    inputs = {"seed": 1, "recipe": "auto", "steps": 2, "cfg": 1, "denoise": 1} | changes
    return Sampler.run(model, prompts[0], prompts[1], latent or empty_latent(), **inputs)[0]["samples"]


def shown(call, *arguments, **options):
    """The notices that a call gives, as one text."""
    with notices.collect() as given:
        call(*arguments, **options)
    return "\n".join(given)


def warned(call, *arguments, **options):
    """Only the warnings among them."""
    with notices.collect() as given:
        call(*arguments, **options)
    return "\n".join(text for text in given if isinstance(text, notices.Warned))


def models_with_prompts(files):
    """A function from a family and an engine to its model and prompts. Both engines get the same prompts."""
    prompts = cache(lambda family: encode(load(files[family]).clip))
    return cache(lambda family, engine: (load(files[family], engine).model, prompts(family)))
