"""Text to ids and back, with markers such as `<|im_end|>` live only where the caller says so."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..errors import QwenBridgeError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

BUNDLED_FOLDER = Path(__file__).resolve().parent.parent / "tokenizer_data"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer/tokenizer.json", "processor/tokenizer.json")

Part = tuple[str, bool]  # a text, and whether the markers in it are live


class Tokenized(NamedTuple):
    ids: list[int]
    starts: list[int]  # the character at which each begins, in the joined parts


class Vocabulary:
    """Wraps any `tokenizers.Tokenizer`, and turns off the padding and truncation that its file may ask for."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        from tokenizers import Tokenizer

        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokenizer = tokenizer
        # Every added token, "special" or not (`<think>` is not), but for the white space that some vocabularies add.
        added = tokenizer.get_added_tokens_decoder()
        self.markers = {token_id: token.content for token_id, token in added.items() if token.content.strip()}
        # Shares the model, so it costs no memory, but knows no markers.
        self._plain = Tokenizer(tokenizer.model)
        if tokenizer.normalizer is not None:
            self._plain.normalizer = tokenizer.normalizer
        if tokenizer.pre_tokenizer is not None:
            self._plain.pre_tokenizer = tokenizer.pre_tokenizer

    def encode_parts(self, parts: Sequence[Part]) -> list[int]:
        """The ids of the joined parts. Text merges across their borders, but only a live part can hold a marker."""
        return self.tokenize(parts).ids

    def tokenize(self, parts: Sequence[Part], inert: Collection[str] = ()) -> Tokenized:
        """As `encode_parts`, with positions. The markers in `inert` are text even in a live part."""
        for part, _ in parts:
            _refuse_surrogates(part)
        text = "".join(part for part, _ in parts)
        # The same length as `text`, with all that is not live blanked out.
        live_text = "".join(part if live else "\0" * len(part) for part, live in parts)
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        ids, spans = encoding.ids, encoding.offsets
        found = [(index, self.markers[token]) for index, token in enumerate(ids) if token in self.markers]
        live = [index for index, marker in found if marker not in inert and marker in live_text[slice(*spans[index])]]

        # Between two live markers, a run in which one was typed is spelled out afresh.
        tokens = Tokenized([], [])
        for before, after in pairwise([-1, *live, len(ids)]):
            run_ids, run_spans, offset = ids[before + 1 : after], spans[before + 1 : after], 0
            if not self.markers.keys().isdisjoint(run_ids):
                offset, end = spans[before][1] if before >= 0 else 0, spans[after][0] if after < len(ids) else None
                plain = self._plain.encode(text[offset:end], add_special_tokens=False)
                run_ids, run_spans = plain.ids, plain.offsets
            tokens.ids.extend(run_ids + ids[after : after + 1])
            tokens.starts.extend([offset + start for start, _ in run_spans])
            tokens.starts.extend([start for start, _ in spans[after : after + 1]])
        return tokens

    def decode(self, ids: Sequence[int], *, markers: bool = True) -> str:
        """The text of `ids`, with or without the markers among them."""
        known = [int(token_id) for token_id in ids]
        for token_id in known:
            if not 0 <= token_id < 2**32 or self.tokenizer.id_to_token(token_id) is None:
                raise QwenBridgeError(f"The vocabulary has no id {token_id}. Use the tokenizer that made these ids.")
        kept = [token_id for token_id in known if markers or token_id not in self.markers]
        return str(self.tokenizer.decode(kept, skip_special_tokens=False))


def _refuse_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise QwenBridgeError(
            f"Character {error.start + 1} of the text is U+{ord(text[error.start]):04X}, a lone surrogate: half of an "
            "emoji or another character that was cut in two. Delete it, or paste the whole character again."
        ) from None


def character_boundaries(text: str) -> set[int]:
    """Where `text` can be cut without parting what reads as one character: a letter and its accent, a flag."""
    from tokenizers import Regex, pre_tokenizers

    clusters = pre_tokenizers.Split(Regex(r"\X"), "isolated").pre_tokenize_str(text)
    return set(accumulate((len(cluster) for cluster, _ in clusters), initial=0))


def folder_vocabulary(folder: str | Path) -> Vocabulary:
    """The vocabulary in a model's own folder."""
    from tokenizers import Tokenizer

    path = next((path for name in TOKENIZER_FILES if (path := Path(folder, name)).is_file()), None)
    if path is None:
        raise QwenBridgeError(
            f"{folder} holds none of {', '.join(TOKENIZER_FILES)}. Give a model's own folder, with its tokenizer."
        )
    try:
        return Vocabulary(Tokenizer.from_buffer(path.read_bytes()))
    except ValueError as error:
        raise QwenBridgeError(f"{path} is not a whole tokenizer file ({error}). Download it again.") from error


@cache
def qwen_vocabulary() -> Vocabulary:
    """The pack's own copy of the Qwen vocabulary, loaded on first use."""
    return folder_vocabulary(BUNDLED_FOLDER)
