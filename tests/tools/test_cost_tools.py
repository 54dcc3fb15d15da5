"""The benchmark's own parts: its made-up files, its check of peers, its command, and the engine's fused kernels."""

import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from bench import jobs, measure, rows, synthetic
from comfy_server import REPOSITORY
from safetensors.torch import load_file

from qwenbridge.engine.runtime import to_numpy
from qwenbridge.models import open_checkpoint
from qwenbridge.models.qwen_image_21.tensors import QwenImage21

SMALL = QwenImage21(width=256, mlp_width=768, depth=1, text_width=64)


def test_a_made_up_file_is_safetensors_with_the_architectures_tensors(tmp_path):
    tensors = load_file(synthetic.write(SMALL, tmp_path / "model.safetensors"))
    assert {name: tuple(tensor.shape) for name, tensor in tensors.items()} == SMALL.shapes()
    assert all(tensor.isfinite().all() and tensor.float().std() > 0 for tensor in tensors.values())


@pytest.mark.parametrize("int8", [False, True])
def test_made_up_layers_keep_the_size_of_their_input(tmp_path, int8):
    path = synthetic.write(SMALL, tmp_path / "model.safetensors", blocks="I8" if int8 else "BF16")
    assert ("int8_tensorwise (rotated)" in open_checkpoint(path).formats()) == int8
    layer = synthetic.loaded_weights(path, "float32").linear("transformer_blocks.0.attn.to_q")
    assert to_numpy(layer(mx.array(jobs.noise(16, 256)))).std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("theirs", [np.full(4, 1.01), np.full(4, np.nan), np.ones((1, 4))], ids=["off", "NaN", "shape"])
def test_a_peer_that_computes_something_else_is_not_timed(theirs):
    with pytest.raises(RuntimeError, match="output of mflux"):
        measure.agreement("mflux", theirs, np.ones(4), "float32")


def test_contestants_take_turns():
    order = []
    times = measure.interleaved({name: lambda name=name: order.append(name) for name in "ab"}, rounds=3)
    assert "".join(order) == "abbaab"
    assert all(each["min"] <= each["median"] <= each["max"] for each in times.values())


def test_the_table_shows_a_miss_with_its_figures():
    table = rows.table([rows.row("steps.z", "twice as fast", False, ours_seconds=rows.spread([3, 1, 2]))])
    assert " ".join(table.split()) == "MISSED steps.z: twice as fast ours_seconds 2 (1 to 3)"


def test_an_unknown_group_is_refused_with_the_choices():
    command = [sys.executable, REPOSITORY / "tools" / "bench" / "__main__.py", "flop"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "there is no group 'flop'. Choose from: flops, traffic" in result.stderr
