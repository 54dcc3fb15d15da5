"""Which weight a module's name in a LoRA stands for, however its trainer spells and wraps it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import comfy.lora
import comfy.utils
import torch

from ... import host
from ...checkpoints.architecture import Denoiser, other_names_of

Target = Any  # a weight's key, or (key, (axis, start, length)), or (key, None, function)
Words = tuple[str, ...]

# What trainers put before a module's path, in any order and number: base_model.model., lora_unet__, pipe.dit.
_WRAPPERS = {"base", "diffusion", "dit", "lora", "lycoris", "model", "module", "net", "pipe", "transformer", "unet"}
_ENCODER_WRAPPERS = {"encoder", "encoders", "te", "te1", "text"}
# What torch.compile and distributed training put anywhere in it, and the 0 of to_out.0, which some tools drop.
_INSERTED = re.compile(r"_orig_mod|_(?:checkpoint|fsdp)_wrapped_module|(?<=to_out)[._-]0\b")


def words(name: str) -> Words:
    """The normal form of a module's path. Dots, underscores and capitals make no difference."""
    return tuple(re.findall(r"[^\W_]+", _INSERTED.sub("", name).lower()))


def _wrapping(path: Words) -> Words:
    found = tuple(takewhile(lambda word: word in _WRAPPERS or word in _ENCODER_WRAPPERS, path))
    return found[:-1] if found[-1:] == ("text",) else found  # which starts a denoiser's module, such as text_fusion


def is_for_encoder(name: str) -> bool:
    """A name must say so, because one model's text encoder has the same modules as another's denoiser."""
    return not _ENCODER_WRAPPERS.isdisjoint(_wrapping(words(name)))


@dataclass(frozen=True)
class Names:
    """Of one denoiser or one text encoder."""

    stock: Mapping[str, Target]  # the exact names that Load LoRA knows. Of two for one target it takes the later
    paths: Mapping[Words, Target]
    weights: frozenset[str]
    of_encoder: bool

    def target(self, name: str) -> Target | None:
        found = next(self._by_path(name), self.stock.get(name))
        # Core's map also names weights that the model lacks.
        return found if found is not None and host.patch_target(found).name in self.weights else None

    def _by_path(self, name: str) -> Iterator[Target]:
        path = words(name)
        # One word at a time, since a path may itself start like a wrapper: transformer.transformer_blocks.
        for start in range(len(_wrapping(path)) + 1):
            if path[start:] in self.paths and is_for_encoder(name) == self.of_encoder:
                yield self.paths[path[start:]]


def model_names(model: Any, kind: type[Denoiser]) -> Names:
    own: dict[str, Target] = {}
    others: dict[str, Target] = {}
    for key, weight in model.diffusion_model.state_dict().items():
        module, target = key.removesuffix(".weight"), f"diffusion_model.{key}"
        if module == key and "." in key:  # a bias or a scale, which go with their module
            continue
        own[module] = target
        for part in other_names_of(kind, module, len(weight)):
            others[part.name] = target if part.rows == len(weight) else (target, (0, part.first_row, part.rows))
    others |= {alias: own[module] for alias, module in kind.aliases.items()}
    for module, other in kind.swapped_names.items():
        others[other] = (f"diffusion_model.{module}.weight", None, comfy.utils.swap_scale_shift)
    paths = {words(name): target for name, target in (own | others).items()}
    return Names(comfy.lora.model_lora_keys_unet(model, {}), paths, frozenset(model.state_dict()), of_encoder=False)


def encoder_names(encoder: torch.nn.Module) -> Names:
    weights = frozenset(encoder.state_dict())
    paths: dict[Words, Target] = {}
    for key in weights:
        module = key.partition(".transformer.model.")[2].removesuffix(".weight")
        if module and key.endswith(".weight"):
            paths |= {words(module): key, words(f"language_model.{module}"): key}
    return Names(comfy.lora.model_lora_keys_clip(encoder, {}), paths, weights, of_encoder=True)
