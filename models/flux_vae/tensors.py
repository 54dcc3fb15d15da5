"""The VAEs of FLUX.1 and FLUX.2: Stable Diffusion's design with more latent channels."""

import re
from dataclasses import dataclass, field

from ...checkpoints.architecture import Direction, Shapes, Vae, convolution, norms, under
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import titles

ENCODER_BLOCKS, DECODER_BLOCKS = 2, 3  # residual blocks at each level
GROUPS = 32  # of every GroupNorm
_MULTIPLIERS = (1, 2, 4, 4)  # of the width, from the picture's resolution to the latent's
LEVELS = len(_MULTIPLIERS)
_TILE_ROWS = 6  # Winograd's tiles on Metal are so high, and a part of one costs as much as a whole
# Beside a convolution's workspace: a strip as it was stored and as it is read, three activated ones of which the window
# is made, the window, the result with and without its bias, and the last result.
_STRIPS_AT_ONCE = 9
_MAPS_IN_ATTENTION = 9  # the input and its norm, queries, keys and values, the result and its copy, and two sums
_PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", "bn.running_")
_PROJECTION = re.compile(r".*\.attn_1\.(q|k|v|proj_out)\.weight")


def strip_rows(strip_values: int, width: int, channels: int) -> int:
    return max(1, strip_values // (width * channels * _TILE_ROWS)) * _TILE_ROWS


@dataclass(frozen=True)
class FluxVae(Vae):
    latent_channels: int
    encoder_width: int = 128
    decoder_width: int = 128  # 96 in FLUX.2's small decoder
    has_quant_convs: bool = False  # 1 x 1, on either side of the latent
    is_packed: bool = False  # FLUX.2's latent is blocks of 2 x 2 cells, normalised by a batch norm's statistics

    kind = "flux_vae"
    is_shared = True
    keeps_whole_maps = True
    strip_values = 3 * 2**21
    signature = ("decoder.conv_in.weight", "decoder.conv_out.weight", "decoder.norm_out.weight")
    renames = (
        (r"^(en|de)coder\.((post_)?quant_conv)", r"\2"),  # Black Forest Labs'
        (r"\.(conv_in|conv_out)\.conv(2d)?\.", r".\1."),  # mflux's; the rest are diffusers', which mflux keeps
        (r"\.conv_norm_out(\.norm)?\.", ".norm_out."),
        (r"\.conv_shortcut\.", ".nin_shortcut."),
        (r"\.mid_block\.resnets\.0\.", ".mid.block_1."),
        (r"\.mid_block\.resnets\.1\.", ".mid.block_2."),
        (r"\.mid_block\.attentions\.0\.", ".mid.attn_1."),
        (r"\.attn_1\.group_norm\.", ".attn_1.norm."),
        (r"\.attn_1\.(?:to_([qkv])|(q)uery|(k)ey|(v)alue)\.", r".attn_1.\1\2\3\4."),
        (r"\.attn_1\.(to_out(\.0)?|proj_attn)\.", ".attn_1.proj_out."),
        (r"\.down_blocks\.", ".down."),
        *((rf"\.up_blocks\.{index}\.", f".up.{LEVELS - 1 - index}.") for index in range(LEVELS)),
        (r"\.resnets\.", ".block."),
        (r"\.(down|up)samplers\.0\.", r".\1sample."),
    )
    ignored_prefixes = ("",)

    @property
    def title(self) -> str:
        user = f", as {titles(self.fits, 'or')} uses" if self.families else ""
        return f"a VAE with {self.latent_channels} latent channels{user}"

    @property
    def runs_on_mlx(self) -> bool:
        return True

    @property
    def scale(self) -> int:
        return 16 if self.is_packed else 8

    @property
    def cell_channels(self) -> int:
        """Of the latent before packing."""
        return self.latent_channels // 4 if self.is_packed else self.latent_channels

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "FluxVae":
        if len(entry := shapes["decoder.conv_in.weight"]) != 4:
            raise ValueError("a video VAE, whose kernels have a third side")
        found = {name: shapes[name] for name in shapes if name.startswith(_PARTS)}
        found |= {name: (*shape, 1, 1)[:4] for name, shape in found.items() if _PROJECTION.fullmatch(name)}
        is_packed = "bn.running_mean" in found
        channels = entry[1] * (4 if is_packed else 1)
        widths = found.get("encoder.conv_in.weight", (0,))[0], entry[0] // _MULTIPLIERS[-1]
        usual = cls(channels, *widths, "post_quant_conv.weight" in found, is_packed)
        is_usual = all(width % GROUPS == 0 for width in widths) and _outlines(found) == _outlines(usual.shapes())
        return usual if is_usual else RelatedVae(channels, found=found)

    def shapes(self) -> dict[str, Shape]:
        cell, moments = self.cell_channels, 2 * self.cell_channels  # a mean and a log variance
        down, up = self._levels("encode"), self._levels("decode")
        encoder = convolution("conv_in", down[0][0], self.pixel_channels, 3, 3) | _middle(down[-1][1])
        decoder = convolution("conv_in", up[-1][0], cell, 3, 3) | _middle(up[-1][0])
        for level in range(LEVELS):
            encoder |= under(f"down.{level}", _level(*down[level], ENCODER_BLOCKS, "downsample", level < LEVELS - 1))
            decoder |= under(f"up.{level}", _level(*up[level], DECODER_BLOCKS, "upsample", level > 0))
        shapes = under("encoder", encoder | _head(moments, down[-1][1]))
        shapes |= under("decoder", decoder | _head(self.pixel_channels, up[0][1]))
        if self.has_quant_convs:
            shapes |= convolution("quant_conv", moments, moments, 1, 1)
            shapes |= convolution("post_quant_conv", cell, cell, 1, 1)
        if self.is_packed:
            shapes |= dict.fromkeys(("bn.running_mean", "bn.running_var"), (self.latent_channels,))
        return shapes

    def working_values(self, direction: Direction, width: int, height: int, strip_values: int) -> int:
        maps = strips = 0
        for level, (inputs, outputs) in enumerate(self._levels(direction)):
            columns, rows = width >> level, height >> level
            # A block holds its input, and then in its place the shortcut and the inner map.
            maps = max(maps, rows * columns * max(inputs, 2 * outputs))
            for channels in (inputs, outputs):
                window_rows = min(strip_rows(strip_values, columns, channels), rows) + 2
                strips = max(strips, window_rows * (columns + 2) * channels)
        maps = max(maps, _MAPS_IN_ATTENTION * rows * columns * outputs)
        scores = 3 * min(max(strip_values, rows * columns), (rows * columns) ** 2)
        return maps + max(scores, _STRIPS_AT_ONCE * strips + self.convolution_values(strips, outputs))

    def _levels(self, direction: Direction) -> list[tuple[int, int]]:
        """The channels that enter and leave each level's blocks, the picture's resolution first."""
        if direction == "encode":
            widths = [self.encoder_width * each for each in _MULTIPLIERS]
            return list(zip([widths[0], *widths[:-1]], widths, strict=True))
        widths = [self.decoder_width * each for each in _MULTIPLIERS]
        return list(zip([*widths[1:], widths[-1]], widths, strict=True))


@dataclass(frozen=True)
class RelatedVae(FluxVae):
    """One with other layers, or without some. It is left to ComfyUI, with whatever tensors the file has."""

    found: Shapes = field(default_factory=dict, compare=False)

    @property
    def runs_on_mlx(self) -> bool:
        return False

    def shapes(self) -> dict[str, Shape]:
        return dict(self.found)


def _outlines(shapes: Shapes) -> dict[str, list[int]]:
    """Without what a container may tell wrongly: sides of 1, and the inputs of a matrix that MLX has quantised."""
    sides = {name: shape[:1] if _PROJECTION.fullmatch(name) else shape for name, shape in shapes.items()}
    return {name: [side for side in shape if side != 1] for name, shape in sides.items()}


def _residual(inputs: int, outputs: int) -> dict[str, Shape]:
    return (
        norms(inputs, "norm1", bias=True)
        | convolution("conv1", outputs, inputs, 3, 3)
        | norms(outputs, "norm2", bias=True)
        | convolution("conv2", outputs, outputs, 3, 3)
        | (convolution("nin_shortcut", outputs, inputs, 1, 1) if inputs != outputs else {})
    )


def _level(inputs: int, outputs: int, blocks: int, resampler: str, resamples: bool) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for index in range(blocks):
        shapes |= under(f"block.{index}", _residual(outputs if index else inputs, outputs))
    return shapes | (convolution(f"{resampler}.conv", outputs, outputs, 3, 3) if resamples else {})


def _middle(width: int) -> dict[str, Shape]:
    attention = norms(width, "norm", bias=True)
    for name in ("q", "k", "v", "proj_out"):
        attention |= convolution(name, width, width, 1, 1)
    block = _residual(width, width)
    return under("mid.block_1", block) | under("mid.attn_1", attention) | under("mid.block_2", block)


def _head(outputs: int, inputs: int) -> dict[str, Shape]:
    return norms(inputs, "norm_out", bias=True) | convolution("conv_out", outputs, inputs, 3, 3)


ARCHITECTURE = FluxVae
SMALL = (FluxVae(16, GROUPS, GROUPS), FluxVae(128, GROUPS, GROUPS, has_quant_convs=True, is_packed=True))
