"""Tiny seeded checkpoints in the real architectures. No norm, bias or gate is left at 0 or 1."""

import math
from dataclasses import replace

import torch
from safetensors.torch import save_file

from qwenbridge.checkpoints.qwen import QWEN3_THETA, Decoder, TextEncoder, Tower
from qwenbridge.checkpoints.qwen25 import DECODER, Qwen25Encoder, WindowedTower
from qwenbridge.models.flux2_klein.tensors import Flux2Klein
from qwenbridge.models.flux3_klein.tensors import Flux3Klein
from qwenbridge.models.hidream_o1.tensors import HiDreamO1
from qwenbridge.models.krea_2.tensors import Krea2
from qwenbridge.models.qwen_image.tensors import QwenImage
from qwenbridge.models.qwen_image_21.tensors import QwenImage21
from qwenbridge.models.z_image.tensors import ZImage

TEXT_WIDTH = 64

# Deep enough for the released deepstack blocks, and for klein's layer 27.
TOWER = Tower(width=64, mlp_width=32, depth=25, positions=36)
QWEN3 = TextEncoder(Decoder(TEXT_WIDTH, 64, depth=28, heads=2, key_heads=1, theta=QWEN3_THETA))
QWEN3_VL = TextEncoder(Decoder(TEXT_WIDTH, 64, depth=4, heads=2, key_heads=1), TOWER, has_head=True)
# As the released 4B model, it has 36 layers, 24 blocks in its tower, and no head.
QWEN3_VL_4B = TextEncoder(
    Decoder(TEXT_WIDTH, 64, depth=36, heads=2, key_heads=1), replace(TOWER, depth=24, deepstack_blocks=(5, 11, 17))
)
# transformers has no setting for this one's head width. Of the tower's blocks, the eighth attends across the image.
QWEN25_VL = Qwen25Encoder(
    replace(DECODER, width=128, mlp_width=64, depth=3, heads=1, key_heads=1), WindowedTower(64, 32, depth=9)
)

HIDREAM_O1 = HiDreamO1(Decoder(TEXT_WIDTH, 128, depth=4, heads=2, key_heads=1), TOWER, bottleneck=16)
Z_IMAGE = ZImage(width=256, mlp_width=256, depth=2, text_width=TEXT_WIDTH, time_width=256)
FLUX2_KLEIN = Flux2Klein(width=128, mlp_width=384, double_depth=2, single_depth=2, text_width=3 * TEXT_WIDTH)
QWEN_IMAGE_21 = QwenImage21(width=128, mlp_width=384, depth=2, text_width=TEXT_WIDTH)
# Core derives the widths of Krea 2's MLPs from the others.
KREA_2 = Krea2(128, 384, depth=2, key_heads=1, text_width=12 * TEXT_WIDTH, fusion_mlp_width=256, fusion_head_width=32)
FLUX3_KLEIN = Flux3Klein(width=128, mlp_width=384, early_depth=1, joint_depth=2, text_width=8 * TEXT_WIDTH)
QWEN_IMAGE = QwenImage(width=128, mlp_width=512, depth=2, text_width=QWEN25_VL.width)


def weights(architecture, seed=0):
    """Float32 tensors by their names in ComfyUI's single files."""
    generator = torch.Generator().manual_seed(seed)

    def tensor(name, shape):
        noise = torch.randn(shape, generator=generator)
        if name.endswith(("embed_tokens.weight", "pad_token")):
            return noise
        if len(shape) > 1:
            return noise / math.sqrt(math.prod(shape[1:]))
        if name.endswith((".scale", ".lin")):  # Krea 2 adds these to 1, or to a modulation
            return 0.2 * noise
        return 0.1 * noise if name.endswith("bias") else 1 + 0.2 * noise

    return {name: tensor(name, shape) for name, shape in architecture.shapes().items()}


def save(tensors, path, prefix="", metadata=None):
    """Write `tensors` and return the file's path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({prefix + name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    return path
