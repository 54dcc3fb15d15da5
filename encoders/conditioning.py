"""A prompt and its negative to conditioning, through one of the pack's CLIPs or a stock one."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..errors import QwenBridgeError
from ..families import FAMILIES, METHOD_KEY, Family
from ..notices import notify, warn
from .clip_tokenizer import (
    VISION_BLOCK,
    encoder_sees_images,
    family_of,
    make_sequence,
    padded_length,
    rounded_length,
    with_vision_choice,
)
from .prepared import CONDITIONING_KEY, Prepared, Prompt, References
from .prompt import Overflow, PromptTokenizer
from .reference_names import check_named_images

if TYPE_CHECKING:
    from comfy.sd import CLIP

Conditioning = list[list[Any]]  # ComfyUI's: a [tensor, extras] pair for each entry


class EncodedPrompts(NamedTuple):
    positive: Conditioning
    negative: Conditioning
    token_count: int  # of the positive prompt, with its template and images


def encode_prompts(
    clip: "CLIP",
    prompt: str,
    negative_prompt: str = "",
    *,
    overflow: Overflow = "keep",
    raw: bool = False,
    references: References | None = None,
) -> EncodedPrompts:
    """Both conditionings, each with its ids and with the same references."""
    family = family_of(clip)
    if references is not None and references.family != family.name:
        raise QwenBridgeError(
            f"The references were prepared for {FAMILIES[references.family].title}, but the CLIP is {family.title}'s. "
            "Connect the same CLIP to QwenBridge Images and QwenBridge Encode."
        )
    if references is not None and references.is_first_edition:
        family = family.editions[-1]
    image_tokens = references.vision.token_counts if references is not None and references.vision is not None else []
    # Both are tokenized first, so that a fault in the second is found before an encoder has run.
    positive, positive_ids = _tokenize(family, "prompt", prompt, image_tokens, overflow, raw)
    negative, negative_ids = _tokenize(family, "negative prompt", negative_prompt, image_tokens, overflow, raw)
    image_count = len(references.pictures) - references.has_layout if references is not None else 0
    for name, text in (("prompt", prompt), ("negative prompt", negative_prompt)):
        check_named_images(family, text, image_count, name)
    limit = family.trained_length_with(len(image_tokens))
    trained = f" (trained on up to {limit:,})" if limit else ""
    notify(f"{family.title}: {len(positive.ids):,} tokens, negative {len(negative.ids):,}{trained}.")

    # The same tensors serve both prompts, so an encoder can run its vision tower once.
    pictures = references.vision_pictures if references is not None and encoder_sees_images(family) else ()
    images = [torch.tensor(picture)[None] / 255 for picture in pictures]

    def encode(prepared: Prompt, ids: tuple[int, ...]) -> Conditioning:
        sequence = make_sequence(ids, images, rounded_length(family, max(len(ids), padded_length(family))))
        tokens = with_vision_choice(family, {clip.tokenizer.clip_name: [sequence]})
        extras: dict[str, Any] = {
            "text_input_ids": torch.tensor([ids], dtype=torch.int64),
            CONDITIONING_KEY: Prepared(prepared, references),
        }
        if references is not None:
            extras["reference_latents"] = list(references.latents)
            extras |= {METHOD_KEY: family.reference_method} if family.reference_method else {}
        return clip.encode_from_tokens_scheduled(tokens, add_dict=extras)

    return EncodedPrompts(encode(positive, positive_ids), encode(negative, negative_ids), len(positive.ids))


def _tokenize(
    family: Family, name: str, text: str, image_tokens: list[int], overflow: Overflow, raw: bool
) -> tuple[Prompt, tuple[int, ...]]:
    """The prompt with its pads expanded, and its ids as core's models expect them."""
    if raw and not text:
        notify(f"The {name} is empty, so it keeps the template although raw is on.")
        raw = False
    tokenizer = PromptTokenizer(family)
    prompt = tokenizer.encode(text, image_tokens=image_tokens, overflow=overflow, raw=raw, name=name)
    if family.template.cue and prompt.ids[-1] != family.template.cue_id:
        warn(f"The raw {name} does not end in {family.template.cue}, which {family.title} needs to draw.")
    if not image_tokens:
        return prompt, prompt.ids
    # Core's encoders grow each image from one entry, and a stock denoiser that reads ids inserts whole vision blocks.
    kept = text.removesuffix(prompt.trimmed)
    if encoder_sees_images(family):
        return prompt, tokenizer.encode(kept, image_tokens=[1] * len(image_tokens), raw=raw, name=name).ids
    return prompt, tokenizer.encode(kept.replace(VISION_BLOCK, "") if raw else kept, raw=raw, name=name).ids
