"""The names in the loaders' lists, and the files behind them. A name never leaves ComfyUI's model folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

import folder_paths

from .. import demo
from ..checkpoints.identify import checkpoint_stamp
from ..errors import QwenBridgeError

NONE = "none"


@dataclass(frozen=True)
class ModelFolders:
    folders: Sequence[str]  # by ComfyUI's names. Where two have a file name, the later one's is "NAME [folder]"

    def names(self) -> list[str]:
        names: set[str] = set()
        for folder in self.folders:
            listed = folder_paths.get_filename_list(folder)
            names |= {_annotated(name, folder) if name in names else name for name in listed}
        return sorted(names)

    def name_of(self, folder: str, file_name: str) -> str:
        """What the list calls a file of one folder."""
        earlier = self.folders[: self.folders.index(folder)]
        is_hidden = any(file_name in folder_paths.get_filename_list(other) for other in earlier)
        return _annotated(file_name, folder) if is_hidden else file_name

    def path(self, name: str, remedy: str = "Or choose another.") -> Path:
        if name == demo.NAME and self is MODELS:
            return demo.expand(_temp_folder())
        for folder in self.folders:
            if path := listed_path(folder, name.removesuffix(_annotated("", folder))):
                return path
        if name.lower().endswith(".gguf"):
            raise QwenBridgeError(
                f"{name} is a GGUF file, which QwenBridge does not read. "
                "Use the model's .safetensors file; on MLX, quantize=4bit makes it as small."
            )
        places = " or ".join(f"models/{folder}" for folder in self.folders)
        raise QwenBridgeError(f"{name} is not in {places}. Put the file there and refresh the list. {remedy}")

    def stamp(self, name: str | None) -> object:
        """Changes when the file is replaced, such as by finishing a download, or a config.json beside it is.

        ComfyUI gives None for a name that arrives by a link, so then any of the files may be meant.
        """
        if name is None:
            listed = ((folder, each) for folder in self.folders for each in folder_paths.get_filename_list(folder))
            paths = [Path(path) for path in starmap(folder_paths.get_full_path, listed) if path]
            return list(map(checkpoint_stamp, [*paths, demo.path_in(_temp_folder())] if self is MODELS else paths))
        try:
            return checkpoint_stamp(self.path(name))
        except QwenBridgeError:
            return None  # and the node says why


def listed_path(folder: str, name: str) -> Path | None:
    path = name in folder_paths.get_filename_list(folder) and folder_paths.get_full_path(folder, name)
    return Path(path) if path else None


def _temp_folder() -> Path:
    return Path(folder_paths.get_temp_directory())


def _annotated(name: str, folder: str) -> str:
    return f"{name} [{folder}]"


MODELS = ModelFolders(("diffusion_models", "checkpoints"))
TEXT_ENCODERS = ModelFolders(("text_encoders",))
VAES = ModelFolders(("vae",))
LORAS = ModelFolders(("loras",))
