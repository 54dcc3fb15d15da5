"""Qwen-Image 2.1's Fun ControlNet Union."""

from dataclasses import dataclass
from typing import ClassVar

from ...checkpoints.architecture import ControlNet, Shapes, count_blocks, linear
from ...checkpoints.config import Config
from ...checkpoints.source import Shape
from ...families import QWEN_IMAGE_21
from .tensors import QwenImage21, block_shapes

EMBEDDER, BLOCKS = "control_img_in", "control_blocks"


@dataclass(frozen=True)
class QwenImage21Control(ControlNet):
    width: int = 4096
    mlp_width: int = 12288
    depth: int = 16

    family = QWEN_IMAGE_21
    hint_channels = 2 * QWEN_IMAGE_21.latent_channels + 1  # the control image, what to keep, and the image to inpaint
    reads_the_prompt = True
    signature = (f"{EMBEDDER}.weight", f"{BLOCKS}.0.img_mlp.gate_up.weight")
    other_names: ClassVar = QwenImage21.other_names
    released_depths: ClassVar = {4096: 16}

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "QwenImage21Control":
        width, mlp_width = shapes[f"{BLOCKS}.0.img_mlp.out.weight"]
        return cls(width, mlp_width, count_blocks(shapes, BLOCKS))

    def shapes(self) -> dict[str, Shape]:
        blocks = self.stack_shapes(BLOCKS, self.depth, block_shapes(self.width, self.mlp_width))
        return linear(EMBEDDER, self.width, self.hint_channels, bias=True) | blocks


ARCHITECTURE = QwenImage21Control
