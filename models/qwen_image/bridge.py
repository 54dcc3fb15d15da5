"""Qwen-Image in ComfyUI's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from comfy import supported_models
from comfy.model_patcher import ModelPatcher

from ...bridge.family import Bridge, Cond, Options, Origin
from ...checkpoints.architecture import HEAD_WIDTH
from ...encoders.prepared import CONDITIONING_KEY
from ...engine.step import Floats, Step
from ...errors import refuse
from ...families import QWEN_IMAGE
from ...notices import notify, warn
from ...sampling import names
from ...sampling.recipes import RECIPE_METADATA
from . import on_torch
from .recipes import EDIT_2511
from .tensors import CLEAN_REFERENCES, QwenImage

_METHOD = "reference_latents_method"
_METHODS = ("index", *QWEN_IMAGE.other_reference_methods)


class QwenImageBridge(Bridge):
    architecture = QwenImage

    def model_config(self, architecture: QwenImage) -> supported_models.QwenImage:
        config = on_torch.MarkedConfig if architecture.has_clean_references else supported_models.QwenImage
        return config(
            {
                "image_model": "qwen_image",
                "num_layers": architecture.depth,
                "num_attention_heads": architecture.width // HEAD_WIDTH,
                "joint_attention_dim": architecture.text_width,
                "default_ref_method": CLEAN_REFERENCES if architecture.has_clean_references else "index",
            }
        )

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        return unet_config.get("image_model") == "qwen_image" and not unet_config.get("use_additional_t_cond")

    def text_width(self, unet_config: Mapping[str, Any]) -> int:
        return int(unet_config.get("joint_attention_dim", QwenImage.text_width))

    def torch_encoder(self, key: str, found: Mapping[str, Any]) -> type:
        return on_torch.encoder_class(found)

    def patch_on_torch(self, model: ModelPatcher) -> None:
        model.set_model_post_input_patch(on_torch.authors_positions)

    def prepare(self, conds: Sequence[Cond], origin: Origin, width: int, height: int) -> None:
        super().prepare(conds, origin, width, height)
        edits, stem = [cond for cond in conds if cond.get("reference_latents")], names.stem_of(origin.file_name or "")
        is_marked = origin.checkpoint is not None and origin.checkpoint.architecture.has_clean_references
        is_named = names.says(stem, EDIT_2511.words) or origin.metadata.get(RECIPE_METADATA) == EDIT_2511.name
        for cond in edits:
            if cond.get(_METHOD) is None and (is_marked or is_named):
                cond[_METHOD] = CLEAN_REFERENCES
                notify(f"The model is Edit-2511, so its references take the method {CLEAN_REFERENCES}.")
            _mention_other_edition(cond, stem)

    def check_options(self, conds: Sequence[Cond], options: Options) -> None:
        for cond in conds:
            if cond.get("reference_latents") and (method := cond.get(_METHOD)) not in (None, *_METHODS):
                refuse(f"The reference method {method}", f"Set it to {' or '.join(_METHODS)}")

    def step(self, step: Step[Floats], conds: Mapping[str, Any], options: Options) -> Step[Floats]:
        return replace(step, clean_references=conds.get("ref_latents_method") == CLEAN_REFERENCES)


def _mention_other_edition(cond: Cond, stem: str) -> None:
    """All variants have the same tensors, so only an official name tells what a model expects of QwenBridge Images."""
    if (references := getattr(cond.get(CONDITIONING_KEY), "references", None)) is None:
        return
    if names.is_only(stem, "qwenimage(2512)?"):
        warn(f"{stem} was not trained to edit. For references, use a Qwen-Image-Edit model.")
    elif names.is_only(stem, "qwenimageedit") and not references.is_first_edition:
        warn(
            f"{stem} is the first Qwen-Image-Edit, which takes one image. In QwenBridge Images, turn first_edition on."
        )
    elif names.says(stem, "edit (2509|2511)") and references.is_first_edition:
        warn(f"{stem} is not the first Qwen-Image-Edit. In QwenBridge Images, turn first_edition off.")


BRIDGE = QwenImageBridge()
