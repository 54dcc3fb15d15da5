"""DoRA as PEFT and ai-toolkit save it, whose magnitudes `comfy.lora` does not read."""

from collections.abc import Callable
from typing import Any

import torch
from comfy.weight_adapter import LoRAAdapter

from ... import host
from ...errors import QwenBridgeError

MAGNITUDE_ENDINGS = (".lora_magnitude_vector", ".lora_magnitude_vector.weight", ".magnitude")


class PeftDora(LoRAAdapter):
    """Each changed row is scaled to its magnitude. Core's DoRA divides by the unchanged row's length instead."""

    @classmethod
    def around(cls, adapter: Any, magnitudes: torch.Tensor, file_name: str) -> Any:
        if not isinstance(lora := host.read_change(adapter), host.Lora):
            raise QwenBridgeError(f"{file_name} has DoRA magnitudes for a layer that is no LoRA. Use another file.")
        return host.as_change(lora._replace(dora_scale=magnitudes.reshape(-1, 1)), cls)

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
        lora: Any = host.read_change(self)
        up, down, magnitudes = (part.to(weight.device, torch.float32) for part in (lora.up, lora.down, lora.dora_scale))
        scale = 1 if lora.alpha is None else lora.alpha / len(down)
        original = weight.float().flatten(1)
        directions = torch.nn.functional.normalize(original + reorder(scale * up.flatten(1) @ down.flatten(1)), dim=1)
        # In place, since `weight` may be some rows of a larger one.
        return weight.copy_(torch.lerp(original, reorder(magnitudes) * directions, strength).reshape(weight.shape))
