"""What sets each family of chat models apart: where a reply ends, and how its reasoning is marked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Marks:
    """The markers after which a reply goes on as reasoning, and as the answer."""

    reasoning: tuple[str, ...]
    answer: tuple[str, ...]
    header_end: str = ""  # where a marker is followed by a header, this ends it

    @property
    def tokens(self) -> tuple[str, ...]:
        return (*self.reasoning, *self.answer, self.header_end)


THINK_TAGS = Marks(("<think>",), ("</think>",))
ANY_TAGS = Marks(("<think>", "[THINK]"), ("</think>", "[/THINK]"))  # the second pair is Mistral's
THOUGHT_CHANNEL = Marks(("<|channel>thought", "<|channel>"), ("<channel|>",))
# <|start|>assistant<|channel|>NAME<|message|>TEXT<|end|>, where only the channel `final` is the answer.
HARMONY = Marks(("<|channel|>", "<|start|>", "<|end|>"), ("<|channel|>final",), header_end="<|message|>")


@dataclass(frozen=True)
class ChatFamily:
    name: str
    pattern: str  # found in a `model_type` or a folder's name, both in lower case
    stop_tokens: tuple[str, ...]  # beside those that the model's own files name
    marks: Marks
    # The chat template's variable for thinking, and its values for off and on.
    switch: tuple[str, object, object] = ("enable_thinking", False, True)

    def template_options(self, thinking: bool) -> dict[str, object]:
        variable, off, on = self.switch
        return {variable: on if thinking else off}


QWEN3 = ChatFamily("qwen3", r"qwen|qwq", ("<|im_end|>", "<|endoftext|>"), THINK_TAGS)
GEMMA4 = ChatFamily("gemma4", r"gemma[-_ ]?4(?!b)", ("<turn|>", "<|tool_response>", "<eos>"), THOUGHT_CHANNEL)
GPT_OSS = ChatFamily(
    "gpt_oss", r"gpt[-_ ]?oss", ("<|return|>", "<|call|>"), HARMONY, ("reasoning_effort", "low", "medium")
)
LFM2 = ChatFamily("lfm2", r"lfm[-_ ]?2", ("<|im_end|>", "<|endoftext|>"), THINK_TAGS)
# Models of any architecture are tuned to think in tags, and many configs forget the token that ends a turn.
PLAIN = ChatFamily("plain", r"", ("<|im_end|>", "<|eot_id|>", "<end_of_turn>"), ANY_TAGS)

CHAT_FAMILIES = (QWEN3, GEMMA4, GPT_OSS, LFM2)


def recognise(config: Mapping[str, Any], name: str) -> ChatFamily:
    """By the `model_type` of a config.json or of its `text_config`, and failing those by the model's name."""
    for clue in (config.get("model_type"), (config.get("text_config") or {}).get("model_type"), name):
        for family in CHAT_FAMILIES:
            if re.search(family.pattern, str(clue).lower()):
                return family
    return PLAIN
