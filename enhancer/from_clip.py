"""Words from a text encoder that is a whole chat model: the pack's on MLX, or any that core can write with."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from comfy.sd import CLIP
from comfy.text_encoders.llama import BaseGenerate

from ..bridge import generation
from ..checkpoints.header import read_header
from ..encoders.passthrough import PassthroughEncoder
from ..encoders.vocabulary import qwen_vocabulary
from ..errors import QwenBridgeError
from ..families import TURN_END_ID
from .chat import TOP_K, TOP_P, Chat, OnToken, Request, Write
from .chat_families import THINK_TAGS
from .decoding import IncrementalTranscript, Transcript
from .reply import lead_in

_REMEDY = "Connect a Qwen3 text encoder, or disconnect clip and choose an llm_name."


def clip_chat(clip: CLIP, request: Request) -> Chat:
    if hasattr(clip.cond_stage_model, "writing"):
        return _qwen3_chat(request, partial(_write_on_mlx, clip))
    model = _language_model(clip)
    write = partial(_write_on_torch, clip, model)
    if TURN_END_ID in model.config.stop_tokens:
        return _qwen3_chat(request, write)
    # Core's tokenizers bring their own template, and decode every family's reasoning as think tags.
    opening, closing = _frame(clip, request.thinking)
    return Chat(
        ids=[*opening, *_spelled_out(clip, f"{request.instructions}\n\n{request.prompt}"), *closing],
        lead_in=lead_in(clip.decode(closing), THINK_TAGS),
        marks=THINK_TAGS,
        stop_ids=model.config.stop_tokens,
        transcript=Transcript(clip.decode),
        write=write,
    )


def _qwen3_chat(request: Request, write: Write) -> Chat:
    """In Qwen3's own template: those of the picture models have no system turn, and most no switch for thinking."""
    vocabulary = qwen_vocabulary()
    closing = "<|im_end|>\n<|im_start|>assistant\n" + ("" if request.thinking else "<think>\n\n</think>\n\n")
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
    return Chat(ids, lead_in(closing, THINK_TAGS), THINK_TAGS, generation.STOP_IDS, transcript, write)


def _write_on_mlx(clip: CLIP, ids: list[int], request: Request, on_token: OnToken) -> None:
    from ..engine.token_sampler import Sampling

    generation.require_head(clip.cond_stage_model.checkpoint)
    clip.load_model()
    sampling = Sampling(request.temperature, TOP_K, TOP_P, seed=request.seed)
    generation.write(clip.cond_stage_model, ids, request.max_tokens, sampling, on_token)


def _write_on_torch(clip: CLIP, model: torch.nn.Module, ids: list[int], request: Request, on_token: OnToken) -> None:
    """Core's loop has no callback, but it embeds each token as soon as it is drawn, which a torch hook can watch."""
    heard = []

    def watch(_: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs[0].numel() == 1:
            heard.append(int(inputs[0]))
            on_token(heard[-1])

    with model.embed_tokens.register_forward_pre_hook(watch):
        written = clip.generate(
            {clip.tokenizer.clip_name: [[(token, 1.0) for token in ids]]},
            do_sample=request.temperature > 0,
            max_length=request.max_tokens,
            temperature=request.temperature,
            top_k=TOP_K,
            top_p=TOP_P,
            seed=request.seed,
        )
    for token in written[len(heard) :]:
        on_token(token)


def _language_model(clip: CLIP) -> Any:
    """The decoder in one of core's text encoders, if it can write."""
    encoder = clip.cond_stage_model
    if isinstance(encoder, PassthroughEncoder):
        raise QwenBridgeError(f"This CLIP only tokenizes: it has no weights to write text with. {_REMEDY}")
    model = next((module.model for module in encoder.modules() if isinstance(module, BaseGenerate)), None)
    if (
        model is None
        or model.norm is None
        or not hasattr(model.config, "stop_tokens")
        or not hasattr(encoder, "generate")
    ):
        raise QwenBridgeError(
            f"This CLIP ({type(encoder).__name__}) only encodes: it has no output head to write text with. {_REMEDY}"
        )
    if hasattr(model, "lm_head") and (file := _file_without_head(clip)):
        raise QwenBridgeError(generation.NO_HEAD.format(name=file.name))
    return model


def _file_without_head(clip: CLIP) -> Path | None:
    """Core builds a head that its file lacks, and would write with whatever that memory holds."""
    _, (paths, *_) = clip.patcher.cached_patcher_init or (None, ((),))
    files = [Path(path) for path in ([paths] if isinstance(paths, str) else paths)]
    if len(files) != 1 or files[0].suffix != ".safetensors":
        return None
    return None if any("lm_head." in name for name in read_header(files[0]).entries) else files[0]


def _frame(clip: CLIP, thinking: bool) -> tuple[list[int], list[int]]:
    """The ids that core's template puts before and after a text: all that two different texts have in common."""
    rows = []
    for text in ("1", "2"):
        ((row,),) = clip.tokenize(text, skip_template=False, min_length=1, thinking=thinking).values()
        rows.append([token for token, _ in row])
    place = next(index for index, pair in enumerate(zip(*rows, strict=True)) if pair[0] != pair[1])
    return rows[0][:place], rows[0][place + 1 :]


def _spelled_out(clip: CLIP, text: str) -> list[int]:
    """The ids of `text`, cut after every bracket that could open a marker, and past core's prompt syntax."""
    row_tokenizer = getattr(clip.tokenizer, clip.tokenizer.clip)
    added = len(row_tokenizer.tokenizer("")["input_ids"])  # a start token, with some
    pieces = re.split(r"(?<=[<\[])", text)
    return [token for piece in pieces for token in row_tokenizer.tokenizer(piece)["input_ids"][added:]]
