"""What the switch needs to know of a model file. It comes from the header, which is read once."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..bridge.model_files import MODELS, listed_path
from ..checkpoints import open_checkpoint
from ..checkpoints.architecture import Architecture
from ..checkpoints.identify import UnknownFileError, checkpoint_stamp
from ..errors import QwenBridgeError


class ModelFile(NamedTuple):
    name: str  # as the pack's loaders list it
    architecture: Architecture | None = None
    problem: str = ""  # why there is no architecture
    is_foreign: bool = False  # a sound file of some other model
    has_fp8: bool = False


def look_up(folder: str, name: str) -> ModelFile:
    if (path := listed_path(folder, name)) is None:
        return ModelFile(name, problem=f"{name} is not a file in models/{folder}.")
    found = _read(path, checkpoint_stamp(path))
    return found._replace(name=MODELS.name_of(folder, name) if folder in MODELS.folders else name)


@lru_cache(maxsize=1024)
def _read(path: Path, stamp: object) -> ModelFile:
    try:
        checkpoint = open_checkpoint(path)
    except UnknownFileError as error:
        return ModelFile(path.name, problem=f"{path.name} is {error.title}.", is_foreign=True)
    except (QwenBridgeError, OSError) as error:
        return ModelFile(path.name, problem=str(error))
    return ModelFile(path.name, checkpoint.architecture, has_fp8=checkpoint.has_fp8)
