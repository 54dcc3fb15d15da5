"""Memory for decoding with a Flux VAE of the real size, on a machine with little of it."""

import psutil
import torch

from qwenbridge.bridge.on_mlx.vae import VaeJob
from qwenbridge.loading.loaders import load_vae
from qwenbridge.models import open_checkpoint
from qwenbridge.models.flux_vae.tensors import FluxVae

from . import measure, synthetic
from .host import Setting, side_by_side
from .measure import GIGA
from .rows import Row, row

FLUX_2 = FluxVae(128, has_quant_convs=True, is_packed=True)  # FLUX.1's has the same widths
LIMITS_GB = {1024: 2, 2048: 5.5}


def rows(setting: Setting) -> list[Row]:
    synthetic.write(FLUX_2, setting.model_file("vae", "flux2"))
    return side_by_side(setting, *(("vae.decode", side) for side in LIMITS_GB if setting.full or side == 1024))


@torch.inference_mode()
def decode(setting: Setting, side: int) -> Row:
    measure.set_budget(measure.SMALL_MAC_GB)
    path, cells = setting.model_file("vae", "flux2"), side // FLUX_2.scale
    vae = load_vae(path.name, engine="mlx")
    latent = torch.randn(1, FLUX_2.latent_channels, cells, cells, generator=torch.Generator().manual_seed(0))
    before = psutil.Process().memory_info().rss / GIGA
    peak = measure.mlx_peak(lambda: vae.decode(latent))
    growth = measure.process_peak() - before
    job = VaeJob.of(open_checkpoint(path), "decode", latent.shape)
    figures = {"peak_gb": peak, "process_growth_gb": growth, "estimate_gb": job.need(job.strip_sizes[0]) / GIGA}
    limit = LIMITS_GB[side]
    return row(f"vae.flux_decode_{side}", f"at most {limit} GB", max(peak, growth) <= limit, **figures)
