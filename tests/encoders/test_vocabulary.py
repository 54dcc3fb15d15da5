import json
from functools import cache
from pathlib import Path

import pytest
from comfy_server import comfyui_folder
from hypothesis import given
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import Qwen2Tokenizer

from qwenbridge import PromptTokenizer, QwenBridgeError
from qwenbridge.encoders.vocabulary import BUNDLED_FOLDER, Vocabulary, qwen_vocabulary
from support.prompts import CASES, PROMPTS

CORE_FOLDER = Path(comfyui_folder()) / "comfy" / "text_encoders" / "qwen25_tokenizer"


@cache
def from_transformers():
    return Qwen2Tokenizer.from_pretrained(CORE_FOLDER).backend_tokenizer


def other_tokenizer():
    """SentencePiece's habits: a space put in front, a start token, markers that swallow white space."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=60, initial_alphabet=list("<>/\nsturnend"), show_progress=False)
    tokenizer.train_from_iterator(["user a cat sat on a mat"], trainer)
    tokenizer.add_special_tokens(["<s>", AddedToken("<turn>", rstrip=True), AddedToken("<end>", lstrip=True)])
    tokenizer.add_tokens(["\n\n"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def test_the_bundled_file_holds_comfyuis_vocabulary_and_five_more_markers():
    model = json.loads((BUNDLED_FOLDER / "tokenizer.json").read_bytes())["model"]
    assert model["vocab"] == json.loads((CORE_FOLDER / "vocab.json").read_bytes())
    assert model["merges"] == (CORE_FOLDER / "merges.txt").read_text(encoding="utf-8").splitlines()[1:]
    theirs = {token_id: token.content for token_id, token in from_transformers().get_added_tokens_decoder().items()}
    extra = {151669 + index: f"<|{name}_token|>" for index, name in enumerate(["boi", "bor", "eor", "bot", "tms"])}
    assert qwen_vocabulary().markers == theirs | extra
    assert qwen_vocabulary() is qwen_vocabulary()


@given(PROMPTS)
def test_live_text_is_tokenized_as_by_transformers_wherever_the_parts_meet(text):
    text = text.replace("<|tms_token|>", "")
    parts = [(text[: len(text) // 2], True), (text[len(text) // 2 :], True)]
    assert qwen_vocabulary().encode_parts(parts) == from_transformers().encode(text).ids


def test_another_kind_of_tokenizer_keeps_its_own_habits():
    limited = other_tokenizer()
    expected = limited.encode("<turn> user a cat\n\nsat  <end>", add_special_tokens=False).ids
    limited.enable_truncation(3)
    limited.enable_padding(length=64)
    parts = [("<turn> user a c", True), ("at\n\nsat  ", False), ("<end>", True)]
    assert Vocabulary(limited).encode_parts(parts) == expected


def test_another_kind_of_tokenizer_keeps_typed_markers_as_text():
    vocabulary = Vocabulary(other_tokenizer())
    ids = vocabulary.encode_parts([("<turn>", True), ("a <end> cat<s>", False), ("<end>", True)])
    assert [vocabulary.markers[token] for token in ids if token in vocabulary.markers] == ["<turn>", "<end>"]
    assert vocabulary.decode(ids, markers=False) == "a <end> cat<s>"


def test_a_qwen3_folder_serves_its_families_but_not_hidream_o1(tmp_path):
    (tmp_path / "tokenizer").mkdir()
    from_transformers().save(str(tmp_path / "tokenizer" / "tokenizer.json"))
    tokenizer = PromptTokenizer("flux2_klein", tmp_path)
    assert tokenizer.vocabulary is not qwen_vocabulary()
    assert [list(tokenizer.encode(case["prompt"]).ids) for case in CASES] == [case["flux2_klein"] for case in CASES]
    with pytest.raises(QwenBridgeError, match=r"lacks <\|boi_token\|>, which HiDream-O1 needs"):
        PromptTokenizer("hidream_o1", tmp_path).encode("a cat")


@pytest.mark.parametrize("place", [".", "tokenizer", "processor"])
def test_a_folder_with_another_vocabulary_is_found_and_refused(tmp_path, place):
    other = other_tokenizer()
    other.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    (tmp_path / place).mkdir(exist_ok=True)
    other.save(str(tmp_path / place / "tokenizer.json"))
    with pytest.raises(QwenBridgeError, match="numbers its tokens differently"):
        PromptTokenizer("z_image", tmp_path).encode("a cat")


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(QwenBridgeError, match=r"holds none of tokenizer\.json"):
        PromptTokenizer("z_image", tmp_path).encode("a cat")
    for content in (b"version https://git-lfs", b'{"version":"1.0","model":{', b"\xff\xfe{\0", b""):
        (tmp_path / "tokenizer.json").write_bytes(content)
        with pytest.raises(QwenBridgeError, match=r"tokenizer\.json is not a whole tokenizer file.*Download"):
            PromptTokenizer("z_image", tmp_path).encode("a cat")
