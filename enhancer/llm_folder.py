"""The chat model folders in models/LLM: finding them, and checking one before any weight is read."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import folder_paths

from ..checkpoints.reading import file_stamp
from ..checkpoints.safetensors_file import read_safetensors
from ..checkpoints.source import Source
from ..errors import QwenBridgeError

KIND = "LLM"
NO_LLM = "none"


def register_folder() -> None:
    """Adds to what other packs and extra_model_paths.yaml have registered under the same name."""
    folder_paths.add_model_folder_path(KIND, str(Path(folder_paths.models_dir, KIND)))


def llm_folders() -> dict[str, Path]:
    """Every folder with a config.json, by its name below models/LLM. A name is only ever looked up in here."""
    register_folder()  # again, for some packs overwrite the entry
    roots = [Path(root) for root in reversed(folder_paths.get_folder_paths(KIND))]  # so that the first one wins
    found = {folder.relative_to(root).as_posix(): folder for root in roots for folder in _model_folders(root)}
    return dict(sorted(found.items()))


def _model_folders(root: Path) -> Iterator[Path]:
    walked = set()
    for parent, children, files in os.walk(root, followlinks=True):
        folder = Path(parent)
        is_model = folder != root and "config.json" in files
        if is_model:
            yield folder
        is_leaf = is_model or folder.resolve() in walked  # links may go round
        children[:] = [] if is_leaf else [child for child in children if not child.startswith(".")]
        walked.add(folder.resolve())


def folder_stamp(name: str | None) -> tuple[object, ...]:
    """Changes when a file in the folder does. Empty where there is no such folder."""
    folder = llm_folders().get(name or "")
    files = sorted(folder.iterdir()) if folder else []
    return tuple((file, file_stamp(file)) for file in files if file.is_file())


def read_settings(path: Path) -> dict[str, Any]:
    """The object in a JSON file; an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise QwenBridgeError(f"{path.parent.name}/{path.name} is damaged ({error}). Download it again.") from None


@dataclass(frozen=True)
class LlmFolder:
    name: str
    path: Path
    config: dict[str, Any]
    weights: tuple[Source, ...]

    @classmethod
    def named(cls, name: str) -> "LlmFolder":
        path = llm_folders().get(name)
        if path is None:
            raise QwenBridgeError(f"models/LLM has no model folder {name!r}. Choose one from the list of llm_name.")
        folder = cls(name, path, read_settings(path / "config.json"), _weight_files(name, path))
        if not folder.config.get("model_type"):
            raise QwenBridgeError(f"The config.json of {name} has no model_type. Use a chat model's own folder.")
        # transformers 4.57 runs custom_generate even when told to trust no code. model_file is mlx-lm's.
        if "model_file" in folder.config or (path / "custom_generate").exists():
            raise QwenBridgeError(f"{name} brings code of its own, which QwenBridge never runs. Use another model.")
        # With either, transformers reads weights that were not checked here, and those may be a pickle.
        if "transformers_weights" in folder.config:
            raise QwenBridgeError(f"The config.json of {name} sets transformers_weights. Delete that line.")
        if (path / "adapter_config.json").exists():
            raise QwenBridgeError(
                f"{name} holds an adapter, which QwenBridge does not apply. Use the merged model, or move "
                "adapter_config.json out of the folder."
            )
        if (quantization := folder.setting("quantization_config")) and not folder.is_mlx:
            raise QwenBridgeError(
                f"{name} is quantised with {quantization.get('quant_method', 'another library')}, which needs extra "
                "GPU kernels. Use the model's bf16 folder or, on a Mac, an MLX one."
            )
        return folder

    @contextmanager
    def loading_with(self, library: str, *own_errors: type[Exception]) -> Iterator[None]:
        """Puts the folder's name and a remedy to what another library says about its files."""
        caught: tuple[type[Exception], ...] = (OSError, ValueError, TypeError, KeyError, *own_errors)
        try:
            yield
        except caught as error:
            cause = " ".join(str(error).split())[:300].rstrip(".")  # it may list every tensor
            raise QwenBridgeError(
                f"{library} cannot load {self.name}: {cause}. Download the folder again, update {library}, "
                "or use another model."
            ) from error

    def setting(self, key: str) -> Any:
        """The language model's value, which a model that also sees keeps under `text_config`."""
        return (self.config.get("text_config") or {}).get(key, self.config.get(key))

    def size(self, key: str) -> int | None:
        """None also for what is no whole number, which the library that loads the model reports."""
        value = self.setting(key)
        return value if isinstance(value, int) else None

    @property
    def is_mlx(self) -> bool:
        return bool(self.config.get("quantization"))

    @property
    def parameters(self) -> int:
        return sum(math.prod(entry.shape) for header in self.weights for entry in header.tensors.values())

    @property
    def stored_bytes(self) -> int:
        return sum(entry.nbytes for header in self.weights for entry in header.tensors.values())

    @property
    def stop_ids(self) -> set[int]:
        generation = read_settings(self.path / "generation_config.json")
        values = (
            source.get("eos_token_id") for source in (generation, self.config, self.config.get("text_config") or {})
        )
        return {
            token for value in values if value is not None for token in (value if isinstance(value, list) else [value])
        }


def _weight_files(name: str, path: Path) -> tuple[Source, ...]:
    present = {file.name for file in path.glob("*.safetensors") if file.is_file()}
    index = read_settings(path / "model.safetensors.index.json")
    # As in transformers, one whole file goes before an index, which converters often leave behind.
    needed = {"model.safetensors"} & present or set(index.get("weight_map", {}).values())
    if not needed:
        raise QwenBridgeError(
            f"{name} holds neither model.safetensors nor model.safetensors.index.json. Download the model's "
            "safetensors files into it: .bin, .pt and .gguf weights are not read."
        )
    if missing := sorted(needed - present):
        raise QwenBridgeError(f"{name} lacks {', '.join(missing)}. Download all of the model's safetensors files.")
    return tuple(read_safetensors(path / file) for file in sorted(needed))
