"""A model that may or may not be in memory."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.memory import Plan
from .adapters import Patch
from .memo import array_bytes
from .runtime import Runtime, release_cache
from .weights import Weights

M = TypeVar("M")


class Resident(Generic[M]):
    """Owns every MLX array of one model. The unpatched weights outlive the model built on them."""

    def __init__(
        self, build: Callable[[Weights], M], checkpoint: Checkpoint[Any], plan: Plan, poll: Callable[[], None]
    ) -> None:
        self.checkpoint = checkpoint
        self.plan = plan
        self.model: M | None = None
        self._build = build
        self._runtime = Runtime(plan.precision, poll)
        self._kept: dict[str, Any] = {}

    def load(self, patches: Mapping[str, Patch], on_tensor: Callable[[], None]) -> M:
        """Build the model afresh, which drops all that it had cached, reading only what is not yet in memory."""
        self.model = None
        watchers = [on_tensor]

        def tell() -> None:
            for watcher in watchers:
                watcher()

        kept = None if self.plan.streamed else self._kept
        self.model = self._build(Weights(self.checkpoint, self.plan, self._runtime, patches, kept, tell))
        watchers.clear()  # what the model reads later is no part of loading
        release_cache()
        return self.model

    @property
    def nbytes(self) -> int:
        """Of the unpatched weights in memory, and of the results that the model keeps."""
        memo = getattr(self.model, "memo", None)
        return array_bytes(self._kept) + (memo.nbytes if memo else 0)

    def unload(self) -> None:
        self.model = None
        self._kept.clear()
        release_cache()
