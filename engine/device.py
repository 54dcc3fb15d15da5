"""What MLX's default device is, and a way to compute beside it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx


def device_name() -> str:
    return str(mx.device_info().get("device_name") or "an unnamed chip")


def is_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


def rounds_to_tf32() -> bool:
    """Whether float32 products keep only 10 bits of each factor's fraction, as Metal's do by default from the M5 on."""
    fine = 1 + math.ldexp(1, -14)
    return not mx.all(mx.contiguous(mx.full((128, 128), fine)) @ mx.eye(128) != 1).item()


@contextmanager
def plain_cpu() -> Iterator[None]:
    """Compute on the CPU, one operation at a time. To fuse there MLX calls a C++ compiler, which a Mac may lack."""
    was_compiling = _is_compiling()
    mx.disable_compile()
    try:
        with mx.stream(mx.cpu):
            yield
    finally:
        if was_compiling:
            mx.enable_compile()


def _is_compiling() -> bool:
    """MLX has no way to ask. But it runs a compiled function's Python only once."""
    calls: list[None] = []

    def noted(x: mx.array) -> mx.array:
        calls.append(None)
        return x

    compiled = mx.compile(noted)
    for _ in range(2):
        compiled(mx.array(0))
    return len(calls) == 1
