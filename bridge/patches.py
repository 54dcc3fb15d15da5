"""ComfyUI's weight patches, such as LoRAs, in the forms that the engine applies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import comfy.lora
import comfy.utils
import torch
from comfy.weight_adapter import LoKrAdapter, LoRAAdapter

from ..checkpoints import Checkpoint
from ..errors import USE_TORCH, QwenBridgeError
from .patch_checks import product_shape

if TYPE_CHECKING:
    from ..engine.adapters import Branch, Patch, Rows
    from ..engine.runtime import Floats

_TABLES = ("embed_tokens.weight", "pos_embed.weight")  # read by rows, so there is no product to add a branch to


class CorePatch(NamedTuple):
    """An entry of `ModelPatcher.patches`."""

    strength: float
    change: Any
    model_strength: float
    offset: tuple[int, int, int] | None  # axis, start and length of the part that it changes
    function: Any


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

        def rewrite(weight: "Floats", rows: "Rows") -> "Floats":
            patches = merged if rows is None else [_of_rows(patch, torch.from_numpy(rows), name) for patch in merged]
            changed: Floats = comfy.lora.calculate_weight(patches, torch.from_numpy(weight), name).numpy()
            return changed

        return Patch(tuple(map(_branch, self._beside[name])), rewrite if merged else None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged)

    def __len__(self) -> int:
        return len(self._merged)


def _of_rows(patch: CorePatch, rows: torch.Tensor, name: str) -> CorePatch:
    """The same patch for some rows of a table, whose whole would take gigabytes."""
    change = patch.change
    if isinstance(change, LoRAAdapter) and _is_branch(patch):
        return patch._replace(change=LoRAAdapter(change.loaded_keys, (change.weights[0][rows], *change.weights[1:])))
    if isinstance(change, tuple) and change[0] in ("diff", "set"):
        return patch._replace(change=(change[0], (change[1][0][rows],)))
    if isinstance(change, list):  # a merge: the other model's weight, and that model's patches
        (weight, convert), *others = change
        theirs = [_of_rows(CorePatch._make(other), rows, name) for other in others]
        return patch._replace(change=[(weight[rows], convert), *theirs])
    raise QwenBridgeError(
        f"On MLX, {name} takes only a plain LoRA or a diff, and this one is another kind. Remove it, or {USE_TORCH}."
    )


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
    return sum(math.prod(product_shape(up, down)) if whole is None else whole.numel() for whole, up, down in factors)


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
