"""Layout boxes, read from JSON as people paste it."""

import json
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import QwenBridgeError
from ..families import MAX_LAYOUT_BOXES

MAX_LAYOUT_CHARACTERS = 100_000
EXAMPLE = "[[0.1, 0.45, 0.2, 0.9], [0.5, 0.95, 0.05, 0.95]]"

_LIST_KEYS = ("layout_bboxes", "bboxes", "boxes", "bbox_list")
_BOX_KEYS = ("bbox", "box")

# Strings come first, so that nothing inside one is touched. Each repair keeps its length, and so every position.
_PASTED = re.compile(
    r"""
      (?P<string>"(?:[^"\\\n]|\\.)*"?)
    | (?P<quoted>[“”„][^“”„"\n]*[“”"]|['‘’][^'‘’"\n]*['‘’])
    | (?P<blank>```(?:json)?|`|//.*|[\ufeff\u200b]|[^\S\n])
    | (?P<lookalike>[，：［］【】｛｝−()])
    """,
    re.VERBOSE | re.IGNORECASE,
)
_TRAILING_COMMA = re.compile(r'(?P<string>"(?:[^"\\\n]|\\.)*"?|[\[{,]\s*,)|(?P<blank>,(?=\s*[\]}]))')
_LOOKALIKES = str.maketrans("，：［］【】｛｝−()", ",:[][]{}-[]")

Box = tuple[float, float, float, float]  # x1, x2, y1, y2: fractions, percent or pixels


@dataclass(frozen=True)
class Layout:
    """Where each reference goes in the picture: box i belongs to image i."""

    boxes: tuple[Box, ...]


def parse_layout(text: str | Sequence[Any] | Mapping[str, Any]) -> Layout:
    """A list of boxes, alone or under one of the authors' keys. A box is four numbers, alone or under `bbox`.

    It is JSON text, or the same as Python lists and dicts.
    """
    items = _read_json(text if isinstance(text, str) else _as_json(text))
    if isinstance(items, dict):
        items = _value_under(items, _LIST_KEYS)
    if _is_one_box(items):
        items = [items]
    if not isinstance(items, list) or not items:
        raise QwenBridgeError(
            f"The layout {reprlib.repr(items)} holds no boxes. Give a list such as {EXAMPLE}, "
            f"alone or under one of the keys {', '.join(_LIST_KEYS)}."
        )
    if len(items) > MAX_LAYOUT_BOXES:
        raise QwenBridgeError(f"The layout has {len(items)} boxes. The limit is {MAX_LAYOUT_BOXES}: remove some.")
    return Layout(tuple(_read_box(item, number) for number, item in enumerate(items, 1)))


def unit_of(box: Sequence[float]) -> str:
    """The authors tell it by the largest number."""
    largest = max(map(abs, box))
    return "fractions" if largest <= 1 else "percent" if largest <= 100 else "pixels"


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise QwenBridgeError(f"The layout is {reprlib.repr(value)}. Give boxes such as {EXAMPLE}.") from None


def _read_json(text: str) -> Any:
    if len(text) > MAX_LAYOUT_CHARACTERS:
        raise QwenBridgeError(
            f"The layout has {len(text):,} characters. The limit is {MAX_LAYOUT_CHARACTERS:,}: paste only the boxes."
        )
    repaired = _TRAILING_COMMA.sub(_repair, _PASTED.sub(_repair, text))
    if not repaired.strip():
        raise QwenBridgeError(f"The layout is empty. Give boxes as x1, x2, y1, y2, such as {EXAMPLE}.")
    try:
        return json.loads(repaired, parse_int=float, strict=False, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].strip()
        unclosed = _unclosed(repaired) if not repaired[error.pos :].strip() else ""
        cause = f"it lacks the closing {unclosed}" if unclosed else error.msg
        raise QwenBridgeError(
            f"The layout is not valid JSON at line {error.lineno}, column {error.colno}, "
            f"{f'at {found!r}' if found else 'where it ends'}: {cause}. It should look like {EXAMPLE}."
        ) from error
    except RecursionError as error:
        raise QwenBridgeError(f"The layout's brackets nest too deeply. It should look like {EXAMPLE}.") from error


def _unclosed(text: str) -> str:
    """The brackets that would close all that is open at the end."""
    closers: list[str] = []
    for bracket in re.findall(r'"(?:[^"\\]|\\.)*"|[][{}]', text):
        if bracket in ("[", "{"):
            closers.append("]" if bracket == "[" else "}")
        elif bracket in ("]", "}"):
            del closers[-1:]
    return "".join(reversed(closers))[:10]


def _repair(match: re.Match[str]) -> str:
    found = match.group()
    if match.lastgroup == "quoted":
        return f'"{found[1:-1]}"'
    if match.lastgroup == "blank":
        return " " * len(found)
    return found.translate(_LOOKALIKES) if match.lastgroup == "lookalike" else found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON readers keep the last of a repeated key, which would lose a box."""
    keys = [key for key, _ in pairs if key in _LIST_KEYS + _BOX_KEYS]
    if len(keys) > 1:
        raise QwenBridgeError(
            f"One object of the layout has both {keys[0]!r} and {keys[1]!r}. Give each box its own braces."
        )
    return dict(pairs)


def _value_under(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if key in item), item)


def _is_one_box(item: Any) -> bool:
    if isinstance(item, dict):
        return any(key in item for key in _BOX_KEYS)
    return isinstance(item, list) and bool(item) and all(isinstance(value, float) for value in item)


def _read_box(item: Any, number: int) -> Box:
    values = _value_under(item, _BOX_KEYS) if isinstance(item, dict) else item
    if isinstance(values, list) and len(values) == 4:
        x1, x2, y1, y2 = map(_to_number, values)
        if all(map(math.isfinite, (x1, x2, y1, y2))):
            return _in_one_unit((x1, x2, y1, y2), number)
    raise QwenBridgeError(
        f"Box {number} is {reprlib.repr(item)}. A box is four numbers with decimal points, in the order "
        'x1, x2, y1, y2: [0.1, 0.45, 0.2, 0.9] or {"bbox": [0.1, 0.45, 0.2, 0.9]}.'
    )


def _in_one_unit(box: Box, number: int) -> Box:
    """One slip, such as 45 for 0.45, changes the unit of all four numbers and leaves a sliver."""
    if unit_of(box) != "fractions" and any(unit_of(side) == "fractions" for side in (box[:2], box[2:])):
        raise QwenBridgeError(
            f"Box {number} has {max(box, key=abs):g}, so all its numbers count as {unit_of(box)}, but others look like "
            "fractions. Give all four in one unit, such as [0.1, 0.45, 0.2, 0.9] or [10, 45, 20, 90]."
        )
    return box


def _to_number(value: Any) -> float:
    """NaN for what is no number. The authors' code takes numbers in quotes too."""
    try:
        return float(value) if isinstance(value, float | str) else math.nan
    except ValueError:
        return math.nan
