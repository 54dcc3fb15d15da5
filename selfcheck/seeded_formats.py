"""A made-up matrix in any number format. Its codes are random bytes, so every code occurs and nothing is quantised."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoints.formats import FRAME_PAIR, Format
from ..checkpoints.memory import GROUP
from ..checkpoints.source import BLOCK_TYPES
from .seeded import Tensor, around_one, floats, generator, noise

# Where in a GGUF block its float16 scales lie. Random bytes there could be NaN.
_HALVES = {
    "Q4_0": (0,), "Q4_1": (0, 2), "Q5_0": (0,), "Q5_1": (0, 2), "Q8_0": (0,), "Q2_K": (80, 82), "Q3_K": (108,),
    "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "IQ4_NL": (0,), "IQ4_XS": (0,),
}  # fmt: skip
_SCALE = 2**-9  # brings any format's codes to weights that float16 holds well
_E8M0_SCALES, _E4M3_SCALES = (118, 122), (0x30, 0x40)  # ranges of bytes: 2 ** -9 to 2 ** -6, and 0.5 to 2
_RELATIVE_GROUP = 16


def matrix_tensors(form: Format, outputs: int, inputs: int) -> dict[str, Tensor]:
    """By the ending of their names. `outputs` is a multiple of 128 and `inputs` of 256, so no format needs padding."""
    if form == FRAME_PAIR:
        return {role: floats(noise(role, outputs, inputs // 32, 4, 4)) for role in ("weight", "second_frame")}
    if form.is_dense:
        return {"weight": floats(noise("weight", outputs, inputs), form.types[0])}
    if form.name in BLOCK_TYPES:
        return {"weight": _gguf(form.name, outputs, inputs)}
    tensors = {"weight": _codes(form, outputs, inputs)}
    if "scales" in form.scales:
        return tensors | _mlx_scales(form, outputs, inputs)
    return tensors | {role: _comfyui_scale(role, form, outputs, inputs) for role in form.scales or (form.factor,)}


def _bytes(*shape: int, within: tuple[int, int] = (0, 256)) -> NDArray[Any]:
    return generator("bytes", shape).integers(*within, shape, dtype=np.uint8)


def _codes(form: Format, outputs: int, inputs: int) -> Tensor:
    dtype, codes = form.types[0], _bytes(outputs, inputs * form.bits // 8)
    if form.bits == 8 and "biases" not in form.scales and dtype != "I8":
        codes[codes & 0x7C == 0x7C] ^= 0x40  # both kinds of fp8 have their NaNs and infinities among these
    codes = codes.view(np.uint32) if dtype == "U32" else codes
    return Tensor(dtype, codes.shape, codes)


def _gguf(name: str, outputs: int, inputs: int) -> Tensor:
    block = BLOCK_TYPES[name]
    blocks = _bytes(outputs * inputs // block.values, block.nbytes)
    for place in _HALVES[name]:
        halves = (_SCALE * around_one(f"half {place}", len(blocks), 1)).astype(np.float16)
        blocks[:, place : place + 2] = halves.view(np.uint8)
    return Tensor(name, (outputs, inputs), blocks.reshape(outputs, -1))


def _block_scales(group: int, outputs: int, inputs: int) -> Tensor:
    """Groups of 32 have a power of two, and those of 16 an fp8 number."""
    scales = _bytes(outputs, inputs // group, within=_E8M0_SCALES if group == 32 else _E4M3_SCALES)
    return Tensor("U8", scales.shape, scales)


def _mlx_scales(form: Format, outputs: int, inputs: int) -> dict[str, Tensor]:
    if "biases" not in form.scales:
        assert form.packing is not None
        return {"scales": _block_scales(form.packing.group, outputs, inputs)}
    scales, middles = (around_one(label, outputs, inputs // GROUP) * _SCALE for label in ("scales", "biases"))
    return {"scales": floats(scales), "biases": floats(middles * -(2 ** (form.bits - 1)))}


def _comfyui_scale(role: str, form: Format, outputs: int, inputs: int) -> Tensor:
    if role == "weight_s_rel":
        return _block_scales(_RELATIVE_GROUP, outputs, inputs)._replace(dtype="F8_E4M3")
    if role == "weight_scale" and form.tiled_scale_group:
        return _block_scales(form.tiled_scale_group, outputs, inputs)
    shape = (1,) if form.has_fp8 else (outputs, 1)  # the integer formats have one for each row
    return floats(around_one(role, *shape) * _SCALE, "F32")
