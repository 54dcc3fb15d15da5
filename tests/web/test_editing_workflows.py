"""What the editing workflows make of a user's file, from Load Image to Save Image on a real server."""

import numpy as np
import pytest
from PIL import Image
from templates.canvas import api_format
from templates.definitions import WORKFLOWS

from qwenbridge import FAMILIES
from support import loras, tiny
from support.processors import picture

QUICK = {"width": 64, "height": 64, "steps": 1, "megapixels": 0.01}
WHITE, BLACK = [255, 255, 255], [0, 0, 0]


def each(*tasks):
    chosen = [workflow for workflow in WORKFLOWS if workflow.task in tasks]
    return pytest.mark.parametrize("workflow", chosen, ids=lambda workflow: workflow.name)


@pytest.fixture(scope="module")
def run(server, models, files):
    """Runs a workflow on tiny files. Gives the text and the pictures that each type of node shows."""
    lightning = loras.write(models, loras.lora(loras.matrices(tiny.QWEN_IMAGE, within="attn")))
    schemas = server.get("/object_info")

    def run(workflow, pixels, **changes):
        (family,) = (family.name for family in FAMILIES.values() if family.title == workflow.model)
        name = f"{workflow.name} {pixels.shape}.png"
        Image.fromarray(pixels).save(server.base / "input" / name)
        values = files[family].loader_inputs("mlx" if FAMILIES[family].hand_over else "torch") | QUICK | changes
        values["lora_name"] = lightning
        nodes = api_format(workflow, schemas)
        for node in nodes.values():
            own = {"image": name} if node["class_type"] == "LoadImage" else values
            node["inputs"] |= {key: value for key, value in own.items() if key in node["inputs"]}
        return {
            nodes[number]["class_type"]: (
                "\n".join(output.get("text", ())),
                [
                    np.array(Image.open(server.saved_file(file)))
                    for file in output.get("images") or output.get("qwenbridge_pictures", ())
                ],
            )
            for number, output in server.run(nodes).items()
        }

    return run


@each("inpaint")
def test_inpainting_keeps_the_size_and_every_unmasked_pixel(run, workflow):
    original, masked = picture(150, 101), np.zeros((101, 150), bool)
    masked[40:, 90:] = True
    _, (saved,) = run(workflow, np.dstack([original, np.uint8(~masked) * 255]))["SaveImage"]
    assert saved.shape == original.shape
    np.testing.assert_array_equal(saved[~masked], original[~masked])
    change = np.abs(saved.astype(int) - original)
    assert 0 < change[40, 110:].mean() < change[70:, 120:].mean() / 8, "The edge is soft."


@each("edit", "references with layout", "remove background")
def test_a_black_logo_on_transparency_does_not_become_black_on_black(run, workflow):
    logo = np.zeros((64, 64, 4), np.uint8)
    logo[16:48, 16:48, 3] = 255
    size = {"width": 128, "height": 128} if "layout" in workflow.task else {}
    shown = run(workflow, logo, resolution=64, **size)
    text, (seen, *_) = shown["QwenBridgeImages"]
    if workflow.model == "Qwen-Image 2.1":
        np.testing.assert_array_equal(seen, logo)
    else:
        assert (seen[8, 8].tolist(), seen[32, 32].tolist()) == (WHITE, BLACK)
    assert ("sees image 1 over white" in text) == (seen.shape[2] == 3)
    _, (saved,) = shown["SaveImage"]
    assert saved.shape[2] == (4 if workflow.task == "remove background" else 3)


def test_a_picture_without_alpha_is_seen_as_it_is(run):
    (workflow,) = (workflow for workflow in WORKFLOWS if workflow.name == "FLUX.2 klein - edit")
    text, (seen,) = run(workflow, picture(96, 80))["QwenBridgeImages"]
    np.testing.assert_array_equal(seen, picture(96, 80))
    assert "transparency" not in text
