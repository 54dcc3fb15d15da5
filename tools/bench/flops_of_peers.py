"""The same pictures in mflux, counted from its lazy graphs, and HiDream-O1 in ComfyUI, counted by torch."""

import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import comfy.ops
import mlx.core as mx
import numpy as np
import torch
from comfy.ldm.hidream_o1.conditioning import build_extra_conds
from comfy.ldm.hidream_o1.model import HiDreamO1Transformer
from comfy.ldm.modules.attention import attention_pytorch
from mflux.models.flux2.model.flux2_text_encoder.qwen3_text_encoder import Qwen3TextEncoder
from mflux.models.flux2.model.flux2_transformer.flux2_kv_cache import Flux2KVCache
from mflux.models.flux3.model.flux3_text_encoder.prompt_encoder import Flux3PromptEncoder
from mflux.models.krea2.model.krea2_text_encoder.text_encoder import Krea2TextEncoder
from mflux.models.qwen.model.qwen_text_encoder.qwen_encoder import QwenEncoder
from mflux.models.qwen21.model.qwen21_text_encoder.qwen21_text_encoder import Qwen21TextEncoder
from mflux.models.qwen21.model.qwen21_text_encoder.text_encoder import QwenImage21TextEncoder
from mflux.models.qwen21.model.qwen21_transformer.qwen21_layout import QwenImage21Layout
from mflux.models.z_image.model.z_image_text_encoder.text_encoder import TextEncoder
from torch.utils.flop_counter import FlopCounterMode

from qwenbridge.families import IMAGE_PAD_ID

from . import graph, peer_mflux
from .graph import placeholder
from .jobs import Job
from .pictures import TERA, Picture

TwoSteps = list[mx.array]

_unevaluated = mock.patch.object(mx, "eval", lambda *arrays: None)  # mflux has no switch for that


def count(picture: Picture) -> tuple[str, float]:
    """The peer's name and its TFLOP. mflux keeps nothing of an edit for a second seed."""
    if picture.encoder is None:
        return "core", sum(_core_hidream_o1(picture, prompt) for prompt in picture.prompts)
    job = picture.job
    two_steps = _EDITS[job.family] if job.references else text_to_image
    first, second = zip(*(two_steps(picture.job_for(prompt)) for prompt in picture.prompts), strict=True)
    encodes = sum(graph.flops([_encode(picture, prompt)]) for prompt in picture.prompts)
    return "mflux", encodes / TERA + picture.total(list(first), list(second))


@_unevaluated
def _encode(picture: Picture, prompt: str) -> mx.array:
    encoder: Any = picture.encoder
    sizes, ids = encoder.decoder.config(), mx.array(picture.ids(prompt))[None]
    padded = mx.pad(ids, [(0, 0), (0, max(512 - ids.size, 0))])
    if picture.job.family == "z_image":
        return TextEncoder(**sizes)(padded)
    if picture.job.family == "flux2_klein":
        return Qwen3TextEncoder(**sizes).get_prompt_embeds(padded)
    if picture.job.family == "krea_2":
        return Krea2TextEncoder(**sizes).get_prompt_embeds(ids)
    if picture.job.family == "flux3_klein":
        layers = Flux3PromptEncoder.OUTPUT_LAYERS
        return Qwen3TextEncoder(**sizes).get_prompt_embeds(padded[:, : picture.padded(prompt)], None, layers)
    if picture.job.family == "qwen_image":
        return QwenEncoder()(ids, mx.ones_like(ids))
    if picture.images is None:
        return Qwen21TextEncoder(**sizes)(ids)
    tower = encoder.tower
    rope = {"rope_theta": encoder.decoder.theta, "rope_scaling": {"mrope_section": list(encoder.decoder.rope_sections)}}
    vision = {
        "depth": tower.depth,
        "hidden_size": tower.width,
        "intermediate_size": tower.mlp_width,
        "num_heads": tower.heads,
        "patch_size": tower.patch,
        "spatial_merge_size": tower.merge,
        "num_position_embeddings": tower.positions,
        "out_hidden_size": encoder.decoder.width,
        "deepstack_visual_indexes": list(tower.deepstack_blocks),
    }
    text = (
        sizes
        | rope
        | {"head_dim": 128, "rms_norm_eps": 1e-6, "max_position_embeddings": 262144, "attention_bias": False}
    )
    model = QwenImage21TextEncoder({"text_config": text, "vision_config": vision, "image_token_id": IMAGE_PAD_ID})
    return model(ids, *map(mx.array, picture.images))


def _text(job: Job) -> mx.array:
    return placeholder((1, job.text_tokens, job.architecture.text_width))


@_unevaluated
def text_to_image(job: Job) -> TwoSteps:
    model = peer_mflux.transformer(job.architecture)
    for block in model.transformer_blocks if job.family == "qwen_image_21" else ():
        block.attn.use_fused_prologue = False  # a Metal kernel, without products
    # What mflux redoes in each step must not be merged in the count, so there the text is a new array each time.
    texts = [_text(job)] * 2 if job.family == "qwen_image_21" else [_text(job), _text(job)]
    with peer_mflux.stepping(job, model) as step:
        return [step(placeholder(job.latent().shape), 0.5, text) for text in texts]


def _klein_kv_edit(job: Job) -> TwoSteps:
    model = peer_mflux.transformer(job.architecture)
    (cells, words), (reference, _) = peer_mflux.klein_positions(job), peer_mflux.klein_positions(job, time=10)
    cache = Flux2KVCache(
        num_double_layers=len(model.transformer_blocks), num_single_layers=len(model.single_transformer_blocks)
    )
    outputs = []
    for mode, positions in (("extract", mx.concatenate([cells, reference], axis=1)), ("cached", cells)):
        cache.configure(mode=mode, num_ref_tokens=reference.shape[1])
        rows = placeholder((1, positions.shape[1], 128))
        outputs.append(model(rows, _text(job), mx.array([500.0]), positions, words, kv_cache=cache))
    return outputs


@_unevaluated
def _qwen_edit(job: Job) -> TwoSteps:
    model = peer_mflux.transformer(job.architecture)
    channels, *size = job.latent().shape
    slots = np.array([False, *[True] * (math.prod(size) // 4), *[False] * (job.text_tokens - 1)])
    layout = QwenImage21Layout.create(mx.array(slots), [(1, *size)] * 2, model.axes)
    text = placeholder((1, len(slots), job.architecture.text_width))
    cache: list[Any] = []
    return [
        model.forward_reference(placeholder((1, 2 * math.prod(size), channels)), text, mx.array([0.5]), layout, cache)
        for _ in range(2)
    ]


_EDITS: dict[str, Callable[[Job], TwoSteps]] = {"flux2_klein": _klein_kv_edit, "qwen_image_21": _qwen_edit}


def _core_hidream_o1(picture: Picture, prompt: str) -> float:
    model = HiDreamO1Transformer(device="meta", operations=comfy.ops.disable_weight_init).requires_grad_(False)
    pixels = torch.empty(1, 3, picture.job.side, picture.job.side)
    conds = build_extra_conds(torch.tensor(picture.ids(prompt)), pixels)
    inputs = {name: conds[name].to("meta") for name in ("input_ids", "position_ids")} | {"ar_len": conds["ar_len"]}
    options = {"optimized_attention_override": lambda _, *args, **named: attention_pytorch(*args, **named)}
    counts = []
    # Core finds its cached prefix by comparing ids, and tensors without data cannot be compared.
    with mock.patch.object(torch, "equal", lambda a, b: a.shape == b.shape):
        for _ in range(2):
            with FlopCounterMode(display=False) as counter:
                model(pixels.to("meta"), torch.empty(1, device="meta"), transformer_options=options, **inputs)
            counts.append(counter.get_total_flops())
    return float(counts[0] + (picture.steps - 1) * counts[1]) / TERA
