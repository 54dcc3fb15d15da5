"""Wan 2.1's video VAE, whose design Qwen-Image's has too. Its stages are runs in one flat list of layers."""

import re
from dataclasses import dataclass, replace

from ...checkpoints.architecture import Architecture, Shapes, convolution, under
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...checkpoints.wan import DECODER_BLOCKS, ENCODER_BLOCKS, RENAMES, Namesake, WanDesign
from ...families import titles

_BLOCKS = {"down": ENCODER_BLOCKS, "up": DECODER_BLOCKS}
_TIME_STAGES = {"down": (1, 2), "up": (0, 1)}  # those that would resample time too


def layer_number(way: str, stage: int, place: int) -> int:
    """In the list `downsamples` or `upsamples`. A stage's resampler has the place after its blocks."""
    return stage * (_BLOCKS[way] + 1) + place


def _flat_name(nested: re.Match[str]) -> str:
    way, stage, block = nested.groups()
    return f"{way}samples.{layer_number(way, int(stage), int(block or _BLOCKS[way]))}"


@dataclass(frozen=True)
class WanVae(WanDesign):
    encoder_width: int = 96
    decoder_width: int = 96
    absent: frozenset[str] = frozenset()  # of the encoder's `time_conv` tensors, which mflux does not all save

    kind = "wan_vae"
    is_shared = True
    has_frames = True
    multipliers = (1, 2, 4, 4)
    kernel_frames = 3
    latent_channels = 16
    signature = ("decoder.middle.0.residual.0.gamma", "decoder.upsamples.3.resample.1.weight")
    renames = (
        (r"\.conv3d\.", "."),  # mflux's, down to the norms; the rest are diffusers'
        (r"\.resample_conv\.", ".resample.1."),
        (r"\.skip_conv\.", ".shortcut."),
        (r"\.(norm[12]?|norm_out)\.weight", r".\1.gamma"),
        *RENAMES,
        (r"(down|up)_block(?:s\.)?(\d)\.(?:resnets\.(\d)|\1samplers\.0)", _flat_name),
        (r"down_blocks", "downsamples"),
    )

    @property
    def title(self) -> str:
        return f"the VAE of {titles(self.fits)}, or of Wan 2.1"

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> Architecture:
        entry, head = shapes["encoder.conv1.weight"], shapes["decoder.head.2.weight"]
        vae, names = cls(shapes["encoder.conv1.bias"][0], shapes["decoder.head.0.gamma"][0]), set(shapes)
        channels = shapes["conv2.bias"][0], _inputs(entry, vae.encoder_width), shapes["decoder.head.2.bias"][0]
        if channels != (cls.latent_channels, cls.pixel_channels, cls.pixel_channels) or head[-3:] != (3, 3, 3):
            return Namesake.from_shapes(shapes, config, "a variant of Wan 2.1's VAE with other channels or kernels")
        optional = (name for name in vae.shapes() if name.startswith("encoder.") and not vae.is_resident(name))
        return replace(vae, absent=frozenset(optional) - names)

    def shapes(self) -> dict[str, Shape]:
        down, up = ([width * each for each in self.multipliers] for width in (self.encoder_width, self.decoder_width))
        shapes = self.shapes_around(self._stack("down", down), self._stack("up", up[::-1]))
        return {name: shape for name, shape in shapes.items() if name not in self.absent}

    def _stack(self, way: str, widths: list[int]) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        channels, factor = widths[0], 2 if way == "up" else 1  # going up, a resampler halves the channels
        for stage, width in enumerate(widths):
            for block in range(_BLOCKS[way]):
                shapes |= under(str(layer_number(way, stage, block)), self.residual_shapes(width, channels))
                channels = width
            resampler, channels = layer_number(way, stage, _BLOCKS[way]), width // factor
            if stage < len(widths) - 1:
                shapes |= convolution(f"{resampler}.resample.1", channels, width, 3, 3)
            if stage in _TIME_STAGES[way]:
                shapes |= convolution(f"{resampler}.time_conv", factor * width, width, 3, 1, 1)
        return shapes


def _inputs(kernel: Shape, outputs: int) -> int:
    """GGUF has four axes at most, so it folds a kernel's outputs and inputs into one."""
    return kernel[1] if len(kernel) == 5 else kernel[0] // outputs


ARCHITECTURE = WanVae
SMALL = (WanVae(encoder_width=16, decoder_width=16),)
