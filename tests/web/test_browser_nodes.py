"""What the pack's nodes show in a real browser, in both renderers."""

import json
import re
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from comfy_server import JobError
from PIL import Image
from playwright.sync_api import TimeoutError as PageTimeout
from playwright.sync_api import expect
from templates import definitions
from templates.canvas import SIZES, Node, Workflow, canvas_format

from qwenbridge import PromptTokenizer
from support import tiny
from support.browser import PATIENCE_MS, RENDERERS, open_canvas

MARKUP = '<img src=x onerror="window.ran=1"><b>**bold**</b> <think> &amp; {red|blue} (fox:1.3) 👨‍👩‍👧 /* so */'
each_renderer = pytest.mark.parametrize("renderer", RENDERERS)

# The contrast between an element's text and what the theme puts behind it, from 0 to 1.
CONTRAST = """element => {
    const pen = document.createElement("canvas").getContext("2d");
    const lightness = colour => {
        pen.fillStyle = colour;
        pen.fillRect(0, 0, 1, 1);
        return pen.getImageData(0, 0, 1, 1).data[1] / 255;
    };
    return Math.abs(lightness(getComputedStyle(element).color) - lightness(LiteGraph.NODE_DEFAULT_BGCOLOR));
}"""
IS_WHOLLY_IN_VIEW = """element => {
    const frame = element.closest(".qwenbridge-panel");
    return frame.clientHeight > 0 && frame.scrollHeight <= frame.clientHeight + 1;
}"""
PANEL_LINES = """type => {
    const panel = app.graph.findNodesByType(type)[0]?.widgets?.find(widget => widget.name == "qwenbridge_panel");
    return [...panel?.element.querySelectorAll("p") ?? []].map(line => line.textContent);
}"""


@pytest.fixture(scope="module")
def canvas(server, files):
    Image.new("RGB", (96, 64), "teal").save(server.base / "input" / "canvas.png")
    with open_canvas(server) as opened:
        yield opened
        assert opened.script_errors == []


@pytest.fixture
def new_tab(canvas, server, tmp_path):
    """Drop the nodes, by default the inspector's workflow, under a name that no tab has yet."""
    schemas = server.get("/object_info")

    def drop(*nodes):
        columns = [[node] for node in nodes] or definitions.inspect().columns
        workflow = Workflow("Test", uuid.uuid4().hex[:6], "", "", columns)
        path = tmp_path / f"{workflow.name}.json"
        path.write_text(json.dumps(canvas_format(workflow, schemas)))
        canvas.drop(path)
        return path

    return drop


@contextmanager
def held_queue(canvas):
    """Jobs that are queued in the block start after it."""
    with tempfile.NamedTemporaryFile(dir=canvas.server.base / "input") as gate:
        canvas.server.submit({"1": {"class_type": "ProbeWait", "inputs": {"name": gate.name}}})
        yield


@contextmanager
def held_sampler(canvas):
    """In the block, a sampler after ProbeHold starts and does not end."""
    with (canvas.server.base / "input" / "hold").open("w") as gate:
        try:
            yield
        finally:
            Path(gate.name).unlink()


def demo_nodes(*, after_loader=None, writer=None):
    """The demo at one step. Its model passes through `after_loader`, and `writer` gives its prompt."""
    loader = Node("QwenBridgeLoader")
    between = [after_loader(loader[0])] if after_loader else []
    model = Node("ProbeHold", model=[loader, *between][-1][0], name="hold")
    text = Node("QwenBridgeEncode", clip=loader[1], prompt=writer[0] if writer else "a red circle on blue")
    size = Node("EmptyLatentImage", width=64, height=64)
    sampler = Node(
        "QwenBridgeSampler", model=model[0], positive=text[0], negative=text[1], latent_image=size[0], steps=1
    )
    picture = Node("VAEDecode", samples=sampler[0], vae=loader[2])
    return loader, *between, model, text, size, sampler, picture, Node("SaveImage", images=picture[0])


def enhancer_nodes(files, family="z_image", **inputs):
    encoder = {"text_encoder_name": files[family].text_encoder_name, "family": family}
    clip = Node("QwenBridgeTextEncoderLoader", **encoder, engine="mlx", precision="float32")
    inputs = {"prompt": uuid.uuid4().hex, "instructions": "Say.", "max_tokens": 12, "temperature": 2} | inputs
    return clip, Node("QwenBridgeEnhance", inputs, clip=clip[0])


def panel_of(canvas, node_type):
    """What a node's panel says, line by line, whether or not the node is in view."""
    return canvas.page.evaluate(f"({PANEL_LINES})('{node_type}')")


def expect_panel(canvas, node_type, pattern):
    script = f"([type, pattern]) => new RegExp(pattern, 's').test(({PANEL_LINES})(type).join('\\n'))"
    try:
        canvas.page.wait_for_function(script, arg=[node_type, pattern], timeout=PATIENCE_MS / 4)
    except PageTimeout:
        pytest.fail(f"{node_type} shows {panel_of(canvas, node_type)}, not {pattern}.")


def type_prompt(canvas, text):
    canvas.page.locator("textarea:visible:not([readonly])").first.fill(text)


def expect_pieces(canvas, text):
    """The pieces of the user's prompt spell `text`, and all the pieces' tooltips give the model's ids."""
    expect(canvas.shown(".qwenbridge-pieces")).to_contain_text(text)
    assert "".join(canvas.shown(".qwenbridge-piece.qwenbridge-prompt").all_text_contents()) == text
    tooltips = canvas.shown(".qwenbridge-piece").evaluate_all("pieces => pieces.map(piece => piece.title).join()")
    assert tuple(map(int, re.findall(r"\d+", tooltips))) == PromptTokenizer("z_image").encode(text).ids


@each_renderer
def test_the_inspector_shows_what_was_typed_as_text_and_keeps_showing_it(canvas, new_tab, renderer):
    page, typed = canvas.page, f"{MARKUP} {renderer}"
    canvas.look(renderer)
    new_tab()
    expect(canvas.shown("p")).to_have_text("Run to see the tokens.")
    type_prompt(canvas, typed)
    canvas.run()
    expect_pieces(canvas, typed)
    expect(canvas.shown(".qwenbridge-piece").filter(has_text="👩")).to_have_text(" 👨‍👩‍👧")
    habits = ["(fox:1.3) is read", "{red|blue} is read", "<think> is"]
    expect(canvas.shown(".qwenbridge-report .qwenbridge-warning")).to_contain_text(habits)
    expect(canvas.shown(".qwenbridge-legend span").first).to_have_text("template 8")
    assert canvas.shown("img").count() == 0
    assert not page.evaluate("window.ran")
    for theme in ("light", "dark"):
        canvas.look(renderer, theme)
        canvas.settle()
        assert canvas.shown(".qwenbridge-piece").first.evaluate(CONTRAST) > 0.5, theme

    # A fresh tab has nothing to show until it runs, and then every node comes from the cache.
    new_tab()
    expect(canvas.shown("p")).to_have_text("Run to see the tokens.")
    type_prompt(canvas, typed)
    job = canvas.start()
    canvas.server.wait(job)
    events = dict(canvas.server.get(f"/history/{job}")[job]["status"]["messages"])
    assert len(events["execution_cached"]["nodes"]) == 3
    expect_pieces(canvas, typed)
    expect(canvas.shown(".qwenbridge-notice")).to_contain_text("Z-Image:")

    for tab in (0, -1):
        canvas.switch_tab(tab)
    expect_pieces(canvas, typed)
    expect(canvas.shown(".qwenbridge-notice")).to_contain_text("Z-Image:")
    saved = {node["type"]: node.get("widgets_values") for node in page.evaluate("app.graph.serialize().nodes")}
    assert (saved["QwenBridgeEncode"], saved["QwenBridgeInspect"]) == ([typed, "", "keep", False], [])


@each_renderer
def test_an_error_is_readable_on_the_node_until_it_is_mended(canvas, new_tab, renderer):
    canvas.look(renderer)
    new_tab()
    sizes = [box for name, box in canvas.boxes() if name == "QwenBridgeInspect"]
    canvas.set(prompt="fox " * 600 + "<i>the end</i>", overflow="error")
    canvas.start()
    expect(canvas.shown(".qwenbridge-error")).to_contain_text("512")
    canvas.settle()
    assert canvas.shown(".qwenbridge-error").evaluate(IS_WHOLLY_IN_VIEW)
    message = canvas.shown(".qwenbridge-error").inner_text()
    expect(canvas.page.get_by_text(message).locator("visible=true")).to_have_count(1)

    canvas.set(overflow="trim")
    canvas.run()
    expect(canvas.shown(".qwenbridge-trimmed")).to_contain_text("fox <i>the end</i>")
    expect(canvas.shown("header")).to_contain_text("512 of 512")
    expect(canvas.page.get_by_text(message)).to_have_count(0)
    canvas.settle()
    assert [box for name, box in canvas.boxes() if name == "QwenBridgeInspect"] == sizes, "Long text must scroll."


@each_renderer
def test_a_stock_node_shows_the_packs_notices_and_errors_while_they_hold(canvas, new_tab, renderer):
    loader, clip = Node("QwenBridgeLoader"), Node("QwenBridgeTokenizer", family="z_image")
    text = Node("CLIPTextEncode", clip=clip[0], text=f"{renderer} " + "fox " * 600)
    size = Node("EmptyLatentImage", width=64, height=64)
    sampler = Node("KSampler", model=loader[0], positive=text[0], negative=text[0], latent_image=size[0], steps=1)
    canvas.look(renderer)
    new_tab(loader, clip, text, size, sampler, Node("PreviewAny", source=sampler[0]))
    canvas.start()
    too_long, error = canvas.shown("p").filter(has_text="the 512"), canvas.shown(".qwenbridge-error")
    expect(error).to_contain_text("tokenized for Z-Image")
    expect(too_long).to_have_count(1)
    for tab in (0, -1):
        canvas.switch_tab(tab)
    expect(error).to_contain_text("tokenized for Z-Image")

    canvas.set(family="hidream_o1", text="a red circle on blue")
    canvas.run()
    expect(too_long.or_(error)).to_have_count(0)


def test_a_job_shows_only_in_the_tab_that_queued_it(canvas, new_tab):
    canvas.look("classic")
    new_tab()
    type_prompt(canvas, "this tab")
    canvas.run()
    new_tab(*(node for column in definitions.demo().columns for node in column))
    with held_queue(canvas):
        job = canvas.start()
        canvas.switch_tab(-2)
    canvas.server.wait(job)
    canvas.page.wait_for_function("!app.runningNodeId")
    expect_pieces(canvas, "this tab")
    expect(canvas.shown(".qwenbridge-notice")).to_have_text(re.compile("Z-Image:"))
    canvas.switch_tab(-1)
    expect(canvas.shown(".qwenbridge-notice").filter(has_text="Recipe:")).to_have_count(1)


def test_two_tabs_of_one_workflow_keep_their_jobs_apart_across_a_reload(canvas, new_tab):
    canvas.look("classic")
    path = new_tab()
    copy = path.rename(path.with_stem(f"{path.stem} again"))  # it has the same id, as a picture's workflow has
    with held_queue(canvas):
        type_prompt(canvas, "the first tab")
        canvas.start()
        canvas.wait_for_draft()
        canvas.drop(copy)
        type_prompt(canvas, "the second tab")
        job = canvas.start()
        canvas.wait_for_draft()
        new_tab()
        canvas.reload()
        expect(canvas.shown("p")).to_have_text("Run to see the tokens.")
    canvas.server.wait(job)
    canvas.settle()
    expect(canvas.shown("p")).to_have_text("Run to see the tokens.")
    for tab, text in ((-3, "the first tab"), (-2, "the second tab")):
        canvas.switch_tab(tab)
        expect_pieces(canvas, text)


def test_a_job_that_fails_while_the_page_is_away_shows_its_error_afterwards(canvas, new_tab):
    canvas.look("classic")
    new_tab()
    canvas.set(prompt="away " * 600, overflow="error")
    with held_queue(canvas):
        job = canvas.start()
        canvas.wait_for_draft()
        canvas.switch_tab(0)
        canvas.page.goto("about:blank")
    with pytest.raises(JobError):
        canvas.server.wait(job)
    canvas.reload()
    canvas.switch_tab(-1)
    expect_panel(canvas, "QwenBridgeEncode", "more than the 512")
    expect_panel(canvas, "QwenBridgeInspect", "^Stopped.$")


def test_a_running_job_shows_its_samplers_notices_and_its_cached_nodes_and_no_old_error(canvas, files, new_tab):
    canvas.look("classic")
    new_tab(*demo_nodes())
    canvas.run()
    expect_panel(canvas, "QwenBridgeSampler", "Recipe:")
    loaded = panel_of(canvas, "QwenBridgeLoader")
    assert "Engine:" in "".join(loaded)

    def expect_a_truthful_run():
        with held_sampler(canvas):
            canvas.set(seed=uuid.uuid4().int % 2**32)
            job = canvas.start()
            expect_panel(canvas, "QwenBridgeSampler", "Recipe:")
            expect_panel(canvas, "QwenBridgeSampler", "Engine:")
            expect_panel(canvas, "QwenBridgeLoader", "Engine:")
            assert panel_of(canvas, "QwenBridgeLoader") == loaded
        canvas.server.wait(job)
        assert "1" in dict(canvas.server.get(f"/history/{job}")[job]["status"]["messages"])["execution_cached"]["nodes"]

    new_tab(*demo_nodes())
    expect_a_truthful_run()
    settings = canvas.prompt()["1"]["inputs"]
    canvas.set(model_name=files["z_image"].model_name, text_encoder_name=files["z_image"].vae_name)
    canvas.start()
    expect(canvas.shown(".qwenbridge-error")).to_have_count(1)
    canvas.set(**settings)
    expect_a_truthful_run()


def test_a_bypassed_node_shows_nothing(canvas, models, new_tab):
    not_a_lora = tiny.save({"weight": torch.zeros(1)}, models / "loras" / "not_a_lora.safetensors")
    canvas.page.evaluate("app.refreshComboInNodes()")
    canvas.look("classic")
    new_tab(*demo_nodes(after_loader=lambda model: Node("QwenBridgeLora", model=model, lora_name=not_a_lora.name)))
    canvas.start()
    expect_panel(canvas, "QwenBridgeLora", "not_a_lora")
    canvas.page.evaluate("app.canvas.select(app.graph.findNodesByType('QwenBridgeLora')[0])")
    canvas.page.locator("#graph-canvas").press("Control+b")
    expect_panel(canvas, "QwenBridgeLora", "^$")
    canvas.run()
    expect_panel(canvas, "QwenBridgeSampler", "Recipe:")
    canvas.page.locator("#graph-canvas").press("Control+b")
    canvas.settle()
    assert panel_of(canvas, "QwenBridgeLora") == []


def test_the_inspector_marks_the_trained_length_and_shows_no_old_tokens(canvas, new_tab):
    canvas.look("classic")
    new_tab()
    canvas.set(prompt="fox " * 600, overflow="keep")
    canvas.run()
    expect(canvas.shown(".qwenbridge-limit")).to_have_text("The 512 trained tokens end here.")
    assert canvas.shown(".qwenbridge-piece:not(.qwenbridge-limit ~ *)").count() == 512
    canvas.set(overflow="error")
    canvas.start()
    expect_panel(canvas, "QwenBridgeInspect", "^Stopped.$")

    # New nodes, with the ids and types of the old.
    types = canvas.page.evaluate("app.graph.nodes.map(node => node.type)")
    canvas.page.once("dialog", lambda dialog: dialog.accept())
    canvas.page.evaluate("app.extensionManager.command.execute('Comfy.ClearWorkflow')")
    canvas.page.evaluate("types => types.forEach(type => app.graph.add(LiteGraph.createNode(type)))", types)
    canvas.page.mouse.click(300, 880)
    for tab in (0, -1):
        canvas.switch_tab(tab)
    assert canvas.prompt()["2"]["class_type"] == "QwenBridgeEncode"
    assert (panel_of(canvas, "QwenBridgeEncode"), panel_of(canvas, "QwenBridgeInspect")) == (
        [],
        ["Run to see the tokens."],
    )


def test_a_newly_added_inspector_has_room_for_tokens(canvas):
    assert canvas.page.evaluate("[...LiteGraph.createNode('QwenBridgeInspect').size]") == [*SIZES["QwenBridgeInspect"]]


def test_the_inspector_tells_images_from_text_inside_a_subgraph_too(canvas, new_tab):
    clip, picture = Node("QwenBridgeTokenizer", family="hidream_o1"), Node("LoadImage", image="canvas.png")
    images = Node("QwenBridgeImages", {"images.image_1": picture[0]}, clip=clip[0], width=128, height=128)
    text = Node("QwenBridgeEncode", clip=clip[0], prompt="at night", references=images[0])
    canvas.look("classic")
    new_tab(clip, picture, images, text, Node("QwenBridgeInspect", conditioning=text[0]))
    canvas.page.evaluate("""() => {
        const {subgraph, node} = app.graph.convertToSubgraph(new Set(app.graph.findNodesByType("QwenBridgeInspect")));
        app.canvas.openSubgraph(subgraph, node);
    }""")
    canvas.run()
    expect(canvas.shown(".qwenbridge-piece.qwenbridge-image")).to_have_text(re.compile(r"image: \d+ tokens"))
    colours = "keys => keys.map(key => getComputedStyle(key).backgroundColor)"
    assert len(set(canvas.shown(".qwenbridge-legend span").evaluate_all(colours))) == 3


@each_renderer
def test_the_enhancers_text_grows_on_the_node(canvas, files, new_tab, renderer):
    clip, writer = enhancer_nodes(files, prompt=renderer)
    canvas.look(renderer)
    new_tab(clip, writer, Node("PreviewAny", source=writer[0]))
    canvas.shown(".qwenbridge-content").evaluate("""content => {
        window.seen = new Set();
        const note = () => seen.add(content.querySelector(".qwenbridge-generated")?.textContent);
        new MutationObserver(note).observe(content, {childList: true});
    }""")
    (reply,) = canvas.run()["2"]["qwenbridge_stream"]
    expect(canvas.shown("button").first).to_be_visible()
    expect(canvas.shown(".qwenbridge-content:has(.qwenbridge-reply) > :first-child")).to_have_class(
        "qwenbridge-warning"
    )
    assert canvas.shown(".qwenbridge-generated").text_content() == reply["prompt"]
    assert len([text for text in canvas.page.evaluate("[...seen]") if text and text in reply["prompt"]]) > 4


def test_a_picture_carries_its_enhanced_prompt_and_is_made_again_without_a_chat_model(canvas, files, new_tab):
    def run():
        outputs = canvas.run()
        path = canvas.server.saved_file(next(each for each in outputs.values() if "images" in each)["images"][0])
        return outputs, path

    def expect_text(text):
        expect(canvas.shown(".qwenbridge-generated")).to_have_js_property("textContent", text)

    page, (clip, writer) = canvas.page, enhancer_nodes(files)
    canvas.look("classic")
    new_tab(clip, writer, *demo_nodes(writer=writer))
    text = run()[0]["2"]["qwenbridge_stream"][0]["prompt"]
    expect_text(text)
    assert page.evaluate("app.graph.serialize().extra.qwenbridge_replies[2][0].prompt") == text
    new_tab(clip, writer, *demo_nodes(writer=writer))
    canvas.set(seed=0, steps=2)
    _, picture = run()  # the enhancer comes from the cache

    canvas.drop_on_blank(picture)
    canvas.reload()
    expect_text(text)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    canvas.shown("button").get_by_text("Copy").click()
    expect(canvas.shown("button").first).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == text

    canvas.shown("button").get_by_text("Keep").click()
    canvas.set(llm_name="only on the other machine")
    page.evaluate("app.graph.remove(app.graph.getNodeById(1))")
    _, again = run()
    assert again != picture and Image.open(again).tobytes() == Image.open(picture).tobytes()
    page.get_by_placeholder("kept_prompt").fill("a green square on white")
    run()
    expect_text("a green square on white")
    canvas.shown("button").get_by_text("Stop keeping").click()
    assert canvas.prompt()["2"]["inputs"]["kept_prompt"] == ""
    with canvas.loading():
        page.locator("#graph-canvas").press("Control+z")
    expect_panel(canvas, "QwenBridgeEnhance", "^kept_prompt goes on")

    canvas.drop(picture)  # ComfyUI opens it in the tab that it already has
    expect_text(text)
    assert panel_of(canvas, "QwenBridgeSampler") == []


def test_an_unused_llm_name_is_said_first_and_cancel_leaves_the_text_to_keep(canvas, files, models, new_tab):
    (models / "LLM" / "unused").mkdir(parents=True)
    (models / "LLM" / "unused" / "config.json").write_text("{}")
    canvas.page.evaluate("app.refreshComboInNodes()")
    # This encoder has a head of its own, so its words do not fall into a loop, which would end the reply.
    clip, writer = enhancer_nodes(files, "qwen_image_21", prompt="a cat", llm_name="unused", max_tokens=8000)
    canvas.look("Nodes 2.0")
    new_tab(clip, writer, Node("PreviewAny", source=writer[0]))
    job = canvas.start()
    expect_panel(canvas, "QwenBridgeEnhance", "^llm_name is not used[^\\n]*\\n.{600}")
    expect(canvas.shown(".qwenbridge-warning")).to_be_in_viewport()
    canvas.server.post("/interrupt", {"prompt_id": job})
    expect(canvas.shown(".qwenbridge-buttons")).to_contain_text("Stopped before the end.")
    canvas.shown("button").get_by_text("Keep").click()
    partial = canvas.shown(".qwenbridge-generated").text_content()
    assert len(partial) >= 600 and canvas.prompt()["2"]["inputs"]["kept_prompt"] == partial


def test_a_nodes_help_page_opens_from_the_canvas(canvas, new_tab):
    canvas.look("classic")
    new_tab()
    canvas.click_title("QwenBridgeInspect")
    canvas.page.get_by_test_id("info-button").click()
    expect(canvas.page.get_by_test_id("properties-panel")).to_contain_text("Other stock encoders keep no tokens")


def test_the_checks_table_shows_with_its_verdict_and_can_be_copied(canvas, files):
    page = canvas.page
    canvas.look("classic")
    with canvas.loading():
        page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
    page.evaluate("""() => {
        const node = app.graph.add(LiteGraph.createNode("QwenBridgeCheck"));
        app.canvas.centerOnNode(node);
    }""")
    canvas.set(model_name=files["qwen_image_21"].vae_name)
    ((table,),) = (output["qwenbridge_table"] for output in canvas.run().values())
    expect(canvas.shown(".qwenbridge-verdict")).to_contain_text("All 2 passed")
    expect(canvas.shown(".qwenbridge-table")).to_have_js_property("textContent", table)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    canvas.shown("button").click()
    expect(canvas.shown("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == table
