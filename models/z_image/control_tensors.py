"""Z-Image's Fun ControlNet Union. The first has 6 blocks; later ones have 15 or 3, inpaint, and add to the refiner."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ...checkpoints.architecture import ControlNet, Shapes, count_blocks, linear, stack
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import Z_IMAGE
from .tensors import PATCH, ZImage, block_shapes

EMBEDDER, REFINER, LAYERS = "control_all_x_embedder.2-1", "control_noise_refiner", "control_layers"
INPAINT_CHANNELS = 2 * Z_IMAGE.latent_channels + 1  # the control image, the mask, and the image to inpaint
# Where this is all zeros, the release trained its 15 blocks in the refiner's place too, and left the refiner empty.
EMPTY_IF_UNTRAINED, _DEPTH_WITH_EMPTY_REFINER = f"{REFINER}.0.after_proj.weight", 15


@dataclass(frozen=True)
class ZImageControl(ControlNet):
    width: int = 3840
    mlp_width: int = 10240
    depth: int = 6
    refiner_depth: int = 2
    modulation_width: int = 256
    hint_channels: int = Z_IMAGE.latent_channels
    adds_to_refiner: bool = False

    family = Z_IMAGE
    signature = (f"{EMBEDDER}.weight", f"{LAYERS}.0.before_proj.weight")
    may_be_zeros = tuple(f"{REFINER}.{name}_proj.weight" for name in ("0.before", "0.after", "1.after"))
    other_names: ClassVar = {name: others for name, others in ZImage.other_names.items() if ".attention." in name}

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "ZImageControl":
        width, patch_values = shapes[f"{EMBEDDER}.weight"]
        return cls(
            width=width,
            mlp_width=shapes[f"{LAYERS}.0.feed_forward.w1.weight"][0],
            depth=count_blocks(shapes, LAYERS),
            refiner_depth=count_blocks(shapes, REFINER),
            modulation_width=shapes[f"{LAYERS}.0.adaLN_modulation.0.weight"][1],
            hint_channels=patch_values // PATCH**2,
            adds_to_refiner=EMPTY_IF_UNTRAINED in set(shapes),
        )

    @property
    def fault(self) -> str | None:
        if self.hint_channels in (Z_IMAGE.latent_channels, INPAINT_CHANNELS):
            return None
        return f"takes a hint of {self.hint_channels} channels, as no Fun ControlNet Union does. Choose one of those."

    @property
    def may_have_empty_refiner(self) -> bool:
        return self.adds_to_refiner and self.depth == _DEPTH_WITH_EMPTY_REFINER

    def misfit(self, denoiser: Any) -> str | None:
        is_alike = (self.refiner_depth, self.modulation_width) == (denoiser.refiner_depth, denoiser.modulation_width)
        return super().misfit(denoiser) or (None if is_alike else "has another refiner than this model")

    def shapes(self) -> dict[str, Shape]:
        block = block_shapes(self.width, self.mlp_width, self.modulation_width)
        return (
            linear(EMBEDDER, self.width, self.hint_channels * PATCH**2, bias=True)
            | (self.stack_shapes if self.adds_to_refiner else stack)(REFINER, self.refiner_depth, block)
            | self.stack_shapes(LAYERS, self.depth, block)
        )


ARCHITECTURE = ZImageControl
