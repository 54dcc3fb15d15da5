"""The node that shows a conditioning's tokens.

The canvas gets the report as `ui["qwenbridge_report"][0]`: JSON text, laid out in `encoders/report.py`.
"""

import json

from comfy_api.latest import io

from ..encoders.conditioning import Conditioning
from ..encoders.report import conditioning_report
from .base import CATEGORY, Node


class Inspect(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeInspect",
            display_name="QwenBridge Inspect",
            category=CATEGORY,
            description="Shows the tokens that the model is really given: template, prompt and images, "
            "what was trimmed, and syntax that it reads literally. Needs no weights.",
            is_output_node=True,
            has_intermediate_output=True,
            inputs=[
                io.Conditioning.Input(
                    "conditioning", tooltip="From QwenBridge Encode, or from CLIP Text Encode with a QwenBridge CLIP."
                ),
            ],
            outputs=[io.String.Output(display_name="report", tooltip="What the node shows, as JSON text.")],
        )

    @classmethod
    def run(cls, conditioning: Conditioning) -> io.NodeOutput:
        report = json.dumps(conditioning_report(conditioning), ensure_ascii=False)
        return io.NodeOutput(report, ui={"qwenbridge_report": [report]})
