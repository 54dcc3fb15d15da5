"""transformers' tokenizer and processor for Qwen, from the vocabulary files in ComfyUI, and seeded pictures."""

from functools import cache

import numpy as np
from comfy_server import comfyui_folder
from PIL import Image
from transformers import (
    Qwen2Tokenizer,
    Qwen2VLImageProcessorPil,
    Qwen2VLProcessor,
    Qwen2VLVideoProcessor,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

# Qwen3-VL's preprocessor_config.json.
SETTINGS = {
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}
# What Qwen3's chat template does with turns of plain text.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


@cache
def qwen_tokenizer():
    folder = comfyui_folder() / "comfy" / "text_encoders" / "qwen25_tokenizer"
    return Qwen2Tokenizer.from_pretrained(folder, chat_template=CHAT_TEMPLATE)


def qwen3_vl_processor():
    images = Qwen2VLImageProcessorPil(**SETTINGS)
    return Qwen3VLProcessor(images, qwen_tokenizer(), Qwen3VLVideoProcessor(), chat_template=CHAT_TEMPLATE)


def qwen25_vl_processor():
    """All of transformers' defaults are Qwen2.5-VL's, but for the largest area."""
    images = Qwen2VLImageProcessorPil(max_pixels=12845056)
    return Qwen2VLProcessor(images, qwen_tokenizer(), Qwen2VLVideoProcessor(), chat_template=CHAT_TEMPLATE)


def picture(width, height, channels=3):
    """Noise in uint8, on which any difference in resampling shows."""
    return np.random.default_rng([width, height]).integers(0, 256, (height, width, channels), dtype=np.uint8)


def pillow(array):
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def as_image(array):
    """What Load Image makes of 8-bit pixels."""
    return array[None].astype(np.float32) / 255
