"""What a family must say to be a ComfyUI MODEL on both engines. The defaults suit one that reads an encoder's rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from comfy.supported_models_base import BASE

from ..encoders.prepared import CONDITIONING_KEY
from ..errors import QwenBridgeError
from ..families import FAMILIES, MAX_REFERENCES, Family
from ..notices import notify

if TYPE_CHECKING:
    from ..engine.runtime import Floats
    from .origin import Origin

Entry = dict[str, Any]  # one conditioning as the guider holds it: its extras, and its tensor under "cross_attn"
Options = Mapping[str, Any]  # ComfyUI's `transformer_options`


@dataclass(frozen=True)
class Item:
    """One picture of a forward's batch."""

    latent: "Floats"  # [C, H, W]
    timestep: float
    text: "Floats"  # [T, text width]
    references: tuple["Floats", ...]
    conds: Mapping[str, Any]  # whatever else the model's `extra_conds` made
    options: Options


class Footprint(NamedTuple):
    tokens: int  # in the longest pass through the blocks
    cached_values: int  # numbers kept from step to step


class Bridge(ABC):
    family: ClassVar[Family]
    # Whether the model lists a fused weight's parts as weights too, because core's LoRA key map may not know them.
    lists_parts: ClassVar[bool] = False

    @abstractmethod
    def model_config(self, architecture: Any) -> BASE:
        """ComfyUI's configuration for a model of these dimensions."""

    @abstractmethod
    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        """Whether a model from a stock loader is of this family."""

    @abstractmethod
    def engine_arguments(self, item: Item) -> tuple[Any, ...]:
        """What the family's `Model` in `engine/` is called with."""

    def honours(self, patch: Any) -> bool:
        """Whether the MLX model does by itself what this block patch does on torch."""
        return False

    def without_cache(self) -> Options:
        """Options under which the model works through prompt and references at every step, to save memory."""
        return {}

    def check_options(self, entries: Sequence[Entry], options: Options) -> None:
        """Refuse or mention the family's own settings that MLX does not follow."""
        return

    def prepare(self, entries: Sequence[Entry], origin: "Origin", width: int, height: int) -> None:
        """Check a run's conditionings, and amend them in place, before any weights are loaded."""
        for entry in entries:
            self._check_text(entry, origin.text_width)
            self._check_references(entry.get("reference_latents") or [])

    def tokens(self, entry: Entry) -> tuple[int, int]:
        """Of a prepared conditioning's text, and of its references."""
        cells = sum(latent.shape[-2] * latent.shape[-1] for latent in entry.get("reference_latents") or [])
        return entry["cross_attn"].shape[1], cells * self.family.latent_scale**2 // self.family.token_side**2

    def footprint(self, architecture: Any, entries: Sequence[Entry], target: int, options: Options) -> Footprint:
        """What a run over `target` tokens needs beside the weights."""
        counts = [self.tokens(entry) for entry in entries]
        cached = sum(architecture.cached_values(*count) for count in counts)
        return Footprint(target + max(map(sum, counts), default=0), cached)

    def check_family(self, entry: Entry, remedy: str) -> None:
        prepared = entry.get(CONDITIONING_KEY)
        if prepared is not None and prepared.prompt.family != self.family.name:
            raise QwenBridgeError(
                f"The prompt was tokenized for {FAMILIES[prepared.prompt.family].title}, "
                f"but the model is {self.family.title}. {remedy}"
            )

    def _check_text(self, entry: Entry, text_width: int) -> None:
        remedy = (
            f"Choose {fitting_encoder(self.family, text_width)} as the loader's text_encoder_name, and use its CLIP."
        )
        found = entry["cross_attn"].shape[-1]
        if found == 1:
            raise QwenBridgeError(
                f"The conditioning holds token ids alone, and {self.family.title} needs a text encoder. {remedy}"
            )
        self.check_family(entry, remedy)
        if found != text_width:
            raise QwenBridgeError(
                f"The conditioning is {found} wide, and this {self.family.title} model takes {text_width}. {remedy}"
            )

    def _check_references(self, latents: Sequence[torch.Tensor]) -> None:
        family = self.family
        if latents and family.reference_rule is None:
            raise QwenBridgeError(f"{family.title} takes no reference images. Remove the ReferenceLatent node.")
        if len(latents) > MAX_REFERENCES:
            raise QwenBridgeError(f"There are {len(latents)} references. The limit is {MAX_REFERENCES}: use fewer.")
        for number, latent in enumerate(latents, 1):
            if latent.ndim != 4 or latent.shape[1] != family.latent_channels:
                raise QwenBridgeError(
                    f"Reference {number} has the shape {list(latent.shape)}, and {family.title}'s latents have "
                    f"{family.latent_channels} channels. Encode it with {family.official_vae}."
                )
            if len(latent) > 1:
                notify(
                    f"Reference {number} is a batch of {len(latent)}, so each new picture sees only one of them. "
                    "To show it all, give the batch to QwenBridge Images."
                )


def encoder_width(family: Family, text_width: int) -> int:
    """The hidden width of the encoder whose layers, joined, are `text_width` wide."""
    return text_width // len(family.encoder.layers) if family.encoder else 0


def fitting_encoder(family: Family, text_width: int) -> str:
    width = encoder_width(family, text_width)
    official = dict(family.official_encoders)
    return official.get(
        width, f"an encoder of width {width} (the released models take {' or '.join(official.values())})"
    )
