"""One block of each model in a user's file, layer by layer.

A whole block on made-up inputs would have no limit to go by: how much trained weights magnify a rounding is unknown.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..checkpoints.architecture import Vae, by_block
from ..checkpoints.checkpoint import Checkpoint
from ..engine.runtime import to_numpy
from .case import FLOAT32, Case, Comparison, Results, Workspace
from .kernels import IN_WINOGRAD, WINOGRAD_MAP, convolutions
from .products import products

# With the 3072 outputs or more of a real denoiser's layer, 67 rows are over 256 tiles, and take a picture's kernels.
_ROWS = (1, 67)
_NUMBERED = re.compile(r".*\.\d+\b")


def one_block(checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    """The checkpoint with no other tensors."""
    names = _vae_block(checkpoint) if isinstance(checkpoint.architecture, Vae) else _first_block(checkpoint)
    return replace(checkpoint, tensors={name: checkpoint.tensors[name] for name in names})


def _first_block(checkpoint: Checkpoint[Any]) -> list[str]:
    """Of the longest stack."""
    blocks = by_block(filter(checkpoint.architecture.is_resident, checkpoint.tensors))
    stacks = [name.rpartition(".")[0] for name in blocks]
    return blocks[f"{max(stacks, key=stacks.count)}.0"]


def _vae_block(checkpoint: Checkpoint[Any]) -> list[str]:
    """The decoder's narrowest pair of convolutions, which works on the largest maps."""
    blocks: dict[str, dict[str, int]] = {}
    for name, shape in checkpoint.architecture.half_shapes("decoder").items():
        parent = name.rsplit(".", 2)[0]
        if shape[-2:] == (3, 3) and _NUMBERED.match(parent):
            blocks.setdefault(parent, {})[name.removesuffix(".weight")] = math.prod(shape)
    pair = min((each for each in blocks.values() if len(each) == 2), key=lambda each: sum(each.values()))
    return [f"{module}.{ending}" for module in pair for ending in ("weight", "bias")]


def cases(block: Checkpoint[Any]) -> Iterator[Case]:
    """The titles have the architecture's names for the layers, never the file's."""
    is_vae = isinstance(block.architecture, Vae)
    vectors = [name for name in block.tensors if len(block.shape(name)) == 1]
    for name, pieces in block.tensors.items():
        if name in vectors:
            continue
        module = name.removesuffix(".weight")
        formats = replace(block, tensors={name: pieces}).formats()
        title = f"{module} {' x '.join(map(str, block.shape(name)[:2]))} {', '.join(formats)}"
        if is_vae:
            yield Case(title, partial(convolutions, block, {module: 1}, WINOGRAD_MAP), IN_WINOGRAD, FLOAT32)
        else:
            yield Case(title, partial(products, block, {module: _ROWS}))
    if not is_vae:
        yield Case("norms and biases", partial(_vectors, block, vectors))


def _vectors(block: Checkpoint[Any], names: list[str], workspace: Workspace) -> Comparison:
    def compute(precision: str) -> Results:
        weights = workspace.weights(block, precision)
        return [np.concatenate([to_numpy(weights.tensor(name)) for name in names])]

    return Comparison(compute("float32"), compute)
