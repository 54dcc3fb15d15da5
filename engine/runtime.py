"""The number types that a model runs in, when its graph is evaluated, and the way in and out through numpy."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..checkpoints.memory import FUSED_HEAD_WIDTHS
from .step import Floats

F = TypeVar("F", bound=Callable[..., mx.array])

# Before it, Metal gives wrong nvfp4 products, and rounds quantised weights twice. Every use of MLX imports this file.
OLDEST_MLX = (0, 32, 1)
if tuple(map(int, re.findall(r"\d+", _version := mx.__version__)[:3])) < OLDEST_MLX:  # type: ignore[attr-defined]
    raise ImportError(f"it is version {_version}, and {'.'.join(map(str, OLDEST_MLX))} or newer is needed")

# macOS kills GPU work that runs for about 5 s without a break, and the slowest Mac does about 2 TFLOP a second.
FLOPS_OF_A_CALL = 1e12
_TILE_ROWS = 64  # of Metal's products and attention. A run that is no multiple of it takes slower kernels


def fused(function: F) -> F:
    """Element-wise arithmetic as one kernel for all shapes: one pass through memory instead of one an operation."""
    return cast(F, mx.compile(function, shapeless=True))


def runs_within_a_call(rows: int, flops_of_a_row: int, most: int | None = None) -> list[slice]:
    """The rows in runs of about equal length, each short enough for one call, and no longer than `most`."""
    fitting = max(int(FLOPS_OF_A_CALL / max(flops_of_a_row, 1)) // _TILE_ROWS, 1) * _TILE_ROWS
    if rows <= min(fitting, most or rows):
        return [slice(0, rows)]
    even = math.ceil(rows / math.ceil(rows / fitting) / _TILE_ROWS) * _TILE_ROWS
    length = min(even, most or even)
    return [slice(start, min(start + length, rows)) for start in range(0, rows, length)]


@dataclass(frozen=True)
class Runtime:
    """With float16, products and attention run in that type on scaled inputs, and the residual stream is float32.

    So activations may pass 65,504, as those of some released denoisers do, and still come out right.
    """

    precision: str = "float32"
    # Called after each layer; it cancels by raising. With None the graph stays lazy, as tracing it requires.
    poll: Callable[[], None] | None = lambda: None

    @property
    def weight_dtype(self) -> mx.Dtype:
        dtype: mx.Dtype = getattr(mx, self.precision)
        return dtype

    @property
    def dtype(self) -> mx.Dtype:
        """The type of activations."""
        return mx.bfloat16 if self.precision == "bfloat16" else mx.float32

    def array(self, values: NDArray[Any]) -> mx.array:
        return mx.array(values).astype(self.dtype)

    def evaluate(self, *arrays: Any) -> None:
        """Evaluate now. That frees a layer's intermediates, and only evaluated arrays may change threads."""
        if self.poll is not None:
            mx.eval(*arrays)
            self.poll()

    def attend(
        self, q: mx.array, k: mx.array, v: mx.array, causal: bool = False, scale: float | None = None
    ) -> mx.array:
        """Fused attention, [1, heads, T, D] each, to [T, heads * D]. Causal queries are the last of the keys."""
        (_, heads, queries, width), keys = q.shape, k.shape[2]
        # Any other backend builds the whole table of scores. For `width` queries that is only as large as the keys.
        is_fused = (mx.default_device() == mx.gpu and width in FUSED_HEAD_WIDTHS) or self.poll is None
        runs = runs_within_a_call(queries, 4 * heads * keys * width, None if is_fused else width)
        if len(runs) == 1:
            return self._attend_at_once(q, k, v, causal, scale)
        self.evaluate(q, k, v)
        parts = []
        for run in runs:
            seen = keys - (queries - run.stop) * causal
            parts.append(self._attend_at_once(q[:, :, run], k[:, :, :seen], v[:, :, :seen], causal, scale))
            self.evaluate(parts[-1])
        return mx.concatenate(parts)

    def _attend_at_once(self, q: mx.array, k: mx.array, v: mx.array, causal: bool, scale: float | None) -> mx.array:
        options: dict[str, Any] = {"scale": scale or q.shape[-1] ** -0.5, "mask": "causal" if causal else None}
        if self.precision == "float16" and v.dtype != mx.float16:  # nobody has scaled it yet
            largest = mx.maximum(mx.abs(v).max(), 1e-12)
            q, k, v = (part.astype(mx.float16) for part in (q, k, v / largest))
            out = mx.fast.scaled_dot_product_attention(q, k, v, **options).astype(mx.float32) * largest
        else:
            out = mx.fast.scaled_dot_product_attention(q, k, v, **options)
        return out.squeeze(0).transpose(1, 0, 2).flatten(1)  # out[0] would be a gather, which copies


def to_numpy(array: mx.array) -> Floats:
    """A float32 copy that owes nothing to MLX's memory or threads."""
    return np.array(array.astype(mx.float32))


def release_cache() -> None:
    """Hand the buffers that MLX keeps for reuse back to the system."""
    mx.clear_cache()


@contextmanager
def memory_limit(limit: int) -> Iterator[None]:
    """Past it MLX fails nothing. It waits for queued operations before it adds more, and Metal frees spare buffers."""
    before = mx.set_memory_limit(limit)
    mx.set_memory_limit(min(limit, before))
    try:
        yield
    finally:
        mx.set_memory_limit(before)


def reset_peak_memory() -> None:
    mx.reset_peak_memory()


def peak_memory() -> int:
    """The most bytes of arrays that existed at once since the last reset."""
    return mx.get_peak_memory()


def recommended_working_set() -> int | None:
    """Metal's advice on how much memory to use; None on other backends."""
    size = mx.device_info().get("max_recommended_working_set_size")
    return int(size) if size else None
