"""The first and the second Flux VAE. ComfyUI checks and runs them, under its own names or diffusers'."""

from dataclasses import dataclass, field

from ...checkpoints.architecture import Shapes, Vae
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import titles

_PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", "bn.running_")


@dataclass(frozen=True)
class FluxVae(Vae):
    latent_channels: int
    found: Shapes = field(default_factory=dict, compare=False)  # whatever tensors the file has

    kind = "flux_vae"
    signature = ("decoder.conv_in.weight", "decoder.conv_out.weight", "decoder.norm_out.weight")
    renames = (
        (r"\.conv_norm_out(\.norm)?\.", ".norm_out."),
        (r"\.(conv_in|conv_out)\.conv(2d)?\.", r".\1."),  # this one and the next are mflux's
        (r"\.to_out\.(weight|bias)", r".to_out.0.\1"),
    )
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
        found = {name: shapes[name] for name in shapes if name.startswith(_PARTS)}
        return cls(shapes["decoder.conv_in.weight"][1] * packed, found)

    def shapes(self) -> dict[str, Shape]:
        return dict(self.found)


ARCHITECTURE = FluxVae
