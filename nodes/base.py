"""What all nodes share: how notices reach the canvas, and the pack's own socket types."""

from typing import Any

from comfy_api.latest import io

from .. import notices
from .jobs import Ui, remember, send_from_running_node

CATEGORY = "QwenBridge"

ReferencesSocket = io.Custom("QWENBRIDGE_REFERENCES")
LayoutSocket = io.Custom("QWENBRIDGE_LAYOUT")


def show_notice(text: str) -> None:
    """Show a notice at once on whichever node is running, ours or not."""
    send_from_running_node("qwenbridge.notice", text=text, is_warning=isinstance(text, notices.Warned))
    remember(_notices_ui([text]))


def _notices_ui(given: list[str]) -> Ui:
    return {"text": given, "qwenbridge_warnings": [text for text in given if isinstance(text, notices.Warned)]}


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
        with notices.collect(show_notice) as given:
            output = cls.run(*args, **inputs)
        remember(output.ui or {})
        output.ui = {**(output.ui or {}), **_notices_ui(given)}
        return output
