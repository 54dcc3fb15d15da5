"""A workflow in ComfyUI's API format, and where its values go."""

from collections.abc import Callable, Collection, Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

ApiGraph = dict[str, Any]  # by node id: its "class_type", its "inputs" and perhaps "_meta"

# Types that hold only themselves. Any other (a guider, a pack's pipe, a switch's wildcard) may hold whatever went in.
_PLAIN_TYPES = frozenset(
    ("MODEL", "CLIP", "VAE", "CONDITIONING", "LATENT", "IMAGE", "MASK", "SIGMAS", "SAMPLER", "NOISE", "AUDIO", "VIDEO",
     "STRING", "INT", "FLOAT", "BOOLEAN", "COMBO")
)  # fmt: skip


class NodeType(NamedTuple):
    outputs: tuple[str, ...]
    is_output_node: bool = False


class Use(NamedTuple):
    """An input that a value arrives at."""

    node: str
    input: str


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], int)


def is_well_formed(nodes: dict[str, Any]) -> bool:
    """Whether every entry is a node, every link starts at one, and there is no loop."""
    if not all(map(is_node, nodes.values())):
        return False
    sources = {key: {link[0] for link in filter(is_link, node["inputs"].values())} for key, node in nodes.items()}
    try:
        return set(TopologicalSorter(sources).static_order()) <= nodes.keys()
    except CycleError:
        return False


def is_node(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)


def title_of(node: dict[str, Any]) -> str:
    meta = node.get("_meta")
    return str((isinstance(meta, dict) and meta.get("title")) or node["class_type"])


class Graph:
    """A well-formed graph, without what will not run: loose ends, and the side of a switch that is turned off."""

    def __init__(self, nodes: ApiGraph, node_type: Callable[[str], NodeType]) -> None:
        self.nodes = nodes
        self._outputs = {node_id: node_type(node["class_type"]).outputs for node_id, node in nodes.items()}
        self._uses: dict[str, list[tuple[int, Use]]] = {node_id: [] for node_id in nodes}  # with the output's number
        self.running = [node_id for node_id, node in nodes.items() if node_type(node["class_type"]).is_output_node]
        seen = set(self.running)
        for node_id in self.running:  # which grows meanwhile
            for name, (source, output) in self._links(node_id).items():
                self._uses[source].append((output, Use(node_id, name)))
                if source not in seen:
                    seen.add(source)
                    self.running.append(source)

    def type_of(self, node_id: str) -> str:
        return str(self.nodes[node_id]["class_type"])

    def linked_outputs(self, node_id: str) -> set[int]:
        """Those with a link to any node, whether it will run or not."""
        links = (value for node in self.nodes.values() for value in node["inputs"].values() if is_link(value))
        return {output for source, output in links if source == node_id}

    def sources(self, kind: str) -> list[str]:
        """The running nodes at which a value of this type starts."""
        givers = [node_id for node_id in self.running if kind in self._outputs[node_id]]
        passing_on = {use.node for node_id in givers for use in self.follow(node_id, (kind,))}
        return [node_id for node_id in givers if node_id not in passing_on]

    def follow(self, start: str, types: Collection[str], stops: Collection[str] = ()) -> list[Use]:
        """Every input that a node's outputs of these types reach, nearest first. Nodes of `stops` pass nothing on."""
        uses: list[Use] = []
        waiting, seen = [start], {start}
        for node_id in waiting:  # which grows meanwhile
            for use in self._leaving(node_id, types):
                uses.append(use)
                if use.node not in seen and self.type_of(use.node) not in stops:
                    seen.add(use.node)
                    waiting.append(use.node)
        return uses

    def _leaving(self, node_id: str, types: Collection[str]) -> Iterable[Use]:
        kinds = dict(enumerate(self._outputs[node_id]))  # some packs' nodes grow more outputs than they declare
        for output, use in self._uses[node_id]:
            if kinds.get(output) in types or kinds.get(output) not in _PLAIN_TYPES:
                yield use

    def _links(self, node_id: str) -> dict[str, list[Any]]:
        inputs = self.nodes[node_id]["inputs"]
        links = {name: value for name, value in inputs.items() if is_link(value)}
        if self.type_of(node_id) == "ComfySwitchNode":
            switch = inputs.get("switch")
            while is_link(switch) and self.type_of(switch[0]) == "PrimitiveBoolean":
                switch = self.nodes[switch[0]]["inputs"].get("value")
            if isinstance(switch, bool):
                links.pop("on_false" if switch else "on_true", None)
        return links
