"""The node that has a chat model rewrite a prompt."""

from functools import partial
from typing import Any

from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.sd import CLIP
from comfy.utils import ProgressBar
from comfy_api.latest import io

from ..enhancer.chat import Chat, Request
from ..enhancer.from_clip import clip_chat
from ..enhancer.from_folder import folder_source
from ..enhancer.instructions import DEFAULT_INSTRUCTIONS
from ..enhancer.llm_folder import NO_LLM, folder_stamp, llm_folders
from ..enhancer.reply import Reply
from ..enhancer.rewrite import rewrite
from ..errors import QwenBridgeError
from ..families import MAX_PROMPT_TOKENS
from ..notices import notify
from . import family_titles
from .base import CATEGORY, Node, send_from_running_node


class Enhance(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeEnhance",
            display_name="QwenBridge Enhance",
            category=CATEGORY,
            description="Rewrites a short prompt as the long, concrete kind that these models want, with the text "
            "encoder that you already have or a chat model from models/LLM.",
            search_aliases=["prompt enhancer", "rewrite prompt", "LLM"],
            has_intermediate_output=True,
            inputs=[
                io.String.Input(
                    "prompt",
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    tooltip="Your idea, in any language. Put lettering that must appear in double quotes.",
                ),
                io.Clip.Input(
                    "clip",
                    optional=True,
                    tooltip=f"The text encoder of {family_titles.WITH_ENCODER}, which is a whole chat "
                    f"model. For {family_titles.WITHOUT_ENCODER}, leave this empty and choose an llm_name.",
                ),
                io.Combo.Input(
                    "llm_name",
                    options=[NO_LLM, *llm_folders()],
                    default=NO_LLM,
                    tooltip="A chat model's folder in models/LLM. It is used when no clip is connected.",
                ),
                io.String.Input(
                    "instructions",
                    multiline=True,
                    dynamic_prompts=False,
                    default=DEFAULT_INSTRUCTIONS,
                    tooltip="What the chat model is to do with your prompt. Empty means the default instructions.",
                ),
                io.Boolean.Input(
                    "thinking",
                    default=False,
                    tooltip="Let the model reason first, if it can. Slower, and reasoning counts towards max_tokens.",
                ),
                io.Int.Input(
                    "max_tokens",
                    default=1024,
                    min=1,
                    max=MAX_PROMPT_TOKENS,
                    tooltip="The longest reply. A prompt takes about 300 tokens, reasoning far more.",
                ),
                io.Float.Input(
                    "temperature",
                    default=0.7,
                    min=0.0,
                    max=2.0,
                    step=0.05,
                    tooltip="How freely words are chosen. 0 always takes the likeliest, so the seed has no effect.",
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=0xFFFFFFFFFFFFFFFF,
                    control_after_generate=io.ControlAfterGenerate.fixed,
                    tooltip="The same seed gives the same text. While it is fixed, the prompt is generated only once.",
                ),
            ],
            outputs=[
                io.String.Output(display_name="prompt", tooltip="The new prompt, or yours if the model wrote none."),
                io.String.Output(display_name="reasoning", tooltip="What the model thought first, if anything."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return str(folder_stamp(inputs.get("llm_name")))

    @classmethod
    def run(
        cls,
        prompt: str,
        llm_name: str,
        instructions: str,
        thinking: bool,
        max_tokens: int,
        temperature: float,
        seed: int,
        clip: CLIP | None = None,
    ) -> io.NodeOutput:
        bar = ProgressBar(max_tokens)

        def progress(tokens: int) -> None:
            throw_exception_if_processing_interrupted()  # the bar only does so when it moves
            bar.update_absolute(tokens)

        request = Request(prompt, instructions, thinking, max_tokens, temperature, seed)
        reply = rewrite(request, partial(_open_chat, clip, llm_name), _stream, progress)
        return io.NodeOutput(*reply, ui={"qwenbridge_stream": [reply._asdict()]})


def _open_chat(clip: CLIP | None, llm_name: str, request: Request) -> Chat:
    if clip is not None:
        if llm_name != NO_LLM:
            notify(f"The connected clip generates the prompt. Disconnect it to use {llm_name}.")
        return clip_chat(clip, request)
    if llm_name == NO_LLM:
        raise QwenBridgeError(
            "There is no model to generate with. Connect a clip, or put a chat model's folder in models/LLM and "
            "choose it as llm_name."
        )
    return folder_source(llm_name).chat(request)


def _stream(reply: Reply) -> None:
    send_from_running_node("qwenbridge.stream", **reply._asdict())
