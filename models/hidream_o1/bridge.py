"""HiDream-O1 in ComfyUI's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import comfy.conds
import numpy as np
import torch
from comfy import model_base, supported_models

from ... import demo, host
from ...bridge.family import Bridge, Cond, Footprint, Options, Origin
from ...checkpoints.qwen import Tower
from ...encoders.prepared import CONDITIONING_KEY, Prepared
from ...encoders.prompt import PromptTokenizer
from ...engine.step import Floats, Step, TokenPrompt
from ...errors import QwenBridgeError
from ...families import HIDREAM_O1
from ...notices import warn
from .context import USE_ITS_CLIP, Context, checked_ids, read_contexts
from .tensors import HiDreamO1
from .torch_model import Transformer

_CONTEXT = "prompt_context"  # in a prepared conditioning and among a forward's conds: its `Context`


class HiDreamO1Model(host.SkipsConstructor, model_base.HiDreamO1):
    skipped = model_base.HiDreamO1  # which would build core's own transformer

    def __init__(self, config: supported_models.HiDreamO1, device: Any = None) -> None:
        model_base.BaseModel.__init__(self, config, model_base.ModelType.FLOW, device=device, unet_model=Transformer)

    def extra_conds(self, **cond: Any) -> dict[str, Any]:
        made: dict[str, Any] = model_base.BaseModel.extra_conds(self, **cond)
        if _CONTEXT not in cond:  # a node such as Perp-Neg brings its own conditioning, past `prepare`
            _check_prompt(cond)
            (cond[_CONTEXT],) = read_contexts([cond], cond["noise"].shape[-1], cond["noise"].shape[-2])
        return made | {_CONTEXT: comfy.conds.CONDConstant(cond[_CONTEXT])}


class HiDreamO1Config(supported_models.HiDreamO1):
    def get_model(self, state_dict: Any, prefix: str = "", device: Any = None) -> HiDreamO1Model:
        return HiDreamO1Model(self, device)

    def process_unet_state_dict(self, state_dict: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Core drops the deepstack weights here."""
        return state_dict


class HiDreamO1Bridge(Bridge):
    architecture = HiDreamO1
    timestep_scale = 1000

    def model_config(self, architecture: HiDreamO1) -> HiDreamO1Config:
        return HiDreamO1Config({"image_model": "hidream_o1", "architecture": architecture})

    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        return unet_config.get("image_model") == "hidream_o1"

    def step(self, step: Step[Floats], conds: Mapping[str, Any], options: Options) -> Step[TokenPrompt]:
        context: Context = conds[_CONTEXT]
        prompt = TokenPrompt(np.array(context.ids), context.positions(*step.latent.shape[1:]))
        references: tuple[Floats, ...] = ()
        if context.pictures is not None and (vision := context.pictures.references.vision) is not None:
            prompt = prompt._replace(images=(vision.pixel_values, vision.image_grid_thw))
            references = context.pictures.pixels
        return Step(step.latent, step.sigma, prompt, references, step.next_sigma, step.hooks)

    def prepare(self, conds: Sequence[Cond], origin: Origin, width: int, height: int) -> None:
        HIDREAM_O1.check_size(width, height, HIDREAM_O1.token_side)
        for cond in conds:
            self.check_family(cond, USE_ITS_CLIP)
            _check_prompt(cond)
        if any(cond.get("reference_latents") for cond in conds):
            _check_vision(origin)
        if origin.checkpoint is None:
            return
        for cond, context in zip(conds, read_contexts(conds, width, height), strict=True):
            cond[_CONTEXT] = context
            if origin.file_name == demo.NAME:
                _mention_unknown_words(context.ids)

    def tokens(self, cond: Cond) -> tuple[int, int]:
        context: Context = cond[_CONTEXT]
        grids = context.pictures.patch_grids if context.pictures else []
        return len(context.ids), sum(rows * columns for rows, columns in grids)

    def footprint(self, architecture: HiDreamO1, conds: Sequence[Cond], target: int, options: Options) -> Footprint:
        tokens, cached, _ = super().footprint(architecture, conds, target, options)
        pictures = filter(None, (cond[_CONTEXT].pictures for cond in conds))
        patches = [len(each.references.vision.pixel_values) for each in pictures if each.references.vision]
        if architecture.tower is None or not patches:
            return Footprint(tokens, cached)
        features = sum(patches) // Tower.merge**2 * (1 + len(architecture.tower.deepstack_blocks)) * architecture.width
        return Footprint(tokens, cached + features, max(patches))


def _check_prompt(cond: Cond) -> None:
    if "area" in cond or cond.get("set_area_to_bounds"):
        raise QwenBridgeError(
            "HiDream-O1 cannot draw a prompt into an area of its own. Use Conditioning (Set Mask) with "
            "set_cond_area at default, or QwenBridge Layout."
        )
    if any(image.shape[-1] > 4 for image in cond.get("reference_latents") or []):
        raise QwenBridgeError(
            "HiDream-O1 takes its references as images, not from ReferenceLatent. "
            "Give them to QwenBridge Images or HiDreamO1ReferenceImages."
        )
    if checked_ids(cond) is None:
        _empty_the_prompt(cond)


def _empty_the_prompt(cond: Cond) -> None:
    """Ids cannot be zeroed, so Conditioning Zero Out stands for the empty prompt."""
    tokenizer = PromptTokenizer(HIDREAM_O1)
    cond["text_input_ids"] = torch.tensor([tokenizer.encode("").ids])
    prepared: Prepared | None = cond.get(CONDITIONING_KEY)
    if prepared and prepared.references and (vision := prepared.references.vision):
        cond[CONDITIONING_KEY] = replace(prepared, prompt=tokenizer.encode("", image_tokens=vision.token_counts))


def _check_vision(origin: Origin) -> None:
    if origin.checkpoint is None:
        warn("ComfyUI's own HiDream-O1 edits without the authors' deepstack features. QwenBridge Loader keeps them.")
    elif (tower := origin.checkpoint.architecture.tower) is None:
        raise QwenBridgeError(
            f"{origin.file_name} has no vision tower, so it takes no reference images. "
            "Remove them, or load hidream_o1_image_bf16.safetensors."
        )
    elif not tower.deepstack_blocks:
        warn(
            f"{origin.file_name} lacks the deepstack weights, so it sees references less exactly than the authors' "
            "model. hidream_o1_image_bf16.safetensors should have them."
        )


def _mention_unknown_words(ids: Sequence[int]) -> None:
    if words := demo.unknown_words(ids, PromptTokenizer(HIDREAM_O1).decode):
        warn(
            f'The demo does not know: {", ".join(words[:12])}. It draws "a COLOUR SHAPE on COLOUR" with '
            f"{', '.join(demo.COLOURS)} and {', '.join(demo.SHAPES)}."
        )


BRIDGE = HiDreamO1Bridge()
