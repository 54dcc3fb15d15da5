"""The warning that a typed negative prompt is not read."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key, get_all_wrappers
from comfy.samplers import CFGGuider

from ..encoders.prompt import PromptTokenizer
from ..families import Family
from ..notices import warn
from .family import Cond
from .nag import TITLE

_NOT_READ = (
    "The negative prompt is not read at cfg 1. Empty it, or raise cfg above 1 if the model is not a distilled one."
)
_IMAGE_MARKERS = re.compile(r"<image\d+>|<\|\w+\|>")


@contextmanager
def watching_negative(guider: CFGGuider, family: Family) -> Iterator[None]:
    """Around a run. cfg alone does not tell: the cfg_pp samplers, Perp-Neg and others read a negative at cfg 1 too.

    So this looks at what the guider first hands to the model, which is before any step is computed.
    """
    positives = {id(cond["cross_attn"]) for cond in guider.conds.get("positive", ())}  # often wired to both inputs
    typed = {
        cond["uuid"]
        for cond in guider.conds.get("negative", ())
        if id(cond["cross_attn"]) not in positives and _is_typed(cond, family)
    }
    # Such a wrapper, as CFG Override's, may raise cfg at any step. Then only the end of the run tells.
    cfg_may_change = bool(get_all_wrappers(WrappersMP.PREDICT_NOISE, guider.model_options, is_model_options=True))
    reads: list[bool] = []
    not_read = _NOT_READ + f" For a distilled one, add the node {TITLE}." * family.takes_nag

    def watch(executor: WrapperExecutor, model: Any, conds: list[list[Cond] | None], *args: Any) -> Any:
        is_handed = any(cond.get("uuid") in typed for conditioning in conds for cond in conditioning or ())
        reads.append(is_handed or not math.isclose(guider.cfg, 1))
        if reads == [False] and not cfg_may_change:
            warn(not_read)
        return executor(model, conds, *args)

    if typed:  # the guider's options are a copy for this run
        add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, __name__, watch, guider.model_options, is_model_options=True)
    yield
    if cfg_may_change and reads and not any(reads):
        warn(not_read)


def _is_typed(cond: Cond, family: Family) -> bool:
    if not cond["cross_attn"].any():
        return False
    tokenizer = PromptTokenizer(family)
    if (ids := cond.get("text_input_ids")) is not None:
        text = tokenizer.decode(ids.flatten().tolist())
        user_turn = text.rpartition("<|im_start|>user")[2].partition("<|im_end|>")[0]
        return bool(_IMAGE_MARKERS.sub("", user_turn).strip())
    # A stock encoder gives no ids, but its mask counts the tokens. With images in the text that tells nothing.
    mask = cond.get("attention_mask")
    if mask is None or cond.get("image_slots"):
        return False
    return int(mask.sum()) > len(tokenizer.encode("").ids)
