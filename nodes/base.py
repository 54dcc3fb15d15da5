"""What all nodes share: how notices reach the canvas, and the pack's own socket types."""

from typing import Any

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context
from server import PromptServer

from .. import notices

CATEGORY = "QwenBridge"

ReferencesSocket = io.Custom("QWENBRIDGE_REFERENCES")
LayoutSocket = io.Custom("QWENBRIDGE_LAYOUT")


def send_from_running_node(event: str, **fields: str) -> None:
    """Tell the canvas about whichever node is running, ours or not, when there is a server."""
    context = get_executing_context()
    server = getattr(PromptServer, "instance", None)
    if context is not None and server is not None:
        server.send_sync(event, {"node": context.node_id, **fields}, server.client_id)


class Node(io.ComfyNode):
    """A node whose notices show on it. Subclasses write `run` instead of `execute`.

    Their schemas set `has_intermediate_output`, or a cached run would not show the notices again.
    """

    @classmethod
    def run(cls, *args: Any, **inputs: Any) -> io.NodeOutput:
        """Do the node's work."""
        raise TypeError(f"{cls.__name__} must define run().")

    @classmethod
    def execute(cls, *args: Any, **inputs: Any) -> io.NodeOutput:
        with notices.collect() as given:
            output = cls.run(*args, **inputs)
        output.ui = {**(output.ui or {}), "text": given}
        return output
