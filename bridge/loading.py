"""From file names and settings to MODEL, CLIP and VAE. Every file is checked before any weights are read."""

from typing import Any, NamedTuple, NoReturn

import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from ..checkpoints import Checkpoint
from ..checkpoints.qwen import TextEncoder
from ..checkpoints.vae import QwenImage21Vae
from ..encoders.passthrough import passthrough_clip
from ..errors import QwenBridgeError
from ..families import FLUX2_KLEIN, Family
from ..notices import notify
from . import budget, companions, machine, mlx_clip, mlx_model, qwen_image_21_vae, torch_engine
from .model_files import NONE
from .origin import ATTACHMENT, BRIDGES, Origin
from .rgb_vae import RGBA, decoding_to_rgb

# Core names an encoder by its size, and LoRA keys start with that name. By family and hidden width.
_OTHER_ENCODER_KEYS = {(FLUX2_KLEIN, 4096): "qwen3_8b"}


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
    architecture = checkpoint.architecture
    family: Family = architecture.family

    encoder_file = vae_file = None
    if text_encoder_name != NONE and family.encoder is None:
        notify(f"{family.title} reads token ids itself, so {text_encoder_name} is not loaded.")
    elif text_encoder_name != NONE:
        encoder_file = companions.open_encoder(text_encoder_name, family, architecture.text_width)
    if vae_name != NONE and family.official_vae is None:
        notify(f"{family.title} works on pixels, so {vae_name} is not loaded.")
    elif vae_name != NONE:
        vae_file, _ = companions.open_vae(vae_name, family)
    elif vae_is_used and family.official_vae is not None:
        _refuse_missing_vae(family)
    _check_engine(chosen, family, checkpoint, encoder_file)

    model = _model(model_name, checkpoint, chosen, quantize, precision)
    clip = _clip(family, encoder_file, chosen, quantize, precision) if encoder_file else passthrough_clip(family)
    return Loaded(model, clip, _vae(family, vae_file, chosen, precision, vae_channels))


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
        notify(f"ComfyUI computes text encoders in float32, so precision={precision} has no effect on torch.")
    return _clip(family, checkpoint, chosen, quantize, precision)


def load_vae(vae_name: str, engine: str = "auto", precision: str = "auto", vae_channels: str = RGBA) -> comfy.sd.VAE:
    chosen = _engine(engine, "auto", precision)
    checkpoint, family = companions.open_vae(vae_name)
    if isinstance(checkpoint.architecture, QwenImage21Vae):
        notify(f"{family.title}. {chosen}")
    else:
        notify(f"{family.title}. ComfyUI runs this VAE on torch in its own precision, under either engine.")
    return _vae(family, checkpoint, chosen, precision, vae_channels)


def _engine(engine: str, quantize: str, precision: str) -> machine.Engine:
    budget.checked_settings(quantize, precision)
    chosen = machine.choose_engine(engine)
    if chosen.name == "torch" and quantize not in ("auto", "none"):
        notify(f"quantize={quantize} is for MLX. On torch the weights stay as they are stored.")
    return chosen


def _open_denoiser(model_name: str, engine: machine.Engine) -> Checkpoint[Any]:
    checkpoint = companions.open_denoiser(model_name)
    notify(f"{checkpoint.architecture.family.title}. {engine}")
    if note := checkpoint.header.metadata.get("qwenbridge.note"):
        notify(note)
    return checkpoint


def _check_engine(engine: machine.Engine, family: Family, *checkpoints: Checkpoint[Any] | None) -> None:
    if engine.name == "torch":
        torch_engine.require_family(family)
        for checkpoint in filter(None, checkpoints):
            torch_engine.require_formats(checkpoint, family)


def _model(
    model_name: str, checkpoint: Checkpoint[Any], engine: machine.Engine, quantize: str, precision: str
) -> ModelPatcher:
    architecture = checkpoint.architecture
    bridge = BRIDGES[architecture.family.name]
    if engine.name == "mlx":
        plan = budget.choose_plan(checkpoint, quantize, precision, bridge.family.reserve_bytes)
        model: ModelPatcher = mlx_model.load_model(bridge, checkpoint, plan)
    else:
        model = torch_engine.load_model(bridge, checkpoint, precision)
    origin = Origin(bridge, engine, architecture.text_width, model_name, checkpoint.header.metadata, checkpoint)
    model.set_attachments(ATTACHMENT, origin)
    return model


def _clip(
    family: Family, checkpoint: Checkpoint[TextEncoder], engine: machine.Engine, quantize: str, precision: str
) -> comfy.sd.CLIP:
    key = _OTHER_ENCODER_KEYS.get((family, checkpoint.architecture.decoder.width), family.token_key)
    if engine.name == "mlx":
        return mlx_clip.load_clip(family, key, checkpoint, quantize, precision)
    return torch_engine.load_clip(family, key, checkpoint)


def _vae(
    family: Family, checkpoint: Checkpoint[Any] | None, engine: machine.Engine, precision: str, channels: str
) -> comfy.sd.VAE:
    if checkpoint is None:
        return comfy.sd.VAE({"pixel_space_vae": torch.tensor(1.0)}) if family.official_vae is None else _NoVae(family)
    if not isinstance(checkpoint.architecture, QwenImage21Vae):
        return torch_engine.load_vae(checkpoint)
    device = None
    if engine.name == "torch" and machine.torch_device("VAE").type == "mps":
        device, engine = torch.device("cpu"), machine.choose_engine("auto")
        place = "MLX" if engine.name == "mlx" else "the CPU"
        notify(f"{family.title}'s VAE is reported to encode wrongly on MPS, so it runs on {place}.")
    if engine.name == "mlx":
        vae = qwen_image_21_vae.load_vae(checkpoint, budget.mlx_precision(precision))
    else:
        torch_engine.require_family(family)
        vae = torch_engine.load_vae(checkpoint, device)
    return vae if channels == RGBA else decoding_to_rgb(vae)


def _refuse_missing_vae(family: Family) -> NoReturn:
    raise QwenBridgeError(f"vae_name is none, and {family.title} needs a VAE here. Choose {family.official_vae}.")


class _NoVae(comfy.sd.VAE):
    """The loader's third output when no VAE was chosen. It says so when used."""

    def __init__(self, family: Family) -> None:
        super().__init__({"pixel_space_vae": torch.tensor(1.0)})
        self.family = family

    def throw_exception_if_invalid(self) -> NoReturn:
        _refuse_missing_vae(self.family)
