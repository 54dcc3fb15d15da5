"""Whole runs through the server, from prompt text to latent and picture, against diffusers' pipelines.

Both start from the same noise. Each works out its own tokens, references and sigmas.
"""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import comfy.sample
import diffusers
import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler as Scheduler
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus
from einops import rearrange

from support import loras, oracles, tiny
from support.compare import relative_error
from support.editing import images_node
from support.files import empty, encode, ksample, sample
from support.graph import Graph
from support.processors import as_image, picture, pillow, qwen3_vl_processor, qwen25_vl_processor, qwen_tokenizer
from support.tiny_flux_vae import tiny_flux_vae
from support.tiny_qwen_vae import tiny_qwen_vae
from support.tiny_wan_vae import tiny_wan_vae

PROMPT, NEGATIVE = "a (red:1.2) cat holding a sign, “你好”", "blurry"
WIDTH, HEIGHT, SEED = 96, 64, 1
TOLERANCE = 1e-3
KLEIN_REFERENCES = [picture(70, 66), picture(64, 80)]


class Result(NamedTuple):
    latent: np.ndarray  # as ComfyUI holds it
    picture: np.ndarray


def oracle(build, architecture):
    return build(architecture, tiny.weights(architecture))


def start(channels, scale):
    return comfy.sample.prepare_noise(torch.zeros(1, channels, HEIGHT // scale, WIDTH // scale), SEED)


def run(pipeline, latents, **call):
    """The last state of a pipeline's loop, and its picture."""
    states = []
    pipeline.set_progress_bar_config(disable=True)
    output = pipeline(
        prompt=PROMPT, width=WIDTH, height=HEIGHT, latents=latents, output_type="np",
        callback_on_step_end=lambda _, step, time, values: states.append(values["latents"]) or {}, **call,
    )  # fmt: skip
    return states[-1], output.images


def unpacked(tokens):
    return tokens.mT.unflatten(2, (HEIGHT // 16, WIDTH // 16))


def loaded(server, files, engine="mlx"):
    graph = Graph(server)
    return graph, graph.add("QwenBridgeLoader", **files.loader_inputs(engine))


def finished(graph, loader, sampler):
    latent = graph.save(sampler[0])
    decoded = graph.result(graph.add("VAEDecode", samples=sampler[0], vae=loader[2])[0])
    return Result(np.load(latent), decoded)


def assert_equal(actual, expected):
    assert relative_error(actual.latent, expected.latent) < TOLERANCE
    assert relative_error(actual.picture, expected.picture) < TOLERANCE


@pytest.fixture(scope="module")
def qwen3():
    return oracle(oracles.transformers_qwen3, tiny.QWEN3)


def test_z_image(server, files, qwen3):
    vae, denoiser = tiny_flux_vae("z_image"), oracle(oracles.diffusers_z_image, tiny.Z_IMAGE)
    pipeline = diffusers.ZImagePipeline(Scheduler(shift=3), vae, qwen3, qwen_tokenizer(), denoiser)
    # Its guidance counts from 0, and it has no sampler but Euler.
    state, image = run(pipeline, start(16, 8), negative_prompt=NEGATIVE, guidance_scale=2, num_inference_steps=4)

    graph, loader = loaded(server, files["z_image"])
    prompts = encode(graph, loader[1], PROMPT, NEGATIVE)
    sampler = ksample(graph, loader[0], prompts, empty(graph, WIDTH, HEIGHT), steps=4, cfg=3)
    expected = Result(state / vae.config.scaling_factor + vae.config.shift_factor, image)
    assert_equal(finished(graph, loader, sampler), expected)


@pytest.fixture(scope="module")
def klein(qwen3):
    denoiser = oracle(oracles.diffusers_flux2_klein, tiny.FLUX2_KLEIN)
    parts = Scheduler(use_dynamic_shifting=True), tiny_flux_vae("flux2_klein"), qwen3, qwen_tokenizer(), denoiser

    def result(pipeline=diffusers.Flux2KleinPipeline, **call):
        state, image = run(pipeline(*parts), start(128, 16), num_inference_steps=2, **call)
        return Result(unpacked(state), image)

    return result


@pytest.fixture(scope="module")
def klein_edits(klein):
    """By whether the references' keys and values are kept, which changes the result."""
    images = list(map(pillow, KLEIN_REFERENCES))
    edits = {False: klein(image=images, guidance_scale=1), True: klein(diffusers.Flux2KleinKVPipeline, image=images)}
    assert relative_error(edits[True].latent, edits[False].latent) > 3 * TOLERANCE
    return edits


def test_klein_text_to_image_with_guidance(server, files, klein):
    graph, loader = loaded(server, files["flux2_klein"])
    prompts = encode(graph, loader[1], PROMPT)
    sampler = sample(graph, loader[0], prompts, empty(graph, WIDTH, HEIGHT), recipe="flux2_klein_base")
    assert_equal(finished(graph, loader, sampler), klein(guidance_scale=5))


@pytest.mark.parametrize("recipe", ["flux2_klein_distilled", "flux2_klein_kv"])
def test_a_klein_edit_with_two_references(server, files, klein_edits, recipe):
    graph, loader = loaded(server, files["flux2_klein"])
    images = images_node(graph, loader[1], KLEIN_REFERENCES, loader[2], width=WIDTH, height=HEIGHT)
    sampler = sample(graph, loader[0], encode(graph, loader[1], PROMPT, references=images[0]), images[1], recipe=recipe)
    assert_equal(finished(graph, loader, sampler), klein_edits[recipe == "flux2_klein_kv"])


@pytest.mark.parametrize("cached", [False, True], ids=["ReferenceLatent", "FluxKVCache"])
def test_a_klein_edit_with_stock_nodes_alone(server, files, klein_edits, cached):
    graph, loader = loaded(server, files["flux2_klein"])
    conditioning = graph.add("CLIPTextEncode", clip=loader[1], text=PROMPT)[0]
    for reference in KLEIN_REFERENCES:
        latent = graph.add("VAEEncode", pixels=graph.feed(as_image(reference), "IMAGE"), vae=loader[2])
        conditioning = graph.add("ReferenceLatent", conditioning=conditioning, latent=latent[0])[0]
    model = graph.add("FluxKVCache", model=loader[0]) if cached else loader
    sampler = graph.add(
        "SamplerCustomAdvanced",
        noise=graph.add("RandomNoise", noise_seed=SEED)[0],
        guider=graph.add("BasicGuider", model=model[0], conditioning=conditioning)[0],
        sampler=graph.add("KSamplerSelect", sampler_name="euler")[0],
        sigmas=graph.add("Flux2Scheduler", steps=2, width=WIDTH, height=HEIGHT)[0],
        latent_image=graph.add("EmptyFlux2LatentImage", width=WIDTH, height=HEIGHT, batch_size=1)[0],
    )
    assert_equal(finished(graph, loader, sampler), klein_edits[cached])


@pytest.fixture(scope="module")
def qwen_image_21():
    vae = tiny_qwen_vae()
    pipeline = diffusers.QwenImage21Pipeline(
        Scheduler(use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02),
        vae,
        oracle(oracles.transformers_qwen3_vl, tiny.QWEN3_VL),
        qwen3_vl_processor(),
        oracle(oracles.diffusers_qwen_image_21, tiny.QWEN_IMAGE_21),
    )
    mean, std = (torch.tensor(values)[:, None, None] for values in (vae.config.latents_mean, vae.config.latents_std))

    def result(**call):
        state, image = run(pipeline, start(64, 16).flatten(2).mT, num_inference_steps=4, true_cfg_scale=2, **call)
        return Result(unpacked(state) * std + mean, image)

    return result


def test_qwen_image_21_text_to_image(server, files, qwen_image_21):
    graph, loader = loaded(server, files["qwen_image_21"])
    sampler = sample(graph, loader[0], encode(graph, loader[1], PROMPT), empty(graph, WIDTH, HEIGHT), steps=4, cfg=2)
    assert_equal(finished(graph, loader, sampler), qwen_image_21(negative_prompt=""))


def test_a_qwen_image_21_edit_with_two_references_one_with_alpha(server, files, qwen_image_21):
    # At 320 x 224 and 192 x 352 they are just large enough for diffusers, whose processor must not enlarge them.
    references, resolution = [picture(150, 105, 4), picture(200, 370)], 264
    graph, loader = loaded(server, files["qwen_image_21"])
    images = images_node(graph, loader[1], references, loader[2], width=WIDTH, height=HEIGHT, resolution=resolution)
    prompts = encode(graph, loader[1], PROMPT, NEGATIVE, references=images[0])
    sampler = sample(graph, loader[0], prompts, images[1], steps=4, cfg=2)
    expected = qwen_image_21(
        image=list(map(pillow, references)), output_resolution=resolution, negative_prompt=NEGATIVE
    )
    assert_equal(finished(graph, loader, sampler), expected)


@pytest.fixture(scope="module")
def qwen3_vl_4b():
    return oracle(oracles.transformers_qwen3_vl, tiny.QWEN3_VL_4B)


@pytest.mark.parametrize("engine", ["mlx", "torch"])
@pytest.mark.parametrize(("recipe", "guidance"), [("krea_2_turbo", 0), ("krea_2_raw", 3.5)])
def test_krea_2_draws_a_batch(server, files, qwen3_vl_4b, engine, recipe, guidance):
    vae, denoiser = tiny_wan_vae(), oracle(oracles.diffusers_krea_2, tiny.KREA_2)
    scheduler = Scheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
    pipeline = diffusers.Krea2Pipeline(
        scheduler, vae, qwen3_vl_4b.model, qwen_tokenizer(), denoiser, is_distilled=not guidance
    )
    noise = comfy.sample.prepare_noise(torch.zeros(2, 16, 1, HEIGHT // 8, WIDTH // 8), SEED)
    call = {"guidance_scale": guidance, "num_inference_steps": 2, "num_images_per_prompt": 2, "max_sequence_length": 32}
    state, image = run(pipeline, rearrange(noise, "b c 1 (h y) (w x) -> b (h w) (c y x)", y=2, x=2), **call)
    mean, std = (torch.tensor(each).view(-1, 1, 1, 1) for each in (vae.config.latents_mean, vae.config.latents_std))

    graph, loader = loaded(server, files["krea_2"], engine)
    sampler = sample(graph, loader[0], encode(graph, loader[1], PROMPT), empty(graph, WIDTH, HEIGHT, 2), recipe=recipe)
    expected = Result(pipeline._unpack_latents(state, HEIGHT, WIDTH) * std + mean, image)
    assert_equal(finished(graph, loader, sampler), expected)


def test_krea_2s_style_references_equal_cores(server, models, files):
    """Only core has them, so the oracle is its nodes with its encoder, VAE and denoiser on torch."""
    reference = picture(48, 32)
    lora = loras.write(models, loras.lora(loras.matrices(tiny.KREA_2, within="attn")))

    def drawn(engine, conditioning):
        graph, loader = loaded(server, files["krea_2"], engine)
        model = graph.add("LoraLoaderModelOnly", model=loader[0], lora_name=lora, strength_model=1.0)[0]
        prompt = conditioning(graph, *(loader[output] for output in (1, 2)))
        return finished(graph, loader, ksample(graph, model, (prompt, prompt), empty(graph, WIDTH, HEIGHT), steps=1))

    def by_stock_nodes(graph, clip, vae):
        image = graph.feed(as_image(reference), "IMAGE")
        # Given the VAE, this node would enlarge the image to a megapixel, as it does in the test of the templates.
        prompt = graph.add("TextEncodeQwenImageEditPlus", clip=clip, prompt=PROMPT, image1=image)[0]
        latent = graph.add("VAEEncode", pixels=image, vae=vae)[0]
        prompt = graph.add("ReferenceLatent", conditioning=prompt, latent=latent)[0]
        method = {"reference_latents_method": "index_timestep_zero"}
        return graph.add("FluxKontextMultiReferenceLatentMethod", conditioning=prompt, **method)[0]

    def by_our_nodes(graph, clip, vae):
        return encode(graph, clip, PROMPT, references=images_node(graph, clip, [reference], vae, resolution=0)[0])[0]

    expected = drawn("torch", by_stock_nodes)
    for conditioning in (by_stock_nodes, by_our_nodes):
        assert_equal(drawn("mlx", conditioning), expected)
    plain = drawn("mlx", lambda graph, clip, _: encode(graph, clip, PROMPT)[0])
    assert relative_error(plain.latent, expected.latent) > 10 * TOLERANCE


@pytest.fixture(scope="module")
def flux3_klein(models, files, qwen3_vl_4b):
    """A function from a variant and a call to its files and diffusers' result."""
    base = replace(tiny.FLUX3_KLEIN, is_flow_map=False)
    path = tiny.save(oracles.with_split_qkv(tiny.weights(base)), models / "diffusion_models" / "mine.safetensors")
    variants = {
        "distilled": (diffusers.Flux3DistilledAutoBlocks, files["flux3_klein"]),
        "base": (diffusers.Flux3AutoBlocks, replace(files["flux3_klein"], architecture=base, model_name=path.name)),
    }

    def result(variant, size=(WIDTH, HEIGHT), **call):
        blocks, chosen = variants[variant]
        steps = blocks()
        steps.sub_blocks.pop("prompt_upsampler")
        pipeline = steps.init_pipeline()
        pipeline.update_components(
            text_encoder=qwen3_vl_4b,
            tokenizer=qwen3_vl_processor(),
            transformer=oracle(oracles.diffusers_flux3_klein, chosen.architecture),
            vae=tiny_flux_vae("flux2_klein"),
        )
        noise = comfy.sample.prepare_noise(torch.zeros(1, 128, size[1] // 16, size[0] // 16), SEED)
        state = pipeline(prompt=PROMPT, latents=noise, num_inference_steps=4, output_type="np", **call)
        return chosen, Result(state.get("latents"), state.get("images"))

    yield result
    path.unlink()


@pytest.mark.parametrize("variant", ["distilled", "base"])
def test_flux3_klein_text_to_image_by_the_recipe_that_its_tensors_tell(server, flux3_klein, variant):
    files, expected = flux3_klein(variant, width=WIDTH, height=HEIGHT)
    graph, loader = loaded(server, files)
    sampler = sample(graph, loader[0], encode(graph, loader[1], PROMPT), empty(graph, WIDTH, HEIGHT), steps=4)
    assert_equal(finished(graph, loader, sampler), expected)
    assert f"chose flux3_klein_{variant}, because the model has that variant's tensors" in graph.shown(sampler)


def test_a_flux3_klein_edit_is_cropped_back_to_its_one_reference(server, flux3_klein):
    reference = picture(70, 53)
    files, expected = flux3_klein("distilled", (80, 64), image=pillow(reference))
    graph, loader = loaded(server, files)
    images = images_node(graph, loader[1], [reference], loader[2])
    sampler = sample(graph, loader[0], encode(graph, loader[1], PROMPT, references=images[0]), images[1], steps=4)
    latent, decoded = graph.save(sampler[0]), graph.add("VAEDecode", samples=sampler[0], vae=loader[2])
    cropped = graph.result(graph.add("ImageCropV2", image=decoded[0], crop_region=images[3])[0])
    assert cropped.shape == (1, 53, 70, 3)
    assert_equal(Result(np.load(latent), cropped), expected)


@pytest.mark.parametrize("nodes", ["ours", "stock"])
def test_a_flux3_klein_base_edit_with_two_references(server, flux3_klein, nodes):
    files, expected = flux3_klein("base", width=WIDTH, height=HEIGHT, image=list(map(pillow, KLEIN_REFERENCES)))
    graph, loader = loaded(server, files)
    if nodes == "ours":
        images = images_node(graph, loader[1], KLEIN_REFERENCES, loader[2])
        prompts = encode(graph, loader[1], PROMPT, references=images[0])
    else:
        prompts = [graph.add("CLIPTextEncode", clip=loader[1], text=text)[0] for text in (PROMPT, "")]
        for reference in KLEIN_REFERENCES:
            latent = graph.add("VAEEncode", pixels=graph.feed(as_image(reference), "IMAGE"), vae=loader[2])
            prompts = [graph.add("ReferenceLatent", conditioning=each, latent=latent[0])[0] for each in prompts]
    sampler = ksample(graph, loader[0], prompts, empty(graph, WIDTH, HEIGHT), steps=4, cfg=3.5)
    assert_equal(finished(graph, loader, sampler), expected)


ODD = {"width": 80, "height": 48}  # 5 x 3 tokens
RESOLUTION = 96  # in place of the 1024 that the authors' pipelines have written in


@pytest.fixture(scope="module")
def qwen_image():
    """A function from a pipeline's class and a call to its result, after three steps."""
    vae, encoder = tiny_wan_vae(), oracle(oracles.transformers_qwen25_vl, tiny.QWEN25_VL)
    mean, std = (torch.tensor(each).view(-1, 1, 1, 1) for each in (vae.config.latents_mean, vae.config.latents_std))

    def with_token_types(_, arguments, named):
        """diffusers leaves them out, and this transformers would then place an image's tokens as text."""
        return arguments, named | {"mm_token_type_ids": (named["input_ids"] == encoder.config.image_token_id).int()}

    encoder.register_forward_pre_hook(with_token_types, with_kwargs=True)

    def result(kind, architecture=tiny.QWEN_IMAGE, schedule=None, **call):
        schedule = schedule or {"max_shift": 0.9, "shift_terminal": 0.02}
        parts = {"processor": qwen25_vl_processor()} if "image" in call else {}
        pipeline = kind(
            scheduler=Scheduler(use_dynamic_shifting=True, max_image_seq_len=8192, **schedule),
            vae=vae,
            text_encoder=encoder,
            tokenizer=qwen_tokenizer(),
            transformer=oracle(oracles.diffusers_qwen_image, architecture),
            **parts,
        )
        pipeline.set_progress_bar_config(disable=True)
        noise, states = (
            comfy.sample.prepare_noise(torch.zeros(1, 16, 1, ODD["height"] // 8, ODD["width"] // 8), SEED),
            [],
        )
        output = pipeline(
            prompt=PROMPT, latents=rearrange(noise, "b c 1 (h y) (w x) -> b (h w) (c y x)", y=2, x=2), output_type="np",
            callback_on_step_end=lambda _, step, time, values: states.append(values["latents"]) or {},
            num_inference_steps=3, **ODD, **call,
        )  # fmt: skip
        return Result(pipeline._unpack_latents(states[-1], ODD["height"], ODD["width"], 8) * std + mean, output.images)

    return result


both_engines = pytest.mark.parametrize("engine", ["mlx", "torch"])


@both_engines
def test_qwen_image_text_to_image_on_an_odd_grid(server, files, qwen_image, engine):
    graph, loader = loaded(server, files["qwen_image"], engine)
    sampler = sample(graph, loader[0], encode(graph, loader[1], PROMPT, NEGATIVE), empty(graph, **ODD), steps=3)
    assert_equal(finished(graph, loader, sampler), qwen_image(diffusers.QwenImagePipeline, negative_prompt=NEGATIVE))


def test_qwen_image_takes_lightnings_recipe_from_the_loras_name(server, models, files, qwen_image):
    idle = {name: 0 * each for name, each in loras.lora(loras.matrices(tiny.QWEN_IMAGE, prefix="")).items()}
    path = tiny.save(idle, models / "loras" / "tiny" / "Qwen-Image-Lightning-8steps-V1.0.safetensors")
    graph, loader = loaded(server, files["qwen_image"])
    model = graph.add("LoraLoaderModelOnly", model=loader[0], lora_name=f"tiny/{path.name}", strength_model=1.0)[0]
    sampler = sample(graph, model, encode(graph, loader[1], PROMPT), empty(graph, **ODD), steps=3)
    expected = qwen_image(diffusers.QwenImagePipeline, schedule=dict.fromkeys(("base_shift", "max_shift"), np.log(3)))
    assert_equal(finished(graph, loader, sampler), expected)
    assert "chose qwen_image_lightning_8_steps, because the name of the LoRA" in graph.shown(sampler)


@both_engines
@pytest.mark.parametrize("variant", ["2509", "2511"])
def test_a_qwen_image_edit_with_two_references(server, files, qwen_image, engine, variant):
    references = [picture(150, 60), picture(50, 70)]  # the first comes out wider than the target
    architecture = replace(tiny.QWEN_IMAGE, has_clean_references=variant == "2511")
    with mock.patch.object(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", RESOLUTION**2):
        call = {"image": list(map(pillow, references)), "negative_prompt": NEGATIVE}
        expected = qwen_image(diffusers.QwenImageEditPlusPipeline, architecture, **call)
    graph, loader = loaded(server, files["qwen_image"], engine)
    images = images_node(graph, loader[1], references, loader[2], resolution=RESOLUTION, **ODD)
    prompts = encode(graph, loader[1], PROMPT, NEGATIVE, references=images[0])
    recipe = "qwen_image_edit_2511" if variant == "2511" else "auto"
    assert_equal(
        finished(graph, loader, sample(graph, loader[0], prompts, images[1], steps=3, recipe=recipe)), expected
    )


@both_engines
def test_an_edit_as_the_first_qwen_image_edit_takes_it(server, files, qwen_image, engine):
    reference, sized = picture(150, 60), pipeline_qwenimage_edit.calculate_dimensions
    with mock.patch.object(
        pipeline_qwenimage_edit, "calculate_dimensions", lambda _, ratio: sized(RESOLUTION**2, ratio)
    ):
        expected = qwen_image(diffusers.QwenImageEditPipeline, image=pillow(reference), negative_prompt=NEGATIVE)
    graph, loader = loaded(server, files["qwen_image"], engine)
    images = images_node(graph, loader[1], [reference], loader[2], resolution=RESOLUTION, first_edition=True, **ODD)
    sampler = sample(
        graph, loader[0], encode(graph, loader[1], PROMPT, NEGATIVE, references=images[0]), images[1], steps=3
    )
    assert_equal(finished(graph, loader, sampler), expected)
    assert "is not the first Qwen-Image-Edit" in graph.shown(sampler)
