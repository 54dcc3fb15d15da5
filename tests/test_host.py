"""What the pack assumes of ComfyUI's internals holds for this ComfyUI, and a mismatch names its version."""

import re

import comfy.lora
import comfy.model_management
import comfy.sd1_clip
import comfyui_version
import nodes
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter import LoRAAdapter

from qwenbridge import FAMILIES, QwenBridgeError, host
from qwenbridge.encoders.passthrough import passthrough_clip

# By the ending of each tensor's name in a LoRA file, the field that must get it.
ADAPTERS = [
    (host.Lora, {"lora_up.weight": "up", "lora_down.weight": "down", "lora_mid.weight": "mid"}),
    (host.Loha, {f"hada_{name}": name for name in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")}),
    (host.Lokr, {f"lokr_{name}": name for name in ("w1", "w2", "w1_a", "w1_b", "w2_a", "w2_b", "t2")}),
    (host.Glora, {f"{name}.weight": name for name in ("a1", "a2", "b1", "b2")}),
    (host.Oft, {"oft_blocks": "blocks", "rescale": "rescale"}),
]


def mismatch(what):
    return pytest.raises(QwenBridgeError, match=rf"this ComfyUI \({re.escape(comfyui_version.__version__)}\): .*{what}")


def patcher():
    return ModelPatcher(torch.nn.Linear(2, 2), torch.device("cpu"), torch.device("cpu"))


@pytest.mark.parametrize(("kind", "fields"), ADAPTERS, ids=[kind.__name__ for kind, _ in ADAPTERS])
def test_each_part_of_an_adapter_gets_its_own_name(kind, fields):
    fields = fields | {"dora_scale": "dora_scale"}
    tensors = {f"layer.{ending}": torch.zeros(2, 2, 2) for ending in fields} | {"layer.alpha": torch.tensor(3.0)}
    change = host.read_change(comfy.lora.load_lora(tensors, {"layer": "layer.weight"})["layer.weight"])
    assert (type(change), change.alpha) == (kind, 3)
    assert all(getattr(change, field) is tensors[f"layer.{ending}"] for ending, field in fields.items())


def test_a_patch_of_a_weight_gets_its_parts_by_name():
    model, tensor, offset = patcher(), torch.ones(2), (0, 0, 1)
    model.add_patches({("weight", offset, print): ("diff", (tensor,))}, 0.5, 0.25)
    patch = host.weight_patch(model.patches["weight"][0])
    assert (patch.strength, patch.model_strength, patch.offset, patch.function) == (0.5, 0.25, offset, print)
    assert host.read_change(patch.change).tensor is tensor


def test_other_tuples_are_a_mismatch():
    with mismatch("LoRAAdapter has 7 parts"):
        host.read_change(LoRAAdapter(set(), (None,) * 7))
    with mismatch("in another order"):
        host.read_change(LoRAAdapter(set(), (torch.ones(2),) * 6))
    with mismatch("patches of weights have 4 parts"):
        host.weight_patch((1, None, 1, None))
    with mismatch("patches have other keys"):
        host.patch_target((0, "weight"))
    with mismatch("merges have another form"):
        host.read_merge([(torch.ones(1),)])


def test_an_alpha_that_another_pack_left_as_a_tensor_is_no_mismatch():
    weights = (torch.ones(2, 1), torch.ones(1, 2), torch.tensor(3.0), None, None, None)
    assert host.read_change(LoRAAdapter(set(), weights)).alpha == 3


def test_a_stock_loaders_files_are_found_and_another_form_is_a_mismatch(models, files):
    name = files["flux2_klein"].model_name
    (model,) = nodes.UNETLoader().load_unet(name, "default")
    assert host.source_files(model) == [models / "diffusion_models" / name]
    assert host.source_files(patcher()) == []
    model.cached_patcher_init = print
    with mismatch("cached_patcher_init has another form"):
        host.source_files(model)
    del model.cached_patcher_init
    with mismatch("no cached_patcher_init"):
        host.set_reloader(model, print)


def test_another_list_of_loaded_models_is_a_mismatch(monkeypatch):
    monkeypatch.setattr(comfy.model_management, "current_loaded_models", {})
    with mismatch("lists its loaded models in another way"):
        host.loaded_models()


def test_extending_changes_one_object_and_needs_the_method_that_it_overrides():
    class Sized:
        def model_size(self):
            return super().model_size() + 1

    class Renamed:
        def size_of_model(self):
            return 0

    assert host.extend(patcher(), Sized).model_size() == patcher().model_size() + 1
    with mismatch("ModelPatcher has no size_of_model"):
        host.extend(patcher(), Renamed)


def test_an_attribute_that_a_skipped_constructor_would_set_is_a_mismatch():
    outer = passthrough_clip(FAMILIES["z_image"]).tokenizer
    tokenizer = getattr(outer, outer.clip)
    assert not hasattr(tokenizer, "pad_left") and hasattr(comfy.sd1_clip.SDTokenizer(), "pad_left")
    with mismatch("asks its SDTokenizer for pad_left"):
        tokenizer.pad_tokens([], 1)
    with pytest.raises(AttributeError, match="has no attribute 'misspelt'"):
        _ = tokenizer.misspelt


def test_a_patch_whose_class_has_gone_is_a_mismatch():
    with mismatch("nodes_flux has no KV_Renamed"):
        host.BlockPatch("attn1_patch", "KV_Attn_Input").is_from("comfy_extras.nodes_flux", "KV_Renamed")
