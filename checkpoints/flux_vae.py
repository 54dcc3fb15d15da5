"""The VAEs of Z-Image and FLUX.2 klein. ComfyUI loads and runs them, so they only need recognising."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..families import FLUX2_KLEIN, Z_IMAGE
from .architecture import Architecture, Shapes
from .header import Shape


@dataclass(frozen=True)
class FluxVae(Architecture):
    latent_channels: int

    role = "VAE"
    signature = ("decoder.conv_in.weight", "decoder.conv_out.weight")
    harmless = ("",)

    @property
    def title(self) -> str:
        users = [family.title for family in (Z_IMAGE, FLUX2_KLEIN) if family.latent_channels == self.latent_channels]
        return f"a VAE with {self.latent_channels} latent channels" + "".join(f", as {user} uses" for user in users)

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Mapping[str, Any]) -> "FluxVae":
        packed = 4 if "bn.running_mean" in shapes else 1  # FLUX.2 packs 2 x 2 cells into one
        return cls(shapes["decoder.conv_in.weight"][1] * packed)

    def shapes(self) -> dict[str, Shape]:
        return {}
