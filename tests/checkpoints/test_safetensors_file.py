"""Reading safetensors headers: what the library writes, and what a failed download leaves."""

import io
import json

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import save

from qwenbridge import QwenBridgeError
from qwenbridge.checkpoints.safetensors_file import read_safetensors
from qwenbridge.models import open_checkpoint

TYPES = {
    "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2, "I64": torch.int64, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
SOUND = save({"a.weight": torch.ones(3, 2), "b": torch.ones(5, dtype=torch.int8)}, {"note": "text"})
TEXT = st.text(st.characters(codec="utf-8"), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    path = tmp_path_factory.mktemp("headers") / "model.safetensors"

    def written(content):
        path.write_bytes(content)
        return path

    return written


def with_header(text):
    return len(text).to_bytes(8, "little") + text + bytes(64)


def reads_or_is_refused_by_name(path):
    try:
        header = read_safetensors(path)
    except QwenBridgeError as error:
        return path.name in str(error)
    return all(entry.read().nbytes == entry.nbytes for entry in header.tensors.values())


def pickled():
    buffer = io.BytesIO()
    torch.save({"weight": torch.ones(2)}, buffer)
    return buffer.getvalue()


@given(
    st.dictionaries(TEXT, st.tuples(st.sampled_from(list(TYPES)), st.lists(st.integers(0, 4), max_size=3)), max_size=4),
    st.dictionaries(TEXT, TEXT, min_size=1, max_size=2),
)
def test_whatever_safetensors_writes_reads_back(write, table, metadata):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randint(100, shape, generator=generator).to(TYPES[kind]) for name, (kind, shape) in table.items()
    }
    header = read_safetensors(write(save(tensors, metadata)))
    assert header.metadata == metadata
    assert {name: (entry.dtype, list(entry.shape)) for name, entry in header.tensors.items()} == table
    for name, tensor in tensors.items():
        actual = header.tensors[name].read()
        assert actual.shape == tensor.shape
        assert actual.tobytes() == tensor.flatten().view(torch.uint8).numpy().tobytes()


def test_a_download_cut_off_anywhere_says_so(write):
    for length in range(len(SOUND)):
        with pytest.raises(QwenBridgeError, match=f"model.safetensors is cut off: it has {length} bytes.*Download"):
            read_safetensors(write(SOUND[:length]))


@given(st.integers(0, len(SOUND) - 1), st.binary(min_size=1, max_size=3))
def test_damaged_bytes_never_crash(write, place, damage):
    assert reads_or_is_refused_by_name(write(SOUND[:place] + damage + SOUND[place + len(damage) :]))


@given(st.sampled_from(["dtype", "shape", "data_offsets"]), JSON, JSON)
@example("shape", [float("inf")], None)
@example("shape", [-1, -2], None)
@example("data_offsets", [-8, 0], None)
def test_fields_of_any_type_never_crash(write, field, value, metadata):
    fields = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], field: value}
    assert reads_or_is_refused_by_name(write(with_header(json.dumps({"a": fields, "__metadata__": metadata}).encode())))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "is a web page"),
        (b"\xef\xbb\xbf\r\n  <html lang='en'></html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12309866400\n", "is a Git LFS pointer"),
        (pickled(), "is a pickle or zip archive"),
        (b"PK\x03\x04" + bytes(64), "is a pickle or zip archive"),
        (b"Entry not found", "is not a safetensors file"),
        (b'{"error": "Unauthorized"}', "is not a safetensors file"),
        (bytes(4096), "is not a safetensors file"),
        (with_header(b'{"a":' * 100_000), "has a damaged header"),
        (with_header(b'{"a": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}'), "stores a as F4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_says_what_it_is(write, content, cause):
    with pytest.raises(QwenBridgeError, match=f"model.safetensors {cause}"):
        open_checkpoint(write(content))


def test_a_file_replaced_after_loading_is_not_read(write):
    header = read_safetensors(write(SOUND))
    np.testing.assert_array_equal(header.tensors["b"].read(), [1] * 5)
    write(SOUND + b" ")
    with pytest.raises(QwenBridgeError, match="has changed or gone"):
        header.tensors["b"].read()
