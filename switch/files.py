"""What the switch needs to know of a model file. It comes from the header, which is read once."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from ..checkpoints.architecture import Architecture, Role
from ..checkpoints.containers import checkpoint_stamp
from ..checkpoints.source import UnknownFileError
from ..errors import QwenBridgeError
from ..loading.folders import MODELS, listed_path
from ..models import open_file

_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pt2", ".pth")


class ModelFile(NamedTuple):
    name: str  # as the pack's loaders list it
    architecture: Architecture | None = None
    problem: str = ""  # why there is no architecture
    is_foreign: bool = False  # of some other model, or no file at all, as Load VAE's pixel_space
    has_fp8: bool = False
    parts: Mapping[Role, Architecture] = MappingProxyType({})  # the sound ones of an all-in-one file


def look_up(folder: str, name: str) -> ModelFile:
    if (path := listed_path(folder, name)) is None:
        return ModelFile(name, problem=f"{name} is no file in models/{folder}.", is_foreign=True)
    found = _read(path, checkpoint_stamp(path))
    return found._replace(name=MODELS.name_of(folder, name) if folder in MODELS.folders else name)


@lru_cache(maxsize=1024)
def _read(path: Path, stamp: object) -> ModelFile:
    try:
        components = open_file(path)
        main, *others = components
        checkpoint = components[main]
    except UnknownFileError as error:
        return ModelFile(path.name, problem=f"{path.name} is {error.title}.", is_foreign=True)
    except (QwenBridgeError, OSError) as error:
        if path.suffix.lower() in _PICKLES:
            return ModelFile(path.name, problem=f"QwenBridge does not read {path.suffix} files.", is_foreign=True)
        return ModelFile(path.name, problem=str(error))
    parts = {}
    for role in others:
        with suppress(QwenBridgeError):
            parts[role] = components[role].architecture
    return ModelFile(path.name, checkpoint.architecture, has_fp8=checkpoint.has_fp8, parts=parts)
