"""A file's tensors as MLX arrays: at once, or ahead of their use on a thread that calls no MLX."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait

import mlx.core as mx
import numpy as np

from ..checkpoints.reading import Bytes
from ..checkpoints.source import FileTensor

Arrays = dict[FileTensor, mx.array]

_POLL_SECONDS = 0.05


def read_now(tensor: FileTensor) -> mx.array:
    """bfloat16 as such, fp8 as uint8."""
    (array,) = _allocated([tensor], []).values()
    tensor.read_into(_memory_of(array))
    return _typed(array, tensor)


class ReadAhead:
    """Some tensors on their way from the disk."""

    def __init__(self, tensors: Iterable[FileTensor], spare: list[mx.array]) -> None:
        """It empties `spare`, and writes over those of its arrays that fit. So nothing may be waiting to read them."""
        self._arrays, self._is_cancelled = _allocated(tensors, spare), threading.Event()
        self._targets = {tensor: _memory_of(array) for tensor, array in self._arrays.items()}
        self._thread = ThreadPoolExecutor(1, "qwenbridge-reader")
        self._reading = self._thread.submit(self._read)
        self._thread.shutdown(wait=False)

    def result(self, poll: Callable[[], None]) -> Arrays:
        """Waits for them, and raises what the thread raised. `poll` may cancel by raising."""
        while not wait([self._reading], _POLL_SECONDS).done:
            poll()
        self._reading.result()
        return {tensor: _typed(array, tensor) for tensor, array in self._arrays.items()}

    @property
    def buffers(self) -> list[mx.array]:
        return list(self._arrays.values())

    def close(self) -> None:
        """Returns when the thread has ended, which is after one more chunk at most."""
        self._is_cancelled.set()
        self._thread.shutdown()
        self._arrays.clear()
        self._targets.clear()

    def _read(self) -> None:
        for tensor in sorted(self._targets, key=lambda tensor: (tensor.path, tensor.offset)):
            if not self._is_cancelled.is_set():
                tensor.read_uncached(self._targets[tensor], lambda: not self._is_cancelled.is_set())


def _allocated(tensors: Iterable[FileTensor], spare: list[mx.array]) -> Arrays:
    """Bytes, in rows because one side of an array cannot reach 2 ** 31."""
    arrays = {}
    for tensor in tensors:
        *rows, columns = tensor.storage_shape or (1,)
        shape = (*rows, columns * tensor.storage_type.itemsize)
        place = next((place for place, array in enumerate(spare) if array.shape == shape), None)
        arrays[tensor] = mx.contiguous(mx.zeros(shape, mx.uint8)) if place is None else spare.pop(place)
    spare.clear()  # before the new ones take their memory
    mx.eval(list(arrays.values()))
    return arrays


def _memory_of(array: mx.array) -> Bytes:
    """An evaluated array's own memory, which the CPU and the GPU share."""
    return np.asarray(array).reshape(-1)


def _typed(array: mx.array, tensor: FileTensor) -> mx.array:
    name = {"BF16": "bfloat16", "BOOL": "bool_"}.get(tensor.dtype, tensor.storage_type.name)
    return array.view(getattr(mx, name)).reshape(tensor.storage_shape)
