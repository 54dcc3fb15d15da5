"""The whole real-size pictures whose FLOPs are counted."""

import math
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from qwenbridge import PromptTokenizer
from qwenbridge.checkpoints.qwen import TextEncoder
from qwenbridge.families import IMAGE_PAD_ID, TURN_START_ID
from qwenbridge.models import all_recipes

from . import graph, jobs
from .jobs import Job

TERA = 1e12
PROMPT = jobs.prompt_of(116)  # about 128 tokens with any family's template
VISION_GRID = (1, 64, 64)  # patches of a 1024 x 1024 reference


@dataclass(frozen=True)
class Picture:
    name: str
    recipe: str
    job: Job
    encoder: TextEncoder | None
    saving: float = 0  # the share of the peer's FLOPs that ours must stay under them
    second_seed: bool = False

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
        if not (self.job.references and self.encoder and self.encoder.tower):
            return None
        return jobs.noise(math.prod(VISION_GRID), 1536), np.array([VISION_GRID])

    def ids(self, prompt: str) -> Any:
        image_tokens = [math.prod(VISION_GRID) // 4] if self.images else []
        return np.array(PromptTokenizer(self.job.family).encode(prompt, image_tokens=image_tokens).ids)

    def job_for(self, prompt: str) -> Job:
        use, ids = self.job.architecture.family.encoder, self.ids(prompt)
        if use and use.drops_system_turn:
            ids = ids[np.flatnonzero(ids == TURN_START_ID)[1] :]
        return replace(self.job, text_tokens=max(int((ids != IMAGE_PAD_ID).sum()), use.padded_length if use else 0))

    def total(self, first: list[mx.array], second: list[mx.array]) -> float:
        """TFLOP of all steps, given the outputs of the first two."""
        opening = graph.flops(first)
        return (opening + (self.steps - 1) * (graph.flops(first + second) - opening)) / TERA


PICTURES = (
    Picture("hidream_o1", "hidream_o1_full", jobs.HIDREAM_O1, None),
    Picture("z_image_turbo", "z_image_turbo", jobs.Z_IMAGE, jobs.QWEN3_4B),
    Picture("z_image_cfg", "z_image_base", jobs.Z_IMAGE, jobs.QWEN3_4B, saving=0.03),
    Picture("klein_4b", "flux2_klein_distilled", jobs.KLEIN_4B, jobs.QWEN3_4B),
    Picture("klein_4b_cfg", "flux2_klein_base", jobs.KLEIN_4B, jobs.QWEN3_4B),
    Picture("klein_kv_second_seed", "flux2_klein_kv", jobs.KLEIN_9B_KV_EDIT, jobs.QWEN3_8B, 0.1, second_seed=True),
    Picture("qwen_image_21", "qwen_image_21", jobs.QWEN_IMAGE_21, jobs.QWEN3_VL_8B),
    Picture("qwen_turbo_second_seed", "qwen_image_21_turbo", jobs.QWEN_IMAGE_21_EDIT, jobs.QWEN3_VL_8B, 0.1, True),
)
