"""From a prompt to Z-Image's conditioning with Qwen3-4B: ours, mflux's and core's."""

import shutil
import time
from collections.abc import Callable
from functools import partial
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

from . import cold, jobs, measure, peer_mflux, synthetic
from .host import Setting, isolated, side_by_side
from .rows import Row, figures_row, row, verdict

ROUNDS = 3
SHALLOW = 3  # layers
MLX_LIMIT_GB = 1.5
LARGE_MAC_GB = 36.0  # about the budget of a Mac with 48 GB, of which the encoder is less than the share that stays
PEERS_HOLD = "the whole encoder in memory and unquantised, at any budget; mflux can quantise it, which is not measured"

Encode = Callable[[str], Any]


def _ours(encoder: TextEncoder, path: Path, precision: str = "auto", stays: bool = False) -> Encode:
    clip = load_text_encoder(path.name, Z_IMAGE, "mlx", "auto", precision)
    if bool(clip.patcher.module.plan.streamed) == stays:
        raise RuntimeError(f"At this budget the encoder was expected to be {'kept' if stays else 'streamed'}.")
    return lambda prompt: encode_prompts(clip, prompt).positive[0][0][0].numpy()


def _mflux(encoder: TextEncoder, path: Path) -> Encode:
    model = peer_mflux.loaded_z_image_encoder(encoder.decoder, path)
    tokenizer = peer_mflux.tokenizer(Z_IMAGE.template.opening + "{}" + Z_IMAGE.template.closing)
    return lambda prompt: to_numpy(PromptEncoder.encode_prompt(prompt, tokenizer, model))


def _core(encoder: TextEncoder, path: Path) -> Encode:
    options = {"qwen3_4b_model_config": {"num_hidden_layers": encoder.decoder.depth}}
    clip = comfy.sd.load_clip([str(path)], clip_type=comfy.sd.CLIPType.LUMINA2, model_options=options)
    return lambda prompt: clip.encode_from_tokens(clip.tokenize(prompt))[0].float().cpu().numpy()


PEERS = {"mflux": _mflux, "core": _core}


def rows(setting: Setting) -> list[Row]:
    return [isolated("encoder.times", setting), *_memory(setting)]


@torch.inference_mode()
def times(setting: Setting) -> Row:
    """Wall time. Ours reads each layer from a cold file for every prompt, as on a small Mac."""
    encoder = jobs.QWEN3_4B if setting.full else jobs.with_depth(jobs.QWEN3_4B, SHALLOW)
    path = synthetic.write(encoder, setting.model_file("text_encoders", "encoder"))
    own_file = Path(shutil.copy(path, path.with_stem("ours")))  # core maps its file, which then cannot be evicted
    budget = measure.SMALL_MAC_GB * encoder.decoder.depth / jobs.QWEN3_4B.decoder.depth
    measure.set_budget(budget)
    encodes = {"ours_seconds": _ours(encoder, own_file, measure.PRECISION)}
    encodes |= {f"{name}_seconds": build(encoder, path) for name, build in PEERS.items()}
    prompt, numbers = jobs.prompt_of(118), count()
    expected, *theirs = (encode(prompt) for encode in encodes.values())
    error = max(measure.agreement("a peer's encoder", each, expected, "bfloat16") for each in theirs)

    def with_new_prompts(encode: Encode) -> Callable[[], Any]:
        return lambda: encode(f"{prompt} {next(numbers) % 10}")

    runs = {name: with_new_prompts(encode) for name, encode in encodes.items()}
    taken = measure.interleaved(runs, ROUNDS, time.perf_counter, before_each=lambda: cold.evict(own_file))
    ours, mflux, core = taken.values()
    return row(
        "encoder.time",
        "128 tokens from a cold file no slower than mflux, in wall time",
        verdict(ours, mflux) != "slower",
        layers=encoder.decoder.depth,
        budget_gb=budget,
        our_precision=measure.PRECISION,
        **taken,
        verdict_against_mflux=verdict(ours, mflux),
        verdict_against_core=verdict(ours, core),
        speedup_over_mflux=mflux["median"] / ours["median"],
        the_peers="hold the encoder in memory and read nothing; mflux pads to 512 tokens",
        relative_error=error,
    )


def _memory(setting: Setting) -> list[Row]:
    """With the loader's defaults, at a budget that streams the encoder and at one that keeps it."""
    path = synthetic.write(jobs.QWEN3_4B, setting.model_file("text_encoders", "encoder"))
    *lighter, heaviest = (("encoder.peak", name, path) for name in ("streamed", "kept", *PEERS))
    measured = side_by_side(setting, *lighter) + side_by_side(setting, heaviest)  # core needs the memory to itself
    (expected, on_mlx, streamed), (_, _, kept), *peers = measured
    error = max(measure.agreement("a peer's encoder", states, expected, "bfloat16") for states, _, _ in peers)
    mflux, core = (process for _, _, process in peers)

    def figures(budget: float, ours: float) -> dict[str, Any]:
        sizes = {"budget_gb": budget, "ours_gb": ours, "mflux_gb": mflux, "core_gb": core}
        return sizes | {"ratio": ours / min(mflux, core), "the_peers_hold": PEERS_HOLD, "relative_error": error}

    small, where = figures(measure.SMALL_MAC_GB, streamed), "at real depth, where ours is streamed"
    return [
        row("encoder.memory", f"a quarter of either peer's {where}", small["ratio"] <= 1 / 4, **small),
        figures_row("encoder.memory_where_it_stays", **figures(LARGE_MAC_GB, kept)),
        row("encoder.mlx_memory", f"under {MLX_LIMIT_GB} GB {where}", on_mlx < MLX_LIMIT_GB, peak_gb=on_mlx),
    ]


@torch.inference_mode()
def peak(setting: Setting, name: str, path: Path) -> tuple[Any, float, float]:
    """The conditioning, MLX's peak, and how far the process grew, which on Metal may leave MLX's arrays out."""
    build = PEERS.get(name) or partial(_ours, stays=name == "kept")
    before, states = psutil.Process().memory_info().rss / measure.GIGA, []
    with measure.budget_of(LARGE_MAC_GB if name == "kept" else measure.SMALL_MAC_GB):
        on_mlx = measure.mlx_peak(lambda: states.append(build(jobs.QWEN3_4B, path)(jobs.prompt_of(24))))
    return states[0], on_mlx, max(on_mlx, measure.process_peak() - before)
