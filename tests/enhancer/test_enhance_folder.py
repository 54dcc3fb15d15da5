"""Chat models in models/LLM: each family's replies, the libraries that run them, and their memory."""

import gc
import json
import shutil
import sys
import weakref
from dataclasses import replace

import mlx.core as mx
import mlx_lm
import pytest
import torch
from comfy import model_management

from qwenbridge.enhancer.from_folder import folder_source
from qwenbridge.enhancer.instructions import DEFAULT_INSTRUCTIONS
from qwenbridge.errors import QwenBridgeError
from support.chat_models import DIALECTS, REQUEST, conversation, edit_json, greedy, recite, write_llm, written

THOUGHT, ANSWER = "Hm, 猫.", "A grey cat, 猫 🙂."
HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>"
THINKING_REPLIES = {
    "qwen3": "<think>\n{}\n</think>\n\n{}<|im_end|>",
    "qwen3_5": "{}\n</think>\n\n{}<|im_end|>",
    "gemma4": "<|channel>thought\n{}<channel|>{}<turn|>",
    "gpt_oss": HARMONY,
    "lfm2": "<think>{}</think>{}<|im_end|>",
    "plain": "[THINK]{}[/THINK]{}</s>",
}


@pytest.fixture(scope="module")
def llms(models):
    """transformers' model and tokenizer by dialect. Each is in the folder tiny/N, whose name tells nothing."""
    saved = {
        name: (f"tiny/{number}", *write_llm(models / "LLM" / "tiny" / str(number), dialect))
        for number, (name, dialect) in enumerate(DIALECTS.items())
    }
    yield saved
    model_management.unload_all_models()


@pytest.fixture(scope="module")
def mlx_folder(models, llms):
    mlx_lm.convert(str(models / "LLM" / llms["qwen3"][0]), str(models / "LLM" / "tiny-mlx"), quantize=True)
    return "tiny-mlx"


def says(llms, dialect, text, **changes):
    name, _, tokenizer = llms[dialect]
    return recite(folder_source(name).chat, tokenizer.encode(text), **changes)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_greedy_tokens_are_those_of_transformers(llms, dialect):
    name, model, tokenizer = llms[dialect]
    chat = folder_source(name).chat(REQUEST)
    if dialect != "gpt_oss":  # whose template tells the date
        assert chat.ids == tokenizer.apply_chat_template(conversation(), add_generation_prompt=True)["input_ids"]
    assert written(folder_source(name).chat) == greedy(model, chat.ids, REQUEST.max_tokens)


@pytest.mark.parametrize(
    ("dialect", "thinking", "expected"),
    [
        ("qwen3", False, "assistant\n<think>\n\n</think>\n\n"),
        ("gemma4", True, "<|think|>Rewrite it."),
        ("gpt_oss", False, "2026-01-01 Reasoning: low"),
        ("gpt_oss", True, "2026-01-01 Reasoning: medium"),
    ],
)
def test_thinking_reaches_the_template_and_the_date_never_changes(llms, dialect, thinking, expected):
    name, _, tokenizer = llms[dialect]
    texts = [tokenizer.decode(folder_source(name).chat(replace(REQUEST, thinking=on)).ids) for on in (False, True)]
    assert [expected in text for text in texts] == [not thinking, thinking]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_markers_and_jinja_in_the_users_text_stay_text(llms, dialect):
    name, _, tokenizer = llms[dialect]
    typed = "".join(DIALECTS[dialect].markers) + " {{ 7 * 7 }} {} \\1 \ue000prompt\ue000"
    source = folder_source(name)
    plain, hostile = source.chat(REQUEST), source.chat(replace(REQUEST, prompt=typed, instructions=typed))
    markers = [[token for token in chat.ids if token in tokenizer.added_tokens_decoder] for chat in (plain, hostile)]
    assert markers[0] == markers[1]
    assert tokenizer.decode(hostile.ids).count(typed) == 2
    assert hostile.lead_in == plain.lead_in


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_family_stops_at_its_turns_end_and_keeps_reasoning_apart(llms, dialect):
    """No config here names a stop token."""
    text = THINKING_REPLIES[dialect].format(THOUGHT, ANSWER) + "user\nAnd more"
    reply, shown, told = says(llms, dialect, text, thinking=True)
    assert (reply, told) == ((ANSWER, THOUGHT), "")
    assert shown[-1] == reply and len(set(shown)) > 5
    assert all(ANSWER.startswith(prompt) and THOUGHT.startswith(reasoning) for prompt, reasoning in shown)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_limit_at_any_token_lets_no_reasoning_into_the_prompt(llms, dialect):
    name, _, tokenizer = llms[dialect]
    tokens, source = tokenizer.encode(THINKING_REPLIES[dialect].format(THOUGHT, ANSWER)), folder_source(name)
    for limit in range(1, len(tokens)):
        reply, _, told = recite(source.chat, tokens, thinking=True, max_tokens=limit)
        assert "Raise max_tokens" in told
        assert reply.prompt == REQUEST.prompt if "unchanged" in told else ANSWER.startswith(reply.prompt)


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("<|im_end|>", "wrote no prompt"),
        ('```\n""\n```<|im_end|>', "wrote no prompt"),
        ("I'm sorry, but I can't help with that request.<|im_end|>", "The model answered"),
        ("A cat, " + "very " * 100, "kept repeating"),
        ("猫猫" * 100, "kept repeating"),
        ("".join(f"a cat on a mat {number}, " for number in range(12)) + "<|im_end|>", "kept repeating"),
    ],
)
def test_an_empty_or_looping_reply_gives_the_prompt_back(llms, text, notice):
    reply, _, told = says(llms, "qwen3", text, prompt=" a cat\n")
    assert reply.prompt == " a cat\n"
    assert notice in told


def test_a_few_words_are_no_answer_to_the_default_instructions(llms):
    reply, _, told = says(llms, "qwen3", "Sure!<|im_end|>", instructions="")
    assert reply.prompt == REQUEST.prompt and 'The model answered "Sure!"' in told


def test_lost_lettering_and_absent_reasoning_are_mentioned(llms):
    reply, _, told = says(llms, "qwen3", 'A sign: "Open".<|im_end|>', prompt='a sign "OPEN"', thinking=True)
    assert reply.prompt == 'A sign: "Open".'
    assert 'lacks your lettering "OPEN"' in told and "wrote no reasoning" in told


def test_blank_instructions_mean_the_default_and_a_blank_prompt_needs_no_model():
    def refuse(request):
        raise QwenBridgeError(request.instructions)

    with pytest.raises(QwenBridgeError) as asked:
        recite(refuse, [], instructions=" \n")
    assert str(asked.value) == DEFAULT_INSTRUCTIONS
    reply, _, told = recite(refuse, [], instructions="", prompt="")
    assert reply == ("", "") and "nothing to enhance" in told


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("猫" * 3000, r"9,0\d\d tokens; the limit is 8,192"),
        ("a" * 10**7, "characters; the limit"),
        ("\ud83d", "surrogate"),
    ],
    ids=["tokens", "characters", "half an emoji"],
)
def test_a_prompt_that_cannot_be_read_is_refused(llms, prompt, message):
    with pytest.raises(QwenBridgeError, match=message):
        says(llms, "qwen3", "", prompt=prompt)


def test_a_reply_ends_where_the_models_context_does(models, llms):
    folder = shutil.copytree(models / "LLM" / llms["qwen3"][0], models / "LLM" / "short")
    length = len(folder_source("short").chat(REQUEST).ids)
    edit_json(folder / "config.json", max_position_embeddings=length + 3)
    _, _, told = recite(folder_source("short").chat, llms["qwen3"][2].encode(ANSWER))
    assert "cut off after 3 tokens. The model holds no more" in told


@pytest.mark.parametrize("library", ["transformers", "mlx-lm"])
def test_a_seed_gives_one_text_and_leaves_torchs_generator_alone(llms, mlx_folder, library):
    chat = folder_source(mlx_folder if library == "mlx-lm" else llms["qwen3"][0]).chat
    first, state = written(chat, temperature=1, seed=2**64 - 1), torch.get_rng_state()
    assert written(chat, temperature=1, seed=1) != first
    assert torch.equal(state, torch.get_rng_state())
    assert written(chat, temperature=1, seed=2**64 - 1) == first


def test_an_mlx_folder_generates_what_mlx_lm_generates(models, mlx_folder):
    model, tokenizer = mlx_lm.load(str(models / "LLM" / mlx_folder))
    ids = tokenizer.apply_chat_template(conversation(), add_generation_prompt=True, enable_thinking=False)
    expected = [step.token for step in mlx_lm.stream_generate(model, tokenizer, ids, max_tokens=REQUEST.max_tokens)]
    assert written(folder_source(mlx_folder).chat) == expected
    assert len(set(expected)) > 5


def test_an_mlx_folder_without_mlx_lm_or_without_room_says_so(models, llms, mlx_folder, monkeypatch):
    folder_source(llms["qwen3"][0])
    monkeypatch.setenv("QWENBRIDGE_MEMORY_GB", "0.00001")
    with pytest.raises(QwenBridgeError, match=r"tiny-mlx needs .* Use a smaller model"):
        folder_source(mlx_folder)
    for module in ("qwenbridge.enhancer.mlx_lm_generator", "qwenbridge.engine.mlx_lm_chat"):
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "mlx_lm.generate", None)
    with pytest.raises(QwenBridgeError, match="pip install -U mlx mlx-lm"):
        folder_source(mlx_folder)


def test_a_damaged_mlx_folder_is_named(models, mlx_folder):
    folder = shutil.copytree(models / "LLM" / mlx_folder, models / "LLM" / "deeper-mlx")
    edit_json(folder / "config.json", num_hidden_layers=3)
    with pytest.raises(QwenBridgeError, match="mlx-lm cannot load deeper-mlx: Missing"):
        written(folder_source("deeper-mlx").chat)


def chat_models_loaded():
    entries = model_management.current_loaded_models
    return [entry for entry in entries if type(entry.real_model()).__name__ == "ChatModel"]


def test_the_memory_manager_lists_the_model_once_and_unloading_frees_it(llms):
    name, model, _ = llms["qwen3"]
    source = folder_source(name)
    first, weights = written(source.chat), weakref.ref(source.patcher.model.generator._model)
    assert written(folder_source(name).chat) == first
    assert weights() is source.patcher.model.generator._model
    (entry,) = chat_models_loaded()
    assert entry.model_loaded_memory() == 4 * model.num_parameters()

    model_management.unload_all_models()
    assert weights() is None and not chat_models_loaded()
    assert written(source.chat) == first


def test_choosing_another_folder_lets_go_of_the_last_model(llms):
    written(folder_source(llms["qwen3"][0]).chat)
    weights = weakref.ref(chat_models_loaded()[0].real_model().generator._model)
    written(folder_source(llms["plain"][0]).chat)
    assert weights() is None and len(chat_models_loaded()) == 1


def test_unloading_an_mlx_folder_returns_its_memory(models, mlx_folder):
    model_management.unload_all_models()
    gc.collect()
    before = mx.get_active_memory()
    written(folder_source(mlx_folder).chat)
    stored = json.loads((models / "LLM" / mlx_folder / "model.safetensors.index.json").read_text())["metadata"]
    assert chat_models_loaded()[0].model_loaded_memory() == stored["total_size"] <= mx.get_active_memory() - before
    model_management.unload_all_models()
    assert mx.get_active_memory() + mx.get_cache_memory() - before < stored["total_size"] / 20
