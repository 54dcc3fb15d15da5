"""The node that loads a VAE alone."""

from typing import Any

from comfy_api.latest import io

from ..loading.folders import VAES
from ..loading.loaders import load_vae
from .base import CATEGORY, Node
from .engine_inputs import engine_inputs, vae_channels_input


class VaeLoader(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        engine, _, precision = engine_inputs()
        precision.tooltip = "Has no effect: on MLX a VAE computes in float32, and on torch ComfyUI chooses."
        return io.Schema(
            node_id="QwenBridgeVaeLoader",
            display_name="QwenBridge VAE Loader",
            category=CATEGORY,
            description="Loads only the VAE, in place of Load VAE. The family comes from the file.",
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input("vae_name", options=VAES.names(), tooltip="A file in models/vae."),
                engine,
                precision,
                vae_channels_input(),
            ],
            outputs=[io.Vae.Output(tooltip="For VAE Encode, VAE Decode or QwenBridge Images.")],
        )

    @classmethod
    def validate_inputs(cls, vae_name: str) -> bool:
        """A name that is not listed passes: loading refuses it, and can say which files fit."""
        return True

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return str(VAES.stamp(inputs.get("vae_name")))

    @classmethod
    def run(cls, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(load_vae(**settings))
