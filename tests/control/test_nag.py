"""The stock Normalized Attention Guidance node on MLX, against core where that has it, and else the formula."""

from functools import partial

import comfy.latent_formats
import comfy.model_management
import comfy.sample
import numpy as np
import pytest
import torch
from bench import graph as counted
from bench import guidance

from qwenbridge import FAMILIES, QwenBridgeError
from qwenbridge.engine.step import Hook
from qwenbridge.loading.loaders import load_controlnet
from qwenbridge.models.qwen_image_21.latent_format import QwenImage21Latent
from qwenbridge.nodes.controlnet import ControlNet
from support import calls, deep, loras, oracles, tiny
from support.compare import assert_same_change, relative_error
from support.editing import images_node
from support.files import empty, encode, ksample
from support.graph import Graph
from support.processors import picture
from support.prompts import words
from support.stock_nodes import call
from support.switch import stock_loaders, switched_on

SETTINGS = {"nag_scale": 9.0, "nag_alpha": 0.8, "nag_tau": 1.2}
GUIDED = [name for name, family in FAMILIES.items() if family.takes_nag]
NO_EFFECT = "Normalized Attention Guidance had no effect"


@pytest.fixture(autouse=True)
def as_in_a_job():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def loaded(files):
    """A function from a family and an engine to its model, and to prompts of different lengths."""
    models = calls.models_with_prompts(files)
    return lambda family, engine="mlx": (models(family, engine)[0], deep.prompts_for(files[family], 5))


def guided(model, **changes):
    return call("NAGuidance", model=model, **SETTINGS | changes)[0]


def drawn(server, files, engine, texts, size=(64, 48, 1), references=False, **sampling):
    """The latents with and without the node, and the two conditionings."""
    graph = Graph(server)
    model = graph.add("QwenBridgeLoader", **files.loader_inputs(engine))[0]
    _, clip, vae = (graph.add("QwenBridgeLoader", **files.loader_inputs())[output] for output in range(3))
    more = {"references": images_node(graph, clip, [picture(64, 64)], vae, resolution=0)[0]} if references else {}
    prompts = encode(graph, clip, *texts, **more)
    models = graph.add("NAGuidance", model=model, **SETTINGS)[0], model
    latents = [ksample(graph, each, prompts, empty(graph, *size), **sampling)[0] for each in models]
    paths = list(map(graph.save, (*latents, prompts[0], prompts[1])))
    graph.run()
    return list(map(np.load, paths))


@pytest.mark.parametrize("options", [{}, {"size": (48, 32, 2), "references": True}], ids=["plain", "a batch of edits"])
@pytest.mark.parametrize("family", ["flux2_klein", "krea_2"])
def test_it_equals_cores(server, files, family, options):
    (actual, plain, *_), (expected, plain_on_torch, *_) = (
        drawn(server, files[family], engine, ("a red cat", "some blue dogs"), **options) for engine in ("mlx", "torch")
    )
    assert_same_change(actual, expected - plain_on_torch + plain, plain, least=0.003)


def test_with_kleins_kv_cache_it_equals_cores_where_references_see_only_each_other(loaded):
    (model, prompts), on_torch = loaded("flux2_klein"), loaded("flux2_klein", "torch")[0].clone()
    conds, tokens = deep.with_references("flux2_klein", prompts), 4

    def isolating(attend, q, k, v, heads, **options):
        mask = torch.zeros(q.shape[2], k.shape[2])
        mask[-tokens:, :-tokens] = -torch.inf
        return attend(q, k, v, heads, **options | {"mask": mask})

    on_torch.model_options["transformer_options"]["optimized_attention_override"] = isolating
    (actual, plain), (expected, plain_on_torch) = (
        [calls.sample(call("FluxKVCache", model=one)[0], conds, steps=1) for one in (guided(each), each)]
        for each in (model, on_torch)
    )
    assert_same_change(actual, expected - plain_on_torch + plain, plain, least=0.003)


def published_formula(positive, negative, nag_scale, nag_alpha, nag_tau):
    """Chen et al., Normalized Attention Guidance, 2025: extrapolate, normalise, refine."""
    extrapolated = positive + (nag_scale - 1) * (positive - negative)
    ratio = extrapolated.abs().sum(-1, keepdim=True) / positive.abs().sum(-1, keepdim=True)
    assert ratio.max() > nag_tau
    return nag_alpha * ratio.clamp(max=nag_tau) / ratio * extrapolated + (1 - nag_alpha) * positive


def by_the_formula(projections, forward, texts, tokens):
    """`forward(positive)`, where the last so many rows into each of `projections` are guided. Block by block."""
    decided, seen = {}, {}

    def hook(module, inputs):
        seen[module] = inputs[0][:, -tokens:]
        return torch.cat([inputs[0][:, :-tokens], decided.get(module, seen[module])], dim=1)

    handles = [each.register_forward_pre_hook(hook) for each in projections]
    for projection in projections:
        decided[projection] = published_formula(*((forward(text), seen[projection])[1] for text in texts), **SETTINGS)
    result = forward(texts[0])
    for handle in handles:
        handle.remove()
    return result


@pytest.mark.parametrize(
    ("negative", "size"),
    [(words(40), (128, 64)), ("", (128, 64)), ("dull", (80, 48))],
    ids=["longer", "shorter", "with pad tokens"],
)
def test_z_image_follows_the_formula(server, files, negative, size):
    positive = "a red cat" if negative else words(40)
    actual, plain, *texts = drawn(server, files["z_image"], "mlx", (positive, negative), (*size, 1), steps=1)
    core = oracles.core_z_image(tiny.Z_IMAGE, tiny.weights(tiny.Z_IMAGE))
    noise = comfy.sample.prepare_noise(torch.zeros(plain.shape), 1)

    def forward(text):
        return comfy.latent_formats.Flux().process_out(noise - core(noise, torch.ones(1), torch.tensor(text), None))

    expected = by_the_formula([layer.attention.out for layer in core.layers], forward, texts, tokens=32)
    assert_same_change(actual, (expected - forward(texts[0])).numpy() + plain, plain, least=0.003)


@pytest.mark.parametrize("texts", [("a red cat", words(9)), (words(9), "dull")], ids=["longer", "shorter"])
def test_qwen_image_21_follows_the_formula(server, files, texts):
    actual, plain, *texts = drawn(server, files["qwen_image_21"], "mlx", texts, steps=1)
    theirs = oracles.diffusers_qwen_image_21(tiny.QWEN_IMAGE_21, tiny.weights(tiny.QWEN_IMAGE_21))
    noise = comfy.sample.prepare_noise(torch.zeros(plain.shape), 1)

    def forward(text):
        is_image = torch.arange(text.shape[1] + 3)[None] >= text.shape[1]
        output = theirs(noise.flatten(2).mT, torch.tensor(text), torch.ones(1), [[(1, 3, 4)]], is_image).sample
        return QwenImage21Latent().process_out(noise - output[:, -12:].mT.reshape(noise.shape))

    expected = by_the_formula([block.attn.to_out[0] for block in theirs.transformer_blocks], forward, texts, tokens=12)
    assert_same_change(actual, (expected - forward(texts[0])).numpy() + plain, plain, least=0.003)


def test_krea_2_with_prompts_of_unequal_length_follows_the_formula_as_torch_cannot(loaded):
    (model, prompts), on_torch = loaded("krea_2"), loaded("krea_2", "torch")[0]
    assert f"{NO_EFFECT}. It needs" in calls.warned(calls.sample, guided(on_torch), prompts)
    blocks = on_torch.model.diffusion_model.blocks
    for block in blocks:  # the gate comes between the attention and its projection
        block.attn.ungated = torch.nn.Identity()

    def patch(attended, options):
        return blocks[options["block_index"]].attn.ungated(attended)

    watched = on_torch.clone()
    watched.set_model_attn1_output_patch(patch)
    plain = calls.sample(model, prompts, steps=1)
    expected = by_the_formula(
        [block.attn.ungated for block in blocks],
        lambda text: calls.sample(watched, (text, text), steps=1),
        prompts[:2],
        16,
    )
    assert_same_change(calls.sample(guided(model), prompts, steps=1), expected, plain, least=0.003)


@pytest.mark.parametrize("family", GUIDED)
def test_the_same_prompt_or_alpha_0_changes_nothing(loaded, family):
    model, prompts = loaded(family)
    plain = calls.sample(model, prompts)
    assert relative_error(calls.sample(guided(model), (prompts[0], prompts[0])), plain) < 1e-5
    assert relative_error(calls.sample(guided(model, nag_alpha=0.0), prompts), plain) < 1e-5
    assert calls.warned(calls.sample, guided(model), prompts, calls.empty_latent(64, 64)).count("negative") == 0


@pytest.mark.parametrize("family", GUIDED)
def test_with_a_lora_quantised_and_streamed_it_gives_the_same_within_the_budget(models, files, loaded, family):
    with deep.deep_files(models) as written:
        chosen, conds = written(family), deep.with_references(family, loaded(family)[1])
        name = loras.write(models, loras.lora(loras.matrices(chosen.architecture, within="1.")))
        exact, small = (
            guided(call("LoraLoaderModelOnly", model=each.model, lora_name=name, strength_model=1.0)[0])
            for each in (calls.load(chosen), calls.load(chosen, quantize="8bit", precision="float16"))
        )
        run, results = partial(calls.sample, prompts=conds, latent=calls.empty_latent(96, 64, 2), steps=1), []
        expected = run(exact)
        assert relative_error(run(small), expected) < 0.03
        assert deep.share_of_budget(lambda: results.append(run(exact)), deep.least_budget(partial(run, exact))) <= 1
        assert torch.equal(results[0], expected)


@pytest.mark.parametrize("family", GUIDED)
def test_each_picture_of_a_batch_avoids_its_own_negative(loaded, family):
    model, (positive, [(text, extras)], *_) = loaded(family)

    def draw(texts):
        return calls.sample(guided(model), (positive, [[texts, extras]]), calls.empty_latent(32, 32, 2), steps=1)

    both = draw(torch.cat([text, -text]))
    for number, alone in enumerate(map(draw, (text, -text))):
        assert relative_error(both[number], alone[number]) < 1e-5 < relative_error(both, alone)


@pytest.mark.parametrize("family", GUIDED)
def test_after_a_cancel_between_blocks_the_next_run_is_right(monkeypatch, loaded, family):
    class Cancels(Hook):
        def after_block(self, state, place):
            comfy.model_management.interrupt_current_processing()
            return state

    model, prompts = loaded(family)
    expected, plain = calls.sample(guided(model), prompts), calls.sample(model, prompts)
    with monkeypatch.context() as patch, pytest.raises(comfy.model_management.InterruptProcessingException):
        patch.setattr("qwenbridge.bridge.on_mlx.model.hooks_for", lambda *_: (Cancels(),))
        calls.sample(guided(model), prompts)
    comfy.model_management.interrupt_current_processing(False)
    assert torch.equal(calls.sample(model, prompts), plain)
    assert torch.equal(calls.sample(guided(model), prompts), expected)


@pytest.mark.parametrize(("family", "name"), [("z_image", "z_3"), ("qwen_image_21", "qwen")])
def test_with_a_controlnet_each_keeps_its_part(steered, family, name):
    model, clip, vae = calls.load(steered[family])
    patch, prompts = load_controlnet(f"{name}.safetensors"), calls.encode(clip, "a cat", words(40))
    controlled = ControlNet.run(model, patch, vae, 1.0, image=torch.full((1, 64, 64, 3), 0.2))[0]
    alone = calls.sample(controlled, prompts)
    assert relative_error(calls.sample(guided(controlled, nag_alpha=0.0), prompts), alone) < 1e-5
    assert relative_error(calls.sample(guided(controlled), prompts), alone) > 1e-3


def test_it_works_under_a_node_that_wraps_the_forward_and_within_a_negatives_range(loaded):
    model, prompts = loaded("z_image")
    expected = calls.sample(guided(model), prompts)
    assert torch.equal(calls.sample(call("EasyCache", model=guided(model), reuse_threshold=0.0)[0], prompts), expected)
    never = call("ConditioningSetTimestepRange", conditioning=prompts[1], start=0.999, end=1.0)[0]
    assert NO_EFFECT in calls.warned(calls.sample, guided(model), (prompts[0], never))


def test_what_has_no_effect_is_said(loaded):
    model, prompts = loaded("flux2_klein")
    assert "cfg 3 has no effect" in calls.warned(calls.sample, guided(model), prompts, cfg=3)
    assert "Only the first has an effect" in calls.warned(calls.sample, guided(guided(model)), prompts)
    own = prompts[0], deep.with_references("flux2_klein", prompts)[1]
    assert "the negative's own are not read" in calls.warned(calls.sample, guided(model), own)
    with pytest.raises(QwenBridgeError, match=r"a negative that is combined.*Write it as one prompt"):
        calls.sample(guided(model), (prompts[0], prompts[1] * 2))


@pytest.mark.parametrize(("family", "cause"), [("z_image", "does not apply it to Z-Image"), ("flux2_klein", None)])
def test_on_torch_the_sampler_says_when_it_had_no_effect(loaded, family, cause):
    model, prompts = loaded(family, "torch")
    warned = calls.warned(calls.sample, guided(model), prompts)
    assert (f"{NO_EFFECT}. This ComfyUI {cause}. On MLX it works" in warned) if cause else NO_EFFECT not in warned


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - GUIDED))
def test_the_other_families_refuse_it(loaded, family):
    model, prompts = loaded(family)
    with pytest.raises(QwenBridgeError, match=r"NAGuidance.*cannot reach a model on MLX"):
        calls.sample(guided(model), prompts)


def test_the_switch_moves_a_model_with_it(server, files):
    graph, texts = Graph(server), ("a red cat", "dull")
    model, clip, _ = stock_loaders(graph, files["z_image"])
    sampler = ksample(graph, graph.add("NAGuidance", model=model[0], **SETTINGS)[0], encode(graph, clip[0], *texts))
    with switched_on(server):
        actual = graph.result(sampler[0])
    np.testing.assert_array_equal(actual, drawn(server, files["z_image"], "mlx", texts, (64, 64, 1))[0])


@pytest.mark.parametrize("job", guidance.JOBS, ids=lambda job: job.family)
def test_at_real_size_it_costs_far_less_than_a_second_pass(monkeypatch, tmp_path, job):
    monkeypatch.setattr("mlx.core.array.__repr__", lambda array: "array")  # or a failure would run the model
    with counted.unfused():
        plain, with_nag, with_cfg = guidance.tflop(job, tmp_path)
    assert plain < with_nag < plain + 0.4 * (with_cfg - plain)
