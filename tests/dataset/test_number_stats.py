"""Statistics of numbers, against numpy."""

import tracemalloc

import numpy as np
import pytest

from robodata_pipelines.dataset import number_stats
from tests.support.statistics import LEVELS, agree, by_numpy


@pytest.mark.parametrize(
    "episodes",
    [
        [np.random.default_rng(n).random(100) + 5 * n for n in range(3)],
        [np.arange(50.0) ** 2],
        [np.float32([10000, 10001, 10002])],
        [1.7e9 + np.arange(100) / 30, 1.7e9 + 4 + np.arange(7) / 30],
        [np.stack([np.full(99, 2.0), 1.569 + np.linspace(-5e-4, 5e-4, 99)], 1).astype(np.float32)],
        [np.random.default_rng(0).integers(0, 65536, (40, 2), np.uint16), np.uint16([[1, 2]])],
        [np.random.default_rng(0).normal(size=(length, 3)) for length in (5, 200_000, 3)],
        [np.arange(5, 40), np.arange(40, 47)],
        [np.arange(40), np.arange(7), np.array([3, 3])],
        [np.arange(9) > 6, np.arange(4) > 0],
    ],
    ids=["disjoint", "short", "offset", "epoch", "constant", "uint16", "long", "consecutive", "overlapping", "flags"],
)
def test_tables_equal_numpy(episodes):
    blocks = [values.reshape(len(values), -1) for values in episodes]
    shape, lengths = blocks[0].shape[1:], [len(block) for block in blocks]
    shard, by_episode = number_stats.measure(iter(blocks), shape, lengths, range(len(blocks)), "sorted")
    assert agree(number_stats.pool([shard]), by_numpy(np.concatenate(episodes)))
    for number, values in enumerate(episodes):
        assert agree({key: rows[number] for key, rows in by_episode.items()}, by_numpy(values))
    singly = [number_stats.measure(iter([block]), shape, [len(block)], [0], "counted")[0] for block in blocks]
    unpacked = [number_stats.unpack(number_stats.pack({"x": shard}))["x"] for shard in singly]
    assert agree(number_stats.pool(unpacked), by_numpy(np.concatenate(episodes)))


@pytest.mark.slow
def test_ten_million_rows_are_exact_in_bounded_memory():
    def blocks():
        return (np.random.default_rng(n).random((100_000, 14), np.float32) for n in range(100))

    tracemalloc.start()
    shard, _ = number_stats.measure(blocks(), (14,), [5000] * 2000, range(2000), "sorted")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    last = np.concatenate([block[:, 13].astype(np.float64) for block in blocks()])
    assert shard.levels[:, 13, 0] == pytest.approx(np.quantile(last, list(LEVELS.values())), abs=1e-12)
    assert (shard.sampled_rows, peak < 150e6) == (0, True)
