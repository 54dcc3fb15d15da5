"""A real ComfyUI server on loopback with this pack in it, for the demo and the tests. Standard library only."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
PACK_FOLDER = "ComfyUI-QwenBridge"
STARTUP_SECONDS = 300
JOB_SECONDS = 900

# A proxy from the environment must not see requests to loopback.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class JobError(RuntimeError):
    """ComfyUI rejected a workflow, or a node failed."""

    def __init__(self, message: str, node_type: str | None = None) -> None:
        super().__init__(message)
        self.node_type = node_type


def comfyui_folder() -> Path:
    """The ComfyUI to run: the one that COMFYUI_DIR names, else the one that set-up unpacks."""
    return Path(os.environ.get("COMFYUI_DIR", REPOSITORY / ".host" / "ComfyUI")).resolve()


def _free_port(wanted: int | None) -> int:
    """Raises if the wanted port is taken, or whatever listens there would pass for the new server."""
    with socket.create_server(("127.0.0.1", wanted or 0)) as probe:
        return int(probe.getsockname()[1])


class ComfyServer:
    """Runs ComfyUI with everything it writes kept under `base`, so that its own folder stays untouched."""

    def __init__(
        self,
        base: Path,
        *,
        packs: Mapping[str, Path] | None = None,
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        python: str = sys.executable,
        port: int | None = None,
    ) -> None:
        self.base = base
        self.port = _free_port(port)
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = base / "server.log"
        for folder in ("custom_nodes", "input", "user"):
            (base / folder).mkdir(parents=True, exist_ok=True)
        for name, source in ({PACK_FOLDER: REPOSITORY} if packs is None else packs).items():
            link = base / "custom_nodes" / name
            link.unlink(missing_ok=True)
            link.symlink_to(source, target_is_directory=True)
        self._command = [python, str(comfyui_folder() / "main.py"), "--listen", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--base-directory", str(base), "--database-url", "sqlite:///:memory:"]
        self._command += ["--disable-api-nodes", *arguments]
        self._environment = {**os.environ, **(environment or {})}
        if "COMFYUI_DIR" in os.environ:
            self._environment["PYTHONDONTWRITEBYTECODE"] = "1"

    def __enter__(self) -> "ComfyServer":
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self._command, cwd=self.base, env=self._environment, stdout=log, stderr=log)
        with ExitStack() as on_failure:
            on_failure.callback(self.__exit__)
            self._wait_until_ready()
            on_failure.pop_all()
        return self

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + STARTUP_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.get("/system_stats")
            except OSError:
                time.sleep(0.2)
            else:
                return
        raise ChildProcessError(f"ComfyUI did not start:\n{self.log.read_text(errors='replace')[-4000:]}")

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def get(self, path: str) -> Any:
        with _opener.open(self.url + path, timeout=60) as response:
            return json.load(response)

    def post(self, path: str, body: object) -> Any:
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with _opener.open(request, timeout=60) as response:
            return json.loads(response.read() or b"null")

    def submit(self, workflow: Mapping[str, Any], **fields: object) -> str:
        """Queue a workflow in API format and return its id."""
        try:
            return str(self.post("/prompt", {"prompt": workflow, **fields})["prompt_id"])
        except urllib.error.HTTPError as error:
            raise JobError(error.read().decode()) from None

    def wait(self, job: str) -> dict[str, Any]:
        """What each node of a job showed, by node id."""
        deadline = time.monotonic() + JOB_SECONDS
        while not (history := self.get(f"/history/{job}")):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job took more than {JOB_SECONDS} s. See {self.log}.")
            time.sleep(0.05)
        for kind, event in history[job]["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                raise JobError(event.get("exception_message", "interrupted"), event["node_type"])
        return dict(history[job]["outputs"])

    def run(self, workflow: Mapping[str, Any], **fields: object) -> dict[str, Any]:
        return self.wait(self.submit(workflow, **fields))

    def saved_file(self, image: Mapping[str, str]) -> Path:
        """Where an entry of a node's `images` lies."""
        return self.base / image["type"] / image["subfolder"] / image["filename"]
