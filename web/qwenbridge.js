// Shows on the nodes what the pack sends: notices, errors, a prompt's tokens and the enhancer's text.

import { app } from "../../scripts/app.js";
import { element, Panel } from "./panel.js";
import { STOCK_LOADERS, toast } from "./switch.js";
import { activeTab, onJobEvent, onQueueEvent } from "./tabs.js";
import { errorView, foldedView, noticesView, replyView, reportView, warningView } from "./views.js";

// These nodes exist to show something, so their panel is there from the start and takes the spare room.
const DISPLAYS = {
  QwenBridgeInspect: { placeholder: "Run to see the tokens.", size: [560, 380] },
  QwenBridgeEnhance: { placeholder: "Run to see the new prompt.", size: [360, 660] },
};

const AS_BEFORE = "To run a stock loader as ComfyUI would, choose Keep on torch in its menu.";

const panels = new WeakMap(); // by node
// By tab, then by a running node's id. Coming back to a tab makes its nodes anew, so this outlives them.
const states = new WeakMap();

// The same for what the switch said of each stock loader when Run was last pressed.
const verdicts = new WeakMap();

const isOurs = (type) => type?.startsWith("QwenBridge");

const isInSubgraph = (id) => id.includes(":"); // where nobody sees its panel, so what matters comes as a toast too

/** A running node's id is the path to it through subgraphs, such as "12:3". */
function runningNode(id) {
  const [first, ...inner] = id.split(":");
  return inner.reduce((node, step) => node?.subgraph?.getNodeById(step), app.rootGraph.getNodeById(first));
}

function loaderViews(id, said) {
  const verdict = verdicts.get(activeTab())?.[id];
  if (verdict?.is_warning) return [warningView(verdict.text)];
  const lines = [...said, verdict?.text].filter(Boolean);
  return lines.length ? [foldedView(lines)] : [];
}

/** `notices` and `error` may be a stock node's, which was working with one of the pack's models. */
function draw(id, { output, reply, notices = [], error, stopped }) {
  const node = runningNode(id);
  if (!node) return;
  const isStockLoader = STOCK_LOADERS.includes(node.comfyClass);
  const ours = ((isOurs(node.comfyClass) || isStockLoader) && output) || {};
  const said = [...notices, ...(ours.text ?? [])];
  const views = [
    ...(ours.qwenbridge_report ?? []).map((report) => reportView(JSON.parse(report))),
    ...(ours.qwenbridge_stream ?? (reply ? [reply] : [])).map(replyView),
    ...(error ? [errorView(error)] : isStockLoader ? loaderViews(id, said) : noticesView(said)),
  ];
  if (views.length && !panels.has(node)) panels.set(node, new Panel(node, isStockLoader ? { margin: 2 } : {}));
  if (views.length) panels.get(node).show(views, { follow: Boolean(reply && !output) });
  else panels.get(node)?.clear(stopped ? "Stopped." : "Running…");
}

function update(tab, nodeId, change) {
  if (!states.has(tab)) states.set(tab, new Map());
  const [id, nodes] = [String(nodeId), states.get(tab)];
  nodes.set(id, change(nodes.get(id) ?? {}));
  if (tab === activeTab()) draw(id, nodes.get(id));
}

/** Replace a tab's verdicts. What a loader said under another verdict came from another engine. */
function judge(tab, loaders) {
  const before = verdicts.get(tab) ?? {};
  verdicts.set(tab, loaders);
  for (const id of Object.keys({ ...before, ...loaders })) {
    if (JSON.stringify(before[id]) === JSON.stringify(loaders[id])) continue;
    update(tab, id, () => ({}));
    if (loaders[id]?.is_warning && isInSubgraph(id)) toast("warn", loaders[id].title, loaders[id].text);
  }
}

app.registerExtension({
  name: "QwenBridge",

  setup() {
    const href = new URL("qwenbridge.css", import.meta.url).href;
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));

    onQueueEvent("qwenbridge.switch", (tab, { loaders }) => judge(tab, loaders));
    // What an earlier run said no longer holds once the node runs again.
    onJobEvent("executing", (tab, id) => id && update(tab, id, () => ({ isRunning: true })));
    onJobEvent("executed", (tab, { node, output }) => {
      const isNewlyLoaded = states.get(tab)?.get(node)?.isRunning && verdicts.get(tab)?.[node]?.moves;
      const isModel = isNewlyLoaded && runningNode(node)?.outputs?.[0]?.type === "MODEL";
      if (isModel && isInSubgraph(node)) toast("info", "QwenBridge", output.text.join(" "));
      update(tab, node, ({ notices }) => ({ notices, output }));
    });
    onJobEvent("qwenbridge.stream", (tab, reply) => update(tab, reply.node, () => ({ reply })));
    onJobEvent("qwenbridge.notice", (tab, { node, text }) => {
      update(tab, node, ({ notices = [] }) => ({ notices: [...new Set([...notices, text])] }));
    });
    onJobEvent("execution_interrupted", (tab, { node_id }) => update(tab, node_id, () => ({ stopped: true })));
    onJobEvent("execution_error", (tab, { node_id, node_type, exception_type, exception_message }) => {
      if (!isOurs(node_type) && !exception_type.endsWith("QwenBridgeError")) return;
      // The pack is stricter than ComfyUI, so a workflow that ran before the switch may now fail.
      const hasMoved = Object.values(verdicts.get(tab) ?? {}).some((verdict) => verdict.moves);
      const hint = hasMoved && !exception_message.includes("Keep on torch") ? `\n${AS_BEFORE}` : "";
      update(tab, node_id, () => ({ error: exception_message.trim() + hint }));
    });
  },

  nodeCreated(node) {
    const display = DISPLAYS[node.comfyClass];
    if (!display) return;
    panels.set(node, new Panel(node, display));
    node.setSize(display.size);
  },

  // Called once a tab is the active one again. In `afterConfigureGraph` it is not yet.
  onNodeOutputsUpdated() {
    states.get(activeTab())?.forEach((state, id) => draw(id, state));
  },
});
