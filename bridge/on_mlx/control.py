"""A ControlNet on MLX. It is a model of its own to ComfyUI, and is held with the numbers of the one that it steers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import comfy.model_management
import torch

from ... import host
from ...checkpoints.identify import find_components
from ...checkpoints.memory import Plan, stored_bytes
from ...checkpoints.memory_plan import Job, Work
from ...engine.step import Control, Floats
from ...errors import QwenBridgeError
from ...notices import warn
from ..control import Applied, ControlBridge, family_of, file_of, require_fit
from ..family import Bridge, Options
from ..held_tensors import held_source
from .module import MlxModule
from .patcher import MlxPatcher

_HELD_TITLE = "The ControlNet from Load Model Patch"
_NO_WORK = Work()  # its blocks and the denoiser's take turns, so the denoiser's work covers theirs

_patchers: WeakKeyDictionary[torch.nn.Module, MlxPatcher] = WeakKeyDictionary()  # by the MODEL_PATCH's model


@dataclass(frozen=True, eq=False)
class ControlWeights:
    patcher: MlxPatcher
    held_by_torch: bool  # as a stock loader's are. Its blocks then stream from there, so as not to be held twice

    @property
    def job(self) -> Job:
        return self.patcher.module.job

    def need(self, plan: Plan) -> int:
        return self.job.need(plan, _NO_WORK) + self.held_by_torch * stored_bytes(self.job.checkpoint, self.job.names)

    def smallest(self, like: Plan) -> Plan:
        """`like` is the denoiser's plan."""
        if self.held_by_torch:
            return self.job.all_streamed(replace(like, quantize="none"))
        return self.job.smallest(like, _NO_WORK)

    def fitting(self, like: Plan, room: int) -> Plan:
        return (not self.held_by_torch and self.job.fitting(like, _NO_WORK, room)) or self.smallest(like)


@dataclass(frozen=True, eq=False)
class RunControl:
    """A ControlNet in one run, with its hint at that run's size."""

    weights: ControlWeights
    applied: Applied
    hints: Floats  # [B, C, h, w]

    def at(self, sigma: float, picture: int) -> Control | None:
        if not self.applied.sigmas[0] >= sigma >= self.applied.sigmas[1]:
            return None
        patcher = self.weights.patcher
        if patcher.module.engine_model is None:  # it has another precision since ComfyUI loaded it
            patcher.load(patcher.load_device)
        return Control(patcher.module.engine_model, self.hints[picture % len(self.hints)], self.applied.strength)


def control_patches(bridge: Bridge, options: Options) -> list[Any]:
    """In the order of their nodes. One may be listed in several places."""
    patches = (each.function for each in host.block_patches(options) if family_of(each) == bridge.family)
    return [patch for patch in dict.fromkeys(patches) if patch.strength]


def controls_for(patcher: MlxPatcher, options: Options, batch: int, size: tuple[int, int]) -> Iterator[RunControl]:
    """Encodes each hint. None of a ControlNet's weights are read."""
    bridge: Bridge = patcher.model.diffusion_model.bridge
    known: dict[MlxPatcher, ControlWeights] = {}
    for patch in control_patches(bridge, options):
        assert bridge.control is not None
        applied = patch if isinstance(patch, Applied) else bridge.control.from_stock(patch)
        own = _patcher_of(bridge.control, applied.model_patch)
        checkpoint = own.module.checkpoint
        require_fit(checkpoint, bridge.family, patcher.module.checkpoint)
        hints = applied.hint(*size)
        if hints.shape[1:-2] != (checkpoint.architecture.hint_channels,) or not hints.isfinite().all():
            raise QwenBridgeError(
                f"The ControlNet's images do not encode to {bridge.family.title}'s latents. "
                f"Connect {bridge.family.official_vae} to its node, and check the images for NaN."
            )
        if len(hints) > batch:
            warn(f"The ControlNet has {len(hints)} images, and only the first {batch} are drawn. Raise batch_size.")
        weights = known.setdefault(own, ControlWeights(own, held_by_torch=file_of(applied.model_patch) is None))
        yield RunControl(weights, applied, hints.detach().cpu().float().numpy())


def _patcher_of(bridge: ControlBridge, model_patch: Any) -> MlxPatcher:
    if (model := model_patch.model) not in _patchers:
        checkpoint = file_of(model_patch)
        if checkpoint is None:
            source = held_source(model, _HELD_TITLE, "Use QwenBridge ControlNet Loader.")
            checkpoint = find_components(source, [bridge.architecture])["ControlNet"]
        module = MlxModule(bridge.model_class(), Job(checkpoint, tuple(checkpoint.tensors)), Plan())
        _patchers[model] = MlxPatcher(module, comfy.model_management.get_torch_device(), torch.device("cpu"))
    return _patchers[model]
