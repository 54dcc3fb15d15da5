"""The Flux VAEs on MLX under ComfyUI's own nodes, against Load VAE."""

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import mlx.core as mx
import nodes
import pytest
import torch
from comfy_extras.nodes_model_merging import VAESave
from safetensors.torch import load_file

from qwenbridge import QwenBridgeError, notices
from qwenbridge.bridge import machine
from qwenbridge.bridge.on_mlx.vae import MlxVae, VaeJob
from qwenbridge.loading.loaders import load_vae
from support import calls, tiny


@pytest.fixture(autouse=True)
def as_in_a_job():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module", params=["z_image", "flux2_klein"])
def pair(request, files):
    """Ours and ComfyUI's."""
    name = files[request.param].vae_name
    return load_vae(name, "mlx"), nodes.VAELoader().load_vae(name)[0]


def images(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def latents(vae, batch, rows, columns):
    return torch.randn(batch, vae.latent_channels, rows, columns, generator=torch.Generator().manual_seed(0))


def assert_same(pair, call):
    torch.testing.assert_close(*map(call, pair), rtol=0, atol=1e-4)


def test_batches_of_odd_sizes_give_what_comfyuis_vae_gives(pair):
    assert isinstance(pair[0], MlxVae)
    assert_same(pair, lambda vae: nodes.VAEEncode().encode(vae, images(2, 19, 53, 4)))
    assert_same(pair, lambda vae: nodes.VAEDecode().decode(vae, {"samples": latents(vae, 2, 3, 1)}))
    assert_same(pair, lambda vae: vae.decode(latents(vae, 1, 1, 2)[:, :, None]))


def test_the_inpainting_nodes_give_what_they_give_with_comfyuis_vae(pair):
    picture, mask, prompt = images(1, 16, 32, 3), images(1, 16, 32).round(), [[torch.ones(1, 1, 8), {}]]
    assert_same(pair, lambda vae: nodes.VAEEncodeForInpaint().encode(vae, picture, mask, grow_mask_by=2))
    assert_same(pair, lambda vae: nodes.InpaintModelConditioning().encode(prompt, prompt, picture, vae, mask))


def test_the_tiled_nodes_give_the_whole_pictures_result_where_that_fits(pair):
    ours, core = pair
    picture, latent = images(1, 80, 16, 3), latents(ours, 1, 80 // ours.upscale_ratio, 1)
    with notices.collect() as given:
        (encoded,) = nodes.VAEEncodeTiled().encode(ours, picture, tile_size=64, overlap=16)
        (decoded,) = nodes.VAEDecodeTiled().decode(ours, {"samples": latent}, tile_size=64, overlap=16)
    expected = core.encode(picture), core.decode(latent)
    torch.testing.assert_close((encoded["samples"], decoded), expected, rtol=0, atol=1e-4)
    assert "tile size and overlap have no effect" in given[0]


@pytest.mark.parametrize("pair", ["z_image"], indirect=True)
@pytest.mark.parametrize("direction", ["encode", "decode"])
def test_a_picture_that_fits_only_in_tiles_gets_comfyuis_tiles(pair, monkeypatch, direction):
    ours = pair[0]
    given, unit = (images(1, 8, 56, 3), 8) if direction == "encode" else (latents(ours, 1, 1, 7), 1)
    monkeypatch.setattr(machine, "memory_budget", lambda: VaeJob(ours.checkpoint, direction, 56, 8).least - 1)
    with pytest.raises(QwenBridgeError, match=rf"For a larger one, use VAE {direction.title()} \(Tiled\)"):
        getattr(ours, direction)(given)
    with notices.collect() as shown:
        assert_same(pair, lambda vae: getattr(vae, f"{direction}_tiled")(given, 2 * unit, 2 * unit, 0))
    assert "cuts it into tiles" in shown[0]
    with pytest.raises(QwenBridgeError, match=r"a tile of 56 x 8.*smaller tile_size"):
        getattr(ours, f"{direction}_tiled")(given, 64 * unit, 64 * unit, unit)
    monkeypatch.setattr(machine, "memory_budget", lambda: VaeJob(ours.checkpoint, direction, 56, 8).least)
    with pytest.raises(QwenBridgeError, match="A batch of 1 fits"):
        getattr(ours, f"{direction}_tiled")(torch.cat([given, given]), 2 * unit, 2 * unit, 0)


def test_vae_save_writes_a_file_that_comfyui_loads(pair, monkeypatch, tmp_path):
    ours, core = pair
    monkeypatch.setattr(folder_paths, "get_output_directory", lambda: str(tmp_path))
    VAESave().save(ours, "saved")
    saved = comfy.sd.VAE(load_file(next(tmp_path.glob("saved*"))))
    expected = {name: each for name, each in core.get_sd().items() if each.is_floating_point()}
    torch.testing.assert_close({name: saved.get_sd()[name] for name in expected}, expected, rtol=0, atol=0)


def test_progress_rises_to_the_rows_of_the_whole_batch(pair, monkeypatch):
    ours, seen = pair[0], []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda done, total, *_, **__: seen.append((done, total)))
    ours.decode(latents(ours, 2, 2, 1))
    assert seen == sorted(seen)
    assert seen[-1] == (4 * ours.upscale_ratio,) * 2


def test_no_mlx_memory_stays_after_a_cancel(pair, monkeypatch):
    ours, before = pair[0], mx.get_active_memory()
    cancel = comfy.model_management.interrupt_current_processing
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: cancel())
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        ours.decode(latents(ours, 1, 2, 2))
    assert (mx.get_active_memory(), mx.get_cache_memory()) == (before, 0)


@pytest.mark.parametrize("family", ["z_image", "qwen_image_21"])
def test_precision_changes_nothing(files, family):
    low, high = (load_vae(files[family].vae_name, "mlx", precision) for precision in ("bfloat16", "float32"))
    assert torch.equal(low.decode(latents(low, 1, 1, 2)), high.decode(latents(low, 1, 1, 2)))


def test_a_bfloat16_file_under_comfyuis_names_is_computed_in_float32(pair, models):
    tensors = {name: each.bfloat16() for name, each in pair[1].get_sd().items()}
    path = tiny.save(tensors, models / "vae" / "narrow.safetensors")
    both = load_vae(path.name, "mlx"), comfy.sd.VAE(tensors, dtype=torch.float32)
    assert isinstance(both[0], MlxVae)
    assert_same(both, lambda vae: vae.decode(latents(vae, 1, 1, 2)))
    path.unlink()


@pytest.mark.parametrize("pair", ["z_image"], indirect=True)
@pytest.mark.parametrize("without", ["encoder.", ("encoder.down_blocks.3", "encoder.mid_block")])
def test_a_file_with_other_layers_stays_on_comfyuis_vae_and_says_so(pair, models, files, without):
    tensors = load_file(models / "vae" / files["z_image"].vae_name)
    path = models / "vae" / "related.safetensors"
    tiny.save({name: each for name, each in tensors.items() if not name.startswith(without)}, path)
    assert "ComfyUI runs this VAE on torch" in calls.shown(load_vae, path.name, "mlx")
    assert_same((load_vae(path.name, "mlx"), pair[1]), lambda vae: vae.decode(latents(vae, 1, 1, 2)))
    path.unlink()
