"""The nodes, one to a file: a schema, then a call."""

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from .. import notices
from ..switch.hook import install_switch
from .base import show_notice
from .check import Check
from .controlnet import ControlNet
from .controlnet_loader import ControlNetLoader
from .encode import Encode
from .enhance import Enhance
from .images import Images
from .inspect import Inspect
from .jobs import install_jobs
from .layout import LayoutBoxes
from .loader import Loader
from .lora import Lora
from .model_loader import ModelLoader
from .paste import Paste
from .sampler import Sampler
from .template_order import sort_our_templates
from .text_encoder_loader import TextEncoderLoader
from .tokenizer import Tokenizer
from .vae_loader import VaeLoader

NODES: list[type[io.ComfyNode]] = [
    Loader,
    ModelLoader,
    TextEncoderLoader,
    VaeLoader,
    Tokenizer,
    Lora,
    ControlNetLoader,
    ControlNet,
    Encode,
    Images,
    LayoutBoxes,
    Sampler,
    Paste,
    Inspect,
    Enhance,
    Check,
]


class QwenBridgeExtension(ComfyExtension):
    async def on_load(self) -> None:
        notices.listeners.append(show_notice)
        if server := getattr(PromptServer, "instance", None):
            install_jobs(server)
            install_switch(server)
            if not server.app.frozen:  # as it is when a pack is loaded into a running server
                server.app.middlewares.append(sort_our_templates)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES
