// The area at the foot of a node, in the classic canvas and in Nodes 2.0.

const MARGIN = 10; // the canvas's own, around a widget
const TALLEST = 180; // more than this scrolls

/** Strings among `children` become text nodes, so what a user typed is never read as markup. */
export function element(tag, className = "", children = []) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children) made.append(child);
  return made;
}

export const button = (label, title, onclick) => Object.assign(element("button", "", [label]), { title, onclick });

async function copy(text, shown) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that comes over plain HTTP from another machine has no clipboard object.
  getSelection().selectAllChildren(shown);
  if (!document.execCommand("copy")) throw new Error("The browser refused to copy.");
}

/** `shown` is the element that holds `text`. */
export function copyButton(title, text, shown) {
  return button("Copy", title, ({ target }) => {
    copy(text, shown).then(() => "Copied", () => "Not copied").then((label) => (target.textContent = label));
  });
}

export class Panel {
  #node;
  #placeholder;
  #widget = null;
  #height = TALLEST;
  #tallestSoFar = 0; // a node does not shrink again with its panel
  #margin;
  #tallest;
  #content = element("div", "qwenbridge-content");
  #frame = element("div", "qwenbridge-panel", [this.#content]);

  /** With a `placeholder` the panel is always there. Without, it comes with the first thing to show, and fits it. */
  constructor(node, { placeholder, margin = MARGIN, tallest = TALLEST } = {}) {
    this.#node = node;
    this.#margin = margin;
    this.#tallest = tallest;
    this.#placeholder = placeholder;
    // Tells Nodes 2.0 to leave the wheel to a panel that has been clicked.
    Object.assign(this.#frame, { tabIndex: 0 }).dataset.captureWheel = "true";
    this.#setHeight(placeholder ? TALLEST : 0);
    if (placeholder) this.clear();
    else new ResizeObserver(() => this.#fit()).observe(this.#content);
  }

  /** Empty the panel. One that is always there says `status` instead. */
  clear(status = this.#placeholder) {
    this.show(this.#placeholder ? [element("p", "qwenbridge-quiet", [status])] : []);
  }

  /** Replace what is shown. `scroll` is "top", "stay", or "end", which yields to a user who has scrolled up. */
  show(views, scroll = "top") {
    const frame = this.#frame;
    const wasAtEnd = frame.scrollHeight - frame.scrollTop - frame.clientHeight < 4;
    this.#content.replaceChildren(...views);
    if (views.length) this.#attach();
    if (scroll === "top") frame.scrollTop = 0;
    if (scroll === "end" && wasAtEnd) frame.scrollTop = frame.scrollHeight;
    this.#node.setDirtyCanvas(true, true);
  }

  #attach() {
    if (this.#widget) return;
    const least = () => this.#height + 2 * this.#margin;
    this.#widget = this.#node.addDOMWidget("qwenbridge_panel", "qwenbridge_panel", this.#frame, {
      serialize: false, // keeps it out of the prompt
      margin: this.#margin,
      hideOnZoom: false,
      hideInPanel: true,
      getMinHeight: least,
      getMaxHeight: this.#placeholder ? undefined : least,
    });
    this.#widget.serialize = false; // and this out of the saved workflow
    if (!this.#placeholder) this.#saveWithoutRoom();
  }

  /** A node that has grown only to hold its panel is saved as it was. */
  #saveWithoutRoom() {
    const node = this.#node;
    const [ownHeight, onSerialize] = [node.size[1], node.onSerialize];
    node.onSerialize = (saved) => {
      onSerialize?.call(node, saved);
      const tallest = Math.max(ownHeight, node.computeSize()[1] - this.#height + this.#tallestSoFar);
      if (saved.size[1] <= tallest + 2 * MARGIN) saved.size = [saved.size[0], Math.min(saved.size[1], ownHeight)];
    };
  }

  #fit() {
    const height = this.#content.offsetHeight; // 0 while off screen
    if (height) this.#setHeight(this.#content.hasChildNodes() ? Math.min(height, this.#tallest) : 0);
    this.#node.setDirtyCanvas(true, true);
  }

  #setHeight(height) {
    this.#height = height;
    this.#tallestSoFar = Math.max(this.#tallestSoFar, height);
    this.#frame.style.minHeight = `${height}px`;
  }
}
