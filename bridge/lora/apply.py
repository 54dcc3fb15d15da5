"""From a LoRA file to a patched model, with a report of what matched."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from ...checkpoints.architecture import Denoiser
from ...errors import QwenBridgeError
from ...families import Family
from ...notices import notify, warn
from .checks import check_patches
from .file import LoraFile, read_lora
from .matching import Match, Matches, match_changes
from .names import encoder_names, is_for_encoder, model_names

_SHOWN_KEYS = 5


def apply_lora(
    model: ModelPatcher, kind: type[Denoiser], clip: comfy.sd.CLIP | None, path: Path, strength: float
) -> tuple[ModelPatcher, comfy.sd.CLIP | None]:
    file = read_lora(path)
    for_model, for_encoder = match_changes(file, model_names(model.model, kind), model.model), Matches([], [])
    if clip is not None:
        for_encoder = match_changes(file, encoder_names(clip.cond_stage_model), clip.cond_stage_model)
    lacks_clip = clip is None and kind.family.encoder is not None
    if not for_model.applied and not for_encoder.applied:
        _refuse_unmatched(file, kind.family, lacks_clip)
    _report(file, for_model, for_encoder, lacks_clip)
    if for_model.applied:
        model = _patched(model, model.model, for_model.applied, strength)
    if for_encoder.applied and clip is not None:
        clip = _patched(clip, clip.cond_stage_model, for_encoder.applied, strength)
    return model, clip


def _patched(owner: Any, module: torch.nn.Module, matches: Sequence[Match], strength: float) -> Any:
    patches = {match.target: match.change for match in matches}
    check_patches(patches, module)
    clone = owner.clone()
    clone.add_patches(patches, strength)
    return clone


def _refuse_unmatched(file: LoraFile, family: Family, lacks_clip: bool) -> NoReturn:
    keys = sorted(file.written.values())
    if keys and lacks_clip and all(map(is_for_encoder, keys)):
        raise QwenBridgeError(f"{file.name} changes only a text encoder. Connect the clip to this node.")
    encoder = "" if lacks_clip or family.encoder is None else " or its text encoder"
    raise QwenBridgeError(
        f"No layer of {file.name} matches this {family.title} model{encoder}. "
        f"Its keys look like {next(iter(keys), 'nothing')}. Choose a LoRA that was made for this model."
    )


def _report(file: LoraFile, for_model: Matches, for_encoder: Matches, lacks_clip: bool) -> None:
    layers, encoder_layers = (len({match.module for match in each.applied}) for each in (for_model, for_encoder))
    notify(f"Matched {layers} layer{'' if layers == 1 else 's'} of the model and {encoder_layers} of the text encoder.")

    def keys_of(matches: Sequence[Match]) -> set[str]:
        return {file.written[key] for match in matches for key in match.keys}

    repeated = keys_of(for_model.repeated + for_encoder.repeated)
    unmatched = set(file.written.values()) - keys_of(for_model.applied + for_encoder.applied) - repeated
    unconnected = set(filter(is_for_encoder, unmatched)) if lacks_clip else set()
    if repeated:
        warn(f"The file holds some layers twice, and each is applied once. Keys passed over {_listed(repeated)}.")
    if unconnected:
        warn(f"Connect the clip to apply the keys for the text encoder {_listed(unconnected)}.")
    if unmatched - unconnected:
        warn(f"Keys that did not match {_listed(unmatched - unconnected)}.")


def _listed(keys: set[str]) -> str:
    more = f" and {len(keys) - _SHOWN_KEYS} more" if len(keys) > _SHOWN_KEYS else ""
    return f"({len(keys)}): {', '.join(sorted(keys)[:_SHOWN_KEYS])}{more}"
