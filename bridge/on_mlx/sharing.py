"""Lets ComfyUI put prompts of any lengths into one forward, so that they share the reading of streamed blocks.

ComfyUI joins only conditionings whose tensors have one shape and whose constants are equal. So the text is padded, and
what differs goes into a table. Each picture carries the number of its row, which survives nodes that cut or repeat a
batch.

It does so whether or not blocks are streamed. ComfyUI reverses the conditionings that it joins, and their order shows
in the last bits of the result.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import comfy.conds
import torch
from comfy.patcher_extension import WrappersMP, get_all_wrappers

_TEXT, _ROW, _TABLE, _LENGTH = "c_crossattn", "prompt_row", "prompt_table", "text_length"
_rows = count()


class _PaddedText(comfy.conds.CONDRegular):
    def can_concat(self, other: Any) -> bool:
        return bool(self.cond.shape[::2] == other.cond.shape[::2] and self.cond.device == other.cond.device)

    def concat(self, others: Sequence[Any]) -> torch.Tensor:
        texts = [text for each in (self, *others) for text in each.cond]
        return torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)


class _Table(comfy.conds.CONDConstant):
    def can_concat(self, other: Any) -> bool:
        return True

    def concat(self, others: Sequence[Any]) -> dict[int, Any]:
        return {row: entry for each in (self, *others) for row, entry in each.cond.items()}


class JoinsPrompts:
    """For ComfyUI's model around an `MlxDenoiser`."""

    diffusion_model: Any

    def extra_conds(self, **cond: Any) -> dict[str, Any]:
        made: dict[str, Any] = super().extra_conds(**cond)  # type: ignore[misc]
        if (run := self.diffusion_model.run) is None:
            return made
        constants = {name: each.cond for name, each in made.items() if type(each) is comfy.conds.CONDConstant}
        run.note(constants | cond)
        if not run.joins_prompts:
            return made
        row, text = next(_rows), made[_TEXT].cond
        return {name: each for name, each in made.items() if name not in constants} | {
            _TEXT: _PaddedText(text),
            _ROW: comfy.conds.CONDRegular(torch.tensor([row])),
            _TABLE: _Table({row: constants | {_LENGTH: text.shape[1]}}),
        }


def may_join(model_options: dict[str, Any]) -> bool:
    """Not for a node that wraps the forward. It would see padded texts, and EasyCache would skip other steps."""
    kinds = (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
    is_wrapped = any(get_all_wrappers(kind, model_options, is_model_options=True) for kind in kinds)
    return not is_wrapped and "model_function_wrapper" not in model_options


def own_conds(conds: Mapping[str, Any], index: int) -> tuple[Mapping[str, Any], int | None]:
    """Those of one picture in a forward's batch, and the length of its text if that may be padded."""
    if _TABLE not in conds:
        return conds, None
    entry = conds[_TABLE][int(conds[_ROW][index])]
    return {**conds, **entry}, entry[_LENGTH]
