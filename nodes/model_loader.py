"""The node that loads a diffusion model alone."""

from typing import Any

from comfy_api.latest import io

from .. import demo
from ..loading.folders import MODELS
from ..loading.loaders import load_model
from .base import CATEGORY, Node
from .engine_inputs import engine_inputs


class ModelLoader(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeModelLoader",
            display_name="QwenBridge Model Loader",
            category=CATEGORY,
            description="Loads only the diffusion model, on MLX or torch, in place of Load Diffusion Model. "
            "It stays loaded when the text encoder or the VAE changes.",
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=[demo.NAME, *MODELS.names()],
                    tooltip="A .safetensors or .gguf file in models/diffusion_models or models/checkpoints.",
                ),
                *engine_inputs(),
            ],
            outputs=[io.Model.Output(tooltip="For QwenBridge Sampler or any stock sampler.")],
        )

    @classmethod
    def validate_inputs(cls, model_name: str) -> bool:
        """A name that is not listed passes: loading refuses it, and says where the file goes."""
        return True

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return str(MODELS.stamp(inputs.get("model_name")))

    @classmethod
    def run(cls, model_name: str, engine: str, quantize: str, precision: str) -> io.NodeOutput:
        return io.NodeOutput(load_model(model_name, engine, quantize, precision))
