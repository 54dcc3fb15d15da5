"""The settings that the loaders share."""

from comfy_api.latest import io

from ..bridge.machine import ENGINES
from ..bridge.rgb_vae import VAE_CHANNELS
from ..checkpoints.memory_plan import PRECISIONS, QUANTIZE_CHOICES


def engine_inputs() -> list[io.Combo.Input]:
    return [
        io.Combo.Input(
            "engine",
            options=list(ENGINES),
            tooltip="auto is MLX on Apple Silicon and ComfyUI's own torch models elsewhere.",
        ),
        io.Combo.Input(
            "quantize",
            options=list(QUANTIZE_CHOICES),
            tooltip="Bits per weight on MLX. auto keeps the file as it is if that fits, else takes 8 bits if that "
            "fits, else streams it from the disk. No layer is ever widened. It has no effect on torch.",
        ),
        io.Combo.Input(
            "precision",
            options=list(PRECISIONS),
            tooltip="The number type for the arithmetic. On MLX auto is bfloat16, or float16 on an M1 or M2 "
            "where there is room for that.",
        ),
    ]


def vae_channels_input() -> io.Combo.Input:
    return io.Combo.Input(
        "vae_channels",
        options=list(VAE_CHANNELS),
        optional=True,
        tooltip="For a VAE that decodes transparency: rgba keeps it, and rgb lays the picture over white, "
        "as upscalers, detailers and stitchers need. Other VAEs always give RGB.",
    )
