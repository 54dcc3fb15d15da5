"""The node that opens a ControlNet without reading it."""

from typing import Any

from comfy_api.latest import io

from ..loading.folders import CONTROLNETS
from ..loading.loaders import load_controlnet
from . import family_titles
from .base import CATEGORY, Node


class ControlNetLoader(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeControlNetLoader",
            display_name="QwenBridge ControlNet Loader",
            category=CATEGORY,
            description=f"Loads a Fun ControlNet Union for {family_titles.WITH_CONTROLNET}, in place of Load Model "
            "Patch. It runs on the model's engine, and on MLX it can be streamed from the disk.",
            has_intermediate_output=True,
            inputs=[io.Combo.Input("name", options=CONTROLNETS.names(), tooltip="A file in models/model_patches.")],
            outputs=[io.ModelPatch.Output(tooltip="For QwenBridge ControlNet, or a stock node that knows this one.")],
        )

    @classmethod
    def validate_inputs(cls, name: str) -> bool:
        """A name that is not listed passes: loading refuses it, and can say which files fit."""
        return True

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return str(CONTROLNETS.stamp(inputs.get("name")))

    @classmethod
    def run(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(load_controlnet(name))
