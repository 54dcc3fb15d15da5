"""What a denoiser is called with, and the hooks that change a call. Plain data: importing this loads no MLX."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]


class TokenPrompt(NamedTuple):
    """The prompt of a denoiser that is its own text encoder."""

    ids: Ids
    positions: Ids  # [T, 3], for the ids, then the picture's tokens, then the references'
    images: tuple[Floats, Ids] | None = None  # the vision tower's input: pixel values and their grids


Text = TypeVar("Text", Floats, TokenPrompt)


class Control(NamedTuple):
    """A ControlNet's part in a pass."""

    model: Any  # the family's `control.Model`
    hint: Floats  # [C, H, W], at the latent's size
    strength: float


class Guidance(NamedTuple):
    """Normalized Attention Guidance, which steers the picture's attention away from a negative prompt."""

    negative: "Step[Floats]"  # the pass that would draw it. Only its prompt is read
    scale: float
    alpha: float
    tau: float


@dataclass(frozen=True)
class Step(Generic[Text]):
    """One forward pass over one picture."""

    latent: Floats  # [C, H, W]
    sigma: float  # from 1, pure noise, to 0
    text: Text  # an encoder's hidden states [T, text width], or the tokens themselves
    references: tuple[Floats, ...] = ()  # [C, h, w] each
    next_sigma: float | None = None  # None where the sampler asks for a sigma between those of its schedule
    hooks: tuple["Hook", ...] = ()
    slots: tuple[int, ...] = ()  # for a model that puts references inside the text: the token that each goes before
    keeps_prefix: bool = True  # whether keys and values that no step changes are kept, or computed again to save memory
    isolates_references: bool = False  # references are at sigma 0 and attend only to each other
    clean_references: bool = False  # references are at sigma 0, for a model that can take them either way
    controls: tuple[Control, ...] = ()
    guidance: Guidance | None = None
    schedule: tuple[float, ...] = ()  # all of the run's sigmas, where they are known

    @property
    def prompts(self) -> tuple[Any, ...]:
        """The texts whose tokens go before the picture's: any negative, then the step's own."""
        return (self.text,) if self.guidance is None else (self.guidance.negative.text, self.text)


class Place(NamedTuple):
    """Of a block in a model."""

    stack: str  # as the checkpoint names it
    number: int  # from 0
    is_last: bool  # nothing follows it, so it may compute only the tokens that are read afterwards


class Hook:
    """What a node's patch does to a model on MLX. Either half may stay as it is here."""

    def before_step(self, step: Step[Text]) -> Step[Text]:
        return step

    def after_block(self, state: Any, place: Place) -> Any:
        """`state` is what the block gave, as MLX arrays. Only the stacks that run at every step call this."""
        return state
