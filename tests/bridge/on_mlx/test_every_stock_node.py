"""Every node of this ComfyUI that takes a MODEL does on MLX what it does on torch, or is refused by name.

A new node is tested by itself. If it does anything but change the picture as on torch, it fails until it is listed.
"""

import dataclasses
from functools import cache

import pytest
import torch
from comfy.patcher_extension import WrappersMP

from qwenbridge import QwenBridgeError, notices
from qwenbridge.bridge.on_mlx import options as mlx_options
from qwenbridge.errors import USE_TORCH
from qwenbridge.families import FAMILIES, NAG_NODE
from qwenbridge.switch.refused_nodes import CONTROL_NODES, REFUSED_NODES
from support import calls, loras, tiny
from support.compare import relative_error
from support.option_keys import keys_in, option_keys
from support.stock_nodes import NODES, SAMPLING, Workbench, call, sockets

TOLERANCE = 1e-4
TAKE_A_MODEL = sorted(name for name in NODES if sockets(name, "MODEL"))
MERGES = [name for name in TAKE_A_MODEL if "model2" in sockets(name, "MODEL")]
ON_TORCH = [name for name, family in FAMILIES.items() if not family.hand_over]

# The families in which a node fails on torch too. Nearly all are made for another kind of model.
FAILS = {
    **dict.fromkeys(
        (
            "FreeU", "FreeU_V2", "LTXVReferenceAudio", "RTDETR_detect", "SAM3_Detect", "SAM3_VideoTrack",
            "SDPoseKeypointExtractor", "SeedVR2Conditioning", "TripoSplatSamplingPreview", "WanUni3CControlnetApply",
        ),
        tuple(FAMILIES),
    ),
    **dict.fromkeys(("ContextWindowsManual", "LTXVContextWindows", "WanContextWindowsManual"), ("hidream_o1",)),
    **dict.fromkeys(("HiDreamO1PatchSeamSmoothing", "ModelNoiseScale"),
                    FAMILIES.keys() - {"hidream_o1", "z_image"}),
}  # fmt: skip
# These leave the picture as it is, on torch too. Any other must change it, or a match with torch would prove nothing.
IDLE = {
    "ARVideoI2V", "ChromaRadianceOptions", "LTXVContextWindows", "MultiGPU_WorkUnits", "SelectModelDevice",
    "UNetCrossAttentionMultiply", "UNetSelfAttentionMultiply", "UNetTemporalAttentionMultiply",
    "WanContextWindowsManual", "wanBlockSwap", "ModelComputeDtype",
    # These need references or a larger picture, and have tests of their own.
    "FluxKVCache", "HiDreamO1PatchSeamSmoothing",
}  # fmt: skip
NOTICES = {"ModelComputeDtype": "only rounds the inputs"}


@pytest.fixture(scope="module")
def bench(models, files):
    """A function from a family and an engine to its workbench. Both engines get the same prompts."""

    @cache
    def prompts(family):
        clip = calls.load(files[family]).clip
        return *calls.encode(clip, "a cat", "blurry")[:2], calls.encode(clip, "")[0]

    return cache(lambda family, engine="mlx": Workbench(models, files[family], engine, prompts(family)))


@pytest.fixture(scope="module")
def unpatched(bench):
    return cache(lambda family, **settings: bench(family).sample(bench(family).model, **settings))


def attempt(workbench, node_type, **changes):
    try:
        return workbench.result(node_type, **changes)
    except AssertionError:
        raise
    except Exception as error:  # noqa: BLE001  (stock nodes raise all kinds)
        return error


def is_refusal(result):
    return isinstance(result, QwenBridgeError) and "cannot reach a model on MLX" in str(result)


def is_listed(node_type, family, inputs):
    refusal = REFUSED_NODES.get(node_type)
    if refusal is None or node_type in FAMILIES[family].tolerated_nodes:
        return False
    return refusal.applies(refusal.except_values | inputs)


def assert_alike(on_mlx, on_torch):
    if isinstance(on_mlx, Exception) or isinstance(on_torch, Exception):
        assert isinstance(on_mlx, Exception) and isinstance(on_torch, Exception)
        if isinstance(on_mlx, AttributeError):  # not for something that only the stand-in lacks
            assert on_mlx.name == getattr(on_torch, "name", None)
    elif torch.is_tensor(on_torch):
        assert relative_error(on_mlx, on_torch) < TOLERANCE
    else:
        assert on_mlx == on_torch


def test_the_list_is_that_of_a_running_server(server):
    served = {
        name
        for name, node in server.get("/object_info").items()
        if not node["python_module"].startswith("custom_nodes")
        and any(spec[0] == "MODEL" for group in node["input"].values() for spec in group.values())
    }
    assert served == set(TAKE_A_MODEL)


@pytest.mark.parametrize(
    "node_type", sorted({*TAKE_A_MODEL} - {*CONTROL_NODES, NAG_NODE})
)  # those have their own tests
def test_a_node_works_as_on_torch_or_is_refused_as_the_switch_expects(bench, unpatched, node_type):
    with notices.collect() as given:
        results = {family: attempt(bench(family), node_type) for family in FAMILIES}
    assert not [text for text in given if "transformer_options" in text]
    assert NOTICES.get(node_type, "") in " ".join(given)

    for family, result in results.items():
        assert is_refusal(result) == is_listed(node_type, family, {}), (family, result)
        if is_refusal(result):
            assert USE_TORCH in str(result)
            continue
        assert isinstance(result, Exception) == (family in FAILS.get(node_type, ())), (family, result)
        if family in ON_TORCH and (node_type, family) != ("RenormCFG", "krea_2"):  # which fails on torch alone
            assert_alike(result, attempt(bench(family, "torch"), node_type))
        if torch.is_tensor(result) and NODES[node_type].RETURN_TYPES[0] == "MODEL":
            change = relative_error(result, unpatched(family, **SAMPLING.get(node_type, {})))
            is_idle = node_type in IDLE or (node_type == "ContextWindowsManual" and FAMILIES[family].latent_rank == 5)
            assert (change == 0) if is_idle else (change > TOLERANCE), (family, change)


@pytest.mark.parametrize("node_type", MERGES)
def test_a_merge_refuses_only_its_second_model(bench, unpatched, other_model, node_type):
    workbench, other = bench("z_image"), other_model("z_image")
    assert REFUSED_NODES[node_type].inputs == ("model2",)
    assert is_refusal(attempt(workbench, node_type, model1=other))
    assert relative_error(workbench.result(node_type, model2=other), unpatched("z_image")) > TOLERANCE


# The other merges extend ModelMergeBlocks. Z-Image would differ: on torch, ComfyUI leaves its pad tokens unmerged.
@pytest.mark.parametrize("node_type", ["ModelMergeAdd", "ModelMergeBlocks", "ModelMergeSimple", "ModelMergeSubtract"])
def test_a_merge_into_a_model_on_mlx_gives_the_same_as_on_torch(bench, unpatched, other_model, node_type):
    family = "flux2_klein"
    on_mlx, on_torch = (bench(family, each).result(node_type, model2=other_model(family)) for each in ("mlx", "torch"))
    assert relative_error(on_mlx, on_torch) < TOLERANCE < relative_error(on_mlx, unpatched(family))


@pytest.fixture(scope="module")
def other_model(models, files):
    """A function from a family to a torch model with other weights."""

    @cache
    def load(family):
        other = dataclasses.replace(files[family], model_name=f"other/{family}.safetensors")
        tensors = {name: tensor / 2 for name, tensor in tiny.weights(other.architecture, seed=1).items()}
        tiny.save(tensors, models / "diffusion_models" / other.model_name)
        return calls.load(other, "torch").model

    return load


@pytest.mark.parametrize("node_type", ["ModelNoiseScale", "HiDreamO1PatchSeamSmoothing"])
@pytest.mark.parametrize("model", [("flux2_klein", "mlx"), ("flux2_klein", "torch"), ("qwen_image_21", "mlx")])
def test_a_node_that_needs_another_kind_of_schedule_says_so(bench, model, node_type):
    with pytest.raises(AttributeError, match=r"needs a timestep multiplier.*Remove the node") as caught:
        bench(*model).result(node_type)
    assert isinstance(caught.value, QwenBridgeError)


def test_a_trained_lora_is_refused_only_in_bypass_mode(bench):
    assert is_listed("LoraModelLoader", "z_image", {"bypass": True})
    assert is_refusal(attempt(bench("z_image"), "LoraModelLoader", bypass=True))


@pytest.mark.parametrize("node_type", ["CLIPMergeAdd", "CLIPMergeSimple", "CLIPMergeSubtract", "CLIPSave"])
def test_a_node_that_reads_an_encoders_weights_is_refused(bench, node_type):
    assert is_listed(node_type, "z_image", {})
    assert is_refusal(attempt(bench("z_image"), node_type))


def test_hooks_on_an_encoder_are_refused(models, bench):
    tensors = loras.lora(loras.matrices(tiny.QWEN3, "text_encoders.qwen3_4b.transformer."))
    (hooks,) = call("CreateHookLora", lora_name=loras.write(models, tensors))
    assert is_listed("SetClipHooks", "z_image", {})
    assert is_refusal(attempt(bench("z_image"), "SetClipHooks", hooks=hooks))


@pytest.mark.parametrize("method", ["index", "offset"])
@pytest.mark.parametrize("family", ["flux2_klein", "qwen_image_21"])
def test_a_reference_method_is_refused_as_the_switch_expects(bench, family, method):
    node_type, chosen = "FluxKontextMultiReferenceLatentMethod", {"reference_latents_method": method}
    (positive,) = call("ReferenceLatent", conditioning=bench(family).prompts[0], latent=bench(family).latent)
    result = attempt(bench(family), "KSampler", positive=call(node_type, conditioning=positive, **chosen)[0])
    assert is_refusal(result) if is_listed(node_type, family, chosen) else torch.is_tensor(result)


def test_the_switchs_table_names_real_nodes_and_inputs():
    assert REFUSED_NODES.keys() - NODES.keys() <= {"QwenImage21FunControlNetApply"}  # from a newer ComfyUI
    for name in REFUSED_NODES.keys() & NODES.keys():
        refusal, taken = REFUSED_NODES[name], sockets(name, "MODEL") + sockets(name, "CLIP")
        assert set(refusal.inputs) <= set(taken)
        assert NODES[name].RETURN_TYPES[0] in ("CONDITIONING", "HOOKS") if refusal.by_conditioning else taken


def test_every_option_of_this_comfyui_is_classified():
    found = option_keys()
    assert {"rope_options", "optimized_attention_override", "easycache", "ar_config"} <= found.keys()
    assert {key: file for key, file in found.items() if key not in mlx_options.KNOWN_OPTIONS} == {}


def test_every_kind_of_wrapper_is_classified():
    assert {kind for name, kind in vars(WrappersMP).items() if name.isupper()} == mlx_options.KNOWN_WRAPPERS


def test_the_search_for_options_follows_other_names():
    source = """
def patch(model, transformer_options):
    copied = model.model_options.get("transformer_options", {}).copy()
    copied["set"] = transformer_options.get("read"), "asked" in transformer_options, model.settings["unrelated"]
"""
    assert set(keys_in(source)) == {"set", "read", "asked"}
