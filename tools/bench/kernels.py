"""The kernels that Metal would launch for a lazy MLX graph, and the bytes that they read and write.

The rules follow MLX's source: `compile.cpp` for what is fused, `backend/common` for what is only a view, and
`backend/metal` for the layouts that each kernel takes without a copy. Nothing is run.
"""

import io
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from unittest import mock

import mlx.core as mx

from . import graph
from .graph import Array, Primitive, placeholder
from .strides import VIEWS, Layout, viewed

PRODUCTS = {"Matmul", "AddMM", "QuantizedMatmul", "Convolution", "attention", "rotation"}
_ELEMENT_WISE = {
    "Abs", "Add", "AsType", "BitwiseBinary", "Broadcast", "Cos", "Divide", "Equal", "Erf", "Exp", "Greater",
    "GreaterEqual", "Less", "LessEqual", "Log", "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum", "Minimum",
    "Multiply", "Negative", "NotEqual", "Power", "Round", "Select", "Sigmoid", "Sin", "Sqrt", "Square", "Subtract",
    "Tanh",
}  # fmt: skip
_FUSED_DEPTH = 11
_ROTATION = 256  # the runs of a rotated format. No weight of a real-size model is so small
_COMPILED = type(mx.compile(abs))

# What is one kernel on Metal but several operations on a CPU is a `Depends` in the graph, with a tag for its name.
_names: list[str] = []


def one_kernel(name: str, inputs: Sequence[Any], shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """Stands for the result of a kernel that reads each of the arrays among `inputs` once."""
    if name not in _names:
        _names.append(name)
    tag = placeholder((0, _names.index(name), 7), mx.bool_)
    arrays = [each for each in inputs if isinstance(each, mx.array)]
    return cast(mx.array, mx.depends(placeholder(shape, dtype), [tag, *arrays]))


def _norm(x: mx.array, *arguments: Any, **named: Any) -> mx.array:
    vectors = [each for each in (*arguments, *named.values()) if isinstance(each, mx.array)]
    dtype = mx.result_type(x, *vectors)
    return one_kernel("norm", [x.astype(dtype), *vectors], x.shape, dtype)


def _attention(q: mx.array, k: mx.array, v: mx.array, *, mask: Any = None, **_: Any) -> mx.array:
    dtype = mx.result_type(q, k, v)
    return one_kernel("attention", [*(each.astype(dtype) for each in (q, k, v)), mask], q.shape, dtype)


def _fused(name: str, function: Callable[..., mx.array], *arguments: Any) -> mx.array:
    """One of the engine's compiled functions, which MLX itself is asked to show to be one kernel."""
    fresh = [placeholder(each.shape, each.dtype) if isinstance(each, mx.array) else each for each in arguments]
    mx.enable_compile()
    try:
        result = function(*fresh)
    finally:
        mx.disable_compile()
    if len(launched := launches(result)) != 1:
        raise RuntimeError(f"{name} is not one kernel, but {launched}.")
    return one_kernel(name, arguments, result.shape, result.dtype)


def launches(*outputs: mx.array) -> list[str]:
    """The names of the operations before `outputs` that are no views, as MLX has them."""
    mx.export_to_dot(dot := io.StringIO(), *outputs)
    return [name for name in re.findall(r'label ="(\w+)', dot.getvalue()) if name not in VIEWS]


@contextmanager
def as_on_metal() -> Iterator[None]:
    """Graphs built inside can be counted, and must not be evaluated."""
    stand_ins: list[tuple[Any, str, Any]] = [
        (mx.fast, "rms_norm", _norm),
        (mx.fast, "layer_norm", _norm),
        (mx.fast, "rope", lambda x, *_, **__: one_kernel("rope", [x], x.shape, x.dtype)),
        (mx.fast, "scaled_dot_product_attention", _attention),
        (mx, "from_fp8", lambda x, dtype: one_kernel("from_fp8", [x], x.shape, dtype)),
        (mx, "contiguous", lambda x: one_kernel("contiguous", [x], x.shape, x.dtype)),
    ]
    for module in [each for name, each in sys.modules.items() if name.startswith(("qwenbridge.", "mflux."))]:
        for name, value in vars(module).items():
            if value is mx.fast.scaled_dot_product_attention:
                stand_ins.append((module, name, _attention))
            elif isinstance(value, _COMPILED) and module.__name__.startswith("qwenbridge."):
                stand_ins.append((module, name, partial(_fused, name.strip("_"), value)))
    with graph.unfused(), ExitStack() as patches:
        for stand_in in stand_ins:
            patches.enter_context(mock.patch.object(*stand_in))
        yield


@dataclass(frozen=True)
class Kernel:
    name: str
    nbytes: int  # read and written. A number that is broadcast counts once, as it stays in the cache

    @property
    def is_product(self) -> bool:
        return self.name in PRODUCTS


def traffic(kernels: Sequence[Kernel]) -> Counter[str]:
    """Bytes by the kernels' names, for all but matrix products and attention."""
    total = Counter[str]()
    for kernel in kernels:
        total[kernel.name] += 0 if kernel.is_product else kernel.nbytes
    return +total


def kernels_of(outputs: Sequence[mx.array], after: Sequence[mx.array] = (), compiled: bool = False) -> list[Kernel]:
    """What `outputs` need once `after` has been computed. With `compiled`, as if all of it were under `mx.compile`."""
    tape = [_named(primitive) for primitive in graph.primitives([*after, *outputs], with_ends=True)]
    earlier = {end.arrays[0].name for end in tape[-len(after) - len(outputs) :][: len(after)]}
    for primitive in reversed(tape):
        if earlier.intersection(each.name for each in primitive.results):
            earlier.update(each.name for each in (*primitive.arrays, *primitive.results))
    later = [primitive for primitive in tape if primitive.results[0].name not in earlier]
    groups = _fusions(later) if compiled else {}
    fused_away = {each.results[0].name for group in groups.values() for each in group[1:]}

    layouts: dict[str, Layout] = {}
    found: list[Kernel] = []

    def layout(array: Array) -> Layout:
        return layouts.get(array.name) or Layout.dense(array.shape, array.dtype.size)

    for primitive in tape:
        result = primitive.results[0].name
        if group := groups.get(result):
            inside = {each.results[0].name for each in group}
            read = {array.name: array for each in group for array in each.arrays if array.name not in inside}
            primitive = primitive._replace(name="compiled", arrays=list(read.values()))
        launched, written = _launch(primitive, [layout(each) for each in primitive.arrays])
        layouts.update(zip((each.name for each in primitive.results), written, strict=True))
        if result not in earlier and result not in fused_away:
            found += launched
    return found


def _named(primitive: Primitive) -> Primitive:
    if primitive.name == "Depends" and len(tag := primitive.arrays[1].shape) == 3 and tag[::2] == (0, 7):
        return primitive._replace(name=_names[tag[1]], arrays=primitive.arrays[2:])
    if primitive.name == "Broadcast" and primitive.arrays[0].shape == (1,) and primitive.is_of_constant:
        return primitive._replace(name="placeholder")
    if primitive.name == "Matmul" and primitive.arrays[1].shape == (_ROTATION, _ROTATION):
        return primitive._replace(name="rotation")
    return primitive


def _launch(primitive: Primitive, inputs: list[Layout]) -> tuple[list[Kernel], list[Layout]]:
    """Its kernels, the first of them copies of the inputs that it cannot read as they lie, and its results' layouts."""
    name, results = primitive.name, [Layout.dense(each.shape, each.dtype.size) for each in primitive.results]
    if name == "placeholder" or (name == "contiguous" and inputs[0].is_row_major):
        return [], results
    if name in VIEWS:
        views = [viewed(name, primitive.arguments, inputs[0], each) for each in results]
        if all(views):
            return [], [view for view in views if view]
        name = "copy"

    takes = _TAKES.get(name, lambda _: True)
    copies = [Kernel("copy", each.nbytes + each.dense_bytes) for each in inputs if not takes(each)]
    spread = [each for each in inputs if each.nbytes > each.item_size]
    keeps_order = name == "norm" or (name in (*_ELEMENT_WISE, "compiled") and len(spread) == 1)
    if keeps_order and not copies and spread and spread[0].is_gapless and spread[0].shape == results[0].shape:
        results = [spread[0]._replace(item_size=results[0].item_size)]
    elif name == "attention":  # which writes token by token, so that joining the heads needs no copy
        _, heads, _, width = results[0].shape
        results = [results[0]._replace(strides=(math.prod(results[0].shape[1:]), width, heads * width, 1))]
    read = results[0].nbytes if name == "Gather" else sum(each.nbytes for each in inputs)
    return [*copies, Kernel(name, read + sum(each.nbytes for each in results))], results


def _has_whole_rows(x: Layout) -> bool:
    return len(x.shape) < 2 or (
        x.is_gapless and x.strides[-1] == 1 and (x.shape[-2] == 1 or x.strides[-2] == x.shape[-1])
    )


_TAKES: dict[str, Callable[[Layout], bool]] = {
    "norm": _has_whole_rows,
    "attention": lambda x: x.strides[-1] == 1,
    **dict.fromkeys(("Matmul", "rotation"), lambda x: 1 in x.strides[-2:]),
    "QuantizedMatmul": lambda x: x.is_row_major,
}


def _fusions(tape: Sequence[Primitive]) -> dict[str, list[Primitive]]:
    """By its result, each chain of element-wise operations whose inner results nothing else reads, last first."""
    makers = {each.results[0].name: each for each in tape if each.name in _ELEMENT_WISE}
    readers: dict[str, set[str]] = defaultdict(set)
    for primitive in tape:
        for array in primitive.arrays:
            readers[array.name].add(primitive.results[0].name)

    def gather(name: str, depth: int, chain: dict[str, Primitive]) -> None:
        if name in chain or name not in makers or depth >= _FUSED_DEPTH:
            return
        if depth == 0 or makers[name].name == "Broadcast" or readers[name] <= chain.keys():
            chain[name] = makers[name]
            for array in makers[name].arrays:
                if makers[name].name != "Broadcast" or readers[name] <= chain.keys():
                    gather(array.name, depth + 1, chain)

    groups: dict[str, list[Primitive]] = {}
    taken: set[str] = set()
    for name, primitive in reversed(makers.items()):
        if name not in taken and primitive.name != "Broadcast":
            chain: dict[str, Primitive] = {}
            gather(name, 0, chain)
            groups[name] = list(chain.values())
            taken.update(chain)
    return groups
