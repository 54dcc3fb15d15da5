"""Things the user should know that do not stop the job, such as a choice made for them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("qwenbridge")

Listener = Callable[[str], None]

_collecting: ContextVar[tuple[list[str], Listener | None] | None] = ContextVar("qwenbridge_notices", default=None)

# Told of the notices that nobody collects. Inside ComfyUI those arise while a stock node uses one of our objects.
listeners: list[Listener] = []


class Warned(str):
    """The text of a warning. It is a string to all who do not ask which kind of notice it is."""


def warn(text: str) -> None:
    """Like `notify`, for what may keep the user from getting the result that they asked for."""
    notify(Warned(text))


def notify(text: str) -> None:
    """Log `text` and show it on the running node."""
    collected, own_listener = _collecting.get() or (None, None)
    if collected is not None and text in collected:
        return
    logger.log(logging.WARNING if isinstance(text, Warned) else logging.INFO, "QwenBridge: %s", text)
    if collected is None:
        for listener in listeners:
            listener(text)
        return
    collected.append(text)
    if own_listener:
        own_listener(text)


@contextmanager
def collect(listener: Listener | None = None) -> Iterator[list[str]]:
    """Gather the notices given inside the block, each once. `listener` hears of each as it is given."""
    collected: list[str] = []
    token = _collecting.set((collected, listener))
    try:
        yield collected
    finally:
        _collecting.reset(token)
