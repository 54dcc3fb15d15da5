"""Whether a sampling job fits in memory on MLX and, if it does not, what would."""

from collections.abc import Sequence
from typing import Any

import torch

from ..checkpoints.memory import Plan, gigabytes, working_bytes
from ..errors import QwenBridgeError
from ..notices import notify
from . import budget, machine
from .family import Bridge, Entry, Options
from .guard import picture_size
from .mlx_module import MlxPatcher


def admit(
    patcher: MlxPatcher, bridge: Bridge, entries: Sequence[Entry], noise: torch.Tensor, options: dict[str, Any]
) -> int:
    """Make room for the job and return the bytes that it needs beside the weights, or refuse it.

    Where it fits only without the model's cache, the run's `options` are changed to turn that off.
    """
    module, patches, family = patcher.module, patcher.engine_patches(), bridge.family
    architecture, plan = module.checkpoint.architecture, module.plan
    width, height = picture_size(family, noise)
    weights, room = module.bytes_with(patches, plan), machine.memory_budget()
    thrifty = {**options, **bridge.without_cache()}

    def need(plan: Plan, options: Options, shrink: float = 1) -> int:
        target = round(width * height * shrink**2 / family.token_side**2)
        footprint = bridge.footprint(architecture, entries, target, options)
        return module.bytes_with(patches, plan) + working_bytes(architecture, plan, *footprint)

    if need(plan, thrifty) <= room < need(plan, options):
        faster = budget.fitting_setting(plan, lambda other: need(other, options)) or "Fewer references are faster."
        notify(f"There is no room to keep the work on prompt and references, so each step repeats it. {faster}")
        options.update(thrifty)
    if (needed := need(plan, options)) <= room:
        budget.make_room(needed, patcher.model)
        return needed - weights

    remedy = budget.fitting_setting(plan, lambda other: need(other, thrifty))
    shrink = next((n / 8 for n in range(7, 1, -1) if need(plan, thrifty, n / 8) <= room), None)
    if remedy is None and shrink is not None:
        size = " x ".join(str(max(32, int(side * shrink) // 32 * 32)) for side in (width, height))
        remedy = f"A picture of {size} fits."
    if remedy is None:
        least = module.bytes_with(patches, Plan("bfloat16", "4bit"))
        remedy = (
            f"With quantize set to 4bit in bfloat16 the weights take {gigabytes(least)}. Use that with fewer "
            "references or a lower resolution for them, a smaller picture or no LoRA, or use a smaller model."
        )
    raise QwenBridgeError(
        f"This job needs about {gigabytes(need(plan, thrifty))} ({gigabytes(weights)} of weights, the rest for "
        f"{width} x {height} and its prompts), and the machine has room for {gigabytes(room)}. {remedy}"
    )
