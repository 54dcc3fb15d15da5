"""Takes off what chat models wrap around a prompt, and tells when they have failed at the job."""

import json
import re
import unicodedata
from collections import Counter, deque

from .reply import Reply

_LABEL = re.compile(
    r"[#*\s]*(?:(?:sure|certainly|of course|okay)[,.!]\s*)?"
    r"(?:here(?:['’]s| is)\b[^\n:\"]{0,60}\b(?:prompt|json|description)\b[^\n:\"]{0,60}\**:\**"
    r"|(?:(?:enhanced|expanded|final|image|improved|refined|rewritten) )*prompt\**(?::\**|[ \t\r]*\n))",
    re.IGNORECASE,
)
_SIGN_OFF = re.compile(r"\n[ \t]*(?:let me know|i hope this|feel free to|would you like)\b.*\Z", re.IGNORECASE)
_REFUSAL = re.compile(r"(?:i['’]m |i am )?sorry,|i (?:can['’]t|cannot|won['’]t) |i(?:['’]m| am) unable ", re.IGNORECASE)
# A line may lead in. What follows the closing fence is a comment, and a reply that was cut short has no closing fence.
_FENCE = re.compile(r"([^\n`]*\n+)?```(?:[\w-]*[ \t\r]*\n|json\b)?(.*?)(?:```|\Z)", re.DOTALL)
_IMPROVED = "enhanced|expanded|final|improved|new|optimi[sz]ed|refined|revised|rewritten"
# The keys that may hold the answer, the likeliest first. A model may also repeat what it was given, or add a negative.
_ANSWER_KEYS = (
    re.compile(rf"(?:{_IMPROVED})(?!.*neg).*prompt|rewritten"),
    re.compile(r"prompt"),
    re.compile(r"(?!.*neg|input|original|raw|source|system|user).*prompt"),
)
_WRAPPER_KEY = re.compile(r".*prompt|rewritten|reasoning")
_KEY = re.compile(r"""["'“](\w[\w -]{0,39})["'”]\s*:""")
_VALUE = r"""\s*(?:["'“\[{]|[\w.:+-]*[ \t\r]*(?:[,}\n]|\Z))"""  # follows a key, and not lettering with a colon
_MOST_KEYS = 8  # each is a search through the whole reply
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’", "「": "」", "«": "»", "`": "`"}
_LETTERING = re.compile(r'(?<![0-9])"([^"\n]+)"|“([^“”\n]+)”|「([^「」\n]+)」|«([^«»\n]+)»')

_LONGEST_CYCLE = 256  # in tokens
_SHORTEST_LOOP = 32
_RUN_WORDS, _RUN_REPEATS = 5, 12  # a run of so many words that comes so often is a loop


def unwrap(reply: Reply) -> Reply:
    """Without labels, code fences and quotes, and with a JSON object's `prompt` and `reasoning` in their places."""
    text, thoughts = reply.prompt, [reply.reasoning]
    while True:
        inner = text = text.strip()
        if label := _LABEL.match(text):
            inner = text[label.end() :]
        elif sign_off := _SIGN_OFF.search(text):
            inner = text[: sign_off.start()]
        elif (fence := _FENCE.match(text)) and len(fence[2]) >= len(fence[1] or ""):  # else it is code to be drawn
            inner = fence[2]
        elif fields := _json_fields(text):
            inner = fields.prompt
            thoughts.append(fields.reasoning)
        elif _is_quoted(text):
            inner = text[1:-1]
        if inner == text:
            return Reply(text, "\n\n".join(filter(None, thoughts)))
        text = inner


def _json_fields(text: str) -> Reply | None:
    """Of an object that wraps a prompt. Any other is itself a prompt in JSON, as some models take them."""
    lead_in, brace, rest = text.partition("{")
    try:
        fields, _ = json.JSONDecoder(strict=False).raw_decode(brace + rest)
    except (ValueError, RecursionError):
        fields = _broken_fields(rest)
    texts = {key.lower(): _whole(value) for key, value in fields.items() if isinstance(value, str)}
    prompt = next((texts[key] for pattern in _ANSWER_KEYS for key in texts if pattern.fullmatch(key)), None)
    if prompt is None and "reasoning" in texts:
        others = {key: value for key, value in fields.items() if key.lower() != "reasoning"}
        prompt = _whole(json.dumps(others, ensure_ascii=False)) if others else ""
    if prompt is None or len(lead_in) > len(prompt):
        return None
    return Reply(prompt, texts.get("reasoning", ""))


def _broken_fields(text: str) -> dict[str, str]:
    """From what follows the opening brace. A wrapper that was cut off before its answer has an empty one."""
    names = dict.fromkeys(name.lower() for name in _KEY.findall(text))
    wanted = list(filter(_WRAPPER_KEY.fullmatch, names))
    fields = {name: value for name in wanted[:_MOST_KEYS] if (value := _field(text, name)) is not None}
    is_open_wrapper = len(wanted) == len(names) and text.lstrip().startswith('"') and "}" not in text
    has_answer = any(pattern.fullmatch(name) for pattern in _ANSWER_KEYS for name in fields)
    return fields | {"prompt": ""} if is_open_wrapper and not has_answer else fields


def _whole(text: str) -> str:
    """Without half of an escaped emoji."""
    return text.encode(errors="ignore").decode()


def _field(text: str, name: str) -> str | None:
    """A string in JSON as models write it: in other quotes, with raw line breaks or quotes inside, or cut short."""
    start = re.search(rf"""["'“]{name}["'”]\s*:\s*(["'“])""", text, re.IGNORECASE)
    if start is None:
        return None
    rest, quote = text[start.end() :], _QUOTES[start[1]]
    ending = rf"{quote}(?:\s*,?\s*\}}|(?:\s*,\s*|[ \t\r]*\n\s*){_KEY.pattern}{_VALUE})"
    whole = re.match(rf"((?:[^\\]|\\.)*?){ending}", rest, re.DOTALL)
    value = whole[1] if whole else _before_the_cut(rest, quote)
    return _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), value.replace("\\'", "'"))


def _before_the_cut(text: str, quote: str) -> str:
    """A string that no key or brace follows. A quote near its end closes it, unless that closes lettering."""
    closed = re.fullmatch(rf'((?:[^\\]|\\.)*?){quote}\s*(?:,\s*(?:"[^"]*(?:"\s*)?)?)?', text, re.DOTALL)
    if closed and re.sub(r"\\.", "", closed[1]).count('"') % 2 == 0:
        return closed[1]
    text = re.sub(r"(?<!\\)\\(?:u[0-9a-fA-F]{0,3})?\Z", "", text)  # half an escape
    return text if "{" in text else text.removesuffix("}")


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


def is_refusal(text: str) -> bool:
    return _REFUSAL.match(text) is not None


def repeats_itself(text: str) -> bool:
    """Whether one run of words keeps coming back, as in a list that never ends."""
    words = text.lower().split()
    runs = Counter(tuple(words[start : start + _RUN_WORDS]) for start in range(len(words) - _RUN_WORDS + 1))
    return max(runs.values(), default=0) >= _RUN_REPEATS


class LoopWatch:
    """Sees tokens go round in a cycle, in any script, so that generation can stop early."""

    def __init__(self) -> None:
        self._latest: deque[int] = deque(maxlen=_LONGEST_CYCLE)  # the newest first
        self._streaks: dict[int, int] = {}  # by distance: how many tokens in a row equalled the one that far back

    def is_looping_after(self, token: int) -> bool:
        """True once a cycle has come three times, and often enough to be no ornament."""
        distances = (distance for distance, earlier in enumerate(self._latest, start=1) if earlier == token)
        self._streaks = {distance: self._streaks.get(distance, 0) + 1 for distance in distances}
        self._latest.appendleft(token)
        return any(streak >= max(2 * distance, _SHORTEST_LOOP) for distance, streak in self._streaks.items())
