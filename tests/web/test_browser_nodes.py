"""What the pack's nodes show in a real browser, in both renderers."""

import json
import re
import tempfile
import uuid

import pytest
from PIL import Image
from playwright.sync_api import expect
from templates import definitions
from templates.canvas import SIZES, Node, Workflow, canvas_format

from qwenbridge import PromptTokenizer
from support.browser import RENDERERS, open_canvas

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

    return drop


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
    expect(canvas.shown(".qwenbridge-note")).to_contain_text(["(fox:1.3) is read", "{red|blue} is read", "<think> is"])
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
    too_long, error = canvas.shown(".qwenbridge-notice").filter(has_text="the 512"), canvas.shown(".qwenbridge-error")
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
    with tempfile.NamedTemporaryFile(dir=canvas.server.base / "input") as gate:
        canvas.server.submit({"1": {"class_type": "ProbeWait", "inputs": {"name": gate.name}}})
        job = canvas.start()
        canvas.switch_tab(-2)
    canvas.server.wait(job)
    canvas.page.wait_for_function("!app.runningNodeId")
    expect_pieces(canvas, "this tab")
    expect(canvas.shown(".qwenbridge-notice")).to_have_text(re.compile("Z-Image:"))
    canvas.switch_tab(-1)
    expect(canvas.shown(".qwenbridge-notice").filter(has_text="Recipe:")).to_have_count(1)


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
    encoder = files["z_image"].text_encoder_name
    clip = Node("QwenBridgeTextEncoderLoader", text_encoder_name=encoder, engine="mlx", precision="float32")
    writer = Node("QwenBridgeEnhance", clip=clip[0], prompt=renderer, instructions="Say.", max_tokens=12, temperature=2)
    canvas.look(renderer)
    new_tab(clip, writer, Node("PreviewAny", source=writer[0]))
    canvas.shown(".qwenbridge-content").evaluate("""content => {
        window.seen = new Set();
        const note = () => seen.add(content.querySelector(".qwenbridge-generated")?.textContent);
        new MutationObserver(note).observe(content, {childList: true});
    }""")
    (reply,) = canvas.run()["2"]["qwenbridge_stream"]
    expect(canvas.shown(".qwenbridge-reply + .qwenbridge-notice").first).to_be_visible()
    assert canvas.shown(".qwenbridge-generated").text_content() == reply["prompt"]
    assert len([text for text in canvas.page.evaluate("[...seen]") if text and text in reply["prompt"]]) > 4


def test_a_nodes_help_page_opens_from_the_canvas(canvas, new_tab):
    canvas.look("classic")
    new_tab()
    (left, top, *_) = dict(canvas.boxes())["QwenBridgeInspect"]
    canvas.page.mouse.click(left + 300, top + 10)
    canvas.page.get_by_test_id("info-button").click()
    expect(canvas.page.get_by_test_id("properties-panel")).to_contain_text("Other stock encoders keep no tokens")
