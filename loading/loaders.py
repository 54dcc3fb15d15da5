"""What the loader nodes call. Every file is checked before any weights are read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import comfy.sd
from comfy.model_patcher import ModelPatcher

from .. import host, models
from ..bridge import machine, memory, torch_engine
from ..bridge.control import control_file
from ..bridge.family import Origin
from ..bridge.machine import Engine
from ..bridge.on_mlx.clip import load_clip
from ..bridge.on_mlx.model import load_denoiser
from ..bridge.rgb_vae import RGBA, decoding_to_rgb
from ..checkpoints.architecture import Role
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.memory_plan import PRECISIONS, QUANTIZE_CHOICES, Job
from ..checkpoints.qwen import TextEncoder
from ..encoders.passthrough import passthrough_clip
from ..errors import QwenBridgeError
from ..families import Family, titles
from ..notices import notify, warn
from . import companions
from .folders import NONE


class Loaded(NamedTuple):
    model: ModelPatcher
    clip: comfy.sd.CLIP
    vae: comfy.sd.VAE


def load(
    model_name: str,
    text_encoder_name: str = NONE,
    vae_name: str = NONE,
    engine: str = "auto",
    quantize: str = "auto",
    precision: str = "auto",
    vae_channels: str = RGBA,
    *,
    vae_is_used: bool = False,
) -> Loaded:
    chosen = _engine(engine, quantize, precision)
    checkpoint = _open_denoiser(model_name, chosen)
    family: Family = checkpoint.architecture.family
    _check_engine(chosen, family, checkpoint)

    def open_encoder(name: str | Path) -> Checkpoint[TextEncoder]:
        found = companions.open_encoder(name, family, checkpoint.architecture.text_width)
        _check_engine(chosen, family, found)
        return found

    encoder_file = vae_file = None
    if text_encoder_name != NONE and family.encoder is None:
        warn(f"{family.title} reads token ids itself, so {text_encoder_name} is not loaded.")
    elif text_encoder_name != NONE:
        encoder_file = open_encoder(text_encoder_name)
    elif family.encoder is not None:
        encoder_file = _own_part(model_name, "text encoder", open_encoder)
    if vae_name != NONE and family.vae_kind is None:
        warn(f"{family.title} works on pixels, so {vae_name} is not loaded.")
    elif vae_name != NONE:
        vae_file = companions.open_vae(vae_name, family)
    elif family.vae_kind is not None:
        vae_file = _own_part(model_name, "VAE", lambda path: companions.open_vae(path, family))
        if vae_file is None and vae_is_used:
            _refuse_missing_vae(family)

    model = _model(model_name, checkpoint, chosen, quantize, precision)
    clip = _clip(family, encoder_file, chosen, quantize, precision) if encoder_file else passthrough_clip(family)
    if vae_file is None:
        return Loaded(model, clip, host.PixelVae() if family.vae_kind is None else _NoVae(family))
    return Loaded(model, clip, _vae(vae_file, chosen, vae_channels))


def load_model(model_name: str, engine: str = "auto", quantize: str = "auto", precision: str = "auto") -> ModelPatcher:
    chosen = _engine(engine, quantize, precision)
    checkpoint = _open_denoiser(model_name, chosen)
    _check_engine(chosen, checkpoint.architecture.family, checkpoint)
    return _model(model_name, checkpoint, chosen, quantize, precision)


def load_text_encoder(
    text_encoder_name: str, family: Family, engine: str = "auto", quantize: str = "auto", precision: str = "auto"
) -> comfy.sd.CLIP:
    chosen = _engine(engine, quantize, precision)
    checkpoint = companions.open_encoder(text_encoder_name, family)
    notify(f"{family.title}. {chosen}")
    _check_engine(chosen, family, checkpoint)
    if chosen.name == "torch" and precision not in ("auto", "float32"):
        warn(f"ComfyUI computes text encoders in float32, so precision={precision} has no effect on torch.")
    return _clip(family, checkpoint, chosen, quantize, precision)


def load_vae(vae_name: str, engine: str = "auto", precision: str = "auto", vae_channels: str = RGBA) -> comfy.sd.VAE:
    chosen = _engine(engine, "auto", precision)
    checkpoint = companions.open_vae(vae_name)
    notify(f"{titles(checkpoint.architecture.fits, 'or')}. {chosen}")
    return _vae(checkpoint, chosen, vae_channels)


def load_controlnet(name: str) -> ModelPatcher:
    checkpoint = companions.open_controlnet(name)
    control, bridge = checkpoint.architecture, models.bridge_of(checkpoint.architecture.family).control
    assert bridge is not None
    inpaints = ", and can inpaint" * (control.hint_channels > control.family.latent_channels)
    notify(f"{control.family.title}. It has {control.depth} blocks{inpaints}. It runs on the model's engine.")
    return control_file(bridge, checkpoint, name)


def _engine(engine: str, quantize: str, precision: str) -> Engine:
    for name, value, choices in (("quantize", quantize, QUANTIZE_CHOICES), ("precision", precision, PRECISIONS)):
        if value not in choices:
            raise QwenBridgeError(f"{name} is {value!r}. Choose one of: {', '.join(choices)}.")
    chosen = machine.choose_engine(engine)
    if chosen.name == "torch" and quantize not in ("auto", "none"):
        warn(f"quantize={quantize} is for MLX. On torch the weights stay as they are stored.")
    return chosen


def _open_denoiser(model_name: str, engine: Engine) -> Checkpoint[Any]:
    checkpoint = companions.open_denoiser(model_name)
    notify(f"{checkpoint.architecture.family.title}. {engine}")
    if note := checkpoint.source.metadata.get("qwenbridge.note"):
        notify(note)
    return checkpoint


def _own_part(model_name: str, role: Role, open_part: Callable[[Path], Checkpoint[Any]]) -> Checkpoint[Any] | None:
    """One that is unfit only warns, since the workflow may take its own from another loader."""
    if (path := companions.own_parts(model_name).get(role)) is None:
        return None
    try:
        part = open_part(path)
    except QwenBridgeError as error:
        warn(f"The {role} that comes with the model is not loaded. {error}")
        return None
    notify(
        f"Uses the {role} {f'inside {path.name}' if part.is_part else f'in the folder {path.parent.name} beside it'}."
    )
    return part


def _check_engine(engine: Engine, family: Family, checkpoint: Checkpoint[Any]) -> None:
    if engine.name == "torch":
        torch_engine.require_family(family)
        torch_engine.require_formats(checkpoint, family)


def _model(model_name: str, checkpoint: Checkpoint[Any], engine: Engine, quantize: str, precision: str) -> ModelPatcher:
    family, text_width = checkpoint.architecture.family, checkpoint.architecture.text_width
    origin = Origin(models.bridge_of(family), engine, text_width, model_name, checkpoint.source.metadata, checkpoint)
    if engine.name == "torch":
        return torch_engine.load_denoiser(origin, checkpoint, precision)
    job = Job.sampling(checkpoint)
    return load_denoiser(origin, models.denoiser_class(family), job, memory.choose_plan(job, quantize, precision))


def _clip(
    family: Family, checkpoint: Checkpoint[TextEncoder], engine: Engine, quantize: str, precision: str
) -> comfy.sd.CLIP:
    if engine.name == "torch":
        return torch_engine.load_clip(models.bridge_of(family), checkpoint)
    return load_clip(family, checkpoint, quantize, precision)


def _vae(checkpoint: Checkpoint[Any], engine: Engine, channels: str) -> comfy.sd.VAE:
    vae = models.vae_loader(checkpoint.architecture.kind)(checkpoint, engine)
    has_alpha = any(family.vae_has_alpha for family in checkpoint.architecture.families)
    return decoding_to_rgb(vae) if has_alpha and channels != RGBA else vae


def _refuse_missing_vae(family: Family) -> NoReturn:
    raise QwenBridgeError(f"vae_name is none, and {family.title} needs a VAE here. Choose {family.official_vae}.")


class _NoVae(host.PixelVae):
    """The loader's third output when no VAE was chosen. It says so when used."""

    def __init__(self, family: Family) -> None:
        super().__init__()
        self.family = family

    def throw_exception_if_invalid(self) -> NoReturn:
        _refuse_missing_vae(self.family)
