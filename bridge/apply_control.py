"""What QwenBridge ControlNet does: the stock node's work where ComfyUI can do it, and otherwise our own."""

import inspect
from functools import lru_cache, partial
from typing import Any

import comfy.sd
import comfy.utils
from comfy.model_patcher import ModelPatcher
from comfy_extras import nodes_model_patch

from .. import host
from ..errors import QwenBridgeError
from ..notices import warn
from .control import PLACE, Applied, Images, file_of, require_fit, require_images
from .family import Origin

_WHOLE_RUN = (0.0, 1.0)


def apply_control(
    model: ModelPatcher,
    origin: Origin,
    model_patch: Any,
    vae: comfy.sd.VAE,
    images: Images,
    strength: float,
    percents: tuple[float, float],
) -> ModelPatcher:
    family, file = origin.bridge.family, file_of(model_patch)
    if file is None:
        raise QwenBridgeError("model_patch is from another loader. Connect QwenBridge ControlNet Loader.")
    require_fit(file, family, origin.checkpoint)
    assert family.control and origin.bridge.control
    given = [name for name, value in images._asdict().items() if value is not None]
    require_images(given, inpaints=file.architecture.hint_channels > family.latent_channels)
    if ("mask" in given) != ("inpaint_image" in given):
        raise QwenBridgeError("Inpainting takes both inpaint_image and mask. Connect the other, or neither.")
    if getattr(vae, "latent_channels", None) != family.latent_channels:
        raise QwenBridgeError(f"The VAE is not {family.title}'s. Connect {family.official_vae}.")
    if percents[0] >= percents[1]:
        warn(f"start_percent is {percents[0]:g} and end_percent {percents[1]:g}, so the ControlNet acts at no step.")
        return model
    if family.control.stock_patch:
        return _by_the_stock_node(model, model_patch, vae, _as_one_batch(images), strength, percents)
    if origin.engine.name == "torch":
        return _by_the_stock_node(model, _by_the_stock_loader(model_patch), vae, images, strength, percents)
    start, end = (float(model.get_model_object("model_sampling").percent_to_sigma(each)) for each in percents)
    steered = model.clone()
    hint = lru_cache(maxsize=1)(partial(origin.bridge.control.hint, vae, images))  # for the next seed too
    steered.set_model_patch(Applied(model_patch, strength, hint, (start, end)), PLACE)
    return steered


def _as_one_batch(images: Images) -> Images:
    """The stock node takes equally many of each, and no mask without a batch's axis."""
    if images.mask is not None:
        images = images._replace(mask=images.mask.reshape(-1, *images.mask.shape[-2:]))
    count = max(len(each) for each in images if each is not None)
    return Images(*(None if each is None else comfy.utils.repeat_to_batch_size(each, count) for each in images))


def _by_the_stock_node(
    model: ModelPatcher, model_patch: Any, vae: Any, images: Images, strength: float, percents: tuple[float, float]
) -> ModelPatcher:
    apply = nodes_model_patch.QwenImageDiffsynthControlnet().diffsynth_controlnet
    part = {} if percents == _WHOLE_RUN else {"start_percent": percents[0], "end_percent": percents[1]}
    if part.keys() - inspect.signature(apply).parameters.keys():
        raise QwenBridgeError(
            f"ComfyUI {host.comfyui_release()} applies this ControlNet to all steps. Set start_percent to 0 and "
            "end_percent to 1, or split the run between two samplers."
        )
    return apply(model, model_patch, vae, strength=strength, **images._asdict(), **part)[0]


def _by_the_stock_loader(model_patch: Any) -> Any:
    """For a family that is handed over to a newer ComfyUI."""
    try:
        return nodes_model_patch.ModelPatchLoader().load_model_patch(model_patch.model.listed_name)[0]
    except UnboundLocalError:  # as it fails on a file that it does not know
        raise QwenBridgeError(
            f"ComfyUI {host.comfyui_release()} cannot run {model_patch.model.checkpoint.name} on torch. "
            "Update ComfyUI, or set the model's engine to mlx."
        ) from None
