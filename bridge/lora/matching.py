"""Which of a file's changes go to which weights, so that none is applied twice. `comfy.lora` parses each."""

import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import comfy.lora
import torch

from ... import host
from ...errors import QwenBridgeError
from .checks import check_output_heads
from .file import LoraFile
from .names import Names, Target
from .peft_dora import MAGNITUDE_ENDINGS, PeftDora

# Core derives a bias's key from its weight's, which fails on a tuple, so it gets a name that stands in.
_WEIGHT, _BIAS = "layer.weight", "layer.bias"
_MODULE_END = re.compile(r"\.|_lora\.")


class Match(NamedTuple):
    module: str  # as the file names it
    target: Target
    change: Any
    keys: list[str]

    @property
    def weight(self) -> str:
        return host.patch_target(self.target).name


class Matches(NamedTuple):
    applied: list[Match]
    repeated: list[Match]  # for weights that one of the applied already changes


def match_changes(file: LoraFile, names: Names, model: torch.nn.Module) -> Matches:
    found = []
    for module, tensors in _by_module(file).items():
        if (target := names.target(module)) is None:
            continue
        if (whole := tensors.get(f"{module}.weight")) is not None:  # which core does not read
            check_output_heads(model, host.patch_target(target).name, whole.shape)
        found += [each for each in _parse(module, target, tensors, file) if each.weight in names.weights]

    # What Load LoRA would take comes first, and then a fused weight before its parts.
    places = {module: place for place, module in enumerate(names.stock)}
    found.sort(key=lambda each: (each.module not in places, bool(_part(each)), -places.get(each.module, 0)))
    matches, taken = Matches([], []), defaultdict[str, list[Match]](list)
    for each in found:
        others = taken[each.weight]
        if any(_overlap(each, other) for other in others):
            matches.repeated.append(each)
        else:
            matches.applied.append(each)
            others.append(each)
    matches.applied.sort(key=lambda each: _part(each) or ())  # so that the spelling cannot change the rounding
    return matches


def _by_module(file: LoraFile) -> dict[str, dict[str, torch.Tensor]]:
    """The tensors under each start of a key that may be a module's name. Only core knows all the endings."""
    modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in sorted(file.tensors.items()):
        for end in _MODULE_END.finditer(key):
            modules[key[: end.start()]][key] = tensor
    return modules


def _parse(module: str, target: Target, tensors: dict[str, torch.Tensor], file: LoraFile) -> Iterator[Match]:
    """Every change under one name. Core gives one for the weight and drops the others, so it is asked again."""
    left = dict(tensors)
    while parsed := _load(module, left, file):
        for place, change in parsed.items():
            keys = host.keys_of(change, left)
            if place == _WEIGHT:
                magnitudes = [module + ending for ending in MAGNITUDE_ENDINGS if module + ending in left][:1]
                change = PeftDora.around(change, left[magnitudes[0]], file.name) if magnitudes else change
                keys += magnitudes + [key for key in (f"{module}.alpha", f"{module}.reshape_weight") if key in left]
            yield Match(module, _bias_of(target) if place == _BIAS else target, change, keys)
            left = {key: tensor for key, tensor in left.items() if key not in keys}


def _load(module: str, tensors: dict[str, torch.Tensor], file: LoraFile) -> dict[str, Any]:
    if (alpha := tensors.get(f"{module}.alpha")) is not None:
        # A LoKr of two whole factors does not use it. ai-toolkit gives those 9999999999, which float16 cannot hold.
        is_unused = {f"{module}.lokr_w1", f"{module}.lokr_w2"} <= tensors.keys()
        if alpha.numel() != 1 or not (is_unused or alpha.float().isfinite()):
            found = reprlib.repr(alpha.tolist())
            raise QwenBridgeError(f"In {file.name}, {module}.alpha is {found}, not one number. Download it again.")
    try:
        parsed: dict[str, Any] = comfy.lora.load_lora(tensors, {module: _WEIGHT}, log_missing=False)
    except KeyError as error:
        _refuse_incomplete(file, error.args[0])
    if isinstance(lokr := host.read_change(parsed.get(_WEIGHT)), host.Lokr):  # core takes any part for a whole one
        for name, whole, *halves in (("w1", lokr.w1, lokr.w1_a, lokr.w1_b), ("w2", lokr.w2, lokr.w2_a, lokr.w2_b)):
            if whole is None and any(half is None for half in halves):
                _refuse_incomplete(file, f"{module}.lokr_{name}")
    return parsed


def _refuse_incomplete(file: LoraFile, key: str) -> NoReturn:
    raise QwenBridgeError(f"{file.name} lacks {key}: it is incomplete. Download it again.") from None


def _bias_of(target: Target) -> Target:
    return target.removesuffix(".weight") + ".bias" if isinstance(target, str) else (_bias_of(target[0]), *target[1:])


def _part(match: Match) -> tuple[int, int, int] | None:
    """Axis, start and length, unless it changes the whole weight."""
    return host.patch_target(match.target).offset


def _overlap(first: Match, second: Match) -> bool:
    (_, start, length), (_, other_start, other_length) = (_part(each) or (0, 0, math.inf) for each in (first, second))
    return start < other_start + other_length and other_start < start + length
