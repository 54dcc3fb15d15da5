"""The bytes that all kernels but matrix products and attention would move on Metal in a real-size step."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from qwenbridge.checkpoints.architecture import HEAD_WIDTH
from qwenbridge.checkpoints.formats import COMFYUI_FORMATS, GGUF_FORMATS
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.engine.memo import arrays_in
from qwenbridge.engine.runtime import Runtime
from qwenbridge.selfcheck.seeded import written
from qwenbridge.selfcheck.seeded_formats import matrix_tensors

from . import jobs, kernels, synthetic
from .graph import placeholder
from .host import Setting
from .jobs import Job
from .kernels import Kernel
from .measure import GIGA
from .rows import Row, figures_row, row


class Case(NamedTuple):
    blocks: str  # the type of the blocks' matrices in the file
    precision: str
    over_bfloat16: float  # the most that it may move, in units of our bf16 step


CASES = {
    "bf16": Case("BF16", "bfloat16", 1),
    "int8": Case("I8", "bfloat16", 1.3),
    "fp8": Case("F8_E4M3", "bfloat16", 1.3),
    "float16": Case("BF16", "float16", 2.2),
}
JOBS = {
    job.family: job
    for job in (
        jobs.HIDREAM_O1,
        jobs.Z_IMAGE,
        jobs.KLEIN_4B,
        jobs.QWEN_IMAGE_21,
        jobs.KREA_2,
        jobs.FLUX3_KLEIN,
        jobs.QWEN_IMAGE,
    )
}
SHARE_OF_MFLUX = {family: 1.0 for family in JOBS if family != "hidream_o1"} | {"z_image": 0.7, "flux2_klein": 0.7}


def rows(setting: Setting) -> list[Row]:
    from . import traffic_of_mflux

    found = []
    for family, job in JOBS.items():
        counts = {case: ours(job, case, setting.folder).total() for case in CASES}
        for case, count in counts.items():
            name, ratio, most = f"traffic.{family}.{case}", count / counts["bf16"], CASES[case].over_bfloat16
            if case == "bf16":
                found.append(figures_row(name, ours_gb=count / GIGA, floor_gb=floor(job) / GIGA))
            else:
                target = f"at most {most} times our bf16"
                found.append(row(name, target, ratio <= most, ours_gb=count / GIGA, ratio=ratio))
            if (theirs := traffic_of_mflux.count(job, case)) is not None:
                ratio, most = count / theirs.total(), SHARE_OF_MFLUX[family]
                target = f"at most {most} of mflux's"
                found.append(row(f"{name}.mflux", target, ratio <= most, mflux_gb=theirs.total() / GIGA, ratio=ratio))
        # Rotating an input is a product, and counts among the FLOPs. But only a rotated file has it.
        rotations = (each.nbytes for each in later_step(job, "int8", setting.folder) if each.name == "rotation")
        found.append(figures_row(f"traffic.{family}.int8.rotations", ours_gb=sum(rotations) / GIGA))
    for form in ("asym_w4a8_int8", "Q6_K"):
        decoded, converted = (of_a_token(form, setting.folder, widens) / GIGA for widens in (False, True))
        found.append(figures_row(f"traffic.token.{form}", decoded_each_time_gb=decoded, converted_once_gb=converted))
    return found


def later_step(job: Job, case: str, folder: Path) -> list[Kernel]:
    """Those of a step after the first."""
    blocks, precision, _ = CASES[case]
    build = job.model_class  # imported first, so that its compiled functions are found
    with kernels.as_on_metal():
        model = build(synthetic.lazy_weights(job.architecture, folder / "hollow.safetensors", blocks, precision))
        first, second = (job.step(model, sigma, seed) for seed, sigma in enumerate((1, 0.5)))
        return kernels.kernels_of([second], after=[first])


def ours(job: Job, case: str, folder: Path) -> Counter[str]:
    return kernels.traffic(later_step(job, case, folder))


def of_a_token(form: str, folder: Path, widens: bool) -> int:
    """All bytes, weights too, that one generated token moves in the products of Qwen3-8B's layers in this format."""
    decoder = jobs.QWEN3_8B.decoder
    shapes = Counter(
        shape for name, shape in jobs.QWEN3_8B.shapes().items() if ".layers.0." in name and len(shape) == 2
    )
    number_format, total = (COMFYUI_FORMATS | GGUF_FORMATS)[form], 0
    for (outputs, inputs), count in shapes.items():
        tensors = {f"layer.{end}": each for end, each in matrix_tensors(number_format, outputs, inputs).items()}
        described = {} if number_format.is_plain else {"layer": {"format": form}}
        checkpoint = written(tensors, ["layer.weight"], folder, described=described)
        plan = Plan(widened=frozenset({"layer.weight"} if widens else ()))
        with kernels.as_on_metal():
            layer = synthetic.Placeholders(checkpoint, plan, Runtime(plan.precision, poll=None)).linear("layer")
            product = layer(placeholder((1, inputs)))
            launched = kernels.kernels_of([product], after=list(arrays_in(layer.matrices)))
        total += decoder.depth * count * sum(kernel.nbytes for kernel in launched)
    return total


def floor(job: Job) -> int:
    """If one kernel did all that lies between two products, in 16 bits. MLX has no such kernels.

    For each token of a block: queries and keys are read and written; SwiGLU reads two vectors and writes one; and
    each residual sum reads two and writes itself and its norm.
    """
    model: Any = getattr(job.architecture, "decoder", job.architecture)
    picture = (job.side // job.architecture.family.token_side) ** 2
    keys = getattr(model, "key_heads", model.width // HEAD_WIDTH) * HEAD_WIDTH

    def block(tokens: int, sums: int = 2) -> int:
        return int(2 * tokens * (2 * (model.width + keys) + 3 * model.mlp_width + 4 * sums * model.width))

    joint = picture + job.text_tokens
    if job.family == "flux2_klein":
        return int(model.double_depth * block(joint) + model.single_depth * block(joint, sums=1))
    if job.family == "flux3_klein":
        return int((model.early_depth + model.joint_depth) * block(joint, sums=1))
    if job.family == "krea_2":  # its attention has a gate, which reads two vectors and writes one
        return int(model.depth * (block(joint) + 2 * joint * 3 * model.width))
    if job.family == "qwen_image":  # GELU reads one vector fewer than SwiGLU
        return int(model.depth * (block(joint) - 2 * joint * model.mlp_width))
    if job.family == "z_image":
        return int(model.depth * block(joint) + model.refiner_depth * block(picture))
    return int(model.depth * block(picture))  # the prompt is a prefix, which no later step computes
