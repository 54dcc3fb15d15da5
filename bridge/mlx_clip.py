"""A Qwen3 or Qwen3-VL text encoder on MLX as ComfyUI's CLIP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import comfy.model_management
import comfy.sd
import comfy.utils
import numpy as np
import torch
from comfy.supported_models_base import ClipTarget
from numpy.typing import NDArray

from ..checkpoints import Checkpoint
from ..checkpoints.memory import Plan, encoding_bytes, gigabytes, weight_bytes
from ..checkpoints.qwen import TextEncoder
from ..encoders.clip_tokenizer import Tokens, row_images, row_length, tokenizer_class
from ..encoders.image_processor import ImageProcessor
from ..encoders.passthrough import id_extras
from ..encoders.positions import text_positions
from ..encoders.prepared import CONDITIONING_KEY, VisionInput
from ..errors import QwenBridgeError
from ..families import IMAGE_PAD_ID, TURN_START_ID, EncoderUse, Family
from ..notices import notify
from . import budget, generation, machine
from .mlx_module import MlxModule, MlxPatcher
from .patches import EnginePatches

if TYPE_CHECKING:
    from ..engine.runtime import Floats
    from ..engine.text_encoder import Model

RESIDENT_SHARE = 1 / 4  # of the budget: a larger encoder is read layer by layer for each prompt instead
WRITING_RESERVE = 1_500_000_000  # bytes beside the weights, for the keys and values of a long reply
RECENT_PROMPTS = 4  # results kept, so that editing a prompt does not encode its negative again


class MlxEncoder(MlxModule):
    disable_offload = True  # keeps ComfyUI's dynamic memory management away

    def __init__(
        self,
        family: Family,
        key: str,
        checkpoint: Checkpoint[TextEncoder],
        quantize: str,
        precision: str,
        **placement: Any,
    ) -> None:
        from ..engine.text_encoder import Model

        plan = Plan(budget.mlx_precision(precision), "none" if quantize == "auto" else quantize)
        super().__init__(Model, checkpoint, plan, f"{key}.transformer.")
        self.family, self.use, self.quantize = family, family.encoder or EncoderUse(()), quantize
        self.dtypes = {torch.float32}
        self._layers = self.use.layers
        self._recent: dict[tuple[Any, ...], Floats] = {}
        size = weight_bytes(checkpoint, plan, self.held_names())
        # Judged before quantising: whoever asks for fewer bits is short of memory, and gains nothing if more stays.
        stored = weight_bytes(checkpoint, Plan(plan.precision), self.held_names())
        self.streamed = stored > RESIDENT_SHARE * machine.memory_budget()
        form = "as stored" if plan.quantize == "none" else f"at most {plan.quantize}"
        stay = "read layer by layer for each prompt" if self.streamed else "kept in memory while there is room"
        notify(f"{checkpoint.name}: {form}, computed in {plan.precision}, {gigabytes(size)}, {stay}.")

    def held_names(self) -> list[str]:
        depth = max(self.checkpoint.architecture.layer_numbers(self.use.layers))
        return [name for name in super().held_names() if int(name.split(".")[2]) < depth]  # model.layers.N

    def load(self, patches: EnginePatches) -> None:
        self._recent = {}
        super().load(patches)

    def reset_clip_options(self) -> None:
        self._layers = self.use.layers

    def set_clip_options(self, options: dict[str, Any]) -> None:
        if (layer := options.get("layer")) is None:
            return
        depth = self.checkpoint.architecture.decoder.depth
        if len(self.use.layers) > 1:
            notify(f"{self.family.title} reads fixed layers, so CLIP Set Last Layer changes nothing.")
        elif not -depth <= layer < 0:
            raise QwenBridgeError(f"CLIP Set Last Layer asks for layer {layer}. Choose one from -{depth} to -1.")
        else:
            self._layers = (layer,)

    def encode_token_weights(self, tokens: Tokens) -> tuple[torch.Tensor, None, dict[str, Any]]:
        extras = id_extras(self.family, tokens)
        ids = np.array(extras[CONDITIONING_KEY].prompt.ids)
        layers = self.checkpoint.architecture.layer_numbers(self._layers)
        if images := row_images(tokens):
            vision = ImageProcessor()([image[0].cpu().float().numpy() for image in images])
            states = self._states(ids, layers, 0, vision)
        else:
            length = row_length(tokens) if self.use.padded_length else 0
            key = (ids.tobytes(), *layers, length)
            states = self._recent.pop(key) if key in self._recent else self._states(ids, layers, length, None)
            self._recent = dict([*self._recent.items(), (key, states)][-RECENT_PROMPTS:])

        kept = np.ones(len(states), dtype=bool)
        turns = np.flatnonzero(ids == TURN_START_ID)
        if self.use.drops_system_turn and len(turns) > 1:
            kept[: turns[1]] = False
        if images and not tokens.get("keep_vision"):
            # The denoiser puts each reference's latent where its vision rows were.
            is_pad = ids == IMAGE_PAD_ID
            kept &= ~is_pad
            firsts = np.flatnonzero(is_pad)[np.cumsum([0, *vision.token_counts[:-1]])]
            extras["image_slots"] = [int(kept[:first].sum()) for first in firsts]
        return torch.from_numpy(states[kept])[None], None, extras

    def _states(self, ids: NDArray[np.int64], layers: list[int], length: int, vision: VisionInput | None) -> "Floats":
        from ..engine.runtime import release_cache, to_numpy

        model = self.engine_model
        self._admit(max(len(ids), length), vision)
        positions = text_positions(ids.tolist(), vision.token_grids if vision else ())
        images = (vision.pixel_values, vision.image_grid_thw) if vision else None
        progress = comfy.utils.ProgressBar(max(layers))
        try:
            states = to_numpy(model(ids, positions, layers, length, images, lambda: progress.update(1)))
        finally:
            model.memo.end_run(RESIDENT_SHARE * machine.memory_budget())
            release_cache()
        if not np.isfinite(states).all():
            raise QwenBridgeError(
                f"{self.checkpoint.name} gave NaN or infinite values in {self.plan.precision}. Lower a LoRA's "
                "strength, or set precision to float32. If that does not help, download the file again."
            )
        return states

    def _admit(self, tokens: int, vision: VisionInput | None) -> None:
        """Make room for a prompt, or refuse it: Metal aborts all of ComfyUI when memory runs out."""
        patches = len(vision.pixel_values) if vision else 0
        work = encoding_bytes(self.checkpoint, self.plan, tokens, patches)
        need, room = self.bytes_with(self.patches, self.plan) + work, machine.memory_budget()
        if need > room:
            remedy = "Use fewer references or a lower resolution for them" if vision else "Shorten the prompt"
            raise QwenBridgeError(
                f"Encoding {tokens:,} tokens needs about {gigabytes(need)}, and the machine has room for "
                f"{gigabytes(room)}. {remedy}."
            )
        budget.make_room(need, self)

    @contextmanager
    def writing(self) -> Iterator["Model"]:
        """The model with every layer in memory, as writing needs: each token passes through them all."""
        from ..engine.resident import Resident
        from ..engine.text_encoder import Model

        names = [name for name in self.checkpoint.tensors if not name.startswith("model.visual.")]
        if not self.streamed:
            budget.make_room(weight_bytes(self.checkpoint, self.plan, names) + WRITING_RESERVE, self)
            yield self.engine_model
            return
        plan = budget.choose_plan(self.checkpoint, self.quantize, self.plan.precision, WRITING_RESERVE, names)
        budget.make_room(weight_bytes(self.checkpoint, plan, names) + WRITING_RESERVE, self)
        writer = Resident(
            Model, self.checkpoint, plan, comfy.model_management.throw_exception_if_processing_interrupted
        )
        try:
            yield writer.load(self.patches, lambda: None)
        finally:
            writer.unload()

    def generate(self, tokens: Tokens, **options: Any) -> list[int]:
        return generation.generate(self, tokens, **options)


def load_clip(
    family: Family, key: str, checkpoint: Checkpoint[TextEncoder], quantize: str, precision: str
) -> comfy.sd.CLIP:
    """`key` is core's name for this encoder, which LoRA keys start with. No weights are read yet."""
    target = ClipTarget(tokenizer_class(family, key), MlxEncoder)
    target.params = {
        "family": family,
        "key": key,
        "checkpoint": checkpoint,
        "quantize": quantize,
        "precision": precision,
    }
    cpu = torch.device("cpu")
    # CLIP loads a model at once that starts on its load device, and would do so through core's patcher.
    placement = {"load_device": cpu, "offload_device": cpu, "initial_device": torch.device("meta")}
    clip = comfy.sd.CLIP(target, model_options=placement)
    clip.patcher = MlxPatcher(clip.cond_stage_model, comfy.model_management.get_torch_device(), cpu)
    clip.patcher.is_clip = True
    return clip
