"""The same count for mflux, with its whole step compiled and its own Metal kernel as one."""

from collections import Counter
from typing import Any
from unittest import mock

import mlx.core as mx
from mflux.models.common.compute_precision import ComputePrecision
from mflux.models.qwen21.model.qwen21_transformer import qwen21_attention

from . import kernels, peer_mflux
from .graph import placeholder
from .jobs import Job


def count(job: Job, case: str) -> Counter[str] | None:
    """None where mflux lacks the family, the format or the precision. For int8 it has its own 8-bit weights."""
    if job.family not in peer_mflux.MAPPINGS or case == "fp8":
        return None
    model: Any = peer_mflux.transformer(job.architecture)
    model.set_dtype(peer_mflux.set_precision("bfloat16"))
    if case == "int8":
        peer_mflux.quantised(model, 8)
    model.apply(lambda weight: placeholder(weight.shape, weight.dtype))
    if case == "float16":
        if not hasattr(model, "apply_compute_precision"):
            return None
        model.apply_compute_precision(ComputePrecision(mx.float16))
    for block in model.transformer_blocks if job.family == "qwen_image_21" else ():
        block.attn.use_fused_prologue = True

    def text() -> mx.array:
        return placeholder((1, job.text_tokens, job.architecture.text_width))

    # Only Qwen-Image 2.1 keeps its work on the text. For the others it must not be merged in the count.
    texts = [text()] * 2 if job.family == "qwen_image_21" else [text(), text()]
    with (
        kernels.as_on_metal(),
        mock.patch.object(mx, "eval", lambda *arrays: None),
        mock.patch.object(qwen21_attention, "fused_qk_norm_rope", _norm_and_rope),
        peer_mflux.stepping(job, model) as step,
    ):
        first, second = (step(placeholder(job.latent().shape), sigma, texts.pop()) for sigma in (0.75, 0.5))
        return kernels.traffic(kernels.kernels_of([second], after=[first], compiled=True))


def _norm_and_rope(q: mx.array, k: mx.array, *others: Any) -> list[mx.array]:
    *tables, heads, width = others
    both = kernels.one_kernel("norm and RoPE", [q, k, *tables], (2, heads, q.shape[1], width), q.dtype)
    return list(mx.split(both, 2))
