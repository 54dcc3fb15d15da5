"""Files that users pick by mistake, so that a message can say what each is."""

from collections.abc import Iterable

# The first row whose every fragment occurs in some tensor name wins.
LOOKALIKES: tuple[tuple[tuple[str, ...], str], ...] = (
    ((".lora_up.",), "a LoRA"),
    ((".lora_B",), "a LoRA"),
    ((".lokr_w",), "a LoRA"),
    ((".hada_w",), "a LoRA"),
    ((".linear_attn.",), "a Qwen3.5 language model, such as Qwen-Image 2.1's prompt rewriter, not a text encoder"),
    (("control_layers.",), "a ControlNet"),
    (("control_blocks.",), "a ControlNet"),
    (("double_stream_modulation_img.", "guidance_in."), "FLUX.2 dev, not klein"),
    (("double_stream_modulation_img.linear.",), "a FLUX.2 model in diffusers' layout, not ComfyUI's single file"),
    (("cap_embedder.", "siglip_embedder."), "Z-Image Omni, not Z-Image Turbo or base"),
    (("transformer_blocks.0.img_mod.", "txt_norm."), "the older Qwen-Image model, not Qwen-Image 2.1"),
    (("layers.0.self_attn.k_proj.bias", "visual.merger.ln_q."), "Qwen2.5-VL, the older Qwen-Image's text encoder"),
    (("decoder.upsamples.0.residual.", "decoder.head.0.gamma"), "the VAE of the older Qwen-Image or of Wan 2.1"),
    (("layers.0.pre_feedforward_layernorm.",), "a Gemma language model"),
    (("double_blocks.0.img_mod.lin.",), "a FLUX.1 model"),
    (("double_stream_blocks.", "caption_projection."), "HiDream-I1, not HiDream-O1"),
    (("input_blocks.0.0.",), "a Stable Diffusion model"),
    (("encoder.block.0.layer.0.SelfAttention.",), "a T5 text encoder"),
    (("text_model.encoder.layers.",), "a CLIP text encoder"),
)


def lookalike(names: Iterable[str]) -> str | None:
    """What a file with these tensors is, if it is one of the known others."""
    text = "\n".join(names)
    return next((title for fragments, title in LOOKALIKES if all(part in text for part in fragments)), None)
