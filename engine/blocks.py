"""The one loop over a stack of blocks. It owns their order, when each is read and evaluated, cancel and hooks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from .block_store import BlockStore
from .memo import Memo
from .passes import Pass
from .reader import Arrays
from .runtime import Runtime
from .step import Hook, Place

Block = TypeVar("Block")
State = TypeVar("State")  # MLX arrays, alone or in tuples, lists and dicts


class Blocks(Generic[Block]):
    """Each block comes from the store, which keeps it or streams it."""

    def __init__(
        self,
        stack: str,
        names: Sequence[str],
        build: Callable[[int, Arrays | None], Block],
        store: BlockStore,
        runtime: Runtime,
        keeps: bool,
    ) -> None:
        self._stack, self._names, self._build = stack, names, build
        self._store, self._runtime, self._keeps = store, runtime, keeps

    def __len__(self) -> int:
        return len(self._names)

    def loaded(self) -> "Blocks[Block]":
        """Read the blocks now that are not streamed."""
        for number, name in enumerate(self._names):
            if not self._is_streamed(name):
                self._store.keep(name, partial(self._build, number))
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

    def in_turns(
        self, state: State, call: Callable[[Block, State, Place], State], hooks: Sequence[Hook] = ()
    ) -> Pass[State]:
        """The same for a stack that runs at every step. It pauses around each block, for the step's other passes."""
        yield
        for after_block in self.states(state, call, hooks):
            state = after_block
            yield
        return state

    def shared(
        self,
        memo: Memo,
        time: Any,
        key: Any,
        start: Callable[[], State],
        call: Callable[[Block, State, Place], State],
        hooks: Sequence[Hook],
    ) -> Pass[State]:
        """`in_turns`, once for all passes at this `time` that have an equal `key`. The first of them does the work."""
        mine: list[State] = []
        result = mine if hooks else memo.for_step(time, self._stack, key, lambda: mine)  # a hook is in no key
        if result is mine:
            mine.append((yield from self.in_turns(start(), call, hooks)))
        else:
            yield from self.sit_out()
        return result[0]

    def sit_out(self) -> Pass[None]:
        """Pauses as often, for a pass that has no work in this stack."""
        for _ in range(len(self) + 1):
            yield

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
        is left to the caller, for whom one wait a block would cost more than a block that is in memory.
        """
        names = self._names[:depth]
        for number, name in enumerate(names):
            place = Place(self._stack, number, is_last=number == len(names) - 1)
            state = call(self._store.block(names[number:], partial(self._build, number), self._keeps), state, place)
            for hook in hooks:
                state = hook.after_block(state, place)
            if not lazily or self._is_streamed(name):
                self._runtime.evaluate(state)
            yield state
        self._store.release()

    def _is_streamed(self, name: str) -> bool:
        return not self._keeps or name in self._store.streamed
