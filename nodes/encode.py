"""The node that encodes a prompt and its negative."""

from comfy.sd import CLIP
from comfy_api.latest import io

from ..encoders.conditioning import encode_prompts
from ..encoders.prepared import References
from ..encoders.prompt import OVERFLOW_MODES, Overflow
from . import family_titles
from .base import CATEGORY, Node, ReferencesSocket


class Encode(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeEncode",
            display_name="QwenBridge Encode",
            category=CATEGORY,
            description="Encodes a prompt and its negative exactly as typed, in the model's own template, "
            "and shows how many tokens they take.",
            has_intermediate_output=True,
            inputs=[
                io.Clip.Input("clip", tooltip=f"From a QwenBridge node, or a stock CLIP for {family_titles.ANY}."),
                io.String.Input(
                    "prompt",
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    tooltip="What to draw, in plain sentences. Brackets and braces are read as text, not as weights.",
                ),
                io.String.Input(
                    "negative_prompt",
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    tooltip="What to steer away from. It has no effect at cfg 1. Empty is the usual choice.",
                ),
                io.Combo.Input(
                    "overflow",
                    options=list(OVERFLOW_MODES),
                    tooltip=f"Past the length that {family_titles.WITH_TRAINED_LENGTH} were trained on: keep it all "
                    "with a notice, trim the end of your text, or stop with an error.",
                ),
                io.Boolean.Input(
                    "raw",
                    default=False,
                    tooltip="Add no template, and read typed markers such as <|im_start|> as control tokens.",
                ),
                ReferencesSocket.Input(
                    "references", optional=True, tooltip="Images to edit or draw from, from QwenBridge Images."
                ),
            ],
            outputs=[
                io.Conditioning.Output(display_name="positive", tooltip="The prompt, with the references."),
                io.Conditioning.Output(display_name="negative", tooltip="The negative prompt, with the references."),
                io.Int.Output(display_name="token_count", tooltip="The prompt's tokens, template and images included."),
            ],
        )

    @classmethod
    def run(
        cls,
        clip: CLIP,
        prompt: str,
        negative_prompt: str,
        overflow: Overflow,
        raw: bool,
        references: References | None = None,
    ) -> io.NodeOutput:
        encoded = encode_prompts(clip, prompt, negative_prompt, overflow=overflow, raw=raw, references=references)
        return io.NodeOutput(*encoded)
