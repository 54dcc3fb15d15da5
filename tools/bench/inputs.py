"""The work before any model runs: importing the pack, tokenizing and patchifying."""

from itertools import count
from typing import Any

import numpy as np
from comfy.text_encoders.z_image import ZImageTokenizer
from PIL import Image
from transformers import Qwen2VLImageProcessor, Qwen2VLImageProcessorPil

from qwenbridge import ImageProcessor
from qwenbridge.encoders.passthrough import passthrough_clip
from qwenbridge.families import Z_IMAGE

from . import measure
from .host import Setting, isolated
from .rows import Row, row, spread, verdict

ROUNDS = 101
PROMPT = 11 * "A weathered lighthouse keeper feeds 3 gulls at dawn, soft rim light, shot on 35mm film. "


def rows(setting: Setting) -> list[Row]:
    imports = spread([isolated("startup.import_seconds", setting) for _ in range(3)])
    return [row("inputs.import", "under 0.2 s", imports["median"] < 0.2, seconds=imports), _tokenize(), _patchify()]


def _tokenize() -> Row:
    ours, core, numbers = passthrough_clip(Z_IMAGE).tokenizer, ZImageTokenizer(), count()
    our_ids, core_ids = (
        [token for token, *_ in tokenizer.tokenize_with_weights(PROMPT)[Z_IMAGE.token_key][0]]
        for tokenizer in (ours, core)
    )
    if our_ids != core_ids:
        raise RuntimeError("Core's tokenizer gives other ids than ours.")
    runs = {
        "ours_seconds": lambda: ours.tokenize_with_weights(f"{PROMPT}{next(numbers)}"),
        "core_seconds": lambda: core.tokenize_with_weights(f"{PROMPT}{next(numbers)}"),
    }
    times = measure.interleaved(runs, ROUNDS)
    speedup = times["core_seconds"]["median"] / times["ours_seconds"]["median"]
    figures = {"tokens": len(our_ids), **times, "verdict": verdict(*times.values()), "speedup": speedup}
    return row("inputs.tokenize", "no slower than core", figures["verdict"] != "slower", **figures)


def _patchify() -> Row:
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(1024, 1024, 3), dtype=np.uint8))
    ours = ImageProcessor()
    size = {"shortest_edge": ours.min_pixels, "longest_edge": ours.max_pixels}
    settings: dict[str, Any] = {
        "size": size,
        "patch_size": ours.patch_size,
        "image_mean": ours.image_mean,
        "image_std": ours.image_std,
    }
    on_torch, on_pillow = Qwen2VLImageProcessor(**settings), Qwen2VLImageProcessorPil(**settings)
    runs = {
        "ours_seconds": lambda: ours([image]).pixel_values,
        "transformers_torchvision_seconds": lambda: on_torch(images=[image], return_tensors="pt")["pixel_values"],
        "transformers_pillow_seconds": lambda: on_pillow(images=[image], return_tensors="np")["pixel_values"],
    }
    expected, *theirs = (run() for run in runs.values())
    error = max(measure.agreement("transformers", each, expected, "float32") for each in theirs)
    times = measure.interleaved(runs, ROUNDS)
    own, *others = (each["median"] for each in times.values())
    figures = {**times, "verdict": verdict(*times.values()), "speedup": min(others) / own, "relative_error": error}
    return row("inputs.patchify", "1024 x 1024 no slower than transformers", figures["verdict"] != "slower", **figures)
