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
from ..notices import notify, warn
from . import family_titles
from .base import CATEGORY, Node
from .jobs import REPLY_KEY, save_replies, send_from_running_node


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
                    lazy=True,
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
                io.String.Input(
                    "kept_prompt",
                    optional=True,
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    tooltip="A text here goes on as it is, and no chat model is needed. Keep puts the new prompt "
                    "here for you to edit. Empty it to generate again.",
                ),
            ],
            outputs=[
                io.String.Output(display_name="prompt", tooltip="The new prompt, or yours if the model wrote none."),
                io.String.Output(display_name="reasoning", tooltip="What the model thought first, if anything."),
            ],
        )

    @classmethod
    def validate_inputs(cls, llm_name: str | None, kept_prompt: str | None = "") -> bool | str:
        """A kept prompt runs where the chat model is missing. An input that comes by a link is None here."""
        if kept_prompt is None or kept_prompt.strip() or llm_name in (None, NO_LLM, *llm_folders()):
            return True
        return f"models/LLM has no chat model called {llm_name}. Choose another llm_name, or press Keep on the node."

    @classmethod
    def check_lazy_status(cls, kept_prompt: str | None = "", **inputs: Any) -> list[str]:
        return ["clip"] if "clip" in inputs and not (kept_prompt or "").strip() else []

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        save_replies()  # this is the only call that a cached node gets in a job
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
        kept_prompt: str = "",
    ) -> io.NodeOutput:
        if kept_prompt.strip():
            notify("kept_prompt goes on as it is, and the other inputs are not used. Empty it to generate again.")
            return _output(Reply(kept_prompt, ""))
        if clip is not None and llm_name != NO_LLM:
            warn(f"llm_name is not used while clip is connected. Disconnect clip to use {llm_name}.")
        bar = ProgressBar(max_tokens)

        def progress(tokens: int) -> None:
            throw_exception_if_processing_interrupted()  # the bar only does so when it moves
            bar.update_absolute(tokens)

        request = Request(prompt, instructions, thinking, max_tokens, temperature, seed)
        return _output(rewrite(request, partial(_open_chat, clip, llm_name), _stream, progress))


def _output(reply: Reply) -> io.NodeOutput:
    return io.NodeOutput(*reply, ui={REPLY_KEY: [reply._asdict()]})


def _open_chat(clip: CLIP | None, llm_name: str, request: Request) -> Chat:
    if clip is not None:
        return clip_chat(clip, request)
    if llm_name == NO_LLM:
        raise QwenBridgeError(
            "There is no model to generate with. Connect a clip, or put a chat model's folder in models/LLM and "
            "choose it as llm_name."
        )
    return folder_source(llm_name).chat(request)


def _stream(reply: Reply) -> None:
    send_from_running_node("qwenbridge.stream", **reply._asdict())
