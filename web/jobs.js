// What each node has said in each job of this page. A job belongs to the tab that queued it, and a tab shows one job.
//
//   job:  { id, tab, graphId, status, isShown, nodes }     `status` is "queued", "running", "stopped" or "ended"
//   node: { type, notices, verdict, isCached, pictures, reports, tables, replies, isGrowing, isSaved, error }

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { MODEL_LOADERS, toast } from "./switch.js";
import { activeTab } from "./tabs.js";

const STORAGE_KEY = "QwenBridge.Jobs";
const AS_BEFORE = "To run a stock loader as ComfyUI would, choose Keep on torch in its menu.";

// After a reload, a job has its tab's `path` until that tab is next opened.
let jobs = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]");
const queuedFrom = new Map(); // a graph's id to the tab in which Run was last pressed on it
const toasted = new WeakMap(); // by tab: the warnings about loaders in subgraphs when Run was last pressed
const listeners = new Map(); // by the type of a job's event
let onChange;

const isInSubgraph = (id) => id.includes(":"); // where nobody sees its panel, so what matters comes as a toast too
const pathOf = (job) => job.tab?.path ?? job.path;
const openTabs = () => app.extensionManager.workflow.openWorkflows;
const get = async (route) => (await api.fetchApi(route)).json();

function jobsOfActiveTab() {
  const tab = activeTab();
  for (const job of jobs) if (!job.tab && job.path === tab?.path && job.graphId === app.rootGraph.id) job.tab = tab;
  return jobs.filter((job) => tab && job.tab === tab);
}

export const shownJob = () => jobsOfActiveTab().find((job) => job.isShown);

/** A new node may get the id of one that has gone, after Clear Workflow or Undo. No job so far is about it. */
export function forget(nodeId) {
  for (const { nodes } of jobsOfActiveTab()) {
    for (const id of Object.keys(nodes)) if (id.split(":").includes(String(nodeId))) delete nodes[id];
  }
}

/** A file that is opened again replaces the graph in its tab. No job so far is about that graph. */
export function forgetActiveTab() {
  const own = jobsOfActiveTab();
  jobs = jobs.filter((job) => !own.includes(job));
}

/** A saved workflow gets the same tab when it is next opened, but without the edits that its jobs ran with. */
export function forgetClosedTabs() {
  jobs = jobs.filter(({ tab }) => !tab || openTabs().includes(tab));
}

/** Make `job` the one that its tab shows, and drop those that no tab can show again. */
function show(job) {
  for (const other of jobs) if (pathOf(other) === pathOf(job)) other.isShown = other === job;
  jobs = jobs.filter(({ isShown, status }) => isShown || status === "queued");
}

function addNotice(node, text, is_warning) {
  if (!node.notices.some((notice) => notice.text === text)) node.notices.push({ text, is_warning });
}

/** Take in a node's `ui` output. The same one may come twice. */
function absorb(node, ui) {
  if (!ui) return;
  // Other nodes have a `text` too, but only the pack sends the list of warnings.
  const texts = ui.qwenbridge_warnings ? ui.text : [];
  const heard = node.notices.splice(0); // these go last, as the page may have missed the first ones
  for (const text of texts) addNotice(node, text, ui.qwenbridge_warnings.includes(text));
  for (const { text, is_warning } of heard) addNotice(node, text, is_warning);
  if (ui.qwenbridge_pictures) node.pictures = ui.qwenbridge_pictures;
  if (ui.qwenbridge_report) node.reports = ui.qwenbridge_report;
  if (ui.qwenbridge_table) node.tables = ui.qwenbridge_table;
  if (ui.qwenbridge_stream) Object.assign(node, { replies: ui.qwenbridge_stream, isGrowing: false });
}

/** Ask what the job's cached nodes showed when they ran, and what the page missed while it was away. */
async function recall(job) {
  const records = await get(`/qwenbridge/jobs/${job.id}`);
  for (const [id, { prompt_id, ui }] of Object.entries(records)) {
    if (job.nodes[id] && (job.nodes[id].isCached || prompt_id === job.id)) absorb(job.nodes[id], ui);
  }
  onChange();
}

/** Handle an event if it is about one of this page's jobs. A job that says anything has started. */
function onJob(type, handle) {
  listeners.set(type, ({ detail }) => {
    const job = jobs.find(({ id }) => id === detail.prompt_id);
    if (!job) return;
    if (job.status === "queued" && type !== "qwenbridge.switch") show(Object.assign(job, { status: "running" }));
    handle?.(job, detail);
    onChange();
  });
  api.addEventListener(type, listeners.get(type));
}

function onNode(type, handle) {
  onJob(type, (job, detail) => job.nodes[detail.node] && handle(job.nodes[detail.node], detail));
}

function onQueued({ prompt_id: id, workflow_id, types }) {
  const tab = queuedFrom.get(workflow_id);
  if (!tab) return;
  const nodes = Object.fromEntries(Object.entries(types).map(([nodeId, type]) => [nodeId, { type, notices: [] }]));
  const job = { id, tab, graphId: workflow_id, status: "queued", nodes };
  jobs.push(job);
  if (!jobs.some((other) => other.tab === tab && other.status === "running")) show(job);
  onChange();
}

function onVerdicts(job, { loaders }) {
  const warnings = [];
  for (const [id, verdict] of Object.entries(loaders)) {
    if (job.nodes[id]) job.nodes[id].verdict = verdict;
    if (!verdict.is_warning || !isInSubgraph(id)) continue;
    warnings.push(id + verdict.text);
    if (!toasted.get(job.tab)?.includes(warnings.at(-1))) toast("warn", verdict.title, verdict.text);
  }
  toasted.set(job.tab, warnings);
}

function onExecuted(node, { node: id, output }) {
  absorb(node, output);
  const isNewModel = node.verdict?.moves && !node.isCached && MODEL_LOADERS.includes(node.type);
  if (isNewModel && isInSubgraph(id)) toast("info", "QwenBridge", output.text.join(" "));
}

function onError(job, { node_id, node_type, exception_type, exception_message }) {
  job.status = "stopped";
  if (!job.nodes[node_id] || !(node_type.startsWith("QwenBridge") || exception_type.endsWith("QwenBridgeError"))) return;
  // The pack is stricter than ComfyUI, so a workflow that ran before the switch may now fail.
  const hasMoved = Object.values(job.nodes).some(({ verdict }) => verdict?.moves);
  const hint = hasMoved && !exception_message.includes("Keep on torch") ? `\n${AS_BEFORE}` : "";
  job.nodes[node_id].error = exception_message.trim() + hint;
}

/** Whether a job that its tab queued later has started. */
function isOvertaken(job) {
  return jobs.slice(jobs.indexOf(job) + 1).some((later) => pathOf(later) === pathOf(job) && later.status !== "queued");
}

/** A job may start or end, or the server restart, while the page is not listening. */
async function catchUp() {
  const unfinished = jobs.filter(({ status }) => status === "queued" || status === "running");
  if (!unfinished.length) return;
  const { queue_running: running, queue_pending: pending } = await get("/queue");
  for (const job of unfinished.toReversed()) {
    const isIn = (queue) => queue.some(([, id]) => id === job.id);
    if (isIn(pending)) continue;
    const events = isIn(running)
      ? [["execution_start", { prompt_id: job.id }]]
      : (await get(`/history/${job.id}`))[job.id]?.status.messages;
    if (!events && job.status === "queued") jobs = jobs.filter((other) => other !== job); // refused, or taken off the queue
    else if (!events || (!isIn(running) && isOvertaken(job))) job.status = "stopped";
    else for (const [type, detail] of events) listeners.get(type)?.({ detail });
    await recall(job);
  }
}

function store() {
  sessionStorage.removeItem(STORAGE_KEY); // in case the new ones do not fit
  const open = jobs.filter((job) => openTabs().some(({ path }) => path === pathOf(job)));
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(open.map((job) => ({ ...job, tab: undefined, path: pathOf(job) }))));
}

/** Start listening. `changed` is called whenever a job has something else to show. */
export function followJobs(changed) {
  onChange = changed;
  api.addEventListener("promptQueueing", () => queuedFrom.set(app.rootGraph.id, activeTab()));
  api.addEventListener("qwenbridge.queued", ({ detail }) => onQueued(detail));
  onJob("qwenbridge.switch", onVerdicts);
  onJob("execution_start");
  onJob("execution_cached", (job, { nodes }) => {
    for (const id of nodes) if (job.nodes[id]) job.nodes[id].isCached = true;
    if (nodes.length) recall(job);
  });
  onNode("qwenbridge.notice", (node, { text, is_warning }) => addNotice(node, text, is_warning));
  onNode("qwenbridge.stream", (node, { prompt, reasoning }) => {
    Object.assign(node, { replies: [{ prompt, reasoning }], isGrowing: true });
  });
  onNode("executed", onExecuted);
  onJob("execution_success", (job) => (job.status = "ended"));
  onJob("execution_interrupted", (job) => (job.status = "stopped"));
  onJob("execution_error", onError);
  api.addEventListener("reconnected", catchUp);
  window.addEventListener("pagehide", store);
  catchUp();
}
