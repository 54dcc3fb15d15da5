"""The scale of a LoRA from PEFT or diffusers. They keep it in a config, where `comfy.lora` does not look."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...checkpoints.reading import Stamp, file_stamp
from ...errors import QwenBridgeError
from ...notices import notify, warn
from . import peft_options
from .peft_dora import MAGNITUDE_ENDINGS

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAME = "adapter_model.safetensors"  # the one file that such a config is for
_METADATA_KEY = "lora_adapter_metadata"  # diffusers' copy of the config, inside the file
_PEFT_PREFIX = "base_model.model."
_LARGEST = 1e30  # of an alpha, for its products to stay within float32
# The one factor of each kind of change that takes its scale, and PEFT's name for the kind.
_SCALED = re.compile(r"(?P<module>.+)\.(?:(?P<LORA>lora_B(?:\.weight)?)|(?P<LOHA>hada_w1_a)|(?P<LOKR>lokr_w1(?:_a)?))")


@dataclass(frozen=True)
class _Config:
    options: Mapping[str, Any]
    title: str
    remedy: str

    def fail(self, fault: str) -> NoReturn:
        raise QwenBridgeError(f"{self.title} {fault}. {self.remedy}")

    def of_component(self, component: str) -> "_Config":
        """A pipeline's file has options for each of its models, such as transformer.r."""
        options = {name.removeprefix(f"{component}."): value for name, value in self.options.items()}
        given = {name: value for name, value in options.items() if "." not in name and value is not None}
        return _Config(given, self.title, self.remedy)

    def flag(self, name: str) -> bool:
        value = self.options.get(name, False)
        if str(value).lower() not in ("true", "false", "1", "0"):
            self.fail(f"has {name} {json.dumps(value)}, which is neither true nor false")
        return peft_options.is_set(value)

    def number(self, name: str, patterns_name: str, module: str) -> float | None:
        """An option's value for one module. The first pattern that matches the end of its path overrides it."""
        patterns = self.options.get(patterns_name) or {}
        try:
            matching = (each for each in patterns.keys() if re.match(rf"(.*\.)?({each})$", module))  # noqa: SIM118
            pattern = next(matching, module)
        except (re.error, AttributeError):
            self.fail(f"has {patterns_name} {json.dumps(patterns)}, which is no table of regular expressions")
        if pattern not in patterns and name not in self.options:
            return None
        name, value = (patterns_name, patterns[pattern]) if pattern in patterns else (name, self.options[name])
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not abs(number) < _LARGEST:
            self.fail(f"has {json.dumps(value)} in {name}, which is no usable number")
        return number


def scale_as_trained(
    tensors: dict[str, torch.Tensor], metadata: Mapping[str, str], path: Path
) -> dict[str, torch.Tensor]:
    """`tensors` with the config's scales multiplied in. A module that has its own alpha keeps that."""
    config = _find_config(metadata, path)
    if config is None:
        _mention_missing_config(tensors, path)
        return tensors
    components = {name: config.of_component(name) for name in sorted({key.partition(".")[0] for key in tensors})}
    for each in components.values():
        peft_options.check(each.options, tensors, each.title)
    scales, left_out = {}, set()
    for found in filter(None, map(_SCALED.fullmatch, tensors)):
        module = found["module"]
        component = module.partition(".")[0]
        if f"{module}.alpha" in tensors:
            continue
        if components[component].options:
            scales[found.string] = _scale(components[component], module, str(found.lastgroup), tensors)
        elif config.options:
            left_out.add(component)
    if left_out:
        warn(
            f"{config.title} has no options for the keys that start with {min(left_out)}, so their scale is taken "
            f"as 1. {config.remedy}"
        )
    if shown := [f"{scale:.4g}" for scale in sorted(set(scales.values()))]:
        notify(f"{config.title} sets the scale to {shown[0] if len(shown) == 1 else f'{shown[0]} to {shown[-1]}'}.")
    return tensors | {key: tensors[key].float() * scale for key, scale in scales.items() if scale != 1}


def _scale(config: _Config, module: str, kind: str, tensors: Mapping[str, torch.Tensor]) -> float:
    if (stated := str(config.options.get("peft_type", kind)).upper()) != kind:
        config.fail(f"is for another file: its peft_type is {stated}, but {module} is a {kind}")
    if config.flag("use_dora") and not any(module + ending in tensors for ending in MAGNITUDE_ENDINGS):
        config.fail(f"is for another file: it sets use_dora, but {module} has no magnitudes")
    # Patterns are matched against the path inside the model that was trained.
    inner = re.sub(rf"^({re.escape(_PEFT_PREFIX)}|transformer\.|text_encoder\.)", "", module)
    alpha_name = "lora_alpha" if kind == "LORA" else "alpha"
    alpha, rank = config.number(alpha_name, "alpha_pattern", inner), config.number("r", "rank_pattern", inner)
    # A LoKr's tensors need not show its rank.
    downs = (tensors.get(f"{module}.{ending}") for ending in ("lora_A.weight", "lora_A", "hada_w1_b"))
    actual = next((len(down) for down in downs if down is not None and down.ndim), rank)
    if rank is not None and rank != actual:
        config.fail(f"is for another file: it gives {module} rank {rank:g}, but the tensors have rank {actual}")
    if alpha is None or actual is None or actual < 1:
        warn(f"{config.title} does not give both {alpha_name} and a rank, so the scale is taken as 1. {config.remedy}")
        return 1
    return alpha / (math.sqrt(actual) if config.flag("use_rslora") else actual)


def config_stamp(path: Path) -> Stamp | None:
    """Changes when the config beside a LoRA is added, changed or removed."""
    config = path.with_name(CONFIG_NAME)
    return file_stamp(config) if config.is_file() else None


def _find_config(metadata: Mapping[str, str], path: Path) -> _Config | None:
    text: str | bytes
    if path.name.lower() == WEIGHTS_NAME and path.with_name(CONFIG_NAME).is_file():
        title = f"The {CONFIG_NAME} beside {path.name}"
        remedy = "Put the LoRA in a folder of its own, with the config that it was published with."
        try:
            text = path.with_name(CONFIG_NAME).read_bytes()  # as bytes, so that json sees to a BOM or UTF-16
        except OSError as error:
            raise QwenBridgeError(f"{title} cannot be read ({error.strerror}). Check its permissions.") from None
    elif _METADATA_KEY in metadata:
        title, remedy = f"The {_METADATA_KEY} in {path.name}", "Download the LoRA again, or use its original file."
        text = metadata[_METADATA_KEY]
    else:
        return None
    try:
        options = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise QwenBridgeError(f"{title} is damaged ({error}). {remedy}") from None
    if not isinstance(options, dict) or (isinstance(text, bytes) and not options):
        raise QwenBridgeError(f"{title} holds no options. {remedy}")
    return _Config(options, title, remedy)


def _mention_missing_config(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    if any(key.endswith(".alpha") for key in tensors):
        return
    if path.name.lower() == WEIGHTS_NAME:
        warn(f"{path.name} has no {CONFIG_NAME} beside it, so its scale is taken as 1. Put its config in that folder.")
    elif path.with_name(CONFIG_NAME).is_file() and any(key.startswith(_PEFT_PREFIX) for key in tensors):
        warn(
            f"The {CONFIG_NAME} beside {path.name} is not read, so the scale is taken as 1. If it is this LoRA's, "
            f"put the two in a folder of their own and name the LoRA {WEIGHTS_NAME}."
        )
