"""HiDream-O1 in ComfyUI's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import comfy.conds
import numpy as np
import torch
from comfy import model_base, supported_models

from .. import demo
from ..checkpoints.hidream_o1 import HiDreamO1
from ..encoders.prepared import CONDITIONING_KEY, Prepared
from ..encoders.prompt import PromptTokenizer
from ..errors import QwenBridgeError
from ..families import HIDREAM_O1
from ..notices import notify
from .family import Bridge, Entry, Item
from .hidream_o1_context import USE_ITS_CLIP, Context, checked_ids, read_contexts
from .hidream_o1_torch import Transformer

if TYPE_CHECKING:
    from .origin import Origin

_CONTEXT = "prompt_context"  # in a prepared conditioning and among a forward's conds: its `Context`


class HiDreamO1Model(model_base.HiDreamO1):
    def __init__(self, config: supported_models.HiDreamO1, device: Any = None) -> None:
        model_base.BaseModel.__init__(self, config, model_base.ModelType.FLOW, device=device, unet_model=Transformer)

    def extra_conds(self, **entry: Any) -> dict[str, Any]:
        conds: dict[str, Any] = model_base.BaseModel.extra_conds(self, **entry)
        if _CONTEXT not in entry:  # a node such as Perp-Neg brings its own conditioning, past `prepare`
            _check_prompt(entry)
            (entry[_CONTEXT],) = read_contexts([entry], entry["noise"].shape[-1], entry["noise"].shape[-2])
        return conds | {_CONTEXT: comfy.conds.CONDConstant(entry[_CONTEXT])}


class HiDreamO1Config(supported_models.HiDreamO1):
    def get_model(self, state_dict: Any, prefix: str = "", device: Any = None) -> HiDreamO1Model:
        return HiDreamO1Model(self, device)

    def process_unet_state_dict(self, state_dict: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Core drops the deepstack weights here."""
        return state_dict


class HiDreamO1Bridge(Bridge):
    family = HIDREAM_O1

    def model_config(self, architecture: HiDreamO1) -> HiDreamO1Config:
        return HiDreamO1Config({"image_model": "hidream_o1", "architecture": architecture})

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        return unet_config.get("image_model") == "hidream_o1"

    def engine_arguments(self, item: Item) -> tuple[Any, ...]:
        context: Context = item.conds[_CONTEXT]
        arguments = item.latent, item.timestep, np.array(context.ids), context.positions(*item.latent.shape[1:])
        if context.pictures is None or (vision := context.pictures.references.vision) is None:
            return arguments
        return *arguments, context.pictures.pixels, (vision.pixel_values, vision.image_grid_thw)

    def prepare(self, entries: Sequence[Entry], origin: "Origin", width: int, height: int) -> None:
        HIDREAM_O1.check_size(width, height, HIDREAM_O1.token_side)
        for entry in entries:
            self.check_family(entry, USE_ITS_CLIP)
            _check_prompt(entry)
        if any(entry.get("reference_latents") for entry in entries):
            _check_vision(origin)
        if origin.checkpoint is None:
            return
        for entry, context in zip(entries, read_contexts(entries, width, height), strict=True):
            entry[_CONTEXT] = context
            if origin.file_name == demo.NAME:
                _mention_unknown_words(context.ids)

    def tokens(self, entry: Entry) -> tuple[int, int]:
        context: Context = entry[_CONTEXT]
        grids = context.pictures.patch_grids if context.pictures else []
        return len(context.ids), sum(rows * columns for rows, columns in grids)


def _check_prompt(entry: Entry) -> None:
    if "area" in entry or entry.get("set_area_to_bounds"):
        raise QwenBridgeError(
            "HiDream-O1 cannot draw a prompt into an area of its own. Use Conditioning (Set Mask) with "
            "set_cond_area at default, or QwenBridge Layout."
        )
    if any(image.shape[-1] > 4 for image in entry.get("reference_latents") or []):
        raise QwenBridgeError(
            "HiDream-O1 takes its references as images, not from ReferenceLatent. "
            "Give them to QwenBridge Images or HiDreamO1ReferenceImages."
        )
    if checked_ids(entry) is None:
        _empty_the_prompt(entry)


def _empty_the_prompt(entry: Entry) -> None:
    """Ids cannot be zeroed, so Conditioning Zero Out stands for the empty prompt."""
    tokenizer = PromptTokenizer(HIDREAM_O1)
    entry["text_input_ids"] = torch.tensor([tokenizer.encode("").ids])
    prepared: Prepared | None = entry.get(CONDITIONING_KEY)
    if prepared and prepared.references and (vision := prepared.references.vision):
        entry[CONDITIONING_KEY] = replace(prepared, prompt=tokenizer.encode("", image_tokens=vision.token_counts))


def _check_vision(origin: "Origin") -> None:
    if origin.checkpoint is None:
        notify("ComfyUI's own HiDream-O1 edits without the authors' deepstack features. QwenBridge Loader keeps them.")
    elif (tower := origin.checkpoint.architecture.tower) is None:
        raise QwenBridgeError(
            f"{origin.file_name} has no vision tower, so it takes no reference images. "
            "Remove them, or load hidream_o1_image_bf16.safetensors."
        )
    elif not tower.deepstack_blocks:
        notify(
            f"{origin.file_name} lacks the deepstack weights, so it sees references less exactly than the authors' "
            "model. hidream_o1_image_bf16.safetensors should have them."
        )


def _mention_unknown_words(ids: Sequence[int]) -> None:
    if words := demo.unknown_words(ids, PromptTokenizer(HIDREAM_O1).decode):
        notify(
            f'The demo does not know: {", ".join(words[:12])}. It draws "a COLOUR SHAPE on COLOUR" with '
            f"{', '.join(demo.COLOURS)} and {', '.join(demo.SHAPES)}."
        )
