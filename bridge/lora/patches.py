"""ComfyUI's weight patches, such as LoRAs, in the forms that the engine applies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import comfy.lora
import comfy.utils
import torch

from ... import host
from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.memory_plan import Patched
from ...errors import USE_TORCH, QwenBridgeError
from ...host import WeightPatch
from .checks import kronecker_shapes

if TYPE_CHECKING:
    from ...engine.adapters import Branch, Patch, Rows
    from ...engine.step import Floats

_TABLES = ("embed_tokens.weight", "pos_embed.weight")  # read by rows, so there is no product to add a branch to


class EnginePatches(Mapping[str, "Patch"]):
    """A patcher's patches by the checkpoint's names. Each is converted when its tensor is loaded, one at a time."""

    def __init__(self, patches: Mapping[str, Sequence[Any]], prefix: str, checkpoint: Checkpoint[Any]) -> None:
        self._merged: dict[str, list[WeightPatch]] = {}
        self._beside: dict[str, list[WeightPatch]] = {}
        for key, entries in patches.items():
            name = key.removeprefix(prefix)
            active = [patch for patch in map(host.weight_patch, entries) if patch.strength or patch.model_strength != 1]
            takes_branches = (
                len(checkpoint.shape(name)) == 2 and name.endswith(".weight") and not name.endswith(_TABLES)
            )
            # A kind such as DoRA depends on all that came before it, so that is merged with it.
            split = len(active)
            while takes_branches and split and _is_branch(active[split - 1]):
                split -= 1
            self._merged[name], self._beside[name] = active[:split], active[split:]
        self.added = Patched(
            frozenset(name for name, merged in self._merged.items() if merged),
            sum(_values(patch) for beside in self._beside.values() for patch in beside),
        )

    def __getitem__(self, name: str) -> "Patch":
        from ...engine.adapters import Patch

        merged = self._merged[name]

        def rewrite(weight: "Floats", rows: "Rows") -> "Floats":
            patches = merged if rows is None else [_of_rows(patch, torch.from_numpy(rows), name) for patch in merged]
            changed: Floats = comfy.lora.calculate_weight(patches, torch.from_numpy(weight), name).numpy()
            return changed

        return Patch(tuple(map(_branch, self._beside[name])), rewrite if merged else None)

    def __contains__(self, name: object) -> bool:
        return name in self._merged

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged)

    def __len__(self) -> int:
        return len(self._merged)


def _of_rows(patch: WeightPatch, rows: torch.Tensor, name: str) -> WeightPatch:
    """The same patch for some rows of a table, whose whole would take gigabytes."""
    change = host.read_change(patch.change)
    if isinstance(change, host.Lora) and _is_branch(patch):
        return patch._replace(change=host.as_change(change._replace(up=change.up[rows])))
    if isinstance(change, host.Whole):
        return patch._replace(change=host.as_change(change._replace(tensor=change.tensor[rows])))
    if merge := host.read_merge(patch.change):
        theirs = [_of_rows(other, rows, name) for other in merge.patches]
        return patch._replace(change=host.as_change(merge._replace(weight=merge.weight[rows], patches=theirs)))
    raise QwenBridgeError(
        f"On MLX, {name} takes only a plain LoRA or a diff, and this one is another kind. Remove it, or {USE_TORCH}."
    )


def _is_branch(patch: WeightPatch) -> bool:
    if patch.model_strength != 1 or (patch.offset is not None and patch.offset[0] != 0):
        return False
    change = host.read_change(patch.change)
    if isinstance(change, host.Lora):
        is_plain = change.mid is None and change.dora_scale is None and change.reshape is None
        return is_plain and patch.function in (None, comfy.utils.swap_scale_shift)
    return isinstance(change, host.Lokr) and patch.function is None and change.t2 is None and change.dora_scale is None


def _values(patch: WeightPatch) -> int:
    change: Any = host.read_change(patch.change)
    if isinstance(change, host.Lora):
        return change.up.numel() + change.down.numel()
    return sum(map(math.prod, kronecker_shapes(change)))


def _factor(whole: torch.Tensor | None, up: Any = None, down: Any = None) -> torch.Tensor:
    return _factor(up) @ _factor(down) if whole is None else whole.float().flatten(1)


def _branch(patch: WeightPatch) -> "Branch":
    from ...engine.adapters import Branch

    change: Any = host.read_change(patch.change)
    if kronecker := isinstance(change, host.Lokr):
        first, second = _factor(change.w1, change.w1_a, change.w1_b), _factor(change.w2, change.w2_a, change.w2_b)
        # LoKr's alpha counts only where a factor is itself a product.
        rank = len(change.w2_b) if change.w2 is None else len(change.w1_b) if change.w1 is None else None
    else:
        first, second, rank = _factor(change.up), _factor(change.down), len(change.down)
    first = first * patch.strength * (1 if change.alpha is None or rank is None else change.alpha / rank)
    if patch.function is not None:  # it reorders rows, so it can act on the left factor
        first = patch.function(first)
    return Branch(first.numpy(), second.numpy(), kronecker, patch.offset[1] if patch.offset else 0)
