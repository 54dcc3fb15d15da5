"""What a ControlNet changes in a latent on MLX, through the server: Z-Image's against core, the other against mflux."""

from types import SimpleNamespace

import comfy.ops
import comfy.sample
import mlx.core as mx
import numpy as np
import pytest
import torch
from comfy.ldm.lumina.controlnet import ZImage_Control
from comfy_server import JobError
from mlx.utils import tree_flatten
from PIL import Image

from qwenbridge.models import open_checkpoint
from qwenbridge.models.qwen_image_21.control_tensors import QwenImage21Control
from qwenbridge.models.qwen_image_21.latent_format import QwenImage21Latent
from qwenbridge.models.z_image.control_tensors import ZImageControl
from support import control, loras, mlx_saves, oracles, tiny
from support.compare import assert_same_change
from support.files import empty, encode, ksample
from support.graph import Graph
from support.processors import as_image, picture, pillow
from support.sparse import shapes_of, zero_file
from support.switch import stock_loaders, switched_on
from support.tiny_qwen_vae import encoded, tiny_qwen_vae

WIDTH, HEIGHT = 80, 48
HINT, OTHER_SIZE, SOURCE = picture(WIDTH, HEIGHT), picture(100, 90), picture(WIDTH, HEIGHT)[::-1]
MASK = np.pad(np.ones((20, 35), np.float32), ((10, 18), (30, 15)))


def fed(graph, images):
    """A node's inputs for these arrays."""
    return {
        name: graph.feed(each[None], "MASK") if name == "mask" else graph.feed(as_image(each), "IMAGE")
        for name, each in images.items()
    }


def steer(graph, model, vae, node_type, name, strength, images, loader="QwenBridgeControlNetLoader", **more):
    patch = graph.add(loader, name=f"{name}.safetensors")[0]
    inputs = {"model": model, "model_patch": patch, "vae": vae, "strength": strength}
    return graph.add(node_type, **inputs, **fed(graph, images), **more)[0]


def drawn(server, files, engine, *applied, size=(WIDTH, HEIGHT, 1), lora=None, **sampling):
    """The latents with and without these nodes."""
    graph = Graph(server)
    loader = graph.add("QwenBridgeLoader", **files.loader_inputs(engine))
    prompts = encode(graph, graph.add("QwenBridgeLoader", **files.loader_inputs())[1], "a cat", "blurry and dull")
    model = plain = graph.add("QwenBridgeLora", model=loader[0], lora_name=lora, strength=1.0)[0] if lora else loader[0]
    for each in applied:
        model = steer(graph, model, loader[2], *each)
    paths = [graph.save(ksample(graph, each, prompts, empty(graph, *size), **sampling)[0]) for each in (model, plain)]
    graph.run()
    return list(map(np.load, paths))


INPAINT = {"inpaint_image": SOURCE, "mask": MASK}
FUN, DIFFSYNTH = "ZImageFunControlnet", "QwenImageDiffsynthControlnet"


@pytest.mark.parametrize(
    ("applied", "options"),
    [
        pytest.param([(DIFFSYNTH, "z_6", 1.0, {"image": HINT})], {}, id="6 blocks"),
        pytest.param([(FUN, "z_15", 0.6, {"image": HINT, **INPAINT})], {}, id="15 blocks, inpainting"),
        pytest.param([(FUN, "z_15_empty_refiner", 0.8, {"image": OTHER_SIZE})], {}, id="empty refiner, other size"),
        pytest.param([("QwenBridgeControlNet", "z_3", 1.0, INPAINT)], {}, id="3 blocks, our node, no control image"),
        pytest.param(
            [(FUN, "z_3", -0.5, {"image": OTHER_SIZE, **INPAINT}), (DIFFSYNTH, "z_6", 0.7, {"image": HINT})],
            {"size": (72, 40, 2), "cfg": 3},
            id="two, on an odd batch with cfg",
        ),
        pytest.param([(FUN, "z_3", 0.5, {"image": each}) for each in (HINT, SOURCE)], {"lora": True}, id="twice, LoRA"),
    ],
)
def test_z_images_equals_cores(server, models, steered, applied, options):
    files = steered["z_image"]
    if "lora" in options:
        options = {"lora": loras.write(models, loras.lora(loras.matrices(files.architecture, within="layers.1.")))}
    (actual, plain), (expected, plain_on_torch) = (
        drawn(server, files, engine, *applied, **options) for engine in ("mlx", "torch")
    )
    assert_same_change(actual, expected - plain_on_torch + plain, plain)


@pytest.mark.parametrize(("family", "name"), [("z_image", "z_15"), ("qwen_image_21", "qwen")])
def test_strength_0_is_no_controlnet(server, steered, family, name):
    np.testing.assert_array_equal(*drawn(server, steered[family], "mlx", ("QwenBridgeControlNet", name, 0.0, INPAINT)))


def mfluxs_classes():
    from mflux.models.qwen21.model.qwen21_transformer.qwen21_layout import QwenImage21Layout
    from mflux.models.qwen21.variants.controlnet.qwen_image21_controlnet_transformer import QwenImage21ControlNet
    from mflux.models.qwen21.variants.controlnet.qwen_image_21_controlnet import QwenImage21Controlnet

    return QwenImage21Layout, QwenImage21ControlNet, QwenImage21Controlnet


def mfluxs_config(width, depth):
    return {"num_attention_heads": width // 128, "attention_head_dim": 128, "mlp_ratio": 3, "num_layers": depth}


def by_mflux(architecture, text, images, strength):
    """One Euler step from pure noise, with mflux's preparation of the images around diffusers' VAE."""
    from bench.peer_mflux import MAPPINGS, set_precision, transformer

    layout_class, controlnet_class, pipeline_class = mfluxs_classes()
    set_precision("float32")
    theirs = oracles.diffusers_qwen_image_21(architecture, tiny.weights(architecture))
    base = mlx_saves.filled(transformer(architecture), theirs, MAPPINGS["qwen_image_21"].get_transformer_mapping())
    tensors = control.as_released(control.CONTROLS["qwen"], control.weights("qwen"))
    branch = controlnet_class(mfluxs_config(128, architecture.depth))
    branch.load_weights(list(mlx_saves.arrays(tensors).items()))

    def normalised(pixels):
        latent = encoded(tiny_qwen_vae(), np.array(pixels.transpose(0, 2, 3, 1))).movedim(-1, 1)
        return mx.array(QwenImage21Latent().process_in(latent).numpy())[:, :, None]

    pipeline = SimpleNamespace(vae=SimpleNamespace(encode=normalised))
    pipeline._encode = lambda *given, **named: pipeline_class._encode(pipeline, *given, **named)
    hint, source = (pillow(images[name]) if name in images else None for name in ("image", "inpaint_image"))
    mask = Image.fromarray((255 * images["mask"]).astype(np.uint8)) if "mask" in images else None
    context = pipeline_class._control_context(pipeline, hint, source, mask, WIDTH, 64)
    noise = comfy.sample.prepare_noise(torch.zeros(1, 64, 4, WIDTH // 16), 1)
    layout = layout_class.create(mx.zeros(text.shape[1], mx.bool_), [(1, *noise.shape[2:])], base.axes)
    velocity = branch(
        base, mx.array(noise.flatten(2).mT.numpy()), mx.array(text), mx.ones(1), layout, context, strength
    )
    return QwenImage21Latent().process_out(noise - torch.tensor(np.array(velocity)).mT.reshape(noise.shape))


@mlx_saves.needs_mflux
@pytest.mark.parametrize(
    "images",
    [{"image": picture(WIDTH, 64)}, {"image": OTHER_SIZE, **INPAINT}, INPAINT],
    ids=["control", "both", "inpainting"],
)
def test_qwen_image_21s_equals_mfluxs(server, steered, images):
    files, graph = steered["qwen_image_21"], Graph(server)
    text = graph.result(encode(graph, graph.add("QwenBridgeLoader", **files.loader_inputs())[1])[0])
    applied = ("QwenBridgeControlNet", "qwen", 0.8, images)
    actual, plain = drawn(server, files, "mlx", applied, size=(WIDTH, 64, 1), steps=1)
    expected, plain_by_mflux = (by_mflux(files.architecture, text, images, each).numpy() for each in (0.8, 0.0))
    assert_same_change(actual, expected - plain_by_mflux + plain, plain)


@pytest.mark.parametrize(("family", "name"), [("z_image", "z_15"), ("qwen_image_21", "qwen")])
def test_the_switch_moves_the_stock_nodes(server, steered, family, name):
    files, graph, images = steered[family], Graph(server), {"image": HINT, **INPAINT}
    model, clip, vae = stock_loaders(graph, files)
    controlled = steer(graph, model[0], vae[0], FUN, name, 0.9, images, loader="ModelPatchLoader")
    prompts = encode(graph, clip[0], "a cat", "blurry and dull")
    with switched_on(server):
        actual = graph.result(ksample(graph, controlled, prompts, empty(graph, WIDTH, HEIGHT))[0])
    np.testing.assert_array_equal(actual, drawn(server, files, "mlx", ("QwenBridgeControlNet", name, 0.9, images))[0])


@pytest.mark.parametrize(
    ("family", "applied", "message"),
    [
        ("z_image", (FUN, "z_15", 1.0, {}), "has no image to follow. Connect image, or inpaint_image and mask"),
        ("z_image", (FUN, "z_6", 1.0, INPAINT), r"has no image to follow. Connect image\."),
        ("qwen_image_21", ("QwenBridgeControlNet", "qwen", 1.0, {}), "has no image to follow"),
        ("qwen_image_21", (FUN, "qwen", 1.0, {"image": HINT}), "Use QwenBridge ControlNet, which has the same inputs"),
        ("qwen_image_21", (FUN, "z_6", 1.0, {"image": HINT}), "z_6.safetensors is a ControlNet for Z-Image, and the"),
    ],
)
def test_a_mistake_is_named_and_the_server_goes_on(server, steered, family, applied, message):
    with pytest.raises(JobError, match=message):
        drawn(server, steered[family], "mlx", applied)


@pytest.mark.parametrize(
    ("options", "architecture"),
    [
        ({}, ZImageControl()),
        *(
            (
                {"n_control_layers": depth, "additional_in_dim": 17, "refiner_control": True},
                ZImageControl(depth=depth, hint_channels=33, adds_to_refiner=True),
            )
            for depth in (3, 15)
        ),
    ],
)
def test_cores_real_size_layouts_are_found(tmp_path, options, architecture):
    shapes = shapes_of(ZImage_Control(device="meta", operations=comfy.ops.disable_weight_init, **options))
    checkpoint = open_checkpoint(zero_file(shapes, tmp_path / "control.safetensors"))
    assert (checkpoint.architecture, len(checkpoint.tensors), checkpoint.unused) == (architecture, len(shapes), ())


@mlx_saves.needs_mflux
def test_mfluxs_real_size_layout_is_found(tmp_path):
    weights = tree_flatten(mfluxs_classes()[1](mfluxs_config(4096, 32)).parameters())
    checkpoint = open_checkpoint(zero_file({name: each.shape for name, each in weights}, tmp_path / "a.safetensors"))
    assert (checkpoint.architecture, checkpoint.unused) == (QwenImage21Control(), ())
