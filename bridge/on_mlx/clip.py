"""A text encoder on MLX as ComfyUI's CLIP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import comfy.model_management
import comfy.sd
import comfy.utils
import numpy as np
import torch
from comfy.supported_models_base import ClipTarget

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.memory_plan import Job
from ...checkpoints.qwen import TextEncoder, require_tower
from ...encoders.clip_tokenizer import Tokens, rows_cut, sequence_images, sequence_length, tokenizer_class
from ...encoders.image_processor import ImageProcessor
from ...encoders.passthrough import id_extras
from ...encoders.positions import text_positions
from ...encoders.prepared import CONDITIONING_KEY, VisionInput
from ...engine.step import Floats, Ids
from ...errors import QwenBridgeError
from ...families import IMAGE_PAD_ID, Family
from ...notices import warn
from .. import memory
from ..lora.patches import EnginePatches
from . import generation
from .module import MlxModule
from .patcher import MlxPatcher

if TYPE_CHECKING:
    from ...engine.text_encoder import Model

RECENT_PROMPTS = 4  # results kept, so that editing a prompt does not encode its negative again


class MlxEncoder(MlxModule):
    disable_offload = True  # keeps ComfyUI's dynamic memory management away

    def __init__(
        self, family: Family, checkpoint: Checkpoint[TextEncoder], quantize: str, precision: str, **placement: Any
    ) -> None:
        from ...engine.text_encoder import Model

        assert family.encoder is not None
        job, key = Job.encoding(checkpoint, family.encoder.layers), _key(family, checkpoint)
        super().__init__(Model, job, memory.choose_plan(job, quantize, precision), f"{key}.transformer.")
        self.family, self.use, self.quantize = family, family.encoder, quantize
        self.dtypes = {torch.float32}
        self.reset_clip_options()
        self._recent: dict[tuple[Any, ...], Floats] = {}

    def load(self, patches: EnginePatches) -> None:
        self._recent = {}
        super().load(patches)

    def reset_clip_options(self) -> None:
        self._layers, self._final_norm = self.use.layers, self.use.final_norm

    def set_clip_options(self, options: dict[str, Any]) -> None:
        if (layer := options.get("layer")) is None:
            return
        depth = self.checkpoint.architecture.decoder.depth
        if len(self.use.layers) > 1:
            warn(f"{self.family.title} reads fixed layers, so CLIP Set Last Layer changes nothing.")
        elif not -depth <= layer < 0:
            raise QwenBridgeError(f"CLIP Set Last Layer asks for layer {layer}. Choose one from -{depth} to -1.")
        else:
            self._layers, self._final_norm = (layer,), False  # as in core, even for the last

    def encode_token_weights(self, tokens: Tokens) -> tuple[torch.Tensor, None, dict[str, Any]]:
        extras = id_extras(self.family, tokens)
        ids = np.array(extras[CONDITIONING_KEY].prompt.ids)
        layers = self.checkpoint.architecture.layer_numbers(self._layers)
        if images := sequence_images(tokens):
            require_tower(self.checkpoint)
            processor = ImageProcessor.of_stock_nodes(self.family)
            vision = processor([image[0].cpu().float().numpy() for image in images])
            states = self._states(ids, layers, 0, vision)
        else:
            length = sequence_length(tokens) if self.use.reads_pads else 0
            key = (ids.tobytes(), *layers, length, self._final_norm)
            states = self._recent.pop(key) if key in self._recent else self._states(ids, layers, length, None)
            self._recent = dict([*self._recent.items(), (key, states)][-RECENT_PROMPTS:])

        kept = np.ones(len(states), dtype=bool)
        kept[: rows_cut(self.family, ids.tolist())] = False
        if images and self.use.drops_image_rows and not tokens.get("keep_vision"):
            is_pad = ids == IMAGE_PAD_ID
            kept &= ~is_pad
            firsts = np.flatnonzero(is_pad)[np.cumsum([0, *vision.token_counts[:-1]])]
            extras["image_slots"] = [int(kept[:first].sum()) for first in firsts]
        return torch.from_numpy(states[kept])[None], None, extras

    def _states(self, ids: Ids, layers: list[int], length: int, vision: VisionInput | None) -> Floats:
        from ...engine.runtime import memory_limit, to_numpy

        model = self.engine_model
        limit = memory.admit_encoding(self, max(len(ids), length), len(vision.pixel_values) if vision else 0)
        positions = text_positions(ids.tolist(), vision.token_grids if vision else ())
        images = (vision.pixel_values, vision.image_grid_thw) if vision else None
        progress = comfy.utils.ProgressBar(max(layers))
        try:
            with self.computing(), memory_limit(limit):
                states = model(
                    ids, positions, layers, length, images, lambda: progress.update(1), self.use.pad_position
                )
                states = to_numpy(model.final_norm(states) if self._final_norm else states)
        finally:
            memory.end_run(self)
        if not np.isfinite(states).all():
            raise QwenBridgeError(
                f"{self.checkpoint.name} gave NaN or infinite values in {self.plan.precision}. Lower a LoRA's "
                "strength, or set precision to float32. If that does not help, download the file again."
            )
        return states

    @contextmanager
    def generating(self, prompt: int, patches: int, reply: int) -> Iterator["Model"]:
        """The model with as many layers in memory as fit, and room for a prompt and a reply of so many tokens."""
        from ...engine.resident import Resident
        from ...engine.text_encoder import Model

        if (admitted := memory.admit_generation(self, self.quantize, prompt, patches, reply)) is None:
            try:
                yield self.engine_model
            finally:
                self.resident.end_run()  # the vision tower is streamed even so
            return
        whole = Resident(Model, *admitted, comfy.model_management.throw_exception_if_processing_interrupted)
        try:
            yield whole.load(self.patches, lambda: None)
        finally:
            whole.unload()

    def generate(self, tokens: Tokens, **options: Any) -> list[int]:
        return generation.generate(self, tokens, **options)


def _key(family: Family, checkpoint: Checkpoint[TextEncoder]) -> str:
    return family.encoder_key(checkpoint.architecture.decoder.width)


def load_clip(family: Family, checkpoint: Checkpoint[TextEncoder], quantize: str, precision: str) -> comfy.sd.CLIP:
    """No weights are read yet."""
    target = ClipTarget(tokenizer_class(family, _key(family, checkpoint)), MlxEncoder)
    target.params = {"family": family, "checkpoint": checkpoint, "quantize": quantize, "precision": precision}
    cpu = torch.device("cpu")
    # CLIP loads a model at once that starts on its load device, and would do so through core's patcher.
    placement = {"load_device": cpu, "offload_device": cpu, "initial_device": torch.device("meta")}
    clip = comfy.sd.CLIP(target, model_options=placement)
    clip.patcher = MlxPatcher(clip.cond_stage_model, comfy.model_management.get_torch_device(), cpu)
    clip.patcher.is_clip = True
    return clip
