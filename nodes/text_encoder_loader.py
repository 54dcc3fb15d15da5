"""The node that loads a text encoder alone."""

from typing import Any

from comfy_api.latest import io

from ..families import FAMILIES, get_family
from ..loading.folders import TEXT_ENCODERS
from ..loading.loaders import load_text_encoder
from . import family_titles
from .base import CATEGORY, Node
from .engine_inputs import engine_inputs


class TextEncoderLoader(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeTextEncoderLoader",
            display_name="QwenBridge Text Encoder Loader",
            category=CATEGORY,
            description="Loads a Qwen3, Qwen3-VL or Qwen2.5-VL text encoder as a CLIP, on MLX or torch, "
            "for use beside any other model loader.",
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input(
                    "text_encoder_name", options=TEXT_ENCODERS.names(), tooltip="A file in models/text_encoders."
                ),
                io.Combo.Input(
                    "family",
                    options=list(FAMILIES),
                    default=next(name for name, family in FAMILIES.items() if family.encoder),
                    tooltip="The model that will read the result. It sets the template and the layers. "
                    f"There is no encoder for {family_titles.WITHOUT_ENCODER}.",
                ),
                *engine_inputs(),
            ],
            outputs=[io.Clip.Output(tooltip="For QwenBridge Encode, CLIP Text Encode or QwenBridge Enhance.")],
        )

    @classmethod
    def validate_inputs(cls, text_encoder_name: str) -> bool:
        """A name that is not listed passes: loading refuses it, and can say which file fits."""
        return True

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return str(TEXT_ENCODERS.stamp(inputs.get("text_encoder_name")))

    @classmethod
    def run(cls, text_encoder_name: str, family: str, engine: str, quantize: str, precision: str) -> io.NodeOutput:
        return io.NodeOutput(load_text_encoder(text_encoder_name, get_family(family), engine, quantize, precision))
