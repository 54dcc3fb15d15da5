"""Qwen-Image in ComfyUI's terms."""

from collections.abc import Mapping, Sequence
from typing import Any

from comfy import supported_models
from comfy.model_patcher import ModelPatcher

from ...bridge.family import Bridge, Cond, Options, Origin, require_methods
from ...bridge.workflow import lora_names
from ...checkpoints.architecture import HEAD_WIDTH
from ...encoders.prepared import CONDITIONING_KEY
from ...families import CLEAN_REFERENCES, METHOD_KEY
from ...notices import notify, warn
from ...sampling import names
from ...sampling.recipes import RECIPE_METADATA
from . import on_torch
from .recipes import EDIT_2511
from .tensors import QwenImage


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
        stem = names.stem_of(origin.file_name or "")
        for cond in (cond for cond in conds if cond.get("reference_latents")):
            if cond.get(METHOD_KEY) is None and (reason := _why_edit_2511(origin, stem)):
                cond[METHOD_KEY] = CLEAN_REFERENCES
                notify(f"References take Edit-2511's method, {CLEAN_REFERENCES}, because {reason}.")
            _mention_other_edition(cond, stem)

    def check_options(self, conds: Sequence[Cond], options: Options) -> None:
        require_methods(conds, "index", *self.family.other_reference_methods)


def _why_edit_2511(origin: Origin, stem: str) -> str | None:
    if origin.checkpoint is not None and origin.checkpoint.architecture.has_clean_references:
        return "the file is marked so"
    if names.says(stem, EDIT_2511.words) or origin.metadata.get(RECIPE_METADATA) == EDIT_2511.name:
        return "the file's name or metadata says so"
    if names.says(stem, "2509") or names.is_only(stem, "qwenimageedit"):
        return None
    lora = next((name for name in lora_names() if names.says(names.stem_of(name), EDIT_2511.words)), None)
    return lora and f"the LoRA {lora} is for that variant"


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
