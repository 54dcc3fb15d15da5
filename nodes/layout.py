"""The node that reads layout boxes."""

from comfy_api.latest import io

from ..encoders.layout import EXAMPLE, parse_layout, unit_of
from ..notices import notify
from . import family_titles
from .base import CATEGORY, LayoutSocket, Node


class LayoutBoxes(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeLayout",
            display_name="QwenBridge Layout",
            category=CATEGORY,
            description=f"Tells {family_titles.WITH_LAYOUT} where in the picture each reference image goes.",
            has_intermediate_output=True,
            inputs=[
                io.String.Input(
                    "boxes",
                    multiline=True,
                    dynamic_prompts=False,
                    default=EXAMPLE,
                    tooltip="A JSON list with a box for each image, in the images' order. A box is "
                    "[left, right, top, bottom], as fractions of the picture, percent or pixels.",
                )
            ],
            outputs=[LayoutSocket.Output(display_name="layout", tooltip="For QwenBridge Images.")],
        )

    @classmethod
    def run(cls, boxes: str) -> io.NodeOutput:
        layout = parse_layout(boxes)
        for number, box in enumerate(layout.boxes, 1):
            left, right, top, bottom = box
            notify(f"Box {number}, in {unit_of(box)}: left {left:g}, right {right:g}, top {top:g}, bottom {bottom:g}.")
        return io.NodeOutput(layout)
