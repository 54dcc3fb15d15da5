// The enhancer's result: its place in the workflow, and the buttons above it.

import { app } from "../../scripts/app.js";
import { button, copyButton, element } from "./panel.js";
import { recordEdit } from "./tabs.js";

const SAVED_REPLIES = "qwenbridge_replies"; // in a workflow's `extra`, where nodes/jobs.py writes a picture's
const KEPT = "kept_prompt";

export const savedReplies = (id) => app.rootGraph.extra[SAVED_REPLIES]?.[id];

/** Without `replies`, the node's are removed. */
export function saveReplies(id, replies) {
  if (JSON.stringify(replies) === JSON.stringify(savedReplies(id))) return;
  app.rootGraph.extra[SAVED_REPLIES] = { ...app.rootGraph.extra[SAVED_REPLIES], [id]: replies };
  if (replies) recordEdit();
}

/** Whether the node has a kept prompt. Undefined if that comes by a link, which the buttons cannot change. */
export function isKeeping(node) {
  if (node.inputs.some(({ name, link }) => name === KEPT && link != null)) return undefined;
  return Boolean(node.widgets.find(({ name }) => name === KEPT).value.trim());
}

function setKept(node, text) {
  node.widgets.find(({ name }) => name === KEPT).value = text;
  recordEdit();
}

/** `view` shows `text`. */
export function buttonsView(node, text, view) {
  const buttons = [copyButton("Copy the prompt.", text, view.querySelector(".qwenbridge-generated"))];
  if (isKeeping(node) === false) {
    buttons.push(button("Keep", `Put it in ${KEPT}, to edit it and run without generating.`, () => setKept(node, text)));
  } else if (isKeeping(node)) {
    buttons.push(button("Stop keeping", `Empty ${KEPT}, so that the next run generates.`, () => setKept(node, "")));
  }
  return element("div", "qwenbridge-buttons", buttons);
}
