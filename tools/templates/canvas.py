"""From columns of nodes to the two formats that ComfyUI reads: the API's and the canvas's."""

import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .downloads import DOWNLOADS

Json = dict[str, Any]
Box = tuple[int, int, int, int]  # x, y, width, height

# The largest workflow that the canvas still draws with its text when it is fitted to a window of 1440 x 900.
ROOM = (1850, 1090)
GAP, TITLE_HEIGHT = 24, 30  # between the nodes of a column
WIDEST_GAP = 150  # between columns, which share out the room that is left
# Each column between the first and the last lies this much lower than the next, so the loader's links pass above it.
STAIR = 85
NOTE_HEIGHT, NARROW_NOTE_HEIGHT = 125, 240
HINT_HEIGHT = 45  # more for a wide note, for the line that explains a bypassed node
BYPASSED = 4  # as a node's `mode`
WIDGET_TYPES = ("COMBO", "STRING", "INT", "FLOAT", "BOOLEAN")
GROWING = "COMFY_AUTOGROW_V3"

# Width and height that hold a node and its usual notices in both renderers. Nodes 2.0 needs the more room.
USUAL_SIZE = (340, 300)
SIZES = {
    "QwenBridgeLoader": (400, 420),
    "QwenBridgeTokenizer": (280, 90),
    "QwenBridgeLora": (280, 260),
    "QwenBridgeControlNetLoader": (280, 170),
    "QwenBridgeControlNet": (280, 300),
    "QwenBridgeEncode": (290, 380),
    "QwenBridgeEnhance": (300, 780),
    "QwenBridgeImages": (280, 560),
    "QwenBridgeLayout": (280, 200),
    "QwenBridgeSampler": (280, 670),
    "QwenBridgePaste": (260, 220),
    "QwenBridgeInspect": (560, 380),
    "EmptyLatentImage": (280, 140),
    "EasyCache": (280, 140),
    "LoadImage": (280, 300),
    "JoinImageWithAlpha": (240, 70),
    "ImageScaleToTotalPixels": (280, 150),
    "ImageCropV2": (260, 400),
    "Canny": (280, 120),
    "VAEEncode": (240, 80),
    "VAEDecode": (240, 80),
    "SetLatentNoiseMask": (240, 80),
    "SaveImage": (260, 400),
}


class Link(NamedTuple):
    source: "Node"
    output: int


class Node:
    """A node with the inputs that differ from its defaults. `node[1]` links to its second output."""

    def __init__(self, node_type: str, inputs: Mapping[str, object] | None = None, **more: object) -> None:
        self.type = node_type
        self.inputs = {**(inputs or {}), **more}
        self.spare_height = 0  # for long notices, where another node lies below

    def __getitem__(self, output: int) -> Link:
        return Link(self, output)


@dataclass(frozen=True)
class Workflow:
    model: str
    task: str
    symbol: str  # on the thumbnail
    note: str  # Markdown
    columns: Sequence[Sequence[Node]]
    note_from: int = 0  # the first column that the note lies above; those before it get the full height
    bypassed: Collection[Node] = ()  # each hands on what it gets at its first input

    @property
    def name(self) -> str:
        """The file's name, which is also the title of its card under Templates."""
        return f"{self.model} - {self.task}"

    @property
    def ids(self) -> dict[Node, int]:
        return {node: number for number, node in enumerate((node for nodes in self.columns for node in nodes), 1)}


class Input(NamedTuple):
    name: str
    type: str
    options: Json
    value: Any  # a Link, a widget's value, or None for a socket left empty


def api_format(workflow: Workflow, schemas: Json) -> Json:
    """What the canvas must send when Run is pressed."""
    ids = workflow.ids

    def source(link: Link) -> list[object]:
        if link.source in workflow.bypassed:
            return source(_inputs(link.source, schemas)[0].value)
        return [str(ids[link.source]), link.output]

    return {
        str(number): {
            "class_type": node.type,
            "inputs": {
                name: source(value) if isinstance(value, Link) else value
                for name, _, _, value in _inputs(node, schemas)
                if value is not None
            },
        }
        for node, number in ids.items()
        if node not in workflow.bypassed
    }


def canvas_format(workflow: Workflow, schemas: Json) -> Json:
    """What a user drops on the canvas. `schemas` is the server's /object_info."""
    ids, (boxes, note_box) = workflow.ids, _boxes(workflow)
    nodes = {node: _node(node, number, boxes[node], schemas) for node, number in ids.items()}
    for node in workflow.bypassed:
        nodes[node]["mode"] = BYPASSED
    links: list[list[object]] = []
    for node, entry in nodes.items():
        for slot, socket in enumerate(entry["inputs"]):
            if isinstance(link := node.inputs.get(socket["name"]), Link):
                output = nodes[link.source]["outputs"][link.output]
                if socket["type"] not in (output["type"], "*"):
                    raise ValueError(f"{node.type}.{socket['name']} takes {socket['type']}, not {output['type']}.")
                socket["link"] = len(links) + 1
                output["links"].append(socket["link"])
                links.append([socket["link"], ids[link.source], link.output, ids[node], slot, socket["type"]])
    note = _entry("MarkdownNote", len(ids) + 1, note_box)
    note |= {"title": workflow.name, "widgets_values": [workflow.note]}
    return {
        "id": str(uuid.uuid5(uuid.NAMESPACE_OID, f"qwenbridge {workflow.name}")),
        "version": 0.4,
        "last_node_id": note["id"],
        "last_link_id": len(links),
        "nodes": [*nodes.values(), note],
        "links": links,
        "groups": [],
        "extra": {},
    }


def _boxes(workflow: Workflow) -> tuple[dict[Node, Box], Box]:
    """Where each node lies, and the note above them."""
    sizes = [[SIZES.get(node.type, USUAL_SIZE) for node in column] for column in workflow.columns]
    widths = [max(width for width, _ in column) for column in sizes]
    last, spacing = len(widths) - 1, GAP + TITLE_HEIGHT
    gap = min(WIDEST_GAP, (ROOM[0] - sum(widths)) // last)
    lefts = [sum(widths[:index]) + gap * index for index in range(len(widths))]
    note_width = lefts[last] + widths[last] - lefts[workflow.note_from]
    note_height = NARROW_NOTE_HEIGHT if workflow.note_from else NOTE_HEIGHT + HINT_HEIGHT * len(workflow.bypassed)
    note = (lefts[workflow.note_from], 0, note_width, note_height)
    boxes = {}
    for index, column in enumerate(workflow.columns):
        y = note[3] + spacing if index >= workflow.note_from else 0
        spare = ROOM[1] - y - sum(height + spacing for _, height in sizes[index]) + spacing
        spare -= sum(node.spare_height for node in column)
        y += max(0, min(STAIR * (last - index), spare)) if index else 0
        for node, (_, height) in zip(column, sizes[index], strict=True):
            boxes[node] = (lefts[index], y, widths[index], height)
            y += height + node.spare_height + spacing
    return boxes, note


def _entry(node_type: str, number: int, box: Sequence[int]) -> Json:
    place = {"pos": list(box[:2]), "size": list(box[2:])}
    return {"id": number, "type": node_type, **place, "flags": {}, "order": number - 1, "mode": 0, "properties": {}}


def _node(node: Node, number: int, box: Sequence[int], schemas: Json) -> Json:
    schema = schemas[node.type]
    sockets: list[Json] = []
    linked_widgets: list[Json] = []
    values: list[object] = []
    for name, kind, options, value in _inputs(node, schemas):
        socket = {"name": name, "type": kind, "link": None}
        if kind not in WIDGET_TYPES:
            sockets.append(socket | ({"label": name.rpartition(".")[2]} if "." in name else {}))
            continue
        if isinstance(value, Link):
            linked_widgets.append(socket | {"widget": {"name": name}})
            value = _default(kind, options)
        values.append(value)
        if control := options.get("control_after_generate"):
            values.append("randomize" if control is True else control)

    properties: Json = {"cnr_id": "qwenbridge" if node.type.startswith("QwenBridge") else "comfy-core"}
    if models := [DOWNLOADS[value] for value in values if value in DOWNLOADS]:
        properties["models"] = models
    outputs = zip(schema["output_name"], schema["output"], strict=True)
    return _entry(node.type, number, box) | {
        "properties": properties,
        "inputs": sockets + linked_widgets,
        "outputs": [{"name": name, "type": kind, "links": []} for name, kind in outputs],
        "widgets_values": values,
    }


def _inputs(node: Node, schemas: Json) -> list[Input]:
    """Every input of the node in the schema's order, with the definition's value or the default."""
    inputs = [
        Input(name, kind, options, node.inputs.get(name, _default(kind, options)))
        for name, kind, options in _declared(node, schemas[node.type])
    ]
    if unknown := node.inputs.keys() - {each.name for each in inputs}:
        raise ValueError(f"{node.type} has no input called {', '.join(sorted(unknown))}.")
    return inputs


def _declared(node: Node, schema: Json) -> Iterator[tuple[str, str, Json]]:
    for group in ("required", "optional"):
        for name, (kind, *rest) in schema["input"].get(group, {}).items():
            options = rest[0] if rest else {}
            if isinstance(kind, list):  # how nodes from before V3 declare a list
                yield name, "COMBO", options | {"options": kind}
            elif kind == GROWING:
                template = options["template"]
                ((item_type, _),) = template["input"]["required"].values()
                names = [f"{name}.{item}" for item in template["names"]]
                used = sum(each in node.inputs for each in names)
                yield from ((each, item_type, {}) for each in names[: used + 1])
            else:
                yield name, kind, options


def _default(kind: str, options: Json) -> object:
    return options.get("default", next(iter(options["options"]), None) if kind == "COMBO" else None)
