"""Measure QwenBridge against its peers, on made-up weights. Nothing is downloaded."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import runpy
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import psutil

sys.path.pop(0)  # this folder, whose modules would hide other packages
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from comfy_server import comfyui_folder
from dev_setup import PEERS

from bench.host import Setting, isolated
from bench.rows import row, summary, table


class Group(NamedTuple):
    summary: str
    needs_mflux: bool = False
    only_in_full: bool = False


# Each is a module whose `rows(setting)` measures.
GROUPS = {
    "flops": Group("counted FLOPs of whole real-size pictures, at budgets of 11.5 and 27 GB", needs_mflux=True),
    "traffic": Group("counted bytes that a real-size step moves outside products and attention", needs_mflux=True),
    "guidance": Group("FLOPs of a step with a negative prompt or a ControlNet"),
    "routes": Group("seconds for a quantised product, fused and after dequantising"),
    "steps": Group("seconds a step, against mflux", needs_mflux=True),
    "core": Group("seconds a step, against ComfyUI with each of its attentions", only_in_full=True),
    "encoder": Group("prompt to conditioning with Qwen3-4B: time and memory", needs_mflux=True),
    "memory": Group("peak memory from prompt to latent, against mflux", needs_mflux=True),
    "loading": Group("memory for real-size files of Z-Image and Qwen-Image 2.1, and a GGUF header's time"),
    "vae": Group("memory for decoding with a real-size Flux VAE at 1024 x 1024, and with --full at 2048 x 2048"),
    "streaming": Group("real-size files on an 8 GB Mac's budget, and the time of a streamed step"),
    "overhead": Group("what ComfyUI and the bridge add to a step"),
    "inputs": Group("importing the pack, tokenizing, patchifying"),
    "switch": Group("deciding which loaders of a queued graph move to MLX"),
    "scaling": Group("ten times the prompt, the references and the runs"),
    "generation": Group("the prompt enhancer's tokens a second, against mlx-lm"),
    "easycache": Group("steps that EasyCache skips against PSNR, on the demo model: a toy's figures"),
}
OTHER_NAMES = {"writing": "generation"}  # that scripts may have


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python tools/dev.py bench",
        description=__doc__,
        epilog="groups:\n" + "\n".join(f"  {name:12}{group.summary}" for name, group in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="measure only these")
    parser.add_argument("--full", action="store_true", help="time and measure at real sizes; for a large Mac")
    parser.add_argument("--json", action="store_true", help="print one object with `machine` and `rows`")
    options = parser.parse_args()
    options.groups = [OTHER_NAMES.get(name, name) for name in options.groups]
    if unknown := [name for name in options.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}. Choose from: {', '.join(GROUPS)}.")
    options.groups = options.groups or [name for name in GROUPS if options.full or not GROUPS[name].only_in_full]
    return options


def prepare_the_cpu() -> None:
    """One thread for everyone, and torch's BLAS for MLX, whose own is some forty times slower on Linux."""
    torch = importlib.util.find_spec("torch")
    if sys.platform == "linux" and torch and torch.origin:
        os.environ["LD_PRELOAD"] = str(Path(torch.origin).parent / "lib" / "libtorch_cpu.so")
        os.environ["OMP_NUM_THREADS"] = "1"


def machine() -> dict[str, Any]:
    import mlx.core as mx

    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    packages = ("mlx", "mlx-lm", "torch", "transformers", "tokenizers")
    return {
        "processor": names[0].partition(": ")[2] if names else mx.device_info().get("device_name"),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "system": platform.platform(),
        "mlx_device": mx.default_device().type.name,
        "python": platform.python_version(),
        "comfyui": runpy.run_path(str(comfyui_folder() / "comfyui_version.py"))["__version__"],
        **{name: importlib.metadata.version(name) for name in packages},
        **{each.name: each.version for each in importlib.metadata.distributions(name="mflux", path=[str(PEERS)])},
    }


def main() -> bool:
    options = parse()
    if any(GROUPS[name].needs_mflux for name in options.groups) and not (PEERS / "mflux").is_dir():
        sys.exit("The peer mflux is missing. It needs Python 3.11 or newer: with that, run python tools/dev.py setup.")
    prepare_the_cpu()
    os.environ.update(HF_HUB_OFFLINE="1")
    hardware, rows, start = machine(), [], time.monotonic()
    if not options.json:
        print(", ".join(f"{name} {value}" for name, value in hardware.items()), end="\n\n")
    for name in options.groups:
        print(f"==> {name}: {GROUPS[name].summary}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(prefix="qwenbridge-bench-") as folder:
            try:
                measured = isolated(f"{name}.rows", Setting(Path(folder), options.full))
            except (RuntimeError, OSError) as error:  # a peer disagrees, or memory or the disk is full
                traceback.print_exc()
                measured = [row(name, "can be measured", False, error=str(error))]
        rows += measured
        if not options.json:
            print(table(measured), end="\n\n", flush=True)
    minutes = round((time.monotonic() - start) / 60, 1)
    if options.json:
        print(json.dumps({"machine": hardware, "full": options.full, "minutes": minutes, "rows": rows}, indent=2))
    else:
        print(f"{summary(rows)}. It took {minutes} minutes.")
    return any("error" in each for each in rows)


if __name__ == "__main__":
    sys.exit(main())
