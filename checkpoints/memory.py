"""How much memory a checkpoint takes on MLX with each setting, counted from its header."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from .architecture import HEAD_WIDTH, Denoiser, by_block, is_block_matrix, is_large_modulation
from .checkpoint import Checkpoint
from .formats import GGUF_FORMATS, Stored
from .qwen import Decoder, TextEncoder, Tower

QUANTIZE_BITS = {"none": None, "8bit": 8, "6bit": 6, "4bit": 4}  # widest first
GROUP = 64  # weights that share a scale and a bias after `quantize`

# How many arrays with a vector for each token one block makes. At the model's width: two norms, queries, keys and
# values, two more norms and two rotations for those, keys and values joined to those of a prefix, attention's output
# and its copy, two output projections, two residual sums, the block's input, and three for the scores of some queries.
# At the MLP's width: the gate and the up projection, their product, and two for a copy that joins or casts them.
_ARRAYS_OF_WIDTH = 21
_ARRAYS_OF_MLP_WIDTH = 5
_BRANCH_ARRAYS = 2  # of each width more, for a LoRA's product and its sum with the layer's
_WAITING_ARRAYS = 3  # of the model's width, that a pass holds while the others go through a block
_INPUT_COPIES = 5  # of a latent, references and text on their way in and out, in float32
_ROPE_COPIES = 4  # of a head's width for each token, in float32
# Of the batch of latents, in float32. The sampler holds noise, start, state, estimate, a step's differences and their
# history. For each conditioning ComfyUI and the bridge hold inputs, weights, outputs and sums.
_SAMPLER_COPIES, _COPIES_FOR_EACH_COND = 18, 10
_BROWNIAN_COPIES = 50  # more, for the cache of the tree that the DPM++ SDE samplers take their noise from
_COND_COPIES = 4  # of texts and references: scaled, repeated for the batch, joined, and as a cache's key
# A matrix that is decoded for each product is decoded in strips of so many weights. Each weight passes through a few
# arrays of bytes and three of float32, and one strip may still be held while the next is made.
STRIP_WEIGHTS = 2**23
_DECODING_BYTES = 32
_DEQUANTIZING_BYTES = 8  # where a byte holds whole codes, which MLX makes float32 in one pass
# Bytes for each weight of one whole tensor: while GGUF's codes are reordered, and while it goes through float32.
_REPACKING_BYTES, _FLOAT32_BYTES = 6, 22
SPARE_TOKENS = 256  # that a key-value cache has room for after the prompt
FUSED_HEAD_WIDTHS = (64, 80, 128)  # that Metal's fused attention takes; the released tower's is 72


@dataclass(frozen=True)
class Plan:
    """How a checkpoint's numbers are held."""

    precision: str = "bfloat16"
    quantize: str = "none"
    streamed: frozenset[str] = frozenset()  # the blocks that are read for each use and dropped again
    widened: frozenset[str] = frozenset()  # matrices that are converted once, in place of decoded for each product
    dequantize_from: int | None = None  # from so many rows, packed weights are made dense for a product
    falls_back: bool = False  # `auto` chose the precision for speed, and a job that is too large for it gets bfloat16

    @property
    def weight_size(self) -> int:
        return 4 if self.precision == "float32" else 2

    @property
    def activation_size(self) -> int:
        return 2 if self.precision == "bfloat16" else 4  # float16 is for the products only

    def narrowed_bits(self, name: str, stored: Stored) -> int | None:
        """The bits that `quantize` converts a tensor to, or None where it stays as it is stored."""
        bits = QUANTIZE_BITS[self.quantize]
        eligible = (
            is_block_matrix(name, stored.shape) and stored.shape[1] % GROUP == 0 and not is_large_modulation(name)
        )
        return bits if bits is not None and eligible and bits < stored.format.bits else None

    def widens(self, name: str, stored: Stored) -> bool:
        return name in self.widened and replace(self, widened=frozenset()).decodes(name, stored)

    def decodes(self, name: str, stored: Stored) -> bool:
        """Whether a tensor is decoded for each product, since MLX cannot multiply by it."""
        return not (
            stored.format.is_dense or stored.is_packed or name in self.widened or self.narrowed_bits(name, stored)
        )


def weight_bytes(
    checkpoint: Checkpoint[Any], plan: Plan, names: Iterable[str] | None = None, dense: Collection[str] = ()
) -> int:
    """Bytes of the tensors `names` (by default those that stay resident), with those in `dense` unquantised."""
    if names is None:
        names = filter(checkpoint.architecture.is_resident, checkpoint.tensors)
    return sum(_bytes(name, part, plan, name in dense) for name in names for part in checkpoint.tensors[name])


def _bytes(name: str, stored: Stored, plan: Plan, dense: bool) -> int:
    count, form = math.prod(stored.shape), stored.format
    if len(stored.shape) == 1 or not name.endswith(".weight"):  # a norm, bias, pad token or table of modulations
        return count * plan.activation_size
    bits = plan.narrowed_bits(name, stored)
    if dense or len(stored.shape) != 2 or (bits is None and form.is_dense):
        return count * plan.weight_size
    sizes = {role: tensor.nbytes for role, tensor in stored.parts.items() if role != "input_scale"}
    if bits is not None:
        scales_and_biases = 2 * plan.weight_size * count // GROUP
        return count * bits // 8 + scales_and_biases + sizes.get("pre_quant_scale", 0)
    if plan.widens(name, stored):
        group = stored.affine_group
        size = (
            count * form.affine_bits // 8 + 2 * plan.weight_size * count // group if group else count * plan.weight_size
        )
        return size + sizes.get("pre_quant_scale", 0)
    if form.tiled_scale_group:  # the tiles' padding goes
        sizes["weight_scale"] = sizes["weight"] * 8 // form.bits // form.tiled_scale_group
    if "biases" in sizes:  # MLX's own scales and biases, which take the type of the weights
        sizes["scales"] = sizes["biases"] = math.prod(stored.parts["scales"].shape) * plan.weight_size
    if (packing := form.packing) and stored.is_packed:
        sizes["groups"] = count // packing.group * (packing.added_bytes + packing.added_numbers * plan.weight_size)
        if packing.added_numbers or sizes.get(form.factor, 0) <= 4:  # the groups' scales have it, or a Python number
            sizes.pop(form.factor, None)
    return sum(sizes.values())


def decoding_bytes(checkpoint: Checkpoint[Any], plan: Plan) -> int:
    """What a product takes for a moment beside the weights, where a matrix is made dense for it."""

    def workspace(name: str, part: Stored) -> int:
        bits, size = plan.narrowed_bits(name, part) or part.format.bits, 0
        if plan.decodes(name, part):
            size = _DECODING_BYTES
        elif plan.dequantize_from is not None and bits < 16:
            size = _DECODING_BYTES if 8 % bits else _DEQUANTIZING_BYTES
        return min(math.prod(part.shape), STRIP_WEIGHTS) * size

    return max((workspace(name, part) for name, parts in checkpoint.tensors.items() for part in parts), default=0)


def stored_bytes(checkpoint: Checkpoint[Any], names: Iterable[str]) -> int:
    """What is read from the file for these tensors."""
    return sum(tensor.nbytes for name in names for piece in checkpoint.tensors[name] for tensor in piece.needed)


def is_used_as_read(checkpoint: Checkpoint[Any], plan: Plan, name: str) -> bool:
    """Whether a matrix surely stays in the memory that it was read into."""
    piece, *others = checkpoint.tensors[name]
    return (
        not others
        and len(piece.shape) == 2
        and piece.format.name == plan.precision
        and not plan.narrowed_bits(name, piece)
    )


def conversion_bytes(checkpoint: Checkpoint[Any], plan: Plan, names: Iterable[str], dense: Collection[str] = ()) -> int:
    """The most that any of these tensors takes beside its result, on its way from the file."""

    def on_the_way(name: str) -> int:
        pieces, count = checkpoint.tensors[name], math.prod(checkpoint.shape(name))
        stored, is_narrowed = stored_bytes(checkpoint, [name]), any(plan.narrowed_bits(name, each) for each in pieces)
        if name not in dense and all(piece.format.is_dense for piece in pieces):
            if is_used_as_read(checkpoint, plan, name):
                return 0
            return stored + count * plan.weight_size * is_narrowed + stored * (len(pieces) > 1)
        if name in dense or is_narrowed or len(pieces[0].shape) != 2:
            return stored + count * _FLOAT32_BYTES
        if name in plan.widened:  # strip by strip, and the strips are joined
            return stored + weight_bytes(checkpoint, plan, [name]) + min(count, STRIP_WEIGHTS) * _DECODING_BYTES
        is_repacked = any(piece.is_packed and piece.format.name in GGUF_FORMATS for piece in pieces)
        return stored + (count * _REPACKING_BYTES if is_repacked else 2 * stored)

    return max(map(on_the_way, names), default=0)


def working_bytes(architecture: Denoiser, plan: Plan, tokens: int, inputs: int = 0, has_branches: bool = False) -> int:
    """An upper estimate of what a pass over `tokens` needs beside the weights. `inputs` is how many numbers it gets.

    Blocks are evaluated one at a time, so it is one block's intermediate results, as if none were freed early.
    """
    blocks = getattr(architecture, "decoder", architecture)
    return _block_bytes(blocks, plan, tokens, has_branches) + 4 * _INPUT_COPIES * inputs


def waiting_bytes(architecture: Denoiser, plan: Plan, tokens: int, inputs: int) -> int:
    """What each further pass holds, where several go through the blocks together."""
    hidden = _WAITING_ARRAYS * architecture.width * plan.activation_size
    return tokens * (hidden + 4 * _ROPE_COPIES * HEAD_WIDTH) + 4 * 2 * inputs


def sampler_bytes(latent_values: int, conds: int, cond_values: int, is_brownian: bool = False) -> int:
    """The tensors that ComfyUI's sampler holds for a batch, outside MLX. Both counts of numbers are the batch's."""
    copies = _SAMPLER_COPIES + conds * _COPIES_FOR_EACH_COND + is_brownian * _BROWNIAN_COPIES
    return 4 * (latent_values * copies + cond_values * _COND_COPIES)


def vision_bytes(checkpoint: Checkpoint[Any], plan: Plan, patches: int) -> int:
    """What the vision tower takes while it runs, with its weights, which are always streamed."""
    tower, width = checkpoint.architecture.tower, checkpoint.architecture.width
    names = [name for name in checkpoint.tensors if "visual." in name]
    blocks = by_block(names)
    outside = set(names).difference(*blocks.values())
    block = max(2 * stored_bytes(checkpoint, each) + weight_bytes(checkpoint, plan, each) for each in blocks.values())
    weights = block + weight_bytes(checkpoint, plan, outside) + conversion_bytes(checkpoint, plan, names)
    features = patches // Tower.merge**2 * (1 + len(tower.deepstack_blocks)) * width * plan.activation_size
    pixels = 4 * 2 * patches * math.prod(checkpoint.shape(next(name for name in names if "patch_embed" in name))[1:])
    return weights + _block_bytes(tower, plan, patches, has_branches=False) + features + pixels


def encoding_bytes(checkpoint: Checkpoint[TextEncoder], plan: Plan, tokens: int, patches: int) -> int:
    """The same for an encoder. The vision tower's `patches` come first."""
    decoder, tower = checkpoint.architecture.decoder, checkpoint.architecture.tower
    work = _block_bytes(decoder, plan, tokens, has_branches=True) + 4 * _INPUT_COPIES * tokens * decoder.width
    if tower is None or not patches:
        return work
    # Keys and values are recorded, and then copied to be kept, as the negative prompt starts with the same images.
    values = 2 * decoder.cache_values(tokens) + tokens * (1 + len(tower.deepstack_blocks)) * decoder.width
    return max(work + values * plan.activation_size, vision_bytes(checkpoint, plan, patches))


def generation_cache_bytes(decoder: Decoder, plan: Plan, tokens: int) -> int:
    """Keys and values with their spare room, which grows by half, and the arrays in which a token is drawn."""
    return decoder.cache_values(tokens * 3 // 2 + SPARE_TOKENS) * plan.activation_size + 4 * 12 * decoder.vocabulary


def fused_head_width(head_width: int) -> int:
    return next((width for width in FUSED_HEAD_WIDTHS if width >= head_width), head_width)


def _block_bytes(blocks: Denoiser | Decoder | Tower, plan: Plan, tokens: int, has_branches: bool) -> int:
    width = blocks.width
    if isinstance(blocks, Decoder):
        width = max(width, blocks.heads * blocks.head_width)
    elif isinstance(blocks, Tower):
        width = blocks.heads * fused_head_width(width // blocks.heads)
    more = _BRANCH_ARRAYS * has_branches
    values = (_ARRAYS_OF_WIDTH + more) * width + (_ARRAYS_OF_MLP_WIDTH + more) * blocks.mlp_width
    return tokens * (values * plan.activation_size + 4 * _ROPE_COPIES * HEAD_WIDTH)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
