"""What is particular to Qwen-Image: modulations that are read once, and how a file's variant is told."""

import json
from collections import Counter
from dataclasses import replace

import comfy.model_management
import node_helpers
import nodes
import numpy as np
import pytest
import torch
from comfy_extras.nodes_model_advanced import RescaleCFG

from qwenbridge import QwenBridgeError, prepare_references
from qwenbridge.checkpoints.architecture import is_large_modulation
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.checkpoints.memory_plan import Job, Work
from qwenbridge.engine.quantizer import write_quantized
from qwenbridge.models import all_recipes, denoiser_class, open_checkpoint
from qwenbridge.models.qwen_image.tensors import MARKER, SIGMAS_AT_ONCE
from qwenbridge.sampling.recipes import choose_recipe
from support import calls, loras, tiny
from support.compare import relative_error
from support.deep import stream_all, with_references
from support.editing import images_node
from support.engine import open_weights, step
from support.files import encode, sample
from support.graph import Graph
from support.processors import picture

METHOD = "reference_latents_method"
MODULATIONS = set(filter(is_large_modulation, tiny.QWEN_IMAGE.shapes()))


@pytest.fixture(scope="module")
def own(files):
    return files["qwen_image"]


@pytest.fixture(scope="module")
def prompts(own):
    return calls.encode(calls.load(own).clip, "a cat", "blurry")


@pytest.fixture
def saved_as(models, own):
    """A function from a name and further tensors to such a copy of the tiny model's files."""
    paths = []

    def save(name, extras=(), metadata=None):
        path = models / "diffusion_models" / "variant" / f"{name}.safetensors"
        paths.append(tiny.save(tiny.weights(tiny.QWEN_IMAGE) | dict(extras), path, metadata=metadata))
        return replace(own, model_name=f"variant/{path.name}")

    yield save
    comfy.model_management.unload_all_models()
    for path in paths:
        path.unlink()


@torch.inference_mode()
def ksample(model, prompts, sampler="euler", steps=3):
    return nodes.KSampler().sample(model, 1, steps, 2, sampler, "simple", *prompts[:2], calls.empty_latent())[0][
        "samples"
    ]


def modulation_reads(reads):
    counts = Counter(filter(is_large_modulation, reads))
    assert counts.keys() == MODULATIONS
    (count,) = set(counts.values())
    return count


@pytest.mark.parametrize("is_streamed", [False, True], ids=["kept", "streamed"])
def test_modulations_are_read_once_for_all_steps_prompts_and_seeds_and_never_kept(
    monkeypatch, own, prompts, reads, is_streamed
):
    if is_streamed:
        stream_all(monkeypatch)
    model = calls.load(own, quantize="4bit").model
    for seed in (1, 2):
        calls.sample(model, prompts, steps=4, cfg=4, seed=seed)
    assert modulation_reads(reads) == 1
    assert len(MODULATIONS) == 8 and MODULATIONS.isdisjoint(model.module.resident._kept)


@pytest.mark.filterwarnings("ignore:Should have ta")  # torchsde's, about a rounded sigma
def test_a_sampler_with_sigmas_of_its_own_equals_torch_and_says_what_they_cost(own, prompts, reads):
    model, results = calls.load(own).model, []
    assert "sigmas between those of its schedule" in calls.warned(
        lambda: results.append(ksample(model, prompts, "dpm_2"))
    )
    assert modulation_reads(reads) == 3  # the schedule, and two sigmas within it
    assert relative_error(results[0], ksample(calls.load(own, "torch").model, prompts, "dpm_2")) < 1e-4
    assert calls.warned(ksample, model, prompts, "dpmpp_2m_sde") == calls.warned(ksample, model, prompts, "heun") == ""


def test_a_long_schedule_is_worked_out_in_parts_within_the_memory_that_was_counted(models, own, reads):
    path, build = models / "diffusion_models" / own.model_name, denoiser_class(tiny.QWEN_IMAGE.family)
    model, schedule = build(open_weights(path)), tuple(np.linspace(1, 0, 2 * SIGMAS_AT_ONCE + 2).tolist())
    chosen = [schedule[index] for index in (0, SIGMAS_AT_ONCE - 1, SIGMAS_AT_ONCE, 2 * SIGMAS_AT_ONCE)]
    results = []
    for sigma in chosen:
        results.append(step("qwen_image", model, sigma=sigma, schedule=schedule))
        assert model.memo.nbytes < 4 * tiny.QWEN_IMAGE.schedule_values
    assert modulation_reads(reads) == 3
    for sigma, result in zip(chosen, results, strict=True):
        assert relative_error(result, step("qwen_image", model, sigma=sigma)) < 1e-5


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_edit_2511_is_told_by_marker_or_name_and_a_node_overrides_that(own, prompts, saved_as, engine, caplog):
    edit = with_references("qwen_image", prompts)

    def drawn(files, **method):
        conds = [node_helpers.conditioning_set_values(each, method) for each in edit]
        return ksample(calls.load(files, engine).model, conds, steps=1)

    plain, clean = drawn(own), drawn(own, **{METHOD: "index_timestep_zero"})
    assert relative_error(plain, clean) > 1e-2
    renamed = saved_as("renamed", metadata={"qwenbridge.recipe": "qwen_image_edit_2511"})
    for files in (saved_as("mine", {MARKER: torch.empty(0)}), saved_as("Qwen-Image-Edit-2511-bf16"), renamed):
        assert torch.equal(drawn(files), clean)
        assert torch.equal(drawn(files, **{METHOD: "index"}), plain)
    assert "missing" not in caplog.text


def test_diffusers_setting_marks_it_too_and_a_quantised_copy_keeps_that(tmp_path):
    path = tiny.save(tiny.weights(tiny.QWEN_IMAGE), tmp_path / "transformer" / "model.safetensors")
    assert not open_checkpoint(path).architecture.has_clean_references
    path.with_name("config.json").write_text(
        json.dumps({"_class_name": "QwenImageTransformer2DModel", "zero_cond_t": True})
    )
    marked = tiny.save(tiny.weights(tiny.QWEN_IMAGE) | {MARKER: torch.empty(0)}, tmp_path / "marked.safetensors")
    for number, original in enumerate((path, marked)):
        write_quantized([open_checkpoint(original)], Plan(quantize="4bit"), tmp_path / f"{number}", {}, lambda *_: None)
        copy = open_checkpoint(tmp_path / f"{number}")
        assert copy.architecture.has_clean_references and not copy.unused
        assert all(piece.format.is_dense for name in MODULATIONS for piece in copy.tensors[name])


def test_another_reference_method_is_refused_by_name(own, prompts):
    conds = [
        node_helpers.conditioning_set_values(each, {METHOD: "offset"})
        for each in with_references("qwen_image", prompts)
    ]
    with pytest.raises(QwenBridgeError, match=r"The reference method offset.*index or index_timestep_zero"):
        ksample(calls.load(own).model, conds)


@pytest.mark.parametrize(
    ("name", "first_edition", "warning"),
    [
        ("qwen_image_edit_fp8_e4m3fn", False, "turn first_edition on"),
        ("qwen_image_2512_bf16", False, "was not trained to edit"),
        ("qwen_image_edit_fp8_e4m3fn", True, None),
        ("my_merge", True, None),
    ],
)
def test_references_for_another_variant_are_mentioned(own, saved_as, name, first_edition, warning):
    model, clip, _ = calls.load(saved_as(name))
    references = prepare_references("qwen_image", [picture(8, 400)], resolution=32, first_edition=first_edition)
    prompts = calls.encode(clip, references=replace(references, latents=(torch.ones(1, 16, 1, 4, 4),)))
    said = calls.warned(ksample, model, prompts, steps=1)
    assert warning in said if warning else said == ""


def test_a_sigma_that_is_only_rounded_otherwise_needs_no_reading(own, prompts, reads):
    ksample(calls.load(own).model, prompts, "exp_heun_2_x0", steps=8)
    assert modulation_reads(reads) == 2  # this sampler moves the first sigma


def test_reading_a_modulation_is_counted_where_nothing_else_takes_more(models, own):
    job = Job.sampling(open_checkpoint(models / "diffusion_models" / own.model_name))
    largest = 4 * 6 * tiny.QWEN_IMAGE.width**2
    assert job.need(Plan("float32"), Work()) == job.weight_bytes(Plan("float32")) + largest


@pytest.mark.parametrize(
    ("lora", "steps"),
    [
        ("Qwen-Image-Lightning-8steps-V1.0", 8),
        ("sub/Qwen-Image-Edit-2509-Lightning-4steps-V1.0-bf16", 4),
        ("lightning_storm_style_epoch_4_step_3000", 50),
    ],
)
def test_only_a_lightning_lora_changes_the_recipe(lora, steps):
    family, names = tiny.QWEN_IMAGE.family, ["a_style.safetensors", f"{lora}.safetensors"]
    assert choose_recipe("auto", all_recipes().values(), family, "qwen_image_bf16", {}, None, names).steps == steps


def test_a_node_with_its_own_rule_of_guidance_goes_before_the_recipes(own, prompts):
    model = calls.load(own).model
    results = [calls.sample(each, prompts, cfg=4) for each in (model, RescaleCFG().patch(model, 0.7)[0])]
    assert relative_error(*results) > 1e-3


@pytest.mark.parametrize(("name", "is_2511"), [("my_finetune", True), ("qwen_image_edit_2509_bf16", False)])
def test_a_lora_for_edit_2511_tells_the_variant_where_the_model_does_not(server, models, saved_as, name, is_2511):
    lora = "variant/Qwen-Image-Edit-2511-Lightning-4steps-V1.0-bf16.safetensors"
    tiny.save(loras.lora(loras.matrices(tiny.QWEN_IMAGE, within="attn")), models / "loras" / lora)
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **saved_as(name).loader_inputs())
    model = graph.add("LoraLoaderModelOnly", model=loader[0], lora_name=lora, strength_model=1.0)[0]
    images = images_node(graph, loader[1], [picture(32, 32)], loader[2], resolution=0, first_edition=False)
    sampler = sample(graph, model, encode(graph, loader[1], references=images[0]), images[1], steps=1)
    graph.result(sampler[0])
    assert ("References take Edit-2511's method" in graph.shown(sampler)) == is_2511
