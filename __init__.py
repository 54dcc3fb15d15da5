"""QwenBridge: a ComfyUI node pack, and a Python API that needs no ComfyUI."""

from typing import TYPE_CHECKING

from .encoders.prepared import Prompt
from .encoders.prompt import PromptBatch, PromptTokenizer
from .errors import QwenBridgeError
from .families import FAMILIES, Family

if TYPE_CHECKING:
    from comfy_api.latest import ComfyExtension

__all__ = ["FAMILIES", "Family", "Prompt", "PromptBatch", "PromptTokenizer", "QwenBridgeError"]

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> "ComfyExtension":
    """Called by ComfyUI to register the nodes."""
    from .nodes import QwenBridgeExtension

    return QwenBridgeExtension()
