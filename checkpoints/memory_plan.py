"""The memory policy: from a checkpoint, a job and a budget to what is kept, quantised and streamed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .architecture import Denoiser
from .checkpoint import Checkpoint
from .memory import QUANTIZE_BITS, Plan, weight_bytes
from .qwen import TextEncoder

PRECISIONS = ("auto", "bfloat16", "float16", "float32")
QUANTIZE_CHOICES = ("auto", *QUANTIZE_BITS)

# An encoder runs once a prompt, so it may hold only this share of the budget. The rest is for the denoiser.
ENCODER_SHARE = 1 / 4
# Bytes beside the weights during generation: about 10,000 tokens' keys and values in Qwen3-4B and -8B.
GENERATION_RESERVE = 1_500_000_000


@dataclass(frozen=True)
class Job:
    """What a checkpoint is loaded for."""

    checkpoint: Checkpoint[Any]
    names: tuple[str, ...]  # the tensors that it uses again and again
    reserve: int = 0  # bytes for the work
    may_stream: bool = False  # it passes through the weights only once, so it can read each as it goes

    @classmethod
    def sampling(cls, checkpoint: Checkpoint[Denoiser]) -> "Job":
        denoiser = checkpoint.architecture
        return cls(checkpoint, tuple(filter(denoiser.is_resident, checkpoint.tensors)), denoiser.family.reserve_bytes)

    @classmethod
    def encoding(cls, checkpoint: Checkpoint[TextEncoder], layers: tuple[int, ...]) -> "Job":
        depth = max(checkpoint.architecture.layer_numbers(layers))
        used = tuple(f"model.layers.{index}." for index in range(depth))
        return cls(checkpoint, tuple(name for name in checkpoint.tensors if name.startswith(used)), may_stream=True)

    @classmethod
    def generation(cls, checkpoint: Checkpoint[TextEncoder]) -> "Job":
        names = tuple(name for name in checkpoint.tensors if not name.startswith("model.visual."))
        return cls(checkpoint, names, GENERATION_RESERVE)

    def weight_bytes(self, plan: Plan) -> int:
        return weight_bytes(self.checkpoint, plan, self.names)

    def need(self, plan: Plan) -> int:
        return self.weight_bytes(plan) + self.reserve

    def room_for_caches(self, held: int, budget: int) -> float:
        """Bytes of cached results that may stay until the next run, beside `held` bytes of weights.

        After sampling the VAE comes next, and takes about as much as a step does.
        """
        return ENCODER_SHARE * budget if self.may_stream else budget - held - self.reserve


def mlx_precision(precision: str) -> str:
    return "bfloat16" if precision == "auto" else precision


def plan_memory(job: Job, quantize: str, precision: str, budget: int) -> Plan:
    """`quantize` and `precision` are the loader's, and may be `auto`."""
    stored = Plan(mlx_precision(precision))
    asked = stored if quantize == "auto" else replace(stored, quantize=quantize)
    if job.may_stream:
        # Judged before quantising: whoever asks for fewer bits is short of memory, and gains nothing if more stays.
        return replace(asked, streamed=job.weight_bytes(stored) > ENCODER_SHARE * budget)
    if quantize != "auto":
        return asked
    plans = [replace(stored, quantize=choice) for choice in QUANTIZE_BITS]
    return next((plan for plan in plans if job.need(plan) <= budget), plans[-1])


def fitting_plan(precision: str, need: Callable[[Plan], int], budget: int) -> Plan | None:
    """The settings with the most bits under which `need` fits: in `precision` if any do, else in bfloat16."""
    plans = (Plan(each, quantize) for each in dict.fromkeys((precision, "bfloat16")) for quantize in QUANTIZE_BITS)
    return next((plan for plan in plans if need(plan) <= budget), None)
