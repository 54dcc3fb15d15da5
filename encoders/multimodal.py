"""Prompts and their images as one batch for a Qwen VL model. Needs no ComfyUI, torch or transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ..errors import QwenBridgeError
from .arguments import refuse_argument
from .image_processor import ImageProcessor
from .pixels import ImageLike
from .prompt import PromptTokenizer


@dataclass(frozen=True, eq=False)
class MultimodalBatch:
    input_ids: NDArray[np.int64]  # [prompts, length]
    attention_mask: NDArray[np.int64]  # [prompts, length]: 0 over padding
    pixel_values: NDArray[np.float32]  # [patches of all images, numbers in a patch]
    image_grid_thw: NDArray[np.int64]  # [images of all prompts, 3]


def encode_with_images(
    tokenizer: PromptTokenizer,
    texts: Sequence[str],
    images: Sequence[Sequence[ImageLike]],
    *,
    processor: ImageProcessor | None = None,
    raw: bool = False,
) -> MultimodalBatch:
    """`images[i]` lists the images of `texts[i]`. The processor defaults to that of the tokenizer's folder."""
    if not isinstance(tokenizer, PromptTokenizer):
        refuse_argument("tokenizer", tokenizer, "a PromptTokenizer")
    if not isinstance(processor, ImageProcessor | None):
        refuse_argument("processor", processor, "an ImageProcessor, or none")
    are_lists = all(isinstance(each, list | tuple) for each in (texts, images))
    if not are_lists or len(images) != len(texts) or not all(isinstance(group, list | tuple) for group in images):
        raise QwenBridgeError("Give a list of prompts, and for each a list of its images, which may be empty.")
    if processor is None:
        family, folder = tokenizer.family, tokenizer.folder
        processor = ImageProcessor.for_family(family) if folder is None else ImageProcessor.from_folder(folder, family)
    vision = processor([image for group in images for image in group])
    counts = iter(vision.token_counts)
    batch = tokenizer.encode_batch(texts, image_tokens=[list(islice(counts, len(group))) for group in images], raw=raw)
    return MultimodalBatch(batch.input_ids, batch.attention_mask, vision.pixel_values, vision.image_grid_thw)
