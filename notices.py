"""Things the user should know that do not stop the job, such as a choice made for them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("qwenbridge")

_collected: ContextVar[list[str] | None] = ContextVar("qwenbridge_notices", default=None)

# Told of the notices that nobody collects. Inside ComfyUI those arise while a stock node uses one of our objects.
listeners: list[Callable[[str], None]] = []


class Warned(str):
    """The text of a warning. It is a string to all who do not ask which kind of notice it is."""


def warn(text: str) -> None:
    """Like `notify`, for what may keep the user from getting the result that they asked for."""
    notify(Warned(text))


def notify(text: str) -> None:
    """Log `text` and show it on the running node."""
    collected = _collected.get()
    if collected is not None and text in collected:
        return
    logger.log(logging.WARNING if isinstance(text, Warned) else logging.INFO, "QwenBridge: %s", text)
    if collected is not None:
        collected.append(text)
        return
    for listener in listeners:
        listener(text)


@contextmanager
def collect() -> Iterator[list[str]]:
    """Gather the notices given inside the block, each once."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
