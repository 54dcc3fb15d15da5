"""Writes what `quantize` would make at each load into a file, which `checkpoints/quantized_file.py` describes."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..checkpoints import quantized_file
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.formats import Stored
from ..checkpoints.memory import GROUP, QUANTIZE_BITS, Plan, gigabytes
from ..checkpoints.quantized_file import Slot
from ..checkpoints.source import FileTensor
from ..errors import QwenBridgeError
from ..notices import warn
from .packed import Packed
from .runtime import Runtime, release_cache
from .weights import Weights

OnProgress = Callable[[int, int], None]  # bytes written, and bytes in all


class _Chunk(NamedTuple):
    """Tensors of the new file that are made together."""

    slots: Sequence[Slot]
    make: Callable[[], Sequence[NDArray[Any]]]
    alignment: int


def write_quantized(
    models: Sequence[Checkpoint[Any]], plan: Plan, output: Path, metadata: Mapping[str, str], on_progress: OnProgress
) -> None:
    """`models` are those of one source. All else in it is copied as it is."""
    source, bits = models[0].source, QUANTIZE_BITS[plan.quantize]
    narrowed = {
        stored.parts["weight"].name: (Weights(model, plan, Runtime(plan.precision)), stored)
        for model in models
        for name, pieces in model.tensors.items()
        for stored in pieces
        if plan.narrowed_bits(name, stored)
    }
    if bits is None or not narrowed:
        raise QwenBridgeError(
            f"{source.path.name} has no blocks with matrices of more than {bits} bits, so it would get no smaller. "
            "Use it as it is."
        )
    if any(not stored.format.is_dense for _, stored in narrowed.values()):
        warn(f"{source.path.name} is already quantised, so it loses precision a second time.")

    copies = quantized_file.copies(source, narrowed)
    chunks = [
        _Chunk([quantized_file.copy_of(each)], partial(_copy, each), each.storage_type.itemsize) for each in copies
    ]
    for name, (weights, stored) in narrowed.items():
        chunks.append(_Chunk(_packed_slots(name, stored, bits), partial(_packed, weights, stored, bits), 4))
    chunks.sort(key=lambda chunk: -chunk.alignment)  # so that each tensor starts at a multiple of its numbers' size
    slots = [slot for chunk in chunks for slot in chunk.slots]
    header = quantized_file.header(slots, {**metadata, **quantized_file.metadata_of(models, copies, narrowed, bits)})

    def pieces() -> Iterator[memoryview]:
        yield memoryview(header)
        for chunk in chunks:
            yield from (array.data for array in chunk.make())

    _write_new(output, pieces(), len(header) + sum(slot.nbytes for slot in slots), on_progress)


def _copy(tensor: FileTensor) -> list[NDArray[Any]]:
    return [tensor.read()]


def _packed_slots(name: str, stored: Stored, bits: int) -> list[Slot]:
    (rows, inputs), layer = stored.shape, name.removesuffix(".weight")
    words, groups = (rows, inputs * bits // 32), (rows, inputs // GROUP)
    scales = (Slot(f"{layer}.{role}", "BF16", groups, 2 * math.prod(groups)) for role in ("scales", "biases"))
    return [Slot(name, "U32", words, 4 * math.prod(words)), *scales]


def _packed(weights: Weights, stored: Stored, bits: int) -> list[NDArray[Any]]:
    release_cache()
    packed = weights.matrix(stored, bits).values
    assert isinstance(packed, Packed) and packed.biases is not None
    return [np.asarray(array.view(mx.uint8)) for array in (packed.codes, packed.scales, packed.biases)]


def _write_new(output: Path, pieces: Iterator[memoryview], size: int, on_progress: OnProgress) -> None:
    """The file appears whole or not at all, and never in place of another."""
    taken = QwenBridgeError(f"{output} is already there. Remove it, or give another name with --output.")
    if os.path.lexists(output):
        raise taken
    if (free := shutil.disk_usage(output.parent).free) < size:
        raise QwenBridgeError(
            f"{output.name} takes {gigabytes(size)}, and its disk has {gigabytes(free)} free. "
            "Make room, or give a place on another disk with --output."
        )
    with tempfile.TemporaryDirectory(prefix="qwenbridge-unfinished-", dir=output.parent) as folder:
        with (unfinished := Path(folder, "part")).open("wb") as file:
            for piece in pieces:
                file.write(piece)
                on_progress(file.tell(), size)
            file.flush()
            os.fsync(file.fileno())  # the user may delete the original next
        try:
            output.touch(exist_ok=False)  # a hard link would do both steps at once, but exFAT disks have none
        except FileExistsError:
            raise taken from None
        unfinished.replace(output)
