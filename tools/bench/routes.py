"""The two ways to multiply by quantised weights: MLX's fused product, and dequantising first."""

from dataclasses import replace
from functools import partial

import mlx.core as mx

from qwenbridge.bridge import machine
from qwenbridge.checkpoints.formats import COMFYUI_FORMATS, MLX_AFFINE
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.engine.linear import Linear
from qwenbridge.engine.runtime import Runtime, to_numpy
from qwenbridge.engine.weights import Weights
from qwenbridge.selfcheck.seeded import written
from qwenbridge.selfcheck.seeded_formats import matrix_tensors

from . import jobs, measure
from .host import Setting
from .rows import Row, row, verdict

FORMATS = (COMFYUI_FORMATS["int8_tensorwise"], COMFYUI_FORMATS["float8_e4m3fn"], MLX_AFFINE[4])
ROUNDS = 3


def rows(setting: Setting) -> list[Row]:
    """With --full, Z-Image's largest matrix, for a token, a prompt and a picture. Otherwise a tenth of it."""
    outputs, counts = (10240, (1, 128, 4096)) if setting.full else (1024, (1, 256))
    fastest, found = machine.fastest_plan(), []
    for form in FORMATS:
        tensors = {f"layer.{end}": each for end, each in matrix_tensors(form, outputs, 3840).items()}
        described = {"layer": {"format": form.name}} if form.name in COMFYUI_FORMATS else {}
        checkpoint = written(tensors, ["layer.weight"], setting.folder, described=described)
        layer = Weights(checkpoint, Plan(fastest.precision), Runtime(fastest.precision)).linear("layer")
        found += [_compared(f"routes.{form.name}.{count}_rows", layer, count, fastest) for count in counts]
    return found


def _compared(name: str, layer: Linear, count: int, fastest: Plan) -> Row:
    x = layer.runtime.array(jobs.noise(count, 3840))
    layers = {"fused": layer, "dequantized": replace(layer, dequantize_from=0)}
    fused, dequantized = (to_numpy(each(x)) for each in layers.values())
    error = measure.agreement("dequantising first", dequantized, fused, "bfloat16")

    def product(each: Linear) -> None:
        mx.eval(each(x))

    times = measure.interleaved({route: partial(product, each) for route, each in layers.items()}, ROUNDS)
    dequantizes = fastest.dequantize_from is not None and count >= fastest.dequantize_from
    chosen, other = ("dequantized", "fused") if dequantizes else ("fused", "dequantized")
    return row(
        name,
        f"the route that this machine takes ({chosen}) is not the slower",
        verdict(times[chosen], times[other]) != "slower",
        precision=fastest.precision,
        **{f"{route}_seconds": each for route, each in times.items()},
        speedup_of_dequantized=times["fused"]["median"] / times["dequantized"]["median"],
        relative_error=error,
    )
