"""Which family, file and engine a MODEL has, whether the pack loaded it or a stock loader did."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from comfy.model_patcher import ModelPatcher

from ..checkpoints import Checkpoint
from ..checkpoints.header import read_header
from ..errors import QwenBridgeError
from . import machine
from .family import Bridge
from .flux2_klein import Flux2KleinBridge
from .hidream_o1 import HiDreamO1Bridge
from .qwen_image_21 import QwenImage21Bridge
from .z_image import ZImageBridge

BRIDGES: dict[str, Bridge] = {
    bridge.family.name: bridge
    for bridge in (HiDreamO1Bridge(), ZImageBridge(), Flux2KleinBridge(), QwenImage21Bridge())
}

ATTACHMENT = "qwenbridge"  # under which our patchers and their clones carry an `Origin`


@dataclass(frozen=True)
class Origin:
    bridge: Bridge
    engine: machine.Engine
    text_width: int
    file_name: str | None = None  # as the loader lists it
    metadata: Mapping[str, str] = field(default_factory=dict)
    checkpoint: Checkpoint[Any] | None = None  # None for a model from a stock loader


def origin_of(model: ModelPatcher) -> Origin:
    if (ours := model.get_attachment(ATTACHMENT)) is not None:
        origin: Origin = ours
        return origin
    config = model.model.model_config.unet_config
    bridge = next((bridge for bridge in BRIDGES.values() if bridge.recognises(config)), None)
    if bridge is None:
        titles = ", ".join(bridge.family.title for bridge in BRIDGES.values())
        raise QwenBridgeError(f"This model ({type(model.model).__name__}) is none of {titles}. Use KSampler for it.")
    engine = machine.torch_because(
        'The model is from a stock loader. For MLX, turn on "Run stock loaders on MLX" in Settings > QwenBridge.'
    )
    text_width = config.get("cap_feat_dim") or config.get("context_in_dim") or 1
    path = _stock_file(model)
    metadata = read_header(path).metadata if path and path.suffix == ".safetensors" else {}
    return Origin(bridge, engine, text_width, path.name if path else None, metadata)


def _stock_file(model: ModelPatcher) -> Path | None:
    """Stock loaders note how to load the model again: a function, and arguments that start with its path."""
    _, arguments, *_ = model.cached_patcher_init or (None, ())
    return Path(arguments[0]) if arguments and isinstance(arguments[0], str) and Path(arguments[0]).is_file() else None
