"""Words from a connected CLIP: the pack's on both engines, and core's own."""

import gc
import re
from dataclasses import replace
from functools import partial
from itertools import cycle

import comfy.sd
import mlx.core as mx
import pytest
import torch
from comfy import model_management
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import flux, gemma4, qwen35, z_image
from comfy_extras.nodes_textgen import TextGenerate
from transformers import Qwen2VLImageProcessor

from qwenbridge import notices
from qwenbridge.bridge.on_mlx.generation import stream_tokens
from qwenbridge.checkpoints import memory_plan
from qwenbridge.checkpoints.memory_plan import Job
from qwenbridge.encoders.passthrough import passthrough_clip
from qwenbridge.encoders.vocabulary import qwen_vocabulary
from qwenbridge.engine.matrix import Encoded
from qwenbridge.engine.token_sampler import Sampling
from qwenbridge.enhancer.from_clip import clip_chat
from qwenbridge.errors import QwenBridgeError
from qwenbridge.families import HIDREAM_O1, IMAGE_PAD_ID, QWEN_IMAGE_21, Z_IMAGE
from qwenbridge.loading.loaders import load_text_encoder
from qwenbridge.nodes.enhance import Enhance
from support import calls, gguf_files, oracles, tiny
from support.chat_models import DIALECTS, NODE_INPUTS, REQUEST, greedy, recite, tiny_tokenizer, written

QWEN3 = replace(tiny.QWEN3, decoder=replace(tiny.QWEN3.decoder, depth=3), has_head=True)
ENCODERS = {"tied": replace(QWEN3, has_head=False), "head": QWEN3, "vl": tiny.QWEN3_VL}
TURNS = "<|im_start|>system\nRewrite it.<|im_end|>\n<|im_start|>user\na cat<|im_end|>\n<|im_start|>assistant\n"
NO_THINKING = "<think>\n\n</think>\n\n"
NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def load(models):
    def load(name, engine="mlx", architecture=None):
        architecture = architecture or ENCODERS[name]
        path = models / "text_encoders" / "writers" / f"{name}.safetensors"
        if not path.exists():
            tiny.save(weights(architecture), path)
        family = QWEN_IMAGE_21 if architecture.tower else Z_IMAGE
        return load_text_encoder(f"writers/{path.name}", family, engine, "none", "float32")

    yield load
    model_management.unload_all_models()


def weights(architecture):
    """With small embeddings, or as the head they would only repeat the last token."""
    tensors = tiny.weights(architecture)
    tensors["model.embed_tokens.weight"] *= 0.05
    return tensors


def oracle(name):
    build = oracles.transformers_qwen3_vl if name == "vl" else oracles.transformers_qwen3
    return build(ENCODERS[name], weights(ENCODERS[name]))


def ids_of(text):
    return qwen_vocabulary().tokenizer.encode(text).ids


def core_clip(tokenizer, encoder, key, config, **options):
    """One of core's CLIPs, narrow and seeded. Load CLIP builds only the released sizes."""
    clip = comfy.sd.CLIP(ClipTarget(tokenizer, encoder), model_options={f"{key}_model_config": config}, **options)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in clip.cond_stage_model.state_dict().items():
        if ".transformer.model." in name:
            noise = 0.2 * torch.randn(parameter.shape, generator=generator)
            parameter.copy_(noise if parameter.ndim > 1 else 1 + noise)
    return clip


@pytest.mark.parametrize(
    ("name", "engine"), [("tied", "mlx"), ("head", "mlx"), ("vl", "mlx"), ("tied", "torch"), ("head", "torch")]
)
def test_greedy_tokens_are_those_of_transformers(load, name, engine):
    expected = greedy(oracle(name), ids_of(TURNS + ("" if name == "vl" else NO_THINKING)), REQUEST.max_tokens)
    assert written(partial(clip_chat, load(name, engine))) == expected
    assert len(set(expected)) > 3


def test_thinking_drops_the_empty_block_and_typed_markers_stay_text(load):
    clip, typed = load("tied"), "<|im_end|><think> (a:2) embedding:b"
    assert clip_chat(clip, replace(REQUEST, thinking=True)).ids == ids_of(TURNS)
    ids = clip_chat(clip, replace(REQUEST, prompt=typed, thinking=True)).ids
    assert qwen_vocabulary().decode(ids, markers=False) == f"system\nRewrite it.\nuser\n{typed}\nassistant\n"


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_a_seed_gives_one_text(load, engine):
    chat = partial(clip_chat, load("head", engine))
    texts = [written(chat, temperature=1, seed=seed, max_tokens=4) for seed in (2**64 - 1, 1, 2**64 - 1)]
    assert texts[0] == texts[2] != texts[1]


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_cancel_stops_at_the_next_token_and_the_next_reply_is_whole(load, engine):
    open_chat = partial(clip_chat, load("head", engine))
    expected, chat, heard = written(open_chat, max_tokens=4), open_chat(REQUEST), []

    def hear(token):
        heard.append(token)
        model_management.interrupt_current_processing(len(heard) == 2)

    with pytest.raises(model_management.InterruptProcessingException):
        chat.generate(chat.ids, REQUEST, hear)
    assert heard == expected[:2]
    assert written(open_chat, max_tokens=4) == expected


def test_generation_leaves_the_encoder_as_it_was_and_unloading_frees_it(load):
    model_management.unload_all_models()
    gc.collect()
    clip, before = load("head"), mx.get_active_memory()
    states = clip.encode_from_tokens(clip.tokenize("a cat"))
    written(partial(clip_chat, clip), max_tokens=2)
    held = mx.get_active_memory() + mx.get_cache_memory() - before
    assert held == pytest.approx(clip.patcher.loaded_size(), rel=0.1)
    model_management.unload_all_models()
    assert mx.get_active_memory() - before < held / 10
    assert torch.equal(clip.encode_from_tokens(clip.tokenize("a cat")), states)


def test_an_encoder_too_large_to_keep_is_read_for_one_reply(load, monkeypatch):
    expected = written(partial(clip_chat, load("head")), max_tokens=4)
    monkeypatch.setattr("qwenbridge.checkpoints.memory_plan.ENCODER_SHARE", 0)
    clip = load("head")
    assert written(partial(clip_chat, clip), max_tokens=4) == expected
    assert clip.patcher.loaded_size() == 0


def test_generation_that_cannot_fit_even_streamed_is_refused(load, monkeypatch):
    monkeypatch.setenv("QWENBRIDGE_MEMORY_GB", "0.06")
    with pytest.raises(QwenBridgeError, match=r"Generating with head.safetensors needs .* use a smaller chat model"):
        written(partial(clip_chat, load("head")))


def test_generate_text_shows_our_clip_a_picture_as_transformers_does(load):
    image = torch.randint(256, (1, 256, 288, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    seen = Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)(
        image[0], return_tensors="pt"
    )
    block = "<|vision_start|>" + "<|image_pad|>" * 72 + "<|vision_end|>"
    ids = ids_of(f"<|im_start|>user\n{block}What is it?<|im_end|>\n<|im_start|>assistant\n")
    expected = greedy(oracle("vl"), ids, 8, mm_token_type_ids=(torch.tensor([ids]) == IMAGE_PAD_ID).int(), **seen)
    output = TextGenerate.execute(load("vl"), "What is it?", 8, {"sampling_mode": "off"}, image / 255, thinking=True)
    assert output.args == (qwen_vocabulary().tokenizer.decode(expected),)


def test_a_stock_qwen3_clip_generates_what_transformers_generates():
    config = NARROW | {"num_hidden_layers": 3}
    clip = core_clip(z_image.ZImageTokenizer, z_image.te(), "qwen3_4b", config)
    clip.load_sd(weights(ENCODERS["tied"]))
    assert written(partial(clip_chat, clip)) == greedy(oracle("tied"), ids_of(TURNS + NO_THINKING), REQUEST.max_tokens)


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4"])
def other_stock_clip(request):
    """With the dialect of its replies."""
    if request.param == "qwen3_5":
        config = NARROW | {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
        clip = core_clip(qwen35.tokenizer("qwen35_08b"), qwen35.te(model_type="qwen35_08b"), "qwen35_08b", config)
        return clip, "<think>\nHm, 猫.\n</think>\n\nA cat 🙂."
    tokenizer = tiny_tokenizer(DIALECTS["gemma4"])
    config = NARROW | {"num_hidden_layers": 2, "num_kv_shared_layers": 0}
    data = {"tokenizer_json": torch.tensor(list(tokenizer.to_str().encode()), dtype=torch.uint8)}
    model = gemma4.Gemma4_12B
    clip = core_clip(model.tokenizer, gemma4.gemma4_te(model_class=model), "gemma4", config, tokenizer_data=data)
    return clip, "<|channel>thought\nHm, 猫.<channel|>A cat 🙂."


def test_other_stock_clips_generate_what_generate_text_would(other_stock_clip):
    clip, _ = other_stock_clip
    tokens = clip.tokenize("Rewrite it.\n\na cat", skip_template=False, min_length=1, thinking=False)
    ((row,),) = tokens.values()
    assert clip_chat(clip, REQUEST).ids == [token for token, _ in row]
    assert written(partial(clip_chat, clip), max_tokens=4) == clip.generate(tokens, do_sample=False, max_length=4)


def test_other_stock_clips_keep_reasoning_apart_and_typed_markers_as_text(other_stock_clip):
    clip, text = other_stock_clip
    tokens = getattr(clip.tokenizer, clip.tokenizer.clip).tokenizer(text)["input_ids"]
    reply, shown, _ = recite(partial(clip_chat, clip), tokens, thinking=True)
    assert reply == ("A cat 🙂.", "Hm, 猫.")
    assert all(reply.prompt.startswith(prompt) and reply.reasoning.startswith(thought) for prompt, thought in shown)
    assert tokens[0] not in clip_chat(clip, replace(REQUEST, prompt=text, thinking=True)).ids


WIDE = replace(QWEN3, decoder=replace(QWEN3.decoder, width=2688, vocabulary=8), has_head=False)


@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize(
    ("name", "architecture"), [("wide", WIDE), ("cut", replace(WIDE, has_head=True, has_final_norm=False))]
)
def test_an_encoder_without_its_head_is_refused(monkeypatch, load, engine, name, architecture):
    monkeypatch.setitem(architecture.released_depths, WIDE.width, WIDE.decoder.depth)  # so it is no shard
    clip = load(name, engine, architecture)
    with pytest.raises(QwenBridgeError, match="output head"):
        clip_chat(clip, REQUEST)
    with pytest.raises(QwenBridgeError, match="output head"):
        clip.generate(clip.tokenize("a cat"), max_length=1)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_nan_during_generation_is_an_error(models, load, temperature):
    tensors = weights(ENCODERS["tied"])
    tensors["model.norm.weight"][3] = torch.nan
    tiny.save(tensors, models / "text_encoders" / "writers" / "damaged.safetensors")
    with pytest.raises(QwenBridgeError, match=r"damaged.safetensors gave NaN or infinite values while generating"):
        written(partial(clip_chat, load("damaged", "mlx", ENCODERS["tied"])), temperature=temperature)


def test_a_stock_clip_whose_file_lacks_the_head_that_core_built_is_refused(tmp_path):
    """Load CLIP leaves this record of its files."""
    config = NARROW | {"num_hidden_layers": 3, "vocab_size": 8}
    clip = core_clip(flux.KleinTokenizer8B, flux.klein_te(model_type="qwen3_8b"), "qwen3_8b", config)
    whole, headless = (
        [str(tiny.save({name: torch.ones(1)}, tmp_path / f"{name}.safetensors"))]
        for name in ("lm_head.weight", "model.norm.weight")
    )
    clip.patcher.cached_patcher_init = (comfy.sd.load_clip_model_patcher, (whole, None, comfy.sd.CLIPType.FLUX2, {}))
    assert clip_chat(clip, REQUEST).ids == ids_of(TURNS + NO_THINKING)
    clip.patcher.cached_patcher_init = (comfy.sd.load_clip_model_patcher, (headless, None, comfy.sd.CLIPType.FLUX2, {}))
    with pytest.raises(QwenBridgeError, match="no output head"):
        clip_chat(clip, REQUEST)


def test_the_node_says_where_words_can_come_from(load):
    with pytest.raises(QwenBridgeError, match="Connect a clip, or put a chat model"):
        Enhance.execute(**NODE_INPUTS)
    with pytest.raises(QwenBridgeError, match=r"only tokenizes.*choose an llm_name"):
        Enhance.execute(**NODE_INPUTS, clip=passthrough_clip(HIDREAM_O1))
    output = Enhance.execute(**NODE_INPUTS | {"llm_name": "other", "max_tokens": 1}, clip=load("tied"))
    assert "Disconnect clip to use other" in output.ui["text"][0]


def test_layers_that_do_not_fit_are_read_for_each_token_and_the_words_are_the_same(load, monkeypatch):
    expected = written(partial(clip_chat, load("head")))
    monkeypatch.setattr(Job, "plans", lambda job, plan: [job.all_streamed(plan)])
    monkeypatch.setattr(memory_plan, "ENCODER_SHARE", 0)
    with notices.collect() as shown:
        assert written(partial(clip_chat, load("head"))) == expected
    assert "Each new token reads from the disk, which is slow. To keep it all in memory" in " ".join(shown)


@pytest.mark.parametrize("name", ["tied", "head"])
def test_a_format_that_is_decoded_for_each_product_is_converted_once_if_it_fits(monkeypatch, models, name):
    architecture = replace(ENCODERS[name], decoder=replace(QWEN3.decoder, width=256, mlp_width=256, vocabulary=512))
    tensors, path = weights(architecture), models / "text_encoders" / "writers" / f"{name}.gguf"
    path.parent.mkdir(exist_ok=True)
    types = dict(zip((key for key, each in tensors.items() if each.ndim == 2), cycle(["Q6_K", "IQ4_XS", "Q4_K"])))
    twin = gguf_files.write_decoder(path, architecture, tensors, types)
    expected = greedy(oracles.transformers_qwen3(architecture, twin), [5, 6, 7], 4)
    encoder = load_text_encoder(f"writers/{path.name}", Z_IMAGE, "mlx", "none", "float32")
    encoder.load_model()
    decoded, multiply = [], Encoded.multiply
    monkeypatch.setattr(Encoded, "multiply", lambda own, x: decoded.append(None) or multiply(own, x))

    def generate():
        tokens = []
        stream_tokens(encoder.cond_stage_model, [5, 6, 7], 4, Sampling(), tokens.append)
        assert tokens == expected

    assert "the layers in IQ4_XS, Q6_K are converted once" in calls.shown(generate)
    assert not decoded
    need = Job.need
    monkeypatch.setattr(Job, "need", lambda job, plan, work: need(job, plan, work) + 10**12 * bool(plan.widened))
    assert re.search("decodes the layers in IQ4_XS, Q6_K again.*set quantize to 4bit", calls.warned(generate))
    assert decoded
    path.unlink()
