// Shows on the pack's nodes what they send: notices, errors, a prompt's tokens and the enhancer's text.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, Panel } from "./panel.js";
import { errorView, noticesView, replyView, reportView } from "./views.js";

// These nodes exist to show something, so their panel is there from the start and takes the spare room.
const PLACEHOLDERS = {
  QwenBridgeInspect: "Run to see the tokens.",
  QwenBridgeEnhance: "Run to see the new prompt.",
};

const panels = new WeakMap();

function showOutput(node, output) {
  panels.get(node)?.show([
    ...(output.qwenbridge_report ?? []).map((report) => reportView(JSON.parse(report))),
    ...(output.qwenbridge_stream ?? []).map(replyView),
    ...noticesView(output.text ?? []),
  ]);
}

/** A running node's id is the path to it through subgraphs, such as "12:3". */
function runningNode(id) {
  const [first, ...inner] = String(id).split(":");
  return inner.reduce((node, step) => node?.subgraph?.getNodeById(step), app.rootGraph.getNodeById(first));
}

/** The job may be another tab's, where the same id is another node's. */
function panelOf(id, type) {
  const node = runningNode(id);
  return node?.comfyClass === type ? panels.get(node) : undefined;
}

/** A stored output's key is the node's id, after the id of its subgraph if it is in one. */
function storedNode(key) {
  const [id, subgraph] = key.split(":").reverse();
  return (subgraph ? app.rootGraph.subgraphs.get(subgraph) : app.rootGraph)?.getNodeById(id);
}

app.registerExtension({
  name: "QwenBridge",

  setup() {
    const href = new URL("qwenbridge.css", import.meta.url).href;
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));

    // What an earlier run said no longer holds once the node runs again.
    api.addEventListener("executing", ({ detail: id }) => panels.get(runningNode(id))?.clear("Running…"));
    api.addEventListener("qwenbridge.stream", ({ detail }) => {
      panelOf(detail.node, "QwenBridgeEnhance")?.show([replyView(detail)], { follow: true });
    });
    api.addEventListener("execution_error", ({ detail }) => {
      panelOf(detail.node_id, detail.node_type)?.show([errorView(detail.exception_message)]);
    });
  },

  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("QwenBridge")) return;
    panels.set(node, new Panel(node, PLACEHOLDERS[node.comfyClass]));
    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      showOutput(this, output);
    };
  },

  // Coming back to a tab makes its nodes anew.
  onNodeOutputsUpdated(outputs) {
    for (const [key, output] of Object.entries(outputs)) showOutput(storedNode(key), output);
  },
});
