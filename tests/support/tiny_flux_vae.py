"""diffusers' VAEs for Z-Image and FLUX.2 klein, as narrow as ComfyUI's own VAE class can load them.

Core reads the decoder's width from the file but fixes the encoder's, so encode small pictures: 64 x 64 costs 18 GFLOP.
"""

from functools import cache

import torch
from diffusers import AutoencoderKL, AutoencoderKLFlux2
from diffusers.models.autoencoders.vae import Decoder

from qwenbridge.families import Z_IMAGE, get_family
from qwenbridge.models.flux_vae.tensors import FluxVae
from support import tiny

FLUX_1 = FluxVae(16)
FLUX_2 = FluxVae(128, has_quant_convs=True, is_packed=True)
SMALL_DECODER = FluxVae(128, decoder_width=96, has_quant_convs=True, is_packed=True)

ENCODER_WIDTHS = (128, 256, 512, 512)
DECODER_WIDTHS = (32, 64, 128, 128)
_UP = ("UpDecoderBlock2D",) * 4


def _z_image_vae():
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=_UP,
        block_out_channels=ENCODER_WIDTHS,
        layers_per_block=2,
        latent_channels=16,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    vae.decoder = Decoder(16, 3, _UP, DECODER_WIDTHS)
    return vae


def _stored(name, tensor):
    """The encoder's kernels are nine tenths of the file, so they take one byte each."""
    return tensor.to(torch.float8_e4m3fn) if name.startswith("encoder.") and tensor.ndim == 4 else tensor


@cache
def tiny_flux_vae(family):
    """The diffusers model for `z_image` or `flux2_klein`, with exactly the weights that `write_flux_vae` writes."""
    with torch.device("meta"):
        is_z_image = get_family(family) is Z_IMAGE
        vae = _z_image_vae() if is_z_image else AutoencoderKLFlux2(decoder_block_out_channels=DECODER_WIDTHS)
    generator = torch.Generator().manual_seed(0)

    def seeded(name, like):
        if name.endswith("num_batches_tracked"):
            return torch.tensor(1)
        noise = torch.rand(like.shape, generator=generator) * 2 - 1
        if like.ndim > 1:
            return _stored(name, noise * like[0].numel() ** -0.5).float()
        return 0.2 * noise if name.endswith(("bias", "running_mean")) else 1 + 0.3 * noise

    vae.load_state_dict({name: seeded(name, like) for name, like in vae.state_dict().items()}, assign=True)
    return vae.eval().requires_grad_(False)


def write_flux_vae(family, path):
    """A file of about 50 MB for ComfyUI's VAELoader. Returns its path."""
    return tiny.save({name: _stored(name, tensor) for name, tensor in tiny_flux_vae(family).state_dict().items()}, path)
