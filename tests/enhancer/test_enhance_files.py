"""Folders in models/LLM as exporters write them, as downloads leave them, and as nobody should have made them."""

import json
import shutil
import uuid

import pytest
import torch
from safetensors.torch import load_file, save_file

from qwenbridge.enhancer.from_folder import folder_source
from qwenbridge.enhancer.llm_folder import folder_stamp, llm_folders
from qwenbridge.errors import QwenBridgeError
from support.chat_models import DIALECTS, REQUEST, conversation, edit_json, greedy, write_llm, written

TEMPLATE = DIALECTS["qwen3"].template


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A folder outside models/LLM, its model, and what transformers reads and writes with them."""
    path = tmp_path_factory.mktemp("llm")
    model, tokenizer = write_llm(path)
    ids = tokenizer.apply_chat_template(conversation(), add_generation_prompt=True, return_dict=True)["input_ids"]
    return path, model, (ids, greedy(model, ids, REQUEST.max_tokens))


@pytest.fixture
def folder(models, original):
    path = shutil.copytree(original[0], models / "LLM" / f"模型 [{uuid.uuid4().hex}]")
    yield path
    shutil.rmtree(path)


def outcome(folder):
    source = folder_source(folder.name)
    return source.chat(REQUEST).ids, written(source.chat)


def edit(file, **changes):
    return lambda folder: edit_json(folder / file, **changes)


def put(file, content):
    return lambda folder: (folder / file).write_bytes(content.encode())


def remove(file):
    return lambda folder: (folder / file).unlink()


def markers_only_in_the_config(folder):
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=added[:1])
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={token.pop("id"): token for token in added})


def vocabulary_and_merges(folder):
    markers_only_in_the_config(folder)
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    put("vocab.json", json.dumps(model["vocab"]))(folder)
    put("merges.txt", "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"]))(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    (folder / "tokenizer.json").unlink()


def without_head(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


SETTINGS, NO_FILE = "tokenizer_config.json", remove("chat_template.jinja")
SAME_MODEL = {
    "templates in a mapping": [NO_FILE, edit(SETTINGS, chat_template={"rag": "", "default": TEMPLATE})],
    "settings for other scripts": [
        edit("generation_config.json", stop_strings=["a"], max_time=1e-9, penalty_alpha=0.6, repetition_penalty=1)
    ],
    "extra tokens as a list": [edit(SETTINGS, extra_special_tokens=["<|im_start|>"])],
    "extra tokens as a mapping": [edit(SETTINGS, extra_special_tokens={"turn_token": "<|im_start|>"})],
    "tokens as objects or null": [edit(SETTINGS, eos_token={"content": "<|im_end|>"}, bos_token=None)],
    "a class of another release": [edit(SETTINGS, tokenizer_class="NoSuchTokenizer")],
    "template in the config": [NO_FILE, edit(SETTINGS, chat_template=TEMPLATE)],
    "named templates": [NO_FILE, edit(SETTINGS, chat_template=[{"name": "default", "template": TEMPLATE}])],
    "a processor's template": [NO_FILE, put("chat_template.json", json.dumps({"chat_template": TEMPLATE}))],
    "the template's file wins": [edit(SETTINGS, chat_template="stale")],
    "template saved on Windows": [put("chat_template.jinja", "\ufeff" + TEMPLATE.replace("\n", "\r\n") + "\r\n")],
    "markers only in the config": [markers_only_in_the_config],
    "vocabulary and merges": [vocabulary_and_merges],
    "no generation config": [remove("generation_config.json")],
    "sampling in the config": [edit("generation_config.json", do_sample=True, temperature=2.0, num_return_sequences=2)],
    "a stale index": [put("model.safetensors.index.json", '{"weight_map": {"a": "gone.safetensors"}}')],
    "a kernel to download": [edit("config.json", attn_implementation="nobody/no-such-kernel")],
}
REFUSED = {
    "has no chat template": [NO_FILE],
    "takes no plain message: no": [put("chat_template.jinja", "{{ raise_exception('no') }}")],
    "takes no plain message: it leaves the text out": [put("chat_template.jinja", "Hello")],
    "takes no plain message: .*unsafe": [put("chat_template.jinja", "{{ messages.__class__.__mro__ }}")],
    "takes no plain message: can only concatenate": [put("chat_template.jinja", "{{ 'a' + messages }}")],
    "has 405 ids, and the model only 404": [edit("config.json", vocab_size=404)],
    "holds none of tokenizer.json": [remove("tokenizer.json")],
    "not a whole tokenizer file": [put("tokenizer.json", '{"version": "1.0", ')],
    "tokenizer_config.json is damaged": [put(SETTINGS, "<!DOCTYPE html>")],
    "Git LFS pointer": [put("model.safetensors", "version https://git-lfs.github.com/spec/v1\n")],
    "lacks lm_head.weight": [without_head],
    "another shape than its config": [edit("config.json", intermediate_size=32)],
    "transformers cannot load .*max_new_tokens": [edit("generation_config.json", max_new_tokens=-1)],
    "transformers cannot load .*str": [edit("config.json", vocab_size="512")],
    "quantised with awq": [edit("config.json", quantization_config={"quant_method": "awq"})],
    r"\.bin, \.pt and \.gguf weights are not read": [pickled],
    "sets transformers_weights": [edit("config.json", transformers_weights="adapter_model.bin")],
    "holds an adapter": [put("adapter_config.json", "{}")],
    "brings code of its own": [edit("config.json", model_file="model.py")],
    r"lacks \.\./other.safetensors": [
        remove("model.safetensors"),
        put("model.safetensors.index.json", '{"weight_map": {"a": "../other.safetensors"}}'),
    ],
}


@pytest.mark.parametrize("form", SAME_MODEL)
def test_every_form_of_a_folder_gives_the_same_tokens(folder, original, form):
    for change in SAME_MODEL[form]:
        change(folder)
    assert outcome(folder) == original[2]


@pytest.mark.parametrize("message", REFUSED)
def test_a_folder_that_cannot_work_is_refused_with_the_cause(folder, message):
    for change in REFUSED[message]:
        change(folder)
    with pytest.raises(QwenBridgeError, match=message):
        outcome(folder)


def test_shards_load_and_a_missing_one_is_named(folder, original):
    (folder / "model.safetensors").unlink()
    original[1].save_pretrained(folder, max_shard_size="200KB")
    assert outcome(folder) == original[2]
    shard = max(folder.glob("model-*"))
    shard.unlink()
    with pytest.raises(QwenBridgeError, match=f"lacks {shard.name}"):
        outcome(folder)


def test_a_template_without_a_system_turn_gets_the_instructions_in_the_users(folder):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    put("chat_template.jinja", refusal + TEMPLATE)(folder)
    source = folder_source(folder.name)
    assert source.tokenizer.vocabulary.decode(source.chat(REQUEST).ids).startswith(
        "<|im_start|>user\nRewrite it.\n\na cat<|im_end|>"
    )


def test_code_in_a_folder_is_never_run(folder, original, tmp_path):
    code = f"import pathlib\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
    (folder / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        put(file, code)(folder)
    with pytest.raises(QwenBridgeError, match="brings code of its own"):
        outcome(folder)
    shutil.rmtree(folder / "custom_generate")
    vocabulary_and_merges(folder)
    edit_json(folder / SETTINGS, auto_map={"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]})
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert outcome(folder) == original[2]
    edit_json(folder / "config.json", model_type="own")
    with pytest.raises(QwenBridgeError, match="never run"):
        outcome(folder)
    assert not (tmp_path / "ran").exists()


def test_a_name_never_leaves_the_llm_folder(models, folder, original):
    beside = shutil.copytree(original[0], models / "beside")
    for name in ("../beside", "..\\beside", str(beside), f"{folder.name}/../../beside", str(folder), ".", "", "a\0"):
        with pytest.raises(QwenBridgeError, match="has no model folder"):
            folder_source(name)
    shutil.rmtree(beside)


def test_nested_and_linked_folders_are_listed_and_links_may_go_round(models, original):
    group = models / "LLM" / "publisher"
    group.mkdir()
    (group / "linked").symlink_to(original[0], target_is_directory=True)
    (group / "round").symlink_to(group, target_is_directory=True)
    assert [name for name in llm_folders() if name.startswith("publisher")] == ["publisher/linked"]
    shutil.rmtree(group)


def test_a_changed_file_is_read_again(folder):
    source, stamp = folder_source(folder.name), folder_stamp(folder.name)
    assert folder_source(folder.name) is source
    put("chat_template.jinja", "Say: " + TEMPLATE)(folder)
    assert folder_stamp(folder.name) != stamp
    assert folder_source(folder.name) is not source
