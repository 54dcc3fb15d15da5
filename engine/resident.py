"""A model that may or may not be in memory, or only some of its blocks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ..checkpoints.architecture import by_block
from ..checkpoints.memory import Plan
from ..checkpoints.memory_plan import Job
from .adapters import Patch
from .block_store import BlockStore
from .memo import array_bytes
from .runtime import Runtime, release_cache
from .weights import Weights

M = TypeVar("M")


class Resident(Generic[M]):
    """Owns every MLX array of one model. The unpatched weights outlive the model built on them."""

    def __init__(self, build: Callable[[Weights], M], job: Job, plan: Plan, poll: Callable[[], None]) -> None:
        self.job, self.plan = job, plan
        self.model: M | None = None
        self._build = build
        self._runtime = Runtime(plan.precision, poll)
        self._blocks = by_block(job.checkpoint.tensors)  # an encoder may come to hold more than its job's
        self._kept: dict[str, Any] = {}
        self._patched: dict[str, Any] = {}
        self._store = self._new_store()

    def load(self, patches: Mapping[str, Patch], on_tensor: Callable[[], None]) -> M:
        """Build the model afresh, which drops all that it had cached, reading only what is not yet in memory."""
        self._drop_model()
        watchers = [on_tensor]

        def tell() -> None:
            for watcher in watchers:
                watcher()

        self.model = self._build(
            Weights(
                self.job.checkpoint, self.plan, self._runtime, patches, self._kept, self._patched, self._store, tell
            )
        )
        watchers.clear()  # what the model reads later is no part of loading
        release_cache()
        return self.model

    @property
    def nbytes(self) -> int:
        """Of the weights in memory, of what patches add, and of the results that the model keeps."""
        memo = getattr(self.model, "memo", None)
        return array_bytes([self._kept, self._patched]) + (memo.nbytes if memo else 0)

    def follow(self, plan: Plan) -> None:
        """Stream other blocks from now on. All that the model has cached stays, but other numbers unload it."""
        if (plan.precision, plan.quantize) != (self.plan.precision, self.plan.quantize):
            self._runtime = replace(self._runtime, precision=plan.precision)
            self.unload()
        self.plan, self._store.streamed = plan, plan.streamed
        for name in plan.streamed:
            self._drop_block(name)

    def block_bytes(self) -> dict[str, int]:
        """What dropping each block would free, patches aside."""
        return {block: array_bytes([self._kept.get(name) for name in names]) for block, names in self._blocks.items()}

    def shed(self, wanted: float) -> int:
        """Free at least so many bytes by dropping blocks, or none if they are too few. Their next use reads them."""
        sizes, freed = self.block_bytes(), 0
        while freed < wanted <= freed + sum(sizes.values()):
            block, size = sizes.popitem()
            self._drop_block(block)
            freed += size
        release_cache()
        return freed

    def end_run(self) -> float:
        """Stops reading ahead, and returns the seconds for which the run has waited for the disk."""
        self._store.stop()
        waited, self._store.waited_seconds = self._store.waited_seconds, 0
        return waited

    def unload(self) -> None:
        self._drop_model()
        self._kept.clear()
        release_cache()

    def _drop_block(self, block: str) -> None:
        self._store.kept.pop(block, None)
        for name in self._blocks[block]:
            self._kept.pop(name, None)
            if not self.job.repeats:
                self._patched.pop(name, None)

    def _drop_model(self) -> None:
        self._store.stop()
        self._store.kept.clear()
        self._patched.clear()
        self.model, self._store = None, self._new_store()

    def _new_store(self) -> BlockStore:
        return BlockStore(self.job.checkpoint, self._runtime, self.plan.streamed, self.job.cycle)
