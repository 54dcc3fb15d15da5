"""From the names that a file gives its tensors to their usual ones, which are those in ComfyUI's single files."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from .architecture import Architecture, translate
from .layers import is_companion


class Piece(NamedTuple):
    """A tensor of the file, as all of a model's tensor or as some of its rows."""

    place: int  # among the pieces, from the top
    name: str  # in the file
    is_swapped: bool = False


def pieces_by_usual_name(names: Iterable[str], prefix: str, kind: type[Architecture]) -> dict[str, list[Piece]]:
    found: dict[str, list[Piece]] = {}
    for name in names:
        if name.startswith(prefix) and not is_companion(name):
            usual, place, is_swapped = _usual_name(name.removeprefix(prefix), kind)
            found.setdefault(usual, []).append(Piece(place, name, is_swapped))
    return {usual: sorted(pieces) for usual, pieces in found.items()}


def _usual_name(name: str, kind: type[Architecture]) -> tuple[str, int, bool]:
    for pattern, replacement in kind.renames:
        name = re.sub(pattern, replacement, name)
    module, dot, ending = name.rpartition(".")
    module = kind.aliases.get(module, module)
    if ending == "scale":  # Black Forest Labs' word for a norm's weight
        ending = kind.norm_ending
    for pattern, other in kind.swapped_names.items():
        if usual := translate(module, other, pattern):
            return f"{usual}.{ending}", 0, True
    for pattern, others in kind.other_names.items():
        for place, other in enumerate(others):
            if usual := translate(module, other, pattern):
                return f"{usual}.{ending}", place, False
    return module + dot + ending, 0, False
