// "Run stock loaders on MLX" on the page: its settings, its one offer, and a loader's menu item. The server decides.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { recordEdit } from "./tabs.js";

const TITLE = "Run stock loaders on MLX";
const TORCH_MARK = "[torch]"; // in a loader's title, which workflows keep in every format
export const MODEL_LOADERS = ["UNETLoader", "CheckpointLoaderSimple", "UnetLoaderGGUF", "UnetLoaderGGUFAdvanced"];
export const STOCK_LOADERS = [...MODEL_LOADERS, "CLIPLoader", "CLIPLoaderGGUF", "VAELoader", "ModelPatchLoader"];

// By the server's names. The dialog lists the last first.
const SETTINGS = {
  precision: {
    name: "precision for stock loaders",
    tooltip: "The number type for the arithmetic. auto is bfloat16, or float16 on an M1 or M2 where there is room.",
    type: "combo",
    options: ["auto", "bfloat16", "float16", "float32"],
    defaultValue: "auto",
  },
  quantize: {
    name: "quantize for stock loaders",
    tooltip: "Bits per weight. auto keeps a file as it is if that fits, else takes 8 bits if that fits, else streams it.",
    type: "combo",
    options: ["auto", "none", "8bit", "6bit", "4bit"],
    defaultValue: "auto",
  },
  enabled: {
    name: TITLE,
    tooltip: "Runs the models that QwenBridge knows on MLX, in any workflow and for every client of this server. " +
      "The workflows themselves stay as they are.",
    type: "boolean",
    defaultValue: false,
  },
};

// The page keeps a copy of each setting, which only mirrors the server's.
const idOf = (name) => `QwenBridge.Switch.${name}`;
let onServer = null;

export const toast = (severity, summary, detail) => {
  app.extensionManager.toast.add({ severity, summary, detail, life: 15000 });
};

/** Save `changes`, if any, and show the settings as they then take effect. */
async function exchange(changes) {
  const request = changes && { method: "POST", body: JSON.stringify(changes) };
  const answer = await (await api.fetchApi("/qwenbridge/settings", request)).json();
  if (answer.error && (changes || !onServer)) toast("error", TITLE, answer.error);
  onServer = answer.error ? (onServer ?? {}) : answer;
  for (const [name, { defaultValue }] of Object.entries(SETTINGS)) {
    await app.extensionManager.setting.set(idOf(name), (onServer[name] ??= defaultValue));
  }
}

let isOffering = false; // a batch of runs brings an offer with each

async function offer() {
  if (isOffering) return;
  isOffering = true;
  await exchange({ offered: true });
  const message = "QwenBridge can run this workflow's models on MLX from the next Run on, with no change to the " +
    "workflow. Turn that on for every workflow? You can change it under Settings > QwenBridge.";
  if (await app.extensionManager.dialog.confirm({ title: TITLE, message })) await exchange({ enabled: true });
}

function setKeptOnTorch(node, isKept) {
  const plain = node.title.replace(/ ?\[torch\]/gi, "");
  node.title = isKept ? `${plain} ${TORCH_MARK}` : plain;
  node.setDirtyCanvas(true, true);
  recordEdit();
}

app.registerExtension({
  name: "QwenBridge.Switch",

  settings: Object.entries(SETTINGS).map(([name, setting]) => ({
    ...setting,
    id: idOf(name),
    category: ["QwenBridge", "Stock loaders", name],
    onChange: (value) => onServer && value !== onServer[name] && exchange({ [name]: value }),
  })),

  async setup() {
    api.addEventListener("qwenbridge.offer", offer);
    // Another page or a script may have changed them meanwhile.
    api.addEventListener("reconnected", () => exchange());
    window.addEventListener("focus", () => exchange());
    await exchange();
  },

  getNodeMenuItems(node) {
    if (!STOCK_LOADERS.includes(node.comfyClass)) return [];
    const isKept = node.title.toLowerCase().includes(TORCH_MARK);
    if (!isKept && !onServer?.enabled) return [];
    return [{ content: isKept ? "Allow MLX" : "Keep on torch", callback: () => setKeptOnTorch(node, !isKept) }];
  },
});
