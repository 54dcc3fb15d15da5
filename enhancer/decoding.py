"""Turns tokens into text as they come, never showing half a character."""

import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # how SentencePiece spells what its vocabulary lacks


class Transcript:
    """For a tokenizer that can only decode a whole reply."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self.ids: list[int] = []
        self.text = ""
        self._decode = decode

    def add(self, token: int) -> None:
        self.ids.append(token)
        self.text = self.whole()

    def whole(self) -> str:
        """All the text, but for a last character that was cut short."""
        return self._decode(self.ids).rstrip("\ufffd")


class IncrementalTranscript(Transcript):
    """`text` only ever grows, at a constant cost per token. Special tokens are left out, except the `kept`."""

    def __init__(self, tokenizer: "Tokenizer", kept: Collection[str] = ()) -> None:
        from tokenizers.decoders import DecodeStream

        super().__init__(lambda ids: tokenizer.decode(ids, skip_special_tokens=False))
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=False)
        added = tokenizer.get_added_tokens_decoder()
        self._left_out = {number for number, token in added.items() if token.special and token.content not in kept}
        self._byte_run: list[tuple[int, int]] = []  # token, byte

    def add(self, token: int) -> None:
        spelling = self._tokenizer.id_to_token(token)
        if spelling is None or token in self._left_out:  # models have more embeddings than their tokenizers have ids
            return
        self.ids.append(token)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            self._byte_run.append((token, int(byte[1], 16)))
            return
        for ready in (*self._ended_byte_run(), token):
            self.text += self._stream.step(self._tokenizer, ready) or ""

    def _ended_byte_run(self) -> list[int]:
        """One bad byte turns its whole run into U+FFFD, and a DecodeStream raises if that changes what it has given."""
        run, self._byte_run = self._byte_run, []
        data = bytes(byte for _, byte in run)
        if data.decode(errors="ignore").encode() == data:
            return [token for token, _ in run]
        return [next(token for token, byte in run if byte >= 0x80)] * len(run)  # no character is one such byte repeated
