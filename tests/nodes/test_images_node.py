"""QwenBridge Images and Layout through the server, and their references in stock models."""

import re

import nodes
import numpy as np
import pytest
import torch
from comfy.ldm.hidream_o1.conditioning import build_extra_conds
from comfy_extras.nodes_hidream_o1 import HiDreamO1ReferenceImages
from comfy_server import JobError
from PIL import Image

from qwenbridge import parse_layout, prepare_references
from qwenbridge.encoders.passthrough import passthrough_clip
from qwenbridge.engine import text_encoder
from qwenbridge.engine.vision import encode_images
from qwenbridge.families import HIDREAM_O1
from qwenbridge.models.hidream_o1 import denoiser as hidream_o1
from qwenbridge.nodes.images import Images
from support import calls
from support.compare import relative_error
from support.editing import images_node, on_white
from support.files import encode, sample
from support.graph import Graph
from support.processors import as_image, picture

SMALL = {"width": 128, "height": 96, "resolution": 64}
TWO_BOXES = "[[0.1, 0.45, 0.2, 0.9], [0.5, 0.95, 0.05, 0.95]]"


def start(server, files, family, **changes):
    graph = Graph(server)
    return graph, graph.add("QwenBridgeLoader", **files[family].loader_inputs(**changes))


def previewed(graph, images):
    """Run the graph, and return what a stock Preview Image shows of the node's previews. The node shows the same."""
    preview = graph.add("PreviewImage", images=images[2])
    outputs = graph.run()
    connected, on_the_node = (
        [np.array(Image.open(graph.server.saved_file(entry))) for entry in entries]
        for entries in (outputs[preview.id]["images"], outputs[images.id]["qwenbridge_pictures"])
    )
    assert "images" not in outputs[images.id], "A client would take them for results."
    assert_same_pictures(on_the_node, connected)
    return connected


def captions(graph, images):
    return [entry["caption"] for entry in graph.outputs[images.id]["qwenbridge_pictures"]]


def assert_same_pictures(actual, expected):
    for shown, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(shown, wanted)


@pytest.mark.parametrize(
    ("family", "latent_shape", "cost"),
    [
        (
            "hidream_o1",
            (2, 3, 96, 128),
            "Image 3, 90 x 40: seen at 96 x 32, 3 tokens and 120 in the prompt. Call it by what",
        ),
        ("flux2_klein", (2, 128, 6, 8), "Image 3, 90 x 40: seen at 80 x 32, 10 tokens. Call it: image 3"),
        (
            "qwen_image_21",
            (2, 64, 6, 8),
            "Image 3, 90 x 40: seen at 96 x 32, 12 tokens and 70 in the prompt. Call it: <image3>",
        ),
    ],
)
def test_a_grey_batch_and_an_rgba_image_give_canvas_previews_and_costs(server, files, family, latent_shape, cost):
    grey, rgba = picture(32, 32, 1), picture(90, 40, 4)
    graph, loader = start(server, files, family)
    batch = np.concatenate([as_image(grey), as_image(255 - grey)])
    images = images_node(graph, loader[1], [batch, rgba], loader[2], batch_size=2, **SMALL)
    latent = graph.save(images[1])
    first, second, last = prepare_references(family, [grey, 255 - grey, rgba], **SMALL).pictures
    assert_same_pictures(previewed(graph, images), [first[..., :3], second[..., :3], last])
    np.testing.assert_array_equal(np.load(latent), np.zeros(latent_shape))
    assert cost in graph.shown(images)
    assert ("reads no transparency" in graph.shown(images)) == (last.shape[2] == 3) == (family != "qwen_image_21")


def test_sixteen_images_keep_their_order(server, files):
    shades = [np.full((1, 1, 3), 10 * number, np.uint8) for number in range(16)]
    graph, loader = start(server, files, "qwen_image_21")
    images = images_node(graph, loader[1], shades, loader[2], resolution=0)
    shown = previewed(graph, images)
    assert_same_pictures(shown, [np.broadcast_to(shade, (32, 32, 3)) for shade in shades])
    assert captions(graph, images) == [f"<image{number}>" for number in range(1, 17)]


def test_a_layout_is_shown_and_drawn(server):
    graph, pictures = Graph(server), [picture(50, 70), picture(1, 1)]
    layout = graph.add("QwenBridgeLayout", boxes=f"```json\n{TWO_BOXES}\n```")
    clip = graph.add("QwenBridgeTokenizer", family="hidream_o1")[0]
    images = images_node(graph, clip, pictures, width=256, height=256, layout=layout[0])
    expected = prepare_references("hidream_o1", pictures, width=256, height=256, layout=parse_layout(TWO_BOXES))
    assert_same_pictures(previewed(graph, images), expected.pictures)
    assert "Box 2, in fractions: left 0.5, right 0.95, top 0.05, bottom 0.95." in graph.shown(layout)
    assert "Layout: seen at 128 x 128" in graph.shown(images)
    assert captions(graph, images) == ["Image 1", "Image 2", "Layout"]


def test_a_bypassed_input_renumbers_the_rest_and_the_prompt_that_names_the_last_is_warned_of(server, files):
    graph, loader = start(server, files, "flux2_klein", engine="torch")
    images = images_node(graph, loader[1], [picture(64, 64)] * 3, loader[2])
    del graph.workflow[images.id]["inputs"]["images.image_2"]
    text = encode(graph, loader[1], "the hat from image 3 on the cat from image 1", references=images[0])
    graph.add("PreviewAny", source=text[2])
    graph.run()
    assert "so image_3 is image 2. Use these numbers" in graph.shown(images)
    assert "The prompt names image 3, but the images are 1 to 2." in graph.shown(text)
    assert "names image 1" not in graph.shown(text)


def test_a_batch_renumbers_the_inputs_after_it_and_a_layout_has_no_number():
    clip, pair = passthrough_clip(HIDREAM_O1), torch.zeros(2, 32, 32, 3)
    inputs = SMALL | {"batch_size": 1}
    assert "image_2 is image 3" in calls.shown(Images.run, clip, {"image_1": pair, "image_2": pair}, **inputs)
    assert "is image" not in calls.shown(Images.run, clip, {"image_1": pair[:1], "image_2": pair}, **inputs)
    references = references_of(clip, ONE * 2, width=256, height=256, layout=parse_layout(TWO_BOXES))
    assert "the images are 1 to 2" in calls.shown(calls.encode, clip, "image 3", references=references)


@pytest.mark.parametrize(
    ("sizes", "changes", "warning"),
    [
        ([(108, 234), (8, 8)], {}, "image 1 is 108 x 234, and the new picture 1312 x 3104.*to 1376 and 3008"),
        ([(108, 234), (8, 8)], {"width": 64, "height": 128}, None),
        ([(108, 234)], {}, None),
        ([(160, 90), (8, 8)], {}, None),
    ],
)
def test_hidream_o1_says_when_it_changes_the_shape(sizes, changes, warning):
    shown = calls.shown(prepare_references, "hidream_o1", [picture(*size) for size in sizes], **changes)
    assert re.search(warning, shown) if warning else not shown


def test_a_slight_overshoot_is_clipped_with_a_notice(server, files):
    graph, loader = start(server, files, "qwen_image_21")
    image = np.broadcast_to(np.float32([-0.1, 0.2, 1.1]), (1, 32, 32, 3))
    images = images_node(graph, loader[1], [image], loader[2], resolution=0)
    assert_same_pictures(previewed(graph, images), [np.broadcast_to([0, 51, 255], (32, 32, 3))])
    assert "values from -0.1 to 1.1; they were clipped" in graph.shown(images)


def filled(value, shape=(1, 32, 32, 3)):
    return [np.full(shape, value, np.float32)]


ONE = [picture(32, 32)]


@pytest.mark.parametrize(
    ("family", "pictures", "changes", "message"),
    [
        ("z_image", ONE, {}, "Z-Image takes no reference images. To edit, use one of"),
        ("flux2_klein", [picture(1, 1)], {}, "Image 1 comes to 1 x 1.*Enlarge it"),
        ("flux2_klein", ONE, {"vae": None}, "through its VAE, and none arrived"),
        ("flux2_klein", ONE, {"vae": "tiny/ae.safetensors"}, "This VAE is another model's: it makes 16 channels"),
        ("flux2_klein", ONE, {"layout": "[0, 1, 0, 1]"}, "FLUX.2 klein takes no layout"),
        ("qwen_image_21", [picture(201, 1)], {}, "Image 1 is 201 x 1.*The limit is 200:1"),
        ("qwen_image_21", [picture(100, 1)], {}, "would be 10240 x 96. The limit is 4096 x 4096: set width and"),
        ("qwen_image_21", ONE, {"width": 1000, "height": 1024}, "multiples of 32: the nearest is 992 x 1024"),
        ("hidream_o1", [picture(200, 1)], SMALL, "Image 1 would be under 32 pixels across"),
        ("hidream_o1", ONE, {"width": 512}, "The size is 512 x 0. Set both"),
        ("hidream_o1", ONE + filled(255), {}, "Image 2 has values from 255 to 255. Scale them"),
        ("hidream_o1", filled(-1), {}, "Image 1 has values from -1 to -1"),
        ("hidream_o1", filled(np.nan), {}, "Image 1 holds NaN"),
        ("hidream_o1", filled(0, (1, 32, 32, 2)), {}, "1, 3 or 4 channels"),
        ("hidream_o1", filled(0, (1, 0, 32, 3)), {}, "Image 1 is 32 x 0, so it has no pixels"),
        ("hidream_o1", filled(0, (32, 32)), {}, r"arrived with the shape \[32, 32\]"),
        ("hidream_o1", filled(0, (0, 32, 32, 3)), {}, "There is no reference image"),
        ("hidream_o1", filled(0, (17, 32, 32, 3)), {}, "17 reference images. The limit is 16"),
        ("hidream_o1", filled(0, (16, 32, 32, 3)), {"layout": TWO_BOXES}, "a layout, which counts as one more"),
        ("hidream_o1", ONE, {"layout": TWO_BOXES}, r"more boxes \(2\) than there are images \(1\)"),
        ("hidream_o1", ONE, {"layout": "[0.5, 0.5, 0, 1]", **SMALL}, "covers no area.*x1, x2, y1, y2"),
        ("hidream_o1", ONE, {"layout": "[[0, 1, 0; 1]]"}, "not valid JSON at line 1, column 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(server, files, family, pictures, changes, message):
    graph, loader = start(server, files, family)
    inputs = {"vae": loader[2]} | changes
    if isinstance(inputs["vae"], str):
        inputs["vae"] = graph.add("VAELoader", vae_name=inputs["vae"])[0]
    if "layout" in inputs:
        inputs["layout"] = graph.add("QwenBridgeLayout", boxes=inputs["layout"])[0]
    with pytest.raises(JobError, match=message) as refusal:
        previewed(graph, images_node(graph, loader[1], pictures, **inputs))
    assert refusal.value.node_type == ("QwenBridgeLayout" if "JSON" in message else "QwenBridgeImages")


def test_a_loader_without_a_vae_names_the_one_to_choose(server, files):
    graph, loader = start(server, files, "qwen_image_21", vae_name="none")
    with pytest.raises(JobError, match=r"vae_name is none.*qwen_image_2.1_vae_bf16"):
        previewed(graph, images_node(graph, loader[1], ONE, loader[2]))


def test_references_prepared_for_another_family_are_refused(server, files):
    graph, loader = start(server, files, "flux2_klein")
    images = images_node(graph, graph.add("QwenBridgeTokenizer", family="hidream_o1")[0], ONE, **SMALL)
    with pytest.raises(JobError, match=r"prepared for HiDream-O1, but the CLIP is FLUX.2 klein's"):
        graph.result(encode(graph, loader[1], references=images[0])[0])


def test_a_stock_klein_and_vae_use_our_references(server, files):
    klein = files["flux2_klein"]
    graph, loader = start(server, files, "flux2_klein", engine="torch")
    stock = graph.add("UNETLoader", unet_name=klein.model_name, weight_dtype="default")[0]
    vae = graph.add("VAELoader", vae_name=klein.vae_name)[0]
    images = images_node(graph, loader[1], ONE, vae)
    plain = encode(graph, loader[1])
    latent = graph.add("VAEEncode", pixels=graph.feed(as_image(ONE[0]), "IMAGE"), vae=vae)[0]
    by_stock_nodes = [graph.add("ReferenceLatent", conditioning=plain[index], latent=latent)[0] for index in (0, 1)]
    paths = [
        graph.save(sample(graph, stock, prompts, images[1], recipe="flux2_klein_base", steps=1)[0])
        for prompts in (encode(graph, loader[1], references=images[0]), by_stock_nodes, plain)
    ]
    graph.run()
    ours, expected, without = map(np.load, paths)
    np.testing.assert_array_equal(ours, expected)
    assert relative_error(without, expected) > 1e-3


@torch.inference_mode()
def references_of(clip, pictures, vae=None, **changes):
    images = {f"image_{number}": torch.from_numpy(as_image(each)) for number, each in enumerate(pictures, 1)}
    return Images.run(clip, images, **(SMALL | {"batch_size": 1, "vae": vae} | changes))[0]


def cores_inputs(conditioning, width, height):
    [[_, extras]] = conditioning
    return build_extra_conds(extras["text_input_ids"], torch.zeros(1, 3, height, width), extras["reference_latents"])


def test_cores_hidream_o1_gets_from_our_references_what_its_own_node_gives_it():
    clip, pictures = passthrough_clip(HIDREAM_O1), [picture(150, 100), picture(60, 90)]
    ours = calls.encode(clip, "a cat", "blurry", references=references_of(clip, pictures))
    positive, negative = (nodes.CLIPTextEncode().encode(clip, text)[0] for text in ("a cat", "blurry"))
    images = {f"image_{number}": torch.from_numpy(as_image(each)) for number, each in enumerate(pictures, 1)}
    stock = HiDreamO1ReferenceImages.execute(positive=positive, negative=negative, images=images)
    for index in (0, 1):
        torch.testing.assert_close(cores_inputs(ours[index], 128, 96), cores_inputs(stock[index], 128, 96))


def test_cores_hidream_o1_gets_a_transparent_picture_over_white():
    (latent,) = references_of(passthrough_clip(HIDREAM_O1), [picture(40, 30, 4)]).latents
    np.testing.assert_array_equal(latent, as_image(on_white(picture(40, 30, 4))))


def test_cores_hidream_o1_gets_the_bordered_images_and_the_layout_picture():
    clip, layout = passthrough_clip(HIDREAM_O1), parse_layout(TWO_BOXES)
    references = references_of(clip, [picture(64, 64), picture(90, 90)], width=256, height=256, layout=layout)
    patches = cores_inputs(calls.encode(clip, references=references).positive, 256, 256)["ref_patches"]
    seen = (patches.reshape(3, 4, 4, 3, 32, 32).permute(0, 1, 4, 2, 5, 3).reshape(3, 128, 128, 3) + 1) * 127.5
    np.testing.assert_allclose(seen[:2], references.pictures[:2], atol=0.01)
    assert relative_error(seen[2], references.pictures[2]) < 0.2, "core resizes without antialiasing"


@pytest.mark.parametrize(("family", "module"), [("hidream_o1", hidream_o1), ("qwen_image_21", text_encoder)])
def test_the_vision_tower_runs_once_for_both_prompts_and_all_steps(files, monkeypatch, family, module):
    passes = []
    monkeypatch.setattr(module, "encode_images", lambda *arguments: passes.append(1) or encode_images(*arguments))
    model, clip, vae = calls.load(files[family])
    references = references_of(clip, ONE, vae, width=64, height=64)
    calls.sample(model, calls.encode(clip, "a cat", "blurry", references=references), cfg=2)
    assert len(passes) == 1
