"""What the pack assumes of ComfyUI's internals, as opposed to the interfaces that it offers to nodes.

Each assumption is checked where it is used. A ComfyUI that has changed gives a message, never a wrong picture.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import comfy.model_management
import comfy.sd
import comfyui_version
import torch
from comfy import weight_adapter
from comfy.model_patcher import ModelPatcher
from comfy_execution.progress import get_progress_state

from .compatibility import REQUIRED_COMFYUI
from .errors import QwenBridgeError

T = TypeVar("T")


def comfyui_release() -> str:
    return str(comfyui_version.__version__)


def _mismatch(what: str) -> str:
    version = comfyui_release()
    # In the version that the pack is tested with, only another pack can have changed it.
    other = "disable the pack that changes it" if version == REQUIRED_COMFYUI else f"use ComfyUI {REQUIRED_COMFYUI}"
    return f"QwenBridge does not know this ComfyUI ({version}): {what}. Update QwenBridge, or {other}."


def _require(condition: object, what: str) -> None:
    if not condition:
        raise QwenBridgeError(_mismatch(what))


def require_attributes(instance: object, *names: str) -> None:
    for name in names:
        _require(hasattr(instance, name), f"its {type(instance).__name__} has no {name}")


# Classes


def extend(instance: T, mixin: type) -> T:
    """Put `mixin`'s methods ahead of those of one object, whose class ComfyUI chooses. No other object changes."""
    base: type = instance.__class__
    instance.__class__ = _extended(base, mixin)
    return instance


@cache
def _extended(base: type, mixin: type) -> type:
    for name, value in vars(mixin).items():
        if callable(value) and not name.startswith("_"):
            _require(hasattr(base, name), f"its {base.__name__} has no {name}")
    return type(base.__name__, (mixin, base), {})


class UnsetAttributeQwenBridgeError(QwenBridgeError, AttributeError):
    """`hasattr` takes it for an AttributeError, and the canvas for one of the pack's errors, by the end of its name."""


class SkipsConstructor:
    """First among the bases of a class that does not run the constructor of its base `skipped`."""

    skipped: ClassVar[type[Any]]

    def __getattr__(self, name: str) -> Any:
        try:
            return getattr(super(), "__getattr__", super().__getattribute__)(name)  # a torch module has its own
        except AttributeError:
            if name not in self.skipped.__init__.__code__.co_names:
                raise
        raise UnsetAttributeQwenBridgeError(_mismatch(f"something asks its {self.skipped.__name__} for {name}"))


def model_without_denoiser(config: Any) -> Any:
    """ComfyUI's model for a configuration, with its sampling and conditioning but no torch layers."""
    config.unet_config["disable_unet_model_creation"] = True
    model = config.get_model({})
    _require(not hasattr(model, "diffusion_model"), "it builds a torch model although told not to")
    return model


class PixelVae(comfy.sd.VAE):
    """ComfyUI's one VAE without weights. As a base, it has every attribute that this ComfyUI expects of a VAE."""

    def __init__(self, **placement: Any) -> None:
        super().__init__({"pixel_space_vae": torch.tensor(1.0)}, **placement)
        _require(self.first_stage_model is not None, "it has no VAE for pixels")


def encode_frames_apart(vae: comfy.sd.VAE) -> None:
    """Have a video VAE take a batch of images as so many videos of one frame."""
    _require(hasattr(vae, "not_video"), "its VAE has no not_video")
    vae.not_video = True


def forget_prompts(model: torch.nn.Module) -> None:
    """Drop the keys and values that a torch model of core's may keep from a prompt."""
    getattr(model.diffusion_model, "clear_kv_cache", lambda: None)()


# The running job


def graph_node(node_id: str) -> dict[str, Any] | None:
    """A node of the running graph, even one that another node has added to it."""
    graph: Any = getattr(get_progress_state(), "dynprompt", None)
    _require(hasattr(graph, "has_node"), "it keeps the running graph in another way")
    return graph.get_node(node_id) if graph.has_node(node_id) else None


# Loaded models


class LoadedModel(NamedTuple):
    model: torch.nn.Module
    nbytes: int
    unload: Callable[[], None]


def loaded_models() -> list[LoadedModel]:
    """What ComfyUI's memory manager holds, the most recently used first."""
    loaded: Any = getattr(comfy.model_management, "current_loaded_models", None)
    known = ("model", "device", "model_loaded_memory")
    is_as_known = isinstance(loaded, list) and all(hasattr(entry, name) for entry in loaded for name in known)
    _require(is_as_known, "it lists its loaded models in another way")

    def described(entry: Any) -> LoadedModel:
        def unload() -> None:
            comfy.model_management.free_memory(1e30, entry.device, [other for other in loaded if other is not entry])

        return LoadedModel(entry.model.model, entry.model_loaded_memory(), unload)

    return [described(entry) for entry in loaded if entry.model is not None]


def set_reloader(patcher: ModelPatcher, load: Callable[..., ModelPatcher], *arguments: Any) -> None:
    """Tell ComfyUI how to load a model again, as it does for another device or without dynamic memory management."""
    _require(hasattr(patcher, "cached_patcher_init"), "its models have no cached_patcher_init")
    patcher.cached_patcher_init = (load, arguments)


def source_files(patcher: ModelPatcher) -> list[Path]:
    """The files that a stock loader read, which are the first argument of its reloader. Empty for other loaders."""
    reloader = getattr(patcher, "cached_patcher_init", ()) or (None, ())
    is_as_known = isinstance(reloader, tuple) and len(reloader) > 1 and isinstance(reloader[1], tuple | list)
    _require(hasattr(patcher, "cached_patcher_init") and is_as_known, "its cached_patcher_init has another form")
    first = next(iter(reloader[1]), None)
    names = first if isinstance(first, list) else [first]
    return [Path(name) for name in names if isinstance(name, str) and Path(name).is_file()]


# Patches of weights. ComfyUI keeps them as plain tuples; the fields here have the names that LoRA files use.


class PatchTarget(NamedTuple):
    """A key of the patches that `ModelPatcher.add_patches` takes."""

    name: str
    offset: tuple[int, int, int] | None = None  # axis, start and length of the part that it changes
    function: Any = None


class WeightPatch(NamedTuple):
    """An entry of `ModelPatcher.patches`."""

    strength: float
    change: Any  # an adapter, a whole tensor in a tuple, or another model's weight and patches in a list
    model_strength: float
    offset: tuple[int, int, int] | None  # as in `PatchTarget`
    function: Any


class Merge(NamedTuple):
    """Another model's weight, and that model's own patches of it."""

    weight: torch.Tensor
    convert: Any
    patches: Sequence[WeightPatch]


class Lora(NamedTuple):
    up: torch.Tensor
    down: torch.Tensor
    alpha: float | None
    mid: torch.Tensor | None
    dora_scale: torch.Tensor | None
    reshape: Sequence[int] | None


class Loha(NamedTuple):
    w1_a: torch.Tensor
    w1_b: torch.Tensor
    alpha: float | None
    w2_a: torch.Tensor
    w2_b: torch.Tensor
    t1: torch.Tensor | None
    t2: torch.Tensor | None
    dora_scale: torch.Tensor | None


class Lokr(NamedTuple):
    """Each factor is whole, or else the product of its `_a` and `_b`."""

    w1: Any
    w2: Any
    alpha: float | None
    w1_a: Any
    w1_b: Any
    w2_a: Any
    w2_b: Any
    t2: torch.Tensor | None
    dora_scale: torch.Tensor | None


class Glora(NamedTuple):
    a1: torch.Tensor
    a2: torch.Tensor
    b1: torch.Tensor
    b2: torch.Tensor
    alpha: float | None
    dora_scale: torch.Tensor | None


class Oft(NamedTuple):
    blocks: torch.Tensor
    rescale: torch.Tensor | None
    alpha: float | None
    dora_scale: torch.Tensor | None


class Whole(NamedTuple):
    kind: str  # "diff" is added to the weight, and "set" replaces it
    tensor: torch.Tensor


Change = Lora | Loha | Lokr | Glora | Oft | Whole
_ADAPTERS: dict[str, Any] = {
    "LoRAAdapter": Lora,
    "LoHaAdapter": Loha,
    "LoKrAdapter": Lokr,
    "GLoRAAdapter": Glora,
    "OFTAdapter": Oft,
    "BOFTAdapter": Oft,
}


def patch_target(key: Any) -> PatchTarget:
    parts = (key,) if isinstance(key, str) else key
    _require(len(parts) <= len(PatchTarget._fields) and isinstance(parts[0], str), "its patches have other keys")
    return PatchTarget(*parts)


def read_merge(change: Any) -> Merge | None:
    if not isinstance(change, list):
        return None
    original, *patches = change
    _require(len(original) == 2 and torch.is_tensor(original[0]), "its merges have another form")
    return Merge(original[0], original[1], [weight_patch(patch) for patch in patches])


def weight_patch(entry: Sequence[Any]) -> WeightPatch:
    _require(len(entry) == len(WeightPatch._fields), f"its patches of weights have {len(entry)} parts")
    return WeightPatch(*entry)


def read_change(change: Any) -> Change | None:
    """What a patch does to a weight, by name. None for a kind that only ComfyUI's own code can apply."""
    if isinstance(change, tuple) and change[0] in ("diff", "set"):
        _require(torch.is_tensor(change[1][0]), f"its {change[0]} patches have another form")
        return Whole(change[0], change[1][0])
    for name, fields in _ADAPTERS.items():
        _require(hasattr(weight_adapter, name), f"it has no {name}")
        if isinstance(change, getattr(weight_adapter, name)):
            _require(len(change.weights) == len(fields._fields), f"its {name} has {len(change.weights)} parts")
            parts: Change = fields(*change.weights)
            alpha: Any = getattr(parts, "alpha", None)
            _require(not torch.is_tensor(alpha) or alpha.numel() == 1, f"its {name} has its parts in another order")
            return parts
    return None


def keys_of(change: Any, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Which of a LoRA file's tensors `comfy.lora` has put into one change."""
    parts = change[1] if isinstance(change, tuple) else getattr(change, "weights", ())
    keys = [key for key, tensor in tensors.items() if any(tensor is part for part in parts)]
    _require(keys, f"its {type(change).__name__} keeps a LoRA's tensors in another way")
    return keys


def as_change(parts: Lora | Whole | Merge, adapter_class: Any = weight_adapter.LoRAAdapter) -> Any:
    """The way back from `read_change` and `read_merge`."""
    if isinstance(parts, Merge):
        return [(parts.weight, parts.convert), *parts.patches]
    return (parts.kind, (parts.tensor,)) if isinstance(parts, Whole) else adapter_class(set(), tuple(parts))


# Patches inside blocks


class BlockPatch(NamedTuple):
    """Code that a node left for a torch model to call."""

    place: str  # such as "attn1_patch"
    maker: str  # the class that it is an instance of, or in whose method it was defined
    function: Any = None

    def closure(self, *names: str) -> list[Any]:
        """The values that the node's method had under these names when it defined the function."""
        values = inspect.getclosurevars(self.function).nonlocals if inspect.isfunction(self.function) else {}
        _require(values.keys() >= set(names), f"its {self.maker} keeps its settings in another way")
        return [values[name] for name in names]

    def is_from(self, module: str, name: str) -> bool:
        """By name, since ComfyUI imports a file of nodes under more than one, and each has its own classes."""
        _require(hasattr(import_module(module), name), f"its {module} has no {name}")
        return self.maker == name


def block_patches(options: Mapping[str, Any]) -> Iterator[BlockPatch]:
    """Those in a model's `transformer_options`."""
    patches = [(place, patch) for place, listed in options.get("patches", {}).items() for patch in listed]
    for replacements in options.get("patches_replace", {}).values():
        patches += [("a replaced block", patch) for patch in replacements.values()]
    for place, patch in patches:
        yield BlockPatch(place, getattr(patch, "__qualname__", type(patch).__name__).partition(".")[0], patch)
