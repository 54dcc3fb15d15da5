"""Fitting MLX models into the machine's memory: the bits to load at, and which other models must leave."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch

from ..checkpoints import Checkpoint
from ..checkpoints.memory import QUANTIZE_BITS, Plan, gigabytes, weight_bytes
from ..errors import IN_THE_LOADER, QwenBridgeError
from ..notices import notify
from . import machine

PRECISIONS = ("auto", "bfloat16", "float16", "float32")
QUANTIZE_CHOICES = ("auto", *QUANTIZE_BITS)


def checked_settings(quantize: str, precision: str) -> None:
    for name, value, choices in (("quantize", quantize, QUANTIZE_CHOICES), ("precision", precision, PRECISIONS)):
        if value not in choices:
            raise QwenBridgeError(f"{name} is {value!r}. Choose one of: {', '.join(choices)}.")


def mlx_precision(precision: str) -> str:
    return "bfloat16" if precision == "auto" else precision


def choose_plan(
    checkpoint: Checkpoint[Any], quantize: str, precision: str, reserve: int, names: Iterable[str] | None = None
) -> Plan:
    """Settle `auto` and say what was chosen. `names` are the tensors to hold, by default the resident ones."""
    names = None if names is None else list(names)
    plan = Plan(mlx_precision(precision), "none" if quantize == "auto" else quantize)
    remark = ""
    if quantize == "auto":
        budget = machine.memory_budget()
        plans = [replace(plan, quantize=choice) for choice in QUANTIZE_BITS]
        fitting = [each for each in plans if weight_bytes(checkpoint, each, names) + reserve <= budget]
        plan = fitting[0] if fitting else plans[-1]
        room = f"{gigabytes(budget)}, of which {gigabytes(reserve)} is kept for the work"
        if not fitting:
            remark = f" Even that is tight in {room}."
        elif plan.quantize != "none":
            remark = f" quantize=auto chose this to fit in {room}."
    narrowed = [
        stored for name, parts in checkpoint.tensors.items() for stored in parts if plan.narrowed_bits(name, stored)
    ]
    if any(not stored.format.is_dense for stored in narrowed):
        remark += " The file is already quantised, so it loses precision a second time."
    form = f"quantised to {plan.quantize}" if narrowed else f"as stored ({', '.join(checkpoint.formats())})"
    size = gigabytes(weight_bytes(checkpoint, plan, names))
    notify(f"{checkpoint.name}: {form}, computed in {plan.precision}, {size}.{remark}")
    return plan


def fitting_setting(plan: Plan, need: Callable[[Plan], int]) -> str | None:
    """The loader's setting with the most bits under which `need` fits, in words."""
    budget = machine.memory_budget()
    for precision in dict.fromkeys((plan.precision, "bfloat16")):
        for quantize in QUANTIZE_BITS:
            if (size := need(Plan(precision, quantize))) <= budget:
                also = "" if precision == plan.precision else f" and precision to {precision}"
                return f"Set quantize to {quantize}{also} {IN_THE_LOADER}, which needs {gigabytes(size)}."
    return None


def make_room(needed: int, keep: torch.nn.Module | None = None) -> None:
    """Unload other models, least recently used first, until `needed` bytes fit in the budget beside the rest.

    ComfyUI goes by the system's free memory, which is more than Metal advises, and on the CPU it evicts nothing.
    """
    loaded = comfy.model_management.current_loaded_models
    others = [entry for entry in loaded if entry.model is not None and entry.model.model is not keep]
    room = machine.memory_budget() - needed
    while others and sum(entry.model_loaded_memory() for entry in others) > room:
        leaving = others.pop()
        comfy.model_management.free_memory(1e30, leaving.device, [entry for entry in loaded if entry is not leaving])
