"""What a family must say to be a ComfyUI MODEL on both engines. The defaults suit one that has a text encoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import Any, ClassVar, NamedTuple

import torch
from comfy.model_patcher import ModelPatcher
from comfy.supported_models_base import BASE

from .. import host
from ..checkpoints.architecture import Denoiser
from ..checkpoints.checkpoint import Checkpoint
from ..encoders.prepared import CONDITIONING_KEY
from ..engine.step import Floats, Hook, Step
from ..errors import QwenBridgeError, refuse
from ..families import CLEAN_REFERENCES, FAMILIES, METHOD_KEY, Family
from ..notices import warn
from .control import ControlBridge, family_of
from .machine import Engine
from .nag import is_nag

Cond = dict[str, Any]  # one conditioning as the guider holds it: its extras, and its tensor under "cross_attn"
Options = Mapping[str, Any]  # ComfyUI's `transformer_options`


class Footprint(NamedTuple):
    tokens: int  # in the longest pass through the blocks
    cached_values: int  # numbers kept from step to step
    patches: int = 0  # the most that the model's own vision tower sees at once


@dataclass(frozen=True)
class Origin:
    """Which family, engine and file a MODEL has."""

    bridge: "Bridge"
    engine: Engine
    text_width: int
    file_name: str | None = None  # as the loader lists it
    metadata: Mapping[str, str] = field(default_factory=dict)
    checkpoint: Checkpoint[Any] | None = None  # None for a model from a stock loader


class Bridge(ABC):
    architecture: ClassVar[type[Denoiser]]
    control: ClassVar[ControlBridge | None] = None
    has_references_in_prompt: ClassVar[bool] = False  # and not among the picture's tokens
    timestep_scale: ClassVar[int] = 1  # ComfyUI calls the model with sigma times this
    # Whether the model lists a fused weight's parts as weights too, because core's LoRA key map may not know them.
    lists_parts: ClassVar[bool] = False
    options_read: ClassVar[tuple[str, ...]] = ()  # the family's own keys in `transformer_options`
    # Keys of a conditioning that only the family's torch model reads, each with the name that a refusal calls it by.
    refused_extras: ClassVar[Mapping[str, str]] = {}
    text_width_key: ClassVar[str] = "context_in_dim"  # in a stock model's `unet_config`

    @property
    def family(self) -> Family:
        return self.architecture.family

    @abstractmethod
    def model_config(self, architecture: Any) -> BASE:
        """ComfyUI's configuration for a model of these dimensions."""

    @abstractmethod
    def recognises(self, unet_config: Mapping[str, Any]) -> bool:
        """Whether a model from a stock loader is of this family."""

    def text_width(self, unet_config: Mapping[str, Any]) -> int:
        """Of a model from a stock loader. Token ids are one number wide."""
        return int(unet_config.get(self.text_width_key, 1))

    def variant(self, unet_config: Mapping[str, Any]) -> str | None:
        """The model's recipe, in a family whose variants differ in their tensors."""
        return None

    def torch_encoder(self, key: str, found: Mapping[str, Any]) -> type | None:
        """ComfyUI's class for the text encoder, given what `llama_detect` found. A `hand_over` needs none."""
        return None

    def patch_on_torch(self, model: ModelPatcher) -> None:
        """Mend the torch engine's model where core's differs from the authors'."""
        return

    def step(self, step: Step[Floats], conds: Mapping[str, Any], options: Options) -> Step[Any]:
        """Add to a step what only this family takes. `conds` is whatever the model's `extra_conds` made."""
        return replace(step, clean_references=conds.get("ref_latents_method") == CLEAN_REFERENCES)

    def translate(self, patch: host.BlockPatch) -> Hook | None:
        """The hook that does on MLX what a node's patch does on torch, if there is one."""
        return None

    def hooks(self, options: Options) -> tuple[Hook, ...]:
        """Every patch in `options` is translated or refused by name, but for those that a step has fields for."""

        def has_a_field(patch: host.BlockPatch) -> bool:
            return family_of(patch) == self.family or (is_nag(patch) and self.family.takes_nag)

        others = filterfalse(has_a_field, host.block_patches(options))
        return tuple(self.translate(patch) or _refuse_patch(patch) for patch in others)

    def without_cache(self) -> Options:
        """Options under which the model works through prompt and references at every step, to save memory."""
        return {}

    def check_options(self, conds: Sequence[Cond], options: Options) -> None:
        """Refuse or mention the family's own settings that MLX does not follow."""
        return

    def check_sampling(self, unet_config: Mapping[str, Any], sampler: str, sigmas: torch.Tensor) -> None:
        """Refuse or mention a sampler or a schedule that does not suit the model, on either engine."""
        return

    def prepare(self, conds: Sequence[Cond], origin: Origin, width: int, height: int) -> None:
        """Check a run's conditionings, and amend them in place, before any weights are loaded."""
        for cond in conds:
            self._check_text(cond, origin.text_width)
            self._check_references(cond.get("reference_latents") or [])

    def tokens(self, cond: Cond) -> tuple[int, int]:
        """Of a prepared conditioning's text, and of its references."""
        cells = sum(latent.shape[-2] * latent.shape[-1] for latent in cond.get("reference_latents") or [])
        return cond["cross_attn"].shape[1], cells * self.family.latent_scale**2 // self.family.token_side**2

    def footprint(self, architecture: Any, conds: Sequence[Cond], target: int, options: Options) -> Footprint:
        """What a run over `target` tokens needs beside the weights. Each of `conds` has one picture's references."""
        counts = [self.tokens(cond) for cond in conds]
        cached = architecture.schedule_values + sum(architecture.cached_values(*count) for count in counts)
        return Footprint(target + max(map(sum, counts), default=0), cached)

    def check_family(self, cond: Cond, remedy: str) -> None:
        prepared = cond.get(CONDITIONING_KEY)
        if prepared is not None and prepared.prompt.family != self.family.name:
            raise QwenBridgeError(
                f"The prompt was tokenized for {FAMILIES[prepared.prompt.family].title}, "
                f"but the model is {self.family.title}. {remedy}"
            )

    def _check_text(self, cond: Cond, text_width: int) -> None:
        family = self.family
        remedy = f"Choose {family.fitting_encoder(text_width)} as the loader's text_encoder_name, and use its CLIP."
        found = cond["cross_attn"].shape[-1]
        if found == 1:
            raise QwenBridgeError(
                f"The conditioning holds token ids alone, and {family.title} needs a text encoder. {remedy}"
            )
        self.check_family(
            cond,
            f"Use the CLIP of this model's loader, or set the Text Encoder Loader's family to {family.name}, "
            f"with {family.fitting_encoder(text_width)}.",
        )
        if found != text_width:
            raise QwenBridgeError(
                f"The conditioning is {found} wide, and this {family.title} model takes {text_width}. {remedy}"
            )

    def _check_references(self, latents: Sequence[torch.Tensor]) -> None:
        family = self.family
        if latents and family.reference_rule is None:
            raise QwenBridgeError(
                f"{family.title} takes no reference images. Remove the node that adds them, such as ReferenceLatent."
            )
        if len(latents) > (limit := family.max_references):
            raise QwenBridgeError(f"There are {len(latents)} references. The limit is {limit}: use fewer.")
        for number, latent in enumerate(latents, 1):
            refuse_video(family, latent, f"Reference {number}")
            if not family.is_latent(latent.shape):
                frames = " and one frame" if family.latent_rank > 4 else ""
                raise QwenBridgeError(
                    f"Reference {number} has the shape {list(latent.shape)}, and {family.title}'s latents have "
                    f"{family.latent_channels} channels{frames}. Encode it with {family.official_vae}."
                )
            if len(latent) > 1:
                warn(
                    f"Reference {number} is a batch of {len(latent)}, so each new picture sees only one of them. "
                    "To show it all, give the batch to QwenBridge Images."
                )


def require_methods(conds: Sequence[Cond], *followed: str) -> None:
    """Refuse references by any other method."""
    for cond in conds:
        if cond.get("reference_latents") and (method := cond.get(METHOD_KEY)) not in (None, *followed):
            refuse(f"The reference method {method}", f"Set it to {' or '.join(followed)}")


def refuse_video(family: Family, latent: torch.Tensor, name: str) -> None:
    if latent.ndim == family.latent_rank == 5 and latent.shape[2] > 1:
        raise QwenBridgeError(
            f"{name} is a video of {latent.shape[2]} latent frames, and {family.title} draws pictures. The stock Load "
            "VAE reads a batch of images as one video: use QwenBridge VAE Loader. For an empty latent, use Empty "
            "Latent Image."
        )


def _refuse_patch(patch: host.BlockPatch) -> Hook:
    is_control = "control" in patch.maker.lower() or "cnet" in patch.maker.lower()
    refuse(f"ControlNet ({patch.maker})" if is_control else f"The patch {patch.maker} ({patch.place})")
