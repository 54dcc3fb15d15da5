"""Runs a measurement in a fresh process that has ComfyUI and the pack, so that none inherits another's memory."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from comfy_server import REPOSITORY, comfyui_folder
from dev_setup import PEERS


@dataclass(frozen=True)
class Setting:
    folder: Path  # ComfyUI's base folder for one group of rows, deleted afterwards
    full: bool

    def model_file(self, kind: str, name: str) -> Path:
        return self.folder / "models" / kind / f"{name}.safetensors"


def isolated(function: str, setting: Setting, *arguments: Any) -> Any:
    """`function(setting, *arguments)`, where `function` is named as `module.function` of this package."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_call, function, setting, *arguments).result()


def side_by_side(setting: Setting, *calls: tuple[Any, ...]) -> list[Any]:
    """Each call is a function's name and its arguments, for `isolated`. Only for what is not timed."""
    has_room = not setting.full and psutil.virtual_memory().total >= 24e9
    with ThreadPoolExecutor(2 if has_room else 1) as lanes:
        return list(lanes.map(lambda call: isolated(call[0], setting, *call[1:]), calls))


def _call(function: str, setting: Setting, *arguments: Any) -> Any:
    os.dup2(2, 1)  # standard output is for the results alone
    sys.dont_write_bytecode = "COMFYUI_DIR" in os.environ
    sys.path.insert(0, str(comfyui_folder()))
    sys.path.append(str(PEERS))
    options = importlib.import_module("comfy.cli_args").args
    options.cpu = sys.platform != "darwin"
    options.base_directory = str(setting.folder)
    importlib.import_module("utils.install_util")  # claims the name before ComfyUI puts comfy/utils.py ahead of it
    link = setting.folder / "packages" / "qwenbridge"  # the checkout's own name need be no identifier
    if not link.exists():
        link.parent.mkdir()
        link.symlink_to(REPOSITORY, target_is_directory=True)
    sys.path.insert(0, str(link.parent))
    module, _, name = function.partition(".")
    try:
        return getattr(importlib.import_module(f"bench.{module}"), name)(setting, *arguments)
    except ValueError as error:  # the pack's own kind could not be unpickled where the pack is not imported
        raise RuntimeError(str(error)) from error
