"""What a sampling run cost: seconds a step, and on MLX the most memory that it held."""

from time import perf_counter
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ..checkpoints.memory import gigabytes
from ..notices import notify
from .machine import Engine


def report_cost(model: ModelPatcher, engine: Engine) -> None:
    """Have the next run on this patcher end with a notice. Loading the weights counts for memory but not for time."""
    if is_mlx := engine.name == "mlx":
        from ..engine import runtime

        runtime.reset_peak_memory()

    def timed(executor: WrapperExecutor, guider: Any, sigmas: torch.Tensor, *args: Any) -> Any:
        start = perf_counter()
        result = executor(guider, sigmas, *args)
        result.sum().item()  # waits for a GPU to finish
        seconds = perf_counter() - start
        peak = f" MLX's peak memory: {gigabytes(runtime.peak_memory())}." if is_mlx else ""
        notify(f"{seconds / (len(sigmas) - 1):.2f} s a step, {seconds:.1f} s in all.{peak}")
        return result

    model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, __name__, timed)
