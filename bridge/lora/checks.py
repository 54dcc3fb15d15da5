"""Whether a LoRA's patches fit a model, on either engine. Core would only log, and draw as if there were none."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import host
from ...checkpoints.source import Shape
from ...errors import QwenBridgeError

_OUTPUT_LAYER = re.compile(r"diffusion_model\.(proj_out|final_layer\d?\.linear)\.(weight|bias)")


def check_patches(patches: Mapping[Any, Any], model: torch.nn.Module) -> None:
    weights = model.state_dict()
    # Load LoRA hands one set of patches first to the denoiser and then to the text encoder, so each also gets the
    # other's. A LoRA has missed only if no patch in the set is for the other one, and none fits this one. An encoder
    # cannot tell which are the denoiser's, so for it only an empty set counts.
    own = ("diffusion_model.",) if hasattr(model, "diffusion_model") else ()
    if all(key.startswith(own) and key not in weights for key, _, _ in map(host.patch_target, patches)):
        raise QwenBridgeError(
            "No layer of this LoRA matches the model. Check that it was made for this model, "
            "and load it with QwenBridge LoRA, which knows more naming styles."
        )
    misfits = []
    for target, change in patches.items():
        name, offset, _ = host.patch_target(target)
        if name not in weights:
            continue
        shape = list(_weight_shape(model, name))
        if offset is not None:
            axis, start, length = offset
            shape[axis] = min(length, shape[axis] - start)
        if (found := _misfit(host.read_change(change), tuple(shape))) is not None:
            misfits.append((name, found, shape))
    if misfits:
        # Another model's output layer may be a multiple of this one's too, so the other layers speak first.
        name, found, shape = min(misfits, key=lambda misfit: _OUTPUT_LAYER.fullmatch(misfit[0]) is not None)
        check_output_heads(model, name, found)
        raise QwenBridgeError(
            f"The LoRA does not fit this model: its {name} is {found}, where the model's is {shape}. "
            "It was made for another model or size. Choose a LoRA for this one."
        )


def check_output_heads(model: torch.nn.Module, name: str, found: Sequence[int]) -> None:
    """Parallel Decoding Distillation replaces the output layer with N: as [N, rows, columns] or [N * rows, columns]."""
    if not _OUTPUT_LAYER.fullmatch(name):
        return
    rows, *columns = _weight_shape(model, name)
    heads = math.prod(found) // (rows * math.prod(columns))
    if heads > 1 and list(found) in ([heads, rows, *columns], [heads * rows, *columns]):
        raise QwenBridgeError(
            f"This is a PDD acceleration LoRA with {heads} output heads, among which each step must choose, and "
            "QwenBridge cannot do that. Use a conversion of it with a single head, or another acceleration LoRA."
        )


def _weight_shape(model: torch.nn.Module, name: str) -> Shape:
    # From the module: a state dict holds quantised weights packed, and one that loads on demand has none yet.
    module, _, ending = name.rpartition(".")
    layer: Any = model.get_submodule(module)
    if ending == "weight" and hasattr(layer, "in_features"):
        return layer.out_features, layer.in_features
    return tuple(getattr(layer, ending).shape)


def _misfit(change: host.Change | None, shape: Shape) -> list[int] | None:
    """The shape that `change` is for, where that is not `shape`."""
    middle = None
    match change:
        case None:
            return None
        case host.Whole():
            return None if tuple(change.tensor.shape) == shape else list(change.tensor.shape)
        case host.Lora():
            products, middle = [product_shape(change.up, change.down)], change.mid
        case host.Loha():
            products = [product_shape(change.w1_a, change.w1_b), product_shape(change.w2_a, change.w2_b)]
            middle = change.t1
        case host.Lokr():
            first, second = kronecker_shapes(change)
            sides = [a * b for a, b in zip(first, second, strict=True)] if len(first) == len(second) == 2 else first
            products, middle = [sides], change.t2
        case host.Glora():
            orders = [product_shape(change.b1, change.b2), product_shape(change.b2, change.b1)]  # trainers differ
            products = [] if _as_matrix(shape) in orders else orders
        case host.Oft():
            products = [[math.prod(change.blocks.shape[-3:-1]), _as_matrix(shape)[1]]]
    if middle is not None:  # a factored convolution kernel, which none of these models has
        return list(middle.shape)
    misfits = [product for product in products if product != _as_matrix(shape)]
    rows, columns = _as_matrix(shape)
    magnitudes = change.dora_scale
    fitting = ([rows, 1], [1, columns])  # core would broadcast a plain vector the wrong way
    if magnitudes is not None and (magnitudes.ndim < 2 or _as_matrix(magnitudes.shape) not in fitting):
        misfits.append(list(magnitudes.shape))
    return next(iter(misfits), None)


def _as_matrix(shape: Sequence[int]) -> list[int]:
    return [*shape[:1], math.prod(shape[1:])]


def kronecker_shapes(lokr: host.Lokr) -> list[list[int]]:
    factors = ((lokr.w1, lokr.w1_a, lokr.w1_b), (lokr.w2, lokr.w2_a, lokr.w2_b))
    return [product_shape(up, down) if whole is None else _as_matrix(whole.shape) for whole, up, down in factors]


def product_shape(up: torch.Tensor, down: torch.Tensor) -> list[int]:
    """The rows and columns of `up @ down`.

    Where the two cannot be multiplied, it is both their shapes in a row. That fits no weight, and shows why.
    """
    first, second = _as_matrix(up.shape), _as_matrix(down.shape)
    can_multiply = len(first) == len(second) == 2 and first[1] == second[0] > 0
    return [first[0], second[1]] if can_multiply else first + second


class CheckedPatches:
    """For a ModelPatcher, ahead of it among the bases."""

    model: torch.nn.Module

    def add_patches(self, patches: Mapping[Any, Any], *strengths: float, **named_strengths: float) -> list[Any]:
        check_patches(patches, self.model)
        return super().add_patches(patches, *strengths, **named_strengths)  # type: ignore[misc]
