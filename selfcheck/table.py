"""The text that a user pastes into a bug report. It holds no path, and no name of a file, a user or a computer."""

import math
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..bridge import machine
from ..checkpoints.memory import gigabytes
from ..engine.device import is_gpu
from .case import PRECISIONS

_PROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
_CELL = 17
_LONGEST_MESSAGE = 240
# A path may hold spaces, so nothing tells where it ends. All goes from the first word with a slash on.
_PATHS = re.compile(r"\S*[/\\].*")


class Cell(NamedTuple):
    error: float
    limit: float
    problem: str = ""  # what it raised

    @property
    def has_passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        if self.problem or math.isnan(self.error):
            return "error" if self.problem else "NaN"
        error, limit = (re.sub(r"(e[-+])0", r"\1", f"{each:.1e}") if each else "0" for each in (self.error, self.limit))
        return f"{error:>6} {'<' if self.has_passed else '>'} {limit}"


def machine_lines(has_tf32: bool, host_versions: Mapping[str, str]) -> Iterator[str]:
    mlx = getattr(mx, "__version__", "unknown")
    versions = {"QwenBridge": _own_version(), "MLX": mlx, **host_versions, "numpy": np.__version__}
    memory, budget = gigabytes(machine.physical_memory()), gigabytes(machine.memory_budget())
    device = "GPU" if is_gpu() else "CPU, so this says nothing about Metal"
    yield f"Chip      {machine.chip()}; MLX runs on the {device}"
    yield f"System    {machine.system_version()} on {machine.identity()[1]}, Python {platform.python_version()}"
    yield f"Versions  {', '.join(f'{name} {version}' for name, version in versions.items())}"
    yield f"Memory    {memory}, with a budget of {budget}"
    if has_tf32:
        yield "float32   Products are rounded to TF32, so its limits are wider. MLX_ENABLE_TF32=0 turns that off"


def _own_version() -> str:
    """A wheel has no pyproject.toml, and a clone no metadata."""
    try:
        if _PROJECT.is_file():
            return str(re.findall(r'^version = "(.+)"', _PROJECT.read_text("utf-8"), re.MULTILINE)[0])
        return metadata.version("qwenbridge")
    except (IndexError, metadata.PackageNotFoundError):
        return "unknown"


def heading(title: str, width: int) -> str:
    return _line(title, width, PRECISIONS, "")


def row_lines(title: str, width: int, cells: Mapping[str, Cell]) -> Iterator[str]:
    verdict = "ok" if all(cell.has_passed for cell in cells.values()) else "FAILED"
    yield _line(f"  {title}", width, (str(cells.get(precision, "-")) for precision in PRECISIONS), verdict)
    for problem in dict.fromkeys(cell.problem for cell in cells.values() if cell.problem):
        yield f"    {problem}"


def _line(title: str, width: int, cells: Iterable[str], verdict: str) -> str:
    return f"{title:<{width + 4}}{''.join(f'{cell:<{_CELL}}' for cell in cells)}{verdict}".rstrip()


def public_message(error: Exception, files: Iterable[Path]) -> str:
    """The first line of an error, without the names of `files` and without any path."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    for name in sorted({each for file in files for each in (str(file), file.name)}, key=len, reverse=True):
        text = text.replace(name, "the file")
    text = _PATHS.sub("(a path)", text.strip().partition("\n")[0])
    return f"{type(error).__name__}: {text}"[:_LONGEST_MESSAGE]
