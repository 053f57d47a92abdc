"""Older formats' digests of eight pictures give way to whole ones, and only a changed picture is encoded again."""

import shutil

import h5py
import numpy as np
import pytest

from robodata_pipelines import RobodataError, verify
from robodata_pipelines.engine.tasks import OldDigestTask
from tests.support.reading import convert
from tests.support.recordings import buffer_arrays, ids, paint, write_hdf5
from tests.support.servers import PROJECT

each_format = pytest.mark.parametrize("stored", ["format-1", "format-2"])


def record(raw, *numbers, file="all.hdf5"):
    for number in numbers:
        depth = np.broadcast_to(ids(number, 20).astype(np.uint16)[:, None, None] + 300, (20, 32, 48))
        arrays = buffer_arrays([(number, 20)]) | {"depth": depth}
        write_hdf5(raw / file, {f"demo_{number}/{key}": values for key, values in arrays.items()}, mode="a")


def paint_over(raw, frame):
    with h5py.File(raw / "all.hdf5", "a") as file:
        file["demo_0/top"][frame] = paint([777])[0]


@pytest.fixture
def old(stored, raw, out):
    record(raw, 0, 1)
    return shutil.copytree(PROJECT / "tests/stored/shared-hdf5" / stored, out)


@each_format
def test_an_upgrade_encodes_nothing_and_later_edits_are_seen(old, raw, encodings, monkeypatch):
    assert verify(old, raw, workers=0).warnings == []
    assert (convert(raw).result.status, encodings) == ("skipped", [])
    monkeypatch.setattr(OldDigestTask, "run", None)
    paint_over(raw, 3)
    record(raw, 2)
    assert (convert(raw).numbers()[2:5], len(encodings)) == ([2, 777, 4], 2)


@pytest.mark.parametrize(("stored", "frame"), [("format-1", 2), ("format-2", 3)])
def test_an_edit_from_before_the_upgrade_is_seen_as_far_as_the_digests_reach(old, raw, encodings, frame):
    paint_over(raw, frame)
    record(raw, 2)
    assert (convert(raw).numbers()[frame], len(encodings)) == (777, 2)


@pytest.mark.parametrize("stored", ["format-1"])
def test_verify_finds_what_a_sample_missed(old, raw):
    paint_over(raw, 3)
    convert(raw)
    with pytest.raises(RobodataError, match="another picture in frame 3"):
        verify(old, raw, workers=0)


@each_format
def test_an_episode_that_was_archived_during_the_upgrade_is_known_when_it_returns(old, raw, tmp_path, encodings):
    (raw / "all.hdf5").rename(tmp_path / "away.hdf5")
    record(raw, 2, 3, file="new.hdf5")
    convert(raw, settings={"keep_missing": True})
    encodings.clear()
    (tmp_path / "away.hdf5").rename(raw / "back.hdf5")
    assert convert(raw, settings={"keep_missing": True}).holds([(number, 20) for number in range(4)])
    assert encodings == []
