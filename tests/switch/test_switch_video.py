"""A VAE that makes videos too moves to MLX only where it is known to get single pictures."""

import nodes
import pytest
from comfy_extras.nodes_logic import SwitchNode
from comfy_extras.nodes_wan import WanImageToVideo

from qwenbridge.models import small_architectures
from qwenbridge.models.wan_vae.tensors import WanVae
from qwenbridge.switch.decision import decide
from qwenbridge.switch.files import ModelFile
from qwenbridge.switch.graph import NodeType
from qwenbridge.switch.settings import Settings
from support.files import ksample
from support.graph import Graph

MODEL = next(each for each in small_architectures() if getattr(each, "family", None) in WanVae().families)
FILES = {
    "ours": ModelFile("ours", MODEL),
    "in one": ModelFile("in one", MODEL, parts={"VAE": WanVae()}),
    "wan": ModelFile("wan", problem="wan is no model that QwenBridge knows.", is_foreign=True),
    "vae": ModelFile("vae", WanVae()),
}
CLASSES = nodes.NODE_CLASS_MAPPINGS | {"WanImageToVideo": WanImageToVideo, "ComfySwitchNode": SwitchNode}
OTHER_PACKS = {"AnotherPacksLoader": NodeType(("MODEL",)), "AnotherPacksSampler": NodeType(("LATENT",))}


def verdict(graph, loader):
    def node_type(name):
        return OTHER_PACKS.get(name) or NodeType(tuple(CLASSES[name].RETURN_TYPES), name == "SaveImage")

    return decide(graph.workflow, node_type, lambda _, name: FILES[name], Settings()).verdicts[loader.id]


@pytest.fixture
def graph():
    return Graph(None)


@pytest.fixture
def vae(graph):
    return graph.add("VAELoader", vae_name="vae")


def unet(graph, name):
    return graph.add("LoraLoaderModelOnly", model=graph.add("UNETLoader", unet_name=name)[0])[0]


def decoded(graph, latent, vae):
    picture = graph.add("VAEDecode", samples=latent, vae=vae)[0]
    graph.add("SaveImage", images=picture)
    return picture


def sampled(graph, model, latent=None):
    text = graph.add("CLIPTextEncode", text="a cat")[0]
    return ksample(graph, model, (text, text), latent)[0]


def drawn(graph, model, vae):
    """From a picture, so that the VAE encodes too."""
    return decoded(graph, sampled(graph, model, graph.add("VAEEncode", vae=vae)[0]), vae)


def animated(graph, model, vae, picture=None):
    start = graph.add("WanImageToVideo", vae=vae, start_image=picture)
    decoded(graph, ksample(graph, model, start, start[2])[0], vae)


def test_it_moves_with_its_model_even_through_a_switch(graph, vae):
    drawn(graph, unet(graph, "ours"), graph.add("ComfySwitchNode", switch=True, on_true=vae[0])[0])
    assert verdict(graph, vae).stand_in


def test_it_stays_in_a_video_workflow(graph, vae):
    animated(graph, unet(graph, "wan"), vae[0])
    assert verdict(graph, vae)[:3] == ("Stays on torch: no Krea 2 or Qwen-Image model is loaded here.", None, False)


@pytest.mark.parametrize(
    "other_use",
    [
        lambda graph, vae: animated(graph, unet(graph, "wan"), vae),
        lambda graph, vae: animated(graph, graph.add("AnotherPacksLoader")[0], vae),
        lambda graph, vae: decoded(graph, graph.add("AnotherPacksSampler")[0], vae),
        lambda graph, vae: decoded(graph, graph.add("VAEEncode", vae=vae)[0], vae),
        lambda graph, vae: decoded(graph, sampled(graph, unet(graph, "wan"), sampled(graph, unet(graph, "ours"))), vae),
    ],
)
def test_it_stays_if_it_has_another_use_beside_our_model(graph, vae, other_use):
    drawn(graph, unet(graph, "ours"), vae[0])
    other_use(graph, vae[0])
    text, stand_in, is_warning, _ = verdict(graph, vae)
    assert ("may need video" in text, stand_in, is_warning) == (True, None, False)


def test_of_two_loaders_only_the_pictures_moves(graph, vae):
    for_video = graph.add("VAELoader", vae_name="vae")
    animated(graph, unet(graph, "wan"), for_video[0], drawn(graph, unet(graph, "ours"), vae[0]))
    assert verdict(graph, vae).stand_in
    assert not verdict(graph, for_video).stand_in


def test_an_all_in_one_file_stays_once_its_vae_makes_a_video(graph):
    loader = graph.add("CheckpointLoaderSimple", ckpt_name="in one")
    picture = drawn(graph, loader[0], loader[2])
    assert verdict(graph, loader).stand_in
    animated(graph, unet(graph, "wan"), loader[2], picture)
    assert "may need video" in verdict(graph, loader).text
