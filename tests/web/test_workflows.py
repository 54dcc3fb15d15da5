"""The files in workflows/, the nodes' manual, and the promise to workflows that users have saved."""

import copy
import json
from itertools import combinations, pairwise

import pytest
from comfy_server import REPOSITORY
from PIL import Image
from templates.canvas import Node, Workflow, canvas_format
from templates.definitions import WORKFLOWS, YOUR_LORA
from templates.promise import breaches, promised

from qwenbridge import FAMILIES, demo
from qwenbridge.models import all_recipes
from qwenbridge.sampling.recipes import choose_recipe

FOLDER = REPOSITORY / "workflows"
FROZEN = REPOSITORY / "tests" / "frozen"
each_workflow = pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda workflow: workflow.name)


@pytest.fixture(scope="module")
def schemas(server):
    return server.get("/object_info")


@pytest.fixture(scope="module")
def ours(schemas):
    found = {name: schema for name, schema in schemas.items() if schema["category"] == "QwenBridge"}
    assert len(found) >= 10
    return found


def committed(workflow):
    return json.loads((FOLDER / f"{workflow.name}.json").read_text("utf-8"))


def test_the_folder_holds_each_workflow_with_a_square_thumbnail_and_nothing_else():
    expected = {workflow.name + ending for workflow in WORKFLOWS for ending in (".json", ".jpg")}
    assert {path.name for path in FOLDER.glob("[!.]*")} == expected
    assert {Image.open(path).size for path in FOLDER.glob("*.jpg")} == {(400, 400)}


@each_workflow
def test_the_committed_file_is_current(schemas, workflow):
    assert committed(workflow) == canvas_format(workflow, schemas), "Run: python tools/dev.py workflows"


@each_workflow
def test_links_run_rightwards_or_down_a_column(workflow):
    graph = committed(workflow)
    places = {node["id"]: node["pos"] for node in graph["nodes"]}
    assert graph["links"]
    assert all(places[source] < places[target] for _, source, _, target, *_ in graph["links"])


@each_workflow
def test_every_model_file_has_its_download_and_a_link_in_the_note(workflow):
    *nodes, note = committed(workflow)["nodes"]
    for node in nodes:
        files = [value for value in node["widgets_values"] if str(value).endswith(".safetensors")]
        models = node["properties"].get("models", [])
        assert [model["name"] for model in models] == [name for name in files if name != YOUR_LORA]
        assert all(model["url"] in note["widgets_values"][0] for model in models)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_familys_workflows_use_files_that_belong_together_and_need_no_recipe(family):
    tasks = {workflow.task: workflow for workflow in WORKFLOWS if workflow.model == family.title}
    assert "text to image" in tasks
    assert bool(tasks.keys() & {"edit", "style reference"}) == (family.reference_rule is not None)
    for workflow in tasks.values():
        (loader,) = (node.inputs for node in workflow.ids if node.type == "QwenBridgeLoader")
        assert choose_recipe("auto", all_recipes().values(), family, loader["model_name"], {}).family == family
        assert loader.get("vae_name") == family.official_vae
        assert loader.get("text_encoder_name") in ([name for _, name in family.official_encoders] or [None])


def test_the_demos_note_lists_its_words():
    assert all(word in WORKFLOWS[0].note for word in (*demo.COLOURS, *demo.SHAPES))


def test_the_demo_is_listed_first(server):
    ((first, second, *others),) = server.get("/api/workflow_templates").values()
    assert [first, second] == [workflow.name for workflow in WORKFLOWS[:2]]
    assert others == sorted((workflow.name for workflow in WORKFLOWS[2:]), key=str.casefold)


@each_workflow
def test_columns_leave_room_for_the_links_between_them(workflow):
    *nodes, _ = committed(workflow)["nodes"]
    columns = sorted({(node["pos"][0], node["pos"][0] + node["size"][0]) for node in nodes})
    assert min(left - right for (_, right), (left, _) in pairwise(columns)) >= 80


def test_no_two_workflows_share_an_id():
    assert all(committed(one)["id"] != committed(other)["id"] for one, other in combinations(WORKFLOWS, 2))


def test_a_definition_that_has_drifted_from_the_nodes_is_refused(schemas):
    tokenizer = Node("QwenBridgeTokenizer")
    for inputs, message in (({"tokens": 1}, "no input called tokens"), ({"conditioning": tokenizer[0]}, "not CLIP")):
        with pytest.raises(ValueError, match=message):
            canvas_format(Workflow("a", "b", "", "", [[tokenizer], [Node("QwenBridgeInspect", inputs)]]), schemas)


def test_every_node_has_a_description_and_every_socket_and_widget_a_tooltip(ours):
    for name, schema in ours.items():
        inputs = schema["input"]["required"] | schema["input"].get("optional", {})
        assert schema["description"], name
        assert [key for key, (_, options) in inputs.items() if not options.get("tooltip")] == [], name
        assert all(schema["output_tooltips"]), name


def test_every_node_has_a_help_page_and_every_page_a_node(ours):
    pages = {path.stem: path.read_text("utf-8") for path in (REPOSITORY / "web" / "docs").glob("*.md")}
    assert pages.keys() == ours.keys()
    assert [name for name in ours if not pages[name].startswith(f"# {ours[name]['display_name']}\n")] == []


def test_the_nodes_still_take_what_every_release_took(schemas):
    releases = sorted(FROZEN.glob("*/schemas.json"))
    assert releases
    for path in releases:
        assert list(breaches(json.loads(path.read_text("utf-8")), promised(schemas))) == [], path.parent.name


def _added(required):
    return {"name": "more", "type": "INT", "required": required}


@pytest.mark.parametrize(
    ("change", "breach"),
    [
        (lambda inputs, outputs: inputs.pop(), "denoise no longer"),
        (lambda inputs, outputs: inputs.reverse(), "another order"),
        (lambda inputs, outputs: inputs.insert(0, _added(required=False)), "another order"),
        (lambda inputs, outputs: inputs.append(_added(required=True)), "must be optional"),
        (lambda inputs, outputs: inputs[4].pop("control_after_generate"), "another order"),
        (lambda inputs, outputs: inputs[5]["options"].pop(), "recipe no longer"),
        (lambda inputs, outputs: inputs[6].update(max=10), "steps no longer"),
        (lambda inputs, outputs: outputs.insert(0, "INT"), "other outputs"),
        (lambda inputs, outputs: (inputs.append(_added(required=False)), outputs.append("INT")), None),
    ],
)
def test_what_breaks_a_saved_workflow_is_found(schemas, change, breach):
    frozen = promised(schemas)
    later = copy.deepcopy(frozen)
    change(**later["QwenBridgeSampler"])
    found = " ".join(breaches(frozen, later))
    assert breach in found if breach else not found
