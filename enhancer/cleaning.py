"""Takes off what chat models wrap around a prompt, and tells when they have failed at the job."""

import json
import re
import unicodedata
from collections import Counter, deque

from .reply import Reply

_LABEL = re.compile(
    r"[#*\s]*(?:(?:sure|certainly|of course|okay)[,.!]\s*)?"
    r"(?:here(?:['’]s| is)\b[^\n:\"]{0,60}\b(?:prompt|json)\b[^\n:\"]{0,60}"
    r"|(?:(?:enhanced|expanded|final|image|improved|refined|rewritten) )*prompt)\**:\**",
    re.IGNORECASE,
)
# What follows the closing fence is the model's comment. A reply that was cut short has no closing fence.
_FENCE = re.compile(r"(?:[^\n]*:\s*\n)?```(?:[\w-]*[ \t\r]*\n)?(.*?)(?:```|\Z)", re.DOTALL)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’", "「": "」", "«": "»", "`": "`"}
_LETTERING = re.compile(r'(?<![0-9])"([^"\n]+)"|“([^“”\n]+)”|「([^「」\n]+)」|«([^«»\n]+)»')

_LONGEST_CYCLE = 256  # in tokens
_SHORTEST_LOOP = 32
_RUN_WORDS, _RUN_REPEATS = 5, 12  # what HiDream-O1's authors count as a loop


def unwrap(reply: Reply) -> Reply:
    """Without labels, code fences and quotes, and with a JSON object's `prompt` and `reasoning` in their places."""
    text, thoughts = reply.prompt, [reply.reasoning]
    while True:
        inner = text = text.strip()
        if label := _LABEL.match(text):
            inner = text[label.end() :]
        elif fence := _FENCE.match(text):
            inner = fence[1]
        elif text.startswith("{"):
            prompt, reasoning = _field(text, "prompt"), _field(text, "reasoning")
            if (prompt, reasoning) != (None, None):  # any other object is a prompt in JSON, as FLUX.2 takes them
                inner = prompt or ""
                thoughts.append(reasoning or "")
        elif _is_quoted(text):
            inner = text[1:-1]
        if inner == text:
            return Reply(text, "\n\n".join(filter(None, thoughts)))
        text = inner


def _field(text: str, name: str) -> str | None:
    """A string in JSON as models write it: with raw line breaks, with quotes left unescaped, or cut short."""
    ending = r'"\s*(?:,\s*"[^"]*(?:"\s*:|"?\s*\Z)|,?\s*(?:\}|\Z))|\\?\Z'
    found = re.search(rf'"{name}"\s*:\s*"((?:[^\\]|\\.)*?)(?:{ending})', text, re.DOTALL | re.IGNORECASE)
    if found is None:
        return None
    value = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), found[1])
    return value.encode(errors="ignore").decode()  # without half of an escaped emoji


def _is_quoted(text: str) -> bool:
    """True for `"a sign reading "OPEN" at night"`, and false for `"OPEN" above "CLOSED"`."""
    closing = _QUOTES.get(text[:1])
    if len(text) < 2 or text[-1] != closing:
        return False
    inside = re.sub(r"(?<=\w)['’](?=\w)", "", text[1:-1])  # apostrophes
    before, found, _ = inside.partition(closing)
    return not found or text[0] in before or before[-1:] in (" ", "(")


def lost_lettering(original: str, rewritten: str) -> list[str]:
    """What stands in quotes in `original` and is not in `rewritten`."""
    original, rewritten = (unicodedata.normalize("NFC", text) for text in (original, rewritten))
    quoted = dict.fromkeys("".join(groups).strip() for groups in _LETTERING.findall(original))
    return [lettering for lettering in quoted if lettering not in rewritten]


def repeats_itself(text: str) -> bool:
    """Whether one run of words keeps coming back, as in a list that never ends."""
    words = text.lower().split()
    runs = Counter(tuple(words[start : start + _RUN_WORDS]) for start in range(len(words) - _RUN_WORDS + 1))
    return max(runs.values(), default=0) >= _RUN_REPEATS


class LoopWatch:
    """Sees tokens go round in a cycle, in any script, so that the writing can stop early."""

    def __init__(self) -> None:
        self._latest: deque[int] = deque(maxlen=_LONGEST_CYCLE)  # the newest first
        self._streaks: dict[int, int] = {}  # by distance: how many tokens in a row equalled the one that far back

    def is_looping_after(self, token: int) -> bool:
        """True once a cycle has come three times, and often enough to be no ornament."""
        distances = (distance for distance, earlier in enumerate(self._latest, start=1) if earlier == token)
        self._streaks = {distance: self._streaks.get(distance, 0) + 1 for distance in distances}
        self._latest.appendleft(token)
        return any(streak >= max(2 * distance, _SHORTEST_LOOP) for distance, streak in self._streaks.items())
