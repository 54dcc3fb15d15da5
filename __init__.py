"""QwenBridge: a ComfyUI node pack, and a Python API that needs no ComfyUI."""

from typing import TYPE_CHECKING

from .compatibility import require_comfyui
from .encoders.image_processor import ImageProcessor
from .encoders.layout import parse_layout
from .encoders.multimodal import MultimodalBatch, encode_with_images
from .encoders.prepared import Prompt, References, VisionInput
from .encoders.prompt import PromptBatch, PromptTokenizer
from .encoders.references import prepare_references
from .errors import QwenBridgeError
from .families import FAMILIES, Family

if TYPE_CHECKING:
    from comfy_api.latest import ComfyExtension

__all__ = [
    "FAMILIES",
    "Family",
    "ImageProcessor",
    "MultimodalBatch",
    "Prompt",
    "PromptBatch",
    "PromptTokenizer",
    "QwenBridgeError",
    "References",
    "VisionInput",
    "encode_with_images",
    "parse_layout",
    "prepare_references",
]

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> "ComfyExtension":
    """Called by ComfyUI to register the nodes."""
    require_comfyui()
    from .nodes import QwenBridgeExtension

    return QwenBridgeExtension()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # A ComfyUI from before `comfy_entrypoint` asks only for this, and would skip the pack without saying why.
        if name == "NODE_CLASS_MAPPINGS":
            require_comfyui()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
