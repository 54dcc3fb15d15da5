"""MLX's peak from prompt to latent for a quantised Z-Image, against mflux's Python API and its --low-ram.

A CPU multiplies by quantised weights too slowly for the real model. It gets a scale model: every layer of the
denoiser and the encoder, with a fifteenth of each width and of the tokens, which keeps the proportions of memory.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import comfy.sample
import mlx.core as mx
import mlx.nn as nn
import torch
from mflux.callbacks.callback_registry import CallbackRegistry
from mflux.callbacks.instances.memory_saver import MemorySaver
from mflux.models.common.config import ModelConfig
from mflux.models.common.latent_creator.latent_creator import LatentCreator
from mflux.models.z_image.variants.z_image import ZImage as MfluxZImage

from qwenbridge.checkpoints.memory import Plan, weight_bytes
from qwenbridge.checkpoints.qwen import QWEN3_THETA, Decoder, TextEncoder
from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.engine.runtime import to_numpy
from qwenbridge.loading.loaders import load
from qwenbridge.models.z_image.tensors import ZImage

from . import jobs, measure, peer_mflux, pipeline, synthetic
from .host import Setting, isolated, side_by_side
from .measure import GIGA
from .rows import Row, row

SHARE_OF_API = 0.7
PROMPT = jobs.prompt_of(24, "a")  # with no template, so that its ids lie in the scale model's short vocabulary


@dataclass(frozen=True)
class Size:
    job: jobs.Job
    encoder: TextEncoder
    scale: int


REAL = Size(jobs.Z_IMAGE, jobs.QWEN3_4B, 1)
SCALE_MODEL = Size(
    jobs.Job(ZImage(256, 704, text_width=192, time_width=64, modulation_width=16), side=256),
    TextEncoder(Decoder(192, 576, heads=2, key_heads=1, vocabulary=9024, theta=QWEN3_THETA)),
    15,
)


def rows(setting: Setting) -> list[Row]:
    size = REAL if setting.full else SCALE_MODEL
    synthetic.write(size.job.architecture, _files(setting)[0])
    synthetic.write(size.encoder, _files(setting)[1])
    return side_by_side(setting, ("memory.compared", 8), ("memory.compared", 4))


def _files(setting: Setting) -> tuple[Path, Path]:
    return setting.model_file("diffusion_models", "z_image"), setting.model_file("text_encoders", "qwen3")


def compared(setting: Setting, bits: int) -> Row:
    size = REAL if setting.full else SCALE_MODEL
    expected, ours = isolated("memory.our_peak", setting, bits)
    latent, api = isolated("memory.mflux_peak", setting, bits, False)
    _, low_ram = isolated("memory.mflux_peak", setting, bits, True)
    # mflux also quantises the embedders and the embedding table, which at 4 bits gives another picture.
    checked = {"relative_error": measure.agreement("mflux", latent, expected, "bfloat16")} if bits == 8 else {}
    real = synthetic.lazy_weights(REAL.job.architecture, setting.folder / f"hollow{bits}.safetensors").checkpoint
    theirs = peer_mflux.transformer(REAL.job.architecture)
    theirs.set_dtype(mx.bfloat16)
    return row(
        f"memory.z_image_{bits}bit",
        f"{SHARE_OF_API} of mflux's Python API, and no more than its --low-ram",
        ours <= min(SHARE_OF_API * api, low_ram),
        scale=f"1:{size.scale}",
        ours_gb=ours,
        mflux_api_gb=api,
        mflux_low_ram_gb=low_ram,
        ratio_to_api=ours / api,
        ratio_to_low_ram=ours / low_ram,
        ours_real_denoiser_counted_gb=weight_bytes(real, Plan(quantize=f"{bits}bit")) / GIGA,
        mflux_real_denoiser_counted_gb=peer_mflux.weight_bytes(peer_mflux.quantised(theirs, bits)) / GIGA,
        **checked,
    )


@torch.inference_mode()
def our_peak(setting: Setting, bits: int) -> tuple[Any, float]:
    size, latents = REAL if setting.full else SCALE_MODEL, []
    measure.set_budget(measure.SMALL_MAC_GB / size.scale**2)
    denoiser, encoder = _files(setting)
    model, clip, _ = load(denoiser.name, encoder.name, engine="mlx", quantize=f"{bits}bit")

    def run() -> None:
        conditioning = encode_prompts(clip, PROMPT, "a", raw=True).positive
        latents.append(pipeline.draw(size.job, model, conditioning, steps=1))

    peak = measure.mlx_peak(run)
    return model.model.process_latent_in(latents[0])[0].cpu().numpy(), peak


class _Finished(Exception):
    """Leaves mflux's pipeline with the latent, before its VAE."""


def mflux_peak(setting: Setting, bits: int, low_ram: bool) -> tuple[Any, float]:
    size = REAL if setting.full else SCALE_MODEL
    denoiser_file, encoder_file = _files(setting)
    model = MfluxZImage.__new__(MfluxZImage)  # its constructor reads a whole model folder, of the real sizes only
    nn.Module.__init__(model)
    model.model_config, model.callbacks = ModelConfig.z_image_turbo(), CallbackRegistry()
    model.vae = model.tiling_config = None
    model.tokenizers = {"z_image": peer_mflux.tokenizer(pad="!")}
    model.transformer = peer_mflux.loaded_transformer(size.job.architecture, denoiser_file)
    model.text_encoder = peer_mflux.loaded_z_image_encoder(size.encoder.decoder, encoder_file)
    # Quantised and saved beforehand, as mflux advises, so that it never holds the wide weights.
    saved = str(setting.folder / f"mflux{bits}.safetensors")
    peer_mflux.quantised(model, bits).save_weights(saved)
    model.load_weights(saved)
    if low_ram:
        model.callbacks.register(MemorySaver(model, keep_transformer=False))
    our_noise = comfy.sample.prepare_noise(torch.zeros(1, *size.job.latent().shape), 0)[0, :, None].numpy()
    latents = []

    def finish(**arguments: Any) -> None:
        latents.append(to_numpy(arguments["latents"])[:, 0])
        raise _Finished

    def run() -> None:
        start = mx.array(our_noise).astype(mx.bfloat16)
        with mock.patch.object(LatentCreator, "create_for_txt2img_or_img2img", return_value=start), suppress(_Finished):
            model.generate_image(0, PROMPT, num_inference_steps=1, height=size.job.side, width=size.job.side)

    model._decode_latents = finish
    peak = measure.mlx_peak(run)
    return latents[0], peak
