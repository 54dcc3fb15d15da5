"""The number types that a model runs in, when its graph is evaluated, and the way in and out through numpy."""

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


def fused(function: F) -> F:
    """Element-wise arithmetic as one kernel for all shapes: one pass through memory instead of one an operation."""
    return cast(F, mx.compile(function, shapeless=True))


@dataclass(frozen=True)
class Runtime:
    """With float16, only products run in that type, on inputs scaled to fit it; all between them is float32.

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

    def multiply(self, product: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        """`product(x)`, for a product with weights of `weight_dtype`."""
        if self.precision != "float16":
            return product(x)
        length = mx.maximum(mx.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
        return product((x / length).astype(mx.float16)) * length

    def attend(
        self, q: mx.array, k: mx.array, v: mx.array, causal: bool = False, scale: float | None = None
    ) -> mx.array:
        """Fused attention, [1, heads, T, D] each, to [T, heads * D]. Causal queries are the last of the keys."""
        queries, width = q.shape[2:]
        is_fused = mx.default_device() == mx.gpu and width in FUSED_HEAD_WIDTHS
        if is_fused or queries <= width or self.poll is None:
            return self._attend_at_once(q, k, v, causal, scale)
        # Any other backend builds the whole table of scores. For so many queries that is only as large as the keys.
        self.evaluate(q, k, v)
        parts = []
        for start in range(0, queries, width):
            seen = k.shape[2] - max(queries - start - width, 0) * causal
            parts.append(
                self._attend_at_once(q[:, :, start : start + width], k[:, :, :seen], v[:, :, :seen], causal, scale)
            )
            self.evaluate(parts[-1])
        return mx.concatenate(parts)

    def _attend_at_once(self, q: mx.array, k: mx.array, v: mx.array, causal: bool, scale: float | None) -> mx.array:
        options: dict[str, Any] = {"scale": scale or q.shape[-1] ** -0.5, "mask": "causal" if causal else None}
        if self.precision == "float16":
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
