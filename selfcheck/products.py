"""Products with a matrix in each number format. The reference decodes it on the CPU, and multiplies in numpy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.formats import COMFYUI_FORMATS, FRAME_PAIR, GGUF_FORMATS, MLX_AFFINE, MLX_FLOATS, Format
from ..checkpoints.memory import QUANTIZE_BITS, STRIP_WEIGHTS, Plan
from ..engine.linear import Linear
from ..engine.runtime import to_numpy
from ..engine.scaled import Scaled
from ..engine.step import Floats
from .case import AS_STORED, Case, Comparison, Results, Workspace
from .seeded import noise, written
from .seeded_formats import matrix_tensors

# Each matrix's outputs and inputs, and the numbers of rows that it is multiplied with. In MLX 0.32 on Metal:
# - 1 row, as in generating text, takes gemv, or qmv_fast, for which 2-bit codes need a multiple of 1024 inputs.
# - 5 rows take gemv_wide or qmv_wide, on the chips that have those.
# - 41 rows, as in a prompt, are past every chip's limit for qmv, which is 33 at most. They take the split-K kernels.
# - 2051 rows of 128 outputs are over 256 tiles of 32 x 32, so they take a picture's kernels: qmm and the plain gemm,
#   or their NAX forms from the M5 on. The last tile of rows is not full.
Sizes = Mapping[tuple[int, int], tuple[int, ...]]
_SIZES: Sizes = {(128, 1024): (1, 5, 41), (128, 256): (2051,)}
_FEW_ROWS: Sizes = {(128, 1024): (1, 41)}
_SLICED_ROWS = 41
# gemv has another shape from 4096 outputs on, and an Ultra has other tiles from 2 ** 20 results on.
_LARGE: Sizes = {(4096, 128): (1, 259)}

# Of normal weights, a group of 64 spans about 4.7 deviations. Rounding to a step is off by 12 ** -0.5 of it.
_LOSS_AT_ONE_STEP = 4.7 / 12**0.5


def cases() -> Iterator[Case]:
    plain = COMFYUI_FORMATS["bfloat16"]
    forms = (*COMFYUI_FORMATS.values(), *GGUF_FORMATS.values(), *MLX_AFFINE.values(), *MLX_FLOATS.values(), FRAME_PAIR)
    for form in forms:
        yield Case(form.name, partial(_seeded, form))
    for form in forms:
        if form.affine_bits and not form.packing:
            yield Case(f"{form.name} (to generate)", partial(_seeded, form, sizes=_FEW_ROWS, is_widened=True))
    yield Case("int8_tensorwise (rotated)", partial(_seeded, COMFYUI_FORMATS["int8_tensorwise"], is_rotated=True))
    yield Case(f"{plain.name} (large)", partial(_seeded, plain, sizes=_LARGE))
    for choice, bits in QUANTIZE_BITS.items():
        if bits:  # its kernels for many rows are those of MLX's own format above
            prepare = partial(_seeded, plain, sizes=_FEW_ROWS, quantize=choice)
            yield Case(f"quantize={choice}", prepare, loss=_LOSS_AT_ONE_STEP / (2**bits - 1))


def _seeded(
    form: Format,
    workspace: Workspace,
    sizes: Sizes = _SIZES,
    is_rotated: bool = False,
    quantize: str = "none",
    is_widened: bool = False,
) -> Comparison:
    modules = {f"layers.0.{number}": size for number, size in enumerate(sizes)}
    tensors = {
        f"{module}.{ending}": tensor
        for module, size in modules.items()
        for ending, tensor in matrix_tensors(form, *size).items()
    }
    is_described = form.name in COMFYUI_FORMATS and not form.is_dense
    described = {module: {"format": form.name, "convrot": is_rotated} for module in modules if is_described}
    checkpoint = written(tensors, [f"{module}.weight" for module in modules], workspace.folder, described=described)
    plan = Plan(quantize=quantize, widened=frozenset(checkpoint.tensors if is_widened else ()))
    return products(checkpoint, {module: sizes[size] for module, size in modules.items()}, workspace, plan)


def products(
    checkpoint: Checkpoint[Any], rows: Mapping[str, Sequence[int]], workspace: Workspace, plan: Plan = AS_STORED
) -> Comparison:
    """`rows` gives, for each module, the lengths of the inputs to multiply it with. Biases are left out."""
    matrices = {name: checkpoint.tensors[name] for name in (f"{module}.weight" for module in rows)}
    checkpoint, inputs, expected = replace(checkpoint, tensors=matrices), {}, []
    for module, counts in rows.items():
        width = int(np.prod(checkpoint.shape(f"{module}.weight")[1:]))
        x = noise("input", sum(counts), width)
        y = np.concatenate([x @ strip.T for strip in _decoded(checkpoint, module, workspace)], axis=1)
        ends = np.cumsum(counts)[:-1]
        inputs[module] = np.split(x, ends)
        expected += [*np.split(y, ends), *[y[-counts[-1] :][:_SLICED_ROWS]] * 2]

    def compute(precision: str) -> Results:
        weights, found = workspace.weights(checkpoint, precision, plan).streamed(), []
        for module, xs in inputs.items():
            linear = weights.linear(module)
            found += [to_numpy(linear(weights.runtime.array(x))) for x in xs]
            found += map(to_numpy, _from_slices(linear, weights.runtime.array(xs[-1][:_SLICED_ROWS])))
        return found

    return Comparison(expected, compute)


def _from_slices(linear: Linear, x: mx.array) -> list[mx.array]:
    """The same product from the weight's upper and lower half, and from its left and right, as blocks take them."""
    top, left = linear.outputs // 2, x.shape[1] // 2
    runs = linear.split(Scaled(x), [top, linear.outputs - top])
    first, *others = (each.array(mx.float32) for each in linear.summands(Scaled(x[:, :left]), Scaled(x[:, left:])))
    return [mx.concatenate([run.array(mx.float32) for run in runs], axis=1), sum(others, first)]


def _decoded(checkpoint: Checkpoint[Any], module: str, workspace: Workspace) -> Iterator[Floats]:
    """A weight from top to bottom, in strips where its format allows: decoding a real one whole takes gigabytes."""
    name = f"{module}.weight"
    for piece in checkpoint.tensors[name]:
        weights = workspace.weights(replace(checkpoint, tensors={name: (piece,)}), "float32")
        rows, step = piece.shape[0], max(STRIP_WEIGHTS // piece.shape[-1], 1)
        if rows <= step or not piece.is_by_rows or piece.is_padded or piece.is_swapped:
            yield to_numpy(weights.tensor(name)).reshape(rows, -1)
            continue
        for start in range(0, rows, step):
            workspace.poll()
            yield to_numpy(weights.rows(module, np.arange(start, min(start + step, rows))))
