"""The released models' dimensions, and the inputs that the engine is measured on."""

from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from qwenbridge.checkpoints.architecture import Denoiser
from qwenbridge.checkpoints.qwen import QWEN3_THETA, Decoder, TextEncoder, Tower
from qwenbridge.checkpoints.qwen25 import Qwen25Encoder
from qwenbridge.encoders.positions import patch_positions, text_positions
from qwenbridge.engine.step import Floats, Step, TokenPrompt
from qwenbridge.engine.weights import Weights
from qwenbridge.families import TIMESTEP_ID
from qwenbridge.models import denoiser_class
from qwenbridge.models.flux2_klein.tensors import Flux2Klein
from qwenbridge.models.flux3_klein.tensors import Flux3Klein
from qwenbridge.models.hidream_o1.tensors import HiDreamO1
from qwenbridge.models.krea_2.tensors import Krea2
from qwenbridge.models.qwen_image.tensors import QwenImage
from qwenbridge.models.qwen_image_21.tensors import QwenImage21
from qwenbridge.models.z_image.tensors import ZImage

QWEN3_4B = TextEncoder(Decoder(width=2560, mlp_width=9728, theta=QWEN3_THETA))
QWEN3_8B = TextEncoder(Decoder(theta=QWEN3_THETA))
QWEN3_VL_4B = TextEncoder(Decoder(2560, 9728), Tower(1024, 4096, depth=24, deepstack_blocks=(5, 11, 17)))
QWEN3_VL_8B = TextEncoder(tower=Tower(), has_head=True)
QWEN25_VL_7B = Qwen25Encoder(has_head=True)


def with_depth(encoder: TextEncoder, depth: int) -> TextEncoder:
    return replace(encoder, decoder=replace(encoder.decoder, depth=depth))


def prompt_of(tokens: int, word: str = "cat") -> str:
    """Text of so many tokens, before any template."""
    return " ".join([word] * tokens)


def noise(*shape: int, seed: int = 0) -> Floats:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


@dataclass(frozen=True)
class Job:
    """A square picture. References have the picture's size."""

    architecture: Denoiser
    side: int = 1024
    text_tokens: int = 128
    references: int = 0
    caches_references: bool = False  # klein's KV variant
    schedule: tuple[float, ...] = (1, 0.5, 0)  # it has the two sigmas at which steps are counted

    @property
    def family(self) -> str:
        return self.architecture.family.name

    @property
    def model_class(self) -> Any:
        return denoiser_class(self.architecture.family)

    def model(self, weights: Weights) -> Any:
        return self.model_class(weights)

    def latent(self, seed: int = 0) -> Floats:
        family = self.architecture.family
        return noise(family.latent_channels, *[self.side // family.latent_scale] * 2, seed=seed)

    def text(self) -> Floats:
        return noise(self.text_tokens, self.architecture.text_width)

    def inputs(self, seed: int = 0) -> Step[Any]:
        references = tuple(self.latent(seed=1000 + number) for number in range(1, self.references + 1))
        family = self.architecture.family
        text: Any = self.text()
        if family.encoder is None:
            ids, grid = [*range(self.text_tokens - 1), TIMESTEP_ID], (self.side // family.token_side,) * 2
            positions = [text_positions(ids), patch_positions([grid] * (1 + self.references))]
            text = TokenPrompt(np.array(ids), np.concatenate(positions))
        step = Step(
            self.latent(seed), 0.5, text, references, next_sigma=0.25, clean_references=True, schedule=self.schedule
        )
        return replace(step, slots=(1,) * self.references, isolates_references=self.caches_references)

    def step(self, model: Any, sigma: float = 0.5, seed: int = 0) -> mx.array:
        velocity: mx.array = model(replace(self.inputs(seed), sigma=sigma))
        return velocity


HIDREAM_O1 = Job(HiDreamO1(), side=2048, text_tokens=64)
Z_IMAGE = Job(ZImage())
KLEIN_4B = Job(Flux2Klein(), text_tokens=512)
KLEIN_9B = Job(Flux2Klein(4096, 12288, double_depth=8, single_depth=24, text_width=12288), text_tokens=512)
KLEIN_9B_KV_EDIT = replace(KLEIN_9B, references=1, caches_references=True)
QWEN_IMAGE_21 = Job(QwenImage21())
QWEN_IMAGE_21_EDIT = replace(QWEN_IMAGE_21, references=1)
KREA_2 = Job(Krea2())
FLUX3_KLEIN = Job(Flux3Klein(), text_tokens=160)
FLUX3_KLEIN_BASE = replace(FLUX3_KLEIN, architecture=Flux3Klein(is_flow_map=False))
QWEN_IMAGE = Job(QwenImage())

# For a CPU: the real widths, few blocks and 256 image tokens.
SHALLOW = {
    "z_image": Job(ZImage(depth=2, refiner_depth=1), side=256, text_tokens=32),
    "flux2_klein": Job(Flux2Klein(double_depth=1, single_depth=2), side=256, text_tokens=512),
    "qwen_image_21": Job(QwenImage21(depth=2), side=256, text_tokens=32),
}
REAL = {job.family: job for job in (Z_IMAGE, KLEIN_4B, QWEN_IMAGE_21)}
