"""Normalized Attention Guidance on MLX. The negative prompt rides along in the positive's pass, and gets its result."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import comfy.samplers
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key

from ...errors import refuse
from ...notices import warn
from ..family import Bridge, Cond
from ..nag import NEEDS_A_NEGATIVE, TITLE, nag_settings

NEGATIVE = "qwenbridge_negative"  # in a forward's `transformer_options`


@dataclass(frozen=True)
class Negative:
    conds: Mapping[str, Any]  # as a forward of its own would get them, with the text under "c_crossattn"
    settings: list[float]  # scale, alpha and tau


@contextmanager
def guiding(guider: comfy.samplers.CFGGuider, bridge: Bridge) -> Iterator[None]:
    """Around a run. It changes the guider's options, which are a copy for this run."""
    if not (nodes := nag_settings(guider.model_options["transformer_options"])) or not bridge.family.takes_nag:
        yield
        return
    if len(nodes) > 1:
        warn(f"The model has {len(nodes)} nodes for {TITLE}. Only the first has an effect.")
    has_guided = False

    def in_one_pass(
        executor: WrapperExecutor, model: Any, conds: list[Any], x: torch.Tensor, sigma: torch.Tensor, options: Any
    ) -> Any:
        nonlocal has_guided
        if len(conds) > 2:
            refuse(f"{TITLE} under a guider with {len(conds)} prompts", "Use CFGGuider")
        if len(conds) < 2 or not all(conds) or (negative := _active(conds[1], x, sigma)) is None:
            return executor(model, conds, x, sigma, options)
        if not has_guided:
            _mention_unread(guider.cfg, bridge, *conds)
        has_guided = True
        inner = {**options["transformer_options"], NEGATIVE: Negative(negative, nodes[0])}
        predicted, _ = executor(model, [conds[0], None], x, sigma, {**options, "transformer_options": inner})
        return [predicted, predicted.clone()]

    add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, __name__, in_one_pass, guider.model_options, is_model_options=True)
    yield
    if not has_guided:
        warn(f"{TITLE} had no effect. {NEEDS_A_NEGATIVE}")


def _active(negatives: list[Cond], x: torch.Tensor, sigma: torch.Tensor) -> Mapping[str, Any] | None:
    """The one whose range of steps has this sigma."""
    found = [(cond, each) for cond in negatives if (each := comfy.samplers.get_area_and_mult(cond, x, sigma))]
    if len(found) > 1 or any("area" in cond or "mask" in cond for cond, _ in found):
        refuse(f"{TITLE} with a negative that is combined, or has an area or a mask,", "Write it as one prompt")
    conds: Mapping[str, Any] | None = comfy.samplers.cond_cat([found[0][1].conditioning]) if found else None
    return conds


def _mention_unread(cfg: float, bridge: Bridge, positives: list[Cond], negatives: list[Cond]) -> None:
    if not math.isclose(cfg, 1):
        warn(f"With {TITLE} both prompts give one prediction, so cfg {cfg:g} has no effect. Use nag_scale.")
    own, others = (
        [each for cond in conds for each in cond.get("reference_latents") or ()] for conds in (positives, negatives)
    )
    if not bridge.has_references_in_prompt and not all(any(map(other.equal, own)) for other in others):
        warn(f"With {TITLE} both prompts see the positive's references, so the negative's own are not read.")
