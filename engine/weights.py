"""A checkpoint as the models see it: they ask for layers by name, and get them read, converted and patched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.formats import Stored
from ..checkpoints.memory import Plan
from ..checkpoints.source import FileTensor
from .adapters import LoadedBranch, Patch, Rows
from .block_store import BlockStore
from .blocks import Blocks
from .formats import Parts, arranged
from .linear import Linear
from .matrix import Dense, Matrix, as_stored, for_products, widened
from .memo import arrays_in
from .packed import Packed
from .reader import Arrays, read_now
from .runtime import Runtime, to_numpy
from .step import Floats

T = TypeVar("T")

_NO_PATCH = Patch()
_STRIPS = 4


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. Each is read and evaluated alone, so loading needs little beyond the result."""

    checkpoint: Checkpoint[Any]
    plan: Plan
    runtime: Runtime
    patches: Mapping[str, Patch] = field(default_factory=dict)
    # Unpatched tensors by name, which outlive a change of patches. With None, nothing stays after its use.
    kept: dict[str, Any] | None = field(default_factory=dict)
    patched: dict[str, Any] | None = field(default_factory=dict)  # the same for what patches have made
    store: BlockStore | None = None  # by default one that keeps every block
    on_tensor: Callable[[], None] = lambda: None
    prefix: str = ""
    ahead: Arrays = field(default_factory=dict)  # a streamed block's tensors, already read

    def at(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def streamed(self) -> "Weights":
        """The same weights, read from the file each time that they are used."""
        return replace(self, kept=None, patched=None)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.tensors

    def tensor(self, name: str) -> mx.array:
        """A tensor of any rank, dense, in the type of activations."""
        name = self.prefix + name

        def unpatched() -> mx.array:
            return self._decoded(name).astype(self.runtime.dtype)

        def patched(patch: Patch) -> mx.array | None:
            return patch.rewrite and self.runtime.array(patch.rewrite(to_numpy(self._taken(name, unpatched)), None))

        changed = self._from_patch(name, patched)
        return self._keep(name, unpatched) if changed is None else changed

    def linear(self, module: str) -> Linear:
        name = f"{self.prefix}{module}.weight"

        def patched(patch: Patch) -> tuple[list[Matrix], list[LoadedBranch]]:
            rewritten = [self._rewritten(name, patch.rewrite)] if patch.rewrite else []
            return rewritten, [LoadedBranch.of(branch, self.runtime.dtype) for branch in patch.branches]

        matrices, branches = self._from_patch(name, patched) or ([], [])
        bias = self.tensor(f"{module}.bias") if f"{module}.bias" in self else None
        matrices = matrices or self._keep(name, lambda: self._matrices(name))
        return Linear(matrices, bias, branches, self.runtime, self.plan.dequantize_from)

    def rows(self, module: str, indices: NDArray[np.int64]) -> mx.array:
        """Some rows of an embedding table. Only these are read and patched."""
        name = f"{self.prefix}{module}.weight"
        (stored,) = self.checkpoint.tensors[name]
        chosen = replace(stored, shape=(len(indices), stored.shape[1]))
        rows = as_stored(chosen, self._parts(stored, indices)).decode()
        if rewrite := self.patches.get(name, _NO_PATCH).rewrite:
            return self.runtime.array(rewrite(to_numpy(rows), indices))
        return rows.astype(self.runtime.dtype)

    def blocks(self, name: str, count: int, build: Callable[["Weights"], T]) -> Blocks[T]:
        stack, store = self.at(name), self.store or BlockStore(self.checkpoint, self.runtime)
        # A model that passes through its blocks again and again patches them once, even if it streams them.
        unkept = replace(stack, kept=None, patched=self.patched if store.cycle else None)

        def built(number: int, arrays: Arrays | None) -> T:
            return build((stack if arrays is None else replace(unkept, ahead=arrays)).at(number))

        names = [f"{stack.prefix}{number}" for number in range(count)]
        return Blocks(name, names, built, store, self.runtime, keeps=self.kept is not None)

    def matrix(self, stored: Stored, bits: int | None) -> Matrix:
        """One piece of a weight, unpatched, and narrowed to `bits` if given."""
        return for_products(stored, self._parts(stored), bits, self.runtime.weight_dtype)

    def read(self, tensor: FileTensor, rows: NDArray[np.int64] | None = None) -> mx.array:
        """A tensor's bytes: bfloat16 as such, fp8 as uint8."""
        if rows is None:
            return self.ahead.pop(tensor) if tensor in self.ahead else read_now(tensor)
        array = mx.array(tensor.read(rows.tolist()))
        return array.view(mx.bfloat16) if tensor.dtype == "BF16" else array

    def _keep(self, name: str, load: Callable[[], T]) -> T:
        value = self._once(self.kept, name, load)
        self.on_tensor()
        return value

    def _taken(self, name: str, load: Callable[[], T]) -> T:
        """For a patch to replace, so it is kept no longer."""
        if self.store is not None and self.patched is not None and self.store.cycle:
            self.store.rewritten.add(name)
        self.on_tensor()
        value: T = self.kept.pop(name) if self.kept and name in self.kept else load()
        return value

    def _from_patch(self, name: str, make: Callable[[Patch], T]) -> T | None:
        """None if the tensor has no patch."""
        return self._once(self.patched, name, lambda: make(self.patches[name])) if name in self.patches else None

    def _once(self, made: dict[str, Any] | None, name: str, make: Callable[[], T]) -> T:
        if made is not None and name in made:
            value: T = made[name]
            return value
        value = make()
        self.runtime.evaluate(list(arrays_in(value)))
        if made is not None:
            made[name] = value
        return value

    def _parts(self, stored: Stored, rows: NDArray[np.int64] | None = None) -> Parts:
        if stored.is_swapped:
            rows = np.roll(np.arange(stored.shape[0]), stored.shape[0] // 2)
        parts = {"weight": self.read(stored.parts["weight"], rows)}
        for role in stored.parts.keys() - {"weight", "input_scale"}:  # input_scale is for quantised activations
            part = arranged(stored, role, self.read(stored.parts[role]))
            parts[role] = part[mx.array(rows)] if rows is not None and part.ndim == 2 else part
        return parts

    def _decoded(self, name: str) -> mx.array:
        pieces = self.checkpoint.tensors[name]
        return mx.concatenate([as_stored(stored, self._parts(stored)).decode() for stored in pieces])

    def _matrices(self, name: str) -> list[Matrix]:
        dtype = self.runtime.weight_dtype
        pieces = self.checkpoint.tensors[name]
        bits = [self.plan.narrowed_bits(name, stored) for stored in pieces]
        if len(pieces[0].shape) > 2 or (len(pieces) > 1 and not any(bits) and all(p.format.is_dense for p in pieces)):
            return [_dense(self._decoded(name).flatten(1).astype(dtype))]
        return [
            widened(stored, self._parts(stored), dtype)
            if self.plan.widens(name, stored)
            else self.matrix(stored, narrowed)
            for stored, narrowed in zip(pieces, bits, strict=True)
        ]

    def _rewritten(self, name: str, rewrite: Callable[[Floats, Rows], Floats]) -> Matrix:
        # Starting from the quantised numbers keeps the patch's effect apart from the quantisation's.
        matrices = self._taken(name, lambda: self._matrices(name))
        weight = np.concatenate([strip for matrix in matrices for strip in _decoded_strips(matrix)])
        del matrices
        changed = rewrite(weight.reshape(self.checkpoint.shape(name)), None)
        return _dense(mx.array(changed).flatten(1).astype(self.runtime.weight_dtype))


def _decoded_strips(matrix: Matrix) -> list[Floats]:
    """On a CPU, MLX unpacks codes of 3, 5 or 6 bits by way of four bytes for each bit, so it gets a part at a time."""
    if not isinstance(matrix.values, Packed):
        return [to_numpy(matrix.decode())]
    rows = len(matrix.values.codes)
    step = -(-rows // _STRIPS)
    return [to_numpy(matrix.decode_rows(slice(start, start + step))) for start in range(0, rows, step)]


def _dense(weight: mx.array) -> Matrix:
    return Matrix(Dense(weight), weight.shape)
