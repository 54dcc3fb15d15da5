"""Reading a reply: its tokens as text, its reasoning apart from its answer, and the wrapping taken off."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge.encoders.vocabulary import qwen_vocabulary
from qwenbridge.enhancer.chat_families import GEMMA4, GPT_OSS, LFM2, PLAIN, QWEN3, recognise
from qwenbridge.enhancer.cleaning import LoopWatch, lost_lettering, unwrap
from qwenbridge.enhancer.decoding import IncrementalTranscript
from qwenbridge.enhancer.reply import Reply, split_reply
from support.chat_models import DIALECTS, tiny_tokenizer

ANALYSIS = "<|start|>assistant<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant"
REPLY_FORMS = [
    (QWEN3, "<think>\n{thought}\n</think>\n\n{answer}"),
    (LFM2, "<think>{thought}</think>{answer}"),
    (GEMMA4, "<|channel>thought\n{thought}\n<channel|>{answer}"),
    (GPT_OSS, ANALYSIS + "<|channel|>final<|message|>{answer}"),
    (GPT_OSS, ANALYSIS + "<|channel|>final json<|message|>{answer}<|end|>"),
    (GPT_OSS, ANALYSIS.replace("analysis", "commentary") + "<|channel|>final<|message|>{answer}"),
    (PLAIN, "<think>{thought}</think>{answer}"),
    (PLAIN, "[THINK]{thought}[/THINK]{answer}"),
]
# Near misses of the markers, which are text.
passages = st.lists(st.sampled_from([*"<|>/[ \n猫a", "<thin", "channel", "final", "thought"]), max_size=8).map("".join)
TOKENIZERS = {
    "qwen": lambda: qwen_vocabulary().tokenizer,
    "byte-level": lambda: tiny_tokenizer(DIALECTS["qwen3"]),
    "sentencepiece": lambda: tiny_tokenizer(DIALECTS["gemma4"]),
}


@pytest.mark.parametrize(("family", "form"), REPLY_FORMS)
@given(thought=passages, answer=passages)
def test_a_reply_split_anywhere_shows_each_part_only_in_its_own_place(family, form, thought, answer):
    thought, answer = f"T{thought}.", f"A{answer}."
    text = form.format(thought=thought, answer=answer)
    before = Reply("", "")
    for end in range(len(text) + 1):
        shown = split_reply(text[:end], family.marks, growing=True)
        assert answer.startswith(shown.prompt) and shown.prompt.startswith(before.prompt)
        assert thought.startswith(shown.reasoning) and shown.reasoning.startswith(before.reasoning)
        before = shown
    assert before == split_reply(text, family.marks) == (answer, thought)


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        (QWEN3, "Hm.</think>A cat.", ("A cat.", "Hm.")),
        (QWEN3, "</think>\n\nHm.\n</think>\nA cat.", ("A cat.", "Hm.")),
        (QWEN3, "<think>Hm, a", ("", "Hm, a")),
        (QWEN3, "<think>One.</think>A cat.<think>Two.", ("A cat.", "One.\n\nTwo.")),
        (QWEN3, "A cat, x <", ("A cat, x <", "")),
        (GEMMA4, "Hm.<channel|>A cat.", ("A cat.", "Hm.")),
        (GEMMA4, "<channel|><|channel>thought\nHm.<channel|>A cat.", ("A cat.", "Hm.")),
        (GPT_OSS, "<|start|>assistant<|channel|>analysis<|message|>Hm, a", ("", "Hm, a")),
    ],
)
def test_lone_repeated_and_unclosed_markers(family, text, expected):
    assert split_reply(text, family.marks) == expected


@pytest.mark.parametrize(
    ("config", "name", "family"),
    [
        ({"model_type": "qwen3_vl_moe"}, "gemma-4-distilled", QWEN3),
        ({"model_type": "wrapper", "text_config": {"model_type": "gemma4_text"}}, "qwen-like", GEMMA4),
        ({"model_type": "gpt_oss", "text_config": None}, "mine", GPT_OSS),
        ({"model_type": "lfm2_moe"}, "mine", LFM2),
        ({"model_type": "new"}, "mlx-community/GPT-OSS-20b", GPT_OSS),
        ({"model_type": "gemma3"}, "gemma-4b-it", PLAIN),
        ({"model_type": "llama"}, "SmolLM2", PLAIN),
    ],
)
def test_the_model_type_decides_before_the_name(config, name, family):
    assert recognise(config, name) is family


def streamed(tokenizer, ids):
    transcript, texts = IncrementalTranscript(tokenizer), []
    for token in ids:
        transcript.add(token)
        texts.append(transcript.text)
    return texts, transcript.whole()


def test_a_character_that_spans_tokens_appears_whole():
    texts, whole = streamed(qwen_vocabulary().tokenizer, [55336, 76952, 122, 23836, 99491, 105266])
    assert texts[-1] == whole == "Swift 社区非常活跃"
    assert all(whole.startswith(text) for text in texts)
    assert len(set(texts)) == 5


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]()


@given(text=st.text(st.sampled_from("ab the\n猫é👩‍🚀") | st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_text_streams_in_whole_characters_that_add_up(tokenizer, text):
    ids = tokenizer.encode(text + ".").ids
    texts, whole = streamed(tokenizer, ids)
    assert texts[-1] == whole == tokenizer.decode(ids)
    assert all(whole.startswith(shown) for shown in texts)
    assert all("\ufffd" not in streamed(tokenizer, ids[:end])[1][-1:] for end in range(min(len(ids), 12)))


@given(ids=st.lists(st.integers(0, 520), max_size=30))
def test_any_tokens_stream_to_their_whole_decode(tokenizer, ids):
    """Among them are bytes that make no character, special tokens, and ids past the tokenizer's last."""
    ids = [*ids, tokenizer.token_to_id(".")]
    texts, whole = streamed(tokenizer, ids)
    assert texts[-1] == whole == tokenizer.decode(ids)


@pytest.mark.parametrize(
    "text",
    [
        'A sign reading "OPEN" at night.',
        '"A sign reading "OPEN" at night."',
        '“A sign reading "OPEN" at night.”',
        '```\nA sign reading "OPEN" at night.\n```',
        'Here it is:\n```text\r\n"A sign reading "OPEN" at night."\r\n```\nI hope this helps!',
        '**Enhanced prompt:** A sign reading "OPEN" at night.',
        'Sure! Here is the improved prompt:\n\nA sign reading "OPEN" at night.',
        '```json\n{"prompt": "A sign reading \\"OPEN\\" at night.", "size": 1}\n```',
        '{"negative_prompt": "blur", "prompt": "A sign reading "OPEN" at night."}',
        '```json\n{\n  "prompt": "A sign reading \\"OPEN\\" at night.',
        '```json {"enhanced_prompt": "A sign reading \\"OPEN\\" at night.", "negative_prompt": "blur"}```',
        'Sure! Here you go.\n\n```\nA sign reading "OPEN" at night.\n```',
        'As you asked. {"prompt": "A sign reading \\"OPEN\\" at night."} Enjoy!',
        '{"rewritten_prompt": "A sign reading "OPEN" at night."}',
        '{"Final_Prompt": "A sign reading \\"OPEN\\" at night.',
        '{"negative_prompt": "blur", "image_prompt": "A sign reading "OPEN" at night.", "size": "1:1',
        '{"rewrittenPrompt": "A sign reading "OPEN" at night."}',
        '{"Rewritten": "A sign reading \\"OPEN\\" at night."}',
        '{"Enhanced prompt": "A sign reading "OPEN" at night.}',
        '{"original_prompt": "a sign", "image_prompt": "A sign reading \\"OPEN\\" at night."}',
        '{"prompt": "a sign", "rewritten_prompt": "A sign reading "OPEN" at night.',
        '{"final_negative_prompt": "blur", "prompt": "A sign reading \\"OPEN\\" at night."}',
        '{"image_negative_prompt": "blur", "image_prompt": "A sign reading \\"OPEN\\" at night."}',
        '{"neg_prompt": "blur", "pos_prompt": "A sign reading \\"OPEN\\" at night."}',
        '{"prompt": "A sign reading "OPEN" at night."\n "negative_prompt": "blur"}',
        """{'prompt': 'A sign reading "OPEN" at night.', 'size': 1}""",
        '{“prompt”: “A sign reading "OPEN" at night.”}',
        '### Enhanced Prompt\nA sign reading "OPEN" at night.',
        '**Prompt**\nA sign reading "OPEN" at night.',
        'Here is a detailed description of the image:\nA sign reading "OPEN" at night.',
        '"A sign reading "OPEN" at night."\n\nLet me know if you want changes.',
    ],
)
def test_wrapping_comes_off(text):
    assert unwrap(Reply(text, "")) == ('A sign reading "OPEN" at night.', "")


@pytest.mark.parametrize(
    "text",
    [
        '"OPEN" above "CLOSED"',
        "“开” above “关”",
        "'Tis a cat in the dogs'  bed.",
        '{"scene": "a harbour", "subjects": ["a boat"]}',
        '{"scene": "a cafe", "subjects": [{"prompt": "grey fur"}]}',
        '{"scene": "a harbour", "subjects": ["a bo',
        "{red|blue} boats in a harbour",
        'A terminal in a dark room that shows {"prompt": "hi"}.',
        "A laptop screen shows this code:\n```\nprint(1)\n```\nbeside a mug.",
        "Portrait: a man at a command prompt: green on black.",
    ],
)
def test_what_only_looks_like_wrapping_stays(text):
    assert unwrap(Reply(text, "Hm.")) == (text, "Hm.")


@given(
    words=st.lists(st.sampled_from(['"', "\\", "\n", ",", ":", "}", "{", " ", "猫", "🙂", "prompt"])).map("".join),
    options=st.fixed_dictionaries({"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 2])}),
)
def test_a_json_reply_gives_its_fields_exactly(words, options):
    prompt, reasoning = f"A{words}.", f"T{words}."
    assert unwrap(Reply(json.dumps({"reasoning": reasoning, "prompt": prompt}, **options), "")) == (prompt, reasoning)


@pytest.mark.parametrize("prompt", ['Signs say "OPEN", "CLOSED" and "SALE"', "The fox's den, 猫 beside it"])
@pytest.mark.parametrize("is_escaped", [True, False])
def test_a_json_reply_cut_off_anywhere_gives_as_much_of_its_prompt_as_there_is(prompt, is_escaped):
    opening = '{"original_prompt": "an idea", "rewritten_prompt": "'
    value = json.dumps(prompt)[1:-1] if is_escaped else prompt
    text = opening + value + '", "wh_ratio": "1:1"}'
    for end in range(2, len(text) + 1):
        found, written = unwrap(Reply(text[:end], "")).prompt, value[: max(0, end - len(opening))]
        assert prompt.startswith(found)
        if written == value and end > len(opening + value):
            assert found == prompt
        elif not is_escaped:
            assert found.strip('" ') == written.strip('" ')


@pytest.mark.parametrize("rest", ["", ', "steps": 8', ', "upscale": true, "ratio": 1:1', ', "tags": ["menu"]'])
def test_lettering_before_a_colon_is_no_key(rest):
    prompt = 'A menu reading "Tea", "Coffee": both in chalk.'
    assert unwrap(Reply(f'{{"prompt": "{prompt}"{rest}}}', "")).prompt == prompt


def test_reasoning_leaves_a_prompt_that_is_itself_json():
    assert unwrap(Reply('{"reasoning": "Hm.", "scene": "a cafe"}', "")) == ('{"scene": "a cafe"}', "Hm.")


def test_lettering_must_come_back_exactly():
    original = 'a 12" record titled "Café" by “夜行”, sold as "NEW"'
    assert lost_lettering(original, 'The record "Cafe\u0301" by 夜行, marked "New".') == ["NEW"]


@given(period=st.integers(1, 256))
def test_a_cycle_is_seen_by_its_third_round_or_soon_after(period):
    watch = LoopWatch()
    verdicts = [watch.is_looping_after(index % period) for index in range(3 * period + 32)]
    assert verdicts.index(True) + 1 == period + max(2 * period, 32)
