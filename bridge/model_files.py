"""The names in the loaders' lists, and the files behind them. A name never leaves ComfyUI's model folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import folder_paths

from .. import demo
from ..checkpoints.header import file_stamp
from ..errors import QwenBridgeError

NONE = "none"


@dataclass(frozen=True)
class Shelf:
    folders: Sequence[str]  # by ComfyUI's names; the first that has a name wins

    def names(self) -> list[str]:
        return sorted({name for folder in self.folders for name in folder_paths.get_filename_list(folder)})

    def path(self, name: str, remedy: str = "Or choose another.") -> Path:
        if name == demo.NAME and self is MODELS:
            return demo.expand(Path(folder_paths.get_temp_directory()))
        for folder in self.folders:
            if name in folder_paths.get_filename_list(folder) and (path := folder_paths.get_full_path(folder, name)):
                return Path(path)
        if name.lower().endswith(".gguf"):
            raise QwenBridgeError(
                f"{name} is a GGUF file, which QwenBridge does not read. "
                "Use the model's .safetensors file; on MLX, quantize=4bit makes it as small."
            )
        places = " or ".join(f"models/{folder}" for folder in self.folders)
        raise QwenBridgeError(f"{name} is not in {places}. Put the file there and refresh the list. {remedy}")

    def stamp(self, name: str | None) -> tuple[int, int] | None:
        """Changes when the file is replaced, such as by finishing a download."""
        return file_stamp(self.path(name)) if name in self.names() and name is not None else None


MODELS = Shelf(("diffusion_models", "checkpoints"))
TEXT_ENCODERS = Shelf(("text_encoders",))
VAES = Shelf(("vae",))
LORAS = Shelf(("loras",))
