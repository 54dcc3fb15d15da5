"""Checks what callers of the Python API pass, so that a slip is named where it was made."""

import os
import reprlib
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

from ..errors import QwenBridgeError


def refuse_argument(name: str, value: Any, wanted: str) -> NoReturn:
    raise QwenBridgeError(f"{name} is {reprlib.repr(value)}. Give {wanted}.")


def is_whole(value: Any) -> bool:
    """512.0 counts, since a division or a JSON writer makes that of 512."""
    is_number: bool = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and abs(value) < 2**63 and value % 1 == 0


def whole_number(name: str, value: Any) -> int:
    if not is_whole(value):
        refuse_argument(name, value, "a whole number")
    return int(value)


def listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        refuse_argument(name, values, "a list")
    return list(values)


def folder_path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        refuse_argument("folder", folder, "the path of a model's folder")
    return Path(folder)
