"""What the name of a model or a LoRA says about how to sample with it."""

import re
from pathlib import PureWindowsPath

# Between a letter and a digit, between the words of camelCase, and where "…imageturbo" has no separator.
_BOUNDARY = re.compile(
    r"[\W_]+|(?<=\d)(?=\D)|(?<=\D)(?=\d)|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=(?i:image))"
)
# Number formats, and the mark on Kijai's conversions. None of them makes a file another model.
_FORMAT = r"((bf|fp|mxfp|nvfp|nf|int)\d+|w\da\d+|e4m3(fn)?|e5m2|\dbit|scaled|mixed|convrot|mlx|kj)"
_SECOND_DOWNLOAD = r" ?\(\d+\)$"
_UNDONE = r"(de|un|no|non|not) ?(turbo|distill?(ed)?)"
# "3000 steps" and "epoch 4 step 3000" count the training.
_FEW_STEPS = r"turbo|lightning|distill?(ed)?|(?<!epoch )(1?\d|2[0-8]) (steps|step(?! \d{3}))"


def stem_of(file_name: str) -> str:
    """Without folders of either system's kind, extension, or a browser's mark on a second download."""
    return re.sub(_SECOND_DOWNLOAD, "", PureWindowsPath(file_name).stem)


def words_of(name: str) -> str:
    """In lower case, with one space between them."""
    return " ".join(filter(None, _BOUNDARY.split(name))).lower()


def says(name: str, pattern: str) -> str | None:
    """The first whole words of `name` that match."""
    found = re.search(rf"\b({pattern})\b", words_of(name))
    return found[0] if found else None


def is_only(name: str, pattern: str) -> bool:
    """Whether `name`, with its separators left out, is `pattern` and number formats."""
    return re.fullmatch(f"({pattern}){_FORMAT}*", words_of(name).replace(" ", "")) is not None


def says_undistilled(name: str) -> bool:
    return says(name, _UNDONE) is not None


def says_few_steps(name: str) -> str | None:
    return None if says_undistilled(name) else says(name, _FEW_STEPS)
