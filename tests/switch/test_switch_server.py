"""The switch in a real server: its settings, what runs, and what a client and a picture are left with."""

import json
import shutil
import urllib.error

import comfy.supported_models
import numpy as np
import pytest
import torch
from comfy_server import ComfyServer, JobError
from PIL import Image

from qwenbridge import FAMILIES, QwenBridgeError, demo
from qwenbridge.bridge import machine
from qwenbridge.switch import files as switch_files
from qwenbridge.switch import hook, settings
from support import tiny
from support.files import empty, ksample
from support.graph import Graph
from support.switch import AS_INSTALLED, SETTINGS, on_apple_silicon, picture, stock_loaders, switched_on


def last_job(server):
    """The graph that ran, what the switch said, and the nodes that came from the cache."""
    (job,) = server.get("/history?max_items=1").values()
    return job["prompt"][2], job["prompt"][3].get("qwenbridge"), dict(job["status"]["messages"])["execution_cached"]


def types(graph):
    return [node["class_type"] for node in graph.values()]


def stock_graph(server, files):
    graph = Graph(server)
    loaders = stock_loaders(graph, files)
    return graph, loaders, picture(graph, *(loader[0] for loader in loaders))


def stock_model_only(server, files):
    """Load CLIP cannot build an encoder as tiny as ours, so this one can also run on torch."""
    graph, klein = Graph(server), files["flux2_klein"]
    model = graph.add("UNETLoader", unet_name=klein.model_name, weight_dtype="default")
    _, clip, vae = (graph.add("QwenBridgeLoader", **klein.loader_inputs())[output] for output in range(3))
    return graph, model, clip, vae


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.encoder])
def test_a_stock_graph_gives_what_the_loader_wired_by_hand_gives(server, files, family):
    graph, (model, clip, _), image = stock_graph(server, files[family])
    with switched_on(server):
        moved = graph.result(image)
    assert "Engine: mlx" in graph.shown(model) and "Engine: mlx" in graph.shown(clip)
    by_hand = Graph(server)
    loader = by_hand.add("QwenBridgeLoader", **files[family].loader_inputs())
    assert np.array_equal(moved, by_hand.result(picture(by_hand, loader[0], loader[1], loader[2])))
    assert moved.std() > 0


def test_it_is_off_until_turned_on_and_then_a_clients_picture_still_holds_the_stock_graph(server, files):
    assert server.get(SETTINGS) == AS_INSTALLED | {"overridden_by": None}
    graph, model, clip, vae = stock_model_only(server, files)
    save = graph.add("SaveImage", images=picture(graph, model[0], clip, vae), filename_prefix="switch")
    graph.run()
    ran, said, _ = last_job(server)
    assert (types(ran), said) == (types(graph.workflow), None)
    with switched_on(server, quantize="8bit"):
        saved = server.saved_file(graph.run()[save.id]["images"][0])
    assert "quantised to 8bit" in graph.shown(model)
    assert types(json.loads(Image.open(saved).info["prompt"])) == types(graph.workflow) != types(last_job(server)[0])


def test_other_packs_nodes_still_find_the_stock_values_and_no_half_a_canvas(server, files):
    graph, model, *_ = stock_model_only(server, files)
    saver = graph.add("ProbeMetadata", node=model.id, name="unet_name")
    with switched_on(server):
        assert graph.run()[saver.id] == {"value": [files["flux2_klein"].model_name], "extras": [None]}
    assert last_job(server)[0][model.id]["class_type"] == "QwenBridgeModelLoader"


def test_another_encoder_does_not_load_the_denoiser_again(server, models, files):
    graph, (model, clip, _), image = stock_graph(server, files["z_image"])
    tiny.save(tiny.weights(tiny.QWEN3, seed=1), models / "text_encoders" / "second_encoder.safetensors")
    with switched_on(server):
        first = graph.result(image)
        graph.workflow[clip.id]["inputs"]["clip_name"] = "second_encoder.safetensors"
        assert not np.array_equal(graph.result(image), first)
    cached = last_job(server)[2]["nodes"]
    assert model.id in cached and clip.id not in cached


def test_load_checkpoint_gets_the_file_of_its_own_folder(server, models, files):
    name = "twin.safetensors"
    shutil.copy(models / "diffusion_models" / files["z_image"].model_name, models / "diffusion_models" / name)
    shutil.copy(demo.expand(server.base / "temp"), models / "checkpoints" / name)
    graph = Graph(server)
    loader = graph.add("CheckpointLoaderSimple", ckpt_name=name)
    with switched_on(server):
        assert graph.result(picture(graph, loader[0], loader[1], loader[2])).shape == (1, 64, 64, 3)
    assert "HiDream-O1. Engine: mlx" in graph.shown(loader)
    listed = server.get("/object_info/QwenBridgeLoader")["QwenBridgeLoader"]["input"]["required"]["model_name"][1]
    assert {name, f"{name} [checkpoints]"} <= set(listed["options"])


def test_an_unknown_node_that_is_refused_says_how_to_keep_the_loader_on_torch(server, files):
    graph, model, clip, vae = stock_model_only(server, files)
    image = picture(graph, graph.add("ProbePatch", model=model[0])[0], clip, vae)
    with switched_on(server):
        with pytest.raises(JobError, match=r"cannot reach a model on MLX.*Keep on torch.*add \[torch\] to its title"):
            graph.result(image)
        graph.workflow[model.id]["_meta"] = {"title": "Mine [torch]"}
        assert graph.result(image).std() > 0
    assert last_job(server)[1] == {model.id: "Stays on torch: its title has [torch]."}


def test_a_mac_is_warned_of_an_fp8_model_that_stays_on_torch(server, models):
    tensors = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in tiny.weights(tiny.FLUX2_KLEIN).items()}
    name = tiny.save(tensors, models / "diffusion_models" / "flux-2-klein-base-9b-fp8.safetensors").name
    graph = Graph(server)
    model = graph.add("UNETLoader", unet_name=name, weight_dtype="default")
    graph.workflow[model.id]["_meta"] = {"title": "[torch]"}
    graph.add("PreviewAny", source=empty(graph))
    with on_apple_silicon(server), switched_on(server):
        graph.run()
        assert last_job(server)[1][model.id].endswith("use a bf16 file such as flux-2-klein-base-9b.safetensors.")


def test_the_picture_loses_its_alpha_only_for_a_node_that_needs_that(server, files):
    graph, (_, _, vae), image = stock_graph(server, files["qwen_image_21"])
    with switched_on(server):
        rgba = graph.result(image)
        edges = graph.save(graph.add("Canny", image=image, low_threshold=0.1, high_threshold=0.2)[0])
        rgb = graph.result(image)
    colours, alpha = rgba[..., :3], rgba[..., 3:]
    assert 0.1 < alpha.mean() < 0.9
    np.testing.assert_allclose(rgb, colours * alpha + 1 - alpha, atol=1e-6)
    assert np.load(edges).shape == rgb.shape
    assert "RGB over white, which Canny" in last_job(server)[1][vae.id]


def test_a_graph_that_comfyui_rejects_is_rejected_in_its_own_words(server, files):
    graph, (model, *_), image = stock_graph(server, files["z_image"])
    graph.save(image)
    graph.workflow[model.id]["inputs"]["unet_name"] = "../checkpoints/gone.safetensors"
    with switched_on(server), pytest.raises(JobError, match=r"value_not_in_list.*unet_name"):
        graph.run()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"quantize": "3bit"}, "quantize is '3bit'. Choose one of"), ({"on": True}, "no setting 'on'"), ([], "object")],
)
def test_a_bad_setting_is_refused(server, changes, message):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.post(SETTINGS, changes)
    assert message in json.load(refusal.value)["error"]
    assert AS_INSTALLED.items() <= server.get(SETTINGS).items()


def test_the_setting_survives_a_restart(tmp_path):
    (tmp_path / "models" / "checkpoints").mkdir(parents=True)
    graph = Graph(None)
    loader = graph.add("CheckpointLoaderSimple", ckpt_name=demo.expand(tmp_path / "models" / "checkpoints").name)
    text = graph.add("CLIPTextEncode", clip=loader[1], text="a red circle on blue")
    graph.add("PreviewAny", source=ksample(graph, loader[0], (text[0], text[0]))[0])
    with ComfyServer(tmp_path, arguments=["--cpu"]) as first:
        first.post(SETTINGS, {"enabled": True, "precision": "float32"})
    with ComfyServer(tmp_path, arguments=["--cpu"]) as second:
        shown = " ".join(second.run(graph.workflow)[loader.id]["text"])
    assert "Engine: mlx" in shown and "computed in float32" in shown


@pytest.fixture
def queue(monkeypatch, tmp_path, files):
    """The handler in this process, with settings of its own. Gives Load Diffusion Model's type and what it is told."""
    monkeypatch.setattr(settings, "settings_path", lambda: tmp_path / "settings.json")
    graph = Graph(None)
    graph.add("UNETLoader", unet_name=files["z_image"].model_name, weight_dtype="default")

    def call(request=None):
        result = hook.on_prompt(None, request or {"prompt": graph.workflow})
        return result["prompt"]["1"]["class_type"], result.get("extra_data", {}).get("qwenbridge", {}).get("1", "")

    return call


@pytest.mark.parametrize(
    ("saved", "variable", "moves"), [(False, "1", True), (True, "0", False), (True, "", True), (False, "", False)]
)
def test_the_environment_overrides_the_setting(monkeypatch, queue, saved, variable, moves):
    settings.save_settings({"enabled": saved})
    monkeypatch.setenv("QWENBRIDGE_AUTO_MLX", variable)
    assert queue()[0] == ("QwenBridgeModelLoader" if moves else "UNETLoader")


def test_under_the_variable_damaged_settings_do_not_count_and_the_switch_cannot_be_set(monkeypatch, queue):
    settings.settings_path().write_text("{")
    for variable, expected in (("1", "QwenBridgeModelLoader"), ("0", "UNETLoader")):
        monkeypatch.setenv("QWENBRIDGE_AUTO_MLX", variable)
        assert queue() == (expected, "")
    with pytest.raises(QwenBridgeError, match="QWENBRIDGE_AUTO_MLX is set for this server"):
        settings.save_settings({"enabled": True})


def test_whoever_has_set_the_switch_gets_no_offer(queue):
    settings.save_settings({"enabled": False})
    assert settings.read_settings().offered


def test_a_stock_loader_on_torch_is_told_what_the_packs_loaders_guard_against(monkeypatch, queue, models, files):
    settings.save_settings({"enabled": True})
    monkeypatch.setattr(machine, "is_apple_silicon", lambda: True)
    (models / "checkpoints" / "old.ckpt").write_bytes(b"PK\x03\x04" * 9)

    def told(class_type, **inputs):
        return queue({"prompt": {"1": {"class_type": class_type, "inputs": inputs, "_meta": {"title": "[torch]"}}}})[1]

    qwen, has_model = files["qwen_image_21"], hasattr(comfy.supported_models, "QwenImage21")
    assert ("Update ComfyUI to 0.37.0" in told("UNETLoader", unet_name=qwen.model_name, weight_dtype="")) != has_model
    assert told("VAELoader", vae_name=qwen.vae_name).endswith("reported to encode wrongly on MPS.")
    assert told("CheckpointLoaderSimple", ckpt_name="old.ckpt").endswith("does not read .ckpt files.")


def test_a_variable_that_is_neither_1_nor_0_is_named(monkeypatch, queue):
    monkeypatch.setenv("QWENBRIDGE_AUTO_MLX", "yes")
    node_type, told = queue()
    assert node_type == "UNETLoader" and "QWENBRIDGE_AUTO_MLX is 'yes'. Set it to 1 or 0" in told


def test_without_mlx_the_loader_stays_and_names_the_remedy(monkeypatch, queue):
    settings.save_settings({"enabled": True})
    monkeypatch.setattr(machine, "mlx_problem", lambda: "No module named 'mlx'")
    node_type, told = queue()
    assert node_type == "UNETLoader" and "MLX does not load" in told and "pip install" in told


def test_the_settings_of_release_0_2_0_are_read_even_from_notepad(queue):
    text = '{"enabled": true, "quantize": "8bit", "precision": "float16", "offered": true, "of a later release": 1}'
    settings.settings_path().write_text(text, "utf-8-sig")
    assert settings.read_settings() == settings.Settings(True, "8bit", "float16", True)


@pytest.mark.parametrize("text", ["", "[1]", '{"quantize": "3bit"}'])
def test_damaged_settings_are_named_and_saving_mends_them(queue, text):
    settings.settings_path().write_text(text)
    with pytest.raises(QwenBridgeError, match=r"settings.json cannot be read .*Delete it"):
        settings.read_settings()
    assert queue()[0] == "UNETLoader" and "settings.json cannot be read" in queue()[1]
    settings.save_settings({"enabled": True})
    assert queue()[0] == "QwenBridgeModelLoader"


def test_a_handler_that_fails_leaves_the_request_as_it_was(queue, files):
    settings.save_settings({"enabled": True})
    inputs = {"unet_name": files["z_image"].model_name, "weight_dtype": "default"}
    request = {"prompt": {"1": {"class_type": "UNETLoader", "inputs": inputs}}, "extra_data": {"extra_pnginfo": 7}}
    sent = json.dumps(request)
    with pytest.raises(AttributeError):  # which ComfyUI logs before it carries on with `request`
        queue(request)
    assert json.dumps(request) == sent


def test_a_header_is_read_once_and_again_when_its_file_changes(monkeypatch, models):
    opened, open_file = [], switch_files.open_file
    monkeypatch.setattr(switch_files, "open_file", lambda path: opened.append(path) or open_file(path))
    path = models / "diffusion_models" / "growing.safetensors"
    path.write_bytes(b"<html>")
    assert all("is a web page" in switch_files.look_up("diffusion_models", path.name).problem for _ in range(3))
    tiny.save(tiny.weights(tiny.QWEN_IMAGE_21), path)
    assert switch_files.look_up("diffusion_models", path.name).architecture == tiny.QWEN_IMAGE_21
    assert opened == [path, path]
