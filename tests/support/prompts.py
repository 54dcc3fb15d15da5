"""Prompts for tests: the cases with known ids, and awkward random ones."""

import json
from pathlib import Path

from hypothesis import strategies as st

DATA = Path(__file__).resolve().parent.parent / "data"

with (DATA / "token-ids.jsonl").open(encoding="utf-8") as _lines:
    CASES = [json.loads(line) for line in _lines]

_MARKERS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|image_pad|>", "<|tms_token|>", "<think>", "<tool_call>"]
_AWKWARD = [
    "<|im_",
    "end|>",
    "\n",
    "\r\n",
    "  ",
    "\0",
    "\ufffd",
    "\u0338",
    "e\u0301",
    "👩🏽‍🚀",
    "社区",
    "{}",
    "\\(",
    " cat",
]
PROMPTS = st.lists(st.text(min_size=1) | st.sampled_from(_MARKERS + _AWKWARD), min_size=1, max_size=8).map("".join)


def words(count):
    """A text of exactly `count` tokens."""
    return " ".join(["a"] * count)
