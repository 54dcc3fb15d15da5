"""MLX's peak from prompt to latent for a real-size quantised Z-Image, against mflux's Python API and its --low-ram.

On a CPU the picture is 256 x 256, and mflux is lent the engine's way of multiplying by quantised weights. With MLX's
own it would take hours.
"""

from contextlib import nullcontext, suppress
from dataclasses import replace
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
from mlx.utils import tree_flatten

from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.engine.matrix import after_dequantizing
from qwenbridge.engine.packed import Packed
from qwenbridge.engine.runtime import to_numpy
from qwenbridge.loading.loaders import load

from . import jobs, measure, peer_mflux, pipeline, synthetic
from .host import Setting, isolated
from .rows import Row, row

SHARE_OF_API = 0.7
PROMPT = jobs.prompt_of(116, "a")  # with no template, on both sides


def rows(setting: Setting) -> list[Row]:
    synthetic.write(jobs.Z_IMAGE.architecture, _files(setting)[0])
    synthetic.write(jobs.QWEN3_4B, _files(setting)[1])
    return [compared(setting, bits) for bits in (8, 4)]


def _job(setting: Setting) -> jobs.Job:
    return jobs.Z_IMAGE if setting.full else replace(jobs.Z_IMAGE, side=256)


def _files(setting: Setting) -> tuple[Path, Path]:
    return setting.model_file("diffusion_models", "z_image"), setting.model_file("text_encoders", "qwen3")


def compared(setting: Setting, bits: int) -> Row:
    isolated("memory.save_for_mflux", setting, bits)
    expected, ours = isolated("memory.our_peak", setting, bits)
    latent, api = isolated("memory.mflux_peak", setting, bits, False)
    _, low_ram = isolated("memory.mflux_peak", setting, bits, True)
    _saved(setting).unlink()
    # mflux also quantises the embedders and the embedding table, which at 4 bits gives another picture.
    checked = {"relative_error": measure.agreement("mflux", latent, expected, "bfloat16")} if bits == 8 else {}
    return row(
        f"memory.z_image_{bits}bit",
        f"{SHARE_OF_API} of mflux's Python API, and no more than its --low-ram",
        ours <= min(SHARE_OF_API * api, low_ram),
        side_pixels=_job(setting).side,
        budget_gb=measure.SMALL_MAC_GB,
        ours_gb=ours,
        mflux_api_gb=api,
        mflux_low_ram_gb=low_ram,
        ratio_to_api=ours / api,
        ratio_to_low_ram=ours / low_ram,
        **checked,
    )


@torch.inference_mode()
def our_peak(setting: Setting, bits: int) -> tuple[Any, float]:
    latents = []
    measure.set_budget(measure.SMALL_MAC_GB)
    denoiser, encoder = _files(setting)
    model, clip, _ = load(denoiser.name, encoder.name, engine="mlx", quantize=f"{bits}bit")

    def run() -> None:
        conditioning = encode_prompts(clip, PROMPT, "a", raw=True).positive
        latents.append(pipeline.draw(_job(setting), model, conditioning, steps=1))

    peak = measure.mlx_peak(run)
    return model.model.process_latent_in(latents[0])[0].cpu().numpy(), peak


class _Finished(Exception):
    """Leaves mflux's pipeline with the latent, before its VAE."""


def _saved(setting: Setting) -> Path:
    return setting.folder / "mflux.safetensors"


def _mflux(setting: Setting, bits: int) -> Any:
    denoiser_file, encoder_file = _files(setting)
    model = MfluxZImage.__new__(MfluxZImage)  # its constructor reads a whole model folder
    nn.Module.__init__(model)
    model.model_config, model.callbacks = ModelConfig.z_image_turbo(), CallbackRegistry()
    model.vae = model.tiling_config = None
    model.tokenizers = {"z_image": peer_mflux.tokenizer(pad="!")}
    model.transformer = peer_mflux.loaded_transformer(jobs.Z_IMAGE.architecture, denoiser_file)
    model.text_encoder = peer_mflux.loaded_z_image_encoder(jobs.QWEN3_4B.decoder, encoder_file)
    return peer_mflux.quantised(model, bits)


def save_for_mflux(setting: Setting, bits: int) -> None:
    """Quantised beforehand, as mflux advises, so that it never holds the wide weights."""
    model = _mflux(setting, bits)
    for array in dict(tree_flatten(model.parameters())).values():
        mx.eval(array)
    model.save_weights(str(_saved(setting)))


def _dequantizing(layer: nn.QuantizedLinear, x: mx.array) -> mx.array:
    y = after_dequantizing(Packed(layer.weight, layer.scales, layer.biases, layer.group_size, layer.bits))(x)
    return y + layer.bias if "bias" in layer else y


def mflux_peak(setting: Setting, bits: int, low_ram: bool) -> tuple[Any, float]:
    job, model = _job(setting), _mflux(setting, bits)
    model.load_weights(str(_saved(setting)))
    if low_ram:
        model.callbacks.register(MemorySaver(model, keep_transformer=False))
    our_noise = comfy.sample.prepare_noise(torch.zeros(1, *job.latent().shape), 0)[0, :, None].numpy()
    latents = []

    def finish(**arguments: Any) -> None:
        latents.append(to_numpy(arguments["latents"])[:, 0])
        raise _Finished

    def run() -> None:
        start = mx.array(our_noise).astype(mx.bfloat16)
        with mock.patch.object(LatentCreator, "create_for_txt2img_or_img2img", return_value=start), suppress(_Finished):
            model.generate_image(0, PROMPT, num_inference_steps=1, height=job.side, width=job.side)

    model._decode_latents = finish
    with nullcontext() if measure.ON_GPU else mock.patch.object(nn.QuantizedLinear, "__call__", _dequantizing):
        peak = measure.mlx_peak(run)
    return latents[0], peak
