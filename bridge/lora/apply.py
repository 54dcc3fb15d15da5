"""From a LoRA file to a patched model, with a report of what matched. `comfy.lora` parses the file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.sd
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ...checkpoints.architecture import Denoiser
from ...checkpoints.safetensors_file import read_safetensors
from ...errors import QwenBridgeError
from ...notices import notify
from .checks import check_patches, target_key
from .names import KeyMap, encoder_keys, model_keys
from .peft_dora import MAGNITUDE_ENDINGS, PeftDora

_SHOWN_KEYS = 5


def apply_lora(
    model: ModelPatcher, kind: type[Denoiser], clip: comfy.sd.CLIP | None, path: Path, strength: float
) -> tuple[ModelPatcher, comfy.sd.CLIP | None]:
    metadata = read_safetensors(path).metadata  # refuses pickles and broken downloads by name
    tensors = _Watched(comfy.lora_convert.convert_lora(comfy.utils.load_torch_file(str(path))))
    _add_peft_alphas(tensors, metadata, path)
    for_model = _parsed(tensors, model_keys(model, kind), model.model, path)
    encoder = clip.cond_stage_model if clip is not None else None
    for_encoder = {} if encoder is None else _parsed(tensors, encoder_keys(encoder), encoder, path)

    unmatched = sorted(tensors.keys() - tensors.read)
    if not for_model and not for_encoder:
        raise QwenBridgeError(
            f"No layer of {path.name} matches this {kind.family.title} model. Its keys look like "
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
