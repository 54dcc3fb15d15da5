"""Whether a sampling run fits the budget, and with which blocks streamed."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from ...checkpoints.memory import Plan, gigabytes, sampler_bytes, vision_bytes, waiting_bytes, working_bytes
from ...checkpoints.memory_plan import Job, Patched, Work, room_to_keep
from ...errors import QwenBridgeError
from ...notices import notify, warn
from .. import machine, memory
from ..family import Bridge, Cond, Footprint, Options
from ..nag import nag_settings
from .control import ControlWeights, RunControl
from .patcher import MlxPatcher

_BROWNIAN = re.compile("dpmpp.*sde")
# Further arrays of the model's width for each token. A ControlNet holds its states, a skip, the stack's input and one
# block's keys and values. Guidance joins queries, keys and values anew, has two results, and blends them in float32.
_CONTROL_ARRAYS, _GUIDANCE_ARRAYS = 5, 14
_HINT_COPIES = 4


class Arrangement(NamedTuple):
    """How a run is made to fit. None of it changes the picture."""

    plan: Plan
    work: Work
    overrides: Options  # of the run's `transformer_options`
    together: int = 1  # how many passes go through each block before the next is read
    controls: tuple[tuple[ControlWeights, Plan], ...] = ()  # what they need is part of `work`

    def bytes_a_step(self, job: Job) -> int:
        """That are read from the disk. `job` is the denoiser's."""
        on_disk = [(job, self.plan), *((each.job, plan) for each, plan in self.controls if not each.held_by_torch)]
        return sum(each.bytes_a_step(plan) for each, plan in on_disk)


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
    controls: list[RunControl] = field(default_factory=list)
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

    @property
    def control_weights(self) -> list[ControlWeights]:
        """Two nodes may apply the same."""
        return list(dict.fromkeys(control.weights for control in self.controls))

    @property
    def patchers(self) -> list[MlxPatcher]:
        return [self.patcher, *(each.patcher for each in self.control_weights)]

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
        denoiser, options = self.job.checkpoint.architecture, {**self.options, **overrides}
        own = self.bridge.footprint(denoiser, variants, self.target, options)
        controls = (control.weights.job.checkpoint.architecture for control in self.controls)
        share = sum(control.depth / denoiser.depth for control in controls if control.reads_the_prompt)
        return own._replace(cached_values=math.ceil(own.cached_values * (1 + share)))

    def work(self, plan: Plan, overrides: Options, together: int = 1) -> Work:
        checkpoint, batch = self.job.checkpoint, self.shape[0]
        denoiser, target, footprint = checkpoint.architecture, self.target, self.footprint(overrides)
        longest = target + max(map(sum, map(self.bridge.tokens, self.conds)), default=0)
        inputs = math.prod(self.shape[1:]) + max(map(_values, self.conds), default=0)
        is_guided = bool(nag_settings(self.options))
        negative = is_guided * max((self.bridge.tokens(cond)[0] for cond in self.conds), default=0)
        longest, row = longest + negative, denoiser.width * plan.activation_size
        passing = is_guided * _GUIDANCE_ARRAYS * longest * row + working_bytes(
            denoiser, plan, footprint.tokens + negative, inputs * (1 + is_guided), self.job.patched.branch_values > 0
        )
        if footprint.patches:
            passing = max(passing, vision_bytes(checkpoint, plan, footprint.patches))
        # A model may keep one hidden state of each picture for that step's other passes.
        cached = (footprint.cached_values + batch * target * denoiser.width) * plan.activation_size
        waiting = (together - 1) * waiting_bytes(denoiser, plan, longest, inputs)
        steering = together * len(self.controls) * _CONTROL_ARRAYS * longest * row
        hints = sum(_HINT_COPIES * control.hints.nbytes for control in self.controls)
        return Work(passing, cached + waiting + steering + hints + self.sampler_bytes())

    def least_need(self, plan: Plan | None = None) -> int:
        plan = plan or self.plan
        own = min(self.job.least_need(plan, self.work(plan, each)) for each in ({}, self.bridge.without_cache()))
        return own + sum(each.need(each.smallest(plan)) for each in self.control_weights)

    def arranged(self, budget: int) -> Arrangement | None:
        """Reading blocks again costs less than computing a prefix again, so the model's cache is the last to go."""
        for overrides in ({}, self.bridge.without_cache()):
            if (alone := self._fitting(budget, overrides, 1)) is None:
                continue
            passes = len(self.conds) * self.shape[0] if alone.bytes_a_step(self.job) else 1
            groups = (math.ceil(passes / 2**halvings) for halvings in range((passes - 1).bit_length()))
            return next(filter(None, (self._fitting(budget, overrides, together) for together in groups)), alone)
        return None

    def _fitting(self, budget: int, overrides: Options, together: int) -> Arrangement | None:
        """ControlNets keep their blocks first. Each model that streams needs buffers, so it is best that one does."""
        work, controls = self.work(self.plan, overrides, together), []
        least = {each: each.need(each.smallest(self.plan)) for each in self.control_weights}
        spare = room_to_keep(budget) - self.job.least_need(self.plan, work) - sum(least.values()) if least else 0
        for weights, its_least in least.items():
            controls.append((weights, its_plan := weights.fitting(self.plan, its_least + spare)))
            spare -= weights.need(its_plan) - its_least
            work = work._replace(lasting=work.lasting + weights.need(its_plan))
        plan = self.job.fitting(self.plan, work, budget)
        return None if plan is None else Arrangement(plan, work, overrides, together, tuple(controls))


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
        for weights, plan in arrangement.controls:
            weights.patcher.follow(plan)
        cached_values = run.footprint(arrangement.overrides).cached_values
        run.patcher.module.forget_results_over(cached_values * arrangement.plan.activation_size)
    in_use = (patcher.model for run in runs for patcher in run.patchers)
    memory.make_room(sum(run.need for run in runs), *in_use)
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
        return (True,) if found is None else (False, bool(found.overrides), found.bytes_a_step(each.job))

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
    if any(each.held_by_torch for each in run.control_weights):
        streamed = [replace(each, weights=replace(each.weights, held_by_torch=False)) for each in run.controls]
        if replace(run, controls=streamed).least_need() <= room:
            return "Load Model Patch holds the whole ControlNet. With QwenBridge ControlNet Loader, it fits."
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
            has_references = any(cond.get("reference_latents") for cond in run.conds)
            other = " For a larger one, use fewer references or a lower resolution for them." * has_references
            return f"{'A' if batch == 1 else 'A single'} picture of {width} x {height} fits.{other}"
    return "Use fewer references or a lower resolution for them, a shorter prompt, or a smaller model."
