"""The first and the second Flux VAE. ComfyUI loads and runs them, so they only need recognising."""

from dataclasses import dataclass

from ...checkpoints.architecture import Shapes, Vae
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import titles


@dataclass(frozen=True)
class FluxVae(Vae):
    latent_channels: int

    kind = "flux_vae"
    signature = ("decoder.conv_in.weight", "decoder.conv_out.weight")
    ignored_prefixes = ("",)

    @property
    def title(self) -> str:
        user = f", as {titles(self.fits, 'or')} uses" if self.families else ""
        return f"a VAE with {self.latent_channels} latent channels{user}"

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "FluxVae":
        if len(shapes["decoder.conv_in.weight"]) != 4:
            raise ValueError("a video VAE, whose kernels have a third side")
        packed = 4 if "bn.running_mean" in shapes else 1  # the second packs 2 x 2 cells into one
        return cls(shapes["decoder.conv_in.weight"][1] * packed)

    def shapes(self) -> dict[str, Shape]:
        return {}


ARCHITECTURE = FluxVae
