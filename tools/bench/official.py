"""The official files as made-up ones of the same shapes and number formats, and what the loader decides for them."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from qwenbridge.checkpoints.architecture import Architecture, Denoiser
from qwenbridge.checkpoints.memory_plan import Job, plan_memory, usual_work
from qwenbridge.checkpoints.qwen import QWEN3_THETA, Decoder, TextEncoder
from qwenbridge.families import FAMILIES
from qwenbridge.models import open_checkpoint

from . import jobs, synthetic

# By a Mac's memory, about the budget in GB that Metal advises.
BUDGETS = {8: 5.3, 16: 11.5, 24: 17.2, 32: 22.9}


class OfficialFile(NamedTuple):
    name: str
    family: str
    architecture: Architecture
    blocks: str = "BF16"  # the type of its blocks' matrices

    def write(self, folder: Path) -> Path:
        """It takes no disk space, and reads as zeros."""
        return synthetic.write(self.architecture, folder / f"{self.name}.safetensors", blocks=self.blocks, hollow=True)


_QWEN3_8B = TextEncoder(Decoder(theta=QWEN3_THETA))
FILES = {
    file.name: file
    for file in (
        OfficialFile("hidream_o1_image_bf16", "hidream_o1", jobs.HIDREAM_O1.architecture),
        OfficialFile("hidream_o1_image_dev_fp8_scaled", "hidream_o1", jobs.HIDREAM_O1.architecture, "F8_E4M3"),
        OfficialFile("z_image_turbo_bf16", "z_image", jobs.Z_IMAGE.architecture),
        OfficialFile("z_image_turbo_int8_convrot", "z_image", jobs.Z_IMAGE.architecture, "I8"),
        OfficialFile("flux-2-klein-4b", "flux2_klein", jobs.KLEIN_4B.architecture),
        OfficialFile("flux-2-klein-4b-fp8", "flux2_klein", jobs.KLEIN_4B.architecture, "F8_E4M3"),
        OfficialFile("flux-2-klein-9b", "flux2_klein", jobs.KLEIN_9B.architecture),
        OfficialFile("flux-2-klein-9b-fp8", "flux2_klein", jobs.KLEIN_9B.architecture, "F8_E4M3"),
        OfficialFile("qwen_image_2.1_bf16", "qwen_image_21", jobs.QWEN_IMAGE_21.architecture),
        OfficialFile("qwen_image_2.1_int8_convrot", "qwen_image_21", jobs.QWEN_IMAGE_21.architecture, "I8"),
        OfficialFile("krea2_raw_bf16", "krea_2", jobs.KREA_2.architecture),
        OfficialFile("krea2_turbo_fp8_scaled", "krea_2", jobs.KREA_2.architecture, "F8_E4M3"),
        OfficialFile("krea2_turbo_int8_convrot", "krea_2", jobs.KREA_2.architecture, "I8"),
        OfficialFile("flux3-image-klein-bf16", "flux3_klein", jobs.FLUX3_KLEIN.architecture),
        OfficialFile("flux3-image-klein-int8-convrot", "flux3_klein", jobs.FLUX3_KLEIN.architecture, "I8"),
        OfficialFile("flux3-image-klein-base-int8-convrot", "flux3_klein", jobs.FLUX3_KLEIN_BASE.architecture, "I8"),
        OfficialFile("qwen_image_2512_fp8_e4m3fn", "qwen_image", jobs.QWEN_IMAGE.architecture, "F8_E4M3"),
        OfficialFile("qwen_image_edit_2511_int8_convrot", "qwen_image", jobs.QWEN_IMAGE.architecture, "I8"),
        OfficialFile("qwen_image_edit_2511_bf16", "qwen_image", jobs.QWEN_IMAGE.architecture),
        OfficialFile("qwen_2.5_vl_7b_fp8_scaled", "qwen_image", jobs.QWEN25_VL_7B, "F8_E4M3"),
        OfficialFile("qwen_3_4b", "z_image", jobs.QWEN3_4B),
        OfficialFile("qwen_3_8b", "flux2_klein", _QWEN3_8B),
        OfficialFile("qwen_3_8b_fp8mixed", "flux2_klein", _QWEN3_8B, "F8_E4M3"),
        OfficialFile("qwen3vl_4b_fp8_scaled", "krea_2", jobs.QWEN3_VL_4B, "F8_E4M3"),
        OfficialFile("qwen3vl_4b_int8_convrot", "flux3_klein", jobs.QWEN3_VL_4B, "I8"),
        OfficialFile("qwen3vl_8b_bf16", "qwen_image_21", jobs.QWEN3_VL_8B),
        OfficialFile("qwen3vl_8b_int8_convrot", "qwen_image_21", jobs.QWEN3_VL_8B, "I8"),
    )
}


def table(folder: Path) -> str:
    """The one in docs/models.md."""
    lines = [["File", *(f"{memory} GB Mac, budget {budget}" for memory, budget in BUDGETS.items())]]
    for file in FILES.values():
        checkpoint: Any = open_checkpoint(file.write(folder))
        use = FAMILIES[file.family].encoder
        is_denoiser = isinstance(checkpoint.architecture, Denoiser)
        job = Job.sampling(checkpoint) if is_denoiser or use is None else Job.encoding(checkpoint, use.layers)
        lines.append([f"`{file.name}`", *(_outcome(job, budget) for budget in BUDGETS.values())])
    header, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])


def _outcome(job: Job, budget: float) -> str:
    plan = plan_memory(job, "auto", "auto", int(budget * 1e9), partial(usual_work, job.checkpoint.architecture))
    kept, streamed = job.weight_bytes(plan) / 1e9, job.streamed_bytes(plan) / 1e9
    if not plan.streamed:
        return f"{kept:.1f} kept" + ("" if plan.quantize == "none" else f", at {plan.quantize[0]} bits")
    return f"{kept:.1f} kept, {streamed:.1f} streamed" if job.repeats else f"{streamed:.1f} streamed"
