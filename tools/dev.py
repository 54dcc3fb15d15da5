"""Try, test and measure QwenBridge. Each command first sets up what it needs, in .venv/ and .host/."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

if sys.version_info < (3, 10):  # noqa: UP036  (macOS comes with 3.9)
    sys.exit(f"QwenBridge needs Python 3.10 or newer, and this is {sys.version.split()[0]}. Run it with a newer one.")

from comfy_server import REPOSITORY, ComfyServer, JobError, comfyui_folder
from dev_setup import HOST, PYTHON, SetupError, announce, precompile_mlx_header, provide_chromium, set_up

TOOLS = REPOSITORY / "tools"
OUTPUT = REPOSITORY / "output"
TWO_WORKERS = ("--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder")  # each takes whole files, in order
DEVICE_ARGUMENTS = [] if sys.platform == "darwin" else ["--cpu"]


def demo_workflow(prompt: str, engine: str = "mlx", seed: int = 0) -> dict[str, Any]:
    """The built-in demo, from prompt to saved picture, in API format."""

    def node(class_type: str, **inputs: object) -> dict[str, Any]:
        return {"class_type": class_type, "inputs": inputs}

    files = {"model_name": "built-in demo (shapes)", "text_encoder_name": "none", "vae_name": "none"}
    links = {"model": ["load", 0], "positive": ["encode", 0], "negative": ["encode", 1], "latent_image": ["size", 0]}
    return {
        "load": node("QwenBridgeLoader", **files, engine=engine, quantize="auto", precision="auto"),
        "encode": node(
            "QwenBridgeEncode", clip=["load", 1], prompt=prompt, negative_prompt="", overflow="keep", raw=False
        ),
        "size": node("EmptyLatentImage", width=128, height=128, batch_size=1),
        "sample": node("QwenBridgeSampler", **links, seed=seed, recipe="auto", steps=0, cfg=0, denoise=1),
        "decode": node("VAEDecode", samples=["sample", 0], vae=["load", 2]),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="demo"),
    }


def demo(options: argparse.Namespace) -> int:
    set_up(for_tests=False)
    announce("Starting ComfyUI")
    with tempfile.TemporaryDirectory() as base:
        with ComfyServer(Path(base), arguments=DEVICE_ARGUMENTS, python=PYTHON) as server:
            announce(f"Drawing {options.prompt!r}")
            shown = server.run(demo_workflow(options.prompt, options.engine, options.seed))
        options.output.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(server.saved_file(shown["save"]["images"][0]), options.output)
    for node in ("load", "encode", "sample"):
        for notice in shown[node]["text"]:
            print(notice)
    print(f"Engine: {options.engine}\nPicture: {options.output.resolve()}")
    return 0


def serve(options: argparse.Namespace) -> int:
    set_up(for_tests=False)
    announce("Starting ComfyUI")
    models = comfyui_folder() / "models"
    arguments = [*DEVICE_ARGUMENTS, "--models-directory", str(models), "--output-directory", str(OUTPUT)]
    server = ComfyServer(HOST / "canvas", arguments=arguments + options.rest, python=PYTHON, port=options.port)
    for example in comfyui_folder().glob("input/example.png"):  # the editing workflows open with it
        shutil.copy(example, server.base / "input")
    with server:
        announce(f"Open {server.url} and pick a QwenBridge workflow under Templates. Ctrl+C stops the server.")
        print(f"Models: {models}\nPictures: {OUTPUT}\nLog: {server.log}", flush=True)
        return server.process.wait()


def test(options: argparse.Namespace) -> int:
    set_up(for_tests=True)
    provide_chromium()
    precompile_mlx_header()
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # on Linux, fewer page faults for large tensors
    failures = [
        _check("ruff", "check", "."),
        _check("ruff", "format", "--check", "."),
        check_types(),
        _check("pytest", *TWO_WORKERS, *options.rest),
    ]
    announce(f"Failed: {', '.join(filter(None, failures))}" if any(failures) else "All checks passed")
    return int(any(failures))


def check_types() -> str | None:
    """mypy on the pack and tools/. It sees them through links, as a checkout's name need be no identifier."""
    tools = [path for path in sorted(TOOLS.iterdir()) if path.suffix == ".py" or any(path.glob("*.py"))]
    with tempfile.TemporaryDirectory() as outside:
        links = {"qwenbridge": REPOSITORY} | {path.name: path for path in tools}
        for name, target in links.items():
            Path(outside, name).symlink_to(target, target_is_directory=target.is_dir())
        return _check(
            "mypy",
            f"--config-file={REPOSITORY / 'pyproject.toml'}",
            f"--cache-dir={REPOSITORY / '.mypy_cache'}",
            *(f"--package={Path(name).stem}" for name in links),
            folder=Path(outside),
        )


def bench(options: argparse.Namespace) -> int:
    # Set-up reports on standard error here, so that the output of --json is only JSON.
    if status := subprocess.run([sys.executable, __file__, "setup"], stdout=sys.stderr).returncode:
        return status
    return subprocess.run([PYTHON, TOOLS / "bench" / "__main__.py", *options.rest]).returncode


def workflows(options: argparse.Namespace) -> int:
    set_up(for_tests=False)
    announce("Reading the node schemas from ComfyUI")
    return subprocess.run([PYTHON, "-m", "templates", *["--freeze"] * options.freeze], cwd=TOOLS).returncode


def setup(options: argparse.Namespace) -> int:
    set_up(for_tests=True)
    announce(f"Ready: {PYTHON} and {comfyui_folder()}")
    return 0


def _check(tool: str, *arguments: str, folder: Path = REPOSITORY) -> str | None:
    """Run a tool from the environment, and return its name if it fails."""
    announce(tool)
    return tool if subprocess.run([PYTHON, "-m", tool, *arguments], cwd=folder).returncode else None


def parse(arguments: list[str]) -> argparse.Namespace:
    host = argparse.ArgumentParser(add_help=False)
    host.add_argument(
        "--comfyui", type=Path, metavar="DIR", default=argparse.SUPPRESS, help="use this ComfyUI, without changing it"
    )
    parser = argparse.ArgumentParser(description=__doc__, parents=[host], allow_abbrev=False)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {}
    for command, summary in (
        (setup, "only set up"),
        (demo, "draw a prompt with the built-in demo model"),
        (test, "run ruff, mypy and pytest; further arguments go to pytest"),
        (serve, "start ComfyUI with the pack; further arguments go to ComfyUI"),
        (workflows, "rewrite workflows/ from tools/templates/"),
        (bench, "measure; further arguments go to the benchmark"),
    ):
        commands[command] = subparsers.add_parser(
            command.__name__, help=summary, parents=[host], allow_abbrev=False, add_help=command is not bench
        )
        commands[command].set_defaults(command=command)
    commands[demo].add_argument("prompt", help='such as "a red circle on blue"')
    commands[demo].add_argument("--seed", type=int, default=0)
    commands[demo].add_argument("--engine", choices=["mlx", "torch"], default="mlx")
    commands[demo].add_argument("--output", type=Path, default=OUTPUT / "demo.png", metavar="PNG")
    commands[serve].add_argument("--port", type=int, help="default: a free one")
    commands[workflows].add_argument(
        "--freeze", action="store_true", help="also record them and the node schemas in tests/frozen/, for a release"
    )

    options, rest = parser.parse_known_args(arguments)
    options.rest = rest
    if rest and options.command in (setup, demo, workflows):
        parser.error(f"unrecognized arguments: {' '.join(rest)} (a prompt needs quotes around it)")
    return options


def main() -> int | str:
    options = parse(sys.argv[1:])
    if "comfyui" in options:
        os.environ["COMFYUI_DIR"] = str(options.comfyui.expanduser().resolve())
    # Being terminated must stop the server too, as Ctrl+C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(options.command(options))
    except (SetupError, JobError, OSError) as error:
        return f"error: {error}"
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
