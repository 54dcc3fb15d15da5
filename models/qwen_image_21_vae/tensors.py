"""Qwen-Image 2.1's RGBA VAE: Wan 2.2's video design, cut down to one frame."""

from dataclasses import dataclass
from itertools import pairwise

from ...checkpoints.architecture import MIN_STRIP_ROWS, Architecture, Direction, Shapes, Vae, convolution, under
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import QWEN_IMAGE_21

PIXEL_CHANNELS = 4
ENCODER_BLOCKS, DECODER_BLOCKS = 2, 3  # residual blocks in a stage
_STRIPS_AT_ONCE = 14  # inputs and shortcuts waiting in every stage
_MAPS_AT_ONCE = 10  # whole, at the latent's resolution, around the middle attention
_MULTIPLIERS = (1, 2, 4, 8, 8)
# By how much each encoder stage but the last would shrink time. That still decides what its shortcut mixes.
_FRAMES = (1, 2, 2, 2)


@dataclass(frozen=True)
class Stage:
    """Residual blocks at one resolution."""

    inputs: int
    outputs: int
    resamples: bool = False  # ends by halving or doubling both sides
    frames: int = 1


@dataclass(frozen=True)
class VideoVae(Vae):
    """Has the same tensor names as `QwenImage21Vae`, so that only a shape tells the two apart. No family uses it."""

    latent_channels: int

    ignored_prefixes = ("",)

    @property
    def title(self) -> str:
        return "the video VAE of Wan 2.2"

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "VideoVae":
        return cls(shapes["decoder.conv1.weight"][1])

    def shapes(self) -> dict[str, Shape]:
        return {}


@dataclass(frozen=True)
class QwenImage21Vae(Vae):
    encoder_width: int = 96
    decoder_width: int = 144
    has_time_convs: bool = True  # which only a second frame would use

    kind = "qwen_image_21_vae"
    pixel_channels = PIXEL_CHANNELS
    mps_caution = "This VAE is reported to encode wrongly on MPS."
    latent_channels = QWEN_IMAGE_21.latent_channels
    signature = ("decoder.middle.0.residual.0.gamma", "decoder.upsamples.0.upsamples.0.residual.2.weight")
    lookalikes = (
        (("decoder.upsamples.0.residual.", "decoder.head.0.gamma"), "the VAE of the older Qwen-Image or of Wan 2.1"),
        (("decoder.norm_out.gamma", ".upsamplers.0.resample."), "the VAE of the older Qwen-Image or of Wan 2.1"),
    )
    renames = (  # diffusers', which mflux keeps
        (r"(resnets\.\d)\.norm1", r"\1.residual.0"),
        (r"(resnets\.\d)\.conv1", r"\1.residual.2"),
        (r"(resnets\.\d)\.norm2", r"\1.residual.3"),
        (r"(resnets\.\d)\.conv2", r"\1.residual.6"),
        (r"\.conv_shortcut", ".shortcut"),
        (r"mid_block\.resnets\.0", "middle.0"),
        (r"mid_block\.attentions\.0", "middle.1"),
        (r"mid_block\.resnets\.1", "middle.2"),
        (r"\.downsampler\.", f".resnets.{ENCODER_BLOCKS}."),
        (r"\.upsampler\.", f".resnets.{DECODER_BLOCKS}."),
        (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
        (r"^quant_conv|conv_in", "conv1"),
        (r"^post_quant_conv", "conv2"),
        (r"norm_out", "head.0"),
        (r"conv_out", "head.2"),
    )

    @property
    def title(self) -> str:
        return f"the VAE of {QWEN_IMAGE_21.title}"

    @property
    def runs_on_mlx(self) -> bool:
        return True

    @property
    def scale(self) -> int:
        return QWEN_IMAGE_21.latent_scale

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> Architecture:
        if shapes["decoder.head.2.weight"][2:] == (3, 3, 3):  # frames, rows, columns
            return VideoVae.from_shapes(shapes, config)
        has_time_convs = any(".time_conv." in name for name in shapes)
        return cls(shapes["encoder.conv1.bias"][0], shapes["decoder.head.0.gamma"][0], has_time_convs)

    @property
    def encoder_stages(self) -> list[Stage]:
        return _stages(self.encoder_width, _MULTIPLIERS, _FRAMES)

    @property
    def decoder_stages(self) -> list[Stage]:
        return _stages(self.decoder_width, _MULTIPLIERS[::-1], _FRAMES[::-1])

    def shapes(self) -> dict[str, Shape]:
        latent, moments = self.latent_channels, 2 * self.latent_channels  # a mean and a log variance
        down, up = self.encoder_stages, self.decoder_stages
        encoder = (
            convolution("conv1", down[0].inputs, PIXEL_CHANNELS, 1, 3, 3)
            | _stack("downsamples", down, ENCODER_BLOCKS, time_outputs=1)
            | _middle(down[-1].outputs)
            | _head(moments, down[-1].outputs)
        )
        decoder = (
            convolution("conv1", up[0].inputs, latent, 1, 3, 3)
            | _middle(up[0].inputs)
            | _stack("upsamples", up, DECODER_BLOCKS, time_outputs=2)
            | _head(PIXEL_CHANNELS, up[-1].outputs)
        )
        between = convolution("conv1", moments, moments, 1, 1, 1) | convolution("conv2", latent, latent, 1, 1, 1)
        shapes = under("encoder", encoder) | between | under("decoder", decoder)
        return {name: shape for name, shape in shapes.items() if self.has_time_convs or self.is_resident(name)}

    def is_resident(self, name: str) -> bool:
        return ".time_conv." not in name

    def row_values(self, direction: Direction, width: int) -> int:
        """The most numbers that one row of a stage's input becomes, for a picture of this width.

        The width halves where the channels double. An upsampling gives two rows, at twice the next stage's channels.
        """
        return width * (self.encoder_width if direction == "encode" else 4 * self.decoder_width)

    def working_values(self, direction: Direction, width: int, height: int, strip_values: int) -> int:
        row, cells = self.row_values(direction, width + 2 * self.scale), width * height // self.scale**2
        rows = max(MIN_STRIP_ROWS, strip_values // self.row_values(direction, width))
        strip = row * min(rows + MIN_STRIP_ROWS, height + 2)  # the last makes up for the rows that it is behind
        channels = _MULTIPLIERS[-1] * (self.encoder_width if direction == "encode" else self.decoder_width)
        scores = 3 * min(max(strip_values, cells), cells**2)
        strips = _STRIPS_AT_ONCE * strip + self.convolution_values(strip, channels)
        return _MAPS_AT_ONCE * cells * channels + max(scores, strips)


def _stages(width: int, multipliers: tuple[int, ...], frames: tuple[int, ...]) -> list[Stage]:
    *resampling, last = pairwise(width * multiplier for multiplier in (multipliers[0], *multipliers))
    return [*(Stage(*widths, True, count) for widths, count in zip(resampling, frames, strict=True)), Stage(*last)]


def _residual(outputs: int, inputs: int) -> dict[str, Shape]:
    return (
        {"residual.0.gamma": (inputs, 1, 1, 1), "residual.3.gamma": (outputs, 1, 1, 1)}
        | convolution("residual.2", outputs, inputs, 1, 3, 3)
        | convolution("residual.6", outputs, outputs, 1, 3, 3)
        | (convolution("shortcut", outputs, inputs, 1, 1, 1) if inputs != outputs else {})
    )


def _stack(name: str, stages: list[Stage], blocks: int, time_outputs: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for index, stage in enumerate(stages):
        prefix, width = f"{name}.{index}.{name}", stage.outputs
        for block in range(blocks):
            shapes |= under(f"{prefix}.{block}", _residual(width, width if block else stage.inputs))
        if stage.resamples:
            shapes |= convolution(f"{prefix}.{blocks}.resample.1", width, width, 3, 3)
        if stage.frames > 1:
            shapes |= convolution(f"{prefix}.{blocks}.time_conv", time_outputs * width, width, 1, 1, 1)
    return shapes


def _middle(width: int) -> dict[str, Shape]:
    return (
        under("middle.0", _residual(width, width))
        | {"middle.1.norm.gamma": (width, 1, 1)}
        | convolution("middle.1.to_qkv", 3 * width, width, 1, 1)
        | convolution("middle.1.proj", width, width, 1, 1)
        | under("middle.2", _residual(width, width))
    )


def _head(outputs: int, inputs: int) -> dict[str, Shape]:
    return {"head.0.gamma": (inputs, 1, 1, 1)} | convolution("head.2", outputs, inputs, 1, 3, 3)


ARCHITECTURE = QwenImage21Vae
SMALL = (QwenImage21Vae(encoder_width=16, decoder_width=16, has_time_convs=False),)
