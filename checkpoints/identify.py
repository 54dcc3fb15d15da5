"""Which models a source of weights holds, and where each of their tensors is."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

from ..errors import QwenBridgeError
from .architecture import Architecture, Role
from .checkpoint import Checkpoint, joined_shape
from .config import Config
from .formats import MLX_GROUPS, Stored
from .layers import described_layers, fitted, stored_tensor, unreadable
from .lookalikes import lookalike
from .source import Shape, Source, UnknownFileError
from .tensor_names import Piece, pieces_by_usual_name

Names = Mapping[str, Sequence[Piece]]

# What files put before every name of their model.
PREFIXES = ("model.diffusion_model.", "diffusion_model.", "", "model.", "model.model.", "net.")
# Where an all-in-one checkpoint has its other parts. `*` is core's name for the encoder.
_PART_PREFIXES: dict[Role, tuple[str, ...]] = {
    "text encoder": ("text_encoders.*.transformer.", "text_encoders.*."),
    "VAE": ("vae.", "first_stage_model."),
}


@dataclass(frozen=True, eq=False)
class Components(Mapping[Role, Checkpoint[Any]]):
    """A file's models by role, its main one first. Each is checked when asked for, so an unused part may be faulty."""

    checks: Mapping[Role, Callable[[], Checkpoint[Any]]]

    def __getitem__(self, role: Role) -> Checkpoint[Any]:
        return self.checks[role]()

    def __contains__(self, role: object) -> bool:
        return role in self.checks

    def __iter__(self) -> Iterator[Role]:
        return iter(self.checks)

    def __len__(self) -> int:
        return len(self.checks)


def find_components(source: Source, architectures: Sequence[type[Architecture]]) -> Components:
    """`architectures` are tried in their order. No weights are read."""
    if checks := _first_match(source, [kind for kind in architectures if kind.role == "ControlNet"], PREFIXES):
        return Components(checks)  # any other is told by its look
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
    if match := _match_names(tuple(source.tensors), tuple(kinds), tuple(prefixes)):
        prefix, kind, names = match
        return {kind.role: cache(partial(_checked, source, prefix, kind, names))}
    return {}


@lru_cache(maxsize=64)
def _match_names(
    stored: tuple[str, ...], kinds: tuple[type[Architecture], ...], prefixes: tuple[str, ...]
) -> tuple[str, type[Architecture], Names] | None:
    """Translating every name for every kind is most of the work of opening a file, and depends on the names alone."""
    for kind in kinds:
        for prefix in prefixes:
            names = pieces_by_usual_name(stored, prefix, kind)
            if all(name in names for name in kind.signature):
                return prefix, kind, names
    return None


@dataclass(frozen=True, eq=False)
class _Shapes(Mapping[str, Shape]):
    """Looks at a tensor only when asked, since those that the model has no use for may be of any type."""

    names: Mapping[str, Any]
    parts: Callable[[str], tuple[Stored, ...]]

    def __getitem__(self, name: str) -> Shape:
        return joined_shape(self.parts(name))

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _checked(source: Source, prefix: str, kind: type[Architecture], names: Names) -> Checkpoint[Any]:
    """A width that is read from a layer in MLX's format depends on the size of its groups, so each size is tried."""
    errors = []
    for group in MLX_GROUPS if any(name.endswith(".biases") for name in source.tensors) else MLX_GROUPS[:1]:
        try:
            return _checked_with(group, source, prefix, kind, names)
        except QwenBridgeError as error:
            errors.append(error)
    raise errors[0]


def _checked_with(group: int, source: Source, prefix: str, kind: type[Architecture], names: Names) -> Checkpoint[Any]:
    described, is_channels_last = described_layers(source), _is_channels_last(source, names)

    def part(piece: Piece) -> Stored:
        if not all(source.tensors[piece.name].shape or (0,)):
            raise _incomplete(source, f"has no rows in {piece.name}")
        stored = stored_tensor(source, piece.name, prefix, described, group)
        if is_channels_last and len(stored.shape) > 3:
            outputs, *kernel, inputs = stored.shape
            return replace(stored, shape=(outputs, inputs, *kernel), is_channels_last=True)
        return replace(stored, is_swapped=True) if piece.is_swapped else stored

    @cache
    def parts(usual: str) -> tuple[Stored, ...]:
        return tuple(map(part, names[usual]))

    try:
        architecture = kind.from_shapes(_Shapes(names, parts), Config(source.path, source.config))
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
        tensors[name] = tuple(fitted(each, shape) for each in parts(name))
        if len({each.shape[1:] for each in tensors[name]}) > 1:
            raise _incomplete(source, f"has parts of {name} that differ in width")
        if (actual := joined_shape(tensors[name])) != shape:
            raise _incomplete(
                source, f"looks like {architecture.title} but {name} is {list(actual)}, not {list(shape)}"
            )
    unused = tuple(name for name in names if name not in tensors and not name.startswith(kind.ignored_prefixes))
    for layer, _, ending in (name.rpartition(".") for name in unused):
        # Such as the block scales in Qwen's own FP8 files. Without them the weight means something else.
        if not all(part.format.is_dense for part in tensors.get(f"{layer}.weight", ())):
            raise unreadable(source, layer, f"is quantised with a {ending}, which QwenBridge does not know")
    return Checkpoint(source, architecture, tensors, unused, is_part=prefix not in PREFIXES)


def _is_channels_last(source: Source, names: Names) -> bool:
    """A square kernel is [outputs, ..., side, side, inputs] in MLX, and ends with its sides in torch."""
    shapes = (source.tensors[piece.name].shape for pieces in names.values() for piece in pieces)
    return any(len(shape) > 3 and shape[-3] == shape[-2] != shape[-1] for shape in shapes)


def _incomplete(source: Source, cause: str) -> QwenBridgeError:
    return QwenBridgeError(
        f"{source.path.name} {cause}. It may be one shard of several, or another variant. "
        "Use the model's single file, or all of its shards under their own names."
    )
