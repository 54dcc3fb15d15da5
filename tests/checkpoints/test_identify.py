"""Which model a file holds: at the real sizes, under every naming, and when it is something else."""

import json
from dataclasses import replace
from functools import partial

import comfy.ops
import diffusers
import numpy as np
import pytest
import torch
import transformers
from comfy import model_detection
from comfy.ldm.hidream_o1.model import HiDreamO1Transformer
from comfy.ldm.mage_flow.model import MageFlowTransformer2DModel
from comfy.ldm.qwen_image.controlnet import QwenImageControlNetModel, QwenImageFunControlNetModel
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
from comfy.text_encoders import llama, qwen3vl, qwen35
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError
from qwenbridge.checkpoints import identify
from qwenbridge.checkpoints.qwen import Decoder, TextEncoder, Tower
from qwenbridge.checkpoints.qwen25 import Qwen25Encoder
from qwenbridge.models import bridge_of, open_checkpoint
from qwenbridge.models.flux2_klein.tensors import Flux2Klein
from qwenbridge.models.flux3_klein.tensors import Flux3Klein
from qwenbridge.models.hidream_o1.tensors import HiDreamO1
from qwenbridge.models.krea_2.tensors import Krea2
from qwenbridge.models.qwen_image.tensors import QwenImage
from qwenbridge.models.qwen_image_21.tensors import QwenImage21
from qwenbridge.models.z_image.tensors import ZImage
from support import oracles, quantised, tiny
from support.compare import relative_error
from support.engine import DENOISERS, open_weights, step
from support.sparse import shapes_of, zero_file

OPS = comfy.ops.disable_weight_init
KLEIN_9B = Flux2Klein(4096, 12288, double_depth=8, single_depth=24, text_width=12288)
QWEN3_VL = replace(tiny.QWEN3_VL, decoder=replace(tiny.QWEN3_VL.decoder, vocabulary=8))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def on_meta(build, prefix=""):
    with torch.device("meta"):
        return shapes_of(build(), prefix)


def assert_holds(path, shapes, architecture, count):
    checkpoint = open_checkpoint(zero_file(shapes, path))
    assert (checkpoint.architecture, len(checkpoint.tensors), checkpoint.unused) == (architecture, count, ())


def test_hidream_o1_as_core_builds_it(path):
    shapes = on_meta(lambda: HiDreamO1Transformer(operations=OPS), "model.")
    assert_holds(path, shapes, HiDreamO1(tower=Tower(deepstack_blocks=())), 740)

    qwen = on_meta(lambda: oracles.transformers_qwen3_vl(TextEncoder(tower=Tower()), None))
    assert len(shapes | qwen) == 759, "the authors' own layout, with deepstack and lm_head"
    assert_holds(path, shapes | qwen, HiDreamO1(), 758)


@pytest.mark.parametrize(
    ("architecture", "count"),
    [(ZImage(), 453), (Flux2Klein(), 149), (KLEIN_9B, 201), (Krea2(), 430), (QwenImage(), 1933)],
)
def test_denoisers_as_core_detects_and_builds_them(path, architecture, count):
    headers = {name: torch.empty(shape, device="meta") for name, shape in architecture.shapes().items()}
    config = model_detection.model_config_from_unet(headers, "")
    assert type(config) is type(bridge_of(architecture.family).model_config(architecture))
    config.set_inference_dtype(torch.bfloat16, None)
    assert_holds(path, shapes_of(config.get_model({}, device="meta").diffusion_model), architecture, count)


@pytest.mark.parametrize(
    ("build", "architecture", "count"),
    [
        (diffusers.ZImageTransformer2DModel, ZImage(), 453),
        (diffusers.QwenImage21Transformer2DModel, QwenImage21(), 265),
        (diffusers.Krea2Transformer2DModel, Krea2(), 430),
        (diffusers.QwenImageTransformer2DModel, QwenImage(), 1933),
        (partial(diffusers.Flux3Transformer2DModel, flow_map=True), Flux3Klein(), 273),
        (partial(diffusers.Flux3Transformer2DModel, flow_map=False), Flux3Klein(is_flow_map=False), 271),
    ],
)
def test_denoisers_as_diffusers_builds_them(path, build, architecture, count):
    assert_holds(path, on_meta(build), architecture, count)


@pytest.mark.parametrize(
    ("build", "decoder"), [(llama.Qwen3_4B, Decoder(2560, 9728, theta=1e6)), (llama.Qwen3_8B, Decoder(theta=1e6))]
)
def test_qwen3_as_core_builds_it(path, build, decoder):
    shapes = on_meta(lambda: build({}, None, None, OPS))
    has_head = "model.lm_head.weight" in shapes
    assert_holds(path, shapes, TextEncoder(decoder, has_head=has_head), 398 + has_head)


def test_qwen3_vl_as_core_and_transformers_build_it(path):
    architecture = TextEncoder(tower=Tower(), has_head=True)
    assert_holds(
        path, on_meta(lambda: qwen3vl._make_qwen3vl_model("qwen3vl_8b")({}, None, None, OPS)), architecture, 750
    )
    assert_holds(path, shapes_of(oracles.transformers_qwen3_vl(architecture, None)), architecture, 750)


def test_qwen25_vl_as_core_and_transformers_build_it(path):
    assert_holds(path, on_meta(lambda: llama.Qwen25_7BVLI({}, None, None, OPS)), Qwen25Encoder(), 728)
    whole = Qwen25Encoder(has_head=True)
    assert_holds(path, shapes_of(oracles.transformers_qwen25_vl(whole, None)), whole, 729)


def test_edit_2511_as_core_marks_it(path):
    shapes = on_meta(lambda: QwenImageTransformer2DModel(default_ref_method="index_timestep_zero", operations=OPS))
    assert_holds(path, shapes, QwenImage(has_clean_references=True), 1933)


def test_the_smaller_qwen3_vl_has_its_own_deepstack_blocks(path):
    shapes = on_meta(lambda: qwen3vl._make_qwen3vl_model("qwen3vl_4b")({}, None, None, OPS))
    tower = open_checkpoint(zero_file(shapes, path)).architecture.tower
    assert list(tower.deepstack_blocks) == qwen3vl.QWEN3VL_VISION["qwen3vl_4b"]["deepstack_visual_indexes"]


@pytest.mark.parametrize("prefix", ["", "model.", "model.diffusion_model.", "diffusion_model.", "model.model.", "net."])
@pytest.mark.parametrize("family", DENOISERS)
def test_every_prefix(path, family, prefix):
    architecture, _ = DENOISERS[family]
    checkpoint = open_checkpoint(zero_file({prefix + name: s for name, s in architecture.shapes().items()}, path))
    assert (checkpoint.architecture, checkpoint.unused) == (architecture, ())


@pytest.mark.parametrize(
    ("architecture", "extras"),
    [
        (Krea2(), {"last.up.weight": (6144, 6144), "last.down.weight": (6144, 6144)}),
        (Flux3Klein(), {"repa_projectors.0.weight": (8, 3072), "single_blocks.0.comfy_attention.config": (20,)}),
    ],
    ids=["Krea 2", "FLUX 3 klein"],
)
def test_what_repacks_add_is_passed_over_without_a_word(path, architecture, extras):
    assert_holds(path, architecture.shapes() | extras, architecture, len(architecture.shapes()))


def test_an_all_in_one_checkpoint_gives_its_denoiser(path):
    parts = {"model.diffusion_model.": tiny.Z_IMAGE, "text_encoders.qwen3_4b.transformer.": tiny.QWEN3}
    shapes = {prefix + name: shape for prefix, part in parts.items() for name, shape in part.shapes().items()}
    assert_holds(path, shapes | {"vae.decoder.conv_in.weight": (8, 16, 3, 3)}, tiny.Z_IMAGE, len(tiny.Z_IMAGE.shapes()))


def split_z_image(tensors):
    return oracles.diffusers_z_image(tiny.Z_IMAGE, tensors).state_dict()


def split_qwen_image_21(tensors):
    return oracles.diffusers_qwen_image_21(tiny.QWEN_IMAGE_21, tensors).state_dict()


@pytest.mark.parametrize(
    ("family", "renamed"),
    [
        ("z_image", split_z_image),
        ("flux2_klein", oracles.with_scales),
        ("qwen_image_21", split_qwen_image_21),
        ("flux3_klein", oracles.with_scales),
        ("flux3_klein", oracles.with_split_qkv),
    ],
)
def test_another_naming_gives_the_same_model(path, family, renamed):
    architecture, model = DENOISERS[family]
    tensors = tiny.weights(architecture)
    other = {name: tensor.clone() for name, tensor in renamed(tensors).items()}
    assert other.keys() != tensors.keys()
    expected = step(family, model(open_weights(tiny.save(tensors, path))))
    np.testing.assert_array_equal(step(family, model(open_weights(tiny.save(other, path)))), expected)


def test_the_parts_of_a_split_weight_may_each_have_their_own_format(path):
    _, model = DENOISERS["z_image"]
    twin = quantised.save(split_z_image(tiny.weights(tiny.Z_IMAGE)), path, ["int8_convrot", "nvfp4", "bf16", "fp8"])
    actual = step("z_image", model(open_weights(path)))
    twin = {name: tensor.clone() for name, tensor in twin.items()}
    assert relative_error(actual, step("z_image", model(open_weights(tiny.save(twin, path))))) < 1e-5


@pytest.mark.parametrize("in_file", ["", "model.diffusion_model."])
@pytest.mark.parametrize("in_metadata", ["", "model.diffusion_model."])
def test_metadata_names_layers_with_or_without_the_prefix(path, in_file, in_metadata):
    layer = "single_blocks.0.linear2"
    stored, _, _ = quantised.quantise(tiny.weights(tiny.FLUX2_KLEIN), {f"{layer}.weight": "int8"}, "metadata")
    record = json.dumps({"layers": {in_metadata + layer: {"format": "int8_tensorwise"}}})
    checkpoint = open_checkpoint(tiny.save(stored, path, in_file, {"_quantization_metadata": record}))
    assert checkpoint.formats()["int8_tensorwise"] == 1


def test_tensors_without_a_use_may_be_of_any_type_and_are_listed(path):
    extras = {"model.position_ids": torch.arange(4)[None], "steps": torch.tensor(3), "mask": torch.ones(2).bool()}
    assert set(open_checkpoint(tiny.save(tiny.weights(QWEN3_VL) | extras, path)).unused) == extras.keys()


def test_files_with_the_same_names_have_them_translated_once_and_keep_their_own_shapes(monkeypatch, path):
    narrow, wide = (replace(tiny.Z_IMAGE, mlp_width=width) for width in (64, 96))
    assert open_checkpoint(zero_file(narrow.shapes(), path)).architecture == narrow
    monkeypatch.delattr(identify, "pieces_by_usual_name")
    assert open_checkpoint(zero_file(wide.shapes(), path)).architecture == wide


def beside(path, text_width, tower_width):
    config = {
        "model_type": "qwen3_vl",
        "text_config": {"hidden_size": text_width, "rope_theta": 10},
        "vision_config": {"hidden_size": tower_width, "num_heads": 2, "deepstack_visual_indexes": [0, 1, 2]},
    }
    path.with_name("config.json").write_text(json.dumps(config))
    return open_checkpoint(path).architecture


def test_a_config_counts_only_for_the_model_that_it_describes(path):
    zero_file(QWEN3_VL.shapes(), path)
    assert beside(path, 2560, 1024) == QWEN3_VL
    own = beside(path, 64, 64)
    assert (own.decoder.theta, own.tower.heads, own.tower.deepstack_blocks) == (10, 2, (0, 1, 2))


@pytest.mark.parametrize("changes", [{"depth": 6}, {"width": 32}])
def test_a_tower_that_the_released_settings_do_not_fit_needs_its_config(path, changes):
    tower = replace(tiny.TOWER, **changes)
    zero_file(replace(QWEN3_VL, tower=tower).shapes(), path)
    with pytest.raises(QwenBridgeError, match=r"model.safetensors has a vision tower.*own config.json"):
        open_checkpoint(path)
    assert beside(path, 64, tower.width).tower.heads == 2


def one_layer(model, config, **settings):
    return lambda: model(config(num_hidden_layers=1, **settings))


@pytest.mark.parametrize(
    ("build", "title"),
    [
        (lambda: qwen35.Qwen35({}, None, None, OPS), "a Qwen3.5 language model, such as .* prompt rewriter"),
        (lambda: QwenImageTransformer2DModel(use_additional_t_cond=True, operations=OPS), "Qwen-Image-Layered"),
        (lambda: MageFlowTransformer2DModel(operations=OPS), "built as Qwen-Image but for another latent"),
        (lambda: QwenImageControlNetModel(num_layers=1, dtype=None, device=None, operations=OPS), "a ControlNet"),
        (lambda: QwenImageFunControlNetModel(operations=OPS), "a ControlNet"),
        (lambda: diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1), "FLUX.2 dev, not klein"),
        (one_layer(transformers.Gemma2ForCausalLM, transformers.Gemma2Config), "a Gemma language model"),
        (lambda: transformers.T5EncoderModel(transformers.T5Config(num_layers=1)), "a T5 text encoder"),
        (one_layer(transformers.LlamaForCausalLM, transformers.LlamaConfig), "no model that QwenBridge knows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_model_is_named(path, build, title):
    with pytest.raises(QwenBridgeError, match=f"model.safetensors is {title}"):
        open_checkpoint(zero_file(on_meta(build), path))


def test_flux2_dev_is_not_taken_for_klein(path):
    with pytest.raises(QwenBridgeError, match=r"is FLUX.2 dev"):
        open_checkpoint(zero_file(Flux2Klein().shapes() | {"guidance_in.in_layer.weight": (3072, 256)}, path))


def test_one_shard_is_refused_with_the_tensor_that_it_lacks(path):
    shard = {name: shape for name, shape in ZImage().shapes().items() if not name.startswith("layers.7.")}
    with pytest.raises(QwenBridgeError, match=r"has no tensor layers.7.*one shard of several"):
        open_checkpoint(zero_file(shard, path))


@given(st.data())
def test_any_tensor_of_a_wrong_shape_is_refused_by_name(tmp_path_factory, data):
    shapes = data.draw(st.sampled_from([tiny.Z_IMAGE, tiny.FLUX2_KLEIN, tiny.QWEN_IMAGE_21, tiny.HIDREAM_O1])).shapes()
    name = data.draw(st.sampled_from([name for name in shapes if not any(f".{n}." in name for n in range(1, 30))]))
    wrong = data.draw(st.lists(st.sampled_from([0, 7]), max_size=3).filter(lambda shape: len(shape) != 2 or 0 in shape))
    with pytest.raises(QwenBridgeError, match=r"wrong.safetensors"):
        open_checkpoint(zero_file(shapes | {name: wrong}, tmp_path_factory.getbasetemp() / "wrong.safetensors"))
