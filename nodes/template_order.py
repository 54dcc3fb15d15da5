"""Puts the demo first among our workflows under Templates.

ComfyUI lists a pack's workflows in the file system's order, which is arbitrary, and the page shows them as listed.
So no file name can do this, and an aiohttp middleware sorts our own entry in that one reply.
"""

import json

from aiohttp import web
from aiohttp.typedefs import Handler

ROUTES = ("/workflow_templates", "/api/workflow_templates")
DEMO = "QwenBridge - demo"


@web.middleware
async def sort_our_templates(request: web.Request, handler: Handler) -> web.StreamResponse:
    response = await handler(request)
    if request.path in ROUTES and isinstance(response, web.Response) and response.content_type == "application/json":
        packs = json.loads(response.text or "null")
        if isinstance(packs, dict):
            response.text = json.dumps({pack: _sorted_if_ours(names) for pack, names in packs.items()})
    return response


def _sorted_if_ours(names: object) -> object:
    """The demo, the others that need no model file, then each model's together."""
    if not isinstance(names, list) or DEMO not in names:
        return names
    return sorted(names, key=lambda name: (name != DEMO, not name.startswith("QwenBridge"), name.casefold()))
