"""Which of a model's blocks stay in memory, and the reading of the others just before their turn."""

import weakref
from collections.abc import Callable, Collection, Sequence
from time import perf_counter
from typing import Any, TypeVar

import mlx.core as mx

from ..checkpoints.architecture import by_block
from ..checkpoints.checkpoint import Checkpoint
from .reader import Arrays, ReadAhead
from .runtime import Runtime

Block = TypeVar("Block")


class BlockStore:
    """Of the streamed blocks it holds the one in use and the bytes of the next. Blocks go by name, as "layers.3".

    The two take turns in two sets of buffers. So all that a streamed block gives must be evaluated before the next.
    """

    def __init__(
        self, checkpoint: Checkpoint[Any], runtime: Runtime, streamed: Collection[str] = (), cycle: Sequence[str] = ()
    ) -> None:
        """`cycle` has the blocks that run again and again, in their order. Reading ahead goes round it."""
        self.streamed, self.cycle = streamed, list(cycle)
        self.kept: dict[str, Any] = {}
        self.rewritten: set[str] = set()  # tensors that a patch has replaced for good, which need no reading
        self.waited_seconds = 0.0
        self._checkpoint, self._runtime = checkpoint, runtime
        self._names = by_block(checkpoint.tensors)
        self._in_use: dict[str, Any] = {}
        self._ahead: dict[str, ReadAhead] = {}
        self._spare: list[mx.array] = []  # the buffers of the last streamed block
        self._their_block: Callable[[], Any] = lambda: None

    def block(self, names: Sequence[str], build: Callable[[Arrays | None], Block], keeps: bool) -> Block:
        """The first of `names`, which are those left in a loop. Unless it `keeps`, all of that loop are streamed.

        `build` gets the arrays that were read for a streamed block, and None for a block that stays.
        """
        name = names[0]
        block: Block | None = self._in_use.get(name)  # for another pass of the same step
        if block is not None:
            return block
        self.release()
        following = self._next_streamed(names) if keeps else next(iter(names[1:]), None)
        if keeps and name not in self.streamed:
            self._read_ahead(following)
            return self.keep(name, build)
        arrays, buffers = self._arrived(name)
        self._read_ahead(following)
        block = self._in_use[name] = build(arrays)
        if following is not None:
            self._spare, self._their_block = buffers, weakref.ref(block)
        return block

    def keep(self, name: str, build: Callable[[None], Block]) -> Block:
        if name not in self.kept:
            self.kept[name] = build(None)
        block: Block = self.kept[name]
        return block

    def release(self) -> None:
        """Let go of the streamed block that was last in use."""
        self._in_use.clear()

    def stop(self) -> None:
        """End the reading ahead too."""
        self.release()
        self._read_ahead(None)

    def _next_streamed(self, names: Sequence[str]) -> str | None:
        order = self.cycle if names[-1] in self.cycle else list(self._names)  # a prompt's stack may lead to another
        upcoming = (*names[1:], *order[order.index(names[-1]) + 1 :], *self.cycle)
        return next((name for name in upcoming if name in self.streamed), None)

    def _read_ahead(self, name: str | None) -> None:
        if name in self._ahead:
            return
        while self._ahead:
            self._ahead.popitem()[1].close()
        if name is None or self._their_block() is not None:  # a loop inside another's block leaves that one in use
            self._spare = []
        if name is not None:
            wanted = (self._checkpoint.tensors[each] for each in self._names[name] if each not in self.rewritten)
            self._ahead[name] = ReadAhead(
                (tensor for pieces in wanted for piece in pieces for tensor in piece.needed), self._spare
            )

    def _arrived(self, name: str) -> tuple[Arrays, list[mx.array]]:
        """Its tensors, and the buffers that they lie in."""
        self._read_ahead(name)
        start = perf_counter()
        try:
            return self._ahead[name].result(self._runtime.poll or (lambda: None)), self._ahead[name].buffers
        finally:
            self.waited_seconds += perf_counter() - start
            self._ahead.pop(name).close()
