"""ComfyUI's own templates, and seeded stand-ins for the files that they name."""

import io
import json
import math
import re
from importlib.resources import files

import comfy.ops
import numpy as np
import sentencepiece
import torch
from comfy.ldm.pixeldit.pid import PidNet
from comfy.text_encoders.gemma4 import Gemma4_E4B
from comfy.text_encoders.llama import Gemma2_2B
from PIL import Image
from spandrel.architectures.Compact import Compact

from qwenbridge.families import FAMILIES
from support import control, loras, quantised, tiny
from support.sparse import shapes_of, zero_file
from support.tiny_flux_vae import write_flux_vae
from support.tiny_wan_vae import write_wan_vae

TEMPLATES = files("comfyui_workflow_templates_json") / "templates"
DENOISERS = {
    "z_image": tiny.Z_IMAGE,
    "flux-2-klein": tiny.FLUX2_KLEIN,
    "hidream_o1": tiny.HIDREAM_O1,
    "krea2": tiny.KREA_2,
    "flux3-image-klein": tiny.FLUX3_KLEIN,
    **dict.fromkeys(("qwen_image_fp8", "qwen_image_2512", "qwen_image_edit", "FireRed-Image-Edit"), tiny.QWEN_IMAGE),
}
CANVAS_ONLY = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}
FOLDERS = {
    "UNETLoader": "models/diffusion_models",
    "CheckpointLoaderSimple": "models/checkpoints",
    "CLIPLoader": "models/text_encoders",
    "VAELoader": "models/vae",
    "LoraLoaderModelOnly": "models/loras",
    "ModelPatchLoader": "models/model_patches",
    "UpscaleModelLoader": "models/upscale_models",
    "LoadImage": "input",
}
STEERED_Z_IMAGE = "z_image_30_blocks.safetensors"
SEEDED_VALUES = 2**17  # about so many of each tensor in a sparse file
_NO_WEIGHTS = {"dtype": torch.bfloat16, "device": "meta", "operations": comfy.ops.disable_weight_init}


def read(name):
    return json.loads((TEMPLATES / f"{name}.json").read_text("utf-8"))


def nodes_of(workflow):
    """The nodes of a saved workflow and of its subgraphs, without those that only stand for a subgraph."""
    subgraphs = {each["id"]: each for each in workflow.get("definitions", {}).get("subgraphs", [])}
    return [
        node for graph in (workflow, *subgraphs.values()) for node in graph["nodes"] if node["type"] not in subgraphs
    ]


def named_files(workflow):
    """Where the files of a workflow belong, from ComfyUI's base folder."""
    loaders = (node for node in nodes_of(workflow) if node["type"] in FOLDERS)
    return {f"{FOLDERS[node['type']]}/{node['widgets_values'][0]}" for node in loaders}


def runnable_templates(node_types):
    """The names of those that load one of DENOISERS and need no node beyond `node_types`."""
    ours = re.compile(f"models/(diffusion_models|checkpoints)/({'|'.join(DENOISERS)})")

    def fits(workflow):
        if "nodes" not in workflow or {node["type"] for node in nodes_of(workflow)} - CANVAS_ONLY - node_types:
            return False
        return any(map(ours.match, named_files(workflow)))

    names = (path.name.removesuffix(".json") for path in TEMPLATES.iterdir() if path.name.endswith(".json"))
    return {name for name in names if fits(read(name))}


def sparse_file(shapes, path, whole=None):
    """A file of the real size in which only a few rows of each large matrix are not zero.

    The arrays in `whole` are added as bytes.
    """
    header, end, whole = {}, 0, whole or {}
    for name, shape in (shapes | {name: array.shape for name, array in whole.items()}).items():
        start, end = end, end + (1 if name in whole else 2) * math.prod(shape)
        header[name] = {"dtype": "U8" if name in whole else "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    generator = torch.Generator().manual_seed(0)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        data = file.tell()
        for name, shape in shapes.items():
            rows, columns = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))
            scale, centre = (columns**-0.5, 0) if len(shape) > 1 else (0.1, name.endswith("weight"))
            for row in range(0, rows, math.ceil(rows * columns / SEEDED_VALUES)):
                values = centre + scale * torch.randn(columns, generator=generator)
                file.seek(data + header[name]["data_offsets"][0] + 2 * row * columns)
                file.write(values.bfloat16().view(torch.uint8).numpy())
        for name, array in whole.items():
            file.seek(data + header[name]["data_offsets"][0])
            file.write(array)
        file.truncate(data + end)


def _write_denoiser(path):
    """In the number format that its name promises."""
    architecture = next(each for start, each in DENOISERS.items() if path.name.startswith(start))
    stored = next((each for each in ("int8_convrot", "fp8") if each in path.name), "bf16")
    quantised.save(tiny.weights(architecture), path, stored, prefix="model." if architecture is tiny.HIDREAM_O1 else "")


def _write_gemma_2(path):
    tokenizer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a figure"]), model_writer=tokenizer, model_type="word", vocab_size=5, minloglevel=2
    )
    spiece_model = np.frombuffer(tokenizer.getvalue(), np.uint8)
    # In a file with any quantisation marker, core takes a layer's shape as it comes. So the MLPs can be narrow.
    narrow = Gemma2_2B({"intermediate_size": 64}, **_NO_WEIGHTS)
    sparse_file(
        shapes_of(narrow), path, {"spiece_model": spiece_model, "unused.comfy_quant": quantised.marker({}).numpy()}
    )


def _write_qwen_image_lora(path):
    tiny.save(loras.lora(loras.matrices(tiny.QWEN_IMAGE, prefix="", within="attn")), path)


def _write_upscaler(path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tiny.save(Compact(num_feat=8, num_conv=1, upscale=2).state_dict(), path)


def _write_picture(path):
    Image.fromarray(np.random.default_rng(list(path.name.encode())).integers(256, size=(64, 64, 3), dtype="u1")).save(
        path
    )


# The first pattern that a file's path matches says how to write it.
WRITERS = {
    STEERED_Z_IMAGE: lambda path: tiny.save(tiny.weights(control.MODELS["z_image"]), path),
    "pid_*": lambda path: sparse_file(shapes_of(PidNet(**_NO_WEIGHTS)), path),
    "diffusion_models/*": _write_denoiser,
    "checkpoints/*": _write_denoiser,
    "gemma_2*": _write_gemma_2,
    "gemma4*": lambda path: zero_file(shapes_of(Gemma4_E4B({}, **_NO_WEIGHTS)), path),
    "qwen3vl_4b*": lambda path: tiny.save(tiny.weights(tiny.QWEN3_VL_4B), path),
    "qwen_2.5_vl*": lambda path: tiny.save(tiny.weights(tiny.QWEN25_VL), path),
    "text_encoders/*": lambda path: tiny.save(tiny.weights(tiny.QWEN3), path),
    "vae/ae.*": lambda path: write_flux_vae(FAMILIES["z_image"], path),
    "vae/qwen_image_vae.*": write_wan_vae,
    "vae/*": lambda path: write_flux_vae(FAMILIES["flux2_klein"], path),
    "loras/krea2*": lambda path: tiny.save(loras.lora(loras.matrices(tiny.KREA_2, within="attn")), path),
    **dict.fromkeys(("loras/*[Qq][Ww][Ee][Nn]*", "loras/FireRed*"), _write_qwen_image_lora),
    "loras/*": lambda path: tiny.save(loras.lora(loras.matrices(tiny.Z_IMAGE, within="attention")), path),
    "model_patches/*": lambda path: tiny.save(control.weights("z_6"), path),
    "upscale_models/*": _write_upscaler,
    "input/*": _write_picture,
}


def write_stand_ins(names, base):
    """Write a file for each of `names` under `base`. ComfyUI's built-in VAE needs none."""
    for path in (base / name for name in names if not name.endswith("pixel_space")):
        path.parent.mkdir(parents=True, exist_ok=True)
        next(write for pattern, write in WRITERS.items() if path.match(pattern))(path)
