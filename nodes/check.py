"""The node that runs the self-check. The canvas gets its table as `ui["qwenbridge_table"][0]`."""

import uuid
from typing import Any

import torch
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.utils import ProgressBar
from comfy_api.latest import io

from .. import host
from ..bridge import machine
from ..errors import QwenBridgeError
from ..loading.folders import MODELS, NONE, TEXT_ENCODERS, VAES, ModelFolders
from ..notices import logger, warn
from .base import CATEGORY, Node

FILES = ModelFolders((*MODELS.folders, *TEXT_ENCODERS.folders, *VAES.folders))


class Check(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QwenBridgeCheck",
            display_name="QwenBridge Check",
            category=CATEGORY,
            description="Checks that MLX computes every model and number format correctly on this machine, and "
            "shows a table to paste into a bug report. Needs no download.",
            is_output_node=True,
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=[NONE, *FILES.names()],
                    default=NONE,
                    optional=True,
                    tooltip="none checks everything on made-up weights. A diffusion model, text encoder or VAE "
                    "checks one block of that file instead. The table does not name the file.",
                ),
            ],
            outputs=[io.String.Output(display_name="report", tooltip="The table, as text.")],
        )

    @classmethod
    def validate_inputs(cls, model_name: str = NONE) -> bool:
        """A name that is not listed passes: running refuses it, and says where the file goes."""
        return True

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        """Never the same, so that it runs every time."""
        return uuid.uuid4().hex

    @classmethod
    def run(cls, model_name: str = NONE) -> io.NodeOutput:
        if obstacle := machine.mlx_obstacle():
            raise QwenBridgeError(f"The check runs on MLX. {obstacle}")
        from ..selfcheck.run import run_check

        model = None if model_name == NONE else FILES.path(model_name, f"Or choose {NONE}.")
        lines, bar = [], ProgressBar(1)

        def show(line: str) -> None:
            lines.append(line)
            logger.info("%s", line)  # if Metal ends ComfyUI, the log still tells how far it came

        versions = {"ComfyUI": host.comfyui_release(), "torch": str(torch.__version__)}
        if not run_check(model, show, throw_exception_if_processing_interrupted, bar.update_absolute, versions):
            warn("The check failed, so pictures from MLX may be wrong. Please send this table in a bug report.")
        table = "\n".join(lines)
        return io.NodeOutput(table, ui={"qwenbridge_table": [table]})
