"""diffusers' Qwen-Image 2.1 VAE at a tiny width, and the same weights as one of ComfyUI's single files."""

import re

import torch
from diffusers import AutoencoderKLQwenImage21
from safetensors.torch import save_file

# diffusers' names to the single file's, applied in order.
RENAMES = (
    (r"\.norm1\.", ".residual.0."),
    (r"\.conv1\.", ".residual.2."),
    (r"\.norm2\.", ".residual.3."),
    (r"\.conv2\.", ".residual.6."),
    (r"conv_shortcut", "shortcut"),
    (r"post_quant_conv", "conv2"),
    (r"quant_conv|conv_in", "conv1"),
    (r"norm_out", "head.0"),
    (r"conv_out", "head.2"),
    (r"mid_block\.resnets\.0", "middle.0"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"mid_block\.resnets\.1", "middle.2"),
)
_STAGE_RENAMES = (
    (r"downsampler", "resnets.2"),
    (r"upsampler", "resnets.3"),
    (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
)


def tiny_qwen_vae(seed=0):
    """64 latent channels at 1/16 size, with the released `latents_mean` and `latents_std`."""
    return seeded(AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=6), seed)


def seeded(vae, seed):
    """No norm or bias is left at 0 or 1."""
    vae.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in vae.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("gamma"):
            parameter.copy_(1 + 0.2 * noise)
        else:
            parameter.copy_(noise * (0.1 if name.endswith("bias") else 0.8 * parameter[0].numel() ** -0.5))
    return vae


def single_file_tensors(vae):
    """Convolutions that were three-dimensional in the video model keep a frame axis of length 1."""
    tensors = {}
    for name, tensor in vae.state_dict().items():
        for pattern, replacement in (*RENAMES, *_STAGE_RENAMES):
            name = re.sub(pattern, replacement, name)
        has_frames = name.endswith(".weight") and not re.search(r"resample\.1|to_qkv|proj", name)
        tensors[name] = tensor.unsqueeze(2) if has_frames else tensor
    return tensors


def write_qwen_vae(vae, path, dtype=torch.float32):
    save_file({name: tensor.to(dtype).contiguous() for name, tensor in single_file_tensors(vae).items()}, path)
    return path


def encoded(vae, pictures):
    """diffusers' latents for [B, H, W, C] pictures in -1..1, with the channels last too."""
    frames = torch.as_tensor(pictures).movedim(-1, 1)[:, :, None]
    return vae.encode(frames).latent_dist.mode()[:, :, 0].movedim(1, -1)


def decoded(vae, latents):
    """The reverse of `encoded`."""
    return vae.decode(torch.as_tensor(latents).movedim(-1, 1)[:, :, None]).sample[:, :, 0].movedim(1, -1)
