"""The workflows in a real browser: those that ship, and those that earlier releases shipped."""

import json
import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from comfy_server import REPOSITORY
from PIL import Image
from playwright.sync_api import expect
from templates.canvas import api_format
from templates.definitions import PICTURE, WORKFLOWS

from qwenbridge import FAMILIES
from support import loras, tiny
from support.browser import RENDERERS, WINDOW, open_canvas
from support.shapes import describe

FOLDER = REPOSITORY / "workflows"
FAMILY_BY_FILE = {
    "hidream": "hidream_o1",
    "z_image": "z_image",
    "flux-2": "flux2_klein",
    "qwen_image_2.1": "qwen_image_21",
    **dict.fromkeys(("qwen_image_2512", "qwen_image_edit"), "qwen_image"),
    "krea2": "krea_2",
    "flux3": "flux3_klein",
}
LORA = "tiny/canvas_{}_lora.safetensors"
CONTROLNETS = {"z_image": "z_6.safetensors", "qwen_image_21": "qwen.safetensors"}
# So little work that a CPU is done at once.
QUICK = {
    "width": 64,
    "height": 64,
    "resolution": 64,
    "megapixels": 0.01,
    "steps": 1,
    "max_tokens": 8,
}


def read(path):
    return json.loads(path.read_text("utf-8"))


@pytest.fixture(scope="module")
def canvas(server, models, files, steered):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 4), dtype=np.uint8)
    Image.fromarray(pixels).save(server.base / "input" / PICTURE)
    for family in ("z_image", "krea_2", "qwen_image"):
        lora = loras.lora(loras.matrices(files[family].architecture, within="s.0.att"))
        tiny.save(lora, models / "loras" / LORA.format(family))
    with open_canvas(server) as opened:
        yield opened
        assert opened.script_errors == []


def run_with_tiny_files(canvas, files, steered):
    """Run what is on the canvas, and check that its last node gave its result."""
    nodes = canvas.prompt()
    model = next((node["inputs"]["model_name"] for node in nodes.values() if "model_name" in node["inputs"]), "")
    for start, family in FAMILY_BY_FILE.items():
        if model.startswith(start):
            engine = "mlx" if FAMILIES[family].hand_over else "torch"
            chosen = (steered if any("ControlNet" in node["class_type"] for node in nodes.values()) else files)[family]
            add_ons = {"lora_name": LORA.format(family), "name": CONTROLNETS.get(family)}
            canvas.set(**chosen.loader_inputs(engine), **QUICK, **add_ons)
    last = max(nodes, key=int)
    result = canvas.run()[last]
    if nodes[last]["class_type"] == "SaveImage":
        assert np.asarray(Image.open(canvas.server.saved_file(result["images"][0]))).std() > 0
    else:
        assert json.loads(result["qwenbridge_report"][0])["entries"]


def assert_tidy(canvas):
    canvas.settle()
    boxes = canvas.boxes()
    for (one, a), (other, b) in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1], f"{one} overlaps {other}"
    for name, (left, top, right, bottom) in boxes:
        assert 0 < left < right < WINDOW["width"], name
        assert 0 < top < bottom < WINDOW["height"], name
    assert not canvas.page.evaluate("app.canvas.low_quality"), "At this zoom the canvas stops drawing text."


def test_templates_lists_every_workflow_and_the_first_is_a_demo_that_runs_untouched(canvas):
    page = canvas.page
    canvas.look("classic")
    page.locator(".templates-tab-button").click()
    page.get_by_role("dialog").get_by_role("button", name="QwenBridge", exact=True).click()
    for workflow in WORKFLOWS:
        card = page.get_by_test_id(f"template-workflow-{workflow.name}")
        card.evaluate("card => card.scrollIntoView()")  # thumbnails load on sight
        expect(card.locator("img").first).to_have_js_property("naturalWidth", 400)
    with canvas.loading():
        page.get_by_test_id(re.compile("^template-workflow-")).first.click()
    expect(page.get_by_text("View details")).to_have_count(0)

    sent = canvas.prompt()
    (saved,) = (canvas.server.saved_file(node["images"][0]) for node in canvas.run().values() if "images" in node)
    assert describe(np.asarray(Image.open(saved)) / 255) == ("red", "circle", "blue")
    expect(canvas.shown("p").filter(has_text="Recipe: hidream_o1_dev")).to_have_count(1)

    # The picture carries its workflow.
    canvas.drop(FOLDER / "QwenBridge - inspect a prompt.json")
    canvas.drop(saved)
    assert canvas.prompt() == sent


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda workflow: workflow.name)
def test_a_dropped_workflow_is_its_definition_runs_and_stays_tidy(canvas, server, files, steered, workflow):
    canvas.look("classic")
    canvas.drop(FOLDER / f"{workflow.name}.json")
    assert canvas.prompt() == api_format(workflow, server.get("/object_info"))
    run_with_tiny_files(canvas, files, steered)
    expect(canvas.shown("p").first).to_be_visible()
    # The Images node shows each of its inputs but the CLIP and the VAE: the pictures and the layout.
    images = (node for node in workflow.ids if node.type == "QwenBridgeImages")
    count = sum(len(node.inputs.keys() - {"clip", "vae", "resolution", "width", "height"}) for node in images)
    for renderer in RENDERERS:
        canvas.look(renderer)
        expect(canvas.page.locator(".lg-node")).to_have_count(len(workflow.ids) + 1 if RENDERERS[renderer] else 0)
        expect(canvas.shown("figure img")).to_have_count(count)
        canvas.shown("figure img").evaluate_all("images => Promise.all(images.map(image => image.decode()))")
        assert_tidy(canvas)


@pytest.mark.parametrize("renderer", RENDERERS)
def test_the_inpaint_note_names_the_mask_editor_as_the_menu_does(canvas, renderer):
    (workflow,) = (each for each in WORKFLOWS if each.name == "Z-Image - inpaint")
    canvas.look(renderer)
    canvas.drop(FOLDER / f"{workflow.name}.json")
    canvas.page.wait_for_function("app.graph.findNodesByType('LoadImage')[0].imgs?.length")
    canvas.click_title("LoadImage", "right")
    item = canvas.page.get_by_text(re.compile("^Open in Mask")).locator("visible=true").first.inner_text()
    canvas.page.mouse.click(300, 880)
    assert f'"{item}"' in workflow.note


@pytest.mark.parametrize("renderer", RENDERERS)
def test_easycache_is_turned_on_as_the_note_says(canvas, server, renderer):
    demo = WORKFLOWS[0]
    canvas.look(renderer)
    canvas.drop(FOLDER / f"{demo.name}.json")
    canvas.click_title("EasyCache")
    canvas.page.keyboard.press("Control+b")
    canvas.settle()
    assert canvas.prompt() == api_format(replace(demo, bypassed=()), server.get("/object_info"))
    assert_tidy(canvas)


def test_missing_models_can_be_downloaded_from_the_canvas(canvas):
    canvas.look("classic")
    canvas.drop(FOLDER / "Qwen-Image 2.1 - edit.json")
    canvas.page.get_by_text("View details").click()
    panel = canvas.page.get_by_test_id("properties-panel")
    expect(panel.get_by_text("Download", exact=True)).to_have_count(3)


def test_the_workflows_of_every_release_still_load_and_run(canvas, server, files, steered, tmp_path):
    schemas = server.get("/object_info")
    # What ships has been loaded and run above. The first is loaded and run regardless, to prove this test.
    loaded = [read(FOLDER / f"{each.name}.json") for each in WORKFLOWS]
    have_run = [api_format(each, schemas) for each in WORKFLOWS]
    frozen = sorted((REPOSITORY / "tests" / "frozen").glob("*/*.workflow.json"))
    assert frozen
    canvas.look("classic")
    for path in frozen:
        if (release := read(path))["canvas"] in loaded and path != frozen[0]:
            continue
        loaded.append(release["canvas"])
        (tmp_path / path.name).write_text(json.dumps(release["canvas"]))
        canvas.drop(tmp_path / path.name)
        now = canvas.prompt()
        assert now.keys() == release["api"].keys(), path
        assert all(node["inputs"].items() <= now[number]["inputs"].items() for number, node in release["api"].items())
        if now not in have_run or path == frozen[0]:
            have_run.append(now)
            run_with_tiny_files(canvas, files, steered)
