"""LoRA files in every trainer's naming. `comfy.lora` parses them; this gives it a wider map of names."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.sd
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ..checkpoints.architecture import Architecture, Denoiser, other_names_of
from ..checkpoints.header import read_header
from ..checkpoints.identify import ARCHITECTURES
from ..errors import QwenBridgeError
from ..notices import notify
from .origin import origin_of
from .patch_checks import check_patches, target_key
from .peft_dora import MAGNITUDE_ENDINGS, PeftDora

KeyMap = dict[str, Any]  # a module's name in a LoRA to a weight's key, or to (key, (axis, start, length), function)

_MODEL_PREFIXES = (
    "", "model.", "transformer.", "diffusion_model.", "diffusion_model.model.", "model.diffusion_model.",
    "base_model.model.", "base_model.model.model.",
)  # fmt: skip
_MODEL_STEMS = ("lora_unet_", "lora_unet_model_", "lora_transformer_", "lycoris_")  # these turn dots to underscores
_ENCODER_PREFIXES = ("text_encoder.", "text_encoder.model.", "text_encoders.", "te.", "te.model.")
_ENCODER_STEMS = ("lora_te_", "lora_te_model_", "lora_te1_", "lora_te1_model_")
_SHOWN_KEYS = 5


def apply_lora(
    model: ModelPatcher, clip: comfy.sd.CLIP | None, path: Path, strength: float
) -> tuple[ModelPatcher, comfy.sd.CLIP | None]:
    metadata = read_header(path).metadata  # refuses pickles and broken downloads by name
    tensors = _Watched(comfy.lora_convert.convert_lora(comfy.utils.load_torch_file(str(path))))
    _add_peft_alphas(tensors, metadata, path)
    for_model = _parsed(tensors, _model_keys(model), model.model, path)
    encoder = clip.cond_stage_model if clip is not None else None
    for_encoder = {} if encoder is None else _parsed(tensors, _encoder_keys(encoder), encoder, path)

    unmatched = sorted(tensors.keys() - tensors.read)
    if not for_model and not for_encoder:
        raise QwenBridgeError(
            f"No layer of {path.name} matches this {origin_of(model).bridge.family.title} model. Its keys look like "
            f"{next(iter(unmatched), 'nothing')}. Choose a LoRA that was made for this model, or connect the clip "
            "if it is for the text encoder."
        )
    notify(f"Matched {len(for_model)} layers of the model and {len(for_encoder)} of the text encoder.")
    if unmatched:
        more = f" and {len(unmatched) - _SHOWN_KEYS} more" if len(unmatched) > _SHOWN_KEYS else ""
        notify(f"Keys that did not match ({len(unmatched)}): {', '.join(unmatched[:_SHOWN_KEYS])}{more}.")
    if for_model:
        check_patches(for_model, model.model)
        model = model.clone()
        model.add_patches(for_model, strength)
    if for_encoder and clip is not None:
        check_patches(for_encoder, clip.cond_stage_model)
        clip = clip.clone()
        clip.add_patches(for_encoder, strength)
    return model, clip


class _Watched(dict[str, torch.Tensor]):
    """Notes which tensors `comfy.lora` takes, since it only logs the others."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__(tensors)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> torch.Tensor:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _parsed(tensors: _Watched, keys: KeyMap, model: torch.nn.Module, path: Path) -> dict[Any, Any]:
    """The patches for `model`, by target. Core's map also names weights that the model lacks."""
    weights = model.state_dict()
    # Only names that the file has: core tries some thirty endings on each.
    starts = {key[:index] for key in tensors for index, character in enumerate(key) if character in "._"}
    patches = {}
    for name, target in keys.items():
        if name not in starts or target_key(target) not in weights:
            continue
        try:
            # Core derives a bias's key from its weight's, which fails on a tuple, so it gets a name that stands in.
            parsed = comfy.lora.load_lora(tensors, {name: "layer.weight"}, log_missing=False)
        except KeyError as error:
            raise QwenBridgeError(f"{path.name} lacks {error.args[0]}: it is incomplete. Download it again.") from None
        if change := parsed.get("layer.weight"):
            magnitudes = [tensors[name + ending] for ending in MAGNITUDE_ENDINGS if name + ending in tensors]
            patches[target] = PeftDora.around(change, magnitudes[0], path) if magnitudes else change
        if "layer.bias" in parsed and target_key(_bias_of(target)) in weights:
            patches[_bias_of(target)] = parsed["layer.bias"]
        else:
            tensors.read -= {f"{name}.diff_b", f"{name}.b_norm"}
    return patches


def _bias_of(target: Any) -> Any:
    return target.removesuffix(".weight") + ".bias" if isinstance(target, str) else (_bias_of(target[0]), *target[1:])


def _model_keys(model: ModelPatcher) -> KeyMap:
    family = origin_of(model).bridge.family
    kind = next(kind for kind in ARCHITECTURES if issubclass(kind, Denoiser) and kind.family == family)
    weights = model.model.diffusion_model.state_dict()
    targets = {name: target for key in weights for name, target in _spellings(kind, key, weights[key].shape)}
    for module, other in kind.swapped_names.items():
        targets[other] = (f"diffusion_model.{module}.weight", None, comfy.utils.swap_scale_shift)
    return comfy.lora.model_lora_keys_unet(model.model, {}) | _prefixed(targets, _MODEL_PREFIXES, _MODEL_STEMS)


def _spellings(kind: type[Architecture], key: str, shape: torch.Size) -> Iterator[tuple[str, Any]]:
    """Each name of a weight's module, and of its equal parts, with what a patch under that name changes."""
    module, target = key.removesuffix(".weight"), f"diffusion_model.{key}"
    if module == key and "." in key:  # a bias or a scale, which go with their module
        return
    yield module, target
    for parts in other_names_of(kind, module):
        rows = shape[0] // len(parts)
        for index, part in enumerate(parts):
            yield part, target if len(parts) == 1 else (target, (0, index * rows, rows))


def _encoder_keys(encoder: torch.nn.Module) -> KeyMap:
    targets: KeyMap = {}
    for key in encoder.state_dict():
        module = key.partition(".transformer.model.")[2].removesuffix(".weight")
        if module and key.endswith(".weight"):
            targets |= {module: key, f"language_model.{module}": key}
    return comfy.lora.model_lora_keys_clip(encoder, {}) | _prefixed(targets, _ENCODER_PREFIXES, _ENCODER_STEMS)


def _prefixed(targets: KeyMap, prefixes: tuple[str, ...], stems: tuple[str, ...]) -> KeyMap:
    dotted = {prefix + name: target for prefix in prefixes for name, target in targets.items()}
    return dotted | {stem + name.replace(".", "_"): target for stem in stems for name, target in targets.items()}


def _add_peft_alphas(tensors: _Watched, metadata: Mapping[str, str], path: Path) -> None:
    """diffusers keeps alpha in the file's metadata, by component, where core does not look."""
    try:
        settings = dict(json.loads(metadata.get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError):
        raise QwenBridgeError(f"{path.name} has a damaged lora_adapter_metadata. Download it again.") from None
    for key, down in list(tensors.items()):
        module, is_down, _ = key.partition(".lora_A.")
        component = module.partition(".")[0]
        options = settings | {name.removeprefix(f"{component}."): value for name, value in settings.items()}
        patterns = options.get("alpha_pattern") or {}
        alpha = next((patterns[end] for end in patterns if module.endswith(f".{end}")), options.get("lora_alpha"))
        if is_down and alpha is not None and f"{module}.alpha" not in tensors:
            # Rank-stabilised LoRAs divide by the rank's root, and core divides by the rank.
            tensors[f"{module}.alpha"] = torch.tensor(alpha * (len(down) ** 0.5 if options.get("use_rslora") else 1))
            tensors.read.add(f"{module}.alpha")
