"""What Metal reports when it gives up, as messages with a remedy. MLX raises all of these as `RuntimeError`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...errors import QwenBridgeError
from .. import machine

_FROM_METAL = re.compile(r"\[(METAL|metal::\w+|malloc)\] *(.*)")
# The first that matches counts.
_CAUSES = {
    "Insufficient Memory|OutOfMemory|allocate|Resource limit": (
        "The GPU ran out of memory",
        "Quit other programs, or use a smaller picture or fewer references. If it happens again, set "
        f"{machine.BUDGET_VARIABLE} to less than {{budget:.1f}} and restart ComfyUI, so that more is streamed.",
    ),
    "Interactivity|Timeout|Hang": (
        "macOS stopped the GPU's work because it took too long",
        "Quit other programs that use the GPU, or use a smaller picture, and run again. If it happens again, let the "
        "display sleep during the run, or start ComfyUI with AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1, which may make the "
        "desktop stutter.",
    ),
    "": (
        "The GPU failed",
        "Run again. If it fails again, restart ComfyUI, update MLX and macOS, and run QwenBridge Check for a report.",
    ),
}


@contextmanager
def explained(clean_up: Callable[[], None] = lambda: None) -> Iterator[None]:
    """MLX counts the results of failed work as evaluated, so `clean_up` must drop any that were kept."""
    try:
        yield
    except RuntimeError as error:
        if (reported := _FROM_METAL.match(str(error))) is None:
            raise
        clean_up()
        cause, remedy = next(words for pattern, words in _CAUSES.items() if re.search(pattern, reported[2]))
        remedy = remedy.format(budget=machine.memory_budget() / 1e9)
        raise QwenBridgeError(f"{cause}. {remedy} MLX said: {reported[2]}") from error
