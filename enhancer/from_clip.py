"""Words from a text encoder that is a whole chat model: the pack's on MLX, or any that core can generate with."""

import re
from functools import partial
from typing import Any

import torch
from comfy.sd import CLIP
from comfy.text_encoders.llama import BaseGenerate

from .. import host
from ..bridge.on_mlx import generation
from ..bridge.on_mlx.clip import MlxEncoder
from ..checkpoints.qwen import WIDEST_TIED, require_head
from ..checkpoints.safetensors_file import read_safetensors
from ..encoders.passthrough import PassthroughEncoder
from ..encoders.vocabulary import qwen_vocabulary
from ..errors import QwenBridgeError
from ..families import TURN_END_ID
from ..notices import warn
from .chat import TOP_K, TOP_P, Chat, Generate, OnToken, Request
from .chat_families import THINK_TAGS, THOUGHT_CHANNEL, Marks
from .decoding import IncrementalTranscript, Transcript
from .reply import lead_in

_REMEDY = "Connect a Qwen text encoder from a QwenBridge loader, or disconnect clip and choose an llm_name."
# Core decodes every family's reasoning as think tags, but Gemma 4's opening only once it is complete.
_CORE_MARKS = Marks((*THINK_TAGS.reasoning, *THOUGHT_CHANNEL.reasoning), THINK_TAGS.answer)


def clip_chat(clip: CLIP, request: Request) -> Chat:
    encoder = clip.cond_stage_model
    if isinstance(encoder, MlxEncoder):
        require_head(encoder.checkpoint)
        return _qwen3_chat(request, partial(_generate_on_mlx, clip), encoder.checkpoint.architecture.kind != "Qwen3")
    generator = _core_generator(clip)
    model = generator.model
    generate = partial(_generate_on_torch, clip, model)
    if TURN_END_ID in model.config.stop_tokens:
        return _qwen3_chat(request, generate, hasattr(generator, "visual"))
    opening, closing = _frame(clip, request.thinking)
    if not closing:
        warn("ComfyUI has no chat template for this CLIP, so it may go on with your text instead of rewriting it.")
    return Chat(
        ids=[*opening, *_spelled_out(clip, f"{request.instructions}\n\n{request.prompt}"), *closing],
        lead_in=lead_in(clip.decode(closing), _CORE_MARKS),
        marks=_CORE_MARKS,
        stop_ids=model.config.stop_tokens,
        transcript=Transcript(clip.decode),
        generate=generate,
    )


def _qwen3_chat(request: Request, generate: Generate, is_vl: bool) -> Chat:
    """In the language model's own template, not the picture model's. A VL model's has no switch for thinking."""
    vocabulary = qwen_vocabulary()
    closing = "<|im_end|>\n<|im_start|>assistant\n" + ("" if request.thinking or is_vl else "<think>\n\n</think>\n\n")
    ids = vocabulary.encode_parts(
        [
            ("<|im_start|>system\n", True),
            (request.instructions, False),
            ("<|im_end|>\n<|im_start|>user\n", True),
            (request.prompt, False),
            (closing, True),
        ]
    )
    transcript = IncrementalTranscript(vocabulary.tokenizer, kept=THINK_TAGS.tokens)
    return Chat(ids, lead_in(closing, THINK_TAGS), THINK_TAGS, generation.STOP_IDS, transcript, generate)


def _generate_on_mlx(clip: CLIP, ids: list[int], request: Request, on_token: OnToken) -> None:
    from ..engine.token_sampler import Sampling

    clip.load_model()
    sampling = Sampling(request.temperature, TOP_K, TOP_P, seed=request.seed)
    generation.stream_tokens(clip.cond_stage_model, ids, request.max_tokens, sampling, on_token)


def _generate_on_torch(clip: CLIP, model: Any, ids: list[int], request: Request, on_token: OnToken) -> None:
    """Core's loop has no callback, but it embeds each token as soon as it is drawn, which a torch hook can watch."""
    heard = []

    def watch(_: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs[0].numel() == 1:
            heard.append(int(inputs[0]))
            on_token(heard[-1])

    with model.embed_tokens.register_forward_pre_hook(watch):
        generated = clip.generate(
            {next(iter(clip.tokenize(""))): [[(token, 1.0) for token in ids]]},
            do_sample=request.temperature > 0,
            max_length=request.max_tokens,
            temperature=request.temperature,
            top_k=TOP_K,
            top_p=TOP_P,
            seed=request.seed,
        )
    for token in generated[len(heard) :]:  # later ComfyUIs do not embed the last one
        on_token(token)


def _core_generator(clip: CLIP) -> Any:
    """The language model in one of core's text encoders, if it can generate."""
    encoder = clip.cond_stage_model
    if isinstance(encoder, PassthroughEncoder):
        raise QwenBridgeError(f"This CLIP only tokenizes: it has no weights to generate text with. {_REMEDY}")
    generator = next((module for module in encoder.modules() if isinstance(module, BaseGenerate)), None)
    if generator is None or not hasattr(encoder, "generate") or not _has_head(generator.model, clip):
        raise QwenBridgeError(
            f"This CLIP ({type(encoder).__name__}) only encodes: it has no output head to generate text with. {_REMEDY}"
        )
    return generator


def _has_head(model: Any, clip: CLIP) -> bool:
    """Core would generate with the embeddings where they are no head, or with a head that its file never filled."""
    if model.norm is None or not hasattr(model.config, "stop_tokens"):
        return False
    if not hasattr(model, "lm_head"):
        return TURN_END_ID not in model.config.stop_tokens or model.config.hidden_size <= WIDEST_TIED
    files = host.source_files(clip.patcher)
    if not files or any(file.suffix != ".safetensors" for file in files):
        return True
    return any("lm_head." in name for file in files for name in read_safetensors(file).tensors)


def _frame(clip: CLIP, thinking: bool) -> tuple[list[int], list[int]]:
    """The ids that core's template puts before and after a text: all that two different texts have in common."""
    sequences, pad = [], getattr(clip.tokenizer, clip.tokenizer.clip).pad_token
    for text in ("1", "2"):
        ((sequence,),) = clip.tokenize(text, skip_template=False, min_length=1, thinking=thinking).values()
        sequences.append([token for token, _ in sequence if token != pad])
    place = next(index for index, pair in enumerate(zip(*sequences, strict=True)) if pair[0] != pair[1])
    return sequences[0][:place], sequences[0][place + 1 :]


def _spelled_out(clip: CLIP, text: str) -> list[int]:
    """The ids of `text`, cut after every bracket that could open a marker, and past core's prompt syntax."""
    inner_tokenizer = getattr(clip.tokenizer, clip.tokenizer.clip)
    added = len(inner_tokenizer.tokenizer("")["input_ids"])  # a start token, with some
    pieces = re.split(r"(?<=[<\[])", text)
    return [token for piece in pieces for token in inner_tokenizer.tokenizer(piece)["input_ids"][added:]]
