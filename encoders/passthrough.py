"""The text encoder without weights, which hands the token ids on, and the ids that every other encoder adds."""

from typing import Any, NoReturn

import comfy.sd
import torch
from comfy.supported_models_base import ClipTarget

from ..errors import QwenBridgeError
from ..families import Family
from ..notices import notify
from .clip_tokenizer import Tokens, sequence_ids, sequence_images, tokenizer_class
from .image_processor import ImageProcessor
from .prepared import CONDITIONING_KEY, Prepared, Prompt
from .prompt import expand_image_pads, opening_text
from .vocabulary import qwen_vocabulary


def id_extras(family: Family, tokens: Tokens) -> dict[str, Any]:
    """What every conditioning of the pack carries: core's `text_input_ids`, and the prompt with its pads expanded."""
    ids, images = sequence_ids(tokens), sequence_images(tokens)
    processor = ImageProcessor.for_family(family)
    sizes = [processor.resized_size((image.shape[2], image.shape[1])) for image in images]
    image_tokens = [width * height // (processor.patch_size * processor.merge_size) ** 2 for width, height in sizes]
    text = qwen_vocabulary().decode(ids)
    openings = tuple(opening_text(each.template, len(images)) for each in family.editions)
    templated = text.startswith(openings) and text.endswith(family.template.closing)
    prompt = Prompt(family.name, expand_image_pads(ids, image_tokens), raw=not templated)
    return {"text_input_ids": torch.tensor([ids], dtype=torch.int64), CONDITIONING_KEY: Prepared(prompt)}


class PassthroughEncoder(torch.nn.Module):
    """Stands where a text encoder would. A denoiser that reads the ids itself needs no more."""

    disable_offload = True  # keeps ComfyUI's dynamic memory management away from a module with nothing to manage

    def __init__(self, family: Family, **placement: Any) -> None:
        """`placement` is the device and number type, which mean nothing without weights."""
        super().__init__()
        self.family = family
        self.dtypes = {torch.float32}

    def encode_token_weights(self, tokens: Tokens) -> tuple[torch.Tensor, None, dict[str, Any]]:
        extras = id_extras(self.family, tokens)
        # A conditioning must have a tensor. As in core it is the ids again: [1, T, 1], exact in float32.
        return extras["text_input_ids"][..., None].float(), None, extras

    def generate(self, *args: Any, **options: Any) -> NoReturn:
        raise QwenBridgeError(
            "This CLIP only tokenizes: it has no weights to generate text with. "
            "Connect one from QwenBridge Text Encoder Loader."
        )

    def set_clip_options(self, options: dict[str, Any]) -> None:
        if options.get("layer") is not None:
            notify("This CLIP only tokenizes and has no layers, so CLIP Set Last Layer changes nothing.")

    def reset_clip_options(self) -> None:
        """There are no options to reset."""


def passthrough_clip(family: Family) -> comfy.sd.CLIP:
    """A real CLIP whose conditioning holds `family`'s token ids and no embeddings."""
    target = ClipTarget(tokenizer_class(family), PassthroughEncoder)
    target.params = {"family": family}
    cpu = torch.device("cpu")
    return comfy.sd.CLIP(target, model_options={"load_device": cpu, "offload_device": cpu})
