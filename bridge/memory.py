"""The memory policy of `checkpoints/memory_plan.py`, applied to this machine. Sampling is in `on_mlx/admission.py`.

What cannot fit even with every block streamed is refused before it starts, because a Mac that runs out of memory
swaps for minutes before Metal gives up.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from .. import host
from ..checkpoints.architecture import Denoiser
from ..checkpoints.memory import QUANTIZE_BITS, Plan, encoding_bytes, generation_cache_bytes, gigabytes
from ..checkpoints.memory_plan import Job, Work, fitting_setting, plan_memory, room_to_keep, usual_work
from ..errors import IN_THE_LOADER, QwenBridgeError
from ..notices import notify, warn
from . import machine
from .on_mlx.module import MlxModule, module_of


def choose_plan(job: Job, quantize: str, precision: str) -> Plan:
    """Decide what `auto` means on this machine for a picture of the usual size, and say so."""
    work = partial(usual_work, job.checkpoint.architecture)
    plan = plan_memory(job, quantize, precision, machine.memory_budget(), work, machine.fastest_plan())
    _announce(job, plan, quantize)
    if precision == "auto" and job.repeats and machine.fastest_plan().precision == "float16":
        lack = f"{machine.chip()} has no hardware for bfloat16"
        notify(
            f"precision=auto chose float16, because {lack}. A job that is too large for it runs in bfloat16."
            if plan.falls_back
            else f"{lack}, but precision=auto chose it, because float16 needs more memory than there is to spare."
        )
    return plan


def _announce(job: Job, plan: Plan, quantize: str) -> None:
    budget, checkpoint = machine.memory_budget(), job.checkpoint
    as_stored = f"as stored ({', '.join(checkpoint.formats())})"
    if not job.repeats:
        form = as_stored if plan.quantize == "none" else f"at most {plan.quantize}"
        size = gigabytes(job.weight_bytes(replace(plan, streamed=frozenset())))
        stay = "read layer by layer for each prompt" if plan.streamed else "kept in memory while there is room"
        notify(f"{checkpoint.name}: {form}, computed in {plan.precision}, {size}, {stay}.")
        return

    narrowed = [
        stored for name, parts in checkpoint.tensors.items() for stored in parts if plan.narrowed_bits(name, stored)
    ]
    form = f"quantised to {plan.quantize}" if narrowed else as_stored
    held = kept_and_streamed(job, plan)
    if plan.streamed and isinstance(checkpoint.architecture, Denoiser):  # each run chooses its own blocks
        held += " for a picture of {} x {}".format(*checkpoint.architecture.family.trained_sizes[0])
    remarks = [f"{checkpoint.name}: {form}, computed in {plan.precision}, {held}."]
    if quantize == "auto" and narrowed:
        remarks.append(f"quantize=auto chose this to fit in {gigabytes(budget)}.")
    if any(not stored.format.is_dense for stored in narrowed):
        remarks.append("The file is already quantised, so it loses precision a second time.")
    if plan.streamed:
        remarks.append("Streaming changes the speed, and not the result.")
    notify(" ".join(remarks))


def kept_and_streamed(job: Job, plan: Plan) -> str:
    kept = gigabytes(job.weight_bytes(plan))
    streamed = f"{gigabytes(job.streamed_bytes(plan))} streamed from the disk"
    return f"{kept} kept in memory and {streamed}" if plan.streamed else f"{kept}, all kept in memory"


def against_streaming(job: Job, plan: Plan, work: Work) -> str:
    """The setting or the command that would leave nothing to read at each step, or else less."""
    narrower = [replace(plan, quantize=choice, streamed=frozenset()) for choice in QUANTIZE_BITS]
    room = room_to_keep(machine.memory_budget())
    whole = next((each for each in narrower if job.need(each, work) <= room), None)
    narrowest = narrower[-1]
    if whole is None and job.weight_bytes(narrowest) == job.weight_bytes(narrower[0]):
        return "A faster disk or a smaller model would help."
    command = f'qwenbridge quantize "{job.checkpoint.path}" --bits {QUANTIZE_BITS[(whole or narrowest).quantize]}'
    if whole is None:
        return f"For a file with less to read, at some cost in detail, run: {command}"
    setting = f"To keep it all in memory, set quantize to {whole.quantize} {IN_THE_LOADER}"
    return f"{setting}." if whole.quantize == "none" else f"{setting}, or make such a file with: {command}"


def admit_encoding(encoder: MlxModule, tokens: int, patches: int) -> int:
    """Make room for a prompt whose images come to so many `patches`, or refuse it. Returns MLX's limit."""
    job, room = encoder.job_with(encoder.patches), machine.memory_budget()
    plan, passing = encoder.chosen_plan, encoding_bytes(job.checkpoint, encoder.plan, tokens, patches)
    # Generating text leaves the layers in memory that come after those of encoding.
    later = sum(size for block, size in encoder.resident.block_bytes().items() if block not in job.blocks)
    if job.need(plan, work := Work(passing, later)) > room:
        plan, work = job.all_streamed(plan), Work(passing)
    if job.need(plan, work) > room:
        remedy = "Use fewer references or a lower resolution for them" if patches else "Shorten the prompt"
        raise QwenBridgeError(
            f"Encoding {tokens:,} tokens needs about {gigabytes(job.need(plan, work))}, and the machine has "
            f"room for {gigabytes(room)}. {remedy}."
        )
    encoder.resident.follow(plan)
    encoder.forget_results_over(work.passing if patches else room - job.need(plan, work))
    make_room(job.need(plan, work) + (0 if patches else encoder.engine_model.memo.nbytes), encoder)
    return mlx_limit(work)


def admit_generation(
    encoder: MlxModule, quantize: str, prompt: int, patches: int, reply: int
) -> tuple[Job, Plan] | None:
    """Make room for a prompt and a reply of so many tokens. Each new token passes through every layer.

    Returns how to hold a model for that, or None if the encoder holds its layers as it is.
    """
    job = replace(Job.generation(encoder.checkpoint), patched=encoder.patches.added)
    plan, room = encoder.chosen_plan, machine.memory_budget()

    def work(plan: Plan) -> Work:
        cache = generation_cache_bytes(job.checkpoint.architecture.decoder, plan, prompt + reply)
        return Work(encoding_bytes(job.checkpoint, plan, prompt, patches), cache)

    if (least := job.least_need(plan, work(plan))) > room:
        remedy = setting_that_fits(plan, lambda other: job.least_need(other, work(other)))
        raise QwenBridgeError(
            f"Generating with {job.checkpoint.name} needs {gigabytes(least)}, and there is room for "
            f"{gigabytes(room)}. {remedy or 'Ask for fewer tokens, or use a smaller chat model.'}"
        )
    is_held = not plan.streamed and job.need(plan, work(plan)) <= room
    if not is_held:
        plan = plan_memory(job, quantize, plan.precision, room, work, machine.fastest_plan())
        _announce(job, plan, quantize)
    plan = _widened_if_it_fits(job, plan, work(plan))
    is_held &= not plan.widened
    encoder.resident.follow(plan if is_held else job.all_streamed(encoder.chosen_plan))
    if plan.streamed:
        warn(f"Each new token reads from the disk, which is slow. {against_streaming(job, plan, work(plan))}")
    encoder.forget_results_over(room - job.need(plan, work(plan)))
    make_room(job.need(plan, work(plan)) + encoder.engine_model.memo.nbytes, encoder)
    return None if is_held else (job, plan)


def _widened_if_it_fits(job: Job, plan: Plan, work: Work) -> Plan:
    """Decoding a matrix moves some fifty times its bytes, which a prompt pays once and a reply for each token."""
    if not (names := job.decoded(plan)) or plan.streamed:
        return plan
    widened, room = replace(plan, widened=names), machine.memory_budget()
    formats = ", ".join(sorted({piece.format.name for name in names for piece in job.checkpoint.tensors[name]}))
    if job.need(widened, work) <= room:
        size = gigabytes(job.weight_bytes(widened))
        notify(
            f"For generating, the layers in {formats} are converted once, with no loss. The model then takes {size}."
        )
        return widened
    warn(
        f"Each new token decodes the layers in {formats} again, which is slow. Converting them once needs "
        f"{gigabytes(job.need(widened, work))}, and there is room for {gigabytes(room)}. For speed, use the model's "
        f"bf16 or int8 file, and set quantize to 4bit {IN_THE_LOADER}."
    )
    return plan


def end_run(module: MlxModule) -> float:
    """Keep what the model has cached if there is room for that, and hand all scratch memory back.

    Returns the seconds for which the run has waited for the disk.
    """
    from ..engine.runtime import release_cache

    waited, job = module.resident.end_run(), module.job_with(module.patches)
    if (model := module.engine_model) is not None:
        model.memo.end_run(job.room_for_caches(job.weight_bytes(module.plan), machine.memory_budget()))
    release_cache()
    return waited


def make_room(needed: int, *keep: torch.nn.Module) -> None:
    """Take from other models, least recently used first, until `needed` bytes fit in the budget beside the rest.

    A model on MLX gives up only as many blocks as it must. ComfyUI goes by the system's free memory, which is more
    than Metal advises, and on the CPU it evicts nothing.
    """
    others = [loaded for loaded in host.loaded_models() if loaded.model not in keep]
    excess = sum(loaded.nbytes for loaded in others) + needed - machine.memory_budget()
    while others and excess > 0:
        loaded = others.pop()
        if (module := module_of(loaded.model)) is not None and module.resident.shed(excess):
            return
        loaded.unload()
        excess -= loaded.nbytes


def mlx_limit(work: Work, outside_mlx: int = 0) -> int:
    """From how many bytes on MLX should wait for its queued operations and reuse its buffers, to stay in the budget."""
    on_torch = sum(loaded.nbytes for loaded in host.loaded_models() if module_of(loaded.model) is None)
    return max(machine.memory_budget() - on_torch - outside_mlx - work.passing // 2, 0)


def setting_that_fits(plan: Plan, need: Callable[[Plan], int]) -> str | None:
    if (fitting := fitting_setting(plan, need, machine.memory_budget())) is None:
        return None
    also = "" if fitting.precision == plan.precision else f" and precision to {fitting.precision}"
    return f"Set quantize to {fitting.quantize}{also} {IN_THE_LOADER}, which needs {gigabytes(need(fitting))}."
