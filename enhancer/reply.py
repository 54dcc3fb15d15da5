"""Parts a chat model's reply into its reasoning and its answer."""

import re
from typing import NamedTuple

from .chat_families import Marks


class Reply(NamedTuple):
    prompt: str
    reasoning: str


def split_reply(text: str, marks: Marks, *, growing: bool = False) -> Reply:
    """With `growing`, more text is to come, and an ending that may become a marker is held back."""
    if growing:
        text = _without_begun_marker(text, marks)
    opening, *marked = _markers(marks).split(text)
    answers, thoughts, answering = [opening], [], True
    for marker, passage in zip(marked[::2], marked[1::2], strict=True):
        if answering and marker in marks.answer:
            thoughts.append(answers.pop())  # a lone closing marker: what it closes was reasoning
        answering = marker in marks.answer
        (answers if answering else thoughts).append(
            passage.partition(marks.header_end)[2] if marks.header_end else passage
        )
    return Reply(_joined(answers), _joined(thoughts))


def lead_in(closing: str, marks: Marks) -> str:
    """The part of a chat template's `closing` that belongs to the reply, such as a `<think>` already opened."""
    starts = [marker.start() for marker in _markers(marks).finditer(closing)]
    return closing[starts[-1] :] if starts else ""


def _markers(marks: Marks) -> re.Pattern[str]:
    longest_first = sorted((*marks.reasoning, *marks.answer), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})")


def _without_begun_marker(text: str, marks: Marks) -> str:
    beginnings = (marker[:length] for marker in (*marks.reasoning, *marks.answer) for length in range(len(marker)))
    return text.removesuffix(max(filter(text.endswith, beginnings), key=len))


def _joined(passages: list[str]) -> str:
    return "\n\n".join(filter(None, map(str.strip, passages)))
