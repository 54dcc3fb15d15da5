"""Whether the running ComfyUI has what the pack builds on. ComfyUI itself ignores `requires-comfyui`."""

import pkgutil
from importlib import metadata

from .errors import QwenBridgeError
from .families import FAMILIES

REQUIRED_COMFYUI = "0.30.0"

# The latest arrivals among what the pack uses, each under the name that a message gives it.
FEATURES = {
    "the V3 node API": "comfy_api.latest:ComfyExtension",
    "growing inputs": "comfy_api.latest:io.Autogrow",
    "text that stays on cached nodes": "comfy_api.latest:io.Schema.has_intermediate_output",
    **{family.title: family.newest_part for family in FAMILIES.values() if family.newest_part},
    "Qwen3-VL text encoders": "comfy.text_encoders.qwen3vl",
}


def require_comfyui() -> None:
    """Raise, naming the version to update to, if anything is missing."""
    if missing := [feature for feature, name in FEATURES.items() if not _exists(name)]:
        raise QwenBridgeError(
            f"This ComfyUI is too old for QwenBridge: it lacks {', '.join(missing)}. "
            f"Update ComfyUI to {REQUIRED_COMFYUI} or newer, then restart it."
        )
    if not (version := metadata.version("tokenizers")).startswith("0."):
        raise QwenBridgeError(
            f"QwenBridge works with tokenizers 0.x, and this ComfyUI has {version}. "
            'Update QwenBridge, or run `python -m pip install "tokenizers<1"` with ComfyUI\'s Python.'
        )


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
