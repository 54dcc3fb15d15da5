"""Prompts for tests: the cases with known ids, and awkward random ones."""

import json
from pathlib import Path

from hypothesis import strategies as st

VISION_START_ID, VISION_END_ID = 151652, 151653
DATA = Path(__file__).resolve().parent.parent / "data"

with (DATA / "token-ids.jsonl").open(encoding="utf-8") as _lines:
    CASES = [json.loads(line) for line in _lines]
# Three families have Z-Image's turn, two of them after this system turn. No token spans the border of a turn.
_DESCRIBE = [151644, 8948, 198, 74785, 279, 2168, 553, 44193, 279, 1894, 11, 6083, 11, 1379, 11, 10434, 11, 12194, 11,
             1467, 11, 27979, 11871, 315, 279, 6171, 323, 4004, 25, 151645, 198]  # fmt: skip
CASES = [
    case | {"flux3_klein": case["z_image"]} | dict.fromkeys(("krea_2", "qwen_image"), _DESCRIBE + case["z_image"])
    for case in CASES
]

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
