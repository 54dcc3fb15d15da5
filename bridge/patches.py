"""ComfyUI's weight patches, such as LoRAs: checked against the weights, and put in the engine's forms."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import comfy.lora
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter import LoHaAdapter, LoKrAdapter, LoRAAdapter

from ..checkpoints import Checkpoint
from ..checkpoints.header import Shape
from ..errors import QwenBridgeError

if TYPE_CHECKING:
    from ..engine.adapters import Branch, Patch
    from ..engine.runtime import Floats

_TABLES = ("embed_tokens.weight", "pos_embed.weight")  # read by rows, so there is no product to add a branch to


class CorePatch(NamedTuple):
    """An entry of `ModelPatcher.patches`."""

    strength: float
    change: Any
    model_strength: float
    offset: tuple[int, int, int] | None  # axis, start and length of the part that it changes
    function: Any


def check_patches(patches: Mapping[Any, Any], model: torch.nn.Module) -> None:
    """Raise where core would only log, and then draw as if there were no LoRA."""
    if not patches:
        raise QwenBridgeError(
            "No layer of this LoRA matches the model. Check that it was made for this model, "
            "and load it with QwenBridge LoRA, which knows more naming styles."
        )
    weights = model.state_dict()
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
        products = [_product_shape(up, down)]
    elif isinstance(change, LoHaAdapter):
        up1, down1, _, up2, down2, middle, _, magnitudes = change.weights
        products = [_product_shape(up1, down1), _product_shape(up2, down2)]
    elif isinstance(change, LoKrAdapter):
        whole1, whole2, _, up1, down1, up2, down2, middle, magnitudes = change.weights
        first = _product_shape(up1, down1) if whole1 is None else _as_matrix(whole1.shape)
        second = _product_shape(up2, down2) if whole2 is None else _as_matrix(whole2.shape)
        products = [[a * b for a, b in zip(first, second, strict=True)] if len(first) == len(second) == 2 else first]
    else:
        return None
    if middle is not None:  # a factored convolution kernel, which none of these models has
        return list(middle.shape)
    misfits = [product for product in products if product != _as_matrix(shape)]
    if magnitudes is not None and magnitudes.numel() not in _as_matrix(shape):
        misfits.append(list(magnitudes.shape))
    return next(iter(misfits), None)


def _as_matrix(shape: Sequence[int]) -> list[int]:
    return [*shape[:1], math.prod(shape[1:])]


def _product_shape(up: torch.Tensor, down: torch.Tensor) -> list[int]:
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


class EnginePatches(Mapping[str, "Patch"]):
    """A patcher's patches by the checkpoint's names. Each is converted when its tensor is loaded, one at a time."""

    def __init__(self, patches: Mapping[str, Sequence[Any]], prefix: str, checkpoint: Checkpoint[Any]) -> None:
        self._merged: dict[str, list[CorePatch]] = {}
        self._beside: dict[str, list[CorePatch]] = {}
        for key, entries in patches.items():
            name = key.removeprefix(prefix)
            active = [patch for patch in map(CorePatch._make, entries) if patch.strength or patch.model_strength != 1]
            takes_branches = (
                len(checkpoint.shape(name)) == 2 and name.endswith(".weight") and not name.endswith(_TABLES)
            )
            # A kind such as DoRA depends on all that came before it, so that is merged with it.
            split = len(active)
            while takes_branches and split and _is_branch(active[split - 1]):
                split -= 1
            self._merged[name], self._beside[name] = active[:split], active[split:]
        self.dense = {name for name, merged in self._merged.items() if merged}
        self.branch_values = sum(_values(patch.change) for beside in self._beside.values() for patch in beside)

    def __getitem__(self, name: str) -> "Patch":
        from ..engine.adapters import Patch

        merged = self._merged[name]

        def rewrite(weight: "Floats") -> "Floats":
            changed: Floats = comfy.lora.calculate_weight(merged, torch.from_numpy(weight), name).numpy()
            return changed

        return Patch(tuple(map(_branch, self._beside[name])), rewrite if merged else None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged)

    def __len__(self) -> int:
        return len(self._merged)


def _is_branch(patch: CorePatch) -> bool:
    if patch.model_strength != 1 or (patch.offset is not None and patch.offset[0] != 0):
        return False
    if isinstance(patch.change, LoRAAdapter):
        is_plain = all(extra is None for extra in patch.change.weights[3:])
        return is_plain and patch.function in (None, comfy.utils.swap_scale_shift)
    if isinstance(patch.change, LoKrAdapter):
        return patch.function is None and all(extra is None for extra in patch.change.weights[7:])
    return False


def _values(change: Any) -> int:
    if isinstance(change, LoRAAdapter):
        return sum(factor.numel() for factor in change.weights[:2])
    whole1, whole2, _, up1, down1, up2, down2 = change.weights[:7]
    factors = ((whole1, up1, down1), (whole2, up2, down2))
    return sum(math.prod(_product_shape(up, down)) if whole is None else whole.numel() for whole, up, down in factors)


def _branch(patch: CorePatch) -> "Branch":
    from ..engine.adapters import Branch

    first, second, alpha, *split = (
        part.float().flatten(1) if torch.is_tensor(part) else part for part in patch.change.weights[:7]
    )
    kronecker = isinstance(patch.change, LoKrAdapter)
    rank = None if kronecker else len(second)
    # LoKr's alpha counts only where a factor is itself a product.
    if first is None:
        first, rank = split[0] @ split[1], len(split[1])
    if second is None:
        second, rank = split[2] @ split[3], len(split[3])
    first = first * patch.strength * (1 if alpha is None or rank is None else alpha / rank)
    if patch.function is not None:  # it reorders rows, so it can act on the left factor
        first = patch.function(first)
    return Branch(first.numpy(), second.numpy(), kronecker, patch.offset[1] if patch.offset else 0)
