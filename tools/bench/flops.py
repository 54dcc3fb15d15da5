"""FLOPs of a whole real-size picture, from the prompt to the latent, counted with nothing run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from qwenbridge import PromptTokenizer
from qwenbridge.checkpoints.memory import Plan, weight_bytes
from qwenbridge.checkpoints.qwen import TextEncoder
from qwenbridge.encoders.positions import text_positions
from qwenbridge.engine import text_encoder
from qwenbridge.families import IMAGE_PAD_ID, TURN_START_ID
from qwenbridge.sampling.recipes import RECIPES

from . import graph, jobs, synthetic
from .host import Setting
from .jobs import Job
from .measure import GIGA
from .rows import Row, row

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
        return RECIPES[self.recipe].steps

    @property
    def prompts(self) -> list[str]:
        """Those that the denoiser reads."""
        return [PROMPT, ""] if RECIPES[self.recipe].cfg > 1 else [PROMPT]

    @property
    def images(self) -> tuple[Any, Any] | None:
        """The vision tower's input."""
        if not (self.job.references and self.encoder and self.encoder.tower):
            return None
        return jobs.noise(np.prod(VISION_GRID), 1536), np.array([VISION_GRID])

    def ids(self, prompt: str) -> Any:
        image_tokens = [np.prod(VISION_GRID) // 4] if self.images else []
        return np.array(PromptTokenizer(self.job.family).encode(prompt, image_tokens=image_tokens).ids)

    def job_for(self, prompt: str) -> Job:
        use, ids = self.job.architecture.family.encoder, self.ids(prompt)
        if use and use.drops_system_turn:
            ids = ids[np.flatnonzero(ids == TURN_START_ID)[1] :]
        return replace(self.job, text_rows=max(int((ids != IMAGE_PAD_ID).sum()), use.padded_length if use else 0))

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


def rows(setting: Setting) -> list[Row]:
    with graph.unfused():
        return [_compared(setting, picture) for picture in PICTURES]


def _compared(setting: Setting, picture: Picture) -> Row:
    from . import flops_of_peers

    weights = synthetic.lazy_weights(picture.job.architecture, setting.folder / "denoiser.safetensors")
    model = picture.job.model(weights)

    def step(sigma: float, seed: int) -> list[mx.array]:
        return [picture.job_for(prompt).step(model, sigma, seed) for prompt in picture.prompts]

    figures = {}
    if picture.second_seed:  # ComfyUI keeps the conditioning, and the engine what it made of it
        earlier = step(1, seed=0)
        model.memo.end_run(room=3 * GIGA)
        ours = picture.total(earlier + step(1, seed=1), step(0.5, seed=1)) - graph.flops(earlier) / TERA
    else:
        encodes = list(_encodes(setting, picture))
        ours = picture.total(step(1, seed=0), step(0.5, seed=0)) + sum(encodes)
        if encodes and len(picture.prompts) == 1:
            figures["of_which_unused_negative_tflop"] = encodes[1]
    peer, theirs = flops_of_peers.count(picture)
    return row(
        f"flops.{picture.name}",
        f"{picture.saving:.0%} fewer than {peer}" if picture.saving else f"no more than {peer}",
        ours <= (1 - picture.saving) * theirs,
        steps=picture.steps,
        ours_tflop=ours,
        **figures,
        **{f"{peer}_tflop": theirs},
        ratio=ours / theirs,
        denoiser_bfloat16_gb=weight_bytes(weights.checkpoint, Plan()) / GIGA,
    )


def _encodes(setting: Setting, picture: Picture) -> Iterator[float]:
    """TFLOP for the prompt and the negative. The Encode node makes both, since it cannot know the sampler's cfg."""
    use = picture.job.architecture.family.encoder
    if picture.encoder is None or use is None:
        return
    model = text_encoder.Model(synthetic.lazy_weights(picture.encoder, setting.folder / "encoder.safetensors"))
    for ids in map(picture.ids, (PROMPT, "")):
        states = model(ids, text_positions(ids), picture.encoder.layer_numbers(use.layers), use.padded_length)
        yield graph.flops([states]) / TERA
