"""ControlNets on either engine: what a family must say of its own, the loader's MODEL_PATCH, and what must fit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import comfy.model_management
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from .. import host
from ..checkpoints.architecture import ControlNet
from ..checkpoints.checkpoint import Checkpoint
from ..errors import QwenBridgeError
from ..families import FAMILIES, Family, titles
from ..notices import warn
from .torch_tensors import dense_state_dict

PLACE = "qwenbridge_control"  # among a model's patches, for those that our node makes
_STOCK_PATCHES = {each.control.stock_patch: each for each in FAMILIES.values() if each.control}


class Images(NamedTuple):
    """As a ControlNet's node gets them."""

    image: torch.Tensor | None = None
    inpaint_image: torch.Tensor | None = None
    mask: torch.Tensor | None = None  # 1 where to draw anew


@dataclass(frozen=True, eq=False)
class Applied:
    """A ControlNet on a model."""

    model_patch: ModelPatcher
    strength: float
    hint: Callable[[int, int], torch.Tensor]  # [B, C, h, w], for a picture of this width and height
    sigmas: tuple[float, float] = (math.inf, 0)  # it acts from the first down to the second


class ControlBridge(ABC):
    """A family has `from_stock` if its row names a stock patch, and otherwise `hint`."""

    architecture: ClassVar[type[ControlNet]]

    @abstractmethod
    def model_class(self) -> Any:
        """On MLX, which only this call imports."""

    @abstractmethod
    def torch_model(self, architecture: Any) -> torch.nn.Module:
        """Without weights. The stock nodes go by its class."""

    def fill(self, model: Any, architecture: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        model.load_state_dict(tensors, assign=True)

    def from_stock(self, patch: Any) -> Applied:
        raise NotImplementedError

    def hint(self, vae: comfy.sd.VAE, images: Images, width: int, height: int) -> torch.Tensor:
        raise NotImplementedError


class ControlFile(ModelPatcher):
    """Our loader's MODEL_PATCH. Whichever engine the model has reads the file, when a sampler first needs it."""

    model: Any

    def partially_load(self, *args: Any, **options: Any) -> Any:
        if any(weight.is_meta for weight in self.model.parameters()):
            checkpoint = self.model.checkpoint
            self.model.bridge.fill(self.model, checkpoint.architecture, dense_state_dict(checkpoint))
        return super().partially_load(*args, **options)


def control_file(bridge: ControlBridge, checkpoint: Checkpoint[ControlNet], listed_name: str) -> ControlFile:
    model: Any = bridge.torch_model(checkpoint.architecture)
    model.bridge, model.checkpoint, model.listed_name = bridge, checkpoint, listed_name  # where clones find them too
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    return ControlFile(model, *devices)


def file_of(model_patch: Any) -> Checkpoint[ControlNet] | None:
    """None for one from a stock loader."""
    return model_patch.model.checkpoint if isinstance(model_patch, ControlFile) else None


def family_of(patch: host.BlockPatch) -> Family | None:
    """Whose ControlNet a patch applies, if it is one that runs on MLX."""
    if isinstance(patch.function, Applied) and (file := file_of(patch.function.model_patch)):
        return file.architecture.family
    return _STOCK_PATCHES.get(patch.maker)


def require_family(name: str, own: Family, model: Family) -> None:
    if own != model:
        remedy = (
            f"Choose {model.control.official_file}."
            if model.control
            else f"Remove it: ControlNets run for {titles(lambda family: family.control)}."
        )
        raise QwenBridgeError(f"{name} is a ControlNet for {own.title}, and the model is {model.title}. {remedy}")


def require_fit(control: Checkpoint[ControlNet], family: Family, denoiser: Checkpoint[Any] | None) -> None:
    """`denoiser` is None for a stock loader's."""
    require_family(control.name, control.architecture.family, family)
    if denoiser and (misfit := control.architecture.misfit(denoiser.architecture)):
        raise QwenBridgeError(f"{control.name} {misfit}. Choose a ControlNet that was made for {denoiser.name}.")


def check_patches(options: Mapping[str, Any], family: Family, denoiser: Checkpoint[Any] | None) -> None:
    for patch in host.block_patches(options):
        if (own := family_of(patch)) is None:
            continue
        if file := file_of(patch.function.model_patch):
            require_fit(file, family, denoiser)
        require_family("The model patch", own, family)


def require_images(given: Collection[str], inpaints: bool) -> None:
    """`given` has the names of a node's inputs that are connected."""
    if "image" not in given and not (inpaints and "inpaint_image" in given):
        other = ", or inpaint_image and mask" if inpaints else ""
        raise QwenBridgeError(f"The ControlNet has no image to follow. Connect image{other}.")
    if not inpaints and (unread := [name for name in ("inpaint_image", "mask") if name in given]):
        warn(f"This ControlNet cannot inpaint, so it does not read {' and '.join(unread)}. Its later versions do.")
