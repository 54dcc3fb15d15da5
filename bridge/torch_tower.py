"""Core's Qwen3-VL encoder with the file's vision tower. Core takes a decoder's dimensions, but not a tower's."""

from typing import Any

import torch
from comfy.text_encoders import qwen3vl

from ..checkpoints.qwen import TextEncoder


def with_own_tower(encoder_class: type, key: str, encoder: TextEncoder) -> type:
    """`key` is the attribute that holds core's model."""
    if (tower := encoder.tower) is None:
        return encoder_class
    config = qwen3vl.QWEN3VL_VISION_COMMON | {
        "hidden_size": tower.width,
        "intermediate_size": tower.mlp_width,
        "depth": tower.depth,
        "num_heads": tower.heads,
        "num_position_embeddings": tower.positions,
        "deepstack_visual_indexes": list(tower.deepstack_blocks),
        "out_hidden_size": encoder.width,
    }

    class WithOwnTower(encoder_class):
        def __init__(self, device: torch.device | str = "cpu", **options: Any) -> None:
            super().__init__(device=device, **options)
            model = getattr(self, key)
            model.transformer.visual = qwen3vl.Qwen3VLVisionModel(
                config, device, model.transformer.dtype, model.operations
            )

    return WithOwnTower
