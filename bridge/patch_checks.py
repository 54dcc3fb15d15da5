"""Whether a LoRA's patches fit a model, on either engine. Core would only log, and draw as if there were none."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter import BOFTAdapter, GLoRAAdapter, LoHaAdapter, LoKrAdapter, LoRAAdapter, OFTAdapter

from ..checkpoints.header import Shape
from ..errors import QwenBridgeError


def target_key(target: Any) -> str:
    """The weight that a patch changes, whether all of it or some rows."""
    return target if isinstance(target, str) else target[0]


def check_patches(patches: Mapping[Any, Any], model: torch.nn.Module) -> None:
    weights = model.state_dict()
    # Load LoRA offers all its patches to both the model and the encoder, so only the model's own can be missed.
    own = ("diffusion_model.",) if hasattr(model, "diffusion_model") else ()
    if all(key.startswith(own) and key not in weights for key in map(target_key, patches)):
        raise QwenBridgeError(
            "No layer of this LoRA matches the model. Check that it was made for this model, "
            "and load it with QwenBridge LoRA, which knows more naming styles."
        )
    for target, change in patches.items():
        name, offset = (target, None) if isinstance(target, str) else target[:2]
        if name not in weights:
            continue
        shape = list(_weight_shape(model, name))
        if offset is not None:
            axis, start, length = offset
            shape[axis] = min(length, shape[axis] - start)
        if (found := _misfit(change, tuple(shape))) is not None:
            raise QwenBridgeError(
                f"The LoRA does not fit this model: its {name} is {found}, where the model's is {shape}. "
                "It was made for another model or size. Choose a LoRA for this one."
            )


def _weight_shape(model: torch.nn.Module, name: str) -> Shape:
    # From the module: a state dict holds quantised weights packed, and one that loads on demand has none yet.
    module, _, ending = name.rpartition(".")
    layer: Any = model.get_submodule(module)
    if ending == "weight" and hasattr(layer, "in_features"):
        return layer.out_features, layer.in_features
    return tuple(getattr(layer, ending).shape)


def _misfit(change: Any, shape: Shape) -> list[int] | None:
    """The shape that `change` is for, where that is not `shape`."""
    if isinstance(change, tuple) and change[0] in ("diff", "set"):
        return None if tuple(change[1][0].shape) == shape else list(change[1][0].shape)
    if isinstance(change, LoRAAdapter):
        up, down, _, middle, magnitudes, _ = change.weights
        products = [product_shape(up, down)]
    elif isinstance(change, LoHaAdapter):
        up1, down1, _, up2, down2, middle, _, magnitudes = change.weights
        products = [product_shape(up1, down1), product_shape(up2, down2)]
    elif isinstance(change, LoKrAdapter):
        whole1, whole2, _, up1, down1, up2, down2, middle, magnitudes = change.weights
        first = product_shape(up1, down1) if whole1 is None else _as_matrix(whole1.shape)
        second = product_shape(up2, down2) if whole2 is None else _as_matrix(whole2.shape)
        products = [[a * b for a, b in zip(first, second, strict=True)] if len(first) == len(second) == 2 else first]
    elif isinstance(change, GLoRAAdapter):
        *_, first, second, _, magnitudes = change.weights
        orders = [product_shape(first, second), product_shape(second, first)]  # trainers differ
        products, middle = [] if _as_matrix(shape) in orders else orders, None
    elif isinstance(change, OFTAdapter | BOFTAdapter):
        blocks, _, _, magnitudes = change.weights
        products, middle = [[math.prod(blocks.shape[-3:-1]), _as_matrix(shape)[1]]], None
    else:
        return None
    if middle is not None:  # a factored convolution kernel, which none of these models has
        return list(middle.shape)
    misfits = [product for product in products if product != _as_matrix(shape)]
    rows, columns = _as_matrix(shape)
    fitting = ([rows, 1], [1, columns])  # core would broadcast a plain vector the wrong way
    if magnitudes is not None and (magnitudes.ndim < 2 or _as_matrix(magnitudes.shape) not in fitting):
        misfits.append(list(magnitudes.shape))
    return next(iter(misfits), None)


def _as_matrix(shape: Sequence[int]) -> list[int]:
    return [*shape[:1], math.prod(shape[1:])]


def product_shape(up: torch.Tensor, down: torch.Tensor) -> list[int]:
    """Rows and columns, or all four sides where the ranks disagree."""
    sides = _as_matrix(up.shape) + _as_matrix(down.shape)
    return sides[::3] if len(sides) == 4 and sides[1] == sides[2] else sides


class CheckedPatches:
    """For a ModelPatcher, ahead of it among the bases."""

    model: torch.nn.Module

    def add_patches(self, patches: Mapping[Any, Any], *strengths: float, **named_strengths: float) -> list[Any]:
        check_patches(patches, self.model)
        return ModelPatcher.add_patches(self, patches, *strengths, **named_strengths)


@cache
def checking_patches(patcher_class: type[ModelPatcher]) -> type[ModelPatcher]:
    """Whichever patcher ComfyUI picks on this machine, with the check."""
    return type(patcher_class.__name__, (CheckedPatches, patcher_class), {})
