"""Whether a sampling run fits the budget, and with which blocks streamed."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from ...checkpoints.memory import Plan, gigabytes, sampler_bytes, vision_bytes, waiting_bytes, working_bytes
from ...checkpoints.memory_plan import Job, Patched, Work
from ...errors import QwenBridgeError
from ...notices import notify, warn
from .. import machine, memory
from ..family import Bridge, Cond, Footprint, Options
from .patcher import MlxPatcher

_BROWNIAN = re.compile("dpmpp.*sde")


class Arrangement(NamedTuple):
    """How a run is made to fit. None of it changes the picture."""

    plan: Plan
    work: Work
    overrides: Options  # of the run's `transformer_options`
    together: int = 1  # how many passes go through each block before the next is read


@dataclass(eq=False)
class Run:
    """One model's part in a sampler's run."""

    patcher: MlxPatcher
    conds: list[Cond]
    shape: Sequence[int]  # of the batch of latents
    options: Options
    idle_conds: list[Cond] = field(default_factory=list)  # that the sampler is not expected to ask for
    sampler: str = ""  # the name of its function
    joins_prompts: bool = False  # of different lengths, into one forward
    is_second: bool = False  # the guider's own model is another
    falls_back: bool = False  # to bfloat16, from a precision that `auto` chose for speed
    arrangement: Arrangement = field(init=False)
    mlx_limit: int = field(init=False)

    def __post_init__(self) -> None:
        self.bridge: Bridge = self.patcher.model.diffusion_model.bridge
        self.job: Job = self.patcher.module.job_with(self.patcher.engine_patches())

    @property
    def plan(self) -> Plan:
        chosen = self.patcher.module.chosen_plan
        return replace(chosen, precision="bfloat16", falls_back=False) if self.falls_back else chosen

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[-1] * self.bridge.family.latent_scale, self.shape[-2] * self.bridge.family.latent_scale

    @property
    def need(self) -> int:
        """As it is arranged."""
        return self.job.need(self.arrangement.plan, self.arrangement.work)

    def note(self, cond: Cond) -> None:
        """A node such as Perp-Neg brings a conditioning that the guider lacks. It counts once it is asked for."""
        if not any(_is_same(cond, known) for known in (*self.conds, *self.idle_conds)):
            self.idle_conds.append(cond)

    def sampler_bytes(self) -> int:
        texts = [math.prod(cond["cross_attn"].shape[1:]) for cond in self.conds]
        padding = sum(max(texts) - text for text in texts) * self.joins_prompts
        cond_values = self.shape[0] * (sum(map(_values, self.conds)) + padding)
        return sampler_bytes(math.prod(self.shape), len(self.conds), cond_values, bool(_BROWNIAN.search(self.sampler)))

    @property
    def target(self) -> int:
        """The tokens of one picture."""
        return math.prod(self.size) // self.bridge.family.token_side**2

    def footprint(self, overrides: Options) -> Footprint:
        variants = [variant for cond in self.conds for variant in _variants(cond, self.shape[0])]
        options = {**self.options, **overrides}
        return self.bridge.footprint(self.job.checkpoint.architecture, variants, self.target, options)

    def work(self, plan: Plan, overrides: Options, together: int = 1) -> Work:
        checkpoint, batch = self.job.checkpoint, self.shape[0]
        denoiser, target, footprint = checkpoint.architecture, self.target, self.footprint(overrides)
        longest = target + max(map(sum, map(self.bridge.tokens, self.conds)), default=0)
        inputs = math.prod(self.shape[1:]) + max(map(_values, self.conds), default=0)
        passing = working_bytes(
            denoiser, plan, footprint.tokens, inputs, has_branches=self.job.patched.branch_values > 0
        )
        if footprint.patches:
            passing = max(passing, vision_bytes(checkpoint, plan, footprint.patches))
        # A model may keep one hidden state of each picture for that step's other passes.
        cached = (footprint.cached_values + batch * target * denoiser.width) * plan.activation_size
        waiting = (together - 1) * waiting_bytes(denoiser, plan, longest, inputs)
        return Work(passing, cached + waiting + self.sampler_bytes())

    def least_need(self, plan: Plan | None = None) -> int:
        plan = plan or self.plan
        return min(self.job.least_need(plan, self.work(plan, each)) for each in ({}, self.bridge.without_cache()))

    def arranged(self, budget: int) -> Arrangement | None:
        """Reading blocks again costs less than computing a prefix again, so the model's cache is the last to go."""
        for overrides in ({}, self.bridge.without_cache()):
            if (alone := self._fitting(budget, overrides, 1)) is None:
                continue
            passes = len(self.conds) * self.shape[0] if self.job.bytes_a_step(alone.plan) else 1
            groups = (math.ceil(passes / 2**halvings) for halvings in range((passes - 1).bit_length()))
            return next(filter(None, (self._fitting(budget, overrides, together) for together in groups)), alone)
        return None

    def _fitting(self, budget: int, overrides: Options, together: int) -> Arrangement | None:
        work = self.work(self.plan, overrides, together)
        plan = self.job.fitting(self.plan, work, budget)
        return None if plan is None else Arrangement(plan, work, overrides, together)


def admit(runs: Sequence[Run]) -> None:
    """Arrange the runs of all models that a sampler uses at once and make room for them, or refuse the job."""
    fallen = [run for run in runs if run.plan.falls_back and _fall_back_if_better(run, runs)]
    under_way = [run for run in fallen if run.patcher.module.run is run and run.patcher.module.engine_model is not None]
    least = [run.least_need() for run in runs]
    spare = machine.memory_budget() - sum(least)
    for run, its_least in zip(runs, least, strict=True):
        if (arrangement := run.arranged(its_least + spare)) is None:
            _refuse(run, sum(least) - its_least)
        run.arrangement = arrangement
        spare -= run.need - its_least
        if arrangement.overrides:
            warn(
                "There is no room to keep the work on prompt and references, so each step repeats it. "
                "Fewer references, or a lower resolution for them, are faster."
            )
        if run in fallen:
            notify("This job is too large for float16, so it runs in bfloat16.")
        run.patcher.follow(arrangement.plan)
        cached_values = run.footprint(arrangement.overrides).cached_values
        run.patcher.module.forget_results_over(cached_values * arrangement.plan.activation_size)
    memory.make_room(sum(run.need for run in runs), *(run.patcher.model for run in runs))
    for run in under_way:
        if run.patcher.module.engine_model is None:  # ComfyUI loads a model only before its first step
            run.patcher.module.load(run.patcher.engine_patches())
    for run in runs:
        run.mlx_limit = memory.mlx_limit(run.arrangement.work, sum(each.sampler_bytes() for each in runs))


def _fall_back_if_better(run: Run, runs: Sequence[Run]) -> bool:
    """Where the larger activations cost the job its place, its cache or more reading. Returns whether it has."""
    room = machine.memory_budget() - sum(other.least_need() for other in runs if other is not run)

    def sacrifices(each: Run) -> tuple[int, ...]:
        found = each.arranged(room)
        return (True,) if found is None else (False, bool(found.overrides), each.job.bytes_a_step(found.plan))

    as_it_is = sacrifices(run)
    run.falls_back = bool(as_it_is[0]) or as_it_is > sacrifices(replace(run, falls_back=True))
    return run.falls_back


def _is_same(one: Cond, other: Cond) -> bool:
    """Nodes that convert a conditioning at every step give it a new uuid each time."""
    has_same_tensors = all(one.get(key) is other.get(key) for key in ("cross_attn", "reference_latents"))
    return has_same_tensors or one.get("uuid") == other.get("uuid")


def _variants(cond: Cond, batch: int) -> Iterator[Cond]:
    """A conditioning may hold a batch of texts or of references. The model caches its work on each combination."""
    references: Sequence[Any] = cond.get("reference_latents") or []
    for index in range(min(batch, math.lcm(*map(len, (cond["cross_attn"], *references))))):
        yield cond | {"reference_latents": [each[index % len(each)][None] for each in references]}


def _values(cond: Cond) -> int:
    """How many numbers a conditioning gives the model for one picture."""
    return sum(math.prod(each.shape[1:]) for each in (cond["cross_attn"], *(cond.get("reference_latents") or [])))


def _refuse(run: Run, beside: int) -> NoReturn:
    """`beside` is the least that the sampler's other models need."""
    budget, (width, height), batch = machine.memory_budget(), run.size, run.shape[0]
    pictures = f"{batch} pictures of " * (batch > 1)
    others = f", {gigabytes(beside)} of it for the guider's other model," if beside else ""
    raise QwenBridgeError(
        f"Even with its blocks streamed, this job needs about {gigabytes(run.least_need() + beside)}{others} for "
        f"{pictures}{width} x {height} and its prompts, and the machine has room for {gigabytes(budget)}. "
        f"{_remedy(run, budget - beside)}"
    )


def _remedy(run: Run, room: int) -> str:
    if dense := run.job.patched.dense:
        plain = replace(run)
        plain.job = replace(run.job, patched=Patched())
        if plain.least_need() <= room:
            return (
                f"A DoRA, LoHa, diff or merge makes {len(dense)} of its tensors anew, such as {min(dense)}, and those "
                "cannot be streamed. Use a plain LoRA or LoKr, or a model file with the change merged in."
            )
    if _BROWNIAN.search(run.sampler) and replace(run, sampler="").least_need() <= room:
        return "With a sampler that is no DPM++ SDE one, such as euler, it fits."
    batch, family = run.shape[0], run.bridge.family
    for fewer in (batch >> halvings for halvings in range(1, batch.bit_length())):
        if replace(run, shape=family.latent_shape(fewer, *run.size)).least_need() <= room:
            return f"A batch of {fewer} fits."
    if setting := memory.setting_that_fits(
        run.plan, lambda plan: run.least_need(plan) + machine.memory_budget() - room
    ):
        return setting
    for eighths in range(7, 1, -1):
        width, height = (max(32, side * eighths // 8 // 32 * 32) for side in run.size)
        if replace(run, shape=family.latent_shape(1, width, height)).least_need() <= room:
            return f"{'A' if batch == 1 else 'A single'} picture of {width} x {height} fits."
    return "Use fewer references or a lower resolution for them, a shorter prompt, or a smaller model."
