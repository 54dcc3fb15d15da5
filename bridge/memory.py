"""The memory policy of `checkpoints/memory_plan.py`, applied to this machine.

Sampling, encoding or generation that cannot fit is refused before it starts, because Metal aborts all of ComfyUI when
memory runs out. A VAE only tells ComfyUI what it needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import host
from ..checkpoints.memory import Plan, decoding_bytes, encoding_bytes, gigabytes, working_bytes
from ..checkpoints.memory_plan import Job, fitting_plan, plan_memory
from ..errors import IN_THE_LOADER, QwenBridgeError
from ..notices import notify, warn
from . import machine
from .family import Bridge, Cond, Options
from .on_mlx.module import MlxModule
from .on_mlx.patcher import MlxPatcher


def choose_plan(job: Job, quantize: str, precision: str) -> Plan:
    """Decide what `auto` means on this machine, and say so."""
    budget = machine.memory_budget()
    plan = plan_memory(job, quantize, precision, budget)
    checkpoint, size = job.checkpoint, gigabytes(job.weight_bytes(plan))
    if job.may_stream:
        form = "as stored" if plan.quantize == "none" else f"at most {plan.quantize}"
        stay = "read layer by layer for each prompt" if plan.streamed else "kept in memory while there is room"
        notify(f"{checkpoint.name}: {form}, computed in {plan.precision}, {size}, {stay}.")
        return plan

    remark, room = "", f"{gigabytes(budget)}, of which {gigabytes(job.reserve)} is kept for the work"
    if quantize == "auto" and job.need(plan) > budget:
        remark = f" Even that is tight in {room}."
    elif quantize == "auto" and plan.quantize != "none":
        remark = f" quantize=auto chose this to fit in {room}."
    narrowed = [
        stored for name, parts in checkpoint.tensors.items() for stored in parts if plan.narrowed_bits(name, stored)
    ]
    if any(not stored.format.is_dense for stored in narrowed):
        remark += " The file is already quantised, so it loses precision a second time."
    form = f"quantised to {plan.quantize}" if narrowed else f"as stored ({', '.join(checkpoint.formats())})"
    notify(f"{checkpoint.name}: {form}, computed in {plan.precision}, {size}.{remark}")
    return plan


def admit_sampling(
    patcher: MlxPatcher, bridge: Bridge, conds: Sequence[Cond], size: tuple[int, int], options: dict[str, Any]
) -> int:
    """Make room for a picture of this size and return the bytes that it needs beside the weights, or refuse it.

    Where it fits only without the model's cache, the run's `options` are changed to turn that off.
    """
    module, patches, (width, height) = patcher.module, patcher.engine_patches(), size
    architecture, plan = module.checkpoint.architecture, module.plan
    weights, room = module.bytes_with(patches, plan), machine.memory_budget()
    uncached = {**options, **bridge.without_cache()}

    def need(plan: Plan, options: Options, shrink: float = 1) -> int:
        target = round(width * height * shrink**2 / bridge.family.token_side**2)
        footprint = bridge.footprint(architecture, conds, target, options)
        work = working_bytes(architecture, plan, *footprint) + decoding_bytes(module.checkpoint, plan)
        return module.bytes_with(patches, plan) + work

    if need(plan, uncached) <= room < need(plan, options):
        faster = _fitting_setting(plan, lambda other: need(other, options)) or "Fewer references are faster."
        warn(f"There is no room to keep the work on prompt and references, so each step repeats it. {faster}")
        options.update(uncached)
    if (needed := need(plan, options)) <= room:
        make_room(needed, patcher.model)
        return needed - weights

    remedy = _fitting_setting(plan, lambda other: need(other, uncached))
    shrink = next((eighths / 8 for eighths in range(7, 1, -1) if need(plan, uncached, eighths / 8) <= room), None)
    if remedy is None and shrink is not None:
        smaller = " x ".join(str(max(32, int(side * shrink) // 32 * 32)) for side in size)
        remedy = f"A picture of {smaller} fits."
    if remedy is None:
        least = module.bytes_with(patches, Plan("bfloat16", "4bit"))
        remedy = (
            f"With quantize set to 4bit in bfloat16 the weights take {gigabytes(least)}. Use that with fewer "
            "references or a lower resolution for them, a smaller picture or no LoRA, or use a smaller model."
        )
    raise QwenBridgeError(
        f"This job needs about {gigabytes(need(plan, uncached))} ({gigabytes(weights)} of weights, the rest for "
        f"{width} x {height} and its prompts), and the machine has room for {gigabytes(room)}. {remedy}"
    )


def admit_encoding(encoder: MlxModule, tokens: int, patches: int) -> None:
    """Make room for a prompt whose images come to so many `patches`, or refuse it."""
    work = encoding_bytes(encoder.checkpoint, encoder.plan, tokens, patches)
    need, room = encoder.bytes_with(encoder.patches, encoder.plan) + work, machine.memory_budget()
    if need > room:
        remedy = "Use fewer references or a lower resolution for them" if patches else "Shorten the prompt"
        raise QwenBridgeError(
            f"Encoding {tokens:,} tokens needs about {gigabytes(need)}, and the machine has room for "
            f"{gigabytes(room)}. {remedy}."
        )
    make_room(need, encoder)


def admit_generation(encoder: MlxModule, quantize: str, tokens: int) -> Plan:
    """Make room for every layer at once, as each new token passes through them all, and say how to hold them."""
    job, plan = Job.generation(encoder.checkpoint), encoder.plan
    cache_values = job.checkpoint.architecture.decoder.cache_values(tokens)

    def need(plan: Plan) -> int:
        return job.weight_bytes(plan) + decoding_bytes(job.checkpoint, plan) + cache_values * plan.activation_size

    least = need(replace(plan, quantize="4bit") if plan.streamed and quantize == "auto" else plan)
    if least > (room := machine.memory_budget()):
        remedy = _fitting_setting(plan, need) or "Ask for fewer tokens, or use a smaller chat model."
        raise QwenBridgeError(
            f"Generating with {job.checkpoint.name} needs {gigabytes(least)}, and there is room for "
            f"{gigabytes(room)}. {remedy}"
        )
    if plan.streamed:
        plan = choose_plan(job, quantize, plan.precision)
    make_room(job.need(plan), encoder)
    return plan


def end_run(module: MlxModule) -> None:
    """Keep what the model has cached if there is room for that, and hand all scratch memory back."""
    from ..engine.runtime import release_cache

    if (model := module.engine_model) is not None:
        held = module.bytes_with(module.patches, module.plan)
        model.memo.end_run(module.job.room_for_caches(held, machine.memory_budget()))
    release_cache()


def make_room(needed: int, keep: torch.nn.Module | None = None) -> None:
    """Unload other models, least recently used first, until `needed` bytes fit in the budget beside the rest.

    ComfyUI goes by the system's free memory, which is more than Metal advises, and on the CPU it evicts nothing.
    """
    others = [loaded for loaded in host.loaded_models() if loaded.model is not keep]
    room = machine.memory_budget() - needed
    while others and sum(loaded.nbytes for loaded in others) > room:
        others.pop().unload()


def _fitting_setting(plan: Plan, need: Callable[[Plan], int]) -> str | None:
    if (fitting := fitting_plan(plan.precision, need, machine.memory_budget())) is None:
        return None
    also = "" if fitting.precision == plan.precision else f" and precision to {fitting.precision}"
    return f"Set quantize to {fitting.quantize}{also} {IN_THE_LOADER}, which needs {gigabytes(need(fitting))}."
