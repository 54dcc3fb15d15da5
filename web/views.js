// What a panel can show. The inspector's report is laid out in encoders/report.py.

import { api } from "../../scripts/api.js";
import { copyButton, element } from "./panel.js";

const ROLES = { template: "template", prompt: "your prompt", image: "image" };

const number = (value) => value.toLocaleString("en");
const paragraph = (className, text) => element("p", className, [text]);

export const noticeView = ({ text, is_warning }) => paragraph(`qwenbridge-${is_warning ? "warning" : "notice"}`, text);

export const statusView = (text) => paragraph("qwenbridge-quiet", text);

/** One line, which a click opens. Workflows have left no room for more under their stock loaders. */
export function foldedView(notices) {
  const [first, ...others] = notices.map(noticeView);
  const folded = element("details", "qwenbridge-folded", [element("summary", "", [first]), ...others]);
  return Object.assign(folded, { title: notices.map(({ text }) => text).join("\n") });
}

export const errorView = (message) => paragraph("qwenbridge-error", message.trim());

export function replyView({ prompt, reasoning }) {
  const thought = reasoning ? [paragraph("qwenbridge-reasoning qwenbridge-quiet", reasoning)] : [];
  return element("div", "qwenbridge-reply", [...thought, paragraph("qwenbridge-generated", prompt)]);
}

/** The self-check's table. Its last line is the verdict, which would otherwise be out of sight. */
export function tableViews(text) {
  const table = element("pre", "qwenbridge-table", [text]);
  const verdict = paragraph("qwenbridge-verdict", text.split("\n").at(-1).split(". ")[0]);
  return [element("div", "qwenbridge-buttons", [copyButton("Copy the table.", text, table), verdict]), table];
}

export const picturesView = (pictures) => element("div", "qwenbridge-pictures", pictures.map(pictureView));

function pictureView({ caption, filename, subfolder, type }) {
  const href = api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type })}`);
  const image = Object.assign(element("img"), { src: href, alt: "Run to see it again.", draggable: false });
  const link = Object.assign(element("a", "", [image]), { href, target: "_blank", title: "Open at full size" });
  return element("figure", "", [element("figcaption", "", [caption]), link]);
}

export const reportView = ({ entries }) => element("div", "qwenbridge-report", entries.map(entryView));

function entryView(entry) {
  const trimmed = [element("b", "", ["Trimmed: "]), element("s", "", [entry.trimmed])];
  return element("section", "qwenbridge-entry", [
    ...entry.notes.map((text) => noticeView({ text, is_warning: true })),
    ...countView(entry),
    legendView(entry),
    piecesView(entry),
    ...(entry.trimmed ? [element("p", "qwenbridge-trimmed", trimmed)] : []),
  ]);
}

function countView({ title, raw, token_count: count, trained_length: trained }) {
  const heading = element("header", "", [
    element("b", "", [(title ?? "Qwen tokens") + (raw ? ", raw" : "")]),
    element("span", "", [trained ? `${number(count)} of ${number(trained)} trained tokens` : `${number(count)} tokens`]),
  ]);
  if (!trained) return [heading];
  const filled = element("div", count > trained ? "qwenbridge-over" : "");
  filled.style.width = `${Math.min(100, (100 * count) / trained)}%`;
  return [heading, element("div", "qwenbridge-gauge", [filled])];
}

function legendView({ pieces, trimmed }) {
  const keys = Object.entries(ROLES).flatMap(([role, label]) => {
    const count = pieces.reduce((sum, piece) => sum + (piece.role === role ? piece.count : 0), 0);
    return count ? [element("span", `qwenbridge-${role}`, [`${label} ${number(count)}`])] : [];
  });
  if (trimmed) keys.push(element("span", "qwenbridge-cut", [`${number([...trimmed].length)} characters trimmed`]));
  return element("div", "qwenbridge-legend", keys);
}

/** A piece that lies only partly within the trained length comes after the mark. */
function piecesView({ pieces, trained_length: trained }) {
  let count = 0;
  const firstPast = trained ? pieces.findIndex((piece) => (count += piece.count) > trained) : -1;
  const views = pieces.map(pieceView);
  views[firstPast]?.unshift(element("div", "qwenbridge-limit", [`The ${number(trained)} trained tokens end here.`]));
  return element("div", "qwenbridge-pieces", views.flat());
}

function pieceView({ role, text, ids, count }) {
  const label = role === "image" ? `image: ${number(count)} tokens` : text.replaceAll("\n", "↵");
  const piece = element("span", `qwenbridge-piece qwenbridge-${role}`, [label]);
  piece.title = role === "image" ? `${text}, id ${ids[0]}` : `${ids.length > 1 ? "ids" : "id"} ${ids.join(", ")}`;
  return text.endsWith("\n") ? [piece, element("br")] : [piece];
}
