"""What core's Qwen-Image and its encoder lack for the torch engine."""

from collections.abc import Mapping
from typing import Any

import torch
from comfy import supported_models
from comfy.text_encoders import qwen_image, qwen_vl

from ... import host
from ...families import PAD_ID, QWEN_IMAGE, TURN_END_ID
from .tensors import MARKER


class MarkedConfig(supported_models.QwenImage):
    """Core's model for Edit-2511 holds the file's empty marker among its weights."""

    def process_unet_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {**state_dict, MARKER: torch.empty(0)}


def authors_positions(inputs: dict[str, Any]) -> dict[str, Any]:
    """A `post_input` patch. The authors put an odd side one token earlier, and the text past the largest picture."""
    pictures, text = inputs["img_ids"].clone(), inputs["txt_ids"]  # [batch, tokens, 3] each
    start = -pictures[..., 1:].min()
    for number in pictures[0, :, 0].unique():
        own = pictures[0, :, 0] == number
        low, high = pictures[0, own, 1:].aminmax(dim=0)
        pictures[:, own, 1:] -= (low == -high).to(pictures)
    return inputs | {"img_ids": pictures, "txt_ids": text - text[0, 0, 0] + start}


class _Generates:
    """Core's Qwen2.5-VL has the loop, but gives it no end, and places an image's tokens as if they were text."""

    transformer: Any
    execution_device: torch.device

    def generate(self, tokens: Mapping[str, Any], **sampling: Any) -> Any:
        sequences = [[token for token, *_ in sequence] for sequence in tokens[QWEN_IMAGE.token_key]]
        embeds, _, _, images = self.process_tokens(sequences, self.execution_device)  # type: ignore[attr-defined]
        positions = qwen_vl.qwen2vl_mrope_position_ids(images, embeds.shape[1], embeds.device)
        return self.transformer.generate(embeds, position_ids=positions, **sampling)


def encoder_class(found: Mapping[str, Any]) -> type:
    class Qwen25Encoder(qwen_image.te(**found)):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            model = host.extend(getattr(self, QWEN_IMAGE.token_key), _Generates)
            model.transformer.model.config.stop_tokens = [PAD_ID, TURN_END_ID]

    return Qwen25Encoder
