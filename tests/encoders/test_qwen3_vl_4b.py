"""Krea 2's and FLUX 3 klein's prompts, from text to conditioning, against diffusers' own templating and encoding."""

import re
from functools import cache, partial
from types import SimpleNamespace

import nodes
import pytest
import torch
from comfy.text_encoders.krea2 import Krea2Tokenizer
from comfy_extras.nodes_qwen import TextEncodeQwenImageEditPlus
from comfy_extras.nodes_textgen import TextGenerate
from diffusers import Krea2Pipeline
from diffusers.modular_pipelines.flux3.encoders import Flux3TextEncoderStep

from qwenbridge import FAMILIES, PromptTokenizer, QwenBridgeError
from qwenbridge.encoders.clip_tokenizer import family_of, sequence_ids, tokenizer_class
from qwenbridge.encoders.passthrough import passthrough_clip
from qwenbridge.loading.loaders import load_text_encoder
from support import calls, oracles, tiny
from support.compare import relative_error
from support.processors import qwen3_vl_processor, qwen_tokenizer
from support.prompts import CASES, words

# A marker that a user types is live for diffusers and core, and stays text here.
AWKWARD = [case["prompt"] for case in CASES if "<|" not in case["prompt"] and "<think>" not in case["prompt"]]
CLIPS = [("krea_2", "mlx"), ("krea_2", "torch"), ("flux3_klein", "mlx")]


@pytest.fixture(autouse=True)
def as_in_a_job():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def clips(files):
    return cache(lambda family, engine: calls.load(files[family], engine).clip)


@pytest.fixture(scope="module")
def encoder():
    return oracles.transformers_qwen3_vl(tiny.QWEN3_VL_4B, tiny.weights(tiny.QWEN3_VL_4B))


class Recorder:
    """Stands where an encoder would, and gives each token's id back as its state."""

    dtype, device = torch.int64, "cpu"

    def __call__(self, input_ids, **_):
        return SimpleNamespace(hidden_states=[input_ids[..., None]] * 37)


def by_diffusers(family, encoder, prompt, cut=34):
    if family == "flux3_klein":
        return Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds(encoder, qwen3_vl_processor(), prompt)[0]
    pipeline = Krea2Pipeline(None, None, None, qwen_tokenizer(), None)
    pipeline.text_encoder, pipeline.prompt_template_encode_start_idx = encoder, cut
    states, mask = pipeline.get_text_hidden_states(prompt, 512 + 34 - cut, "cpu")
    return states[mask].flatten(1)


@pytest.mark.parametrize("family", ["krea_2", "flux3_klein"])
def test_ids_equal_diffusers_pads_included(family):
    tokenizer = tokenizer_class(FAMILIES[family])()
    for prompt in (*AWKWARD, words(71), words(72), words(73)):
        (sequence,) = tokenizer.tokenize_with_weights(prompt)["qwen3vl_4b"]
        assert [token for token, _ in sequence] == by_diffusers(family, Recorder(), prompt, cut=0)[:, 0].tolist()


def test_krea_2_trims_where_diffusers_does():
    trimmed = PromptTokenizer("krea_2").encode(words(600), overflow="trim")
    assert list(trimmed.ids) == by_diffusers("krea_2", Recorder(), words(600), cut=0)[:, 0].tolist()


@pytest.mark.parametrize(("family", "engine"), CLIPS)
@pytest.mark.parametrize("prompt", ["", "\na (red:1.2) cat, “你好”", words(90)], ids=["empty", "newline", "long"])
def test_the_conditioning_equals_diffusers(clips, encoder, family, engine, prompt):
    clip, expected = clips(family, engine), by_diffusers(family, encoder, prompt)
    for ((states, extras),) in (nodes.CLIPTextEncode().encode(clip, prompt)[0], calls.encode(clip, prompt).positive):
        assert states[0].shape == expected.shape
        assert relative_error(states[0], expected) < 1e-4
        assert "attention_mask" not in extras


def test_the_stock_node_for_references_gets_cores_ids_and_the_packs_template():
    def ids(tokenizer):
        clip = SimpleNamespace(tokenize=tokenizer.tokenize_with_weights, encode_from_tokens_scheduled=sequence_ids)
        return TextEncodeQwenImageEditPlus.execute(clip, "a cat", None, *torch.rand(2, 1, 32, 32, 3))[0]

    core, family = Krea2Tokenizer(), FAMILIES["krea_2"]
    assert family_of(SimpleNamespace(tokenizer=core)) is family
    assert ids(passthrough_clip(family).tokenizer) == ids(core)
    assert list(PromptTokenizer(family).encode("a cat", image_tokens=[1, 1]).ids) == ids(core)


@pytest.mark.parametrize(("family", "engine"), CLIPS)
def test_generate_text_writes_what_transformers_does(clips, encoder, family, engine):
    clip = clips(family, engine)
    (text,) = TextGenerate.execute(clip, "a cat", 6, {"sampling_mode": "off"}, thinking=True)
    chat = qwen_tokenizer().apply_chat_template([{"role": "user", "content": "a cat"}], add_generation_prompt=True)
    ids = torch.tensor([chat["input_ids"]])
    assert text == qwen_tokenizer().decode(encoder.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :])


def test_flux3_klein_shows_its_encoder_an_image_only_to_generate_text(clips):
    clip, image = clips("flux3_klein", "mlx"), torch.rand(1, 32, 32, 3)
    with pytest.raises(QwenBridgeError, match="Give references to QwenBridge Images"):
        TextEncodeQwenImageEditPlus.execute(clip, "a cat", image1=image)
    texts = {TextGenerate.execute(clip, "Who?", 6, {"sampling_mode": "off"}, image=each)[0] for each in (image, None)}
    assert len(texts) == 2


def test_an_encoder_cut_to_the_layers_that_are_read_is_no_shard_and_writes_nothing(models, files, clips, monkeypatch):
    monkeypatch.setitem(tiny.QWEN3_VL_4B.released_depths, tiny.TEXT_WIDTH, 36)
    kept = {
        name: each for name, each in tiny.weights(tiny.QWEN3_VL_4B).items() if not re.search(r"layers\.3[2-5]", name)
    }
    path = tiny.save(kept, models / "text_encoders" / "32_layers.safetensors")
    load = partial(load_text_encoder, path.name, FAMILIES["flux3_klein"], "mlx", "none", "float32")
    assert calls.warned(load) == ""
    ours, whole = (calls.encode(clip).positive[0][0] for clip in (load(), clips("flux3_klein", "mlx")))
    assert torch.equal(ours, whole)
    with pytest.raises(QwenBridgeError, match="can encode prompts but not generate text"):
        TextGenerate.execute(load(), "a cat", 2, {"sampling_mode": "off"})
    with pytest.raises(QwenBridgeError, match=r"with 32 layers. Krea 2 needs another text encoder"):
        load_text_encoder(path.name, FAMILIES["krea_2"], "mlx")
    path.unlink()


def test_of_a_batch_on_one_socket_the_stock_node_shows_the_first(clips):
    clip, batch = clips("krea_2", "mlx"), torch.rand(2, 32, 32, 3)
    encode = partial(TextEncodeQwenImageEditPlus.execute, clip, "a cat", None)
    assert "sees only its first picture" in calls.warned(encode, batch)
    assert torch.equal(encode(batch)[0][0][0], encode(batch[:1])[0][0][0])


@pytest.mark.parametrize("family", ["krea_2", "qwen_image_21"])
def test_a_raw_prompt_without_a_system_turn_keeps_its_text(clips, family):
    prompts = calls.encode(clips(family, "mlx"), "<|im_start|>user\na cat<|im_end|>\n<|im_start|>assistant\n", raw=True)
    assert prompts.positive[0][0].shape[1] == prompts.token_count == 10
