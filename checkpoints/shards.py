"""The files that one model is spread over, from their names and from the index beside them."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath, PureWindowsPath

from ..errors import QwenBridgeError
from .source import DOWNLOAD_AGAIN, FileTensor, Source

# As transformers, diffusers, mlx-lm and llama.cpp all number them. A trainer's "epoch_3_of_10" is a whole file.
_NUMBERED = re.compile(r"(?<!\d)(?P<number>0\d{4})(?P<of>-of-(?P<count>0\d{4}))(?!\d)")
_INDEXES = "[!.]*.safetensors.index*.json"  # not the ._NAME that macOS puts beside each file on an exFAT disk
# In mlx-community's saves of a denoiser that is built on a language model: the layers that the language model lacks.
EXTRAS = PurePath("extras", "custom_heads.safetensors")


def set_name(path: Path) -> str | None:
    """What all shards of one model in a folder have in common. None for a file that is whole."""
    if (numbered := _NUMBERED.search(path.name)) and int(numbered["count"]) > 1:
        return _NUMBERED.sub(r"*\g<of>", path.name)
    is_mflux = path.stem.isdecimal() and any(path.parent.glob(_INDEXES))  # 0.safetensors, 1.safetensors, ...
    return f"*{path.suffix}" if is_mflux else None


def plain_stem(path: Path) -> str:
    """Without a shard's number."""
    return _NUMBERED.sub("", path.stem).rstrip("-_.")


def files_of(path: Path) -> list[Path]:
    """All that the model in `path` is spread over, whether they are there or not."""
    names = [path.name] if set_name(path) is None else _indexed(path) or _counted(path)
    has_extras = plain_stem(path) == "model" and (path.parent / EXTRAS).is_file()
    return [path.with_name(name) for name in names] + [path.parent / EXTRAS] * has_extras


def require_all(path: Path, files: Sequence[Path]) -> None:
    if missing := [file.name for file in files if not file.is_file()]:
        others = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise QwenBridgeError(
            f"{path.name} is one of {len(files)} shards, and its folder lacks {', '.join(missing[:3])}{others}. "
            "Download them all into that folder, and keep their names."
        )


def joined(path: Path, shards: Sequence[Source]) -> Source:
    """The first one's metadata stands for all."""
    tensors: dict[str, FileTensor] = {}
    for name, tensor in (entry for shard in shards for entry in shard.tensors.items()):
        if name in tensors:
            raise QwenBridgeError(
                f"{tensors[name].path.name} and {tensor.path.name} both hold {name}, so they are not shards of one "
                "model. Keep each model's shards in a folder of its own."
            )
        tensors[name] = tensor
    return replace(shards[0], path=path, tensors=tensors)


def _indexed(path: Path) -> list[str]:
    """By the index that names the file. Converters often leave another model's behind."""
    for index in sorted(path.parent.glob(_INDEXES)):
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            # Windows' rules know the separators and drives of all systems.
            outside = [name for name in names if PureWindowsPath(name).name != name or name in ("", "..")]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise QwenBridgeError(f"{index.name}, beside {path.name}, is damaged. {DOWNLOAD_AGAIN}") from None
        if path.name in names and outside:
            raise QwenBridgeError(
                f"{index.name} names {outside[0]!r}, which is not in its folder. Use the model's own index."
            )
        if path.name in names:
            return names
    return []


def _counted(path: Path) -> list[str]:
    if (numbered := _NUMBERED.search(path.name)) is None:
        return [path.name]
    start, end = path.name[: numbered.start()], path.name[numbered.end("number") :]
    first = 0 if path.with_name(f"{start}00000{end}").is_file() else 1
    numbers = range(first, first + int(numbered["count"]))
    return [f"{start}{number:05}{end}" for number in numbers]
