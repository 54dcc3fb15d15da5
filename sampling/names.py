"""What the name of a model or a LoRA says about how to sample with it."""

import re
from pathlib import PureWindowsPath

# Between a letter and a digit, between the words of camelCase, and where "…imageturbo" has no separator.
_BOUNDARY = re.compile(
    r"[\W_]+|(?<=\d)(?=\D)|(?<=\D)(?=\d)|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=(?i:image))"
)
# Number formats, GGUF's among them, and the marks of converters. None of them makes a file another model.
_FORMAT = (
    r"((bf|f|fp|mxfp|nvfp|nf|int)\d+|w\da\d+|e4m3(fn)?|e5m2|\dbit|i?q\d([01]|k(s|m|l|xl)?|nl|x?x?s|m)?"
    r"|scaled|mixed|convrot|gguf|mflux|mlx|kj)"
)
# What PEFT, diffusers, transformers and mflux call the file of any model, without separators.
_ANY_FILE = r"(adapter|diffusionpytorch)?model|pytorchloraweights|transformer|\d+"
_ANY_FOLDER = "transformer"
# By name, since a folder such as FLUX.2 has a dot too. A loader's list may add " [checkpoints]".
_EXTENSION = r"(?i)\.(safetensors|sft|gguf|ckpt|pth?|bin)(\.index\.json)?( \[\w+\])?$"
_SHARD_OR_SECOND_DOWNLOAD = r"-\d+-of-\d+| ?\(\d+\)$"
_UNDONE = r"(de|un|no|non|not) ?(turbo|distill?(ed)?)"


def step_count(number: str) -> str:
    """A pattern for so many sampling steps. "epoch 4 step 3000" counts the training."""
    return rf"(?<!epoch )({number}) (steps|step(?! \d{{3}}))"


_FEW_STEPS = "turbo|lightning|distill?(ed)?|" + step_count(r"1?\d|2[0-8]")


def stem_of(file_name: str) -> str:
    """Without folders of either system's kind, extension, shard number, or a browser's mark on a second download.

    A file under a library's standard name goes by its folder's.
    """
    path = PureWindowsPath(re.sub(_EXTENSION, "", file_name))
    stem, *folders = (re.sub(_SHARD_OR_SECOND_DOWNLOAD, "", name) for name in (path.name, *path.parent.parts[::-1]))
    if not is_only(stem, _ANY_FILE):
        return stem
    return next((folder for folder in folders if folder.lower() != _ANY_FOLDER), "")


def words_of(name: str) -> str:
    """In lower case, with one space between them."""
    return " ".join(filter(None, _BOUNDARY.split(name))).lower()


def says(name: str, pattern: str) -> str | None:
    """The first whole words of `name` that match."""
    found = re.search(rf"\b({pattern})\b", words_of(name))
    return found[0] if found else None


def is_only(name: str, pattern: str) -> bool:
    """Whether `name`, with its separators left out, is `pattern` and number formats."""
    return re.fullmatch(f"{_FORMAT}*({pattern}){_FORMAT}*", words_of(name).replace(" ", "")) is not None


def says_undistilled(name: str) -> bool:
    return says(name, _UNDONE) is not None


def says_few_steps(name: str) -> str | None:
    return None if says_undistilled(name) else says(name, _FEW_STEPS)
