"""MLX's memory with files of the real sizes, on a machine with little of it."""

import comfy.model_management
import mlx.core as mx
import torch

from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.loading.loaders import load
from qwenbridge.models import open_checkpoint
from qwenbridge.models.qwen_image_21_vae.tensors import QwenImage21Vae

from . import gguf_files, jobs, measure, pipeline, synthetic
from .host import Setting, side_by_side
from .rows import Row, row, spread

SPARE_GB = 1
QWEN_LIMIT_GB = 8.5
HEADER_LIMIT_SECONDS = 0.5


def rows(setting: Setting) -> list[Row]:
    path = synthetic.write(jobs.Z_IMAGE.architecture, setting.model_file("diffusion_models", "z_image"))
    quantised = [("loading.z_image", path.name, bits) for bits in ("8bit", "4bit")]
    measured = side_by_side(setting, ("loading.qwen_image_21",), *quantised, ("loading.z_image_gguf",))
    return [*measured, gguf_header(setting)]


def gguf_header(setting: Setting) -> Row:
    path = gguf_files.write_q4_k_m(jobs.QWEN3_4B, setting.model_file("text_encoders", "qwen3").with_suffix(".gguf"))
    seconds = spread([measure.seconds(lambda: open_checkpoint(path)) for _ in range(9)])
    target = f"under {HEADER_LIMIT_SECONDS} s"
    return row("loading.gguf_encoder_header", target, seconds["median"] < HEADER_LIMIT_SECONDS, seconds=seconds)


def z_image_gguf(setting: Setting) -> Row:
    path = setting.model_file("diffusion_models", "z_image").with_suffix(".gguf")
    model = load(gguf_files.write_q4_k_m(jobs.Z_IMAGE.architecture, path).name, engine="mlx").model
    before = measure.process_peak()
    peak = measure.mlx_peak(lambda: comfy.model_management.load_models_gpu([model]))
    weights, growth = mx.get_active_memory() / measure.GIGA, measure.process_peak() - before
    figures = {"peak_gb": peak, "process_growth_gb": growth, "weights_gb": weights}
    figures |= {"counted_gb": model.model_size() / measure.GIGA, "file_gb": path.stat().st_size / measure.GIGA}
    target = f"at most the weights and {SPARE_GB} GB"
    return row("loading.z_image_q4_k_m", target, max(peak, growth) <= weights + SPARE_GB, **figures)


def z_image(setting: Setting, name: str, bits: str) -> Row:
    model = load(name, engine="mlx", quantize=bits).model
    peak = measure.mlx_peak(lambda: comfy.model_management.load_models_gpu([model]))
    weights = mx.get_active_memory() / measure.GIGA
    target = f"at most the weights and {SPARE_GB} GB"
    return row(f"loading.z_image_{bits}", target, peak <= weights + SPARE_GB, peak_gb=peak, weights_gb=weights)


@torch.inference_mode()
def qwen_image_21(setting: Setting) -> Row:
    """A picture and then a second prompt, of one token each. The peak is the weights': a real picture adds its work."""
    measure.set_budget(measure.SMALL_MAC_GB)
    job = jobs.Job(jobs.QWEN_IMAGE_21.architecture, side=16)
    paths = (
        synthetic.write(job.architecture, setting.model_file("diffusion_models", "qwen"), blocks="I8"),
        synthetic.write(jobs.QWEN3_VL_8B, setting.model_file("text_encoders", "qwen"), blocks="I8"),
        synthetic.write(QwenImage21Vae(), setting.model_file("vae", "qwen")),
    )
    model, clip, vae = load(paths[0].name, paths[1].name, paths[2].name, engine="mlx")

    def run() -> None:
        conditioning = encode_prompts(clip, "cat", "cat", raw=True).positive
        vae.decode(pipeline.draw(job, model, conditioning, steps=1))
        encode_prompts(clip, "dog", "dog", raw=True)

    peak = measure.mlx_peak(run)
    files = sum(path.stat().st_size for path in paths) / measure.GIGA
    target = f"under {QWEN_LIMIT_GB} GB at any one time, for a picture of only {job.side} x {job.side}"
    figures = {"side_pixels": job.side, "budget_gb": measure.SMALL_MAC_GB, "peak_gb": peak, "files_gb": files}
    return row(f"loading.qwen_image_21_int8_{job.side}x{job.side}", target, peak < QWEN_LIMIT_GB, **figures)
