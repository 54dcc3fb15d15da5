"""The stock Normalized Attention Guidance node: its settings, and the warning that it had no effect on torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .. import host
from ..families import NAG_NODE, Family
from ..notices import warn

TITLE = "Normalized Attention Guidance"
NEEDS_A_NEGATIVE = "It needs a sampler or guider that takes a positive and a negative prompt for one model."
_BOTH_PROMPTS = {0, 1}  # in ComfyUI's `cond_or_uncond`


def is_nag(patch: host.BlockPatch) -> bool:
    return patch.maker == NAG_NODE


def nag_settings(options: Mapping[str, Any]) -> list[list[float]]:
    """Scale, alpha and tau of each such node on a model."""
    return [patch.closure("nag_scale", "nag_alpha", "nag_tau") for patch in filter(is_nag, host.block_patches(options))]


@contextmanager
def watching_nag(options: dict[str, Any], family: Family) -> Iterator[None]:
    """Around a run on torch, with its own copy of the options. A patch beside the node's sees what that one does."""
    places = {patch.place for patch in filter(is_nag, host.block_patches(options))}
    calls: set[bool] = set()

    def watch(attended: Any, extra_options: Mapping[str, Any]) -> Any:
        calls.add(set(extra_options.get("cond_or_uncond") or ()) >= _BOTH_PROMPTS)
        return attended

    for place in places:
        options["patches"][place] = [*options["patches"][place], watch]
    yield
    if places and True not in calls:
        cause = (
            f"{NEEDS_A_NEGATIVE} On torch they must also have one length and size, and fit in memory together."
            if calls
            else f"This ComfyUI does not apply it to {family.title}."
        )
        warn(f"{TITLE} had no effect. {cause}{' On MLX it works with any two prompts.' * family.takes_nag}")
