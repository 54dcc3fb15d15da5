"""Every question about the machine: what it is, whether MLX works, which engine follows, and how much memory it has.

`qwenbridge check` asks without a ComfyUI, so torch and ComfyUI are imported only by the questions about them.
"""

import importlib
import math
import os
import platform
import re
import sys
from typing import TYPE_CHECKING, NamedTuple

from ..checkpoints.architecture import Role
from ..checkpoints.memory import Plan
from ..errors import QwenBridgeError

if TYPE_CHECKING:
    import torch

ENGINES = ("auto", "mlx", "torch")
BUDGET_VARIABLE = "QWENBRIDGE_MEMORY_GB"
_DEVICE_FUNCTIONS = {"diffusion model": "get_torch_device", "text encoder": "text_encoder_device", "VAE": "vae_device"}


class Engine(NamedTuple):
    name: str  # "mlx" or "torch"
    why: str = ""  # why a Mac is not on MLX, and how to get there

    def __str__(self) -> str:
        return f"Engine: {self.name}. {self.why}".strip()


def identity() -> tuple[str, str, str]:
    """The system, the processor that Python was built for, and the kernel's version line."""
    return platform.system(), platform.machine(), platform.version()


def is_apple_silicon() -> bool:
    return identity()[:2] == ("Darwin", "arm64")


def chip() -> str:
    """What MLX computes on, such as "Apple M1 Max". MLX must load."""
    from ..engine.device import device_name

    return device_name()


def system_version() -> str:
    """Only its numbers: whoever builds a kernel may add their own name."""
    if version := platform.mac_ver()[0]:
        return f"macOS {version}"
    return f"{identity()[0]} {re.split('[^0-9.]', platform.release())[0]}"


def torch_device(role: Role) -> "torch.device":
    """Where ComfyUI would run such a model on torch."""
    import comfy.model_management

    return getattr(comfy.model_management, _DEVICE_FUNCTIONS[role])()


def fp8_problem(device: "torch.device") -> str | None:
    """What keeps torch from using fp8 numbers there, if anything. MPS has lacked them in most of its versions."""
    import torch

    try:
        torch.zeros(1, dtype=torch.float8_e4m3fn).to(device).float()
    except (RuntimeError, TypeError) as error:
        return str(error).partition("\n")[0]
    return None


def mlx_problem() -> str | None:
    """What keeps MLX from loading, if anything."""
    try:
        importlib.import_module("..engine.runtime", __package__)
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    return None


def choose_engine(wanted: str) -> Engine:
    if wanted not in ENGINES:
        raise QwenBridgeError(f"There is no engine {wanted!r}. Choose one of: {', '.join(ENGINES)}.")
    if wanted == "torch":
        return torch_because("The loader's engine is set to torch; set it to auto for MLX.")
    if wanted == "auto" and not is_apple_silicon():
        return torch_because("")
    if mlx_problem() is None:
        return Engine("mlx")
    if wanted == "auto":
        return torch_because("")
    raise QwenBridgeError(f"engine is mlx, but {mlx_obstacle()} Or set engine to auto.")


def mlx_obstacle() -> str | None:
    """Why MLX cannot be used, with the remedy."""
    problem = mlx_problem()
    return None if problem is None else _obstacle() or _missing_mlx(problem)


def torch_because(reason: str) -> Engine:
    """The torch engine. A Mac is told what stands between it and MLX: the machine, or else `reason`."""
    if identity()[0] != "Darwin":
        return Engine("torch")
    if obstacle := _obstacle():
        return Engine("torch", obstacle)
    problem = mlx_problem()
    return Engine("torch", reason if problem is None else _missing_mlx(problem))


def _obstacle() -> str | None:
    system, processor, kernel = identity()
    if system != "Darwin" or processor == "arm64":
        return None
    if "ARM64" in kernel:
        return (
            "MLX needs an arm64 Python, and this Intel one runs under Rosetta. Reinstall ComfyUI with an arm64 Python."
        )
    return "MLX needs Apple Silicon, and this Mac has an Intel processor."


def _missing_mlx(problem: str) -> str:
    package = "mlx" if identity()[0] == "Darwin" else '"mlx[cpu]"'
    return f'MLX does not load ({problem}). Run "{sys.executable}" -m pip install -U {package} and restart ComfyUI.'


def physical_memory() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    import psutil  # for Windows. It comes with ComfyUI, and not with the pack

    return int(psutil.virtual_memory().total)


def memory_budget() -> int:
    """Bytes that MLX models may take: the user's figure, else Metal's recommended working set, else all memory."""
    if text := os.environ.get(BUDGET_VARIABLE):
        try:
            gigabytes = float(text)
        except ValueError:
            gigabytes = math.nan
        if not 0 < gigabytes < math.inf:
            raise QwenBridgeError(f"{BUDGET_VARIABLE} is {text!r}. Set it to a number of gigabytes, such as 11.5.")
        if gigabytes > (installed := physical_memory() / 1e9):
            raise QwenBridgeError(
                f"{BUDGET_VARIABLE} is {text!r}, more than this machine has ({installed:.1f} GB). "
                "Set it to a smaller number of gigabytes, or unset it."
            )
        return int(gigabytes * 1e9)
    from ..engine.runtime import recommended_working_set

    return recommended_working_set() or physical_memory()


def is_gpu() -> bool:
    from ..engine import device

    return device.is_gpu()


def fastest_plan() -> Plan:
    """How this machine likes to compute. MLX must load.

    M1 and M2 have no hardware for bfloat16. A CPU's quantised product is slow enough for dequantising first to win
    from a few dozen rows. Metal's moves fewer bytes, and rounds each weight once where its `dequantize` does so twice.
    `bench --full routes` times both.
    """
    precision = "float16" if re.match(r"Apple M[12]\b", chip()) else "bfloat16"
    return Plan(precision, dequantize_from=None if is_gpu() else 64)
