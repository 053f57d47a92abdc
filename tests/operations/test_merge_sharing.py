"""A merge shares the videos of our own datasets, and nothing else."""

import os
import shutil

import numpy as np
import pytest

from robodata_pipelines import RobodataError, verify
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.sources import joint_ranges
from robodata_pipelines.storage.places import locate
from tests.operations.test_merge import built, fives
from tests.support.reading import Output, convert, flip_byte, merge
from tests.support.recordings import vectors


def inodes(*roots, pattern="*"):
    return {file.stat().st_ino for root in roots for file in root.rglob(pattern) if file.is_file()}


@pytest.fixture
def members(tmp_path):
    return [built(tmp_path / "a", [0, 1]), built(tmp_path / "b", [2, 3])]


def test_videos_stay_shared_after_an_append_and_outlive_their_member(members, out):
    listed = discover(locate(members[0])).signature
    merge(members, out)
    assert inodes(out) & inodes(*members) == inodes(*members, pattern="*.mp4")
    assert discover(locate(members[0])).signature == listed
    built(members[0], [4])
    assert Output(out).holds(fives(0, 1, 2, 3))
    merge(members, out)
    assert inodes(out) & inodes(*members) == inodes(*members, pattern="*.mp4")
    for member in members:
        shutil.rmtree(member)
    assert Output(out).holds(fives(0, 1, 2, 3, 4))
    assert verify(out, workers=0).warnings == []


def test_another_writers_files_are_not_touched(members, out):
    (members[0] / "meta/robodata.json").unlink()
    before = {file: file.stat().st_ctime_ns for file in members[0].rglob("*")}
    merge(members, out)
    assert {file: file.stat().st_ctime_ns for file in members[0].rglob("*")} == before
    next(members[0].rglob("*.mp4")).write_bytes(b"")
    assert Output(out).holds(fives(0, 1, 2, 3))


def test_a_plain_copy_of_a_member_may_be_overwritten(members, out, tmp_path):
    copy = shutil.copytree(members[0], tmp_path / "copy")
    merge([copy, members[1]], out)
    shutil.copytree(members[1], copy, dirs_exist_ok=True)
    assert Output(out).holds(fives(0, 1, 2, 3))
    assert verify(out, workers=0).warnings == []


def test_a_damaged_shared_video_is_refused_until_its_member_is_built_again(members, out, tmp_path):
    merge(members, out)
    flip_byte(next(members[0].rglob("*.mp4")))
    with pytest.raises(RobodataError, match="first rebuild its dataset"):
        merge(members, out, force=True)
    convert(tmp_path / "raw_a", members[0], force=True)
    assert merge(members, out, force=True).holds(fives(0, 1, 2, 3))
    assert inodes(out, pattern="*.mp4") == inodes(*members, pattern="*.mp4")


def test_a_disk_without_links_gives_the_same_merge(members, out, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("another file system")

    shared = merge(members, out)
    monkeypatch.setattr(os, "link", refuse)
    # A copy has other stamps, so its rows are staged too.
    copies = [shutil.copytree(each, tmp_path / "copies" / each.name, copy_function=shutil.copy) for each in members]
    copied = merge(copies, tmp_path / "copied")
    assert copied.holds(fives(0, 1, 2, 3))
    assert (copied.result.version, copied.stats) == (shared.result.version, shared.stats)
    assert not inodes(copied.root) & inodes(*copies)


def test_rows_that_a_setting_changes_are_not_taken_from_the_members_table(members, out):
    output = merge(members, out, {"features": {"action": {"scale": 2}}, "exclude": ["b/episode_2.hdf5"]})
    assert np.array_equal(output["action"], 2 * np.concatenate([vectors(number, 5) for number in (0, 1, 3)]))
    assert np.allclose(output.stats["action"]["mean"], output["action"].mean(axis=0))


def test_an_append_does_not_read_the_members_joints_again(members, out, monkeypatch):
    built(members[1], [4, 5, 6])
    merge(members, out)
    built(members[1], [7])
    monkeypatch.setattr(joint_ranges._RangeTask, "run", lambda task: pytest.fail(f"{task.subject} was read again."))
    assert merge(members, out).holds(fives(*range(8)))
