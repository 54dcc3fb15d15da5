"""Runs the cases, and gives the table line by line. If Metal ends the process, the last line tells where."""

import math
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from ..checkpoints.architecture import Vae
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.memory import gigabytes
from ..engine.device import plain_cpu, rounds_to_tf32
from ..engine.runtime import release_cache
from ..errors import QwenBridgeError
from ..models import open_file
from . import disk, kernels, one_block, products, table, whole_models
from .case import Case, Workspace, worst_error
from .table import Cell

Sections = Mapping[str, Sequence[Case]]
Poll = Callable[[], None]

_PREFIX = "qwenbridge-check-"


def seeded_sections() -> Sections:
    """The simplest first, so that the first row to fail is nearest to the cause."""
    return {
        "Kernels": list(kernels.cases()),
        "Number formats": list(products.cases()),
        "Models": list(whole_models.cases()),
    }


def run_check(
    model: Path | None,
    show: Callable[[str], None],
    poll: Poll = lambda: None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    host_versions: Mapping[str, str] | None = None,
) -> bool:
    """Whether all passed. `poll` cancels by raising what is no `Exception`, as ComfyUI and Ctrl+C do."""
    start, blocks = perf_counter(), _blocks(model) if model else []
    files = [path for block in blocks for path in (block.path, *block.source.paths)]
    sections = {block.architecture.role: list(one_block.cases(block)) for block in blocks} or seeded_sections()
    titles = [case.title for cases in sections.values() for case in cases]
    width, passes = max(map(len, titles)), []
    try:
        has_tf32 = _has_tf32()
        for line in list(table.machine_lines(has_tf32, host_versions or {})):
            show(line)
        show(f"Disk      {_disk_speed(blocks, files, poll)}")
        for block in blocks:
            show(f"File      {block.source.container}, with {block.architecture.title}")
        for title, cases in sections.items():
            show("")
            show(table.heading(title[0].upper() + title[1:], width))
            for case in cases:
                cells = run_case(case, has_tf32, files, poll)
                for line in table.row_lines(case.title, width, cells):
                    show(line)
                passes.append(all(cell.has_passed for cell in cells.values()))
                on_progress(len(passes), len(titles))
    finally:
        traceback.clear_frames(sys.exc_info()[2])  # after a cancel they would keep the weights
        release_cache()
    verdict = f"All {len(passes)} passed" if all(passes) else f"{passes.count(False)} of {len(passes)} FAILED"
    show("")
    show(f"{verdict}, in {perf_counter() - start:.0f} s. A cell has the relative error, and what rounding allows.")
    return all(passes)


def run_case(case: Case, has_tf32: bool, files: Sequence[Path] = (), poll: Poll = lambda: None) -> dict[str, Cell]:
    """By precision. Whatever a faulty device or file raises is a finding, so it goes into the cell."""

    def failed(error: Exception) -> Cell:
        return Cell(math.nan, 0, table.public_message(error, files))

    cells = {}
    poll()
    try:
        with TemporaryDirectory(prefix=_PREFIX) as folder:
            with plain_cpu():
                expected, compute = case.prepare(Workspace(Path(folder), poll))
            for precision in case.precisions:
                poll()
                try:
                    cells[precision] = Cell(worst_error(compute(precision), expected), case.limit(precision, has_tf32))
                except Exception as error:  # noqa: BLE001
                    cells[precision] = failed(error)
    except Exception as error:  # noqa: BLE001
        return dict.fromkeys(case.precisions, failed(error))
    finally:
        release_cache()
    return cells


def _blocks(path: Path) -> list[Checkpoint[Any]]:
    models = list(open_file(path).values())
    on_mlx = [each for each in models if not isinstance(each.architecture, Vae) or each.architecture.runs_on_mlx]
    if not on_mlx:
        raise QwenBridgeError(
            f"{path.name} is {models[0].architecture.title}, and MLX does not run it. Choose another file, or none."
        )
    return list(map(one_block.one_block, on_mlx))


def _has_tf32() -> bool:
    try:
        return rounds_to_tf32()
    except (RuntimeError, ValueError):  # a device that cannot multiply says so in every row
        return False


def _disk_speed(blocks: Sequence[Checkpoint[Any]], files: Sequence[Path], poll: Poll) -> str:
    tensors = [part for block in blocks for pieces in block.tensors.values() for each in pieces for part in each.needed]
    try:
        with TemporaryDirectory(prefix=_PREFIX) as folder:
            size, seconds = disk.read_speed(tensors or disk.trial_file(Path(folder)), poll)
    except (OSError, QwenBridgeError) as error:
        return f"Not measured. {table.public_message(error, files)}"
    place = "of the file" if tensors else "in the temporary folder"
    return f"{size / seconds / 1e9:.2f} GB/s, reading {gigabytes(size)} {place} past the cache"
