"""The bytes that all kernels but matrix products and attention would move on Metal in a real-size step."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from qwenbridge.checkpoints.architecture import HEAD_WIDTH

from . import jobs, kernels, synthetic
from .host import Setting
from .jobs import Job
from .measure import GIGA
from .rows import Row, row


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
JOBS = {job.family: job for job in (jobs.HIDREAM_O1, jobs.Z_IMAGE, jobs.KLEIN_4B, jobs.QWEN_IMAGE_21)}
SHARE_OF_MFLUX = {"z_image": 0.7, "flux2_klein": 0.7, "qwen_image_21": 1}


def rows(setting: Setting) -> list[Row]:
    from . import traffic_of_mflux

    found = []
    for family, job in JOBS.items():
        counts = {case: ours(job, case, setting.folder).total() for case in CASES}
        for case, count in counts.items():
            figures = {"ours_gb": count / GIGA, "floor_gb": floor(job) / GIGA}
            if case != "bf16":
                ratio, most = count / counts["bf16"], CASES[case].over_bfloat16
                target = f"at most {most} times our bf16"
                found.append(row(f"traffic.{family}.{case}", target, ratio <= most, **figures, ratio=ratio))
            if (theirs := traffic_of_mflux.count(job, case)) is not None:
                ratio, most = count / theirs.total(), 1 if case == "float16" else SHARE_OF_MFLUX[family]
                figures |= {"mflux_gb": theirs.total() / GIGA, "ratio": ratio}
                found.append(
                    row(f"traffic.{family}.{case}.mflux", f"at most {most} of mflux", ratio <= most, **figures)
                )
            elif case == "bf16":
                found.append(row(f"traffic.{family}.{case}", "", True, **figures))
    return found


def ours(job: Job, case: str, folder: Path) -> Counter[str]:
    """By kernel, in a step after the first."""
    blocks, precision, _ = CASES[case]
    job.model_class  # noqa: B018  (imported first, so that its compiled functions are found)
    with kernels.as_on_metal():
        model = job.model(synthetic.lazy_weights(job.architecture, folder / "hollow.safetensors", blocks, precision))
        first, second = (job.step(model, sigma, seed) for seed, sigma in enumerate((1, 0.5)))
        return kernels.traffic(kernels.kernels_of([second], after=[first]))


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
    if job.family == "z_image":
        return int(model.depth * block(joint) + model.refiner_depth * block(picture))
    return int(model.depth * block(picture))  # the prompt is a prefix, which no later step computes
