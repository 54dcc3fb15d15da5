"""The node that loads a model with its text encoder and VAE."""

from typing import Any

from comfy_api.latest import io

from .. import demo
from ..loading.folders import MODELS, NONE, TEXT_ENCODERS, VAES
from ..loading.loaders import load
from . import family_titles
from .base import CATEGORY, Node
from .engine_inputs import engine_inputs, vae_channels_input

_VAE_OUTPUT = 2


class Loader(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeLoader",
            display_name="QwenBridge Loader",
            category=CATEGORY,
            description=f"Loads {family_titles.ANY} from the files that you already "
            "have, on MLX or torch. The family and number format come from the file.",
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=[demo.NAME, *MODELS.names()],
                    tooltip="A .safetensors or .gguf file in models/diffusion_models or models/checkpoints. "
                    "The built-in demo draws coloured shapes and needs no download.",
                ),
                io.Combo.Input(
                    "text_encoder_name",
                    options=[NONE, *TEXT_ENCODERS.names()],
                    tooltip=f"A file in models/text_encoders; none for {family_titles.WITHOUT_ENCODER}, "
                    "or to use the one that comes with an all-in-one model.",
                ),
                io.Combo.Input(
                    "vae_name",
                    options=[NONE, *VAES.names()],
                    tooltip=f"A file in models/vae; none for {family_titles.WITHOUT_VAE}, "
                    "or to use the one that comes with an all-in-one model.",
                ),
                *engine_inputs(),
                vae_channels_input(),
            ],
            outputs=[
                io.Model.Output(tooltip="For QwenBridge Sampler or any stock sampler."),
                io.Clip.Output(tooltip="The text encoder, or without one a CLIP that only tokenizes."),
                io.Vae.Output(tooltip=f"The VAE. For {family_titles.WITHOUT_VAE} it only converts pixels."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, model_name: str, text_encoder_name: str, vae_name: str) -> bool:
        """Names that are not listed pass: loading refuses them, and can say which file fits."""
        return True

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        folders = {"model_name": MODELS, "text_encoder_name": TEXT_ENCODERS, "vae_name": VAES}
        return str([each.stamp(inputs.get(name)) for name, each in folders.items()])

    @classmethod
    def run(cls, **settings: Any) -> io.NodeOutput:
        link = [cls.hidden.unique_id, _VAE_OUTPUT]
        vae_is_used = any(link in node["inputs"].values() for node in (cls.hidden.prompt or {}).values())
        return io.NodeOutput(*load(**settings, vae_is_used=vae_is_used))
