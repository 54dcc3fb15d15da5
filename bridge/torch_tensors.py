"""A checkpoint as a state dict of torch tensors, under the names and in the shapes of ComfyUI's single files."""

import json
from typing import Any

import comfy.quant_ops
import comfy.utils
import torch

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.formats import COMFYUI_FORMATS, Stored
from ..checkpoints.memory import Plan
from ..checkpoints.source import FileTensor
from ..errors import QwenBridgeError
from . import machine

_TYPES_THAT_NUMPY_LACKS = {"BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


def foreign_format(checkpoint: Checkpoint[Any]) -> str | None:
    """The name of a format in the file that ComfyUI has no layers for."""
    names = (part.format.name for parts in checkpoint.tensors.values() for part in parts)
    return next((name for name in names if name not in COMFYUI_FORMATS), None)


def is_single_file(checkpoint: Checkpoint[Any]) -> bool:
    """Whether ComfyUI's own loaders can take it by its path. They join a weight's pieces themselves."""

    def in_file(stored: Stored) -> str:
        return stored.parts["weight"].name.removeprefix("model.diffusion_model.").replace("_norm.scale", "_norm.weight")

    return len(checkpoint.source.paths) == 1 and all(
        len(pieces) > 1 or in_file(pieces[0]) in (name, f"model.{name}") for name, pieces in checkpoint.tensors.items()
    )


def state_dict(checkpoint: Checkpoint[Any]) -> dict[str, torch.Tensor]:
    """Mapped as ComfyUI maps files, and each quantised layer with the marker that core's layers read."""
    files = {path: comfy.utils.load_torch_file(str(path)) for path in checkpoint.source.paths}

    def read(tensor: FileTensor) -> torch.Tensor:
        return files[tensor.path][tensor.name]

    # An old scaled file asks for full-precision products by the size of its flag.
    flags = (tensor for name, tensor in checkpoint.source.tensors.items() if name.endswith("scaled_fp8"))
    is_full_precision = any(read(flag).numel() == 2 for flag in flags)
    defaults = {"full_precision_matrix_mult": True} if is_full_precision else {}
    tensors = {}
    for name, pieces in checkpoint.tensors.items():
        if not any(piece.description for piece in pieces):
            parts = [_arranged(piece, read(piece.parts["weight"])) for piece in pieces]
            tensors[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
            continue
        stored, layer = _whole(checkpoint, name, pieces), name.removesuffix(".weight")
        tensors |= {f"{layer}.{role}": read(tensor) for role, tensor in stored.parts.items()}
        marker = json.dumps({**defaults, **stored.description}).encode()
        tensors[f"{layer}.comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
    return tensors


def dense_state_dict(checkpoint: Checkpoint[Any]) -> dict[str, torch.Tensor]:
    """For a model whose torch layers know no quantised format. Nothing else in its file is read."""
    return {name: _dense(checkpoint, name) for name in checkpoint.tensors}


def _dense(checkpoint: Checkpoint[Any], name: str) -> torch.Tensor:
    pieces = checkpoint.tensors[name]
    stored = next((each for each in pieces if each.format.name not in COMFYUI_FORMATS or each.description), None)
    if stored is None:
        parts = [_arranged(piece, _as_read(piece.parts["weight"])) for piece in pieces]
        return torch.cat(parts) if len(parts) > 1 else parts[0]
    if obstacle := machine.mlx_obstacle():
        raise QwenBridgeError(
            f"In {checkpoint.name}, {name} is {stored.format.name}, which takes MLX to read. {obstacle} "
            "Or use the model's bf16 file."
        )
    from ..engine.runtime import Runtime, to_numpy
    from ..engine.weights import Weights

    return torch.tensor(to_numpy(Weights(checkpoint, Plan("float32"), Runtime("float32"), kept=None).tensor(name)))


def _as_read(stored: FileTensor) -> torch.Tensor:
    tensor = torch.tensor(stored.read())
    return tensor.view(_TYPES_THAT_NUMPY_LACKS.get(stored.dtype, tensor.dtype))


def _arranged(stored: Stored, tensor: torch.Tensor) -> torch.Tensor:
    if stored.is_channels_last:
        tensor = tensor.movedim(-1, 1).contiguous()
    if stored.is_swapped:
        tensor = torch.cat(tensor.chunk(2)[::-1])
    return tensor if tensor.shape == stored.shape else tensor.reshape(stored.shape)


def _whole(checkpoint: Checkpoint[Any], name: str, pieces: tuple[Stored, ...]) -> Stored:
    if len(pieces) > 1:
        cause = "is quantised in separate parts"
    elif pieces[0].is_swapped:
        cause = "is quantised in diffusers' order"
    elif pieces[0].format.name not in comfy.quant_ops.QUANT_ALGOS:
        cause = f"is {pieces[0].format.name}"
    else:
        return pieces[0]
    raise QwenBridgeError(
        f"In {checkpoint.name}, {name} {cause}, which this ComfyUI cannot read. "
        "Set engine to mlx, or use the model's bf16 file."
    )
