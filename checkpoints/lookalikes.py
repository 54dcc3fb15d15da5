"""Files that users pick by mistake, so that a message can say what each is. An architecture lists its own kin."""

from collections.abc import Iterable

Lookalike = tuple[tuple[str, ...], str]  # fragments that each occur in some tensor's name, and what such a file is

# These repeat the names of the model that they add to, so they are tried first.
_ADD_ONS: tuple[Lookalike, ...] = (
    ((".lora_up.",), "a LoRA"),
    ((".lora_B",), "a LoRA"),
    ((".lokr_w",), "a LoRA"),
    ((".hada_w",), "a LoRA"),
    (("control_layers.",), "a ControlNet"),
    (("control_blocks.",), "a ControlNet"),
    (("controlnet_blocks.",), "a ControlNet"),
)
_OTHER_MODELS: tuple[Lookalike, ...] = (
    (("layers.0.pre_feedforward_layernorm.",), "a Gemma language model"),
    (("double_blocks.0.img_mod.lin.",), "a FLUX.1 model"),
    (("patch_embedding.", "blocks.0.cross_attn."), "a Wan video model"),
    (("patch_embedding.", "condition_embedder.time_proj."), "a Wan video model"),
    (("input_blocks.0.0.",), "a Stable Diffusion model"),
    (("encoder.block.0.layer.0.SelfAttention.",), "a T5 text encoder"),
    (("text_model.encoder.layers.",), "a CLIP text encoder"),
)


def lookalike(names: Iterable[str], kin: Iterable[Lookalike]) -> str | None:
    """What a file with these tensors is, if it is one of the known others."""
    text = "\n".join(names)
    candidates = (*_ADD_ONS, *kin, *_OTHER_MODELS)
    return next((title for fragments, title in candidates if all(part in text for part in fragments)), None)
