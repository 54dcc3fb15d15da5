"""diffusers' VAE of Wan 2.1's design at a tiny width, and the same weights as one of ComfyUI's single files."""

import re

import torch
from diffusers import AutoencoderKLQwenImage

from support import tiny
from support.tiny_qwen_vae import RENAMES, seeded

_STAGE_RENAMES = (
    (r"down_blocks", "downsamples"),
    (r"upsamplers\.0", "resnets.3"),
    (r"up_blocks\.(\d)\.resnets\.(\d)", lambda found: f"upsamples.{4 * int(found[1]) + int(found[2])}"),
)


def tiny_wan_vae(seed=0):
    """16 latent channels at 1/8 size, with the released `latents_mean` and `latents_std`."""
    return seeded(AutoencoderKLQwenImage(base_dim=4), seed)


def single_file_tensors(vae):
    tensors = {}
    for name, tensor in vae.state_dict().items():
        for pattern, replacement in (*RENAMES, *_STAGE_RENAMES):
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    return tensors


def write_wan_vae(path, dtype=torch.float32):
    """`tiny_wan_vae()` as a file that Load VAE takes too. Returns its path."""
    return tiny.save({name: tensor.to(dtype) for name, tensor in single_file_tensors(tiny_wan_vae()).items()}, path)
