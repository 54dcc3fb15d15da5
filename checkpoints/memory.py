"""How much memory a checkpoint takes on MLX with each setting, counted from its header."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from .architecture import Denoiser, is_block_matrix
from .checkpoint import Checkpoint
from .formats import Stored
from .qwen import Decoder, TextEncoder, Tower

QUANTIZE_BITS = {"none": None, "8bit": 8, "6bit": 6, "4bit": 4}  # widest first
GROUP = 64  # weights that share a scale and a bias after `quantize`

# How many arrays with a vector for each token one block makes. At the model's width: two norms, queries, keys and
# values, two more norms and two rotations for those, attention's output and its copy, two output projections and two
# residual sums, and the block's input. At the MLP's width: the gate and the up projection, their product, and two for
# a copy that joins or casts them.
_ARRAYS_OF_WIDTH = 16
_ARRAYS_OF_MLP_WIDTH = 5
# A matrix that is decoded for each product is decoded in strips of so many weights. Each weight passes through a few
# arrays of bytes and three of float32, and one strip may still be held while the next is made.
STRIP_WEIGHTS = 2**23
_DECODING_BYTES = 32
_LAYERS_AT_ONCE = 2  # an encoder's layer is in memory as read from the file, and again as converted


@dataclass(frozen=True)
class Plan:
    """How a checkpoint's numbers are held."""

    precision: str = "bfloat16"
    quantize: str = "none"
    streamed: bool = False  # each weight is read for its use and dropped again

    @property
    def weight_size(self) -> int:
        return 4 if self.precision == "float32" else 2

    @property
    def activation_size(self) -> int:
        return 2 if self.precision == "bfloat16" else 4  # float16 is for the products only

    def narrowed_bits(self, name: str, stored: Stored) -> int | None:
        """The bits that `quantize` converts a tensor to, or None where it stays as it is stored."""
        bits = QUANTIZE_BITS[self.quantize]
        eligible = is_block_matrix(name, stored.shape) and stored.shape[1] % GROUP == 0
        return bits if bits is not None and eligible and bits < stored.format.bits else None


def weight_bytes(
    checkpoint: Checkpoint[Any], plan: Plan, names: Iterable[str] | None = None, dense: Collection[str] = ()
) -> int:
    """Bytes of the tensors `names` (by default those that stay resident), with those in `dense` unquantised."""
    if names is None:
        names = filter(checkpoint.architecture.is_resident, checkpoint.tensors)
    return sum(_bytes(name, part, plan, name in dense) for name in names for part in checkpoint.tensors[name])


def _bytes(name: str, stored: Stored, plan: Plan, dense: bool) -> int:
    count, form = math.prod(stored.shape), stored.format
    if count == stored.shape[-1]:  # a norm, bias or pad token
        return count * plan.activation_size
    bits = plan.narrowed_bits(name, stored)
    if dense or len(stored.shape) != 2 or (bits is None and form.is_dense):
        return count * plan.weight_size
    sizes = {role: tensor.nbytes for role, tensor in stored.parts.items() if role != "input_scale"}
    if bits is not None:
        scales_and_biases = 2 * plan.weight_size * count // GROUP
        return count * bits // 8 + scales_and_biases + sizes.get("pre_quant_scale", 0)
    if form.tiled_scale_group:  # the tiles' padding goes
        sizes["weight_scale"] = sizes["weight"] * 8 // form.bits // form.tiled_scale_group
    if "biases" in sizes:  # MLX's own scales and biases, which take the type of the weights
        sizes["scales"] = sizes["biases"] = math.prod(stored.parts["scales"].shape) * plan.weight_size
    if (packing := form.packing) and stored.is_packed:
        sizes["groups"] = count // packing.group * (packing.added_bytes + packing.added_numbers * plan.weight_size)
    return sum(sizes.values())


def decoding_bytes(checkpoint: Checkpoint[Any], plan: Plan) -> int:
    """What a product takes for a moment beside the weights, where MLX cannot multiply by a matrix as it is stored."""
    counts = (
        math.prod(part.shape)
        for name, parts in checkpoint.tensors.items()
        for part in parts
        if not (part.format.is_dense or part.is_packed or plan.narrowed_bits(name, part))
    )
    return min(max(counts, default=0), STRIP_WEIGHTS) * _DECODING_BYTES


def working_bytes(architecture: Denoiser, plan: Plan, tokens: int, cached_values: int = 0) -> int:
    """An upper estimate of what a step over `tokens` needs beside the weights, given fused attention.

    Blocks are evaluated one at a time, so it is one block's intermediate results, as if none were freed early.
    """
    return (tokens * _values_per_token(architecture) + cached_values) * plan.activation_size


def encoding_bytes(checkpoint: Checkpoint[TextEncoder], plan: Plan, tokens: int, patches: int) -> int:
    """The same for an encoder, with the layer that it is reading. The vision tower's `patches` come first."""
    decoder, tower = checkpoint.architecture.decoder, checkpoint.architecture.tower
    values = tokens * _values_per_token(decoder)
    if tower is not None and patches:
        values += decoder.cache_values(tokens)  # kept, as the negative prompt starts with the same images
        features = tokens * (1 + len(tower.deepstack_blocks)) * decoder.width
        values = max(values, patches * _values_per_token(tower)) + features
    layer = [name for name in checkpoint.tensors if name.startswith("model.layers.0.")]
    weights = _LAYERS_AT_ONCE * weight_bytes(checkpoint, plan, layer) + decoding_bytes(checkpoint, plan)
    return weights + values * plan.activation_size


def _values_per_token(blocks: Denoiser | Decoder | Tower) -> int:
    return _ARRAYS_OF_WIDTH * blocks.width + _ARRAYS_OF_MLP_WIDTH * blocks.mlp_width


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
