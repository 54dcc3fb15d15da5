"""What the running workflow says of a node's inputs that the inputs themselves no longer hold.

It serves messages and announced choices. What another node computes is unknown here, as is all outside a server.
"""

from collections.abc import Iterator
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context

from .. import host

Node = dict[str, Any]  # its "class_type" and its "inputs"

# Another pack's sampler or empty latent may scale the size that it is given.
_SAMPLERS = ("KSampler", "KSamplerAdvanced", "QwenBridgeSampler", "SamplerCustom", "SamplerCustomAdvanced")
_EMPTY_LATENT_INPUTS = {"width", "height", "batch_size"}
# Nodes that leave a latent's size as it is, and the input that they take it by.
_KEEP_THE_SIZE = {
    "LatentBatchSeedBehavior": "samples",
    "LatentFromBatch": "samples",
    "RebatchLatents": "latents",
    "RepeatLatentBatch": "samples",
    "SetLatentNoiseMask": "samples",
}


def typed_size() -> tuple[int, int] | None:
    """The width and height on the node that made the running sampler's empty latent."""
    sampler = _running_node()
    node = _source(sampler, "latent_image") if sampler and sampler["class_type"] in _SAMPLERS else None
    while node and node["class_type"] in _KEEP_THE_SIZE:
        node = _source(node, _KEEP_THE_SIZE[node["class_type"]])
    if not node or not node["class_type"].startswith("Empty") or node["inputs"].keys() != _EMPTY_LATENT_INPUTS:
        return None
    width, height = _value(node, "width"), _value(node, "height")
    return (width, height) if isinstance(width, int) and isinstance(height, int) else None


def lora_names() -> Iterator[str]:
    """Of the LoRAs on the running sampler's model, from any loader, but for those at strength 0."""
    node = _running_node()
    while node := _source(node, "model") or _source(node, "model1"):
        name = _value(node, "lora_name")
        if isinstance(name, str) and 0 not in (_value(node, "strength"), _value(node, "strength_model")):
            yield name


def running_inputs(node_type: str) -> list[str] | None:
    """The names of those that the running node was given, if it is of this type."""
    node = _running_node()
    return list(node["inputs"]) if node and node["class_type"] == node_type else None


def _running_node() -> Node | None:
    context = get_executing_context()
    return host.graph_node(context.node_id) if context else None


def _source(node: Node | None, name: str) -> Node | None:
    """The node that an input is linked to."""
    link = _input(node, name)
    return host.graph_node(link[0]) if is_link(link) else None


def _value(node: Node, name: str) -> Any:
    value = _input(node, name)
    return None if is_link(value) else value


def _input(node: Node | None, name: str) -> Any:
    """A value or a link, looking through primitives and through switches whose position is typed."""
    value: Any = node["inputs"].get(name) if node else None
    if is_link(value) and (source := host.graph_node(value[0])):
        if source["class_type"].startswith("Primitive"):
            return _input(source, "value")
        if source["class_type"] == "ComfySwitchNode" and (is_on := _value(source, "switch")) is not None:
            return _input(source, "on_true" if is_on else "on_false")
    return value
