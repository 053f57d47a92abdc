"""Statistics of numbers, against numpy."""

import tracemalloc

import numpy as np
import pytest

from robodata_pipelines.dataset import table_stats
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
    ],
    ids=["disjoint", "short", "large offset", "epoch", "constant", "uint16", "longer than a batch"],
)
def test_tables_equal_numpy(episodes):
    blocks = [values.reshape(len(values), -1) for values in episodes]
    found = table_stats.measure(iter(blocks), blocks[0].shape[1:], [len(one) for one in blocks], "exact")
    assert agree(found.whole, by_numpy(np.concatenate(episodes)))
    for number, values in enumerate(episodes):
        assert agree({name: one[number] for name, one in found.episodes.items()}, by_numpy(values))


@pytest.mark.slow
def test_ten_million_rows_are_exact_in_bounded_memory():
    def blocks():
        return (np.random.default_rng(n).random((100_000, 14), np.float32) for n in range(100))

    tracemalloc.start()
    found = table_stats.measure(blocks(), (14,), [5000] * 2000, "exact")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    last = np.concatenate([block[:, 13].astype(np.float64) for block in blocks()])
    assert [found.whole[name][13] for name in LEVELS] == pytest.approx(
        np.quantile(last, list(LEVELS.values())), abs=1e-12
    )
    assert (found.sampled_rows, peak < 150e6) == (0, True)
