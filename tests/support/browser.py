"""ComfyUI's page in a real Chromium, handled as a user would."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

WINDOW = {"width": 1440, "height": 900}  # a small laptop's
PATIENCE_MS = 90_000
RENDERERS = {"classic": False, "Nodes 2.0": True}

expect.set_options(timeout=PATIENCE_MS / 15)

_TRACKER = "app.extensionManager.workflow.activeWorkflow.changeTracker"
# Where each node is drawn, title included, in pixels of the window. In Nodes 2.0 the page decides, not the graph.
_BOXES = """() => app.graph.nodes.map(node => {
    const drawn = document.querySelector(`.lg-node[data-node-id="${node.id}"]`)?.getBoundingClientRect();
    const {scale, offset} = app.canvas.ds, origin = app.canvas.canvas.getBoundingClientRect();
    const [x, y, width, height] = node.getBounding();
    const [left, top] = [origin.left + (x + offset[0]) * scale, origin.top + (y + offset[1]) * scale];
    return [node.type, drawn ? [drawn.left, drawn.top, drawn.right, drawn.bottom]
                             : [left, top, left + width * scale, top + height * scale]];
})"""


@contextmanager
def open_canvas(server):
    """Keep it no longer than a module: while Playwright is open, `asyncio.run` fails."""
    chromium = shutil.which("chromium")
    assert chromium, "The browser tests need `chromium` on PATH. See docs/development.md."
    server.post("/api/settings", {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield Canvas(browser.new_page(viewport=WINDOW, reduced_motion="reduce"), server)


class Canvas:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.script_errors = []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: self._heard(error.stack))
        page.on(
            "console", lambda message: message.type == "error" and self._heard(f"{message.text} {message.location}")
        )
        self._devtools = page.context.new_cdp_session(page)
        self.reload()

    def reload(self):
        page = self.page
        page.goto(self.server.url)
        page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow")
        page.locator(".p-blockui-mask").wait_for(state="detached")
        page.evaluate(
            "() => { app.registerExtension({name: 'test', afterConfigureGraph() { window.loaded = true; }}) }"
        )

    def _heard(self, error):
        """A healthy page logs errors of its own."""
        if re.search(r"/extensions/[^/]*QwenBridge/\w+\.(js|css)", error):
            self.script_errors.append(error)

    def look(self, renderer="classic", theme="dark"):
        """Choose how the page looks, and close whatever covers the canvas."""
        self.page.keyboard.press("Escape")
        settings = {"Comfy.VueNodes.Enabled": RENDERERS[renderer], "Comfy.ColorPalette": theme}
        for setting in (*settings.items(), ("Comfy.RightSidePanel.IsOpen", False)):
            self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", setting)

    @contextmanager
    def loading(self):
        """Wait for the graph that the block opens, and then for its tab, which becomes the active one later."""
        self.page.evaluate("window.loaded = false")
        yield
        self.page.wait_for_function(f"window.loaded && !{_TRACKER}.constructor.isLoadingGraph")
        self.settle()

    def wait_for_draft(self):
        """Do this before leaving a tab that must outlast a reload.

        ComfyUI saves a draft 512 ms after an edit. If another graph is loading by then, it saves that one in its place.
        """
        self.page.evaluate(f"() => new Promise(done => {{ {_TRACKER}.captureCanvasState(); setTimeout(done, 600) }})")

    def drop(self, path):
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        with self.loading():
            for kind in ("dragEnter", "dragOver", "drop"):
                self._devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 880, "data": data})

    def switch_tab(self, index):
        tabs = self.page.locator(".workflow-tab")
        with self.loading():
            tabs.nth(index % tabs.count()).click()
            self.page.mouse.move(300, 880)  # or the tab's preview covers Run

    def settle(self):
        """Wait until the view has come to rest."""
        previous = None
        while previous != (previous := self.boxes()):
            self.page.evaluate("async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame) }")

    def boxes(self):
        return self.page.evaluate(_BOXES)

    def click_title(self, node_type, button="left"):
        """After a drop ComfyUI's mask fades out over the canvas, and would take the click."""
        left, top, right, _ = dict(self.boxes())[node_type]
        point = [(left + right) / 2, top + 8]
        is_uncovered = "point => document.elementFromPoint(...point).closest('#graph-canvas, .lg-node')"
        self.page.wait_for_function(is_uncovered, arg=point)
        self.page.mouse.click(*point, button=button)

    def prompt(self):
        """What Run would send."""
        nodes = self.page.evaluate("async () => (await app.graphToPrompt()).output")
        return {number: {key: node[key] for key in ("class_type", "inputs")} for number, node in nodes.items()}

    def set(self, **values):
        """Give each named widget its value, on whichever nodes have one."""
        self.page.evaluate(
            """values => app.graph.nodes.flatMap(node => node.widgets ?? []).forEach(widget => {
                if (!(widget.name in values)) return;
                widget.value = values[widget.name];
                widget.callback?.(widget.value);
            })""",
            values,
        )

    def start(self, app_mode=False):
        """Press Run, and return the job's id. App Mode has a button of its own."""
        page = self.page
        button = page.get_by_role("button", name="Run").last if app_mode else page.get_by_test_id("queue-button")
        with page.expect_response("**/api/prompt") as answer:
            button.click()
        assert answer.value.ok, answer.value.text()
        return answer.value.json()["prompt_id"]

    def run(self):
        return self.server.wait(self.start())

    def shown(self, selector):
        return self.page.locator(f".qwenbridge-panel {selector}").locator("visible=true")

    def set_everywhere(self, values):
        """As `set`, inside subgraphs too, where the value's type fits. A key "NodeType.name" goes before "name"."""
        self.page.evaluate(
            """values => [app.graph, ...app.graph.subgraphs.values()].flatMap(graph => graph.nodes).forEach(node => {
                for (const widget of node.widgets ?? []) {
                    const value = values[`${node.type}.${widget.name}`] ?? values[widget.name];
                    if (value === undefined || typeof value !== typeof widget.value) continue;
                    widget.value = value;
                    widget.callback?.(value);
                }
            })""",
            values,
        )

    def drop_on_blank(self, path):
        """As `drop`, in a new tab, where no node can catch the file."""
        with self.loading():
            self.page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
        self.drop(path)

    def enter(self, node_id):
        """Open the subgraph that holds a node, whose id is as in `prompt`."""
        self.page.evaluate(
            """id => {
                const node = app.graph.getNodeById(id);
                app.canvas.openSubgraph(node.subgraph, node);
            }""",
            node_id.partition(":")[0],
        )
        self.settle()
