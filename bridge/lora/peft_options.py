"""What each option of PEFT's configs for LoRA, LoHa and LoKr means for a trained adapter."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ...errors import QwenBridgeError
from ...notices import warn

HONOURED = {"alpha", "alpha_pattern", "lora_alpha", "r", "rank_pattern", "use_dora", "use_rslora"}
# These describe the training, or what the tensors show anyway.
WITHOUT_EFFECT = {
    "astra_config", "auto_mapping", "base_model_name_or_path", "corda_config", "decompose_both", "decompose_factor",
    "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "init_weights",
    "layers_pattern", "layers_to_transform", "loftq_config", "lora_dropout", "lora_ga_config", "megatron_config",
    "megatron_core", "module_dropout", "monteclora_config", "peft_version", "qalora_group_size", "rank_dropout",
    "rank_dropout_scale", "revision", "runtime_config", "target_modules", "task_type", "use_effective_conv2d",
    "velora_config",
}  # fmt: skip
# These make an adapter more than a change added to the model's weights. Each is refused, but for the values here.
REFUSED: dict[str, tuple[str, ...]] = {
    "peft_type": ("lora", "loha", "lokr"),
    # The others, such as pissa and olora, subtract their starting point from the model.
    "init_lora_weights": ("true", "eva", "gaussian", "mica", "nora", "orthogonal"),
    "alora_invocation_tokens": (),
    "arrow_config": (),
    "bias": (),
    "kasa_config": (),
    "layer_replication": (),
    "lora_bias": (),
    "modules_to_save": (),
    "target_parameters": (),
    "trainable_token_indices": (),
    "use_bdlora": (),
    "use_qalora": (),
}


def is_set(value: Any) -> bool:
    return bool(value) and str(value).lower() not in ("false", "none", "0")


def check(options: Mapping[str, Any], keys: Collection[str], title: str) -> None:
    """`keys` are the file's, and `title` is what a message calls the config."""
    used = {name: value for name, value in options.items() if is_set(value)}
    if not any(key.endswith(".bias") for key in keys):  # there were none to train
        used.pop("bias", None)
    for name, allowed in REFUSED.items():
        if name in used and str(used[name]).lower() not in allowed:
            raise QwenBridgeError(
                f"{title} sets {name} to {json.dumps(used[name])}, which QwenBridge cannot apply. "
                "Use a plain LoRA, or merge this one into the model with PEFT."
            )
    if unknown := sorted(used.keys() - HONOURED - WITHOUT_EFFECT - REFUSED.keys()):
        warn(f"{title} has options that QwenBridge does not know and leaves out: {', '.join(unknown)}.")
