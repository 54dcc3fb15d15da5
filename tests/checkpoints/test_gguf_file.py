"""The reader of GGUF headers, against the gguf package and on damaged files."""

import struct
import tracemalloc
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from bench.gguf_files import write_q4_k_m
from bench.jobs import QWEN3_4B
from hypothesis import given, settings
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError
from qwenbridge.checkpoints.gguf_file import read_gguf
from qwenbridge.checkpoints.qwen import Decoder, TextEncoder, Tower
from qwenbridge.models import open_checkpoint
from qwenbridge.models.flux2_klein.tensors import Flux2Klein
from qwenbridge.models.qwen_image_21.tensors import QwenImage21
from qwenbridge.models.z_image.tensors import ZImage
from support import gguf_files, tiny

ENCODER = TextEncoder(Decoder(256, 256, depth=2, heads=2, key_heads=1, vocabulary=8, theta=1e6, eps=2**-20))
TOWER = Tower(width=32, mlp_width=32, depth=3, heads=2, positions=4, deepstack_blocks=(0, 2))
SEEING = replace(ENCODER, decoder=replace(ENCODER.decoder, theta=3e6, rope_sections=(32, 16, 16)), tower=TOWER)
MEMORY_CAP = 4 * 2**20


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    path, tensors = tmp_path_factory.mktemp("gguf") / "sample.gguf", tiny.weights(ENCODER)
    gguf_files.write_decoder(path, ENCODER, tensors, gguf_files.in_turn(tensors))
    return path


@pytest.fixture(scope="module")
def oracle(sample):
    return gguf.GGUFReader(sample)


@pytest.fixture(scope="module")
def structure(oracle):
    """The offset and size of each count, length, type, side and offset in the header, but one of the vocabulary's."""
    places = []
    for field in (*oracle.fields.values(), *(tensor.field for tensor in oracle.tensors)):
        offset = field.offset
        for index, part in enumerate(field.parts):
            if part.itemsize > 1 and index < 7:
                places += [(offset + at, part.itemsize) for at in range(0, part.nbytes, part.itemsize)]
            offset += part.nbytes
    return places


def test_it_finds_what_the_package_finds(sample, oracle):
    source = read_gguf(sample)
    assert {tensor.dtype for tensor in source.tensors.values()} == {*gguf_files.TYPES, *gguf_files.FLOATS}
    assert list(source.tensors) == [tensor.name for tensor in oracle.tensors]
    for theirs in oracle.tensors:
        ours = source.tensors[theirs.name]
        assert (ours.dtype, ours.shape) == (theirs.tensor_type.name, tuple(theirs.shape[::-1]))
        assert ours.read().tobytes() == theirs.data.tobytes()
    assert source.metadata["general.architecture"] == "qwen3"


@given(st.integers(0, 10), st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1, max_size=4))
def test_any_alignment_and_shapes(tmp_path_factory, power, shapes):
    path = tmp_path_factory.getbasetemp() / "aligned.gguf"
    tensors = {str(number): torch.arange(np.prod(shape)).float().reshape(shape) for number, shape in enumerate(shapes)}
    gguf_files.write(path, tensors, {}, "any", describe=lambda writer: writer.add_custom_alignment(2**power))
    for name, tensor in read_gguf(path).tensors.items():
        assert np.array_equal(tensor.read(), tensors[name])


def read_within_the_cap(path):
    """The source, or the message."""
    tracemalloc.start()
    try:
        return read_gguf(path)
    except QwenBridgeError as error:
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MEMORY_CAP


@settings(max_examples=400)
@given(st.data())
def test_a_wrong_count_length_or_offset_gets_a_message_or_changes_no_tensor(sample, structure, data):
    content, (offset, size) = bytearray(sample.read_bytes()), data.draw(st.sampled_from(structure))
    old, most = int.from_bytes(content[offset : offset + size], "little"), 256**size - 1
    extremes = st.sampled_from([0, 1, 19_999, 999_999, 2**31, 2**32 - 1, 2**40, 2**63, most])
    new = data.draw(extremes | st.integers(0, most) | st.integers(-64, 64).map(lambda change: old + change)) & most
    content[offset : offset + size] = new.to_bytes(size, "little")
    (path := sample.with_name("damaged.gguf")).write_bytes(content)
    if isinstance(found := read_within_the_cap(path), str):
        assert found.startswith("damaged.gguf ")
        return
    # A setting's value, a type of the same size, or a side that is short by less than the padding after it.
    tensors = list(zip(found.tensors.values(), read_gguf(sample).tensors.values(), strict=True))
    assert all(ours.offset == sound.offset for ours, sound in tensors)
    if any(ours.shape != sound.shape for ours, sound in tensors):
        with pytest.raises(QwenBridgeError, match=r"^damaged.gguf "):
            open_checkpoint(path)


@given(st.data())
def test_a_file_that_is_cut_anywhere_says_so(sample, oracle, data):
    end = oracle.tensors[-1].data_offset + oracle.tensors[-1].n_bytes
    length = data.draw(st.integers(4, oracle.data_offset) | st.integers(4, end - 1))
    (path := sample.with_name("cut.gguf")).write_bytes(sample.read_bytes()[:length])
    assert read_within_the_cap(path).startswith("cut.gguf is cut off")


@given(st.binary(max_size=200), st.integers(0, 3), st.integers(0, 3))
def test_noise_after_the_counts_gets_a_message(sample, noise, tensors, keys):
    (path := sample.with_name("noise.gguf")).write_bytes(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + noise)
    with pytest.raises(QwenBridgeError, match=r"^noise.gguf "):
        open_checkpoint(path)


@pytest.mark.parametrize(
    "name", sorted({*gguf.GGMLQuantizationType.__members__} - {*gguf_files.TYPES, *gguf_files.FLOATS})
)
def test_any_other_type_is_refused_by_name(tmp_path, sample, oracle, name):
    field, content = oracle.tensors[0].field, bytearray(sample.read_bytes())
    offset = field.offset + sum(part.nbytes for part in field.parts[:4])
    content[offset : offset + 4] = struct.pack("<I", gguf.GGMLQuantizationType[name])
    (tmp_path / "other.gguf").write_bytes(content)
    with pytest.raises(QwenBridgeError, match=f"other.gguf stores token_embd.weight as {name}, .*Q4_K_M"):
        open_checkpoint(tmp_path / "other.gguf")


def test_settings_come_from_the_header_and_not_from_a_config_beside_it(tmp_path):
    tensors = tiny.weights(SEEING)
    (tmp_path / "config.json").write_text("not JSON")
    gguf_files.write_decoder(tmp_path / "encoder.gguf", SEEING, tensors, {})
    assert open_checkpoint(tmp_path / "encoder.gguf").architecture == replace(SEEING, tower=None, lacks_tower=True)
    gguf_files.write_tower(tmp_path / "mmproj-F16.gguf", SEEING, tensors, {})
    assert open_checkpoint(tmp_path / "encoder.gguf").architecture == SEEING
    with pytest.raises(
        QwenBridgeError, match=r"mmproj-F16.gguf is a vision tower, which is read with the text encoder"
    ):
        open_checkpoint(tmp_path / "mmproj-F16.gguf")


def test_the_tower_is_the_one_that_fits_and_has_the_nearest_name(tmp_path):
    narrow = replace(SEEING, decoder=replace(SEEING.decoder, width=64))
    path = tmp_path / "Qwen3VL-8B-Instruct-Q4_K_M.gguf"
    gguf_files.write_decoder(path, SEEING, tiny.weights(SEEING), {})
    gguf_files.write_tower(tmp_path / "mmproj-Qwen3VL-8B-Instruct-Q4_K_M.gguf", narrow, tiny.weights(narrow), {})
    (tmp_path / "mmproj-unfinished.gguf").write_bytes(b"GGUF\3")
    assert open_checkpoint(path).architecture.tower is None
    assert "mmproj-unfinished.gguf is cut off" in open_checkpoint(path).source.notes[0]
    for name in ("mmproj-Another-8B-F16.gguf", "mmproj-Qwen3VL-8B-Instruct-F16.gguf", "mmproj-Zzz-F16.gguf"):
        gguf_files.write_tower(tmp_path / name, SEEING, tiny.weights(SEEING), {})
    assert [each.name for each in open_checkpoint(path).source.paths] == [
        path.name,
        "mmproj-Qwen3VL-8B-Instruct-F16.gguf",
    ]


def test_the_tower_of_qwen35_is_not_taken_though_it_is_as_wide(tmp_path):
    other = replace(SEEING, tower=replace(TOWER, deepstack_blocks=()))
    gguf_files.write_decoder(tmp_path / "encoder.gguf", SEEING, tiny.weights(SEEING), {})
    gguf_files.write_tower(tmp_path / "mmproj-F16.gguf", other, tiny.weights(other), {})
    assert open_checkpoint(tmp_path / "encoder.gguf").architecture.lacks_tower


def test_another_language_model_is_named(tmp_path):
    gguf_files.write(tmp_path / "llama.gguf", {"token_embd.weight": torch.ones(2, 2)}, {}, "llama")
    with pytest.raises(QwenBridgeError, match=r"llama.gguf is a language model of llama.cpp's kind llama"):
        open_checkpoint(tmp_path / "llama.gguf")


@pytest.mark.parametrize("architecture", [ZImage(), Flux2Klein(), QwenImage21(), QWEN3_4B], ids=lambda each: each.title)
def test_a_real_size_model_is_known_by_its_tensors(tmp_path, architecture):
    checkpoint = open_checkpoint(write_q4_k_m(architecture, tmp_path / "hollow.gguf"))
    assert (checkpoint.architecture, checkpoint.unused) == (architecture, ())
