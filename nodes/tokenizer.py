"""The node that gives a CLIP without weights."""

from comfy_api.latest import io

from ..encoders.passthrough import passthrough_clip
from ..families import FAMILIES, get_family
from . import family_titles
from .base import CATEGORY, Node


class Tokenizer(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeTokenizer",
            display_name="QwenBridge Tokenizer",
            category=CATEGORY,
            description="A CLIP that turns a prompt into the model's exact tokens and loads no weights. "
            f"{family_titles.WITHOUT_ENCODER} can draw from that alone. For the others, use it to inspect tokens.",
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input("family", options=list(FAMILIES), tooltip="The model whose chat template is used."),
            ],
            outputs=[io.Clip.Output(tooltip="For QwenBridge Encode or CLIP Text Encode. It gives token ids only.")],
        )

    @classmethod
    def run(cls, family: str) -> io.NodeOutput:
        return io.NodeOutput(passthrough_clip(get_family(family)))
