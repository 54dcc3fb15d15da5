"""The names in the loaders' lists, and the files behind them. A name never leaves ComfyUI's model folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import folder_paths

from .. import demo
from ..checkpoints.architecture import Role
from ..checkpoints.containers import checkpoint_stamp
from ..errors import QwenBridgeError
from .listing import DENOISER_FOLDERS, listing

NONE = "none"


@dataclass(frozen=True)
class ModelFolders:
    folders: Sequence[str]  # by ComfyUI's names. Where two have a file name, the later one's is "NAME [folder]"

    def names(self) -> list[str]:
        names: set[str] = set()
        earlier: set[str] = set()
        for found in map(listing, self.folders):
            names |= {_annotated(name, found.folder) if name in earlier else name for name in found.offered}
            earlier |= found.names
        return sorted(names)

    def name_of(self, folder: str, file_name: str) -> str:
        """What the list calls a file of one folder."""
        earlier = self.folders[: self.folders.index(folder)]
        is_hidden = any(file_name in listing(other).names for other in earlier)
        return _annotated(file_name, folder) if is_hidden else file_name

    def path(self, name: str, remedy: str = "Or choose another.") -> Path:
        if name == demo.NAME and self is MODELS:
            return demo.expand(_temp_folder())
        for folder in self.folders:
            if path := listed_path(folder, name.removesuffix(_annotated("", folder))):
                return path
        places = " or ".join(f"models/{folder}" for folder in self.folders)
        raise QwenBridgeError(f"{name} is not in {places}. Put the file there and refresh the list. {remedy}")

    def parts(self, name: str) -> dict[Role, Path]:
        """The files of the text encoder and the VAE that were saved in one folder with a denoiser."""
        for found in map(listing, self.folders):
            if (file_name := name.removesuffix(_annotated("", found.folder))) in found.names:
                return {role: path for role, part in found.parts(file_name).items() if (path := found.path(part))}
        return {}

    def stamp(self, name: str | None) -> object:
        """Changes when the file is replaced, such as by finishing a download, or one that is read with it is.

        ComfyUI gives None for a name that arrives by a link, so then any of the files may be meant.
        """
        if name is None:
            listed = (found.path(each) for found in map(listing, self.folders) for each in sorted(found.names))
            paths = list(filter(None, listed))
            return list(map(checkpoint_stamp, [*paths, demo.path_in(_temp_folder())] if self is MODELS else paths))
        try:
            return list(map(checkpoint_stamp, (self.path(name), *self.parts(name).values())))
        except QwenBridgeError:
            return None  # and the node says why


def listed_path(folder: str, name: str) -> Path | None:
    return listing(folder).path(name)


def _temp_folder() -> Path:
    return Path(folder_paths.get_temp_directory())


def _annotated(name: str, folder: str) -> str:
    return f"{name} [{folder}]"


MODELS = ModelFolders(DENOISER_FOLDERS)
TEXT_ENCODERS = ModelFolders(("text_encoders",))
VAES = ModelFolders(("vae",))
CONTROLNETS = ModelFolders(("model_patches",))
LORAS = ModelFolders(("loras",))
