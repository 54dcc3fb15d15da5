"""What cannot reach a model on MLX is refused by name, never ignored."""

import comfy.controlnet
import comfy.ldm.lumina.controlnet
import comfy.model_management
import comfy.ops
import node_helpers
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_model_patch import ZImageFunControlnet
from comfy_server import JobError

from qwenbridge import QwenBridgeError
from qwenbridge.engine.runtime import Runtime
from support import calls, loras, tiny
from support.files import encode, ksample
from support.graph import Graph

SKIPPED = {"double_layers": "0", "single_layers": "0", "start_percent": 0, "end_percent": 1}
SCALED = {f"{what}_{axis}": 2 for what in ("scale", "shift") for axis in "xyt"}


@pytest.mark.parametrize(
    ("node_type", "inputs", "named"),
    [
        ("SkipLayerGuidanceDiT", SKIPPED | {"scale": 3, "rescaling_scale": 0}, "The patch SkipLayerGuidanceDiT"),
        ("SkipLayerGuidanceDiTSimple", SKIPPED, "The patch SkipLayerGuidanceDiTSimple"),
        ("ScaleROPE", SCALED, "ScaleROPE"),
        ("TorchCompileModel", {"backend": "inductor"}, "TorchCompileModel"),
        ("LoraLoaderBypassModelOnly", {"lora_name": None, "strength_model": 1}, "A bypass LoRA"),
        ("ModelSave", {"filename_prefix": "refused"}, "A node that saves or reads weights"),
        ("ModelMergeSimple", {"model1": None, "model2": None, "ratio": 0.5}, "A merge that reads"),
    ],
)
def test_a_node_that_needs_torch_is_refused_and_the_next_job_runs(server, models, files, node_type, inputs, named):
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files["hidream_o1"].loader_inputs())
    prompts = encode(graph, loader[1])
    plain = dict(graph.workflow)
    filled = {"lora_name": loras.write(models, loras.lora(loras.matrices(tiny.HIDREAM_O1)))}
    inputs = {name: filled.get(name, loader[0]) if value is None else value for name, value in inputs.items()}
    node = graph.add(node_type, **inputs, **({} if "model1" in inputs else {"model": loader[0]}))
    if node_type != "ModelSave":
        graph.save(ksample(graph, node[0], prompts, cfg=2)[0])
    with pytest.raises(JobError, match=f"{named}.* cannot reach a model on MLX. .*engine to torch"):
        graph.run()
    graph.workflow = plain
    assert graph.result(ksample(graph, loader[0], prompts)[0]).any()


def test_a_hook_lora_is_refused(server, models, files):
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files["hidream_o1"].loader_inputs())
    name = loras.write(models, loras.lora(loras.matrices(tiny.HIDREAM_O1)))
    hooks = graph.add("CreateHookLoraModelOnly", lora_name=name, strength_model=1)
    prompts = encode(graph, loader[1])
    settings = {"strength": 1, "set_cond_area": "default", "hooks": hooks[0]}
    hooked = graph.add("ConditioningSetProperties", cond_NEW=prompts[0], **settings)
    with pytest.raises(JobError, match="A hook LoRA cannot reach"):
        graph.result(ksample(graph, loader[0], (hooked[0], prompts[1]))[0])


@pytest.fixture(scope="module")
def z_image(files):
    model, clip, vae = calls.load(files["z_image"])
    return model, calls.encode(clip), vae


def test_z_images_controlnet_is_refused_by_name(z_image):
    model, prompts, vae = z_image
    control = comfy.ldm.lumina.controlnet.ZImage_Control(operations=comfy.ops.disable_weight_init, device="meta")
    patch = ModelPatcher(control, torch.device("cpu"), torch.device("cpu"))
    with torch.inference_mode():
        (controlled,) = ZImageFunControlnet().diffsynth_controlnet(model, patch, vae, torch.rand(1, 64, 64, 3), 1)
    with pytest.raises(QwenBridgeError, match=r"ControlNet \(ZImageControlPatch\) cannot reach"):
        calls.sample(controlled, prompts)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"control": comfy.controlnet.ControlNet()}, "ControlNet cannot reach"),
        ({"reference_latents": [torch.zeros(1, 16, 8, 8)]}, "Z-Image takes no reference images"),
    ],
)
def test_conditioning_that_the_model_would_not_read_is_refused(z_image, extras, message):
    model, prompts, _ = z_image
    with pytest.raises(QwenBridgeError, match=message):
        calls.sample(model, (node_helpers.conditioning_set_values(prompts[0], extras), prompts[1]))


def test_a_guider_with_a_missing_prompt_is_refused(z_image):
    model, prompts, _ = z_image
    with pytest.raises(QwenBridgeError, match="cannot run without a prompt"):
        calls.sample(model, (prompts[0], [[None, {}]]))


def test_cancel_takes_effect_within_a_layer(monkeypatch, z_image):
    model, prompts, _ = z_image
    calls.sample(model, prompts, steps=1)
    layers, attend = [], Runtime.attend

    def cancelling(*arguments, **options):
        layers.append(comfy.model_management.interrupt_current_processing())
        return attend(*arguments, **options)

    monkeypatch.setattr(Runtime, "attend", cancelling)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        calls.sample(model, prompts)
    assert len(layers) == 1
