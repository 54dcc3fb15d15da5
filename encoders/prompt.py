"""Prompts as each family's model reads them. Needs no ComfyUI, torch or transformers."""

import operator
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from ..errors import QwenBridgeError
from ..families import IMAGE_PAD_ID, MAX_PROMPT_TOKENS, MAX_REFERENCES, PAD_ID, Family, Template, get_family
from ..notices import notify
from .arguments import folder_path, listed, refuse_argument, whole_number
from .prepared import Prompt
from .vocabulary import Part, Tokenized, Vocabulary, character_boundaries, folder_vocabulary, qwen_vocabulary

Overflow = Literal["keep", "trim", "error"]
OVERFLOW_MODES: tuple[Overflow, ...] = get_args(Overflow)

# Prose has about four characters to a token. Far longer text is refused before any time goes into it.
MAX_PROMPT_CHARACTERS = 16 * MAX_PROMPT_TOKENS

_DRAWING_MARKERS = ("<|boi_token|>", "<|bor_token|>", "<|eor_token|>", "<|bot_token|>", "<|tms_token|>")
_SYSTEM_TURN = re.compile(r"\A<\|im_start\|>system\n.*?<\|im_end\|>\n", re.DOTALL)


@dataclass(frozen=True, eq=False)
class PromptBatch:
    input_ids: NDArray[np.int64]  # [prompts, length]
    attention_mask: NDArray[np.int64]  # [prompts, length]: 0 over padding
    prompts: tuple[Prompt, ...]


def opening_text(template: Template, images: int) -> str:
    """All that comes before the user's text, with one <|image_pad|> for each image."""
    markers = ((template.image_marker or "").format(number=index + 1) for index in range(images))
    opening = template.opening_with_images if images and template.opening_with_images else template.opening
    return opening + template.image_separator.join(markers)


def expand_image_pads(ids: Sequence[int], image_tokens: Sequence[int]) -> tuple[int, ...]:
    """Repeat the first <|image_pad|> `image_tokens[0]` times, and so on."""
    if not len(image_tokens):
        return tuple(ids)
    counts = iter(image_tokens)
    return tuple(token for token in ids for _ in range(next(counts, 1) if token == IMAGE_PAD_ID else 1))


def _whole_numbers(name: str, values: Any) -> list[int]:
    try:
        return list(map(operator.index, listed(name, values)))
    except TypeError:
        raise QwenBridgeError(f"{name} is {reprlib.repr(values)}. Give a flat list of whole numbers.") from None


class PromptTokenizer:
    """One family's tokenizer. It uses the pack's vocabulary, or the one in `folder`, a model's own."""

    def __init__(self, family: str | Family, folder: str | Path | None = None) -> None:
        self.family = get_family(family)
        self.folder = folder
        # Only a model whose template uses these markers has trained embeddings for them.
        self._inert = () if _DRAWING_MARKERS[-1] in self.family.template.closing else _DRAWING_MARKERS

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self.folder is None:
            return qwen_vocabulary()
        vocabulary, template = folder_vocabulary(folder_path(self.folder)), self.family.template
        needed = "<|endoftext|>" + opening_text(template, 1) + template.closing
        for marker in re.findall(r"<\|\w+\|>|</?think>", needed):
            if marker not in vocabulary.markers.values():
                raise QwenBridgeError(
                    f"The tokenizer in {self.folder} lacks {marker}, which {self.family.title} needs. "
                    f"Give a {self.family.title} folder, or none."
                )
        if vocabulary.markers.get(PAD_ID) != "<|endoftext|>":
            raise QwenBridgeError(
                f"The tokenizer in {self.folder} numbers its tokens differently from {self.family.title}'s. "
                f"Give a {self.family.title} folder, or none."
            )
        return vocabulary

    def encode(
        self,
        text: str,
        *,
        image_tokens: Sequence[int] = (),
        overflow: Overflow = "keep",
        raw: bool = False,
        max_length: int | None = None,
        system_prompt: str = "",
        name: str = "prompt",
    ) -> Prompt:
        """`text` in the family's template, after `image_tokens[i]` pads for each image i.

        `overflow` says what happens past `max_length`, by default the family's trained length. `raw` leaves the
        template out and makes typed markers live. `system_prompt` replaces the template's system turn, or adds one.
        Messages call the text `name`.
        """
        if overflow not in OVERFLOW_MODES:
            raise QwenBridgeError(f"There is no overflow {overflow!r}. Choose one of: {', '.join(OVERFLOW_MODES)}.")
        frame = self._frame(image_tokens, raw, system_prompt, name)
        tokens = frame.tokenize(text)
        length = frame.length(tokens)
        trained = self.family.trained_length_with(len(image_tokens))
        limit = trained if max_length is None else whole_number("max_length", max_length)
        kept, notice = text, ""
        if limit is not None and length > limit:
            bound = f"the {limit:,} that {self.family.title} was trained on" if max_length is None else f"{limit:,}"
            excess = f"The {name} has {length:,} tokens, more than {bound}."
            if overflow == "error":
                raise QwenBridgeError(f"{excess} Shorten it, or set overflow to keep or trim.")
            if overflow == "trim":
                kept, tokens = frame.trim(text, tokens, limit)
                notice = f"{excess} Its last {len(text) - len(kept):,} characters were cut off."
            else:
                notice = f"{excess} All are kept, but the model may follow the end less well."

        ids = tokens.ids
        if len(ids) > MAX_PROMPT_TOKENS:  # an image counts as one: references have limits of their own
            raise QwenBridgeError(
                f"The {name} has {len(ids):,} tokens; the limit is {MAX_PROMPT_TOKENS:,}. Shorten it."
            )
        if self.family.template.image_marker is not None and ids.count(IMAGE_PAD_ID) != len(image_tokens):
            raise QwenBridgeError(
                f"The {name} has {ids.count(IMAGE_PAD_ID)} <|image_pad|> markers for {len(image_tokens)} images. "
                + (
                    "Write <|vision_start|><|image_pad|><|vision_end|> once for each, or turn raw off."
                    if raw
                    else "This node brings another model's template: use QwenBridge Encode."
                )
            )
        if notice:
            notify(notice)
        return Prompt(self.family.name, expand_image_pads(ids, image_tokens), text[len(kept) :], raw)

    def encode_batch(
        self,
        texts: Sequence[str],
        *,
        image_tokens: Sequence[Sequence[int]] | None = None,
        overflow: Overflow = "keep",
        raw: bool = False,
        max_length: int | None = None,
        pad_to: int = 0,
    ) -> PromptBatch:
        """Several prompts, padded on the family's side to the longest, or to `pad_to` if that is more."""
        if isinstance(texts, str):
            raise QwenBridgeError("encode_batch takes a list of prompts, not one string. Use encode for one.")
        texts = listed("texts", texts)
        images = [()] * len(texts) if image_tokens is None else listed("image_tokens", image_tokens)
        if len(images) != len(texts):
            raise QwenBridgeError(f"image_tokens has {len(images)} lists for {len(texts)} prompts. Give one for each.")
        prompts = tuple(
            self.encode(
                text, image_tokens=counts, overflow=overflow, raw=raw, max_length=max_length, name=f"prompt {n}"
            )
            for n, (text, counts) in enumerate(zip(texts, images, strict=True), start=1)
        )
        length = max([whole_number("pad_to", pad_to), *(len(prompt.ids) for prompt in prompts)])
        input_ids = np.full((len(prompts), length), PAD_ID, dtype=np.int64)
        attention_mask = np.zeros_like(input_ids)
        for row, prompt in enumerate(prompts):
            start = length - len(prompt.ids) if self.family.padding_side == "left" else 0
            input_ids[row, start : start + len(prompt.ids)] = prompt.ids
            attention_mask[row, start : start + len(prompt.ids)] = 1
        return PromptBatch(input_ids, attention_mask, prompts)

    def count(self, text: str, *, image_tokens: Sequence[int] = (), raw: bool = False) -> int:
        """How many tokens `text` comes to, with its template and images."""
        frame = self._frame(image_tokens, raw)
        return frame.length(frame.tokenize(text))

    def cut(self, text: str, max_length: int, *, image_tokens: Sequence[int] = (), raw: bool = False) -> str:
        """As much of the start of `text` as fits in `max_length` tokens, with its template and images."""
        frame = self._frame(image_tokens, raw)
        tokens, max_length = frame.tokenize(text), whole_number("max_length", max_length)
        return text if frame.length(tokens) <= max_length else frame.trim(text, tokens, max_length)[0]

    def decode(self, ids: Sequence[int], *, markers: bool = True) -> str:
        """The text of `ids`, with or without markers such as `<|im_end|>`."""
        return self.vocabulary.decode(_whole_numbers("ids", ids), markers=markers)

    def _frame(self, image_tokens: Sequence[int], raw: bool, system_prompt: str = "", name: str = "prompt") -> "_Frame":
        template, image_tokens = self.family.template, _whole_numbers("image_tokens", image_tokens)
        if len(image_tokens) and template.image_marker is None:
            raise QwenBridgeError(f"{self.family.title} reads no images with its prompt. Leave image_tokens out.")
        if len(image_tokens) > MAX_REFERENCES:
            raise QwenBridgeError(f"There are {len(image_tokens)} images; the limit is {MAX_REFERENCES}. Use fewer.")
        if any(count < 1 for count in image_tokens):
            raise QwenBridgeError(f"image_tokens is {list(image_tokens)}. Give each image at least one token.")
        if not isinstance(system_prompt, str | None):
            refuse_argument("system_prompt", system_prompt, "a string")
        opening, closing = ("", "") if raw else (opening_text(template, len(image_tokens)), template.closing)
        before = [(opening, True)]
        if system_prompt:
            after_system = "<|im_end|>\n" + _SYSTEM_TURN.sub("", opening)
            before = [("<|im_start|>system\n", True), (system_prompt, False), (after_system, True)]
        extra_pads = int(sum(image_tokens)) - len(image_tokens)
        empty_prompt = "" if raw else template.empty_prompt
        return _Frame(self.vocabulary, self._inert, before, closing, empty_prompt, raw, extra_pads, name)


@dataclass(frozen=True)
class _Frame:
    """All that surrounds the user's text in one prompt."""

    vocabulary: Vocabulary
    inert: Sequence[str]
    before: list[Part]
    closing: str
    empty_prompt: str
    raw: bool
    extra_pads: int  # tokens that the images will take beyond the one pad that each has here
    name: str

    def tokenize(self, text: str) -> Tokenized:
        if not isinstance(text, str):
            batch = " For several, use encode_batch." if isinstance(text, list | tuple) else ""
            raise QwenBridgeError(f"The {self.name} is {reprlib.repr(text)}. Give a string.{batch}")
        parts = [*self.before, (text or self.empty_prompt, self.raw), (self.closing, True)]
        characters = len(text) + sum(len(part) for part, live in self.before if not live)
        if characters > MAX_PROMPT_CHARACTERS:
            raise QwenBridgeError(
                f"The {self.name} has {characters:,} characters; the limit is {MAX_PROMPT_TOKENS:,} tokens, "
                f"in at most {MAX_PROMPT_CHARACTERS:,} characters. Shorten it."
            )
        return self.vocabulary.tokenize(parts, self.inert)

    def length(self, tokens: Tokenized) -> int:
        return len(tokens.ids) + self.extra_pads

    def trim(self, text: str, tokens: Tokenized, limit: int) -> tuple[str, Tokenized]:
        """The start of `text` that fits in `limit`, cut between tokens and between characters, and its tokens."""
        offset = sum(len(part) for part, _ in self.before)
        closing_length = sum(start >= offset + len(text) for start in tokens.starts)
        room = max(limit - self.extra_pads - closing_length, 0)
        starts = {start - offset for start in tokens.starts[: room + 1]}
        cuts = starts & character_boundaries(text[: max({0, *starts}) + 1])  # a boundary depends on one character more
        # The first try nearly always fits, but a word that is cut short can split into more tokens than before.
        for cut in sorted(cuts | {0}, reverse=True):
            kept = self.tokenize(text[:cut])
            if self.length(kept) <= limit:
                return text[:cut], kept
        raise QwenBridgeError(
            f"The template and images alone take {self.length(kept):,} tokens, more than {limit:,}. Raise max_length."
        )
