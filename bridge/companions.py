"""Whether the files that a loader was given belong together, told from their headers alone."""

from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint, open_checkpoint
from ..checkpoints.architecture import Architecture, Denoiser
from ..checkpoints.identify import UnknownFileError
from ..checkpoints.qwen import TextEncoder
from ..errors import QwenBridgeError
from ..families import FAMILIES, Family
from ..notices import notify
from .family import encoder_width, fitting_encoder
from .model_files import MODELS, TEXT_ENCODERS, VAES


def open_denoiser(name: str) -> Checkpoint[Any]:
    path = MODELS.path(name)
    checkpoint = open_checkpoint(path)
    if not isinstance(checkpoint.architecture, Denoiser):
        titles = ", ".join(family.title for family in FAMILIES.values())
        raise QwenBridgeError(
            f"{path.name} is {checkpoint.architecture.title}, not a diffusion model. "
            f"As model_name, choose one of: {titles}."
        )
    return _mentioning_unused(checkpoint)


def open_encoder(name: str, family: Family, text_width: int | None = None) -> Checkpoint[TextEncoder]:
    """`text_width` is the denoiser's, where there is one to go by."""
    if family.encoder is None:
        raise QwenBridgeError(f"{family.title} has no text encoder. Use QwenBridge Tokenizer for its CLIP.")
    official = dict(family.official_encoders)
    wanted = " or ".join(official.values()) if text_width is None else fitting_encoder(family, text_width)
    path = TEXT_ENCODERS.path(name, f"{family.title} takes {wanted}.")
    remedy = f"{family.title} needs another text encoder here: choose {wanted}."
    checkpoint = _opened(path, remedy)
    if not encoder_fits(checkpoint.architecture, family, text_width):
        raise QwenBridgeError(f"{path.name} is {checkpoint.architecture.title}. {remedy}")
    return _mentioning_unused(checkpoint)


def encoder_fits(encoder: Architecture, family: Family, text_width: int | None) -> bool:
    if family.encoder is None or not isinstance(encoder, TextEncoder):
        return False
    if text_width is None:
        released = {width for other in FAMILIES.values() for width, _ in other.official_encoders}
        width_fits = encoder.decoder.width not in released - dict(family.official_encoders).keys()
    else:
        width_fits = encoder.decoder.width == encoder_width(family, text_width)
    layers = encoder.layer_numbers(family.encoder.layers)
    is_deep_enough = min(layers) >= 1 and max(layers) <= encoder.decoder.depth
    return width_fits and is_deep_enough and (encoder.tower is not None) == family.encoder.vision


def vae_family(vae: Architecture) -> Family | None:
    """The family that decodes with this file."""
    channels = getattr(vae, "latent_channels", None) if vae.role == "VAE" else None
    return next((each for each in FAMILIES.values() if each.official_vae and each.latent_channels == channels), None)


def open_vae(name: str, family: Family | None = None) -> tuple[Checkpoint[Any], Family]:
    """The VAE of `family`, or of whichever family it is for."""
    if family is None:
        choices = (f"{each.official_vae} for {each.title}" for each in FAMILIES.values() if each.official_vae)
        hint = remedy = f"Choose {', '.join(choices)}. Any other VAE needs Load VAE."
    else:
        hint = f"{family.title} takes {family.official_vae}."
        remedy = f"{family.title} needs its own VAE: choose {family.official_vae}."
    path = VAES.path(name, hint)
    checkpoint = _opened(path, remedy)
    found = vae_family(checkpoint.architecture)
    if found is None or family not in (None, found):
        raise QwenBridgeError(f"{path.name} is {checkpoint.architecture.title}. {remedy}")
    return checkpoint, found


def _opened(path: Path, remedy: str) -> Checkpoint[Any]:
    try:
        return open_checkpoint(path)
    except UnknownFileError as error:
        raise QwenBridgeError(f"{path.name} is {error.title}. {remedy}") from None


def _mentioning_unused(checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    if unused := checkpoint.unused:
        notify(f"{checkpoint.name} has {len(unused)} tensors that the model does not use, such as {unused[0]}.")
    return checkpoint
