"""The layers that the VAEs share. Maps are [rows, width, channels], in float32.

On Metal, MLX runs most of these convolutions by Winograd's method and keeps its intermediates in the input's type.
The method multiplies their rounding errors, so 16 bits are too few.
"""

from collections.abc import Callable

import mlx.core as mx

from ..checkpoints.architecture import Vae
from .layers import Layer, heads
from .runtime import Runtime, release_cache
from .strips import Halos
from .weights import Weights

OnRows = Callable[[int], None]  # told of progress, in steps that add up to the picture's rows


def vae_runtime(poll: Callable[[], None], cache_bytes: int) -> Runtime:
    """MLX reuses a freed buffer only for one of about its size, so the strips of past layers would pile up."""

    def after_layer() -> None:
        if mx.get_cache_memory() > cache_bytes:
            release_cache()
        poll()

    return Runtime("float32", after_layer)


def pointwise(weights: Weights) -> Layer:
    weight, bias = weights.tensor("weight").flatten(1), weights.tensor("bias")
    weights.runtime.evaluate(weight)
    return lambda x: x @ weight.T + bias


class Convolution:
    """3 x 3. With stride 2 the padding is on the right and below.

    A video VAE pads a first frame with earlier ones of zeros, so only the last of a kernel's frames acts on a picture.
    """

    def __init__(self, weights: Weights, stride: int = 1) -> None:
        weight = weights.tensor("weight")
        if Vae.keeps_bfloat16(weights.checkpoint.tensors[f"{weights.prefix}weight"]):
            weight = weight.astype(mx.bfloat16)
        self.weight = mx.contiguous(weight.reshape(*weight.shape[:2], -1, 3, 3)[:, :, -1].transpose(0, 2, 3, 1))
        self.bias, self.stride = weights.tensor("bias"), stride
        weights.runtime.evaluate(self.weight)

    def __call__(self, x: mx.array, halos: Halos) -> mx.array:
        return self.of_window(halos.window(self, x, self.stride))

    def of_window(self, x: mx.array) -> mx.array:
        """For rows that come with their neighbours above and below."""
        weight = self.weight.astype(x.dtype)
        if self.stride == 1:
            y = mx.conv2d(x[None], weight, padding=(0, 1))
        else:
            y = mx.conv2d(mx.pad(x, [(0, 0), (0, 1), (0, 0)])[None], weight, stride=self.stride)
        return y.squeeze(0) + self.bias


def doubled(x: mx.array) -> mx.array:
    """Each pixel as a block of 2 x 2."""
    rows, columns, channels = x.shape
    return mx.broadcast_to(x[:, None, :, None], (rows, 2, columns, 2, channels)).reshape(2 * rows, 2 * columns, -1)


def attend_in_chunks(q: mx.array, k: mx.array, v: mx.array, scores_at_once: int, runtime: Runtime) -> mx.array:
    """One head over [cells, width]. It is too wide for fused attention, so all the scores at once would fill memory."""
    step = max(1, scores_at_once // len(k))
    q, k, v = (heads(part, part.shape[-1]) for part in (q, k, v))
    attended = []
    for start in range(0, q.shape[2], step):
        attended.append(runtime.attend(q[:, :, start : start + step], k, v))
        runtime.evaluate(attended[-1])
    return mx.concatenate(attended)
