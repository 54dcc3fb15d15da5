// Which tab a job belongs to. The server's events name a node by its id alone, and every tab has a node 1.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export const activeTab = () => app.extensionManager.workflow.activeWorkflow;

const queuedFrom = new Map(); // a graph's id to the tab in which Run was last pressed on it
let runningTab = Promise.resolve(undefined);

api.addEventListener("promptQueueing", () => queuedFrom.set(app.rootGraph.id, activeTab()));
api.addEventListener("execution_start", ({ detail }) => {
  runningTab = api
    .fetchApi(`/jobs/${detail.prompt_id}`)
    .then((response) => response.json())
    .then((job) => queuedFrom.get(job.workflow_id), console.error);
});

/** Calls `handle` with the tab and the detail of an event about a graph that has just been queued. */
export function onQueueEvent(type, handle) {
  api.addEventListener(type, ({ detail }) => handle(queuedFrom.get(detail.workflow_id) ?? activeTab(), detail));
}

/** Calls `handle` with the tab and the event's detail. A job from before the page loaded counts as the active tab's. */
export function onJobEvent(type, handle) {
  api.addEventListener(type, ({ detail }) => runningTab.then((tab) => handle(tab ?? activeTab(), detail)));
}
