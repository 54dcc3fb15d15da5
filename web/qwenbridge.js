// Shows on the active tab's nodes what its job has said: errors, notices, pictures, tokens and the enhancer's text.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { buttonsView, isKeeping, savedReplies, saveReplies } from "./enhance.js";
import { followJobs, forget, forgetActiveTab, forgetClosedTabs, shownJob } from "./jobs.js";
import { element, Panel } from "./panel.js";
import { STOCK_LOADERS } from "./switch.js";
import { activeTab, isChangingTab, isUndoing, nodesById } from "./tabs.js";
import { errorView, foldedView, noticeView, picturesView, replyView, reportView, statusView, tableViews } from "./views.js";

const ENHANCE = "QwenBridgeEnhance";
// These nodes exist to show something, so their panel is there from the start and takes the spare room.
const DISPLAYS = {
  QwenBridgeImages: { placeholder: "Run to see what the model gets.", size: [280, 560] },
  QwenBridgeInspect: { placeholder: "Run to see the tokens.", size: [560, 380] },
  QwenBridgeCheck: { placeholder: "Run to check MLX on this machine.", size: [860, 560] },
  [ENHANCE]: { placeholder: "Run to see the new prompt.", size: [360, 660] },
};
const STATUSES = { running: "Running…", stopped: "Stopped." };

const panels = new WeakMap(); // by node
const drawn = new WeakMap(); // by node: its state as JSON. To draw it again would lose the user's place and selection
let retry;
let loadedFrom; // the tab that was active as a graph was loaded. If it still is afterwards, its graph was replaced

/** What `job` has said of a node, unless that is now bypassed or muted, or another kind of node has its id. */
function saidOf(job, id, node) {
  const said = job?.nodes[id];
  return said && said.type === node.comfyClass && node.mode === LiteGraph.ALWAYS ? said : undefined;
}

/** What a node is to show, as plain data. */
function stateOf(job, id, node) {
  const said = saidOf(job, id, node);
  const state = said ? { ...said, status: DISPLAYS[node.comfyClass] && job.status } : {};
  if (node.comfyClass !== ENHANCE) return state;
  const earlier = state.replies || state.status === "running" ? {} : { replies: savedReplies(id), isEarlier: true };
  return { ...state, ...earlier, isKeeping: isKeeping(node) };
}

/** Warnings come first, and pictures between them and the rest. */
function noticeViews(node, { notices = [], pictures, verdict, error }) {
  const sorted = notices.toSorted((one, other) => other.is_warning - one.is_warning);
  if (!STOCK_LOADERS.includes(node.comfyClass)) {
    const views = sorted.map(noticeView);
    if (pictures) views.splice(notices.filter(({ is_warning }) => is_warning).length, 0, picturesView(pictures));
    return views;
  }
  if (error) return [];
  if (verdict?.is_warning) return [noticeView(verdict)];
  if (verdict?.text) sorted.push(verdict);
  return sorted.length ? [foldedView(sorted)] : [];
}

function replyViews(node, { replies = [], isGrowing, isEarlier, status }) {
  return replies.flatMap((reply) => {
    const view = replyView(reply);
    if (isGrowing && status === "running") return [view];
    const buttons = buttonsView(node, reply.prompt, view);
    if (isGrowing || isEarlier) buttons.append(statusView(isGrowing ? "Stopped before the end." : "From an earlier run."));
    return [buttons, view];
  });
}

function panelOptions({ comfyClass }) {
  if (STOCK_LOADERS.includes(comfyClass)) return { margin: 2 };
  return comfyClass === "QwenBridgeSampler" ? { tallest: 300 } : {}; // its usual lines, and a warning or two
}

function draw(node, state) {
  const json = JSON.stringify(state);
  if (json === (drawn.get(node) ?? "{}")) return;
  drawn.set(node, json);
  const views = [
    ...(state.error ? [errorView(state.error)] : []),
    ...noticeViews(node, state),
    ...(state.reports ?? []).map((report) => reportView(JSON.parse(report))),
    ...replyViews(node, state),
    ...(state.tables ?? []).flatMap(tableViews),
  ];
  if (!views.length) return panels.get(node)?.clear(STATUSES[state.status]);
  if (!panels.has(node)) panels.set(node, new Panel(node, panelOptions(node)));
  const whileGrowing = state.notices?.some(({ is_warning }) => is_warning) ? "stay" : "end";
  panels.get(node).show(views, state.isGrowing && state.status === "running" ? whileGrowing : "top");
}

/** Draw every node of the active tab, so that none keeps what no longer holds. */
function refresh() {
  clearTimeout(retry);
  if (isChangingTab()) return void (retry = setTimeout(refresh, 20));
  if (loadedFrom === activeTab()) forgetActiveTab();
  loadedFrom = undefined;
  const [job, states] = [shownJob(), new Map()];
  for (const [id, node] of nodesById()) {
    const said = saidOf(job, id, node);
    if (said?.replies && !said.isGrowing && !said.isSaved) {
      said.isSaved = true; // only once, or Undo could not get past it
      saveReplies(id, said.replies);
    }
    // A subgraph that is used twice has one node for two ids.
    if (!states.has(node) || said?.error || said?.isGrowing) states.set(node, stateOf(job, id, node));
  }
  states.forEach((state, node) => draw(node, state));
}

app.registerExtension({
  name: "QwenBridge",

  setup() {
    const href = new URL("qwenbridge.css", import.meta.url).href;
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));
    followJobs(refresh);
    api.addEventListener("graphChanged", refresh);
  },

  nodeCreated(node) {
    const { onAdded } = node;
    node.onAdded = (graph) => {
      onAdded?.call(node, graph);
      if (app.configuringGraph) return;
      forget(node.id);
      saveReplies(node.id, undefined);
    };
    const display = DISPLAYS[node.comfyClass];
    if (!display) return;
    panels.set(node, new Panel(node, display));
    node.setSize(display.size);
  },

  // The graph's tab is not the active one yet.
  afterConfigureGraph() {
    forgetClosedTabs();
    loadedFrom = isUndoing() ? undefined : activeTab();
    setTimeout(refresh);
  },
});
