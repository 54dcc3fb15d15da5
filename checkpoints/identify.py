"""From a path to a `Checkpoint`: which architecture the file holds, and where each of its tensors is."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..errors import QwenBridgeError
from ..families import FAMILIES
from .architecture import Architecture, translate
from .flux2_klein import Flux2Klein
from .flux_vae import FluxVae
from .formats import Stored, described_layers, is_companion, stored_tensor, unreadable
from .header import Header, Shape, file_stamp, read_header
from .hidream_o1 import HiDreamO1
from .lookalikes import lookalike
from .qwen import TextEncoder
from .qwen_image_21 import QwenImage21
from .vae import QwenImage21Vae
from .z_image import ZImage

# HiDream-O1 contains a text encoder, so denoisers come first.
ARCHITECTURES: tuple[type[Architecture], ...] = (
    HiDreamO1,
    ZImage,
    Flux2Klein,
    QwenImage21,
    TextEncoder,
    FluxVae,
    QwenImage21Vae,
)
PREFIXES = ("model.diffusion_model.", "diffusion_model.", "", "model.", "model.model.", "net.")
_CONFIG = "config.json"

A = TypeVar("A", bound=Architecture, covariant=True)


class UnknownFileError(QwenBridgeError):
    """A sound file of some other model. `title` says what it is, for callers that know what was wanted."""

    def __init__(self, path: Path, title: str) -> None:
        families = ", ".join(family.title for family in FAMILIES.values())
        super().__init__(f"{path.name} is {title}. Choose a file of one of these families: {families}.")
        self.title = title


@dataclass(frozen=True, eq=False)
class Checkpoint(Generic[A]):
    header: Header
    architecture: A
    # By their names in ComfyUI's single files. A weight that the file splits has several parts, top to bottom.
    tensors: Mapping[str, tuple[Stored, ...]]
    unused: tuple[str, ...]  # tensors that the architecture has no place for

    @property
    def name(self) -> str:
        return self.header.path.name

    def shape(self, name: str) -> Shape:
        return _joined_shape(self.tensors[name])

    @property
    def has_fp8(self) -> bool:
        """In its weights, or in their block scales."""
        return any(part.format.has_fp8 for parts in self.tensors.values() for part in parts)

    def formats(self) -> Counter[str]:
        """How many matrices are in each number format."""
        return Counter(
            part.format.name + (" (rotated)" if part.rotation else "")
            for parts in self.tensors.values()
            for part in parts
            if len(part.shape) > 1
        )


def open_checkpoint(path: Path) -> Checkpoint[Any]:
    """Identify and check a model file without reading any weights."""
    header = read_header(path)
    if other := lookalike(name for name in header.entries if not name.startswith("text_encoders.")):
        raise UnknownFileError(path, other)
    if packed := next((name for name in header.entries if name.endswith(".qweight")), None):
        raise unreadable(header, packed, "is packed for Nunchaku, AWQ or GPTQ")
    for kind in ARCHITECTURES:
        for prefix in PREFIXES:
            sources = _sources(header, prefix, kind)
            if all(name in sources for name in kind.signature):
                return _checked(header, prefix, kind, sources)
    raise UnknownFileError(path, "no model that QwenBridge knows")


def _sources(header: Header, prefix: str, kind: type[Architecture]) -> dict[str, list[str]]:
    """For each tensor's usual name, the names of its parts in the file."""
    found: dict[str, list[tuple[int, str]]] = {}
    for name in header.entries:
        if name.startswith(prefix) and not is_companion(name):
            usual, place = _usual_name(name.removeprefix(prefix), kind)
            found.setdefault(usual, []).append((place, name))
    return {usual: [name for _, name in sorted(parts)] for usual, parts in found.items()}


def _usual_name(name: str, kind: type[Architecture]) -> tuple[str, int]:
    module, dot, ending = name.rpartition(".")
    if ending == "scale":  # Black Forest Labs' word for a norm's weight
        ending = "weight"
    for pattern, others in kind.other_names.items():
        for place, other in enumerate(others):
            if usual := translate(module, other, pattern):
                return f"{usual}.{ending}", place
    return module + dot + ending, 0


@dataclass(frozen=True, eq=False)
class _Shapes(Mapping[str, Shape]):
    """Looks at a tensor only when asked, since those that the model has no use for may be of any type."""

    names: Mapping[str, Any]
    parts: Callable[[str], tuple[Stored, ...]]

    def __getitem__(self, name: str) -> Shape:
        return _joined_shape(self.parts(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _checked(header: Header, prefix: str, kind: type[Architecture], sources: dict[str, list[str]]) -> Checkpoint[Any]:
    described = described_layers(header)

    @cache
    def parts(usual: str) -> tuple[Stored, ...]:
        for name in sources[usual]:
            if not all(header.entries[name].shape or (0,)):
                raise _incomplete(header, f"has no rows in {name}")
        found = tuple(stored_tensor(header, name, prefix, described) for name in sources[usual])
        if len({part.shape[1:] for part in found}) > 1:
            raise _incomplete(header, f"has parts of {usual} that differ in width")
        return found

    try:
        architecture = kind.from_shapes(_Shapes(sources, parts), _config(header))
    except KeyError as error:
        raise _incomplete(header, f"has no tensor {error.args[0]}") from None
    except QwenBridgeError:
        raise
    except (ValueError, IndexError):
        raise _incomplete(header, f"has the tensor names of a {kind.role} but not its shapes") from None
    if fault := architecture.fault:
        raise QwenBridgeError(f"{header.path.name} {fault}")

    tensors = {}
    for name, shape in architecture.shapes().items():
        if name not in sources:
            raise _incomplete(header, f"looks like {architecture.title} but has no tensor {name}")
        tensors[name] = _without_padding(parts(name), shape)
        if (actual := _joined_shape(tensors[name])) != shape:
            raise _incomplete(
                header, f"looks like {architecture.title} but {name} is {list(actual)}, not {list(shape)}"
            )
    unused = tuple(name for name in sources if name not in tensors and not name.startswith(kind.harmless))
    for layer, _, ending in (name.rpartition(".") for name in unused):
        # Such as the block scales in Qwen's own FP8 files. Without them the weight means something else.
        if not all(part.format.is_dense for part in tensors.get(f"{layer}.weight", ())):
            raise unreadable(header, layer, f"is quantised with a {ending}, which QwenBridge does not know")
    return Checkpoint(header, architecture, tensors, unused)


def _joined_shape(parts: tuple[Stored, ...]) -> Shape:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def _without_padding(parts: tuple[Stored, ...], shape: Shape) -> tuple[Stored, ...]:
    multiple = parts[0].format.tiled_scale_group
    if multiple and _joined_shape(parts[:1]) == tuple(side + -side % multiple for side in shape):
        return (replace(parts[0], shape=shape), *parts[1:])
    return parts


def checkpoint_stamp(path: Path) -> tuple[tuple[int, int], ...]:
    """Changes whenever `open_checkpoint` could find something else."""
    return tuple(file_stamp(each) for each in (path, path.with_name(_CONFIG)) if each.is_file())


def _config(header: Header) -> Mapping[str, Any]:
    """The Qwen3-VL config.json beside the file, if there is one."""
    path = header.path.with_name(_CONFIG)
    try:
        config = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise QwenBridgeError(f"The config.json beside {header.path.name} is no JSON ({error}). Remove it.") from None
    return config if isinstance(config, dict) and config.get("model_type") == "qwen3_vl" else {}


def _incomplete(header: Header, cause: str) -> QwenBridgeError:
    return QwenBridgeError(
        f"{header.path.name} {cause}. It may be one shard of several, or another variant. "
        "Use the model's single file for ComfyUI."
    )
