"""Whether the files that a loader was given belong together, told from their headers alone."""

from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint, open_checkpoint
from ..checkpoints.architecture import Denoiser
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
    encoder = checkpoint.architecture
    if isinstance(encoder, TextEncoder):
        if text_width is None:
            released = {width for other in FAMILIES.values() for width, _ in other.official_encoders}
            width_fits = encoder.decoder.width not in released - official.keys()
        else:
            width_fits = encoder.decoder.width == encoder_width(family, text_width)
        layers = encoder.layer_numbers(family.encoder.layers)
        is_deep_enough = min(layers) >= 1 and max(layers) <= encoder.decoder.depth
        if width_fits and is_deep_enough and (encoder.tower is not None) == family.encoder.vision:
            return _mentioning_unused(checkpoint)
    raise QwenBridgeError(f"{path.name} is {encoder.title}. {remedy}")


def open_vae(name: str, family: Family) -> Checkpoint[Any]:
    path = VAES.path(name, f"{family.title} takes {family.official_vae}.")
    remedy = f"{family.title} needs its own VAE: choose {family.official_vae}."
    checkpoint = _opened(path, remedy)
    vae = checkpoint.architecture
    if vae.role != "VAE" or vae.latent_channels != family.latent_channels:
        raise QwenBridgeError(f"{path.name} is {vae.title}. {remedy}")
    return checkpoint


def _opened(path: Path, remedy: str) -> Checkpoint[Any]:
    try:
        return open_checkpoint(path)
    except UnknownFileError as error:
        raise QwenBridgeError(f"{path.name} is {error.title}. {remedy}") from None


def _mentioning_unused(checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    if unused := checkpoint.unused:
        notify(f"{checkpoint.name} has {len(unused)} tensors that the model does not use, such as {unused[0]}.")
    return checkpoint
