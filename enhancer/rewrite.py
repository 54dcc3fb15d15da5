"""Runs a chat to its end, shows the reply as it grows, and decides which prompt comes out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from ..encoders.prompt import MAX_PROMPT_CHARACTERS
from ..errors import QwenBridgeError
from ..notices import warn
from .chat import Chat, Request
from .cleaning import LoopWatch, is_refusal, lost_lettering, repeats_itself, unwrap
from .instructions import DEFAULT_INSTRUCTIONS, SHORTEST_ANSWER
from .reply import Reply, split_reply

# The whole reply is shown again each time that it has grown by this share, which keeps the total cost linear.
_GROWTH_TO_SHOW = 1 / 256
_UNCHANGED = "Your prompt goes on unchanged."


class _Ended(Exception):
    """Leaves another library's loop over tokens."""


def rewrite(
    request: Request,
    open_chat: Callable[[Request], Chat],
    show: Callable[[Reply], None],
    progress: Callable[[int], None],
) -> Reply:
    """`progress` is given the count after every token, and cancels by raising."""
    characters = len(request.prompt) + len(request.instructions)
    if characters > MAX_PROMPT_CHARACTERS:
        raise QwenBridgeError(
            f"The prompt and the instructions have {characters:,} characters; the limit is "
            f"{MAX_PROMPT_CHARACTERS:,}. Shorten them."
        )
    original = request.prompt
    request = replace(
        request, prompt=original.strip(), instructions=request.instructions.strip() or DEFAULT_INSTRUCTIONS
    )
    if not request.prompt and request.instructions == DEFAULT_INSTRUCTIONS:
        warn("The prompt is empty, so there is nothing to enhance.")
        return Reply(original, "")

    chat = open_chat(request)
    limit, remedy = request.max_tokens, "Raise max_tokens"
    if chat.context is not None and chat.context - len(chat.ids) < limit:
        limit, remedy = chat.context - len(chat.ids), "The model holds no more: shorten the instructions"
    listener = _Listener(chat, show, progress)
    with suppress(_Ended):
        chat.generate(chat.ids, replace(request, max_tokens=limit), listener.hear)
    reply = unwrap(split_reply(chat.lead_in + chat.transcript.whole(), chat.marks))

    if listener.ending == "loop" or repeats_itself(reply.prompt):
        warn(f"The model kept repeating itself. {_UNCHANGED} Try another seed, a higher temperature or a larger model.")
    elif is_refusal(reply.prompt) or (listener.ending == "stop" and _is_too_short(request, reply.prompt)):
        warn(f'The model answered "{reply.prompt[:200]}". {_UNCHANGED} Try another seed or a larger model.')
    elif any(character.isalnum() for character in reply.prompt):
        if listener.ending == "limit":
            warn(f"The new prompt was cut off after {limit:,} tokens. {remedy}.")
        elif request.thinking and not reply.reasoning:
            warn("Thinking is on, but this model wrote no reasoning.")
        for lettering in lost_lettering(original, reply.prompt):
            warn(f'The new prompt lacks your lettering "{lettering}". Try another seed or a larger model.')
        return reply
    elif listener.ending == "limit":
        advice = f"{remedy}, or turn thinking off" if request.thinking else remedy
        warn(f"The model used all {limit:,} tokens before it came to a prompt. {_UNCHANGED} {advice}.")
    else:
        warn(f"The model wrote no prompt. {_UNCHANGED} Try another seed or other instructions.")
    return Reply(original, reply.reasoning)


def _is_too_short(request: Request, prompt: str) -> bool:
    """The user's own instructions may ask for few words."""
    return request.instructions == DEFAULT_INSTRUCTIONS and 0 < len(prompt.encode()) < SHORTEST_ANSWER


class _Listener:
    def __init__(self, chat: Chat, show: Callable[[Reply], None], progress: Callable[[int], None]) -> None:
        self.ending: Literal["stop", "loop", "limit"] = "limit"
        self._chat, self._show, self._progress = chat, show, progress
        self._loops = LoopWatch()
        self._count = self._shown_length = 0

    def hear(self, token: int) -> None:
        chat = self._chat
        self._count += 1
        self._progress(self._count)
        if token in chat.stop_ids or self._loops.is_looping_after(token):
            self.ending = "stop" if token in chat.stop_ids else "loop"
            raise _Ended
        chat.transcript.add(token)
        text = chat.transcript.text
        if len(text) > self._shown_length * (1 + _GROWTH_TO_SHOW):
            self._shown_length = len(text)
            self._show(split_reply(chat.lead_in + text, chat.marks, growing=True))
