"""The registry: the one way from a row of `families.py` to its folder here, and to its VAE's.

| File | Gives | Needs |
|---|---|---|
| `tensors.py` | `ARCHITECTURE`: dimensions, names and shapes. `SMALL`: those that the self-check runs | numpy |
| `denoiser.py` | `Model`, which takes `Weights` and is called with a `Step` | MLX |
| `autoencoder.py` | For a VAE, `Encoder` and `Decoder` | MLX |
| `bridge.py` | `BRIDGE`; for a VAE, `load_vae` | ComfyUI |
| `recipes.py` | `RECIPES` | ComfyUI, only to sample |
| `control_tensors.py`, `control.py`, `control_bridge.py` | The first three again, for a ControlNet | The same |

Each is imported when it is first asked for, so `qwenbridge describe` needs neither MLX nor ComfyUI.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoints.architecture import Architecture, Role
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.containers import open_source
from ..checkpoints.identify import Components, find_components
from ..checkpoints.qwen import TextEncoder
from ..checkpoints.qwen25 import Qwen25Encoder
from ..families import FAMILIES, Family

if TYPE_CHECKING:
    from ..bridge.family import Bridge
    from ..sampling.recipes import Recipe

_VAE_KINDS = tuple(dict.fromkeys(family.vae_kind for family in FAMILIES.values() if family.vae_kind))


def _part(folder: str, file: str, name: str) -> Any:
    return getattr(import_module(f".{folder}.{file}", __name__), name)


@cache
def architectures() -> tuple[type[Architecture], ...]:
    """In the order to try them. A denoiser may contain a text encoder, so denoisers come first."""
    denoisers, vaes = ([_part(name, "tensors", "ARCHITECTURE") for name in names] for names in (FAMILIES, _VAE_KINDS))
    controls = (_part(name, "control_tensors", "ARCHITECTURE") for name, family in FAMILIES.items() if family.control)
    return *controls, *denoisers, TextEncoder, Qwen25Encoder, *vaes


def small_architectures() -> list[Architecture]:
    """Each family and each variant of a VAE, at dimensions that a CPU runs in a moment."""
    return [small for name in (*FAMILIES, *_VAE_KINDS) for small in _part(name, "tensors", "SMALL")]


def open_file(path: Path) -> Components:
    """The models in a file, by role. No weights are read."""
    return find_components(open_source(path), architectures())


def open_checkpoint(path: Path, role: Role = "diffusion model") -> Checkpoint[Any]:
    """A file's model of this role, or else its main one."""
    components = open_file(path)
    return components[role if role in components else next(iter(components))]


def denoiser_class(family: Family) -> Any:
    return _part(family.name, "denoiser", "Model")


def vae_classes(kind: str) -> tuple[Any, Any]:
    """The encoder and the decoder on MLX."""
    return _part(kind, "autoencoder", "Encoder"), _part(kind, "autoencoder", "Decoder")


def bridge_of(family: Family) -> "Bridge":
    bridge: Bridge = _part(family.name, "bridge", "BRIDGE")
    return bridge


def vae_loader(kind: str) -> Callable[..., Any]:
    load: Callable[..., Any] = _part(kind, "bridge", "load_vae")
    return load


def all_recipes() -> dict[str, "Recipe"]:
    return {recipe.name: recipe for name in FAMILIES for recipe in _part(name, "recipes", "RECIPES")}
