"""The node that applies a LoRA and says what matched."""

from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from comfy_api.latest import io

from ..bridge.lora.apply import apply_lora
from ..bridge.lora.no_clip import NoClip
from ..bridge.lora.peft_config import WEIGHTS_NAME, config_stamp
from ..loading.folders import LORAS, listed_path
from ..loading.stock_models import origin_of
from . import family_titles
from .base import CATEGORY, Node


class Lora(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeLora",
            display_name="QwenBridge LoRA",
            category=CATEGORY,
            description="Applies a LoRA, LoKr, LoHa or DoRA in any trainer's naming, on MLX or torch, "
            "and shows how many layers matched and which keys did not.",
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("model", tooltip=f"{family_titles.ANY}, from any loader."),
                io.Clip.Input("clip", optional=True, tooltip="Connect it if the LoRA also changes the text encoder."),
                io.Combo.Input("lora_name", options=LORAS.names(), tooltip="A .safetensors file in models/loras."),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=-100.0,
                    max=100.0,
                    step=0.01,
                    tooltip="1 is as trained, 0 is off, and a negative value reverses it.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The model with the LoRA."),
                io.Clip.Output(tooltip="The CLIP with the LoRA. To use it, connect the clip input."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        name = inputs.get("lora_name")  # None if it arrives by a link
        names = [name] if name else [each for each in LORAS.names() if each.lower().endswith(WEIGHTS_NAME)]
        paths = filter(None, (listed_path("loras", each) for each in names))
        return str((LORAS.stamp(name), list(map(config_stamp, paths))))

    @classmethod
    def run(cls, model: ModelPatcher, lora_name: str, strength: float, clip: CLIP | None = None) -> io.NodeOutput:
        kind = origin_of(model).bridge.architecture
        given = None if isinstance(clip, NoClip) else clip
        model, clip = apply_lora(model, kind, given, LORAS.path(lora_name), strength)
        return io.NodeOutput(model, NoClip() if clip is None else clip)
