"""ControlNets in a run on MLX: memory, streaming, caches, cancel, and what is refused before weights are read."""

import gc
from dataclasses import replace
from functools import cache, partial

import comfy.model_management as management
import mlx.core as mx
import pytest
import torch
from comfy.model_patcher import ModelPatcher

from qwenbridge import QwenBridgeError
from qwenbridge.bridge.torch_tensors import dense_state_dict
from qwenbridge.checkpoints.source import FileTensor
from qwenbridge.loading.loaders import load_controlnet
from qwenbridge.nodes.controlnet import ControlNet
from support import calls, control, deep, gguf_files, loras, quantised, tiny
from support.compare import relative_error
from support.deep import budget_of, least_budget, share_of_budget
from support.stock_nodes import call

NAMES = {"z_image": "z_3", "qwen_image_21": "qwen"}
each_family = pytest.mark.parametrize("family", NAMES)


@pytest.fixture(autouse=True)
def as_in_a_job():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def steered(models, steered):
    """Only ComfyUI's patch needs Z-Image's 30 blocks."""
    architecture, name = replace(control.MODELS["z_image"], depth=6), "steered/z_image_turbo_6.safetensors"
    tiny.save(tiny.weights(architecture), models / "diffusion_models" / name)
    return steered | {"z_image": replace(steered["z_image"], model_name=name)}


@pytest.fixture(scope="module")
def loaded(steered):
    """A function from a family to its model, VAE and prompts."""

    @cache
    def load(family, **settings):
        model, clip, vae = calls.load(steered[family], **settings)
        return model, vae, calls.encode(clip, "a cat on a mat", "blurry")

    return load


def image(seed=0, batch=1):
    return torch.rand(batch, 32, 32, 3, generator=torch.Generator().manual_seed(seed))


def steer(model, vae, patch, strength=1.0, **inputs):
    patch = load_controlnet(f"{patch}.safetensors") if isinstance(patch, str) else patch
    return ControlNet.run(model, patch, vae, strength, **{"image": image()} | inputs)[0]


def draw(model, prompts, batch=1, **changes):
    return calls.sample(model, prompts, calls.empty_latent(32, 32, batch), **changes)


def control_reads(reads):
    return [name for name in reads if name.startswith("control_")]


def as_from_the_stock_loader(name):
    """That one builds the released width only."""
    ours = load_controlnet(f"{name}.safetensors").model
    ours.bridge.fill(ours, ours.checkpoint.architecture, dense_state_dict(ours.checkpoint))
    return ModelPatcher(ours, torch.device("cpu"), torch.device("cpu"))


@each_family
def test_at_the_least_budget_it_gives_the_same_and_stays_within(loaded, family):
    model, vae, prompts = loaded(family)
    patch = load_controlnet(f"{NAMES[family]}.safetensors")
    run = partial(draw, steer(steer(model, vae, patch, 0.5), vae, patch, image=image(1)), prompts, batch=2, cfg=3)
    expected, results = run(), []
    least = least_budget(run)
    assert least > least_budget(partial(draw, model, prompts, batch=2, cfg=3))
    assert share_of_budget(lambda: results.append(calls.shown(lambda: results.append(run()))), least) <= 1
    assert torch.equal(results[0], expected)
    assert "ControlNet: " in results[1]
    assert not any(weight.device.type != "meta" for weight in patch.model.parameters())


def test_the_passes_of_a_step_share_one_read_of_each_of_its_blocks(monkeypatch, loaded, reads):
    model, vae, prompts = loaded("z_image")
    controlled = steer(model, vae, "z_6")
    deep.stream_all(monkeypatch)
    reads.clear()
    assert "streamed from the disk" in calls.shown(draw, controlled, prompts, batch=2, cfg=3, steps=3)
    assert reads.count("control_layers.3.after_proj.weight") == 3


@each_family
def test_a_new_seed_hint_or_strength_reads_nothing_again_and_meets_no_stale_cache(steered, loaded, reads, family):
    model, vae, prompts = loaded(family)
    patch = load_controlnet(f"{NAMES[family]}.safetensors")
    settings = [{}, {"strength": 0.5}, {"image": image(1)}, {"strength": 0}, {}]
    draw(steer(model, vae, patch), prompts, seed=2)
    reads.clear()
    in_a_row = [draw(steer(model, vae, patch, **each), prompts) for each in settings]
    assert not control_reads(reads)
    for each, result in zip(settings, in_a_row, strict=True):
        assert torch.equal(result, draw(steer(calls.load(steered[family]).model, vae, patch, **each), prompts))
    assert len({result.sum().item() for result in in_a_row}) == 4


@each_family
def test_the_hint_is_encoded_once_a_run(monkeypatch, loaded, family):
    model, vae, prompts = loaded(family)
    controlled, encode, sizes = steer(model, vae, NAMES[family], image=torch.rand(1, 48, 48, 3)), vae.encode, []
    monkeypatch.setattr(vae, "encode", lambda pixels: sizes.append(pixels.shape[1:3]) or encode(pixels))
    draw(controlled, prompts, batch=2, cfg=3, steps=3)
    assert sizes == [(32, 32)] * (2 if family == "z_image" else 1)  # whose image to inpaint is then a grey one


@each_family
def test_each_picture_of_a_batch_follows_its_own_image(loaded, family):
    model, vae, prompts = loaded(family)
    hints = image(batch=2)
    both = draw(steer(model, vae, NAMES[family], image=hints), prompts, batch=2, cfg=3)
    for number in range(2):
        alone = draw(steer(model, vae, NAMES[family], image=hints[[number]]), prompts, batch=2, cfg=3)
        assert relative_error(both[number], alone[number]) < 1e-5 < relative_error(both, alone)
    assert "only the first 1 are drawn" in calls.warned(draw, steer(model, vae, NAMES[family], image=hints), prompts)


@each_family
@pytest.mark.parametrize("batched", ["image", "inpaint_image", "mask"])
def test_a_single_image_or_mask_serves_the_whole_batch(loaded, family, batched):
    model, vae, prompts = loaded(family)
    single = {"image": image(), "inpaint_image": image(1), "mask": image(2)[..., 0].round()}
    several = torch.cat([single[batched], 1 - single[batched]])
    doubled = {name: torch.cat([each, each]) for name, each in single.items()}
    actual, expected = (
        draw(steer(model, vae, NAMES[family], **inputs | {batched: several}), prompts, batch=2, steps=1)
        for inputs in (single | {"mask": single["mask"][0]}, doubled)
    )
    assert relative_error(actual, expected) < 1e-5


def test_a_guiders_second_model_follows_the_firsts_or_is_refused(steered, loaded):
    model, vae, prompts = loaded("z_image")
    controlled = steer(model, vae, "z_3")

    def sample(guider, first=controlled, **inputs):
        (guider,) = call(guider, model=first, positive=prompts[0], negative=prompts[1], cfg=3.0, **inputs)
        sampling = {"noise": call("RandomNoise", noise_seed=1)[0], "sigmas": torch.tensor([1.0, 0.0])}
        sampling |= {"sampler": call("KSamplerSelect", sampler_name="euler")[0], "guider": guider}
        return call("SamplerCustomAdvanced", latent_image=calls.empty_latent(32, 32), **sampling)[0]["samples"]

    on_mlx, on_torch = (calls.load(steered["z_image"], engine).model for engine in ("mlx", "torch"))
    with pytest.raises(QwenBridgeError, match="Give both models one engine"):
        sample("DualModelGuider", model_negative=on_torch)
    for first, second in ((steer(on_torch, vae, "z_3"), on_mlx), (on_torch, controlled)):
        with pytest.raises(QwenBridgeError, match=r"second model is on MLX.*Give both models one engine"):
            sample("DualModelGuider", first, model_negative=second)
    assert relative_error(sample("DualModelGuider", model_negative=on_mlx), sample("CFGGuider")) < 1e-5


def test_it_acts_between_its_percents_as_two_samplers_would(loaded):
    model, vae, prompts = loaded("qwen_image_21")

    def steps(model, start, end, latent):
        inputs = {"positive": prompts[0], "negative": prompts[1], "latent_image": latent, "steps": 4, "cfg": 1.0}
        noise = {"add_noise": "disable" if start else "enable", "return_with_leftover_noise": "enable"}
        return call("KSamplerAdvanced", model=model, start_at_step=start, end_at_step=end, **inputs, **noise)[0]

    start = calls.empty_latent(32, 32)
    expected = steps(model, 2, 4, steps(steer(model, vae, "qwen"), 0, 2, start))
    actual = steps(steer(model, vae, "qwen", end_percent=0.4), 0, 4, start)
    assert relative_error(actual["samples"], expected["samples"]) < 1e-5
    with pytest.raises(QwenBridgeError, match="applies this ControlNet to all steps"):
        steer(*loaded("z_image")[:2], "z_3", end_percent=0.4)


def test_without_room_for_the_prefixes_it_gives_the_same(monkeypatch, loaded):
    model, vae, prompts = loaded("qwen_image_21")
    controlled = steer(steer(model, vae, "qwen", 0.5), vae, "qwen", image=image(1))
    conds = deep.with_references("qwen_image_21", prompts)
    expected = draw(controlled, conds, cfg=3)
    controlled.model_options["transformer_options"] |= controlled.module.bridge.without_cache()
    deep.stream_all(monkeypatch)
    assert torch.equal(draw(controlled, conds, cfg=3), expected)


@each_family
@pytest.mark.parametrize("way", ["mixed", "gguf"])
def test_a_quantised_file_equals_its_twin(models, loaded, family, way):
    (model, vae, prompts), folder, tensors = loaded(family), models / "model_patches", control.weights(NAMES[family])
    if way == "mixed":
        twin = quantised.save(tensors, path := folder / "small.safetensors", quantised.FORMATS)
    else:
        twin = gguf_files.write(path := folder / "small.gguf", tensors, gguf_files.in_turn(tensors))
    paths = path, tiny.save(twin, folder / "twin.safetensors")
    results = [draw(steer(model, vae, load_controlnet(each.name)), prompts) for each in paths]
    for each in paths:
        each.unlink()
    assert relative_error(*results) < 1e-4


@each_family
def test_it_takes_the_models_numbers(models, loaded, family):
    _, vae, prompts = loaded(family)
    patch, results, sizes = load_controlnet(f"{NAMES[family]}.safetensors"), [], []
    for settings in ({}, {"quantize": "8bit"}, {"precision": "float16"}, {}):
        model = loaded(family, **settings)[0]
        lora = loras.write(models, loras.lora(loras.matrices(control.MODELS[family], within="s.1.")))
        model = call("LoraLoaderModelOnly", model=model, lora_name=lora, strength_model=1.0)[0]
        results.append(draw(steer(model, vae, patch), prompts, steps=1))
        sizes += [each.loaded_size() for each in management.loaded_models() if "ControlNet" in role_of(each)][:1]
    assert all(0 < relative_error(each, results[0]) < 0.03 for each in results[1:3])
    assert torch.equal(results[0], results[3]) and max(sizes[1:3]) < sizes[0] == sizes[3]


def role_of(patcher):
    return patcher.module.checkpoint.architecture.role if hasattr(patcher, "module") else ""


@pytest.mark.parametrize("name", ["z_6", "z_3"])
def test_what_the_stock_loader_holds_is_streamed_from_there_and_counted(loaded, name):
    model, vae, prompts = loaded("z_image")
    patch = as_from_the_stock_loader(name)
    (controlled,) = call("ZImageFunControlnet", model=model, model_patch=patch, vae=vae, image=image())
    from_file = steer(model, vae, name)
    expected = draw(from_file, prompts)
    management.unload_all_models()
    assert torch.equal(draw(controlled, prompts), expected)
    (held,) = (each for each in management.loaded_models() if each.model is not model.model)
    assert role_of(held) == "ControlNet" and held.loaded_size() < 0.02 * patch.model_size()
    least, streaming = (least_budget(partial(draw, each, prompts)) for each in (controlled, from_file))
    # From the file a block's qkv has to be joined, which takes that matrix three times more: read, copied and joined.
    joining = 3 * 4 * 3 * control.CONTROLS[name].width ** 2
    assert least - streaming == pytest.approx(patch.model_size() - joining, abs=1e5)  # a refusal rounds to 0.1 MB
    with budget_of(streaming), pytest.raises(QwenBridgeError, match="With QwenBridge ControlNet Loader, it fits"):
        draw(controlled, prompts)


@each_family
def test_a_cancel_leaves_nothing_behind_and_the_next_run_is_right(monkeypatch, loaded, family):
    model, vae, prompts = loaded(family)
    run = partial(draw, steer(model, vae, NAMES[family]), prompts)
    deep.stream_all(monkeypatch)
    expected, read = run(), FileTensor.read_uncached
    gc.collect()
    before = mx.get_active_memory()

    def cancelling(tensor, *arguments):
        management.interrupt_current_processing(".1.after_proj" in tensor.name or management.processing_interrupted())
        read(tensor, *arguments)

    with monkeypatch.context() as patch, pytest.raises(management.InterruptProcessingException):
        patch.setattr(FileTensor, "read_uncached", cancelling)
        run()
    management.interrupt_current_processing(False)
    gc.collect()
    assert mx.get_active_memory() <= before
    assert torch.equal(run(), expected)


@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize(
    ("family", "name", "message"),
    [
        ("z_image", "z_narrow", "z_narrow.safetensors is 128 wide, and this Z-Image model is 256 wide. Choose a"),
        ("z_image", "qwen", "is a ControlNet for Qwen-Image 2.1, and the model is Z-Image. Choose Z-Image-Turbo-Fun"),
        ("flux2_klein", "z_3", "and the model is FLUX.2 klein. Remove it: ControlNets run for Z-Image and Qwen"),
    ],
)
def test_one_that_does_not_fit_is_refused_before_weights_are_read(files, loaded, reads, engine, family, name, message):
    model, clip, _ = calls.load(files[family], engine)
    vae, prompts, patch = loaded("z_image")[1], calls.encode(clip), load_controlnet(f"{name}.safetensors")
    with pytest.raises(QwenBridgeError, match=message):
        steer(model, vae, patch)
    if name != "qwen":
        (controlled,) = call("ZImageFunControlnet", model=model, model_patch=patch, vae=vae, image=image())
        reads.clear()
        with pytest.raises(QwenBridgeError, match=message):
            draw(controlled, prompts)
        assert not reads


def test_other_mistakes_are_named(loaded):
    (model, vae, prompts), other_vae = loaded("z_image"), loaded("qwen_image_21")[1]
    with pytest.raises(QwenBridgeError, match=r"The VAE is not Z-Image's. Connect ae.safetensors"):
        steer(model, other_vae, "z_3")
    with pytest.raises(QwenBridgeError, match="takes both inpaint_image and mask"):
        steer(model, vae, "z_3", mask=torch.ones(1, 32, 32))
    with pytest.raises(QwenBridgeError, match=r"another loader. Connect QwenBridge ControlNet Loader"):
        steer(model, vae, as_from_the_stock_loader("z_3"))
    inpainting = {"inpaint_image": image(), "mask": torch.ones(1, 32, 32)}
    assert "cannot inpaint, so it does not read" in calls.warned(steer, model, vae, "z_6", **inpainting)
    stock = {"model_patch": load_controlnet("z_3.safetensors"), "image": image(batch=2), **inpainting}
    with pytest.raises(QwenBridgeError, match="image is a batch of 2, and its inpaint_image one of 1"):
        draw(call("ZImageFunControlnet", model=model, vae=vae, **stock)[0], prompts, batch=2)
    with pytest.raises(QwenBridgeError, match="has 15 blocks, which do not spread over this model's 6"):
        steer(model, vae, "z_15")
    area = call("ConditioningSetArea", conditioning=prompts[0], width=64, height=64)[0]
    with pytest.raises(QwenBridgeError, match="A ControlNet with prompt areas"):
        calls.sample(steer(model, vae, "z_3"), (area, prompts[1]), calls.empty_latent(128, 64))


def test_an_empty_refiner_is_not_taken_for_an_unfinished_download(models):
    tensors = tiny.weights(replace(control.CONTROLS["z_15"], width=512))
    for name in ("0.before", "0.after", "1.after"):
        tensors[f"control_noise_refiner.{name}_proj.weight"] = torch.zeros(512, 512)
    path = models / "model_patches" / "empty.safetensors"
    assert not calls.warned(load_controlnet, tiny.save(tensors, path).name)
    tensors["control_layers.3.after_proj.weight"] = torch.zeros(512, 512)
    assert "has only zeros" in calls.warned(load_controlnet, tiny.save(tensors, path).name)
    path.unlink()


def test_each_loader_says_what_the_others_file_is(models, files, steered):
    path = tiny.save(tiny.weights(tiny.Z_IMAGE), models / "model_patches" / "model.safetensors")
    with pytest.raises(QwenBridgeError, match=r"model.safetensors is a Z-Image model. Choose a Fun ControlNet Union"):
        load_controlnet(path.name)
    path.unlink()
    path = tiny.save(control.weights("qwen"), models / "diffusion_models" / "control.safetensors")
    with pytest.raises(QwenBridgeError, match=r"is a ControlNet for Qwen-Image 2.1, not a diffusion model"):
        calls.load(files["z_image"], model_name=path.name)
    path.unlink()
