"""Qwen-Image 2.1's VAE on MLX, as ComfyUI's VAE.

Each call reads the half that it needs from the file and lets go of it again, so there is nothing to unload.
"""

from typing import Any, Literal

import comfy.model_management
import comfy.sd
import comfy.utils
import numpy as np
import torch
from comfy.model_patcher import ModelPatcher

from ... import host
from ...bridge import machine, torch_engine
from ...bridge.machine import Engine
from ...bridge.torch_tensors import dense_state_dict
from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.memory import Plan
from ...checkpoints.memory_plan import mlx_precision
from ...errors import QwenBridgeError
from ...families import QWEN_IMAGE_21
from ...notices import notify
from .tensors import PIXEL_CHANNELS, QwenImage21Vae

_SCALE = QWEN_IMAGE_21.latent_scale

Direction = Literal["encode", "decode"]


def load_vae(checkpoint: Checkpoint[Any], engine: Engine, precision: str) -> comfy.sd.VAE:
    """On MLX no weights are read yet."""
    device = None
    if engine.name == "torch" and machine.torch_device("VAE").type == "mps":
        device, engine = torch.device("cpu"), machine.choose_engine("auto")
        place = "MLX" if engine.name == "mlx" else "the CPU"
        notify(f"{QWEN_IMAGE_21.title}'s VAE is reported to encode wrongly on MPS, so it runs on {place}.")
    if engine.name == "mlx":
        return MlxVae(Autoencoder(checkpoint, Plan(mlx_precision(precision))))
    torch_engine.require_family(QWEN_IMAGE_21)
    return torch_engine.load_vae(checkpoint, device)


class Autoencoder(torch.nn.Module):
    """Stands where ComfyUI expects the torch model. Batches are [B, C, H, W], pictures in -1..1."""

    def __init__(self, checkpoint: Checkpoint[QwenImage21Vae], plan: Plan) -> None:
        super().__init__()
        self.checkpoint, self.plan = checkpoint, plan

    def encode(self, pictures: torch.Tensor) -> torch.Tensor:
        return self._checked("encode", pictures, pictures.shape[2])

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return self._checked("decode", latents, latents.shape[2] * _SCALE)

    def working_bytes(self, width: int, height: int) -> int:
        pictures = 3 * 4 * PIXEL_CHANNELS * width * height  # three float32 copies on the way in or out
        return self.checkpoint.architecture.working_values(width, height) * self.plan.activation_size + pictures

    def _checked(self, direction: Direction, batch: torch.Tensor, picture_rows: int) -> torch.Tensor:
        from ...engine.runtime import release_cache

        if not batch.isfinite().all():
            raise QwenBridgeError(
                f"What the VAE is to {direction} holds NaN or infinite values. Check the node that made it."
            )
        try:
            result = self._run(direction, batch, comfy.utils.ProgressBar(len(batch) * picture_rows))
        except comfy.model_management.InterruptProcessingException as cancel:
            raise cancel.with_traceback(None) from None  # its frames would keep the weights past the release below
        finally:
            release_cache()
        if not result.isfinite().all():
            remedy = "" if self.plan.precision == "float32" else "Set precision to float32. If that does not help: "
            raise QwenBridgeError(
                f"The VAE gave NaN or infinite values in {self.plan.precision}. "
                f"{remedy}{self.checkpoint.name} may be damaged, so download it again."
            )
        return result

    def _run(self, direction: Direction, batch: torch.Tensor, progress: comfy.utils.ProgressBar) -> torch.Tensor:
        from ...engine.runtime import Runtime
        from ...engine.weights import Weights
        from .autoencoder import Decoder, Encoder

        runtime = Runtime(self.plan.precision, comfy.model_management.throw_exception_if_processing_interrupted)
        weights = Weights(self.checkpoint, self.plan, runtime).streamed()
        half = Encoder(weights) if direction == "encode" else Decoder(weights)
        results = [half(item, progress.update) for item in batch.detach().float().cpu().movedim(1, -1).numpy()]
        return torch.from_numpy(np.stack(results)).movedim(-1, 1)


class MlxVae(host.PixelVae):
    def __init__(self, model: Autoencoder) -> None:
        super().__init__(device=torch.device("cpu"), dtype=torch.float32)
        self.first_stage_model = model
        # Asking for room on the main device makes ComfyUI unload the models there when memory is short.
        self.patcher = ModelPatcher(model, comfy.model_management.get_torch_device(), torch.device("cpu"))
        self.memory_used_encode = lambda shape, dtype: model.working_bytes(shape[-1], shape[-2])
        self.memory_used_decode = lambda shape, dtype: model.working_bytes(shape[-1] * _SCALE, shape[-2] * _SCALE)
        self.latent_channels = QWEN_IMAGE_21.latent_channels
        self.downscale_ratio = self.upscale_ratio = _SCALE
        self.output_channels = PIXEL_CHANNELS
        self.pad_channel_value = 1.0  # RGB is opaque

    def vae_encode_crop_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        height, width, channels = pixels.shape[-3:]
        if min(width, height) < _SCALE:
            raise QwenBridgeError(
                f"The image is {width} x {height}, and this VAE needs {_SCALE} pixels each way. Enlarge it."
            )
        # Core would fill a grey image's green and blue as it fills alpha.
        return super().vae_encode_crop_pixels(pixels.expand(-1, -1, -1, 3) if channels == 1 else pixels)

    def decode(self, samples_in: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        if samples_in.shape[1] != self.latent_channels:
            raise QwenBridgeError(
                f"This latent has {samples_in.shape[1]} channels, and {QWEN_IMAGE_21.title}'s have "
                f"{self.latent_channels}. Decode it with the VAE of the model that made it."
            )
        return super().decode(samples_in, *args, **options)

    def encode_tiled(self, pixel_samples: torch.Tensor, *tiling: Any, **named_tiling: Any) -> torch.Tensor:
        _explain_tiles()
        return self.encode(pixel_samples)

    def decode_tiled(self, samples: torch.Tensor, *tiling: Any, **named_tiling: Any) -> torch.Tensor:
        _explain_tiles()
        return self.decode(samples)

    def get_sd(self) -> dict[str, torch.Tensor]:
        """For the nodes that save a VAE."""
        return dense_state_dict(self.first_stage_model.checkpoint)


def _explain_tiles() -> None:
    notify("This VAE always works in strips that leave no seams, so the tile size and overlap have no effect.")
