"""GGUF on torch, which the pack ComfyUI-GGUF does. Its loader nodes are called as ComfyUI would call them."""

from typing import Any

import folder_paths
import nodes

from ..checkpoints.architecture import Role
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.gguf_file import GGUF
from ..checkpoints.llama_cpp import is_tower_file
from ..errors import QwenBridgeError

# Its node, the input that takes the file's name, and the only folder that it looks in.
_LOADERS: dict[Role, tuple[str, str, str]] = {
    "diffusion model": ("UnetLoaderGGUF", "unet_name", "diffusion_models"),
    "text encoder": ("CLIPLoaderGGUF", "clip_name", "text_encoders"),
}


def is_gguf(checkpoint: Checkpoint[Any]) -> bool:
    return checkpoint.source.container == GGUF


def listed_name(checkpoint: Checkpoint[Any]) -> str:
    """What ComfyUI-GGUF calls the file. It raises if that pack is missing, or could not load it."""
    node, _, folder = _LOADERS[checkpoint.architecture.role]
    roots = list(filter(checkpoint.path.is_relative_to, folder_paths.get_folder_paths(folder)))
    if node not in nodes.NODE_CLASS_MAPPINGS:
        cause, remedy = "which on torch takes the pack ComfyUI-GGUF", "Install that"
    elif sum(not is_tower_file(path) for path in checkpoint.source.paths) > 1:
        cause, remedy = "in shards, which ComfyUI-GGUF does not join", "Use a single file"
    elif not roots:
        cause, remedy = f"which ComfyUI-GGUF finds only in models/{folder}", "Move it there"
    else:
        return str(checkpoint.path.relative_to(roots[0]))
    raise QwenBridgeError(f"{checkpoint.name} is a GGUF file, {cause}. {remedy}, or set engine to mlx.")


def load(checkpoint: Checkpoint[Any], **inputs: str) -> Any:
    """The MODEL or the CLIP."""
    name = listed_name(checkpoint)
    node, file_input, _ = _LOADERS[checkpoint.architecture.role]
    loader: Any = nodes.NODE_CLASS_MAPPINGS[node]()
    try:
        return getattr(loader, loader.FUNCTION)(**{file_input: name}, **inputs)[0]
    except (RuntimeError, ValueError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise QwenBridgeError(
            f"ComfyUI-GGUF cannot load {checkpoint.name} ({cause}). Update that pack, or set engine to mlx."
        ) from error
