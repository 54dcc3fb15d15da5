"""What every architecture says about itself: how to recognise it, its dimensions, and the tensors that follow."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from ..families import FAMILIES, Family
from .config import Config
from .formats import Stored
from .lookalikes import Lookalike
from .source import Shape

Shapes = Mapping[str, Shape]
Role = Literal["diffusion model", "text encoder", "VAE", "ControlNet"]
Direction = Literal["encode", "decode"]

HEAD_WIDTH = 128  # in every released decoder and denoiser; their shapes leave it implicit
TIME_FEATURES = 256
# More rows than a run of a VAE's layers may fall behind, so that none is ever handed an empty strip.
MIN_STRIP_ROWS = 8

_IN_A_STACK = r"(?:layers|blocks|refiner)(?:\.[a-z_]+)?\.\d+"  # such as "layers.3" or "mode_blocks.image.3"
# The large matrices inside a stack of blocks. Embedders, modulation, output layers and the vision tower are not.
_BLOCK_MATRIX = re.compile(rf"(?!.*(?:visual|adaLN)).*{_IN_A_STACK}\..*\.weight")
_BLOCK = re.compile(rf".*?{_IN_A_STACK}(?=\.)")
_LARGE_MODULATION = re.compile(r"\.(?:img|txt)_mod\.")


class Architecture(ABC):
    """Subclasses are frozen dataclasses of dimensions, with the released model's as defaults."""

    role: ClassVar[Role]
    signature: ClassVar[tuple[str, ...]]  # tensors that only this architecture has together
    # Modules as other tools name them. `*` stands for any text; several names are a weight's parts, top to bottom.
    other_names: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # Modules whose other name holds the two halves of the weight the other way round.
    swapped_names: ClassVar[Mapping[str, str]] = {}
    aliases: ClassVar[Mapping[str, str]] = {}  # yet another tool's name for a whole module, and the usual one
    # For spellings that only whole models have, and no LoRA: regular expressions and their replacements, which are
    # applied to each name in this order and before the tables above.
    renames: ClassVar[tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]] = ()
    ignored_prefixes: ClassVar[tuple[str, ...]] = ()  # of tensors that files may hold and nobody reads
    lookalikes: ClassVar[tuple[Lookalike, ...]] = ()  # other models that users take for this one
    norm_ending: ClassVar[str] = "weight"  # in ComfyUI's model, for what files call a norm's scale
    may_be_zeros: ClassVar[tuple[str, ...]] = ()  # how the names end of matrices that a release left untrained
    released_depths: ClassVar[Mapping[int, int]] = {}  # by width, the blocks in all stacks of a released model

    @property
    @abstractmethod
    def title(self) -> str:
        """What a message calls it: "FILE is {title}"."""

    @classmethod
    @abstractmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "Architecture":
        """Dimensions from a file's tensors and, where they cannot tell, from the config.json beside it."""

    @abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """Every tensor that the model needs, by its name in ComfyUI's single files. Blocks are in their order."""

    @property
    def fault(self) -> str | None:
        """Why these dimensions cannot run, and the remedy, to follow the file's name."""
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """The dimensions that shapes cannot tell, as a config.json would give them."""
        return {}

    @property
    def prompt_stacks(self) -> tuple[str, ...]:
        """Of blocks that a picture from a prompt alone does not need at every step. They are the first to stream."""
        return ()

    def is_resident(self, name: str) -> bool:
        """Whether a tensor stays in memory while the model is loaded."""
        return not is_large_modulation(name)


class Denoiser(Architecture):
    role = "diffusion model"
    family: ClassVar[Family]

    width: int
    mlp_width: int
    text_width: int  # of the conditioning that it takes; 1 for ids

    @property
    def title(self) -> str:
        return f"a {self.family.title} model"

    def cached_values(self, text_tokens: int, reference_tokens: int) -> int:
        """How many numbers are kept from step to step for one conditioning."""
        return text_tokens * self.width

    @property
    def schedule_values(self) -> int:
        """The same for the run's sigmas, at most."""
        return 0


class ControlNet(Architecture):
    """Copies of some of a denoiser's blocks. A hint passes through them, and each adds to one of the denoiser's."""

    role = "ControlNet"
    family: ClassVar[Family]
    reads_the_prompt: ClassVar[bool] = False  # so that its blocks keep as much of one as the denoiser's do

    width: int
    depth: int
    hint_channels: int

    @property
    def title(self) -> str:
        return f"a ControlNet for {self.family.title}"

    def spacing(self, blocks: int) -> int:
        """In a denoiser of so many, it adds to the first block and then to every so many."""
        return max(round(blocks / self.depth), 1)

    def misfit(self, denoiser: Any) -> str | None:
        """Why it cannot steer this model of its family, to follow the file's name."""
        if self.width != denoiser.width:
            return f"is {self.width} wide, and this {self.family.title} model is {denoiser.width} wide"
        if (self.depth - 1) * self.spacing(denoiser.depth) >= denoiser.depth:
            return f"has {self.depth} blocks, which do not spread over this model's {denoiser.depth}"
        return None

    def stack_shapes(self, name: str, count: int, block: Shapes) -> dict[str, Shape]:
        """The first block takes in the denoiser's states, and each gives something out."""
        before = linear(f"{name}.0.before_proj", self.width, self.width, bias=True)
        return before | stack(name, count, {**block, **linear("after_proj", self.width, self.width, bias=True)})


class Vae(Architecture):
    role = "VAE"
    kind: ClassVar[str | None] = None  # as a family's `vae_kind`
    is_shared: ClassVar[bool] = False  # with models that are of no family here
    has_frames: ClassVar[bool] = False  # in its latents, as the third axis. ComfyUI makes videos with such a VAE
    mps_caution: ClassVar[str] = ""  # for a Mac on which a stock loader keeps it on torch
    pixel_channels: ClassVar[int] = 3
    strip_values: ClassVar[int] = 2**24  # about how many numbers the engine works on at a time, where there is room
    keeps_whole_maps: ClassVar[bool] = False  # at the picture's resolution, so that tiles need much less memory

    latent_channels: int

    @property
    def runs_on_mlx(self) -> bool:
        """If so, it has `scale` and `working_values`."""
        return False

    @property
    def scale(self) -> int:
        """Pixels along the side of a latent cell."""
        raise NotImplementedError

    def working_values(self, direction: Direction, width: int, height: int, strip_values: int) -> int:
        """An upper estimate of how many numbers the work on one picture holds at once, beside the weights."""
        raise NotImplementedError

    def half_shapes(self, half: str) -> dict[str, Shape]:
        """The tensors of the "encoder" or the "decoder", and the few between them."""
        other = "decoder." if half == "encoder" else "encoder."
        return {name: each for name, each in self.shapes().items() if self.is_resident(name) and other not in name}

    @staticmethod
    def convolution_values(window: int, channels: int) -> int:
        """The workspace of a 3 x 3 convolution over so many values, with up to so many channels on either side.

        As one product, which is the CPU's way and Metal's last resort, it pads the window and unfolds it ninefold.
        Winograd's way takes less for that: the padded window, and 64 numbers for every 36 that go in or come out.
        But it spreads each kernel of 9 numbers, which may have just been widened to float32, over 64 more.
        """
        return 10 * window + (9 + 64) * channels**2

    @staticmethod
    def keeps_bfloat16(kernel: tuple[Stored, ...]) -> bool:
        """Whether a 3 x 3 kernel is held as its file has it, and widened for each use."""
        return all(part.parts.keys() == {"weight"} and part.parts["weight"].dtype == "BF16" for part in kernel)

    def fits(self, family: Family) -> bool:
        return self.kind is not None and (family.vae_kind, family.latent_channels) == (self.kind, self.latent_channels)

    @property
    def families(self) -> list[Family]:
        """Those that decode with this VAE."""
        return list(filter(self.fits, FAMILIES.values()))


def is_block_matrix(name: str, shape: Shape) -> bool:
    return len(shape) == 2 and _BLOCK_MATRIX.fullmatch(name) is not None


def is_large_modulation(name: str) -> bool:
    """Where each stream of each block has its own, that is a third of the weights. They depend on time alone.

    So they are read once for all of a run's sigmas, and are neither kept, quantised nor streamed with their block.
    """
    return _LARGE_MODULATION.search(name) is not None


def by_block(names: Iterable[str]) -> dict[str, list[str]]:
    """Those of the names that lie in a block, by the block's name, such as "layers.3"."""
    blocks: dict[str, list[str]] = {}
    for name in names:
        if (block := _BLOCK.match(name)) and not is_large_modulation(name):
            blocks.setdefault(block[0], []).append(name)
    return blocks


def cache_values(depth: int, width: int, tokens: int) -> int:
    """How many numbers a key-value cache holds: a key and a value of `width` for each token in each block."""
    return 2 * depth * width * tokens


def count_blocks(shapes: Iterable[str], stack: str) -> int:
    """One more than the highest N of `stack.N`, so that a gap shows up as missing tensors."""
    numbers = (re.match(rf"{re.escape(stack)}\.(\d{{1,3}})\.", name) for name in shapes)
    return max((int(number[1]) + 1 for number in numbers if number), default=0)


def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> dict[str, Shape]:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def convolution(name: str, outputs: int, inputs: int, *kernel: int) -> dict[str, Shape]:
    return {f"{name}.weight": (outputs, inputs, *kernel), f"{name}.bias": (outputs,)}


def norms(width: int, *names: str, bias: bool = False) -> dict[str, Shape]:
    return {f"{name}.{ending}": (width,) for name in names for ending in ("weight", "bias")[: 1 + bias]}


def under(prefix: str, shapes: Shapes) -> dict[str, Shape]:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def stack(name: str, count: int, block: Shapes) -> dict[str, Shape]:
    return {f"{name}.{index}.{key}": shape for index in range(count) for key, shape in block.items()}


def translate(name: str, pattern: str, replacement: str) -> str | None:
    """`replacement` with its `*` filled as in `name`, if `name` fits `pattern`."""
    start, wildcard, end = pattern.partition("*")
    if not wildcard:
        return replacement if name == pattern else None
    if len(name) <= len(start) + len(end) or not (name.startswith(start) and name.endswith(end)):
        return None
    return replacement.replace("*", name[len(start) : len(name) - len(end)])


class Part(NamedTuple):
    """A module under another tool's name: all of a weight, or some rows of a fused one."""

    name: str
    first_row: int
    rows: int


def other_names_of(architecture: Architecture | type[Architecture], module: str, rows: int) -> Iterator[Part]:
    """Every other spelling of a module whose weight has so many rows."""
    for pattern, others in architecture.other_names.items():
        names = [name for other in others if (name := translate(module, pattern, other))]
        for index, name in enumerate(names):
            yield Part(name, index * (rows // len(names)), rows // len(names))
