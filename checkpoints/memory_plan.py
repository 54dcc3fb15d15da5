"""The memory policy: from a checkpoint, a job and a budget to what is kept, quantised and streamed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from .architecture import Denoiser, by_block, is_block_matrix, is_large_modulation
from .checkpoint import Checkpoint
from .memory import (
    QUANTIZE_BITS,
    Plan,
    conversion_bytes,
    decoding_bytes,
    is_used_as_read,
    sampler_bytes,
    stored_bytes,
    weight_bytes,
    working_bytes,
)
from .qwen import TextEncoder

PRECISIONS = ("auto", "bfloat16", "float16", "float32")
QUANTIZE_CHOICES = ("auto", *QUANTIZE_BITS)

# An encoder runs once a prompt, so it may hold only this share of the budget. The rest is for the denoiser.
ENCODER_SHARE = 1 / 4
USUAL_TEXT_TOKENS = 512
_USUAL = Plan()
_PROCESS_BYTES = 300_000_000  # that a run adds beside its arrays: the tokenizer, libraries, and their workspaces


class Work(NamedTuple):
    """Bytes that a run needs beside the weights."""

    passing: int = 0  # while a block computes
    lasting: int = 0  # from its start to its end


class Patched(NamedTuple):
    """What LoRAs and other patches add."""

    dense: frozenset[str] = frozenset()  # tensors that are made anew, unquantised
    branch_values: int = 0


class _Sizes(NamedTuple):
    fixed: int  # what is never streamed
    kept: dict[str, int]  # of each block in memory
    stored: dict[str, int]  # of each block in the file
    copied: dict[str, int]  # of each block in memory, without what stays where it was read
    converting: int  # for a moment, between the file's form of a tensor and that in memory
    decoding: int  # for a moment, in a product


@dataclass(frozen=True)
class Job:
    """What a checkpoint is loaded for."""

    checkpoint: Checkpoint[Any]
    names: tuple[str, ...]  # the tensors that it uses again and again
    reserve: int = 0  # bytes that `quantize=auto` leaves for the work
    repeats: bool = True  # it passes through the weights many times for one result, as for each step or token
    patched: Patched = field(default_factory=Patched)

    @classmethod
    def sampling(cls, checkpoint: Checkpoint[Denoiser]) -> "Job":
        denoiser = checkpoint.architecture
        return cls(checkpoint, tuple(filter(denoiser.is_resident, checkpoint.tensors)), denoiser.family.reserve_bytes)

    @classmethod
    def encoding(cls, checkpoint: Checkpoint[TextEncoder], layers: tuple[int, ...]) -> "Job":
        depth = max(checkpoint.architecture.layer_numbers(layers))
        used = tuple(f"model.layers.{index}." for index in range(depth))
        return cls(checkpoint, tuple(name for name in checkpoint.tensors if name.startswith(used)), repeats=False)

    @classmethod
    def generation(cls, checkpoint: Checkpoint[TextEncoder]) -> "Job":
        return cls(checkpoint, tuple(name for name in checkpoint.tensors if not name.startswith("model.visual.")))

    @cached_property
    def blocks(self) -> dict[str, list[str]]:
        """The tensors of each, in the order in which they run."""
        return by_block(self.names)

    @cached_property
    def cycle(self) -> list[str]:
        """The blocks that run at every step, or for every token."""
        once = self.checkpoint.architecture.prompt_stacks
        return [block for block in self.blocks if self.repeats and not block.startswith(once)]

    def weight_bytes(self, plan: Plan) -> int:
        """Of those that stay in memory."""
        sizes = self._sizes(plan)
        return sizes.fixed + sum(size for block, size in sizes.kept.items() if block not in plan.streamed)

    def streamed_bytes(self, plan: Plan) -> int:
        """What one pass through all blocks reads from the disk."""
        return sum(size for block, size in self._sizes(plan).stored.items() if block in plan.streamed)

    def bytes_a_step(self, plan: Plan) -> int:
        """What each step, or each token, reads from the disk."""
        return self.streamed_bytes(replace(plan, streamed=plan.streamed.intersection(self.cycle)))

    def decoded(self, plan: Plan) -> frozenset[str]:
        """The matrices that are decoded again for each product. A table that is no head is only read by rows."""
        is_multiplied = {"model.embed_tokens.weight": "lm_head.weight" not in self.checkpoint.tensors}
        return frozenset(
            name
            for name in set(self.names) - self.patched.dense
            for piece in self.checkpoint.tensors[name]
            if len(piece.shape) == 2 and is_multiplied.get(name, True) and plan.decodes(name, piece)
        )

    def need(self, plan: Plan, work: Work) -> int:
        """One streamed block is in use while the next is read. Converting happens between blocks, not during one."""
        sizes = self._sizes(plan)
        streamed = plan.streamed & sizes.kept.keys()
        buffers = 2 * max((sizes.stored[block] for block in streamed), default=0)
        converted = max((sizes.copied[block] for block in streamed), default=0)
        passing = max(work.passing + sizes.decoding, sizes.converting)
        return self.weight_bytes(plan) + buffers + converted + work.lasting + passing

    def plans(self, plan: Plan) -> Iterator[Plan]:
        """`plan` with ever more blocks streamed: first those that run once a prompt, then the others, spread evenly.

        A block that stays then computes while the next is read. The choice is fixed for a run: in a cycle, dropping
        the least recently used block would always drop the one that is needed next.
        """
        once, count = frozenset(self.blocks) - {*self.cycle}, len(self.cycle)
        yield replace(plan, streamed=frozenset())
        for number in range(count + 1):
            spread = {self.cycle[(2 * index + 1) * count // (2 * number)] for index in range(number)}
            yield replace(plan, streamed=once | spread)

    def all_streamed(self, plan: Plan) -> Plan:
        """With an encoder's later layers too, which a node may ask for."""
        resident = filter(self.checkpoint.architecture.is_resident, self.checkpoint.tensors)
        return replace(plan, streamed=frozenset(by_block(resident)))

    def fitting(self, plan: Plan, work: Work, budget: int) -> Plan | None:
        """`plan` with as many blocks kept as leave the process its share. None if it is too much even with none."""
        room = max(room_to_keep(budget), min(self.least_need(plan, work), budget))
        return next((each for each in self.plans(plan) if self.need(each, work) <= room), None)

    def smallest(self, plan: Plan, work: Work) -> Plan:
        return min(self.plans(plan), key=lambda each: self.need(each, work))

    def least_need(self, plan: Plan, work: Work) -> int:
        return self.need(self.smallest(plan, work), work)

    def room_for_caches(self, held: int, budget: int) -> float:
        """Bytes of cached results that may stay until the next run, beside `held` bytes of weights.

        After sampling the VAE comes next, and takes about as much as a step does.
        """
        return budget - held - self.reserve if self.repeats else ENCODER_SHARE * budget

    @cached_property
    def _counts(self) -> dict[Plan, _Sizes]:
        return {}

    def _sizes(self, plan: Plan) -> _Sizes:
        plan, checkpoint, dense = replace(plan, streamed=frozenset()), self.checkpoint, self.patched.dense
        if plan not in self._counts:
            # Making a layer anew is too much work for every step, so such a layer stays even if its block does not.
            staying = dense if self.repeats else frozenset()
            blocks = {block: [each for each in names if each not in staying] for block, names in self.blocks.items()}
            others = set(self.names).difference(*blocks.values())

            def is_copied(name: str) -> bool:
                return name in dense or not is_used_as_read(checkpoint, plan, name)

            def read_and_used(name: str) -> int:
                return weight_bytes(checkpoint, plan, [name], dense) + conversion_bytes(checkpoint, plan, [name], dense)

            decoding, modulations = decoding_bytes(checkpoint, plan), filter(is_large_modulation, checkpoint.tensors)
            modulating = max((read_and_used(name) + decoding for name in modulations), default=0)
            self._counts[plan] = _Sizes(
                weight_bytes(checkpoint, plan, others, dense) + self.patched.branch_values * plan.activation_size,
                {block: weight_bytes(checkpoint, plan, names, dense) for block, names in blocks.items()},
                {block: stored_bytes(checkpoint, names) for block, names in self.blocks.items()},
                {
                    block: weight_bytes(checkpoint, plan, filter(is_copied, names), dense)
                    for block, names in blocks.items()
                },
                max(conversion_bytes(checkpoint, plan, self.names, dense), modulating),
                decoding,
            )
        return self._counts[plan]


def room_to_keep(budget: int) -> int:
    """How far to fill the budget by choice. A job that needs more even with every block streamed may have it all."""
    return budget - min(_PROCESS_BYTES, budget // 16)


def usual_work(denoiser: Denoiser, plan: Plan) -> Work:
    """For one picture of the family's usual size, from a prompt alone."""
    family = denoiser.family
    width, height = family.trained_sizes[0]
    cached = (denoiser.cached_values(USUAL_TEXT_TOKENS, 0) + denoiser.schedule_values) * plan.activation_size
    tokens = width * height // family.token_side**2 + USUAL_TEXT_TOKENS
    latent = family.latent_channels * width * height // family.latent_scale**2
    inputs = latent + USUAL_TEXT_TOKENS * denoiser.text_width
    return Work(working_bytes(denoiser, plan, tokens, inputs), cached + sampler_bytes(latent, 1, inputs))


def plan_memory(
    job: Job, quantize: str, precision: str, budget: int, work: Callable[[Plan], Work], fastest: Plan = _USUAL
) -> Plan:
    """`quantize` and `precision` are the loader's, and may be `auto`. Where nothing fits it gives the smallest plan.

    `fastest` is how the machine likes to compute. Its precision is taken for `auto` where that costs no bits and
    no more reading. An encoder runs too briefly to gain by it.
    """
    if precision != "auto":
        return _plan_in(job, quantize, replace(fastest, precision=precision), budget, work)
    usual = _plan_in(job, quantize, replace(fastest, precision=_USUAL.precision), budget, work)
    if fastest.precision == usual.precision or not job.repeats:
        return usual
    fast = _plan_in(job, quantize, fastest, budget, work)
    is_as_good = fast.quantize == usual.quantize and job.bytes_a_step(fast) <= job.bytes_a_step(usual)
    return replace(fast, falls_back=True) if is_as_good and job.need(fast, work(fast)) <= budget else usual


def _plan_in(job: Job, quantize: str, stored: Plan, budget: int, work: Callable[[Plan], Work]) -> Plan:
    plan = stored if quantize == "auto" else replace(stored, quantize=quantize)
    if not job.repeats:
        # Judged before quantising: whoever asks for fewer bits is short of memory, and gains nothing if more stays.
        return job.all_streamed(plan) if job.weight_bytes(stored) > ENCODER_SHARE * budget else plan

    def fits_whole(whole: Plan) -> bool:
        return job.weight_bytes(whole) + job.reserve <= budget and job.need(whole, work(whole)) <= room_to_keep(budget)

    narrowed = replace(stored, quantize="8bit")
    if quantize == "auto" and not fits_whole(stored) and _is_unquantised(job.checkpoint) and fits_whole(narrowed):
        plan = narrowed
    return job.fitting(plan, work(plan), budget) or job.smallest(plan, work(plan))


def _is_unquantised(checkpoint: Checkpoint[Any]) -> bool:
    pieces = ((name, piece) for name, pieces in checkpoint.tensors.items() for piece in pieces)
    return all(piece.format.is_dense for name, piece in pieces if is_block_matrix(name, piece.shape))


def fitting_setting(plan: Plan, need: Callable[[Plan], int], budget: int) -> Plan | None:
    """The settings with the most bits under which `need` fits: in the plan's precision if any do, else in bfloat16."""
    precisions = dict.fromkeys((plan.precision, _USUAL.precision))
    plans = (replace(plan, precision=each, quantize=quantize) for each in precisions for quantize in QUANTIZE_BITS)
    return next((each for each in plans if need(each) <= budget), None)
