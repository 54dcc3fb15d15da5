"""ComfyUI's tokenizer classes for every family, and the sequences of (token, weight) pairs that they give."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from comfy import sd1_clip

from .. import host
from ..errors import QwenBridgeError
from ..families import FAMILIES, IMAGE_PAD_ID, PAD_ID, TURN_START_ID, Family, Template
from ..notices import warn
from .prompt import PromptTokenizer
from .vocabulary import qwen_vocabulary

if TYPE_CHECKING:
    from comfy.sd import CLIP
    from tokenizers import Tokenizer

# What `clip.tokenize` returns: {key: [sequence]}, and "keep_vision" where the encoder would drop an image's rows.
Tokens = dict[str, Any]
TokenSequence = list[tuple[Any, ...]]

VISION_BLOCK = "<|vision_start|><|image_pad|><|vision_end|>"
_NO_THINKING = "<think>\n\n</think>\n\n"
_REPLY_START = "<|im_start|>assistant"
_CHAT_TURN = Template("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n", image_marker=VISION_BLOCK)

# By name, because not every ComfyUI has them all.
_STOCK_TOKENIZERS = {name: family for family in FAMILIES.values() for name in family.stock_tokenizers}


def encoder_sees_images(family: Family) -> bool:
    """With a prompt. Any encoder that has a tower can see them when it generates text."""
    return family.encoder is not None and family.encoder.vision and family.template.image_marker is not None


def with_vision_choice(family: Family, tokens: Tokens, keep_vision: bool = False) -> Tokens:
    return {**tokens, "keep_vision": keep_vision} if family.encoder and family.encoder.drops_image_rows else tokens


def padded_length(family: Family) -> int:
    return family.encoder.padded_length if family.encoder else 0


def rounded_length(family: Family, length: int) -> int:
    """With the pads that the family adds up to a multiple."""
    return length + -length % (family.encoder.padded_multiple if family.encoder else 1)


def rows_cut(family: Family, ids: Sequence[int]) -> int:
    """How many of the encoder's hidden states go from the front. A raw prompt may have no system turn to cut."""
    use, turns = family.encoder, [0, *(index for index, token in enumerate(ids) if index and token == TURN_START_ID)]
    if use is None or use.dropped_turns >= len(turns):
        return 0
    if use.dropped_turns and qwen_vocabulary().decode(ids[turns[use.dropped_turns] :][:2]) == _REPLY_START:
        return 0
    return min(turns[use.dropped_turns] + use.dropped_tokens, len(ids) - 1)


class SequenceTokenizer(host.SkipsConstructor, sd1_clip.SDTokenizer):
    """Makes a family's one sequence. It takes core's keywords, and parses no weights or embeddings."""

    skipped = sd1_clip.SDTokenizer  # which would load the vocabulary and invert it, for every CLIP

    def __init__(self, family: Family, key: str, embedding_directory: Any, tokenizer_data: dict[str, Any]) -> None:
        self.family = family
        self.embedding_key = key
        self.embedding_directory = embedding_directory
        self.min_length = tokenizer_data.get(f"{key}_min_length", padded_length(family))
        self.min_padding = 0
        self.pad_token = PAD_ID
        self.start_token = self.end_token = None
        self.disable_weights = True

    @property
    def tokenizer(self) -> "Tokenizer":
        return qwen_vocabulary().tokenizer

    @cached_property
    def inv_vocab(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self.tokenizer.get_vocab().items()}

    def tokenize_with_weights(
        self,
        text: str,
        return_word_ids: bool = False,
        tokenizer_options: dict[str, Any] | None = None,
        *,
        images: Sequence[torch.Tensor] = (),
        image: torch.Tensor | None = None,
        prevent_empty_text: bool = False,
        skip_template: bool = False,
        llama_template: str | None = None,
        system_prompt: str = "",
        thinking: bool | None = None,
        min_length: int | None = None,
        **others: Any,
    ) -> list[TokenSequence]:
        pictures = [picture for batch in (*images, image) if batch is not None for picture in _singly(batch)]
        # Only Generate Text passes both. It talks to the language model, which knows nothing of the picture model.
        chat = thinking is not None and min_length is not None
        self._refuse_unreadable(pictures, others, chat)
        if prevent_empty_text:
            text = text or " "
        edition, markers = self.family, ""
        if llama_template is None and len(images) == 1:  # as from TextEncodeQwenImageEdit
            edition = self.family.editions[-1]
        if llama_template not in (None, "{}") and (markers := self._leading_markers(text, len(images))):
            llama_template, text = llama_template.replace("{}", markers + "{}"), text.removeprefix(markers)
        if (markers or edition is not self.family) and len(pictures) > len(images):
            warn("One of the images is a batch. As in ComfyUI, the encoder sees only its first picture.")
            pictures = [batch[:1] for batch in images]
        family = replace(
            self.family,
            template=self._template(_CHAT_TURN if chat else edition.template, llama_template, thinking),
            trained_length=None if chat else self.family.trained_length,
        )
        raw = bool(text) and (skip_template or llama_template == "{}")  # an empty text needs the template around it
        prompt = PromptTokenizer(family).encode(
            text, image_tokens=[1] * len(pictures), raw=raw, system_prompt=system_prompt
        )

        options = tokenizer_options or {}
        if min_length is None:
            min_length = options.get(f"{self.embedding_key}_min_length", self.min_length)
        min_padding = options.get(f"{self.embedding_key}_min_padding", self.min_padding)
        length = max(min_length, len(prompt.ids) + min_padding)
        sequence = make_sequence(prompt.ids, pictures, length if chat else rounded_length(self.family, length))
        if return_word_ids:  # as in core without weights: the text is word 1, padding word 0
            sequence = [(*pair, int(index < len(prompt.ids))) for index, pair in enumerate(sequence)]
        return [sequence]

    def _leading_markers(self, text: str, images: int) -> str:
        """TextEncodeQwenImageEditPlus writes the family's marker for each image before the user's text."""
        marker = re.escape(self.family.template.image_marker or "").replace(re.escape("{number}"), "[0-9]{1,2}")
        found = re.match(f"(?:{marker}){{{images}}}", text)
        return found[0] if found else ""

    def _template(self, template: Template, llama_template: str | None, thinking: bool | None) -> Template:
        if llama_template not in (None, "{}"):
            opening, *closings = llama_template.split("{}")
            if len(closings) != 1:
                raise QwenBridgeError(f"llama_template has {len(closings)} places for the prompt. Write {{}} once.")
            # The caller's template brings its own image markers.
            marker = None if template.image_marker is None else ""
            template = Template(opening, closings[0], template.empty_prompt, marker)
        if thinking is None or (self.family.encoder and self.family.encoder.kind == "Qwen2.5-VL"):  # it never thinks
            return template
        return replace(
            template, closing=template.closing.removesuffix(_NO_THINKING) + ("" if thinking else _NO_THINKING)
        )

    def _refuse_unreadable(self, pictures: list[torch.Tensor], others: dict[str, Any], chat: bool) -> None:
        has_tower = self.family.encoder is not None and self.family.encoder.vision
        if pictures and not (has_tower if chat else encoder_sees_images(self.family)):
            remedy = (
                "Give references to QwenBridge Images instead." if self.family.reference_rule else "Disconnect them."
            )
            raise QwenBridgeError(f"The {self.family.title} CLIP reads no images. {remedy}")
        for medium in ("video", "audio"):
            if others.get(medium) is not None:
                raise QwenBridgeError(f"The {self.family.title} CLIP reads no {medium}. Disconnect it.")


class FamilyTokenizer(sd1_clip.SD1Tokenizer):
    """What a CLIP holds. `tokenizer_class` makes the subclass for a family."""

    family: ClassVar[Family]
    key: ClassVar[str]

    def __init__(self, embedding_directory: Any = None, tokenizer_data: dict[str, Any] | None = None) -> None:
        inner = partial(SequenceTokenizer, self.family, self.key)
        super().__init__(embedding_directory, tokenizer_data or {}, name=self.key, tokenizer=inner)

    def tokenize_with_weights(
        self, text: str, return_word_ids: bool = False, *, keep_vision: bool = False, **options: Any
    ) -> Tokens:
        tokens = super().tokenize_with_weights(text, return_word_ids, **options)
        return with_vision_choice(self.family, tokens, keep_vision)


@cache
def tokenizer_class(family: Family, key: str | None = None) -> type[FamilyTokenizer]:
    """The tokenizer for a `ClipTarget`. Its result comes under `key`, by default core's for the family."""
    return type("FamilyTokenizer", (FamilyTokenizer,), {"family": family, "key": key or family.token_key})


def family_of(clip: "CLIP | None") -> Family:
    """The family of one of the pack's CLIPs, or of a stock one."""
    tokenizer = getattr(clip, "tokenizer", None)
    if isinstance(tokenizer, FamilyTokenizer):
        return tokenizer.family
    name = type(tokenizer).__name__
    if name not in _STOCK_TOKENIZERS:
        found = "The loader gave no CLIP" if clip is None else f"This CLIP ({name}) is for another model"
        *types, last = (_described_type(family) for family in FAMILIES.values() if family.clip_type)
        raise QwenBridgeError(
            f"{found}. Connect the CLIP of a QwenBridge loader or of QwenBridge Tokenizer, or one from Load CLIP "
            f"with type {', '.join(types)} or {last}."
        )
    return _STOCK_TOKENIZERS[name]


def _described_type(family: Family) -> str:
    since = f", from ComfyUI {family.hand_over.first_version}" if family.hand_over else ""
    return f"{family.clip_type} ({family.title}{since})"


def make_sequence(ids: Sequence[int], images: Sequence[torch.Tensor], min_length: int) -> TokenSequence:
    """Core's pairs for `ids`, each image in place of its one <|image_pad|>, padded on the right to `min_length`."""
    entries = ({"type": "image", "data": image, "original_type": "image"} for image in images)
    sequence: TokenSequence = [(next(entries, token) if token == IMAGE_PAD_ID else token, 1.0) for token in ids]
    return sequence + [(PAD_ID, 1.0)] * (min_length - len(sequence))


def sequence_ids(tokens: Tokens) -> list[int]:
    """The ids of the one sequence, without its padding. An image counts as one <|image_pad|>."""
    ids = [IMAGE_PAD_ID if isinstance(token, dict) else int(token) for token in _sequence_tokens(tokens)]
    while len(ids) > 1 and ids[-1] == PAD_ID:
        ids.pop()
    return ids


def sequence_length(tokens: Tokens) -> int:
    """How many entries the one sequence has, with its padding."""
    return len(_sequence_tokens(tokens))


def sequence_images(tokens: Tokens) -> list[torch.Tensor]:
    """The images of the one sequence, each [1, H, W, C] in 0..1."""
    return [token["data"] for token in _sequence_tokens(tokens) if isinstance(token, dict)]


def _sequence_tokens(tokens: Tokens) -> list[Any]:
    sequences = [sequence for value in tokens.values() if isinstance(value, list) for sequence in value]
    if len(sequences) != 1 or any(weight != 1.0 or torch.is_tensor(token) for token, weight, *_ in sequences[0]):
        raise QwenBridgeError(
            "These tokens hold several sequences, weights or embeddings, and this model reads one plain text. "
            "Encode the prompt with QwenBridge Encode or CLIP Text Encode."
        )
    return [token for token, *_ in sequences[0]]


def _singly(batch: torch.Tensor) -> Sequence[torch.Tensor]:
    """The images of a batch. A single one stays the same object, by which an encoder knows that it has seen it."""
    return [batch] if len(batch) == 1 else batch.split(1)
