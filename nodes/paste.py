"""The node that ends an inpainting workflow."""

import torch
from comfy_api.latest import io

from ..encoders.inpainting import paste_inpainted
from .base import CATEGORY, Node


class Paste(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgePaste",
            display_name="QwenBridge Paste",
            category=CATEGORY,
            description="Pastes the inpainted area into the original picture with a soft edge. "
            "The size and every pixel outside the mask stay as they were.",
            search_aliases=["inpaint", "composite", "stitch"],
            has_intermediate_output=True,
            inputs=[
                io.Image.Input("inpainted", tooltip="From VAE Decode. It is stretched to the original's size."),
                io.Image.Input("original", tooltip="The picture as it was loaded, before any scaling."),
                io.Mask.Input("mask", tooltip="The mask that also goes to Set Latent Noise Mask."),
                io.Int.Input(
                    "soft_edge",
                    default=16,
                    min=0,
                    max=512,
                    tooltip="Over how many pixels the new area fades in, inside the mask. 0 is a hard edge.",
                ),
            ],
            outputs=[io.Image.Output(tooltip="The original with its masked area replaced.")],
        )

    @classmethod
    def run(cls, inpainted: torch.Tensor, original: torch.Tensor, mask: torch.Tensor, soft_edge: int) -> io.NodeOutput:
        return io.NodeOutput(paste_inpainted(original, inpainted, mask, soft_edge))
