"""Reading past the system's cache, which wants whole pages."""

import fcntl

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError
from qwenbridge.checkpoints import reading
from qwenbridge.checkpoints.reading import file_stamp, unchanged

CONTENT = np.random.default_rng(0).integers(256, size=150_001, dtype=np.uint8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    CONTENT.tofile(made := tmp_path_factory.mktemp("reading") / "model.safetensors")
    return made


def read(path, offset, length, is_wanted=lambda: True):
    target = np.zeros(length, np.uint8)
    with reading.unchanged(path, reading.file_stamp(path)) as file:
        reading.fill_uncached(target, file, offset, is_wanted)
    return target


@given(st.lists(st.integers(0, len(CONTENT)) | st.sampled_from([2**14, len(CONTENT)]), min_size=2, max_size=2))
def test_any_range_comes_out_whole(path, ends):
    start, end = sorted(ends)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "CHUNK_BYTES", 2**15)
        assert np.array_equal(read(path, start, end - start), CONTENT[start:end])


def test_a_range_past_the_end_is_no_silent_zeros(path):
    with pytest.raises(QwenBridgeError, match=r"model.safetensors has changed or gone"):
        read(path, len(CONTENT) - 10, 11)


def test_it_stops_between_chunks_when_no_longer_wanted(monkeypatch, path):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 2**15)
    assert not read(path, 0, len(CONTENT), iter([True, False]).__next__)[2**15 :].any()


def test_a_mac_is_asked_in_its_own_word_and_may_decline(monkeypatch, path):
    asked = []

    def declining(descriptor, *request):
        asked.append(request)
        raise OSError

    monkeypatch.setattr(fcntl, "F_NOCACHE", 48, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", declining)
    assert np.array_equal(read(path, 5, 100), CONTENT[5:105])
    assert asked == [(48, 1)]


def test_what_was_read_while_the_file_changed_is_not_taken(tmp_path):
    (path := tmp_path / "model").write_bytes(b"old")
    with pytest.raises(QwenBridgeError, match="has changed"), unchanged(path, file_stamp(path)):
        path.write_bytes(b"longer")
