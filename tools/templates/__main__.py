"""Rewrites workflows/. With --freeze, also records the workflows and schemas as this version's promise."""

import argparse
import json
import re
import tempfile
from pathlib import Path

from comfy_server import REPOSITORY, ComfyServer

from .canvas import Json, api_format, canvas_format
from .definitions import WORKFLOWS
from .promise import promised
from .thumbnails import thumbnail


def write_workflows(schemas: Json) -> None:
    folder = _emptied(REPOSITORY / "workflows")
    for workflow in WORKFLOWS:
        _write(folder / f"{workflow.name}.json", canvas_format(workflow, schemas))
        thumbnail(workflow).save(folder / f"{workflow.name}.jpg", quality=85)


def freeze(schemas: Json) -> None:
    (version,) = re.findall(r'^version = "(.+)"', (REPOSITORY / "pyproject.toml").read_text("utf-8"), re.MULTILINE)
    folder = _emptied(REPOSITORY / "tests" / "frozen" / version)
    _write(folder / "schemas.json", promised(schemas))
    for workflow in WORKFLOWS:
        formats = {"canvas": canvas_format(workflow, schemas), "api": api_format(workflow, schemas)}
        _write(folder / f"{workflow.name}.workflow.json", formats)


def _emptied(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for stale in (*folder.glob("*.json"), *folder.glob("*.jpg")):
        stale.unlink()
    print(f"Writing {folder}")
    return folder


def _write(path: Path, content: Json) -> None:
    path.write_text(_readable(content) + "\n", "utf-8")


def _readable(value: object, indent: str = "") -> str:
    """JSON with whatever fits on one line."""
    line, inner = json.dumps(value, ensure_ascii=False), indent + "  "
    if len(line) > 120 and isinstance(value, dict):
        entries = (f"{inner}{json.dumps(key)}: {_readable(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
    if len(line) > 120 and isinstance(value, list):
        return "[\n" + ",\n".join(inner + _readable(item, inner) for item in value) + f"\n{indent}]"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py workflows", description=__doc__)
    parser.add_argument("--freeze", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as base, ComfyServer(Path(base), arguments=["--cpu"]) as server:
        schemas = server.get("/object_info")
    write_workflows(schemas)
    if options.freeze:
        freeze(schemas)


main()
