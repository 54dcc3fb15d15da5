"""What the pack adds to ComfyUI's start. This file must import nothing of the pack's by itself."""

import asyncio
import importlib
import time

from .host import Setting


def import_seconds(setting: Setting) -> float:
    """From the first import to the nodes' schemas, in a process that has loaded what ComfyUI loads before any pack."""
    for module in ("nodes", "server", "comfy_api.latest"):
        importlib.import_module(module)
    start = time.process_time()
    extension = importlib.import_module("qwenbridge").comfy_entrypoint()
    for node in asyncio.run(extension.get_node_list()):
        node.GET_SCHEMA()
    return time.process_time() - start
