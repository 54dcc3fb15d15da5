"""The whole real-size pictures whose FLOPs are counted."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import mlx.core as mx
import numpy as np

from qwenbridge import PromptTokenizer
from qwenbridge.checkpoints.qwen import TextEncoder
from qwenbridge.encoders.clip_tokenizer import padded_length, rounded_length, rows_cut
from qwenbridge.families import IMAGE_PAD_ID
from qwenbridge.models import all_recipes

from . import graph, jobs
from .jobs import Job
from .measure import SMALL_MAC_GB
from .official import FILES, OfficialFile

TERA = 1e12
BUDGETS_GB = (SMALL_MAC_GB, 27.0)  # about those of Macs with 16 and 36 GB
PROMPT = jobs.prompt_of(116)  # about 128 tokens with any family's template
VISION_GRID = (1, 64, 64)  # patches of a 1024 x 1024 reference


@dataclass(frozen=True)
class Picture:
    name: str
    recipe: str
    job: Job
    file: OfficialFile
    encoder_file: OfficialFile | None
    # For each budget that has a target, the share of the peer's FLOPs that ours must stay under them.
    savings: Mapping[float, float] = field(default_factory=dict)
    second_seed: bool = False

    @property
    def encoder(self) -> TextEncoder | None:
        return cast(TextEncoder, self.encoder_file.architecture) if self.encoder_file else None

    @property
    def steps(self) -> int:
        return all_recipes()[self.recipe].steps

    @property
    def prompts(self) -> list[str]:
        """Those that the denoiser reads."""
        return [PROMPT, ""] if all_recipes()[self.recipe].cfg > 1 else [PROMPT]

    @property
    def images(self) -> tuple[Any, Any] | None:
        """The vision tower's input."""
        if not (self.job.references and self.encoder and self.job.architecture.family.template.image_marker):
            return None
        return jobs.noise(math.prod(VISION_GRID), 1536), np.array([VISION_GRID])

    def ids(self, prompt: str) -> Any:
        image_tokens = [math.prod(VISION_GRID) // 4] if self.images else []
        return np.array(PromptTokenizer(self.job.family).encode(prompt, image_tokens=image_tokens).ids)

    def job_for(self, prompt: str) -> Job:
        ids = self.ids(prompt)
        dropped = rows_cut(self.job.architecture.family, ids.tolist()) + int((ids == IMAGE_PAD_ID).sum())
        schedule = (1, *np.linspace(0.5, 0, self.steps).tolist())
        return replace(self.job, text_tokens=self.padded(prompt) - dropped, schedule=schedule)

    def padded(self, prompt: str) -> int:
        """The tokens that the encoder reads."""
        family = self.job.architecture.family
        return rounded_length(family, max(len(self.ids(prompt)), padded_length(family)))

    def total(self, first: list[mx.array], second: list[mx.array]) -> float:
        """TFLOP of all steps, given the outputs of the first two."""
        opening = graph.flops(first)
        return (opening + (self.steps - 1) * (graph.flops(first + second) - opening)) / TERA


def _picture(name: str, recipe: str, job: Job, file: str, encoder: str | None, **more: Any) -> Picture:
    return Picture(name, recipe, job, FILES[file], FILES[encoder] if encoder else None, **more)


# The files are those of the workflows, or of ComfyUI's template for klein KV. A family's variants have one size.
_Z_IMAGE = jobs.Z_IMAGE, "z_image_turbo_bf16", "qwen_3_4b"
_KLEIN = jobs.KLEIN_4B, "flux-2-klein-4b", "qwen_3_4b"
_KLEIN_KV = jobs.KLEIN_9B_KV_EDIT, "flux-2-klein-9b-fp8", "qwen_3_8b_fp8mixed"
_QWEN_FILES = "qwen_image_2.1_int8_convrot", "qwen3vl_8b_int8_convrot"
_KREA_FILES = "krea2_turbo_fp8_scaled", "qwen3vl_4b_fp8_scaled"
_FLUX3 = jobs.FLUX3_KLEIN, "flux3-image-klein-int8-convrot", "qwen3vl_4b_int8_convrot"
_FLUX3_BF16 = jobs.FLUX3_KLEIN, "flux3-image-klein-bf16", "qwen3vl_4b_fp8_scaled"
_FLUX3_BASE = jobs.FLUX3_KLEIN_BASE, "flux3-image-klein-base-int8-convrot", "qwen3vl_4b_int8_convrot"
_QWEN_IMAGE = jobs.QWEN_IMAGE, "qwen_image_2512_fp8_e4m3fn", "qwen_2.5_vl_7b_fp8_scaled"
_NO_MORE = dict.fromkeys(BUDGETS_GB, 0.0)
# At the smaller budget Qwen-Image 2.1 has no room to keep its work on a reference for the next seed.
_KLEIN_SEED: dict[str, Any] = {"second_seed": True, "savings": dict.fromkeys(BUDGETS_GB, 0.1)}
_QWEN_SEED: dict[str, Any] = {"second_seed": True, "savings": {max(BUDGETS_GB): 0.1}}
PICTURES = (
    _picture("hidream_o1", "hidream_o1_full", jobs.HIDREAM_O1, "hidream_o1_image_bf16", None, savings=_NO_MORE),
    _picture("z_image_turbo", "z_image_turbo", *_Z_IMAGE),
    _picture("z_image_cfg", "z_image_base", *_Z_IMAGE, savings=dict.fromkeys(BUDGETS_GB, 0.03)),
    _picture("klein_4b", "flux2_klein_distilled", *_KLEIN),
    _picture("klein_4b_cfg", "flux2_klein_base", *_KLEIN, savings=_NO_MORE),
    _picture("klein_kv_second_seed", "flux2_klein_kv", *_KLEIN_KV, **_KLEIN_SEED),
    _picture("qwen_image_21", "qwen_image_21", jobs.QWEN_IMAGE_21, *_QWEN_FILES),
    _picture("qwen_turbo_second_seed", "qwen_image_21_turbo", jobs.QWEN_IMAGE_21_EDIT, *_QWEN_FILES, **_QWEN_SEED),
    _picture("krea_2_turbo", "krea_2_turbo", jobs.KREA_2, *_KREA_FILES, savings=_NO_MORE),
    _picture("flux3_klein", "flux3_klein_distilled", *_FLUX3, savings=_NO_MORE),
    _picture("flux3_klein_bf16", "flux3_klein_distilled", *_FLUX3_BF16, savings=_NO_MORE),
    _picture("flux3_klein_cfg", "flux3_klein_base", *_FLUX3_BASE, savings=_NO_MORE),
    _picture("qwen_image_cfg", "qwen_image", *_QWEN_IMAGE, savings=_NO_MORE),
)
