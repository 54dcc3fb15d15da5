"""The setting "Run stock loaders on MLX", and graphs of stock nodes for it to move."""

import uuid
from contextlib import contextmanager

from qwenbridge import FAMILIES
from qwenbridge.bridge import machine
from support.files import ksample

SETTINGS = "/qwenbridge/settings"
AS_INSTALLED = {"enabled": False, "quantize": "auto", "precision": "auto", "offered": False}


@contextmanager
def switched_on(server, **settings):
    server.post(SETTINGS, {"enabled": True, "quantize": "none", "precision": "float32"} | settings)
    try:
        yield
    finally:
        server.post(SETTINGS, AS_INSTALLED)


@contextmanager
def on_apple_silicon(server):
    def steer(*identity):
        inputs = dict(zip(("system", "processor", "kernel"), identity, strict=True), name=uuid.uuid4().hex)
        server.run({"1": {"class_type": "ProbeMachine", "inputs": inputs}})

    steer("Darwin", "arm64", "RELEASE_ARM64")
    try:
        yield
    finally:
        steer(*machine.identity())
        server.post(SETTINGS, AS_INSTALLED)


def stock_loaders(graph, files):
    """Load Diffusion Model, Load CLIP and Load VAE."""
    return (
        graph.add("UNETLoader", unet_name=files.model_name, weight_dtype="default"),
        graph.add("CLIPLoader", clip_name=files.text_encoder_name, type=FAMILIES[files.family].clip_type),
        graph.add("VAELoader", vae_name=files.vae_name),
    )


def picture(graph, model, clip, vae, **changes):
    """The link of a decoded picture, by stock nodes from these three links."""
    text = graph.add("CLIPTextEncode", clip=clip, text="a cat")
    return graph.add("VAEDecode", samples=ksample(graph, model, (text[0], text[0]), **changes)[0], vae=vae)[0]
