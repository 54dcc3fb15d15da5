"""The node that has a model follow a control image."""

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from comfy_api.latest import io

from ..bridge.apply_control import apply_control
from ..bridge.control import Images
from ..loading.stock_models import origin_of
from . import family_titles
from .base import CATEGORY, Node


class ControlNet(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def percent(name: str, default: float, tooltip: str) -> io.Float.Input:
            return io.Float.Input(name, optional=True, default=default, min=0.0, max=1.0, step=0.01, tooltip=tooltip)

        return io.Schema(
            node_id="QwenBridgeControlNet",
            display_name="QwenBridge ControlNet",
            category=CATEGORY,
            description="Has the picture follow edges, depth or a pose, or inpaints, with a Fun ControlNet Union.",
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("model", tooltip=f"{family_titles.WITH_CONTROLNET}, from any loader."),
                io.ModelPatch.Input("model_patch", tooltip="From QwenBridge ControlNet Loader."),
                io.Vae.Input("vae", tooltip="The model's, which encodes the images."),
                io.Float.Input(
                    "strength", default=1.0, min=-10.0, max=10.0, step=0.01, tooltip="1 is as trained, and 0 is off."
                ),
                io.Image.Input("image", optional=True, tooltip="Edges, depth or a pose, best at the picture's size."),
                io.Image.Input("inpaint_image", optional=True, tooltip="A picture to keep outside the mask."),
                io.Mask.Input("mask", optional=True, tooltip="Where to draw inpaint_image anew."),
                percent("start_percent", 0.0, "The share of the run after which it begins to act."),
                percent("end_percent", 1.0, "The share of the run after which it stops."),
            ],
            outputs=[io.Model.Output(tooltip="For a sampler, or for another ControlNet.")],
        )

    @classmethod
    def run(
        cls,
        model: ModelPatcher,
        model_patch: ModelPatcher,
        vae: VAE,
        strength: float,
        start_percent: float = 0.0,
        end_percent: float = 1.0,
        **images: torch.Tensor,
    ) -> io.NodeOutput:
        percents = start_percent, end_percent
        return io.NodeOutput(
            apply_control(model, origin_of(model), model_patch, vae, Images(**images), strength, percents)
        )
