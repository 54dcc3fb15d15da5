"""Which models a source of weights holds, and where each of their tensors is."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..errors import QwenBridgeError
from ..families import FAMILIES
from .architecture import Architecture, Role, translate
from .checkpoint import Checkpoint, joined_shape
from .config import Config
from .formats import Stored, described_layers, is_companion, stored_tensor, unreadable
from .lookalikes import lookalike
from .source import Shape, Source, Stamp, file_stamp

# What files put before every name of their model.
PREFIXES = ("model.diffusion_model.", "diffusion_model.", "", "model.", "model.model.", "net.")
# Where an all-in-one checkpoint has its other parts. `*` is core's name for the encoder.
_PART_PREFIXES: dict[Role, tuple[str, ...]] = {
    "text encoder": ("text_encoders.*.transformer.",),
    "VAE": ("vae.", "first_stage_model."),
}


class UnknownFileError(QwenBridgeError):
    """A sound file of some other model. `title` says what it is, for callers that know what was wanted."""

    def __init__(self, path: Path, title: str) -> None:
        families = ", ".join(family.title for family in FAMILIES.values())
        super().__init__(f"{path.name} is {title}. Choose a file of one of these families: {families}.")
        self.title = title


@dataclass(frozen=True, eq=False)
class Components(Mapping[Role, Checkpoint[Any]]):
    """A file's models by role, its main one first. Each is checked when asked for, so an unused part may be faulty."""

    checks: Mapping[Role, Callable[[], Checkpoint[Any]]]

    def __getitem__(self, role: Role) -> Checkpoint[Any]:
        return self.checks[role]()

    def __iter__(self) -> Iterator[Role]:
        return iter(self.checks)

    def __len__(self) -> int:
        return len(self.checks)


def find_components(source: Source, architectures: Sequence[type[Architecture]]) -> Components:
    """`architectures` are tried in their order. No weights are read."""
    kin = (each for kind in architectures for each in kind.lookalikes)
    if other := lookalike((name for name in source.tensors if not name.startswith("text_encoders.")), kin):
        raise UnknownFileError(source.path, other)
    if packed := next((name for name in source.tensors if name.endswith(".qweight")), None):
        raise unreadable(source, packed, "is packed for Nunchaku, AWQ or GPTQ")
    checks = _first_match(source, architectures, PREFIXES)
    if not checks:
        raise UnknownFileError(source.path, "no model that QwenBridge knows")
    for role, patterns in _PART_PREFIXES.items() if "diffusion model" in checks else ():
        kinds = [kind for kind in architectures if kind.role == role]
        checks |= _first_match(source, kinds, [each for pattern in patterns for each in _prefixes(source, pattern)])
    return Components(checks)


def _prefixes(source: Source, pattern: str) -> list[str]:
    """The starts of the source's names that fit `pattern`, where `*` is one part of a dotted name."""
    start = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    return list(dict.fromkeys(found[0] for found in map(start.match, source.tensors) if found))


def _first_match(
    source: Source, kinds: Sequence[type[Architecture]], prefixes: Sequence[str]
) -> dict[Role, Callable[[], Checkpoint[Any]]]:
    for kind in kinds:
        for prefix in prefixes:
            names = _names_in_file(source, prefix, kind)
            if all(name in names for name in kind.signature):
                return {kind.role: cache(partial(_checked, source, prefix, kind, names))}
    return {}


def _names_in_file(source: Source, prefix: str, kind: type[Architecture]) -> dict[str, list[str]]:
    """For each tensor's usual name, the names of its parts in the file."""
    found: dict[str, list[tuple[int, str]]] = {}
    for name in source.tensors:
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
        return joined_shape(self.parts(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _checked(source: Source, prefix: str, kind: type[Architecture], names: dict[str, list[str]]) -> Checkpoint[Any]:
    described = described_layers(source)

    @cache
    def parts(usual: str) -> tuple[Stored, ...]:
        for name in names[usual]:
            if not all(source.tensors[name].shape or (0,)):
                raise _incomplete(source, f"has no rows in {name}")
        found = tuple(stored_tensor(source, name, prefix, described) for name in names[usual])
        if len({part.shape[1:] for part in found}) > 1:
            raise _incomplete(source, f"has parts of {usual} that differ in width")
        return found

    try:
        architecture = kind.from_shapes(_Shapes(names, parts), Config(source.path))
    except KeyError as error:
        raise _incomplete(source, f"has no tensor {error.args[0]}") from None
    except QwenBridgeError:
        raise
    except (ValueError, IndexError):
        raise _incomplete(source, f"has the tensor names of a {kind.role} but not its shapes") from None
    if fault := architecture.fault:
        raise QwenBridgeError(f"{source.path.name} {fault}")

    tensors = {}
    for name, shape in architecture.shapes().items():
        if name not in names:
            raise _incomplete(source, f"looks like {architecture.title} but has no tensor {name}")
        tensors[name] = _without_padding(parts(name), shape)
        if (actual := joined_shape(tensors[name])) != shape:
            raise _incomplete(
                source, f"looks like {architecture.title} but {name} is {list(actual)}, not {list(shape)}"
            )
    unused = tuple(name for name in names if name not in tensors and not name.startswith(kind.ignored_prefixes))
    for layer, _, ending in (name.rpartition(".") for name in unused):
        # Such as the block scales in Qwen's own FP8 files. Without them the weight means something else.
        if not all(part.format.is_dense for part in tensors.get(f"{layer}.weight", ())):
            raise unreadable(source, layer, f"is quantised with a {ending}, which QwenBridge does not know")
    return Checkpoint(source, architecture, tensors, unused)


def _without_padding(parts: tuple[Stored, ...], shape: Shape) -> tuple[Stored, ...]:
    multiple = parts[0].format.tiled_scale_group
    if multiple and joined_shape(parts[:1]) == tuple(side + -side % multiple for side in shape):
        return (replace(parts[0], shape=shape), *parts[1:])
    return parts


def checkpoint_stamp(path: Path) -> tuple[Stamp, ...]:
    """Changes whenever opening the file could give something else."""
    return tuple(file_stamp(each) for each in (path, Config(path).path) if each.is_file())


def _incomplete(source: Source, cause: str) -> QwenBridgeError:
    return QwenBridgeError(
        f"{source.path.name} {cause}. It may be one shard of several, or another variant. "
        "Use the model's single file for ComfyUI."
    )
