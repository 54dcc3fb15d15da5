"""Where each token of a Qwen VL sequence lies on the three rotary axes: time, row and column."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..families import IMAGE_PAD_ID

Grid = tuple[int, int]  # rows, columns

PATCHES_START = 4096  # a picture that follows the text starts here, however long the text


def text_positions(ids: Sequence[int], token_grids: Sequence[Grid] = ()) -> NDArray[np.int64]:
    """[T, 3]. The pads of each image form its grid; every other token advances all axes by one."""
    blocks, grids = [], list(token_grids)
    index = counter = 0
    while index < len(ids):
        grid = grids.pop(0) if grids and ids[index] == IMAGE_PAD_ID else (1, 1)
        blocks.append(_cells(grid, counter))
        index += grid[0] * grid[1]
        counter += max(grid)
    return np.concatenate(blocks)


def patch_positions(patch_grids: Sequence[Grid]) -> NDArray[np.int64]:
    """[patches, 3] for a picture after the text, and the references that follow it."""
    starts = itertools.accumulate(map(max, patch_grids), initial=PATCHES_START)
    return np.concatenate([_cells(grid, start) for grid, start in zip(patch_grids, starts, strict=False)])


def _cells(grid: Grid, start: int) -> NDArray[np.int64]:
    return start + np.indices((1, *grid), dtype=np.int64).reshape(3, -1).T
