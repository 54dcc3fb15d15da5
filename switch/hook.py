"""The switch in ComfyUI's server: its handler of queued graphs, and the route of its settings."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import nodes
from aiohttp import web
from server import PromptServer

from ..bridge import machine, torch_engine
from ..checkpoints.architecture import Denoiser, Vae
from ..errors import QwenBridgeError
from ..notices import logger
from .decision import Decision, decide, stays
from .files import ModelFile, look_up
from .graph import ApiGraph, NodeType, title_of
from .settings import TITLE, VARIABLE, Settings, current_settings, override, save_settings

SETTINGS_ROUTE = "/qwenbridge/settings"
JOB_KEY = "qwenbridge"  # in a job's extra_data: what each stock loader was told

Request = dict[str, Any]  # the body of a POST to /prompt


def install_switch(server: PromptServer) -> None:
    server.add_on_prompt_handler(partial(on_prompt, server))
    server.routes.get(SETTINGS_ROUTE)(_get_settings)
    server.routes.post(SETTINGS_ROUTE)(_post_settings)


def on_prompt(server: PromptServer, request: Request) -> Request:
    """Never changes `request`, so if this raises, ComfyUI logs that and queues the graph as it was sent."""
    try:
        settings, problem = current_settings(), None
    except QwenBridgeError as error:
        settings, problem = Settings(enabled=True), str(error)
    is_due_an_offer = not settings.offered and machine.is_apple_silicon()
    decision = Decision(None)
    if settings.enabled or is_due_an_offer:
        decision = decide(request.get("prompt"), node_type, look_up, settings)
    if decision.moved and (problem := problem or machine.mlx_obstacle()):
        decision = Decision(request["prompt"], decision.verdicts | dict.fromkeys(decision.moved, stays(problem)))
    if not settings.enabled:
        if decision.moved:
            logger.info('QwenBridge: this workflow could run on MLX. Turn on "%s", or set %s=1.', TITLE, VARIABLE)
            tell_page(server, request, "qwenbridge.offer", {})
        decision = Decision(None)
    loaders = _shown(decision)
    if not loaders:
        return request
    tell_page(server, request, "qwenbridge.switch", {"loaders": loaders})
    extra = {**request.get("extra_data", {}), JOB_KEY: {node_id: loaders[node_id]["text"] for node_id in loaders}}
    if decision.moved and (extra.get("extra_pnginfo") or not _may_expect_a_canvas(request["prompt"])):
        # Savers write the graph that ran and then these entries, and readers take the last of a name.
        # So a picture holds the stock graph even where the client sent no canvas.
        extra["extra_pnginfo"] = {"prompt": request["prompt"], **(extra.get("extra_pnginfo") or {})}
    return request | {"prompt": decision.graph, "extra_data": extra}


def node_type(name: str) -> NodeType:
    if (node := nodes.NODE_CLASS_MAPPINGS.get(name)) is None:
        return NodeType((), is_output_node=True)  # ComfyUI may yet replace it by its successor, which could be anything
    # An output that offers a list of choices has that list as its type.
    outputs = tuple(str(kind) if isinstance(kind, str) else "COMBO" for kind in node.RETURN_TYPES)
    return NodeType(outputs, getattr(node, "OUTPUT_NODE", False) is True)


def _shown(decision: Decision) -> dict[str, dict[str, Any]]:
    """The verdicts as web/qwenbridge.js takes them. Those that a user would not expect go to the log too."""
    loaders = {}
    for node_id, verdict in decision.verdicts.items():
        cautions = list(_torch_cautions(verdict.file)) if verdict.file and verdict.stand_in is None else []
        text = " ".join([verdict.text, *cautions])
        if is_warning := verdict.is_warning or bool(cautions):
            logger.warning("QwenBridge, node %s: %s", node_id, text)
        loaders[node_id] = {
            "title": title_of(decision.graph[node_id]),
            "text": text,
            "is_warning": is_warning,
            "moves": verdict.stand_in is not None,
        }
    return loaders


def _torch_cautions(file: ModelFile) -> Iterator[str]:
    """What the pack's loaders would guard against on torch, and a stock loader does not."""
    model, is_on_mps = file.architecture, machine.is_apple_silicon()
    if isinstance(model, Denoiser) and (problem := torch_engine.missing_family(model.family)):
        yield f"{problem}."
    if isinstance(model, Denoiser) and file.has_fp8 and is_on_mps:
        bf16 = model.family.bf16_file(file.name)
        yield f"torch is reported to fail on fp8 files on a Mac. If it does, use a bf16 file such as {bf16}."
    if isinstance(model, Vae) and model.mps_caution and is_on_mps:
        yield model.mps_caution


def _may_expect_a_canvas(graph: ApiGraph) -> bool:
    """Some packs' nodes take any `extra_pnginfo` to hold a workflow, and fail if it does not."""
    return any(_is_a_packs_saver(name) for name in {node["class_type"] for node in graph.values()})


@cache
def _is_a_packs_saver(name: str) -> bool:
    node: Any = nodes.NODE_CLASS_MAPPINGS.get(name)
    is_a_packs = getattr(node, "RELATIVE_PYTHON_MODULE", None) and node.RELATIVE_PYTHON_MODULE.startswith(
        "custom_nodes"
    )
    return bool(is_a_packs) and "EXTRA_PNGINFO" in str(node.INPUT_TYPES().get("hidden"))


def canvas_of(request: Request) -> dict[str, Any] | None:
    """The workflow as the page draws it. Other clients send none."""
    canvas = ((request.get("extra_data") or {}).get("extra_pnginfo") or {}).get("workflow")
    return canvas if isinstance(canvas, dict) else None


def tell_page(server: PromptServer, request: Request, event: str, fields: dict[str, Any]) -> None:
    """Send an event about a job to the page that is queueing it, if a page is."""
    if canvas_of(request) is not None and request.get("client_id"):
        server.send_sync(event, {"prompt_id": request.get("prompt_id"), **fields}, request["client_id"])


async def _get_settings(request: web.Request) -> web.Response:
    try:
        state = asdict(current_settings()) | {"overridden_by": None if override() is None else VARIABLE}
    except QwenBridgeError as error:
        return web.json_response({"error": str(error)}, status=500)
    return web.json_response(state)


async def _post_settings(request: web.Request) -> web.Response:
    try:
        save_settings(await request.json())
    except (ValueError, OSError) as error:
        return web.json_response({"error": f"The settings were not saved: {error}"}, status=400)
    return await _get_settings(request)
