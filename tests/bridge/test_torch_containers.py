"""Files on torch that ComfyUI's own loaders cannot take by their path."""

import shutil
from types import SimpleNamespace

import comfy.sd
import folder_paths
import gguf
import nodes
import pytest
import torch

from qwenbridge import QwenBridgeError
from qwenbridge.bridge import torch_engine
from qwenbridge.families import FLUX2_KLEIN, QWEN_IMAGE_21, HandOver
from qwenbridge.loading import loaders
from qwenbridge.models import bridge_of, open_checkpoint
from support import calls, gguf_files, oracles, tiny
from support.compare import relative_error


class UnetLoaderGGUF:
    """Has the interface of ComfyUI-GGUF's node, which is on no package index."""

    FUNCTION = "load_unet"

    def load_unet(self, unet_name):
        reader = gguf.GGUFReader(folder_paths.get_full_path("unet", unet_name))
        tensors = {
            each.name: torch.tensor(gguf.quants.dequantize(each.data, each.tensor_type)) for each in reader.tensors
        }
        if "img_in.weight" not in tensors:
            raise ValueError("Unexpected architecture type in GGUF file")
        return (comfy.sd.load_diffusion_model_state_dict(tensors, {"dtype": torch.float32}),)


@pytest.fixture
def written(models, files):
    def write(name, architecture=tiny.FLUX2_KLEIN, folder="diffusion_models"):
        tensors = tiny.weights(architecture)
        gguf_files.write(models / folder / "torch" / name, tensors, gguf_files.in_turn(tensors))
        return f"torch/{name}"

    yield write
    for folder in models.glob("*/torch"):
        shutil.rmtree(folder)


def test_without_comfyui_gguf_the_message_names_it(files, written):
    names = {"model_name": written("klein.gguf"), "text_encoder_name": written("q.gguf", tiny.QWEN3, "text_encoders")}
    for field, name in names.items():
        with pytest.raises(QwenBridgeError, match=r"takes the pack ComfyUI-GGUF. Install that, or set engine to mlx"):
            calls.load(files["flux2_klein"], "torch", **{field: name})


def test_with_it_the_file_is_handed_over(monkeypatch, files, written):
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "UnetLoaderGGUF", UnetLoaderGGUF)
    name = written("flux-2-klein-4b-Q4_K_M.gguf")
    on_mlx, on_torch = (calls.load(files["flux2_klein"], engine, model_name=name) for engine in ("mlx", "torch"))
    prompts = calls.encode(on_mlx.clip)
    assert relative_error(calls.sample(on_torch.model, prompts), calls.sample(on_mlx.model, prompts)) < 1e-4
    assert "is loaded by ComfyUI-GGUF" in calls.shown(loaders.load_model, name, "torch")
    with pytest.raises(QwenBridgeError, match=r"ComfyUI-GGUF cannot load z.gguf \(Unexpected .*set engine to mlx"):
        loaders.load_model(written("z.gguf", tiny.Z_IMAGE), "torch")
    with pytest.raises(QwenBridgeError, match=r"finds only in models/diffusion_models. Move it there"):
        loaders.load_model(written("misplaced.gguf", folder="checkpoints"), "torch")


def test_qwen3_vl_that_reaches_core_without_its_tower_is_refused(monkeypatch, models, files):
    """ComfyUI-GGUF reads no mmproj for Qwen3-VL, and core then builds klein's encoder."""
    qwen3 = open_checkpoint(models / "text_encoders" / files["flux2_klein"].text_encoder_name)
    kleins = torch_engine._built_clip(bridge_of(FLUX2_KLEIN), qwen3, "qwen3_4b", disable_dynamic=False)
    loader = SimpleNamespace(FUNCTION="load_clip", load_clip=lambda clip_name, type: (kleins,))
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "CLIPLoaderGGUF", lambda: loader)
    path = models / "text_encoders" / "vl.gguf"
    gguf_files.write_decoder(path, tiny.QWEN3_VL, tiny.weights(tiny.QWEN3_VL), {})
    checkpoint = open_checkpoint(path)
    path.unlink()
    assert torch_engine.load_clip(bridge_of(FLUX2_KLEIN), checkpoint) is kleins
    with pytest.raises(QwenBridgeError, match=r"takes vl.gguf for another model's .*Set engine to mlx, or use qwen3vl"):
        torch_engine.load_clip(bridge_of(QWEN_IMAGE_21), checkpoint)


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_a_vae_in_gguf_needs_no_other_pack(models, files, engine):
    tensors = loaders.load_vae(files["z_image"].vae_name).get_sd()
    twin = gguf_files.write(models / "vae" / "ae.gguf", tensors, dict.fromkeys(["decoder.norm_out.weight"], "Q8_0"))
    torch.testing.assert_close(loaders.load_vae("ae.gguf", engine).get_sd(), twin, rtol=0, atol=0)
    (models / "vae" / "ae.gguf").unlink()


def test_a_family_that_core_builds_gets_shards_as_one_state_dict(monkeypatch, models, files):
    """This ComfyUI lacks the family that is handed over, so klein stands in for it."""
    klein, folder = files["flux2_klein"], models / "diffusion_models" / "klein_shards"
    oracles.diffusers_flux2_klein(klein.architecture, tiny.weights(klein.architecture)).save_pretrained(
        folder, max_shard_size="1MB"
    )
    model, clip, _ = calls.load(klein, "torch")
    prompts, family = calls.encode(clip), klein.architecture.family
    expected = calls.sample(model, prompts)
    monkeypatch.setitem(vars(family), "hand_over", HandOver("Flux2", "0.30.0"))
    monkeypatch.delattr(torch_engine, "_built_denoiser")
    for name in (klein.model_name, f"klein_shards/{min(folder.glob('*.safetensors')).name}"):
        handed_over = loaders.load_model(name, "torch", precision="float32")
        assert relative_error(calls.sample(handed_over, prompts, recipe="flux2_klein_distilled"), expected) < 1e-5
    shutil.rmtree(folder)
