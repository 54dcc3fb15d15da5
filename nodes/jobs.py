"""What the page cannot learn from ComfyUI: a job's id as it is queued, and what a cached node showed when it ran.

ComfyUI does not call a cached node. So what a node shows is kept here under its signature, which covers its inputs
and those of all nodes before it, and another job finds it again under any node id.
"""

import hashlib
import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web
from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ..switch.graph import ApiGraph
from ..switch.hook import Request, canvas_of, tell_page

Ui = Mapping[str, list[Any]]

REPLY_KEY = "qwenbridge_stream"  # in a node's ui
SAVED_REPLIES = "qwenbridge_replies"  # in a workflow's `extra`: each enhancer's result, by node id
_MOST_RECORDS = 512
_SPARE_CANVASES = 16  # for the jobs that are still being validated, and so are not in the queue


@dataclass
class _Record:
    prompt_id: str
    ui: dict[str, list[Any]] = field(default_factory=dict)


_records: dict[str, _Record] = {}  # by signature, the least recently used first
_canvases: dict[str, dict[str, Any]] = {}  # by job: the very workflow that savers write into its pictures


def install_jobs(server: PromptServer) -> None:
    """Call it before `install_switch`, whose handler needs the job's id and changes the nodes' types."""
    server.add_on_prompt_handler(partial(_on_prompt, server))
    server.routes.get("/qwenbridge/jobs/{prompt_id}")(partial(_get_records, server))


def send_from_running_node(event: str, **fields: object) -> None:
    """Tell the canvas about whichever node is running, ours or not, when there is a server."""
    server, context = getattr(PromptServer, "instance", None), get_executing_context()
    if server and context:
        server.send_sync(event, {"prompt_id": context.prompt_id, "node": context.node_id, **fields}, server.client_id)


def remember(ui: Ui) -> None:
    """Add to what the running node has shown in this job."""
    server, context = getattr(PromptServer, "instance", None), get_executing_context()
    if not (server and context):
        return
    key = signature(_graph_of(server, context.prompt_id), context.node_id, {})
    record = _records.pop(key, None)
    if record is None or record.prompt_id != context.prompt_id:
        record = _Record(context.prompt_id)
    _records[key] = record
    record.ui = record.ui | {name: [*record.ui.get(name, []), *values] for name, values in ui.items()}
    for oldest in list(_records)[:-_MOST_RECORDS]:
        del _records[oldest]
    if REPLY_KEY in ui:
        save_replies()


def save_replies() -> None:
    """Write the enhancers' results, cached ones too, into the workflow of the running job's pictures."""
    server, context = getattr(PromptServer, "instance", None), get_executing_context()
    if not (server and context and (canvas := _canvases.get(context.prompt_id))):
        return
    replies = {}
    for node_id, (key, record) in _recalled(_graph_of(server, context.prompt_id)).items():
        _records[key] = _records.pop(key)
        if REPLY_KEY in record.ui:
            replies[node_id] = record.ui[REPLY_KEY]
    canvas["extra"] = {**(canvas.get("extra") or {}), SAVED_REPLIES: replies}


def signature(graph: ApiGraph, node_id: str, known: dict[str, str]) -> str:
    """The same for two nodes that ComfyUI's cache takes for one. `known` gathers those that are worked out."""
    if node_id not in known:
        known[node_id] = node_id  # ends a loop, which a branch that leads to no output may hold
        if node := graph.get(node_id):
            inputs = {
                name: [signature(graph, value[0], known), value[1]] if is_link(value) else value
                for name, value in node.get("inputs", {}).items()
            }
            known[node_id] = hashlib.sha256(
                json.dumps([node["class_type"], inputs], sort_keys=True).encode()
            ).hexdigest()
    return known[node_id]


def _recalled(graph: ApiGraph) -> dict[str, tuple[str, _Record]]:
    known: dict[str, str] = {}
    keys = {node_id: signature(graph, node_id, known) for node_id in graph}
    return {node_id: (key, record) for node_id, key in keys.items() if (record := _records.get(key))}


def _graph_of(server: PromptServer, prompt_id: str) -> ApiGraph:
    """The graph of a job that is running or has ended."""
    running, _ = server.prompt_queue.get_current_queue_volatile()
    jobs = [job for job in running if job[1] == prompt_id]
    jobs = jobs or [ended["prompt"] for ended in server.prompt_queue.get_history(prompt_id).values()]
    return jobs[0][2] if jobs else {}


def _on_prompt(server: PromptServer, request: Request) -> Request:
    if (canvas := canvas_of(request)) is None:
        return request
    request = request | {"prompt_id": request.get("prompt_id") or str(uuid.uuid4())}
    queued = {job[1] for jobs in server.prompt_queue.get_current_queue_volatile() for job in jobs}
    for ended in set(list(_canvases)[:-_SPARE_CANVASES]) - queued:
        del _canvases[ended]
    _canvases[request["prompt_id"]] = canvas
    (canvas.get("extra") or {}).pop(SAVED_REPLIES, None)  # those are an earlier job's
    types = {node_id: node.get("class_type") for node_id, node in request["prompt"].items()}
    tell_page(server, request, "qwenbridge.queued", {"workflow_id": canvas.get("id"), "types": types})
    return request


async def _get_records(server: PromptServer, request: web.Request) -> web.Response:
    recalled = _recalled(_graph_of(server, request.match_info["prompt_id"]))
    return web.json_response({node_id: vars(record) for node_id, (_, record) in recalled.items()})
