"""Which family, file and engine a MODEL has, whether the pack loaded it or a stock loader did."""

from pathlib import Path

import folder_paths
from comfy.model_patcher import ModelPatcher

from .. import host, models
from ..bridge import machine
from ..bridge.family import Origin
from ..bridge.guard import attached_origin
from ..checkpoints.safetensors_file import read_safetensors
from ..errors import QwenBridgeError
from ..families import FAMILIES
from .listing import DENOISER_FOLDERS


def origin_of(model: ModelPatcher) -> Origin:
    if (ours := attached_origin(model)) is not None:
        return ours
    config = model.model.model_config.unet_config
    bridge = next((bridge for bridge in map(models.bridge_of, FAMILIES.values()) if bridge.recognises(config)), None)
    if bridge is None:
        titles = ", ".join(family.title for family in FAMILIES.values())
        raise QwenBridgeError(f"This model ({type(model.model).__name__}) is none of {titles}. Use KSampler for it.")
    engine = machine.torch_because(
        'The model is from a stock loader. For MLX, turn on "Run stock loaders on MLX" in Settings > QwenBridge.'
    )
    path = next(iter(host.source_files(model)), None)
    metadata = read_safetensors(path).metadata if path and path.suffix == ".safetensors" else {}
    return Origin(bridge, engine, bridge.text_width(config), _listed_name(path) if path else None, metadata)


def _listed_name(path: Path) -> str:
    roots = (root for folder in DENOISER_FOLDERS for root in folder_paths.get_folder_paths(folder))
    return str(path.relative_to(next(filter(path.is_relative_to, roots), path.parent)))
