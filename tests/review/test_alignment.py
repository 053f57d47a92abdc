"""Subtask boundaries are carried over to a copy that is warped in time, and never to an unlike motion."""

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

from robodata_pipelines.analysis.alignment import align
from tests.support.reviewing import reaching, warped


def share_within(motions, fps, copies=25):
    """Of boundaries at random rows. Those of a copy that is refused count as missed."""
    random, errors = np.random.default_rng(0), []
    for number, motion in enumerate(motions * (copies // len(motions))):
        (copy, places), rows = warped(motion, number), random.integers(1, len(motion), 8)
        alignment = align(motion, copy)
        errors += [abs(alignment.row_for(row) - places[row]) / fps if alignment else np.inf for row in rows]
    return np.mean(np.array(errors) <= 0.3)


def real_motions(folder):
    if folder.name == "pusht":
        buffer = zarr.open(next(folder.glob("*.zarr")), mode="r")
        return np.split(np.hstack([buffer["data/action"], buffer["data/state"]]), buffer["meta/episode_ends"][:25])[:25]
    if folder.name == "minari":
        with h5py.File(next(folder.rglob("*.hdf5"))) as file:
            return [episode["actions"][:] for episode in file.values()]
    tables = map(pq.read_table, sorted(folder.glob("data/*/*.parquet")))
    return [np.hstack([table[name].to_pylist() for name in ("action", "observation.state")]) for table in tables]


@pytest.mark.parametrize(
    ("name", "fps"),
    [("lerobot-rebot", 30), ("lerobot-v21", 10), ("lerobot-v20-groot", 20), ("pusht", 10), ("minari", 100)],
)
def test_nine_boundaries_in_ten_on_real_episodes(samples, name, fps):
    motions = real_motions(samples / name)
    share = share_within(motions, fps)
    print(f"{name}: {share:.1%}")
    assert share >= 0.9
    random = np.random.default_rng(0)
    assert not any(align(motion, random.normal(size=motion.shape).cumsum(axis=0)) for motion in motions)


def test_nine_boundaries_in_ten_on_generated_episodes():
    assert share_within([reaching(seed) for seed in range(10)], 30, 10) >= 0.9


def test_ten_minutes_are_aligned_as_closely():
    assert share_within([reaching(0, 18_000, 400)], 30, 2) >= 0.9


def test_units_rates_idle_joints_and_gaps_do_not_matter():
    motion, random = reaching(0), np.random.default_rng(0)
    other = np.c_[motion[::3] * [57.3, 1, 1e-3, 1, 1, 1e6] + 5, random.normal(size=(100, 6))]
    other[40, 2], other[70, 3] = np.nan, np.inf
    alignment = align(np.c_[motion, random.normal(size=(300, 5)), np.ones(300)], other)
    assert np.allclose([alignment.row_for(row) for row in (0, 90, 210, 299)], [0, 30, 70, 99], atol=1)


@pytest.mark.parametrize("joints", [2, 6])
def test_unlike_motions_do_not_match(joints):
    motion = reaching(0)[:, :joints]
    others = [reaching(seed)[:, :joints] for seed in range(1, 20)]
    others += [motion[::-1], motion[:120], motion[:3], motion[:, 1:], motion * 0, motion * np.nan]
    assert [align(motion, other) for other in others] == [None] * len(others)
    assert align(motion * 0, motion * 0) is None
