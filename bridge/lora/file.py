"""A LoRA file's tensors, under names and at the scale that `comfy.lora` expects."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import comfy.lora_convert
import comfy.utils
import torch

from ...checkpoints.integrity import unfinished_download
from ...checkpoints.safetensors_file import read_safetensors
from ...errors import QwenBridgeError
from ...notices import warn
from .peft_config import scale_as_trained

# PEFT puts an adapter's name after each of its parts: lora_A.student.weight, lokr_w1.student.
_PEFT_KEY = re.compile(
    r"(?P<part>.+\.(?:lora_[AB](?=.*\.weight$)|lora_magnitude_vector|(?:lokr|hada)_\w+))"
    r"(?:\.(?P<adapter>[^.]+))??(?P<ending>\.weight)?"
)
# The parts that training starts at zero, and leaves so in a layer that it does not reach.
_STARTS_AT_ZERO = re.compile(r"lora[._](up|B)|(lokr|hada)_w2|oft_blocks|\.diff")
_DEFAULT = "default"  # also of an adapter without a name


class LoraFile(NamedTuple):
    name: str
    tensors: dict[str, torch.Tensor]
    written: dict[str, str]  # each key as the file has it, for messages


def read_lora(path: Path) -> LoraFile:
    source = read_safetensors(path)  # refuses pickles and broken downloads by name
    never_zero = {key: tensor for key, tensor in source.tensors.items() if not _STARTS_AT_ZERO.search(key)}
    for doubt in unfinished_download(replace(source, tensors=never_zero)):
        warn(doubt)
    stored = comfy.lora_convert.convert_lora(comfy.utils.load_torch_file(str(path)))
    written = _without_adapter_names(stored, path.name)
    tensors = {key: stored[original] for key, original in written.items()}
    return LoraFile(path.name, scale_as_trained(tensors, source.metadata, path), written)


def _without_adapter_names(keys: Collection[str], file_name: str) -> dict[str, str]:
    """From plain keys to the file's own, for one of its adapters."""
    parts = {key: found for key in keys if (found := _PEFT_KEY.fullmatch(key))}
    chosen = _choose_adapter({found["adapter"] or _DEFAULT for found in parts.values()}, file_name)
    written = {key: key for key in keys if key not in parts}
    for key, found in parts.items():
        if (found["adapter"] or _DEFAULT) == chosen:
            plain = found["part"] + (found["ending"] or "")
            written[key if plain in keys else plain] = key
    return written


def _choose_adapter(adapters: set[str], file_name: str) -> str:
    if len(adapters) <= 1:
        return next(iter(adapters), _DEFAULT)
    holds = f"{file_name} holds {len(adapters)} adapters ({', '.join(sorted(adapters))})"
    if _DEFAULT not in adapters:
        raise QwenBridgeError(f"{holds}, and does not say which to use. Save the one that you want as its own file.")
    warn(f"{holds}. Only {_DEFAULT} is applied, as in Load LoRA. To use another, save it as its own file.")
    return _DEFAULT
