"""What keeps the benchmark's figures honest: draws, rows without a target, cold files and the pack's own plan."""

from dataclasses import replace

import pytest
import torch
from bench import cold, easycache, graph, measure, overhead, rows
from bench.host import Setting
from bench.pictures import PICTURES
from bench.planned import Planned

from qwenbridge.bridge import machine

OURS = rows.spread([4, 5, 6])


@pytest.mark.parametrize(
    ("peers", "of_times", "of_rates"),
    [
        ([[7, 8]], "faster", "slower"),
        ([[1, 3]], "slower", "faster"),
        ([[6, 20, 30]], "draw", "draw"),
        ([[1, 2, 4]], "draw", "draw"),
        ([[7, 8], [5, 9]], "draw", "slower"),
        ([[5, 9], [1, 3]], "slower", "draw"),
    ],
)
def test_overlapping_ranges_are_a_draw_and_the_best_peer_counts(peers, of_times, of_rates):
    peers = [rows.spread(each) for each in peers]
    assert (rows.verdict(OURS, *peers), rows.verdict(OURS, *peers, are_rates=True)) == (of_times, of_rates)


def test_a_row_without_a_target_is_neither_met_nor_missed():
    plain, met, missed = rows.figures_row("a", ratio=2), rows.row("b", "x", True), rows.row("c", "x", False)
    assert plain == {"name": "a", "ratio": 2, "target": None, "met": None}
    assert rows.table([plain]).split() == ["a", "ratio", "2"]
    assert rows.summary([plain, met, missed]) == "1 of 2 targets met, and 1 of 3 rows have none"
    assert rows.summary([met]) == "1 of 1 targets met"


def test_what_comes_before_each_turn_is_not_timed():
    now = [0]

    def wait(seconds):
        now[0] += seconds

    times = measure.interleaved({"a": lambda: wait(1)}, 2, lambda: now[0], before_each=lambda: wait(10))
    assert (times["a"]["max"], now[0]) == (1, 22)


def test_a_file_is_cold_after_eviction_or_the_benchmark_says_that_it_is_not(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(bytes(2**20))
    assert cold.cached_share(path) > 0
    try:
        cold.evict(path)
    except RuntimeError as error:  # some systems keep their temporary folder in memory
        assert "TMPDIR" in str(error) and cold.cached_share(path) > 0
    else:
        assert cold.cached_share(path) == 0


def test_a_budget_may_exceed_the_machine_for_a_while():
    before = machine.memory_budget()
    with measure.budget_of(10_000):
        assert machine.memory_budget() == 10**13
    assert machine.memory_budget() == before


def test_a_second_seed_is_counted_with_the_cache_only_where_the_pack_keeps_it(models):
    (picture,) = (each for each in PICTURES if each.name == "qwen_turbo_second_seed")
    path, counts, kept = picture.file.write(models / "diffusion_models"), [], []
    try:
        for budget in (11.5, 27):
            with graph.unfused(), measure.budget_of(budget):
                planned = Planned(picture, path)
                counts.append(planned.tflop())
                kept.append(planned.cached_bytes)
    finally:
        path.unlink()
    assert kept == [0, pytest.approx(2.2e9, rel=0.02)]
    assert 60 < counts[0] - counts[1] < 75  # the prefix


def test_the_overhead_is_taken_at_each_familys_own_size_and_finds_the_engines_calls(models, monkeypatch):
    for job in overhead.NARROW.values():
        assert (job.side, job.side) == job.architecture.family.trained_sizes[0]
    monkeypatch.setattr(overhead, "NARROW", {"z_image": replace(overhead.NARROW["z_image"], side=64)})
    setting = Setting(models.parent, full=False)
    try:
        (measured,) = overhead.rows(setting)
    finally:
        setting.model_file("diffusion_models", "z_image").unlink()
    assert (measured["name"], measured["side_pixels"]) == ("overhead.z_image", 64)


def test_psnr_is_in_decibels_and_finite_for_equal_pictures():
    black = torch.zeros(4, 4)
    assert (easycache.psnr(black + 0.1, black), easycache.psnr(black, black)) == (pytest.approx(20), 100)
