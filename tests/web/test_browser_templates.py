"""ComfyUI's own templates in a real browser with the switch on, against QwenBridge Loader wired in by hand."""

import json
import re
from copy import deepcopy

import numpy as np
import pytest
from comfy_server import PACK_FOLDER, REPOSITORY, ComfyServer
from PIL import Image

from qwenbridge.models import open_checkpoint
from qwenbridge.switch.decision import decide
from qwenbridge.switch.files import ModelFile
from qwenbridge.switch.graph import NodeType
from qwenbridge.switch.settings import Settings
from support import official
from support.browser import open_canvas
from support.switch import switched_on

CONTROLNET = "image_z_image_turbo_fun_union_controlnet"
NAMES = [
    "basic_switch_node",
    "image_flux2_klein_9b_kv_image_edit",
    "image_flux2_klein_image_edit_4b_base",
    "image_flux2_klein_image_edit_4b_distilled",
    "image_flux2_klein_image_edit_9b_base",
    "image_flux2_klein_image_edit_9b_distilled",
    "image_flux2_klein_text_to_image",
    "image_flux2_text_to_image_9b",
    "image_hidream_o1",
    "image_hidream_o1_dev",
    "image_krea2_turbo_int8_image_style_reference",
    "image_krea2_turbo_t2i",
    "image_krea2_turbo_t2i_int8",
    "image_z_image",
    "image_z_image_int8",
    "image_z_image_turbo",
    CONTROLNET,
    "image_z_image_turbo_int8",
    "utility_pid_latent_upscale_dit",
    "utility_z_image_turbo_2k_upscaler.app",
]
QWEN_IMAGE_EDITS = [
    "image-qwen_image_edit_2511_lora_inflation",
    "image_firered_image_edit1_1",
    "image_qwen_image_edit",
    "image_qwen_image_edit_2509",
    "image_qwen_image_edit_2509_relight",
    "image_qwen_image_edit_2511",
    "image_qwen_image_edit_2511_int8",
    "template_qwen_image_edit_2511_systms_action",
    "templates-1_click_multiple_character_angles-v1.0",
    "templates-1_click_multiple_scene_angles-v1.0",
    "templates-image_to_real",
    "templates-portrait_light_migration",
    "templates_rob_portrait_light_migration.app",
]
QWEN_IMAGE = [
    *QWEN_IMAGE_EDITS,
    "image_qwen_Image_2512",
    "image_qwen_image",
    "image_qwen_image_2512_with_2steps_lora",
    "image_qwen_image_union_control_lora",
    "template_qwen_Image_2512_360_lora",
    "template_qwen_image_illustration_lora",
    "template_sugar_coated_gummy_style_qwen",
]
# Their model stays on torch.
QWEN_IMAGE_CONTROLNETS = [
    "image_qwen_Image_2512_controlnet",
    "image_qwen_image_controlnet_patch",
    "image_qwen_image_instantx_controlnet",
    "image_qwen_image_instantx_inpainting_controlnet",
]
# Some subgraphs give these widgets names of their own.
SIDES, STEPS = ("width", "height", "value", "value_1"), ("steps", "steps_1")
QUICK = dict.fromkeys(SIDES, 64) | dict.fromkeys(STEPS, 2) | {"megapixels": 0.01, "ResolutionSelector.megapixels": 0.1}
QUICK |= {"max_length": 4, "max_length_1": 4}  # of Generate Text
# For each stock loader: the input that names its file, and which of QwenBridge Loader's outputs replace its own.
LOADERS = {
    "UNETLoader": ("unet_name", [0]),
    "CheckpointLoaderSimple": ("ckpt_name", [0, 1, 2]),
    "CLIPLoader": ("clip_name", [1]),
    "VAELoader": ("vae_name", [2]),
}
FOREIGN = ("gemma", "pid_", "pixel_space")
BY_HAND = "by_hand"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One of its own, so that the official file names and the memory of the full-size models go when it does."""
    base = tmp_path_factory.mktemp("templates")
    named = set().union(*(official.named_files(official.read(name)) for name in (*NAMES, *QWEN_IMAGE)))
    official.write_stand_ins({*named, f"models/diffusion_models/{official.STEERED_Z_IMAGE}"}, base)
    # Under a second name, no denoiser's result can come from the cache of the run before.
    (base / "models" / "diffusion_models" / BY_HAND).mkdir()
    for folder in ("diffusion_models", "checkpoints"):
        for path in (base / "models" / folder).glob("*.safetensors"):
            (base / "models" / "diffusion_models" / BY_HAND / path.name).hardlink_to(path)
    packs = {PACK_FOLDER: REPOSITORY, "probe_nodes": REPOSITORY / "tests" / "probe_nodes"}
    with ComfyServer(base, packs=packs, arguments=["--cpu", "--cache-classic"]) as running:
        yield running


@pytest.fixture(scope="module")
def canvas(server):
    server.post("/api/settings", {"LiteGraph.Canvas.MaximumFps": 1})  # no test here looks at the canvas
    with open_canvas(server) as opened:
        opened.look("classic")
        yield opened
        assert opened.script_errors == []


def our_loaders(prompt):
    """The file of each stock loader that loads one of our families' parts, by node id."""
    loaders = {number: node for number, node in prompt.items() if node["class_type"] in LOADERS}
    names = {number: node["inputs"][LOADERS[node["class_type"]][0]] for number, node in loaders.items()}
    return {number: name for number, name in names.items() if not name.startswith(FOREIGN)}


def wired_by_hand(prompt, replaced):
    """`prompt` with one QwenBridge Loader in the place of the loaders in `replaced`."""
    names = {prompt[number]["class_type"]: name for number, name in our_loaders(prompt).items()}
    loader = {
        "model_name": f"{BY_HAND}/{names.get('UNETLoader') or names['CheckpointLoaderSimple']}",
        "text_encoder_name": names.get("CLIPLoader", "none"),
        "vae_name": names.get("VAELoader", "none"),
        "engine": "mlx",
        "quantize": "none",
        "precision": "float32",
    }
    patches = {number for number in replaced if prompt[number]["class_type"] == "ModelPatchLoader"}
    replaced = replaced - patches
    wired = {number: deepcopy(node) for number, node in prompt.items() if number not in replaced}
    for number in patches:
        wired[number]["class_type"] = "QwenBridgeControlNetLoader"
    for link in (value for node in wired.values() for value in node["inputs"].values()):
        if isinstance(link, list) and link and link[0] in replaced:
            link[:] = BY_HAND, LOADERS[prompt[link[0]]["class_type"]][1][link[1]]
    return wired | {BY_HAND: {"class_type": "QwenBridgeLoader", "inputs": loader}}


def finished(server, job):
    """The history of a job whose samplers and decoders all ran."""
    server.wait(job)
    history = server.get(f"/history/{job}")[job]
    cached = dict(history["status"]["messages"])["execution_cached"]["nodes"]
    kinds = {history["prompt"][2][number]["class_type"] for number in cached}
    assert not kinds & {"KSampler", "SamplerCustom", "SamplerCustomAdvanced", "VAEDecode"}
    return history


def pictures(server, history):
    """The file that each node saved or previewed."""
    outputs = history["outputs"].items()
    return {number: server.saved_file(shown["images"][0]) for number, shown in outputs if "images" in shown}


def run_and_compare(canvas, moved, app_mode=False):
    """Press Run with the switch on: the loaders in `moved`, and no others, must act as the hand-wired one does."""
    server, sent = canvas.server, canvas.prompt()
    with switched_on(server):
        switched = finished(server, canvas.start(app_mode))
    ran = switched["prompt"][2]
    assert {number for number, node in sent.items() if ran[number]["class_type"] != node["class_type"]} == moved
    for number in moved:
        assert ("the model's engine" if "name" in sent[number]["inputs"] else "Engine: mlx") in "\n".join(
            switched["outputs"][number]["text"]
        )

    by_hand = finished(server, server.submit(wired_by_hand(sent, moved)))
    actual, expected = pictures(server, switched), pictures(server, by_hand)
    assert actual.keys() == expected.keys() != set()
    for number, path in actual.items():
        pixels = np.asarray(Image.open(path))
        assert pixels.std(axis=(0, 1)).min() > 1
        assert np.array_equal(pixels, Image.open(expected[number]))
    return switched


def assert_reopens_as(canvas, history, sent):
    (saved,) = (path for path in pictures(canvas.server, history).values() if path.parent.name == "output")
    assert "QwenBridge" not in json.dumps(official.nodes_of(json.loads(Image.open(saved).text["workflow"])))
    canvas.drop_on_blank(saved)
    assert canvas.prompt() == sent


def open_template(canvas, name, **changes):
    """Returns what Run would send."""
    canvas.drop_on_blank(official.TEMPLATES / f"{name}.json")
    canvas.set_everywhere(QUICK | changes)
    return canvas.prompt()


def test_these_are_all_the_templates_for_our_families_that_need_only_local_nodes(server):
    schemas = server.get("/object_info")
    local = {name for name, schema in schemas.items() if not schema["python_module"].startswith("custom_nodes")}
    on_the_internet = {"templates-all_in_one-image_edit_models"}
    assert official.runnable_templates(local) - on_the_internet == {*NAMES, *QWEN_IMAGE, *QWEN_IMAGE_CONTROLNETS}


@pytest.mark.parametrize("name", [name for name in NAMES if name != CONTROLNET])
def test_a_template_gives_the_hand_wired_picture_and_stays_stock(canvas, name):
    sent = open_template(canvas, name)
    history = run_and_compare(canvas, set(our_loaders(sent)), app_mode=name.endswith(".app"))
    assert_reopens_as(canvas, history, sent)


def test_the_controlnet_template_runs_on_mlx(canvas):
    sent = open_template(canvas, CONTROLNET, unet_name=official.STEERED_Z_IMAGE)
    (patch,) = (number for number, node in sent.items() if node["class_type"] == "ModelPatchLoader")
    history = run_and_compare(canvas, {*our_loaders(sent), patch})
    assert_reopens_as(canvas, history, sent)
    assert "It has 6 blocks" in "\n".join(history["outputs"][patch]["text"])


def with_little_work(prompt):
    """One step for the first picture that is saved. Some nodes always scale to a megapixel, so those are passed by."""
    saves = [number for number, node in prompt.items() if node["class_type"].startswith("SaveImage")]
    small = {number: deepcopy(node) for number, node in prompt.items() if number not in saves[1:]}
    for node in small.values():
        inputs = node["inputs"]
        if node["class_type"] == "KSampler":
            inputs["steps"] = 1
        elif node["class_type"] == "FluxKontextImageScale":
            node["class_type"], inputs["upscale_method"], inputs["scale_by"] = "ImageScaleBy", "area", 1
        elif "resize_type.megapixels" in inputs:
            inputs["resize_type.megapixels"] = 0.01
        elif node["class_type"].startswith("TextEncodeQwenImageEdit"):
            del inputs["vae"]
    return {number: node for number, node in small.items() if node["class_type"] != "PreviewImage"}


@pytest.mark.parametrize("name", QWEN_IMAGE)
def test_a_qwen_image_template_runs_on_mlx(canvas, name):
    server, sent = canvas.server, with_little_work(open_template(canvas, name))
    with switched_on(server):
        job = server.submit(sent)
        server.wait(job)
    history = server.get(f"/history/{job}")[job]
    ran = {history["prompt"][2][number]["inputs"].get("engine") for number in our_loaders(sent)}
    assert len(our_loaders(sent)) >= 3 and ran == {"mlx"}
    assert all(np.asarray(Image.open(path)).std() > 1 for path in pictures(server, history).values())
    assert pictures(server, history)


@pytest.mark.parametrize("name", QWEN_IMAGE_CONTROLNETS)
def test_a_template_with_qwen_images_own_controlnet_keeps_its_model_on_torch(canvas, name):
    sent, schemas = open_template(canvas, name), canvas.server.get("/object_info")

    def node_type(name):
        return NodeType(tuple(map(str, schemas[name]["output"])), schemas[name]["output_node"])

    def look_up(folder, name):
        path = canvas.server.base / "models" / folder / name
        return (
            ModelFile(name, open_checkpoint(path).architecture) if path.exists() else ModelFile(name, is_foreign=True)
        )

    verdicts = decide(sent, node_type, look_up, Settings(enabled=True)).verdicts
    (model,) = (number for number, file in our_loaders(sent).items() if re.match("qwen_image.*fp8", file))
    assert re.match("Stays on torch: (ControlNet|QwenImageDiffsynthControlnet).* cannot reach", verdicts[model].text)
