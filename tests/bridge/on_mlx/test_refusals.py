"""What cannot reach a model on MLX is refused by name, never ignored."""

import re
from unittest import mock

import comfy.controlnet
import comfy.ldm.lumina.controlnet
import comfy.model_management
import comfy.ops
import node_helpers
import nodes
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_model_merging import ModelMergeSimple
from comfy_extras.nodes_model_patch import QwenImageBlockWiseControlNet, ZImageFunControlnet
from comfy_server import JobError

from qwenbridge import QwenBridgeError, notices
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


def test_a_merge_of_two_models_on_mlx_is_told_which_one_to_move(z_image):
    with pytest.raises(QwenBridgeError, match=r"first input may stay on MLX\. For the second, set the loader's"):
        ModelMergeSimple().merge(z_image[0], z_image[0].clone(), 0.5)


def test_a_controlnet_of_another_kind_is_refused_by_name(z_image):
    model, prompts, vae = z_image
    control = QwenImageBlockWiseControlNet(operations=comfy.ops.manual_cast, device="meta")
    control.process_input_latent_image = lambda latent: latent
    patch = ModelPatcher(control, torch.device("cpu"), torch.device("cpu"))
    with torch.inference_mode():
        (controlled,) = ZImageFunControlnet().diffsynth_controlnet(model, patch, vae, torch.rand(1, 64, 64, 3), 1)
    with pytest.raises(QwenBridgeError, match=r"ControlNet \(DiffSynthCnetPatch\) cannot reach"):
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


def replacement(*arguments, **options):
    raise AssertionError("This would never run on MLX.")


def replace_while_sampling(name):
    """As caching packs do: around each forward, and undone after it."""

    def change(model, denoiser):
        def wrapper(apply_model, arguments):
            with mock.patch.multiple(denoiser, **{name: replacement}):
                return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

        model.set_model_unet_function_wrapper(wrapper)

    return change


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model, _: model.add_object_patch("diffusion_model", replacement), ""),
        (lambda model, _: model.add_object_patch("diffusion_model.layers.0.forward", replacement), ".layers.0.forward"),
        (lambda model, _: model.add_object_patch("diffusion_model.default_ref_method", "uxo"), ".default_ref_method"),
        (lambda model, _: model.object_patches.update({"diffusion_model.time_scale": 1}), ".time_scale"),
        (lambda _, denoiser: setattr(denoiser, "forward_orig", replacement), ".forward_orig"),
        (lambda _, denoiser: setattr(denoiser, "forward", replacement), ".forward"),
        (lambda _, denoiser: setattr(denoiser, "__class__", torch.nn.Module), ".__class__"),
        (
            lambda _, denoiser: setattr(denoiser.layers[1].attention, "forward", replacement),
            ".layers.1.attention.forward",
        ),
        (lambda _, denoiser: denoiser.layers.__setitem__(1, torch.nn.Identity()), ".layers.1"),
        (lambda _, denoiser: denoiser.layers[0].register_forward_hook(replacement), ".layers.0.forward"),
        (lambda _, denoiser: denoiser.layers[0].register_forward_pre_hook(replacement), ".layers.0.forward"),
        (replace_while_sampling("forward_orig"), ".forward_orig"),
        (replace_while_sampling("forward"), ".forward"),
        (replace_while_sampling("layers"), ".layers"),
    ],
)
def test_code_put_inside_the_denoiser_is_refused_by_name_and_leaves_the_model_whole(z_image, change, named):
    model, prompts, _ = z_image
    before = calls.sample(model, prompts, steps=1)
    changed = model.clone()
    with pytest.raises(QwenBridgeError, match=rf" diffusion_model{re.escape(named)} cannot reach"):
        change(changed, changed.get_model_object("diffusion_model"))
        calls.sample(changed, prompts, steps=1)
    assert torch.equal(calls.sample(model, prompts, steps=1), before)


def test_an_object_patch_is_refused_where_a_model_is_loaded_without_a_run(z_image):
    changed = z_image[0].clone()
    changed.object_patches["diffusion_model.time_scale"] = 1
    with pytest.raises(QwenBridgeError, match=r"diffusion_model\.time_scale cannot reach"):
        comfy.model_management.load_models_gpu([changed])


def test_a_copy_on_another_device_is_refused(z_image):
    with pytest.raises(QwenBridgeError, match="MultiGPU CFG Split, cannot reach"):
        z_image[0].deepclone_multigpu(torch.device("cpu", 1))


def test_choosing_another_device_gets_a_notice(z_image):
    model, prompts, _ = z_image
    moved = model.clone()
    moved.load_device = torch.device("cpu", 0)  # not equal to the main device, as cpu is not on a Mac
    assert "Select Model Device does not move" in calls.shown(calls.sample, moved, prompts)
    assert "Select Model Device" not in calls.shown(calls.sample, model, prompts)


def test_an_unknown_option_gets_one_notice_in_each_run(monkeypatch, z_image):
    model, prompts, _ = z_image
    changed, heard = model.clone(), []
    changed.model_options["transformer_options"]["sparse_attention"] = 0.5
    changed.add_wrapper("around_each_block", replacement)

    def add_while_guiding(apply_model, arguments):
        arguments["c"]["transformer_options"]["added_late"] = True
        return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

    changed.set_model_unet_function_wrapper(add_while_guiding)
    monkeypatch.setattr(notices, "listeners", [heard.append])
    for each in (changed, changed, model):
        nodes.KSampler().sample(each, 1, 3, 2, "euler", "simple", *prompts[:2], calls.empty_latent())
    assert len(heard) == 2
    assert all("added_late, sparse_attention, wrappers.around_each_block in" in text for text in heard)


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
