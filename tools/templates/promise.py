"""What saved workflows rely on in the nodes' schemas, and how a later schema would break them."""

from collections.abc import Iterator

from .canvas import GROWING, WIDGET_TYPES, Json

_KEPT_OPTIONS = ("min", "max", "options", "control_after_generate")


def promised(schemas: Json) -> Json:
    """The pack's nodes without their wording. `schemas` is /object_info from a server with no model files."""
    return {
        node: {"inputs": list(_inputs(schema)), "outputs": schema["output"]}
        for node, schema in schemas.items()
        if node.startswith("QwenBridge")
    }


def _inputs(schema: Json) -> Iterator[Json]:
    for group in ("required", "optional"):
        for name, (kind, options) in schema["input"].get(group, {}).items():
            kept = {key: options[key] for key in _KEPT_OPTIONS if key in options}
            if kind == GROWING:
                kept["options"] = options["template"]["names"]
            yield {"name": name, "type": kind, "required": group == "required", **kept}


def breaches(frozen: Json, current: Json) -> Iterator[str]:
    """Each way in which a workflow saved under `frozen` could fail under `current`."""
    for node, old in frozen.items():
        if (new := current.get(node)) is None:
            yield f"{node} is gone."
            continue
        if new["outputs"][: len(old["outputs"])] != old["outputs"]:
            yield f"{node} has other outputs."
        # A saved workflow holds its widgets' values as a list.
        if _widgets(new)[: len(_widgets(old))] != _widgets(old):
            yield f"{node} has its widgets in another order."
        inputs = {each["name"]: each for each in new["inputs"]}
        for before in old["inputs"]:
            if not _accepts(inputs.pop(before["name"], None), before):
                yield f"{node}.{before['name']} no longer takes all that it took."
        yield from (f"{node}.{name} is new, so it must be optional." for name in inputs if inputs[name]["required"])


def _widgets(node: Json) -> list[tuple[str, bool]]:
    return [(each["name"], "control_after_generate" in each) for each in node["inputs"] if each["type"] in WIDGET_TYPES]


def _accepts(now: Json | None, before: Json) -> bool:
    infinity = float("inf")
    return (
        now is not None
        and now["type"] == before["type"]
        and now["required"] <= before["required"]
        and now.get("min", -infinity) <= before.get("min", -infinity)
        and now.get("max", infinity) >= before.get("max", infinity)
        and set(now.get("options", ())) >= set(before.get("options", ()))
    )
