// The workflow tabs and their nodes. Only the active tab has nodes: coming back to a tab makes them anew.

import { app } from "../../scripts/app.js";

export const activeTab = () => app.extensionManager.workflow.activeWorkflow;

/** While this holds, the canvas may have one tab's nodes although another is still the active one. */
export const isChangingTab = () => Boolean(activeTab()?.changeTracker?.constructor.isLoadingGraph);

/** Undo and Redo load a whole graph, as opening a file does. */
export const isUndoing = () => Boolean(activeTab()?.changeTracker?._restoringState);

/** Makes a change by script count as an edit, which can be undone and outlasts a reload. */
export const recordEdit = () => activeTab().changeTracker.captureCanvasState();

/** Each node with the id that it runs under, which is the path to it through subgraphs, such as "12:3". */
export function nodesById(graph = app.rootGraph, path = "") {
  return graph.nodes.flatMap((node) => {
    return node.subgraph ? nodesById(node.subgraph, `${path}${node.id}:`) : [[`${path}${node.id}`, node]];
  });
}
