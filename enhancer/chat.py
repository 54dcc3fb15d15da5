"""One question to a chat model, whichever library runs it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ..errors import QwenBridgeError
from ..families import MAX_PROMPT_TOKENS
from .chat_families import Marks
from .decoding import Transcript

OnToken = Callable[[int], None]  # it ends the generation by raising

# Within what Qwen and Google advise for their models, and the same for every source of words.
TOP_K, TOP_P = 40, 0.95


@dataclass(frozen=True)
class Request:
    prompt: str
    instructions: str
    thinking: bool
    max_tokens: int
    temperature: float  # 0 always takes the likeliest token
    seed: int


Generate = Callable[
    [list[int], Request, OnToken], None
]  # loads the model, and goes on from ids for `max_tokens` at most


@dataclass(frozen=True)
class Chat:
    """A request in one model's template, and how to read what the model answers."""

    ids: list[int]
    lead_in: str  # the start of the reply, where the template writes it
    marks: Marks
    stop_ids: Collection[int]
    transcript: Transcript
    generate: Generate
    context: int | None = None  # the most tokens that the model can hold

    def __post_init__(self) -> None:
        limit = MAX_PROMPT_TOKENS if self.context is None else min(MAX_PROMPT_TOKENS, self.context - 1)
        if len(self.ids) > limit:
            raise QwenBridgeError(
                f"The prompt and the instructions have {len(self.ids):,} tokens; the limit is {limit:,}. Shorten them."
            )
