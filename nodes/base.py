"""What all nodes share: how notices and errors reach the canvas, and the pack's own socket types."""

import html
from typing import Any

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context
from server import PromptServer

from .. import notices
from ..errors import QwenBridgeError

CATEGORY = "QwenBridge"

ReferencesSocket = io.Custom("QWENBRIDGE_REFERENCES")
LayoutSocket = io.Custom("QWENBRIDGE_LAYOUT")


def show_on_running_node(text: str) -> None:
    """Put `text` on whichever node is running, ours or not, when there is a server."""
    context = get_executing_context()
    server = getattr(PromptServer, "instance", None)
    if context is not None and server is not None:
        # The front end renders progress text as markup.
        server.send_progress_text(html.escape(text, quote=False), context.node_id, server.client_id)


class Node(io.ComfyNode):
    """A node whose notices and errors show on it. Subclasses write `run` instead of `execute`.

    Their schemas set `has_intermediate_output`, or a cached run would not show the notices again.
    """

    @classmethod
    def run(cls, *args: Any, **inputs: Any) -> io.NodeOutput:
        """Do the node's work."""
        raise TypeError(f"{cls.__name__} must define run().")

    @classmethod
    def execute(cls, *args: Any, **inputs: Any) -> io.NodeOutput:
        with notices.collect() as given:
            try:
                output = cls.run(*args, **inputs)
            except QwenBridgeError as error:
                show_on_running_node(str(error))
                raise
        output.ui = {**(output.ui or {}), "text": given}
        return output
