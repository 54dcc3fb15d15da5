"""Qwen-Image 2.1's RGBA VAE: Wan 2.2's video design, cut down to one frame."""

from dataclasses import dataclass
from itertools import pairwise

from ...checkpoints.architecture import Architecture, Shapes, convolution, under
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...checkpoints.wan import DECODER_BLOCKS, ENCODER_BLOCKS, RENAMES, Namesake, WanDesign
from ...families import QWEN_IMAGE_21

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
class QwenImage21Vae(WanDesign):
    encoder_width: int = 96
    decoder_width: int = 144
    has_time_convs: bool = True

    kind = "qwen_image_21_vae"
    pixel_channels = 4
    multipliers = (1, 2, 4, 8, 8)
    kernel_frames = 1
    mps_caution = "This VAE is reported to encode wrongly on MPS."
    latent_channels = QWEN_IMAGE_21.latent_channels
    # In diffusers' names, Wan 2.1's decoder has the same blocks, and spells only its upsamplers differently.
    signature = ("decoder.middle.0.residual.0.gamma", "decoder.upsamples.0.upsamples.3.resample.1.weight")
    renames = (  # diffusers', which mflux keeps
        *RENAMES,
        (r"\.downsampler\.", f".resnets.{ENCODER_BLOCKS}."),
        (r"\.upsampler\.", f".resnets.{DECODER_BLOCKS}."),
        (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
    )

    @property
    def title(self) -> str:
        return f"the VAE of {QWEN_IMAGE_21.title}"

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> Architecture:
        if shapes["decoder.head.2.weight"][2:] == (3, 3, 3):  # frames, rows, columns
            return Namesake.from_shapes(shapes, config, "the video VAE of Wan 2.2")
        has_time_convs = any(".time_conv." in name for name in shapes)
        return cls(shapes["encoder.conv1.bias"][0], shapes["decoder.head.0.gamma"][0], has_time_convs)

    @property
    def encoder_stages(self) -> list[Stage]:
        return _stages(self.encoder_width, self.multipliers, _FRAMES)

    @property
    def decoder_stages(self) -> list[Stage]:
        return _stages(self.decoder_width, self.multipliers[::-1], _FRAMES[::-1])

    def shapes(self) -> dict[str, Shape]:
        shapes = self.shapes_around(
            self._stack("downsamples", self.encoder_stages, ENCODER_BLOCKS, time_outputs=1),
            self._stack("upsamples", self.decoder_stages, DECODER_BLOCKS, time_outputs=2),
        )
        return {name: shape for name, shape in shapes.items() if self.has_time_convs or self.is_resident(name)}

    def _stack(self, name: str, stages: list[Stage], blocks: int, time_outputs: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for index, stage in enumerate(stages):
            prefix, width = f"{index}.{name}", stage.outputs
            for block in range(blocks):
                shapes |= under(f"{prefix}.{block}", self.residual_shapes(width, width if block else stage.inputs))
            if stage.resamples:
                shapes |= convolution(f"{prefix}.{blocks}.resample.1", width, width, 3, 3)
            if stage.frames > 1:
                shapes |= convolution(f"{prefix}.{blocks}.time_conv", time_outputs * width, width, 1, 1, 1)
        return shapes


def _stages(width: int, multipliers: tuple[int, ...], frames: tuple[int, ...]) -> list[Stage]:
    *resampling, last = pairwise(width * multiplier for multiplier in (multipliers[0], *multipliers))
    return [*(Stage(*widths, True, count) for widths, count in zip(resampling, frames, strict=True)), Stage(*last)]


ARCHITECTURE = QwenImage21Vae
SMALL = (QwenImage21Vae(encoder_width=16, decoder_width=16, has_time_convs=False),)
