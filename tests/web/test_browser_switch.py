"""The switch as a user meets it: the offer, the settings, what loaders say, and Keep on torch."""

import json
import re
import uuid

import pytest
from playwright.sync_api import expect
from templates.canvas import SIZES, Node, Workflow, canvas_format

from support.browser import RENDERERS, open_canvas
from support.switch import AS_INSTALLED, SETTINGS, on_apple_silicon, switched_on

TITLE = "Run stock loaders on MLX"


@pytest.fixture(scope="module")
def canvas(server, files):
    with open_canvas(server) as opened:
        yield opened
        assert opened.script_errors == []


@pytest.fixture
def stock_tab(canvas, server, files, tmp_path):
    """Drop a workflow with Load Diffusion Model, whose model runs on either engine. `patch` comes after it."""
    klein = files["flux2_klein"]

    def drop(patch=None):
        loader = Node("UNETLoader", unet_name=klein.model_name)
        model = [loader, Node(patch, model=loader[0])] if patch else [loader]
        encoder = {"text_encoder_name": klein.text_encoder_name, "family": klein.family, "precision": "float32"}
        clip = Node("QwenBridgeTextEncoderLoader", encoder, engine="mlx")
        text, size = Node("CLIPTextEncode", clip=clip[0], text="a cat"), Node("EmptyLatentImage", width=64, height=64)
        links = {"model": model[-1][0], "positive": text[0], "negative": text[0], "latent_image": size[0]}
        sampler = Node("KSampler", links, steps=1, cfg=1)
        columns = [model, [clip], [text, size], [sampler, Node("PreviewAny", source=sampler[0])]]
        workflow = Workflow("Stock", uuid.uuid4().hex[:6], "", "", columns)
        path = tmp_path / f"{workflow.name}.json"
        path.write_text(json.dumps(canvas_format(workflow, server.get("/object_info"))))
        canvas.page.evaluate("window.dispatchEvent(new Event('focus'))")  # as on coming back from another window
        canvas.drop(path)

    return drop


def said(canvas, text):
    """Folded or not."""
    return canvas.shown("> div").filter(has_text=text)


def choose_from_loaders_menu(canvas, item):
    canvas.settle()
    canvas.click_title("UNETLoader", "right")
    canvas.page.get_by_text(item, exact=True).click()


def open_settings(page):
    page.keyboard.press("Control+,")
    page.get_by_role("dialog").get_by_text("QwenBridge", exact=True).click()
    return page.get_by_role("dialog").get_by_role("switch")


def test_a_mac_gets_one_offer_and_a_yes_moves_the_next_run(canvas, server, stock_tab):
    page, offer = canvas.page, canvas.page.get_by_role("dialog").filter(has_text=TITLE)
    canvas.look("classic")
    stock_tab()
    with on_apple_silicon(server):
        server.run(canvas.prompt())
        assert not server.get(SETTINGS)["offered"], "A client that shows nothing must not use up the offer."
        assert "1" not in canvas.run()
        with page.expect_response(f"**{SETTINGS}"):
            offer.get_by_role("button", name="Confirm").click()
        assert "Engine: mlx" in canvas.run()["1"]["text"][0]
        details = canvas.shown("p").filter(has_text="flux-2-klein-4b.safetensors: as stored")
        expect(canvas.shown("summary")).to_have_text("FLUX.2 klein. Engine: mlx.")
        expect(details).to_have_count(0)
        canvas.shown("summary").click()
        expect(details).to_have_count(1)

        server.post(SETTINGS, {"enabled": False})
        canvas.reload()
        stock_tab()
        assert "1" not in canvas.run()
        expect(said(canvas, "FLUX.2 klein. Engine: mlx")).to_have_count(1)  # the encoder's
        expect(offer).to_have_count(0)


def test_the_settings_dialog_shows_and_changes_the_servers_settings(canvas, server, stock_tab):
    page = canvas.page
    canvas.look("classic")
    with switched_on(server, quantize="6bit"):
        stock_tab()
        canvas.run()
        expect(said(canvas, "quantised to 6bit")).to_have_count(1)
        toggle = open_settings(page)
        expect(toggle).to_be_checked()
        expect(page.get_by_role("dialog")).to_contain_text("6bit")
        with page.expect_response(f"**{SETTINGS}"):
            toggle.click()
        assert (
            server.get(SETTINGS).items()
            >= (AS_INSTALLED | {"quantize": "6bit", "precision": "float32", "offered": True}).items()
        )
        page.keyboard.press("Escape")
        canvas.run()
        expect(said(canvas, "quantised to 6bit").or_(canvas.shown("summary"))).to_have_count(0)


def test_the_page_offers_the_loaders_own_choices(canvas, server):
    inputs = server.get("/object_info/QwenBridgeLoader")["QwenBridgeLoader"]["input"]["required"]
    for name in ("quantize", "precision"):
        options = canvas.page.evaluate(f"app.extensionManager.setting.settings['QwenBridge.Switch.{name}'].options")
        assert options == inputs[name][1]["options"]


@pytest.mark.parametrize("renderer", RENDERERS)
def test_a_refused_model_is_kept_on_torch_from_its_menu_and_the_workflow_remembers(
    canvas, server, stock_tab, tmp_path, renderer
):
    canvas.look(renderer)
    with switched_on(server):
        stock_tab("ProbePatch")
        canvas.start()
        expect(canvas.shown(".qwenbridge-error")).to_contain_text("choose Keep on torch in its menu")
        choose_from_loaders_menu(canvas, "Keep on torch")
        canvas.run()
        expect(canvas.shown("summary")).to_have_text("Stays on torch: its title has [torch].")
        expect(said(canvas, "flux-2-klein-4b.safetensors").or_(canvas.shown(".qwenbridge-error"))).to_have_count(0)

        saved = canvas.page.evaluate("app.graph.serialize()")
        assert saved["nodes"][0]["type"] == "UNETLoader" and len(saved["nodes"][0]["widgets_values"]) == 2
        (path := tmp_path / f"{uuid.uuid4().hex}.json").write_text(json.dumps(saved))
        canvas.drop(path)
        assert "1" not in canvas.run()
        choose_from_loaders_menu(canvas, "Allow MLX")
        canvas.start()
        expect(canvas.shown(".qwenbridge-error")).to_contain_text("cannot reach a model on MLX")


def test_a_loader_in_a_subgraph_shows_its_engine_there_and_in_a_toast(canvas, server, stock_tab):
    canvas.look("classic")
    with switched_on(server, quantize="8bit"):
        stock_tab()
        canvas.page.evaluate("""() => {
            const {subgraph, node} = app.graph.convertToSubgraph(new Set(app.graph.findNodesByType("UNETLoader")));
            app.canvas.openSubgraph(subgraph, node);
            const toast = app.extensionManager.toast, add = toast.add;
            window.toasts = [];
            toast.add = message => { toasts.push(message.detail); add(message); };
        }""")
        canvas.run()
        expect(canvas.shown("summary")).to_have_text("FLUX.2 klein. Engine: mlx.")
        assert "quantised to 8bit" in canvas.page.evaluate("toasts.join()")


@pytest.mark.parametrize("renderer", RENDERERS)
def test_what_a_stock_loader_shows_does_not_change_its_saved_size(monkeypatch, canvas, server, stock_tab, renderer):
    monkeypatch.setitem(SIZES, "UNETLoader", (340, 90))
    saved_size = "[...app.graph.serialize().nodes.find(node => node.id == 1).size]"
    canvas.look(renderer)
    with switched_on(server):
        stock_tab()
        before = canvas.page.evaluate(saved_size)
        canvas.run()
        canvas.shown("summary").click()
        canvas.settle()
        assert canvas.page.evaluate("app.graph.getNodeById(1).size[1]") > before[1]
        assert canvas.page.evaluate(saved_size) == before


def test_an_error_that_comfyui_would_not_give_says_how_to_go_back(canvas, server, stock_tab):
    canvas.look("classic")
    with switched_on(server):
        stock_tab()
        canvas.set(width=8400, height=32)
        canvas.start()
        expect(canvas.shown(".qwenbridge-error")).to_contain_text(re.compile("make it smaller.*Keep on torch", re.S))
