"""DoRA as PEFT and ai-toolkit save it, whose magnitudes `comfy.lora` does not read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from comfy.weight_adapter import LoRAAdapter

from ..errors import QwenBridgeError

MAGNITUDE_ENDINGS = (
    ".lora_magnitude_vector", ".lora_magnitude_vector.weight", ".lora_magnitude_vector.default.weight", ".magnitude",
)  # fmt: skip


class PeftDora(LoRAAdapter):
    """Each changed row is scaled to its magnitude. Core's DoRA divides by the unchanged row's length instead."""

    @classmethod
    def around(cls, lora: Any, magnitudes: torch.Tensor, path: Path) -> "PeftDora":
        if not isinstance(lora, LoRAAdapter):
            raise QwenBridgeError(f"{path.name} has DoRA magnitudes for a layer that is no LoRA. Use another file.")
        up, down, alpha, middle, _, reshape = lora.weights
        return cls(lora.loaded_keys, (up, down, alpha, middle, magnitudes.reshape(-1, 1), reshape))

    def calculate_weight(
        self,
        weight: torch.Tensor,
        key: str,
        strength: float,
        model_strength: float,
        offset: Any,
        reorder: Callable[[torch.Tensor], torch.Tensor],
        *_: Any,
    ) -> torch.Tensor:
        up, down, magnitudes = (self.weights[index].to(weight.device, torch.float32) for index in (0, 1, 4))
        scale = 1 if (alpha := self.weights[2]) is None else alpha / len(down)
        original = weight.float().flatten(1)
        directions = torch.nn.functional.normalize(original + reorder(scale * up.flatten(1) @ down.flatten(1)), dim=1)
        # In place, since `weight` may be some rows of a larger one.
        return weight.copy_(torch.lerp(original, reorder(magnitudes) * directions, strength).reshape(weight.shape))
