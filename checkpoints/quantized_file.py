"""The file that `qwenbridge quantize` writes. docs/models.md describes it, and tests/frozen/ holds a sample.

It is the original as one safetensors file, under the original's names, with its blocks' matrices in MLX's format.
"""

import json
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import QwenBridgeError
from .checkpoint import Checkpoint
from .formats import MLX_AFFINE
from .layers import DESCRIPTIONS_KEY, is_companion
from .memory import GROUP
from .source import BLOCK_TYPES, FileTensor, Shape, Source

VERSION = 1
_VERSION_KEY = "qwenbridge.format"
_RECIPE_KEY = "qwenbridge.quantize"  # how it was made. The shapes tell the loader as much
_CONFIG_KEY = "qwenbridge.config"  # the settings that shapes cannot tell, so that no config.json is needed
_BLOCK_TYPES_KEY = "qwenbridge.block_types"  # type and shape of each tensor from a GGUF file, which is here as bytes


class Slot(NamedTuple):
    """A tensor that is yet to be written."""

    name: str
    dtype: str
    shape: Shape
    nbytes: int


def copies(source: Source, narrowed: Collection[str]) -> list[FileTensor]:
    """The tensors that stay as they are. A narrowed weight's old scales go, but the one for its inputs still holds."""

    def is_replaced(name: str) -> bool:
        layer, _, ending = name.rpartition(".")
        return name in narrowed or (
            is_companion(name) and f"{layer}.weight" in narrowed and ending != "pre_quant_scale"
        )

    return [tensor for name, tensor in source.tensors.items() if not is_replaced(name)]


def copy_of(tensor: FileTensor) -> Slot:
    dtype = "U8" if tensor.dtype in BLOCK_TYPES else tensor.dtype
    return Slot(tensor.name, dtype, tensor.storage_shape, tensor.nbytes)


def metadata_of(
    models: Sequence[Checkpoint[Any]], copied: Iterable[FileTensor], narrowed: Collection[str], bits: int
) -> dict[str, str]:
    source, layers = models[0].source, {}
    for stored in (piece for model in models for pieces in model.tensors.values() for piece in pieces):
        name, description = stored.parts["weight"].name, stored.description
        if name in narrowed:
            rotated = {"format": MLX_AFFINE[bits].name, "convrot": True, "convrot_groupsize": stored.rotation}
            description = rotated if stored.rotation else {}
        if description:
            layers[name.removesuffix(".weight")] = description
    records = {
        _RECIPE_KEY: {"bits": bits, "group_size": GROUP, "original": source.path.name},
        _CONFIG_KEY: {key: value for model in models for key, value in model.architecture.settings.items()},
        _BLOCK_TYPES_KEY: {each.name: [each.dtype, each.shape] for each in copied if each.dtype in BLOCK_TYPES},
        DESCRIPTIONS_KEY: {"layers": layers},
    }
    return {**source.metadata, _VERSION_KEY: str(VERSION), **{key: json.dumps(each) for key, each in records.items()}}


def header(slots: Iterable[Slot], metadata: Mapping[str, str]) -> bytes:
    """The start of a safetensors file. The library's writers need all tensors in memory at once."""
    table: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for slot in slots:
        table[slot.name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": [end, end + slot.nbytes]}
        end += slot.nbytes
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def opened(source: Source) -> Source:
    """With what the metadata of such a file adds. Any other source stays as it is."""
    if (version := source.metadata.get(_VERSION_KEY)) is None:
        return source
    if version != str(VERSION):
        raise QwenBridgeError(
            f"{source.path.name} was written by a newer QwenBridge, in its format {version}. Update QwenBridge."
        )
    tensors = dict(source.tensors)
    try:
        for name, (dtype, shape) in json.loads(source.metadata[_BLOCK_TYPES_KEY]).items():
            tensors[name] = replace(tensors[name], dtype=dtype, shape=tuple(map(operator.index, shape)))
            if tensors[name].storage_shape != source.tensors[name].shape or dtype not in BLOCK_TYPES:
                raise ValueError(name)
        config = {**json.loads(source.metadata[_CONFIG_KEY])}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise QwenBridgeError(f"{source.path.name} has damaged metadata. Quantise the original again.") from None
    return replace(source, tensors=tensors, config=config, container=f"QwenBridge's format {version}")
