"""Text from the MLX text encoder, for core's Generate Text and for the prompt enhancer."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.utils import ProgressBar

from ...checkpoints.qwen import require_head, require_tower
from ...encoders.clip_tokenizer import Tokens, sequence_ids, sequence_images
from ...encoders.image_processor import ImageProcessor
from ...encoders.positions import text_positions
from ...encoders.prompt import expand_image_pads
from ...errors import QwenBridgeError
from ...families import PAD_ID, TURN_END_ID

if TYPE_CHECKING:
    from ...engine.token_sampler import Sampling

STOP_IDS = (TURN_END_ID, PAD_ID)


def stream_tokens(
    encoder: Any,
    ids: Sequence[int],
    max_tokens: int,
    sampling: "Sampling",
    on_token: Callable[[int], None],
    images: Sequence[torch.Tensor] = (),
) -> None:
    """Hand `on_token` each token after `ids`, the one that ends the turn included. An image is one pad in `ids`."""
    from ...engine import generation

    require_head(encoder.checkpoint)
    pixels = None
    grids: Sequence[tuple[int, int]] = ()
    if images:
        require_tower(encoder.checkpoint)
        vision = ImageProcessor.for_family(encoder.family)([image[0].cpu().float().numpy() for image in images])
        pixels, grids = (vision.pixel_values, vision.image_grid_thw), vision.token_grids
        ids = expand_image_pads(ids, vision.token_counts)
    positions = text_positions(ids, grids)
    with (
        encoder.computing(),
        encoder.generating(len(ids), len(pixels[0]) if pixels else 0, max_tokens) as model,
        closing(generation.generate(model, np.array(ids), positions, max_tokens, sampling, pixels)) as tokens,
    ):
        for token in tokens:
            throw_exception_if_processing_interrupted()
            on_token(token)
            if token in STOP_IDS:
                return


def generate(
    encoder: Any,
    tokens: Tokens,
    *,
    do_sample: bool = True,
    max_length: int = 256,
    temperature: float = 1.0,
    top_k: int = 50,
    top_p: float = 0.95,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    presence_penalty: float | None = 0.0,
    seed: int | None = None,
    mtp: object = None,  # later ComfyUIs offer to draft several tokens at once, for which Qwen3 has no layers
) -> list[int]:
    """What `CLIP.generate` asks of a text encoder, with its keywords and defaults."""
    from ...engine.token_sampler import Sampling

    if do_sample and repetition_penalty <= 0:
        raise QwenBridgeError(f"repetition_penalty is {repetition_penalty}. Set it above 0; 1 turns it off.")
    sampling = Sampling(
        temperature if do_sample else 0, top_k, top_p, min_p, repetition_penalty, presence_penalty or 0, seed or 0
    )
    generated: list[int] = []
    progress = ProgressBar(max_length)

    def keep(token: int) -> None:
        generated.append(token)
        progress.update(1)

    stream_tokens(encoder, sequence_ids(tokens), max_length, sampling, keep, sequence_images(tokens))
    return generated
