"""Which loaders of a graph move to MLX. Nothing runs here: the decision is a pure function."""

import copy
import re
from dataclasses import replace

import pytest
from comfy_server import REPOSITORY
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge.models.flux_vae.tensors import FluxVae
from qwenbridge.models.qwen_image_21_vae.tensors import QwenImage21Vae
from qwenbridge.switch.decision import STOCK_LOADERS, decide
from qwenbridge.switch.files import ModelFile
from qwenbridge.switch.graph import NodeType
from qwenbridge.switch.refused_nodes import REFUSED_NODES
from qwenbridge.switch.settings import Settings
from support import tiny
from support.control import CONTROLS
from support.files import ksample
from support.graph import Graph

ARCHITECTURES = {
    "z": tiny.Z_IMAGE,
    "klein": tiny.FLUX2_KLEIN,
    "wide klein": replace(tiny.FLUX2_KLEIN, text_width=384),
    "qwen": tiny.QWEN_IMAGE_21,
    "hidream": tiny.HIDREAM_O1,
    "qwen image": tiny.QWEN_IMAGE,
    "qwen25vl": tiny.QWEN25_VL,
    "qwen3": tiny.QWEN3,
    "qwen3vl": tiny.QWEN3_VL,
    "ae": FluxVae(16),
    "sd vae": FluxVae(4),
    "rgba vae": QwenImage21Vae(),
    "z control": CONTROLS["z_6"],
    "qwen control": CONTROLS["qwen"],
}
FILES = {name: ModelFile(name, architecture) for name, architecture in ARCHITECTURES.items()} | {
    "flux1": ModelFile("flux1", problem="flux1 is a FLUX.1 model.", is_foreign=True),
    "cut": ModelFile("cut", problem="cut is cut off."),
    "z in one": ModelFile("z in one", tiny.Z_IMAGE, parts={"text encoder": tiny.QWEN3, "VAE": FluxVae(16)}),
    "z mixed up": ModelFile("z mixed up", tiny.Z_IMAGE, parts={"text encoder": tiny.QWEN3_VL, "VAE": FluxVae(4)}),
    "qwen in one": ModelFile("qwen in one", tiny.QWEN_IMAGE_21, parts={"VAE": QwenImage21Vae()}),
}
OTHER_PACKS = {
    "Pipe": NodeType(("BASIC_PIPE",)),
    "Unpipe": NodeType(("MODEL", "CLIP", "VAE")),
    "AnotherPacksLoader": NodeType(("MODEL",)),
    "FaceDetailer": NodeType(("IMAGE",)),
}


@pytest.fixture(scope="module")
def decided(server):
    schemas = server.get("/object_info")
    types = {name: NodeType(tuple(map(str, each["output"])), each["output_node"]) for name, each in schemas.items()}

    def call(nodes, settings=Settings()):  # noqa: B008
        nodes = getattr(nodes, "workflow", nodes)
        node_types = types | OTHER_PACKS
        return decide(nodes, lambda name: node_types.get(name, NodeType((), True)), lambda _, n: FILES[n], settings)

    return call


@pytest.fixture
def graph():
    return Graph(None)


def unet(graph, name="z", weight_dtype="default"):
    return graph.add("UNETLoader", unet_name=name, weight_dtype=weight_dtype)


def clip(graph, name="qwen3", clip_type="lumina2"):
    return graph.add("CLIPLoader", clip_name=name, type=clip_type)


def sampled(graph, model, encoder=None, change=lambda text: text):
    """Sample with `model` and show the latent. `change` goes between the prompt and the sampler."""
    text = change(graph.add("CLIPTextEncode", clip=encoder or clip(graph)[0], text="a cat")[0])
    latent = ksample(graph, model, (text, text))[0]
    graph.add("PreviewAny", source=latent)
    return latent


def control(graph, model):
    return graph.add("QwenImageDiffsynthControlnet", model=model)[0]


def test_the_stand_ins_keep_id_title_and_stock_values_and_take_the_settings(decided, graph):
    model, encoder, vae = unet(graph), clip(graph), graph.add("VAELoader", vae_name="ae")
    graph.workflow[model.id]["_meta"] = {"title": "Mine"}
    graph.add("SaveImage", images=graph.add("VAEDecode", samples=sampled(graph, model[0], encoder[0]), vae=vae[0])[0])
    shared = {"engine": "mlx", "precision": "float16"}
    assert decided(graph, Settings(quantize="6bit", precision="float16")).graph == graph.workflow | {
        model.id: {
            "class_type": "QwenBridgeModelLoader",
            "inputs": {"unet_name": "z", "weight_dtype": "default", "model_name": "z", "quantize": "6bit", **shared},
            "_meta": {"title": "Mine"},
        },
        encoder.id: {
            "class_type": "QwenBridgeTextEncoderLoader",
            "inputs": {"clip_name": "qwen3", "type": "lumina2", "text_encoder_name": "qwen3", "family": "z_image"}
            | {"quantize": "6bit", **shared},
        },
        vae.id: {"class_type": "QwenBridgeVaeLoader", "inputs": {"vae_name": "ae", "vae_channels": "rgba", **shared}},
    }


@pytest.mark.parametrize(
    ("name", "output", "node_type"),
    [
        ("hidream", 1, "QwenBridgeLoader"),
        ("z", None, "QwenBridgeModelLoader"),
        ("z", 1, "CheckpointLoaderSimple"),
        ("z in one", 1, "QwenBridgeLoader"),
        ("z mixed up", 1, "CheckpointLoaderSimple"),
        ("z mixed up", None, "QwenBridgeModelLoader"),
    ],
)
def test_a_checkpoint_moves_unless_it_must_give_an_encoder_that_it_lacks(decided, graph, name, output, node_type):
    loader = graph.add("CheckpointLoaderSimple", ckpt_name=name)
    sampled(graph, loader[0], output and loader[output])
    assert decided(graph).graph[loader.id]["class_type"] == node_type


def test_a_checkpoint_stays_for_a_loose_link_from_its_vae(decided, graph):
    loader = graph.add("CheckpointLoaderSimple", ckpt_name="z")
    graph.add("VAEDecode", samples=sampled(graph, loader[0]), vae=loader[2])
    assert "z holds no VAE" in decided(graph).verdicts[loader.id].text


def test_an_all_in_one_file_is_judged_as_its_three_loaders_would_be(decided, graph):
    saved, edged = (graph.add("CheckpointLoaderSimple", ckpt_name=name) for name in ("z in one", "qwen in one"))
    graph.add("CLIPSave", clip=saved[1])
    picture = graph.add("VAEDecode", samples=sampled(graph, edged[0]), vae=edged[2])
    graph.add("PreviewImage", images=graph.add("Canny", image=picture[0])[0])
    decision = decided(graph)
    assert "CLIPSave (node 3) cannot reach" in decision.verdicts[saved.id].text
    assert decision.graph[edged.id]["inputs"]["vae_channels"] == "rgb"


def test_comfyui_ggufs_options_are_named_where_they_are_set(decided, graph):
    options = {"dequant_dtype": "default", "patch_dtype": "default", "patch_on_device": False}
    plain, tuned = (
        graph.add("UnetLoaderGGUFAdvanced", unet_name="z", **options | changes)
        for changes in ({}, {"patch_dtype": "float32", "patch_on_device": True})
    )
    verdicts = decided(graph).verdicts
    assert (verdicts[plain.id].text, decided(graph).moved) == ("", [plain.id, tuned.id])
    assert verdicts[tuned.id].text == "patch_dtype has no effect on MLX. patch_on_device has no effect on MLX."


def test_the_canvas_knows_the_same_loaders():
    lists = re.findall(r"_LOADERS = \[(.*)\]", (REPOSITORY / "web" / "switch.js").read_text())
    assert {*re.findall(r'"(\w+)"', " ".join(lists))} == {*STOCK_LOADERS}


def test_a_shared_vae_does_not_move_alone(decided, graph):
    shared, own = (graph.add("VAELoader", vae_name=name) for name in ("ae", "rgba vae"))
    assert decided(graph).moved == [own.id]
    assert decided(graph).verdicts[shared.id].text == "Stays on torch: no Z-Image model is loaded here."


@pytest.mark.parametrize(
    ("model", "encoder", "node_type", "picture", "moves"),
    [
        ("z", "qwen3", "TextEncodeQwenImageEditPlus", {}, [True, True]),
        ("z", "qwen3", "TextEncodeQwenImageEditPlus", {"image2": None}, [False, False]),
        ("klein", "qwen3", "TextEncodeQwenImageEditPlus", {"image1": None}, [True, False]),
        ("qwen", "qwen3vl", "TextEncodeQwenImageEdit", {"image": None}, [True, True]),
        ("z", "qwen3", "ReferenceLatent", {"latent": None}, [False, True]),
        ("klein", "qwen3", "ReferenceLatent", {"latent": None}, [True, True]),
    ],
)
def test_a_picture_holds_back_whichever_cannot_read_it(decided, graph, model, encoder, node_type, picture, moves):
    loaders = unet(graph, model), clip(graph, encoder)

    def change(text):
        source = {"conditioning": text} if node_type == "ReferenceLatent" else {"clip": loaders[1][0]}
        return graph.add(node_type, **source, **picture)[0]

    sampled(graph, loaders[0][0], loaders[1][0], change)
    assert [loader.id in decided(graph).moved for loader in loaders] == moves


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("flux1", "flux1 is a FLUX.1 model"),
        ("cut", "cut is cut off"),
        ("qwen3", "not a diffusion model"),
        (["1", 0], "unet_name arrives by a link"),
        (7, "unet_name is no name"),
    ],
)
def test_a_file_that_is_not_ours_stays_and_says_why(decided, graph, name, reason):
    graph.add("PrimitiveString", value="z")
    model = unet(graph, name)
    sampled(graph, model[0])
    decision = decided(graph)
    assert decision.graph[model.id] is graph.workflow[model.id]
    assert reason in decision.verdicts[model.id].text


def test_another_models_workflow_stays_whole_though_it_shares_files_with_ours(decided, graph):
    vae = graph.add("VAELoader", vae_name="ae")
    graph.add(
        "SaveImage", images=graph.add("VAEDecode", samples=sampled(graph, unet(graph, "flux1")[0]), vae=vae[0])[0]
    )
    decision = decided(graph)
    assert decision.graph is graph.workflow
    assert [verdict.is_warning for verdict in decision.verdicts.values()] == [False] * 3


def test_each_model_is_judged_apart_through_loras_and_pipes(decided, graph):
    free, bound, encoder = unet(graph), unet(graph), clip(graph)
    sampled(graph, graph.add("SomePacksLora", model=free[0])[0], encoder[0])
    lora = graph.add("LoraLoader", model=bound[0], clip=encoder[0])
    piped = graph.add("Unpipe", pipe=graph.add("Pipe", model=lora[0])[0])
    controlled = control(graph, piped[0])
    sampled(graph, controlled, lora[1])
    decision = decided(graph)
    assert decision.moved == [free.id, encoder.id]
    assert f"QwenImageDiffsynthControlnet (node {controlled[0]}) cannot reach" in decision.verdicts[bound.id].text


@pytest.mark.parametrize(
    ("name", "title", "moves"), [("z control", "", True), ("z control", "[torch]", False), ("flux1", "", False)]
)
def test_a_model_moves_with_a_controlnet_that_runs_on_mlx(decided, graph, name, title, moves):
    model, patch = unet(graph), graph.add("ModelPatchLoader", name=name)
    graph.workflow[patch.id]["_meta"] = {"title": title}
    through = graph.add("ComfySwitchNode", switch=True, on_true=patch[0])[0]
    node = graph.add("ZImageFunControlnet", model=model[0], model_patch=through)
    sampled(graph, node[0])
    decision = decided(graph)
    assert [each.id in decision.moved for each in (model, patch)] == [moves, moves]
    assert decision.graph[node.id] == graph.workflow[node.id]


def test_a_controlnet_stays_with_a_model_that_stays(decided, graph):
    patch = graph.add("ModelPatchLoader", name="z control")
    model = graph.add("SkipLayerGuidanceDiT", model=unet(graph)[0])[0]
    sampled(graph, graph.add("ZImageFunControlnet", model=model, model_patch=patch[0])[0])
    assert decided(graph).verdicts[patch.id][:3] == ("Stays on torch: the model that it steers does.", None, False)


@pytest.mark.parametrize(
    ("node_type", "image"),
    [("QwenImageDiffsynthControlnet", "image"), ("QwenImage21FunControlNetApply", "control_image")],
)
def test_a_newer_comfyuis_node_for_qwen_image_21s_controlnet_becomes_ours(decided, graph, node_type, image):
    inputs = {"model": unet(graph, "qwen")[0], "model_patch": graph.add("ModelPatchLoader", name="qwen control")[0]}
    inputs, edges = inputs | {"strength": 0.5, "end_percent": 0.8}, graph.add("LoadImage")[0]
    node = graph.add(node_type, **inputs, **{image: edges})
    sampled(graph, node[0])
    assert decided(graph).graph[node.id] == {"class_type": "QwenBridgeControlNet", "inputs": inputs | {"image": edges}}


def test_a_second_pass_with_controlnet_does_not_hold_back_the_first(decided, graph):
    first, second = unet(graph), unet(graph)
    latent = sampled(graph, first[0])
    graph.add("PreviewAny", source=ksample(graph, control(graph, second[0]), (None, None), latent)[0])
    assert [loader.id in decided(graph).moved for loader in (first, second)] == [True, False]


@pytest.mark.parametrize(
    ("switch", "moves"),
    [
        (lambda graph: False, True),
        (lambda graph: True, False),
        (lambda graph: graph.add("PrimitiveBoolean", value=False)[0], True),
        (lambda graph: graph.add("PrimitiveBoolean", value=True)[0], False),
        (lambda graph: graph.add("RegexMatch")[0], False),  # either side may run
    ],
)
def test_a_refused_node_counts_only_if_it_may_run(decided, graph, switch, moves):
    model = unet(graph)
    control(graph, model[0])  # a loose end
    chosen = graph.add("ComfySwitchNode", switch=switch(graph), on_false=model[0], on_true=control(graph, model[0]))
    sampled(graph, chosen[0])
    assert (model.id in decided(graph).moved) == moves


def hooked(graph, text):
    return graph.add("ConditioningSetProperties", cond_NEW=text, hooks=graph.add("CreateHookLoraModelOnly")[0])[0]


def method(name):
    node_type = "FluxKontextMultiReferenceLatentMethod"
    return lambda graph, text: graph.add(node_type, conditioning=text, reference_latents_method=name)[0]


@pytest.mark.parametrize(
    ("change", "moves"),
    [
        (lambda graph, text: graph.add("ControlNetApplyAdvanced", positive=text)[0], False),
        (hooked, False),
        (method("offset"), False),
        (method("index"), True),
    ],
)
def test_refused_conditioning_holds_back_only_the_model_that_it_meets(decided, graph, change, moves):
    model, other = unet(graph, "klein"), unet(graph, "klein")
    sampled(graph, model[0], change=lambda text: change(graph, text))
    sampled(graph, other[0])
    assert [loader.id in decided(graph).moved for loader in (model, other)] == [moves, True]


def test_a_refusal_may_hold_for_one_input_or_spare_one_family(decided, graph):
    first, second, klein, z_image = unet(graph), unet(graph), unet(graph, "klein"), unet(graph)
    sampled(graph, graph.add("ModelMergeSimple", model1=first[0], model2=second[0])[0])
    for model in (klein, z_image):
        sampled(graph, graph.add("FluxKVCache", model=model[0])[0])
    assert [each.id in decided(graph).moved for each in (first, second, klein, z_image)] == [True, False, True, False]


@pytest.mark.parametrize(
    ("fed", "name", "clip_type", "family"),
    [
        (["klein"], "qwen3", "lumina2", "flux2_klein"),
        (["z"], "qwen3", "stable_diffusion", "z_image"),
        (["qwen"], "qwen3vl", "qwen_image", "qwen_image_21"),
        (["z", "klein"], "qwen3", "flux2", "flux2_klein"),
        (["z", "klein"], "qwen3", "wan", None),
        (["unknown"], "qwen3", "flux2", "flux2_klein"),
        (["cut"], "qwen3", "lumina2", "z_image"),
        (["unknown"], "qwen3", "ovis", None),
        (["unknown"], "qwen3", "qwen_image", None),
        (["flux1"], "qwen3", "lumina2", None),
        (["wide klein"], "qwen3", "flux2", None),
        (["hidream"], "qwen3", "lumina2", None),
    ],
)
def test_an_encoders_family_is_its_models_or_else_its_types(decided, graph, fed, name, clip_type, family):
    encoder = clip(graph, name, clip_type)
    for model in fed:
        sampled(graph, (graph.add("AnotherPacksLoader") if model == "unknown" else unet(graph, model))[0], encoder[0])
    assert decided(graph).graph[encoder.id]["inputs"].get("family") == family


def test_our_own_loader_tells_an_encoders_family_too(decided, graph):
    encoder = clip(graph)
    sampled(graph, graph.add("QwenBridgeModelLoader", model_name="klein")[0], encoder[0])
    assert decided(graph).graph[encoder.id]["inputs"]["family"] == "flux2_klein"


@pytest.mark.parametrize(
    ("vae_name", "after", "channels"),
    [
        ("rgba vae", [], "rgba"),
        ("rgba vae", ["ImageScaleBy", "ImageUpscaleWithModel"], "rgb"),
        ("rgba vae", ["SplitImageWithAlpha", "ImageUpscaleWithModel"], "rgba"),
        ("ae", ["ImageUpscaleWithModel"], "rgba"),
        ("sd vae", [], None),
    ],
)
def test_alpha_stays_unless_the_picture_meets_a_node_that_needs_rgb(decided, graph, vae_name, after, channels):
    unet(graph)
    vae = graph.add("VAELoader", vae_name=vae_name)
    image = graph.add("VAEDecode", vae=vae[0])[0]
    for node_type in after:
        image = graph.add(node_type, image=image)[0]
    graph.add("SaveImage", images=image)
    decision = decided(graph)
    assert decision.graph[vae.id]["inputs"].get("vae_channels") == channels
    assert ("RGB over white, which ImageUpscaleWithModel" in decision.verdicts[vae.id].text) == (channels == "rgb")


def test_a_detailer_that_takes_the_vae_in_a_pipe_gets_rgb(decided, graph):
    vae = graph.add("VAELoader", vae_name="rgba vae")
    graph.add("SaveImage", images=graph.add("FaceDetailer", pipe=graph.add("Pipe", vae=vae[0])[0])[0])
    assert decided(graph).graph[vae.id]["inputs"]["vae_channels"] == "rgb"


def test_a_mark_in_the_title_keeps_that_one_loader(decided, graph):
    model, encoder = unet(graph), clip(graph)
    sampled(graph, model[0], encoder[0])
    graph.workflow[model.id]["_meta"] = {"title": "Load [Torch]"}
    decision = decided(graph)
    assert (decision.moved, decision.verdicts[model.id].text) == (
        [encoder.id],
        "Stays on torch: its title has [torch].",
    )


def test_an_option_for_torch_is_mentioned(decided, graph):
    model = unet(graph, weight_dtype="fp8_e4m3fn")
    assert "weight_dtype has no effect on MLX" in decided(graph).verdicts[model.id].text


@pytest.mark.parametrize(
    "fault",
    [
        {"9": None},
        {"9": {"inputs": {}}},
        {"9": {"class_type": "SaveImage", "inputs": []}},
        {"9": {"class_type": "SaveImage", "inputs": {"images": ["404", 0]}}},
        {"9": {"class_type": "ImageInvert", "inputs": {"image": ["9", 0]}}},
        {"1": {"class_type": "UNETLoader", "inputs": {"unet_name": "z"}}},
    ],
)
def test_a_malformed_graph_stays_as_sent(decided, graph, fault):
    unet(graph)
    broken = graph.workflow | fault
    decision = decided(broken)
    assert decision.graph is broken
    assert decision.verdicts["1"].text.startswith("Stays on torch")


NAMES = st.sampled_from(list(FILES))
LOADERS = st.one_of(
    st.tuples(st.just("UNETLoader"), st.fixed_dictionaries({"unet_name": NAMES, "weight_dtype": st.just("default")})),
    st.tuples(st.just("CheckpointLoaderSimple"), st.fixed_dictionaries({"ckpt_name": NAMES})),
    st.tuples(st.just("CLIPLoader"), st.fixed_dictionaries({"clip_name": NAMES, "type": st.just("flux2")})),
    st.tuples(st.just("UnetLoaderGGUF"), st.fixed_dictionaries({"unet_name": NAMES})),
    st.tuples(st.just("VAELoader"), st.fixed_dictionaries({"vae_name": NAMES})),
)
OTHERS = ("LoraLoader", "CLIPTextEncode", "KSampler", "VAEDecode", "PreviewAny", "ComfySwitchNode", "Unknown", "Canny")
REFUSED = ("SkipLayerGuidanceDiT", "ControlNetApplyAdvanced")


@st.composite
def graphs(draw, node_types=OTHERS + REFUSED):
    """Loaders, then nodes that are wired to earlier ones at random."""
    graph = Graph(None)
    for node_type, inputs in draw(st.lists(LOADERS, min_size=1, max_size=6)):
        graph.add(node_type, **inputs)
    for node_type in draw(st.lists(st.sampled_from(node_types), max_size=12)):
        links = st.sampled_from([[node_id, 0] for node_id in graph.workflow])
        graph.add(node_type, **draw(st.dictionaries(st.sampled_from(["model", "clip", "on_true", "switch"]), links)))
    return graph.workflow


@given(nodes=graphs(), order=st.randoms())
def test_only_stock_loaders_change_whatever_the_order_and_only_once(decided, nodes, order):
    sent = copy.deepcopy(nodes)
    decision = decided(nodes)
    assert nodes == sent
    assert list(decision.graph) == list(nodes)
    assert [key for key in nodes if decision.graph[key] != nodes[key]] == decision.moved
    assert list(decision.verdicts) == [key for key in nodes if nodes[key]["class_type"] in STOCK_LOADERS]
    assert decided(dict(order.sample(list(nodes.items()), len(nodes)))).graph == decision.graph
    assert decided(decision.graph).graph == decision.graph


@given(nodes=graphs(OTHERS), refused=st.sampled_from([name for name in REFUSED_NODES if "Controlnet" in name]))
def test_a_model_moves_until_it_meets_a_refused_node_and_the_other_models_still_do(decided, nodes, refused):
    nodes = nodes | {"model": {"class_type": "UNETLoader", "inputs": {"unet_name": "z", "weight_dtype": "default"}}}
    before = decided(nodes).moved
    nodes["patch"] = {"class_type": refused, "inputs": {"model": ["model", 0]}}
    nodes["end"] = {"class_type": "PreviewAny", "inputs": {"source": ["patch", 0]}}
    assert set(before) - set(decided(nodes).moved) == {"model"}


KEYS = st.sampled_from(["1", "2", "class_type", "inputs", "_meta", "title", "unet_name", "clip_name", "type"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.just("z"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(nodes=graphs(), junk=JSON, data=st.data())
def test_any_json_anywhere_gets_a_decision(decided, nodes, junk, data):
    assert decided(junk).graph is junk
    node = data.draw(st.sampled_from(list(nodes.values())))
    place = data.draw(st.sampled_from([node, node["inputs"]]))
    place[data.draw(st.sampled_from([*place, "_meta"]))] = junk
    assert decided(nodes).graph.keys() == nodes.keys()


@pytest.mark.parametrize(("name", "family"), [("qwen25vl", "qwen_image"), ("qwen3vl", "qwen_image_21")])
def test_of_two_families_with_one_type_the_encoder_tells_which(decided, graph, name, family):
    encoder = clip(graph, name, "qwen_image")
    sampled(graph, graph.add("AnotherPacksLoader")[0], encoder[0])
    assert decided(graph).graph[encoder.id]["inputs"]["family"] == family


@pytest.mark.parametrize(("method", "moves"), [("index", True), ("index_timestep_zero", True), ("offset", False)])
def test_qwen_image_moves_with_the_reference_methods_that_it_follows(decided, graph, method, moves):
    def with_method(text):
        return graph.add("FluxKontextMultiReferenceLatentMethod", conditioning=text, reference_latents_method=method)[0]

    model = unet(graph, "qwen image")
    sampled(graph, model[0], clip(graph, "qwen25vl", "qwen_image")[0], with_method)
    assert (model.id in decided(graph).moved) == moves
