"""Whole models in a mix of number formats, and broken files, through the server."""

import shutil

import numpy as np
import pytest
from comfy_server import JobError

from qwenbridge.models import all_recipes
from support import quantised, tiny
from support.compare import relative_error
from support.editing import images_node
from support.files import FILES, encode, sample
from support.graph import Graph
from support.processors import picture
from support.sparse import zero_file


@pytest.fixture
def folders(models):
    """Where a test's own denoisers and encoders go, under the name `formats`."""
    folders = [models / kind / "formats" for kind in ("diffusion_models", "text_encoders")]
    for folder in folders:
        folder.mkdir()
    yield folders
    for folder in folders:
        shutil.rmtree(folder)


def write_mixed_and_twin(architecture, folder, name, record):
    """Every matrix takes its turn among the formats, the embedders and the vision tower included."""
    tensors = tiny.weights(architecture)
    matrices = [name for name, tensor in tensors.items() if tensor.ndim == 2 and min(tensor.shape) >= 64]
    formats = {name: quantised.FORMATS[index % len(quantised.FORMATS)] for index, name in enumerate(matrices)}
    formats |= {name: "int8_convrot" for name in matrices if "embed_tokens" in name}
    twin = quantised.save(tensors, folder / f"{name}_mixed.safetensors", formats, record)
    tiny.save(twin, folder / f"{name}_twin.safetensors")


@pytest.mark.parametrize("family", FILES)
def test_a_model_and_encoder_in_mixed_formats_equal_their_dequantised_twins(server, files, folders, family):
    chosen = files[family]
    write_mixed_and_twin(chosen.architecture, folders[0], family, "metadata")
    if chosen.encoder:
        write_mixed_and_twin(chosen.encoder, folders[1], family, "marker")
    graph, results = Graph(server), []
    for kind in ("mixed", "twin"):
        name = f"formats/{family}_{kind}.safetensors"
        inputs = chosen.loader_inputs(model_name=name, text_encoder_name=name if chosen.encoder else "none")
        loader = graph.add("QwenBridgeLoader", **inputs)
        recipe = next(name for name, each in all_recipes().items() if each.family.name == family)
        more = {}
        if family == "qwen_image_21":
            more["references"] = images_node(graph, loader[1], [picture(32, 32)], loader[2], resolution=0)[0]
        prompts = encode(graph, loader[1], **more)
        results.append(graph.save(sample(graph, loader[0], prompts, recipe=recipe, steps=1)[0]))
    graph.run()
    assert relative_error(*map(np.load, results)) < 1e-5
    shown = "\n".join(graph.outputs["1"]["text"])
    assert all(name in shown for name in ("as stored", "nvfp4", "mxfp8", "int8_tensorwise (rotated)"))


def cut_off(path):
    zero_file(tiny.Z_IMAGE.shapes(), path)
    path.write_bytes(path.read_bytes()[:-1])


def in_an_unknown_format(path):
    marker = {"layers.0.attention.out.comfy_quant": quantised.marker({"format": "svdquant_w4a4"})}
    tiny.save(tiny.weights(tiny.Z_IMAGE) | marker, path)


def holding(*names):
    return lambda path: zero_file(dict.fromkeys(names, (2, 2)), path)


BAD_FILES = {
    "cut": ("model_name", cut_off, "is cut off.*Download"),
    "page": ("model_name", lambda path: path.write_text("<!doctype html><p>Log in"), "is a web page.*Download"),
    "pointer": ("text_encoder_name", lambda path: path.write_text("version https://git-lfs."), "is a Git LFS pointer"),
    "renamed": ("model_name", lambda path: path.write_bytes(b"GGUF\3" + bytes(99)), "has a damaged header.*Download"),
    "unknown": ("model_name", in_an_unknown_format, "number format 'svdquant_w4a4'"),
    "flux1": ("model_name", holding("double_blocks.0.img_mod.lin.weight"), "is a FLUX.1 model.*Z-Image"),
    "lora": ("model_name", holding("layers.0.attention.to_q.lora_B.weight"), "is a LoRA"),
    "rewriter": (
        "text_encoder_name",
        holding("model.language_model.layers.0.linear_attn.A_log"),
        "prompt rewriter, not a text encoder.*qwen3vl_8b",
    ),
}


def test_each_bad_file_is_named_with_its_remedy_and_the_next_job_runs(server, files, folders):
    for name, (field, write, message) in BAD_FILES.items():
        write(folders[field != "model_name"] / f"{name}.safetensors")
        graph = Graph(server)
        inputs = files["qwen_image_21"].loader_inputs(**{field: f"formats/{name}.safetensors"})
        loader = graph.add("QwenBridgeLoader", **inputs)
        with pytest.raises(JobError, match=f"{name}.safetensors.*{message}") as refusal:
            graph.result(sample(graph, loader[0], encode(graph, loader[1]))[0])
        assert refusal.value.node_type == "QwenBridgeLoader"

    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files["qwen_image_21"].loader_inputs())
    assert graph.result(sample(graph, loader[0], encode(graph, loader[1]))[0]).std() > 0
