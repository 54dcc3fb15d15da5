"""From a prompt to Z-Image's conditioning with Qwen3-4B: ours, mflux's and core's."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import comfy.sd
import psutil
import torch
from mflux.models.z_image.model.z_image_text_encoder.prompt_encoder import PromptEncoder

from qwenbridge.checkpoints.qwen import TextEncoder
from qwenbridge.encoders.conditioning import encode_prompts
from qwenbridge.engine.runtime import to_numpy
from qwenbridge.families import Z_IMAGE
from qwenbridge.loading.loaders import load_text_encoder

from . import jobs, measure, peer_mflux, synthetic
from .host import Setting, isolated, side_by_side
from .rows import Row, row

ROUNDS = 3
SHALLOW = 3  # layers
MLX_LIMIT_GB = 1.5

Encode = Callable[[str], Any]


def _ours(encoder: TextEncoder, path: Path) -> Encode:
    measure.set_budget(measure.SMALL_MAC_GB * encoder.decoder.depth / jobs.QWEN3_4B.decoder.depth)
    clip = load_text_encoder(path.name, Z_IMAGE, "mlx", "none", measure.PRECISION)
    return lambda prompt: encode_prompts(clip, prompt).positive[0][0][0].numpy()


def _mflux(encoder: TextEncoder, path: Path) -> Encode:
    model = peer_mflux.loaded_z_image_encoder(encoder.decoder, path)
    tokenizer = peer_mflux.tokenizer(Z_IMAGE.template.opening + "{}" + Z_IMAGE.template.closing)
    return lambda prompt: to_numpy(PromptEncoder.encode_prompt(prompt, tokenizer, model))


def _core(encoder: TextEncoder, path: Path) -> Encode:
    options = {"qwen3_4b_model_config": {"num_hidden_layers": encoder.decoder.depth}}
    clip = comfy.sd.load_clip([str(path)], clip_type=comfy.sd.CLIPType.LUMINA2, model_options=options)
    return lambda prompt: clip.encode_from_tokens(clip.tokenize(prompt))[0].float().cpu().numpy()


ENCODERS = {"ours": _ours, "mflux": _mflux, "core": _core}


def rows(setting: Setting) -> list[Row]:
    return [isolated("encoder.times", setting), *_memory(setting)]


@torch.inference_mode()
def times(setting: Setting) -> Row:
    """Ours reads each layer from the file for every prompt, as on a small Mac. The peers hold theirs in memory."""
    encoder = jobs.QWEN3_4B if setting.full else jobs.with_depth(jobs.QWEN3_4B, SHALLOW)
    path = synthetic.write(encoder, setting.model_file("text_encoders", "encoder"))
    encodes = {f"{name}_seconds": build(encoder, path) for name, build in ENCODERS.items()}
    prompt, numbers = jobs.prompt_of(118), count()
    expected, *theirs = (encode(prompt) for encode in encodes.values())
    error = max(measure.agreement("a peer's encoder", each, expected, "bfloat16") for each in theirs)

    def with_new_prompts(encode: Encode) -> Callable[[], Any]:
        return lambda: encode(f"{prompt} {next(numbers) % 10}")

    taken = measure.interleaved({name: with_new_prompts(encode) for name, encode in encodes.items()}, ROUNDS)
    speedup = taken["mflux_seconds"]["median"] / taken["ours_seconds"]["median"]
    figures = {"layers": encoder.decoder.depth, **taken, "speedup_over_mflux": speedup, "relative_error": error}
    return row("encoder.time", "128 tokens at least as fast as mflux", speedup >= 1, **figures)


def _memory(setting: Setting) -> list[Row]:
    path = synthetic.write(jobs.QWEN3_4B, setting.model_file("text_encoders", "encoder"))
    *lighter, heaviest = (("encoder.peak", name, path) for name in ENCODERS)  # core needs the memory to itself
    (expected, on_mlx, ours), *peers = side_by_side(setting, *lighter) + side_by_side(setting, heaviest)
    error = max(measure.agreement("a peer's encoder", states, expected, "bfloat16") for states, _, _ in peers)
    mflux, core = (process for _, _, process in peers)
    ratio = ours / min(mflux, core)
    figures = {"ours_gb": ours, "mflux_gb": mflux, "core_gb": core, "ratio": ratio, "relative_error": error}
    return [
        row("encoder.memory", "a quarter of either peer's, at real depth", ratio <= 1 / 4, **figures),
        row("encoder.mlx_memory", f"under {MLX_LIMIT_GB} GB at real depth", on_mlx < MLX_LIMIT_GB, peak_gb=on_mlx),
    ]


@torch.inference_mode()
def peak(setting: Setting, name: str, path: Path) -> tuple[Any, float, float]:
    """The conditioning, MLX's peak, and how far the process grew, which on Metal may leave MLX's arrays out."""
    before, states = psutil.Process().memory_info().rss / measure.GIGA, []
    on_mlx = measure.mlx_peak(lambda: states.append(ENCODERS[name](jobs.QWEN3_4B, path)(jobs.prompt_of(24))))
    return states[0], on_mlx, max(on_mlx, measure.process_peak() - before)
