"""Any VAE on MLX as ComfyUI's VAE, and the memory that it may take.

Each call reads the half that it needs from the file and lets go of it again, so there is nothing to unload.
"""

import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ... import host
from ...checkpoints.architecture import Direction, Vae
from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.memory import Plan, gigabytes
from ...errors import TORCH_MARK, QwenBridgeError
from ...families import titles
from ...notices import notify, warn
from .. import machine, memory
from ..torch_tensors import dense_state_dict
from . import metal_errors

# Each is built from `Weights` and a size of strips, then called with one picture or latent and a counter of rows.
Halves = Mapping[Direction, Callable[..., Any]]

_CPU = torch.device("cpu")
_FLOAT = 4  # bytes
_STRIP_SIZES = 12  # each half of the one before, so that the last leaves any VAE its fewest rows
_CACHED_STRIPS = 12  # freed buffers that MLX may keep for reuse: about what one convolution takes
_BATCH_COPIES = 3  # the pictures, and two steps of arithmetic on them on the way in or out
_BLENDING_COPIES = 5  # of the batch, while ComfyUI averages its three ways of tiling it


@dataclass(frozen=True)
class VaeJob:
    """A batch of pictures to encode or decode."""

    checkpoint: Checkpoint[Vae]
    direction: Direction
    width: int
    height: int
    batch: int = 1
    beside: int = 0  # bytes that the caller holds meanwhile

    @classmethod
    def of(cls, checkpoint: Checkpoint[Vae], direction: Direction, shape: torch.Size) -> "VaeJob":
        """For pictures or latents of [B, C, H, W]."""
        scale = checkpoint.architecture.scale if direction == "decode" else 1
        return cls(checkpoint, direction, shape[-1] * scale, shape[-2] * scale, shape[0])

    @property
    def strip_sizes(self) -> list[int]:
        """The largest, and fastest, first."""
        return [self.checkpoint.architecture.strip_values >> halvings for halvings in range(_STRIP_SIZES)]

    @property
    def picture_bytes(self) -> int:
        """Of one picture and its latent."""
        vae, pixels = self.checkpoint.architecture, self.width * self.height
        return _FLOAT * (pixels * vae.pixel_channels + pixels // vae.scale**2 * vae.latent_channels)

    def need(self, strip_values: int) -> int:
        """An upper estimate in bytes: the weights, the work on one picture, and the whole batch before and after."""
        vae, tensors = self.checkpoint.architecture, self.checkpoint.tensors
        weights = sum(
            math.prod((*shape[:2], *shape[2:][-2:]))  # of a kernel, one frame is held
            * (2 if shape[-2:] == (3, 3) and vae.keeps_bfloat16(tensors[name]) else _FLOAT)
            for name, shape in vae.half_shapes(f"{self.direction}r").items()
        )
        work = vae.working_values(self.direction, self.width, self.height, strip_values) + _CACHED_STRIPS * strip_values
        return weights + _FLOAT * work + (_BATCH_COPIES * self.batch + 1) * self.picture_bytes + self.beside

    @property
    def least(self) -> int:
        return self.need(self.strip_sizes[-1])

    def fits(self) -> bool:
        return self.least <= machine.memory_budget()

    def require_room(self) -> None:
        if self.fits():
            return
        what = f"{self.batch} pictures of " if self.batch > 1 else "a tile of " if self.beside else ""
        raise QwenBridgeError(
            f"To {self.direction} {what}{self.width} x {self.height}, the VAE needs about {gigabytes(self.least)}, and "
            f"the machine has room for {gigabytes(machine.memory_budget())}. {self._remedy()}"
        )

    def _remedy(self) -> str:
        if self.beside:
            return "Use a smaller tile_size, a smaller picture or a smaller batch."
        vae, single = self.checkpoint.architecture, replace(self, batch=1)
        if single.fits():
            spare = machine.memory_budget() - single.least
            return f"A batch of {1 + spare // (_BATCH_COPIES * self.picture_bytes)} fits."
        for share in range(31, 0, -1):
            width, height = (max(32, side * share // 32 // 32 * 32) for side in (self.width, self.height))
            if replace(single, width=width, height=height).fits():
                tiled = f" For a larger one, use VAE {self.direction.title()} (Tiled)." if vae.keeps_whole_maps else ""
                return f"One picture of {width} x {height} fits.{tiled}"
        return f"No picture fits. Raise {machine.BUDGET_VARIABLE}, or unset it."


class Autoencoder(torch.nn.Module):
    """Stands where ComfyUI expects the torch model. Batches are [B, C, H, W], pictures in -1..1."""

    def __init__(self, checkpoint: Checkpoint[Vae], halves: Callable[[], Halves]) -> None:
        super().__init__()
        self.checkpoint, self.halves = checkpoint, halves
        self._tiling_bytes = 0

    def encode(self, pictures: torch.Tensor) -> torch.Tensor:
        return self._checked("encode", pictures)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return self._checked("decode", latents)

    def room_to_ask_for(self, direction: Direction, shape: torch.Size) -> int:
        """Before it cuts tiles, ComfyUI asks for the whole picture's. Each tile makes its own room."""
        return self._tiling_bytes or VaeJob.of(self.checkpoint, direction, shape).least

    @contextmanager
    def in_tiles(self, whole: VaeJob) -> Iterator[None]:
        """While ComfyUI calls it tile by tile. ComfyUI then holds the whole, and shows the progress."""
        self._tiling_bytes = _BLENDING_COPIES * whole.batch * whole.picture_bytes
        try:
            yield
        finally:
            self._tiling_bytes = 0

    def _checked(self, direction: Direction, batch: torch.Tensor) -> torch.Tensor:
        from ...engine.runtime import release_cache

        job = replace(VaeJob.of(self.checkpoint, direction, batch.shape), beside=self._tiling_bytes)
        job.require_room()
        if not all(item.isfinite().all() for item in batch):
            raise QwenBridgeError(
                f"What the VAE is to {direction} holds NaN or infinite values. Check the node that made it."
            )
        try:
            with metal_errors.explained():
                result = self._run(job, batch, self._admitted_strips(job))
        finally:
            traceback.clear_frames(sys.exc_info()[2])  # after a cancel or an error, they would keep the weights
            release_cache()
        if not all(item.isfinite().all() for item in result):
            raise QwenBridgeError(
                f"The VAE gave NaN or infinite values. {self.checkpoint.name} may be damaged, so download it again."
            )
        return result

    def _admitted_strips(self, job: VaeJob) -> int:
        """Other models leave only if the smallest strips need that. The strips are then as large as fit beside them."""
        memory.make_room(job.least, self)  # a tile comes here without a request
        room = machine.memory_budget() - sum(loaded.nbytes for loaded in host.loaded_models())
        room = min(room, comfy.model_management.get_free_memory(_CPU))
        return next((size for size in job.strip_sizes if job.need(size) <= room), job.strip_sizes[-1])

    def _run(self, job: VaeJob, batch: torch.Tensor, strip_values: int) -> torch.Tensor:
        from ...engine.autoencoder import vae_runtime
        from ...engine.weights import Weights

        poll = comfy.model_management.throw_exception_if_processing_interrupted
        runtime = vae_runtime(poll, _CACHED_STRIPS * strip_values * _FLOAT)
        weights = Weights(self.checkpoint, Plan(runtime.precision), runtime).streamed()
        half, vae = self.halves()[job.direction](weights, strip_values), self.checkpoint.architecture
        on_rows = (lambda count: None) if self._tiling_bytes else comfy.utils.ProgressBar(job.batch * job.height).update
        scale, channels = (vae.scale, vae.latent_channels) if job.direction == "encode" else (1, vae.pixel_channels)
        result = torch.empty(job.batch, channels, job.height // scale, job.width // scale, dtype=torch.float32)
        for index, item in enumerate(batch.detach()):
            result[index] = torch.from_numpy(half(item.float().cpu().movedim(0, -1).numpy(), on_rows)).movedim(-1, 0)
        return result


class MlxVae(host.PixelVae):
    """It takes a batch in one call. Core would split it, as if each picture needed the whole estimate."""

    def __init__(self, checkpoint: Checkpoint[Vae], halves: Callable[[], Halves]) -> None:
        """`halves` is called only when they are needed, so that loading imports no model."""
        super().__init__(device=_CPU, dtype=torch.float32)
        self.checkpoint, vae = checkpoint, checkpoint.architecture
        model = self.first_stage_model = Autoencoder(checkpoint, halves)
        # Asking for room on the main device makes ComfyUI unload the models there when the system's memory is short.
        self.patcher = ModelPatcher(self.first_stage_model, comfy.model_management.get_torch_device(), _CPU)
        self.memory_used_encode = lambda shape, dtype: model.room_to_ask_for("encode", shape)
        self.memory_used_decode = lambda shape, dtype: model.room_to_ask_for("decode", shape)
        self.latent_channels, self.output_channels = vae.latent_channels, vae.pixel_channels
        self.latent_dim = 3 if vae.has_frames else 2
        self.downscale_ratio = self.upscale_ratio = vae.scale
        self.pad_channel_value = 1.0  # RGB is opaque

    def vae_encode_crop_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        height, width, channels = pixels.shape[-3:]
        if min(width, height) < (scale := self.checkpoint.architecture.scale):
            raise QwenBridgeError(
                f"The image is {width} x {height}, and this VAE needs {scale} pixels each way. Enlarge it."
            )
        # Core would fill a grey image's green and blue as it fills alpha.
        return super().vae_encode_crop_pixels(pixels.expand(-1, -1, -1, 3) if channels == 1 else pixels)

    def encode(self, pixel_samples: torch.Tensor) -> torch.Tensor:
        pictures = self._pictures(pixel_samples)
        self._request(VaeJob.of(self.checkpoint, "encode", pictures.shape))
        latents = self.first_stage_model.encode(self.process_input(pictures))
        latents = latents.unsqueeze(2) if self.latent_dim == 3 else latents
        return latents.to(self.output_device, self.vae_output_dtype())

    def decode(self, samples_in: torch.Tensor, vae_options: Any = None) -> torch.Tensor:
        latents = self._latents(samples_in)
        self._request(VaeJob.of(self.checkpoint, "decode", latents.shape))
        pictures: torch.Tensor = self.process_output(self.first_stage_model.decode(latents))
        pictures = pictures.unsqueeze(2) if self.latent_dim == 3 else pictures  # as core's, for the node to flatten
        return pictures.to(self.output_device, self.vae_output_dtype()).movedim(1, -1)

    def encode_tiled(self, pixel_samples: torch.Tensor, *tiling: Any, **named_tiling: Any) -> torch.Tensor:
        job = VaeJob.of(self.checkpoint, "encode", self._pictures(pixel_samples).shape)
        if not _needs_tiles(job):
            return self.encode(pixel_samples)
        with self.first_stage_model.in_tiles(job):
            return super().encode_tiled(pixel_samples, *tiling, **named_tiling)

    def decode_tiled(self, samples: torch.Tensor, *tiling: Any, **named_tiling: Any) -> torch.Tensor:
        latents = self._latents(samples)
        job = VaeJob.of(self.checkpoint, "decode", latents.shape)
        if not _needs_tiles(job):
            return self.decode(latents)
        with self.first_stage_model.in_tiles(job):
            return super().decode_tiled(latents, *tiling, **named_tiling)

    def get_sd(self) -> dict[str, torch.Tensor]:
        """For the nodes that save a VAE."""
        return dense_state_dict(self.checkpoint)

    def _pictures(self, images: torch.Tensor) -> torch.Tensor:
        return self.vae_encode_crop_pixels(images).movedim(-1, 1)

    def _latents(self, samples: torch.Tensor) -> torch.Tensor:
        if samples.shape[1] != self.latent_channels:
            raise QwenBridgeError(
                f"This latent has {samples.shape[1]} channels, and {titles(self.checkpoint.architecture.fits, 'or')}'s "
                f"have {self.latent_channels}. Decode it with the VAE of the model that made it."
            )
        if self.latent_dim == 3 and samples.ndim == 5 and samples.shape[2] > 1:
            raise QwenBridgeError(
                f"This latent is a video of {samples.shape[2]} latent frames, and on MLX this VAE decodes only single "
                f"pictures. Decode it with the VAE from Load VAE, with {TORCH_MARK} in that node's title."
            )
        return samples[:, :, 0] if samples.ndim == 5 else samples  # a video's first frame, as core takes it

    def _request(self, job: VaeJob) -> None:
        job.require_room()  # before anything is unloaded for it
        memory.make_room(job.least, self.first_stage_model)
        comfy.model_management.load_models_gpu([self.patcher], memory_required=job.least)


def _needs_tiles(job: VaeJob) -> bool:
    """Tiles do nothing for a batch that is too large. That is refused, with one that fits."""
    if (job := replace(job, batch=1)).fits() or not job.checkpoint.architecture.keeps_whole_maps:
        notify("This VAE works in strips that leave no seams, so the tile size and overlap have no effect.")
        return False
    warn(f"The whole picture needs {gigabytes(job.least)}, so ComfyUI cuts it into tiles, whose colours may differ.")
    return True
