"""Core's encoder with the file's vision tower. Core takes a decoder's dimensions, but not a tower's."""

from typing import Any

import torch
from comfy.text_encoders import qwen3vl, qwen_vl

from ..checkpoints.qwen import TextEncoder, Tower
from ..checkpoints.qwen25 import WindowedTower


def with_own_tower(encoder_class: type, key: str, encoder: TextEncoder) -> type:
    """`key` is the attribute that holds core's model."""
    if encoder.tower is None:
        return encoder_class
    tower = encoder.tower

    class WithOwnTower(encoder_class):
        def __init__(self, device: torch.device | str = "cpu", **options: Any) -> None:
            super().__init__(device=device, **options)
            model = getattr(self, key)
            model.transformer.visual = _built(tower, encoder.width, device, model.transformer.dtype, model.operations)

    return WithOwnTower


def _built(tower: Tower, output_width: int, device: Any, dtype: torch.dtype, operations: Any) -> torch.nn.Module:
    sizes = {"hidden_size": tower.width, "intermediate_size": tower.mlp_width, "num_heads": tower.heads}
    if isinstance(tower, WindowedTower):
        sizes |= {"num_layers": tower.depth, "output_hidden_size": output_width, "window_size": tower.window}
        model = qwen_vl.Qwen2VLVisionTransformer(**sizes, device=device, dtype=dtype, ops=operations)
        model.fullatt_block_indexes = list(tower.full_blocks)
        return model
    sizes |= {"depth": tower.depth, "num_position_embeddings": tower.positions, "out_hidden_size": output_width}
    config = qwen3vl.QWEN3VL_VISION_COMMON | sizes | {"deepstack_visual_indexes": list(tower.deepstack_blocks)}
    return qwen3vl.Qwen3VLVisionModel(config, device, dtype, operations)
