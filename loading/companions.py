"""Whether the files that a loader was given belong together, told from their headers alone."""

from pathlib import Path
from typing import Any

from ..checkpoints.architecture import Architecture, ControlNet, Denoiser, Role, Vae
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.integrity import doubts, released_depth
from ..checkpoints.qwen import TextEncoder, without_head, without_tower
from ..checkpoints.source import UnknownFileError
from ..errors import QwenBridgeError
from ..families import FAMILIES, Family
from ..models import open_checkpoint, open_file
from ..notices import notify, warn
from .folders import CONTROLNETS, MODELS, TEXT_ENCODERS, VAES


def open_denoiser(name: str) -> Checkpoint[Any]:
    path = MODELS.path(name)
    checkpoint = open_checkpoint(path)
    if not isinstance(checkpoint.architecture, Denoiser):
        titles = ", ".join(family.title for family in FAMILIES.values())
        raise QwenBridgeError(
            f"{path.name} is {checkpoint.architecture.title}, not a diffusion model. "
            f"As model_name, choose one of: {titles}."
        )
    return _with_remarks(checkpoint)


def own_parts(model_name: str) -> dict[Role, Path]:
    """Where the text encoder and the VAE are that come with a model: in its file, or else in its folder."""
    path = MODELS.path(model_name)
    return MODELS.parts(model_name) | dict.fromkeys(open_file(path), path)


def open_encoder(name: str | Path, family: Family, text_width: int | None = None) -> Checkpoint[TextEncoder]:
    """`name` is from the list, or one of `own_parts`.

    `text_width` is the denoiser's, where there is one to go by. Otherwise the user has chosen `family`.
    """
    if family.encoder is None:
        raise QwenBridgeError(
            f"{family.title} has no text encoder, so there is nothing to load. For its CLIP, use QwenBridge Loader's, "
            f"or QwenBridge Tokenizer with family {family.name}. If {name} is meant for another model, set family to "
            f"that one: {', '.join(each.name for each in FAMILIES.values() if each.encoder)}."
        )
    official = dict(family.official_encoders)
    wanted = " or ".join(official.values()) if text_width is None else family.fitting_encoder(text_width)
    path = name if isinstance(name, Path) else TEXT_ENCODERS.path(name, f"{family.title} takes {wanted}.")
    remedy = f"{family.title} needs another text encoder here: choose {wanted}."
    checkpoint = _opened(path, "text encoder", remedy)
    encoder = checkpoint.architecture
    if not encoder_fits(encoder, family, text_width):
        others = [each.name for each in FAMILIES.values() if text_width is None and encoder_fits(encoder, each, None)]
        otherwise = f" Or keep the file, and set family to {' or '.join(others)}." if others else ""
        raise QwenBridgeError(f"{_what_it_is(checkpoint)}. {remedy}{otherwise}")
    depth, released = released_depth(checkpoint)
    if min(family.encoder.layers) < 0 and not encoder.has_final_norm and depth != released:
        raise QwenBridgeError(
            f"{path.name} ends after layer {depth} with no final norm, so it looks like one shard of several, and "
            f"{family.title} counts its layers from the end. Use the whole encoder: {wanted}."
        )
    if encoder.kind != family.encoder.kind and family.encoder.vision:
        warn(
            f"{path.name} has no vision tower, so it may be plain {encoder.kind}. {family.title} was trained with "
            f"{family.encoder.kind}: if pictures do not follow the prompt, choose {wanted}."
        )
    elif encoder.kind != family.encoder.kind:
        warn(
            f"{path.name} is {encoder.kind}, and {family.title} was trained with {family.encoder.kind}. As in ComfyUI, "
            "its vision tower is not used."
        )
        checkpoint = without_tower(checkpoint)
    is_pruned = depth == max(family.encoder.layers) < (released or 0)  # to the layers that are read, as mflux does
    return _with_remarks(without_head(checkpoint) if is_pruned else checkpoint, is_pruned)


def encoder_fits(encoder: Architecture, family: Family, text_width: int | None) -> bool:
    if (use := family.encoder) is None or not isinstance(encoder, TextEncoder):
        return False
    if text_width is None:
        released = {width for other in FAMILIES.values() for width, _ in other.official_encoders}
        width_fits = encoder.width not in released - dict(family.official_encoders).keys()
    else:
        width_fits = encoder.width == family.encoder_width(text_width)
    layers = encoder.layer_numbers(use.layers)
    is_deep_enough = min(layers) >= 1 and max(layers) <= encoder.decoder.depth
    has_norm = encoder.has_final_norm or not use.final_norm
    return width_fits and is_deep_enough and has_norm and encoder.kind in (use.kind, use.other_kind)


def open_vae(name: str | Path, family: Family | None = None) -> Checkpoint[Any]:
    """The VAE of `family`, or of whichever family it is for."""
    if family is None:
        choices = (f"{each.official_vae} for {each.title}" for each in FAMILIES.values() if each.official_vae)
        hint = remedy = f"Choose {', '.join(choices)}. Any other VAE needs Load VAE."
    else:
        hint = f"{family.title} takes {family.official_vae}."
        remedy = f"{family.title} needs its own VAE: choose {family.official_vae}."
    checkpoint = _opened(name if isinstance(name, Path) else VAES.path(name, hint), "VAE", remedy)
    users = checkpoint.architecture.families if isinstance(checkpoint.architecture, Vae) else []
    if not users or family not in (None, *users):
        raise QwenBridgeError(f"{_what_it_is(checkpoint)}. {remedy}")
    return _with_remarks(checkpoint)


def open_controlnet(name: str) -> Checkpoint[ControlNet]:
    choices = (f"{each.control.official_file} for {each.title}" for each in FAMILIES.values() if each.control)
    remedy = f"Choose a Fun ControlNet Union, such as {' or '.join(choices)}. Any other needs Load Model Patch."
    checkpoint = _opened(CONTROLNETS.path(name, remedy), "ControlNet", remedy)
    if not isinstance(checkpoint.architecture, ControlNet):
        raise QwenBridgeError(f"{_what_it_is(checkpoint)}. {remedy}")
    return _with_remarks(checkpoint)


def _opened(path: Path, role: Role, remedy: str) -> Checkpoint[Any]:
    try:
        return open_checkpoint(path, role)
    except UnknownFileError as error:
        raise QwenBridgeError(f"{path.name} is {error.title}. {remedy}") from None


def _what_it_is(checkpoint: Checkpoint[Any]) -> str:
    return f"{checkpoint.name} {'holds' if checkpoint.is_part else 'is'} {checkpoint.architecture.title}"


def _with_remarks(checkpoint: Checkpoint[Any], is_pruned: bool = False) -> Checkpoint[Any]:
    for note in checkpoint.source.notes:
        notify(note)
    for doubt in doubts(checkpoint, is_pruned):
        warn(doubt)
    if unused := checkpoint.unused:
        notify(f"{checkpoint.name} has {len(unused)} tensors that the model does not use, such as {unused[0]}.")
    return checkpoint
