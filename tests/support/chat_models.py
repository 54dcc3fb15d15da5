"""Tiny chat model folders: real architectures and tokenizers, with templates that spell each family's turns."""

import json
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from qwenbridge import notices
from qwenbridge.enhancer.chat import Request
from qwenbridge.enhancer.instructions import DEFAULT_INSTRUCTIONS
from qwenbridge.enhancer.rewrite import rewrite

REQUEST = Request("a cat", "Rewrite it.", thinking=False, max_tokens=12, temperature=0, seed=0)
NODE_INPUTS = vars(REQUEST) | {"llm_name": "none"}
VOCABULARY = 512


class Dialect(NamedTuple):
    model_type: str
    markers: tuple[str, ...]  # the first is the tokenizer's eos_token
    template: str
    is_sentencepiece: bool = False


def _turns(turn, closing, opening=""):
    return (
        f"{opening}{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{closing}{{% endif %}}"
    )


_CHATML = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}"
_ASSISTANT = "<|im_start|>assistant\n"
_CHATML_MARKERS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>")
DIALECTS = {
    "qwen3": Dialect(
        "qwen3",
        _CHATML_MARKERS,
        _turns(_CHATML, _ASSISTANT + "{{ '' if enable_thinking else '<think>\n\n</think>\n\n' }}"),
    ),
    "qwen3_5": Dialect(
        "qwen3_5_text",
        _CHATML_MARKERS,
        _turns(_CHATML, _ASSISTANT + "<think>\n{{ '' if enable_thinking else '\n</think>\n\n' }}"),
    ),
    "gemma4": Dialect(
        "gemma4_text",
        ("<eos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>"),
        _turns(
            "<|turn>{{ m.role }}\n{{ '<|think|>' if enable_thinking and loop.first }}{{ m.content }}<turn|>{{ '\n' }}",
            "<|turn>model\n{{ '' if enable_thinking else '<|channel>thought\n<channel|>' }}",
        ),
        is_sentencepiece=True,
    ),
    "gpt_oss": Dialect(
        "gpt_oss",
        ("<|endoftext|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|return|>"),
        _turns(
            "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>",
            "<|start|>assistant",
            "<|start|>system<|message|>{{ strftime_now('%Y-%m-%d') }} Reasoning: {{ reasoning_effort }}<|end|>",
        ),
    ),
    "lfm2": Dialect("lfm2", _CHATML_MARKERS, _turns(_CHATML, _ASSISTANT)),
    "plain": Dialect(
        "llama",
        ("</s>", "[INST]", "[/INST]", "[THINK]", "[/THINK]"),
        _turns("[INST]{{ m.content }}[/INST]", ""),
        is_sentencepiece=True,
    ),
}
_ARCHITECTURE_SETTINGS = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    },
    "gemma4_text": {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@cache
def _trained(is_sentencepiece):
    """Either kind spells what its few merges lack in bytes. The SentencePiece one is laid out as Llama 2's."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=is_sentencepiece))
    if is_sentencepiece:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
        start = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        start = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator([DEFAULT_INSTRUCTIONS], trainers.BpeTrainer(vocab_size=400, **start))
    return json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})


def tiny_tokenizer(dialect):
    """As in the published vocabularies, think tags are added tokens but not special ones."""
    tokenizer = Tokenizer.from_str(_trained(dialect.is_sentencepiece))
    for marker in dialect.markers:
        tokenizer.add_tokens([AddedToken(marker, special=not marker.endswith("think>"), normalized=False)])
    return tokenizer


def write_llm(folder, dialect=DIALECTS["qwen3"]):
    """Saves a folder as transformers does, and returns the model and the tokenizer."""
    config = transformers.AutoConfig.for_model(
        dialect.model_type,
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        tie_word_embeddings=False,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **_ARCHITECTURE_SETTINGS.get(dialect.model_type, {}),
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = 0.2 * torch.randn(parameter.shape, generator=generator)
        parameter.copy_(noise if parameter.ndim > 1 else 1 + noise)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer(dialect), eos_token=dialect.markers[0], chat_template=dialect.template
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")


def conversation(request=REQUEST):
    return [{"role": "system", "content": request.instructions}, {"role": "user", "content": request.prompt}]


def greedy(model, ids, count, **inputs):
    """What transformers' own `generate` writes after `ids`."""
    row = torch.tensor([list(ids)])
    output = model.generate(row, attention_mask=torch.ones_like(row), max_new_tokens=count, do_sample=False, **inputs)
    return output[0, len(ids) :].tolist()


def written(open_chat, **changes):
    """The tokens that a source of words gives."""
    request, tokens = replace(REQUEST, **changes), []
    chat = open_chat(request)
    chat.generate(chat.ids, request, tokens.append)
    return tokens


def recite(open_chat, tokens, **changes):
    """Runs the enhancer on a reply that is given, since random weights say nothing. Returns the reply, the
    replies shown on the way, and the notices."""

    def generate(ids, request, on_token):
        for token in tokens[: request.max_tokens]:
            on_token(token)

    shown, request = [], replace(REQUEST, **({"max_tokens": 1000} | changes))
    with notices.collect() as given:
        reply = rewrite(
            request, lambda asked: replace(open_chat(asked), generate=generate), shown.append, lambda _: None
        )
    return reply, shown, "\n".join(given)
