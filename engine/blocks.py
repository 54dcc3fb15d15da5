"""The one loop over a stack of blocks. It owns their order, when each is read and evaluated, cancel and hooks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from .runtime import Runtime
from .step import Hook, Place

Block = TypeVar("Block")
State = TypeVar("State")  # MLX arrays, alone or in tuples, lists and dicts


class Blocks(Generic[Block]):
    """Each block is read when first used. With streamed weights it goes again before the next is read."""

    def __init__(self, stack: str, count: int, build: Callable[[int], Block], runtime: Runtime, streamed: bool) -> None:
        self._stack, self._count, self._build = stack, count, build
        self._runtime, self._streamed = runtime, streamed
        self._kept: dict[int, Block] = {}

    def __len__(self) -> int:
        return self._count

    def loaded(self) -> "Blocks[Block]":
        """Read the blocks now, unless they are streamed."""
        for number in () if self._streamed else range(self._count):
            self._block(number)
        return self

    def run(
        self,
        state: State,
        call: Callable[[Block, State, Place], State],
        hooks: Sequence[Hook] = (),
        lazily: bool = False,
    ) -> State:
        """The state after the last block."""
        for after_block in self.states(state, call, hooks, lazily=lazily):
            state = after_block
        return state

    def states(
        self,
        state: State,
        call: Callable[[Block, State, Place], State],
        hooks: Sequence[Hook] = (),
        depth: int | None = None,
        lazily: bool = False,
    ) -> Iterator[State]:
        """The state after each of the first `depth` blocks, by default all.

        Each is evaluated, which frees the block's intermediate results and lets a cancel through. With `lazily` that
        is left to the caller, for whom one wait a block would cost more than the block.
        """
        count = self._count if depth is None else depth
        for number in range(count):
            place = Place(self._stack, number, is_last=number == count - 1)
            state = call(self._block(number), state, place)
            for hook in hooks:
                state = hook.after_block(state, place)
            if not lazily:
                self._runtime.evaluate(state)
            yield state

    def _block(self, number: int) -> Block:
        if number in self._kept:
            return self._kept[number]
        block = self._build(number)
        if not self._streamed:
            self._kept[number] = block
        return block
