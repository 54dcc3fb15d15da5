"""What the VAEs of Wan's design have in common: all their tensors but the stages', and the memory that they need."""

from dataclasses import dataclass
from typing import ClassVar

from .architecture import MIN_STRIP_ROWS, Direction, Shapes, Vae, convolution, under
from .config import Config
from .source import Shape

ENCODER_BLOCKS, DECODER_BLOCKS = 2, 3  # residual blocks in a stage
_STRIPS_AT_ONCE = 14  # inputs and shortcuts waiting in every stage
_MAPS_AT_ONCE = 10  # whole, at the latent's resolution, around the middle attention

# diffusers' names, but for the numbering of the stages.
RENAMES = (
    (r"(\.\d+)\.norm1", r"\1.residual.0"),
    (r"(\.\d+)\.conv1", r"\1.residual.2"),
    (r"(\.\d+)\.norm2", r"\1.residual.3"),
    (r"(\.\d+)\.conv2", r"\1.residual.6"),
    (r"\.conv_shortcut", ".shortcut"),
    (r"mid_block\.resnets\.0", "middle.0"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"mid_block\.resnets\.1", "middle.2"),
    (r"^quant_conv|conv_in", "conv1"),
    (r"^post_quant_conv", "conv2"),
    (r"norm_out", "head.0"),
    (r"conv_out", "head.2"),
)


@dataclass(frozen=True)
class WanDesign(Vae):
    """Each half is a convolution, stages and a middle in either order, and a head. Norms go pixel by pixel."""

    encoder_width: int
    decoder_width: int

    multipliers: ClassVar[tuple[int, ...]]  # of the width in each stage, from the picture's resolution to the latent's
    kernel_frames: ClassVar[int]  # the depth of a 3 x 3 kernel in time

    @property
    def runs_on_mlx(self) -> bool:
        return True

    @property
    def scale(self) -> int:
        return 1 << len(self.multipliers) - 1

    def is_resident(self, name: str) -> bool:
        """Only a second frame would use a `time_conv`."""
        return ".time_conv." not in name

    def shapes_around(self, downsamples: Shapes, upsamples: Shapes) -> dict[str, Shape]:
        """Every tensor, given those of the stages."""
        latent, moments = self.latent_channels, 2 * self.latent_channels  # a mean and a log variance
        down, up = self._middle_width("encode"), self._middle_width("decode")
        encoder = (
            self._spatial("conv1", self.encoder_width, self.pixel_channels)
            | under("downsamples", downsamples)
            | self._middle(down)
            | self._head(moments, down)
        )
        decoder = (
            self._spatial("conv1", up, latent)
            | self._middle(up)
            | under("upsamples", upsamples)
            | self._head(self.pixel_channels, self.decoder_width)
        )
        between = convolution("conv1", moments, moments, 1, 1, 1) | convolution("conv2", latent, latent, 1, 1, 1)
        return under("encoder", encoder) | between | under("decoder", decoder)

    def residual_shapes(self, outputs: int, inputs: int) -> dict[str, Shape]:
        return (
            {"residual.0.gamma": (inputs, 1, 1, 1), "residual.3.gamma": (outputs, 1, 1, 1)}
            | self._spatial("residual.2", outputs, inputs)
            | self._spatial("residual.6", outputs, outputs)
            | (convolution("shortcut", outputs, inputs, 1, 1, 1) if inputs != outputs else {})
        )

    def row_values(self, direction: Direction, width: int) -> int:
        """The most numbers that one row of a stage's input becomes, for a picture of this width.

        The width halves where the channels double. An upsampling gives two rows, at twice the next stage's channels.
        """
        return width * (self.encoder_width if direction == "encode" else 4 * self.decoder_width)

    def working_values(self, direction: Direction, width: int, height: int, strip_values: int) -> int:
        row, cells = self.row_values(direction, width + 2 * self.scale), width * height // self.scale**2
        rows = max(MIN_STRIP_ROWS, strip_values // self.row_values(direction, width))
        strip = row * min(rows + MIN_STRIP_ROWS, height + 2)  # the last makes up for the rows that it is behind
        channels = self._middle_width(direction)
        scores = 3 * min(max(strip_values, cells), cells**2)
        strips = _STRIPS_AT_ONCE * strip + self.convolution_values(strip, channels)
        return _MAPS_AT_ONCE * cells * channels + max(scores, strips)

    def _middle_width(self, direction: Direction) -> int:
        return self.multipliers[-1] * (self.encoder_width if direction == "encode" else self.decoder_width)

    def _spatial(self, name: str, outputs: int, inputs: int) -> dict[str, Shape]:
        return convolution(name, outputs, inputs, self.kernel_frames, 3, 3)

    def _middle(self, width: int) -> dict[str, Shape]:
        return (
            under("middle.0", self.residual_shapes(width, width))
            | {"middle.1.norm.gamma": (width, 1, 1)}
            | convolution("middle.1.to_qkv", 3 * width, width, 1, 1)
            | convolution("middle.1.proj", width, width, 1, 1)
            | under("middle.2", self.residual_shapes(width, width))
        )

    def _head(self, outputs: int, inputs: int) -> dict[str, Shape]:
        return {"head.0.gamma": (inputs, 1, 1, 1)} | self._spatial("head.2", outputs, inputs)


@dataclass(frozen=True)
class Namesake(Vae):
    """Has the same tensor names as a family's VAE, so that only a shape tells the two apart. No family uses it."""

    latent_channels: int
    description: str

    @property
    def title(self) -> str:
        return self.description

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config, description: str = "another model's VAE") -> "Namesake":
        return cls(shapes["decoder.conv1.weight"][1], description)

    def shapes(self) -> dict[str, Shape]:
        return {}
