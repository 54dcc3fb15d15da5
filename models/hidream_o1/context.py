"""All that HiDream-O1 reads beside the noisy picture, from a conditioning of ours or of the stock nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from ...bridge.family import Cond
from ...encoders.positions import patch_positions, text_positions
from ...encoders.prepared import CONDITIONING_KEY, References
from ...encoders.prompt import PromptTokenizer
from ...encoders.references import prepare_references
from ...errors import QwenBridgeError
from ...families import HIDREAM_O1, IMAGE_PAD_ID, MAX_PROMPT_TOKENS, TIMESTEP_ID
from ...notices import warn

USE_ITS_CLIP = "Encode the prompt with the CLIP of this model's loader, or of QwenBridge Tokenizer set to hidream_o1."

_PATCH = HIDREAM_O1.token_side


@dataclass(frozen=True, eq=False)
class Pictures:
    """A run's references as the model takes them. The positive and the negative prompt share one."""

    references: References

    @cached_property
    def pixels(self) -> tuple[NDArray[np.float32], ...]:
        """[3, H, W] each, in -1..1."""
        return tuple(picture.transpose(2, 0, 1).astype(np.float32) / 127.5 - 1 for picture in self.references.pictures)

    @property
    def patch_grids(self) -> list[tuple[int, int]]:
        return [(picture.shape[0] // _PATCH, picture.shape[1] // _PATCH) for picture in self.references.pictures]


@dataclass(frozen=True, eq=False)
class Context:
    ids: tuple[int, ...]  # with a pad for each vision token, and the time token last
    pictures: Pictures | None = None

    @cached_property
    def _text_positions(self) -> NDArray[np.int64]:
        vision = self.pictures.references.vision if self.pictures else None
        return text_positions(self.ids, vision.token_grids if vision else ())

    def positions(self, height: int, width: int) -> NDArray[np.int64]:
        """[T, 3] for the text, a target of this size and the references."""
        grids = [(height // _PATCH, width // _PATCH), *(self.pictures.patch_grids if self.pictures else ())]
        return np.concatenate([self._text_positions, patch_positions(grids)])


def read_contexts(conds: Sequence[Cond], width: int, height: int) -> list[Context]:
    """A context for each conditioning, whose ids `checked_ids` has passed."""
    known: dict[tuple[int, ...], Pictures] = {}
    contexts = []
    for cond in conds:
        ids = tuple(cond["text_input_ids"].flatten().tolist())
        if not (images := cond.get("reference_latents")):
            contexts.append(Context(_without_pads(ids)))
            continue
        prepared = cond.get(CONDITIONING_KEY)
        ours = prepared.references if prepared else None
        if ours is not None and list(map(id, ours.latents)) != list(map(id, images)):
            ours = None  # a stock node has added images since
        if (key := tuple(map(id, images))) not in known:
            known[key] = Pictures(ours or _sized(images, width, height))
        references = known[key].references
        if (references.width, references.height) != (width, height):
            warn(
                f"The references were sized for {references.width} x {references.height}, and the picture is "
                f"{width} x {height}. Use the latent of QwenBridge Images to keep the two in step."
            )
        contexts.append(Context(prepared.prompt.ids if prepared and ours else _with_pads(ids, references), known[key]))
    return contexts


def checked_ids(cond: Cond) -> torch.Tensor | None:
    """The conditioning's ids, or None where it was zeroed out.

    Nodes that blend conditionings change only its tensor, which here is the ids once more and which no model reads.
    """
    ids, tensor = cond.get("text_input_ids"), cond["cross_attn"]
    if ids is None or tensor.shape[-1] != 1:
        raise QwenBridgeError(f"This conditioning is from another model's text encoder. {USE_ITS_CLIP}")
    if not tensor.any():
        return None
    if not torch.equal(tensor.flatten().cpu().double(), ids.flatten().cpu().double()):
        raise QwenBridgeError(
            "HiDream-O1 reads token ids, which Conditioning Concat, Average and Multiply cannot blend. "
            "Write one prompt, or use Conditioning Combine."
        )
    if ids.numel() > MAX_PROMPT_TOKENS:
        raise QwenBridgeError(f"The prompt has {ids.numel():,} tokens. The limit is {MAX_PROMPT_TOKENS:,}: shorten it.")
    if (ids == TIMESTEP_ID).sum() != 1 or ids.flatten()[-1] != TIMESTEP_ID or ids.numel() < 2:
        raise QwenBridgeError(
            "HiDream-O1 needs a prompt that ends in <|boi_token|><|tms_token|> and has no other <|tms_token|>. "
            f"Turn raw off, or type that ending. {USE_ITS_CLIP}"
        )
    checked: torch.Tensor = ids
    return checked


def _without_pads(ids: tuple[int, ...]) -> tuple[int, ...]:
    if IMAGE_PAD_ID in ids:
        raise QwenBridgeError("The prompt holds <|image_pad|>, but there is no reference image. Remove the marker.")
    return ids


def _sized(batches: Sequence[torch.Tensor], width: int, height: int) -> References:
    images = [image.float().cpu().numpy() for batch in batches for image in batch]
    return prepare_references(HIDREAM_O1, images, width=width, height=height)


def _with_pads(ids: tuple[int, ...], references: References) -> tuple[int, ...]:
    tokenizer, template = PromptTokenizer(HIDREAM_O1), HIDREAM_O1.template
    text = tokenizer.decode(_without_pads(ids))
    if not (text.startswith(template.opening) and text.endswith(template.closing)):
        raise QwenBridgeError(
            "A raw prompt has no place for images from a stock node. Give them to QwenBridge Images, or turn raw off."
        )
    image_tokens = references.vision.token_counts if references.vision else ()
    return tokenizer.encode(text[len(template.opening) : -len(template.closing)], image_tokens=image_tokens).ids
