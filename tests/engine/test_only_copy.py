"""An archived episode goes only with `allow_removal`, and whatever else a build removes can be had back."""

import re
import shlex
import shutil
import time
from pathlib import Path

import h5py
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.engine import places
from tests.support.layouts import as_buffer, as_groups
from tests.support.reading import Output, command, convert, crop, merge
from tests.support.recordings import THREE, WRIST, add_aloha, aloha, aloha_arrays, paint, write_hdf5

KEEP = {"keep_missing": True}


def record(raw, number, success):
    return write_hdf5(raw / f"episode_{number}.hdf5", aloha_arrays(*THREE[number]), {"/": {"success": success}})


@pytest.fixture
def recorded(raw):
    """The first has failed."""
    for number in range(3):
        record(raw, number, number > 0)
    return raw


@pytest.mark.parametrize("builds_between", [False, True])
@pytest.mark.parametrize(
    "change",
    [{"exclude": ["episode_0"]}, {"only_successful": True}, {"where": {"success": True}}, {"keep_missing": False}],
)
def test_no_setting_removes_an_archived_episode_unasked(recorded, out, change, builds_between):
    convert(recorded, settings=KEEP)
    (recorded / "episode_0.hdf5").unlink()
    if builds_between:
        convert(recorded)
    for options in ({}, {"force": True}, {"dry_run": True}):
        with pytest.raises(RobodataError, match=r"only copy of episode_0\.hdf5.*--allow-removal"):
            convert(recorded, settings=KEEP | change, **options)
    assert Output(out).holds(THREE)
    assert convert(recorded, settings=KEEP | change, allow_removal=True).holds(THREE[1:])


def test_consent_holds_for_one_build(recorded):
    convert(recorded, settings=KEEP)
    for number in (0, 1):
        (recorded / f"episode_{number}.hdf5").unlink()
    convert(recorded, settings=KEEP | {"exclude": [0]}, allow_removal=True)
    with pytest.raises(RobodataError, match="only copy"):
        convert(recorded, settings=KEEP | {"exclude": [0, 1]})


def test_no_setting_takes_a_camera_from_an_archived_episode_unasked(recorded):
    convert(recorded, settings=KEEP)
    (recorded / "episode_0.hdf5").unlink()
    with pytest.raises(RobodataError, match="take a camera"):
        convert(recorded, settings=KEEP | {"drop": ["wrist"]})
    output = convert(recorded, settings=KEEP | {"drop": ["wrist"]}, allow_removal=True)
    assert (output.holds(THREE), WRIST in output.features) == (True, False)


def test_force_replaces_no_other_commands_archive_and_no_exports(recorded, out, tmp_path):
    dataset = convert(recorded, tmp_path / "dataset").root
    merge([recorded], out, KEEP)
    robodata.export(dataset, tmp_path / "old", KEEP, workers=0)
    (recorded / "episode_0.hdf5").unlink()
    convert(recorded, dataset)
    with pytest.raises(RobodataError, match=r"only copy.*--allow-removal"):
        crop(dataset, out, force=True)
    with pytest.raises(RobodataError, match=r"only copy.*--allow-removal"):
        robodata.export(dataset, tmp_path / "old", {}, force=True, workers=0)
    assert robodata.export(dataset, tmp_path / "old", {}, allow_removal=True, workers=0).episodes == 2


def test_a_failure_whose_file_was_only_touched_is_left_out(recorded):
    convert(recorded, settings=KEEP)
    (recorded / "episode_0.hdf5").chmod(0o600)
    assert convert(recorded, settings=KEEP | {"only_successful": True}).holds(THREE[1:])


def test_a_new_take_under_an_archived_name_stays_beside_it(raw):
    convert(aloha(raw, (6, 7)), settings=KEEP)
    output = convert(add_aloha(raw, 9, name="episode_1.hdf5").parent)
    assert output.holds([(0, 6), (1, 7), (9, 6)])
    name = re.search(r'add "(.*)" to `exclude`, and run once with `allow_removal`', output.remarks)[1]
    assert convert(raw, settings=KEEP | {"exclude": [name]}, allow_removal=True).holds([(0, 6), (9, 6)])
    assert convert(raw).result.status == "skipped"


def test_an_edited_take_replaces_its_earlier_copy(raw):
    convert(aloha(raw), settings=KEEP)
    with h5py.File(raw / "episode_1.hdf5", "a") as file:
        file["observations/images/top"][0] = paint([777])[0]
    output = convert(raw)
    assert (output.lengths, output.numbers()[6]) == ([6, 7, 5], 777)


def got_back(remarks, folder):
    words = shlex.split(re.search(r"To get it back: `robodata (.*?)`", remarks)[1])
    assert command(*(folder if word == "NEW_FOLDER" else word for word in words)).returncode == 0
    return Output(folder)


@pytest.mark.parametrize("change", [{"exclude": [1]}, {"task": "Wave."}, {"exclude": [1], "keep_versions": 1}])
def test_a_build_that_removes_or_replaces_keeps_the_version_before(raw, out, tmp_path, change):
    convert(aloha(raw))
    before = got_back(convert(raw, settings=change).remarks, tmp_path / "back")
    assert (before.holds(THREE), set(before.tasks)) == (True, {"raw"})
    convert(raw, settings={"exclude": [2]})
    assert len(robodata.versions(out)) == 2


@pytest.mark.parametrize("slip", ["deleted", "overwritten"])
def test_no_later_build_prunes_the_last_copy(raw, out, tmp_path, slip):
    convert(aloha(raw))
    (raw / "episode_1.hdf5").unlink()
    if slip == "overwritten":
        add_aloha(raw, 9, name="episode_1.hdf5")
    remarks = convert(raw).remarks
    for task in ("a", "b", "c"):
        convert(raw, task=task)
    assert got_back(remarks, tmp_path / "back").holds(THREE)
    assert command(*shlex.split(re.search(r"`robodata (unpin .*?)`", remarks)[1])).returncode == 0
    assert len(robodata.versions(out)) == 2


def test_force_pins_what_it_knows_no_other_copy_of(raw, out, tmp_path):
    convert(aloha(raw))
    other = convert(aloha(tmp_path / "other_raw", [4]), tmp_path / "other").root
    robodata.pull(other, out, force=True)
    crop(other, out, force=True)
    pinned = [Output(version.path).lengths for version in robodata.versions(out) if version.pins]
    assert pinned == [[4], [6, 7, 5]]


def test_a_pull_keeps_the_local_note_that_it_replaces(raw, out, tmp_path):
    robodata.pull(convert(aloha(raw)).root, copy := tmp_path / "copy")
    for folder, text in ((out, "Theirs."), (copy, "Mine.")):
        (folder / "notes.txt").write_text(text)
    convert(add_aloha(raw, 3).parent)
    assert "notes.txt" in robodata.pull(out, copy).warnings[0]
    assert [Path(version.path, "notes.txt").read_text() for version in robodata.versions(copy)] == ["Theirs.", "Mine."]


def test_an_append_keeps_no_version(raw, out):
    convert(aloha(raw))
    convert(add_aloha(raw, 3).parent)
    convert(raw, force=True)
    assert len(robodata.versions(out)) == 1


def test_episodes_that_return_soon_take_their_old_places(raw, tmp_path, monkeypatch):
    episodes = [(number, 6) for number in range(7)]

    def move(numbers, origin, target):
        for number in numbers:
            (origin / f"episode_{number}.hdf5").rename(target / f"episode_{number}.hdf5")
        return convert(raw, allow_removal=True)

    convert(aloha(raw, [6] * 6))
    move([1, 4], raw, tmp_path)
    add_aloha(raw, 6)
    move([0, 2], raw, tmp_path)
    assert move([2, 4], tmp_path, raw).holds(episodes[2:])
    assert move([1], tmp_path, raw).holds(episodes[1:])
    later = time.time() + places.RETURN_SECONDS
    monkeypatch.setattr("robodata_pipelines.engine.output.time.time", lambda: later)
    assert move([0], tmp_path, raw).holds([*episodes[1:], episodes[0]])


@pytest.mark.parametrize("layout", [as_groups, as_buffer])
def test_a_file_that_is_filled_anew_replaces_no_archived_episode(raw, layout):
    for numbers in ((0, 1, 2), (2, 3, 4)):
        shutil.rmtree(raw, ignore_errors=True)
        layout(raw, [(number, 5 + number) for number in numbers])
        output = convert(raw, settings=KEEP)
    assert output.holds([(number, 5 + number) for number in range(5)])


def test_the_last_episode_of_a_file_may_grow(raw):
    for length in (3, 8):
        as_groups(raw, [(0, 6), (1, length)])
        output = convert(raw, settings=KEEP)
    assert output.holds([(0, 6), (1, 8)])


def test_a_merge_follows_keep_missing_beside_a_members_recordings(raw, out):
    (aloha(raw) / "dataset.yaml").write_text("keep_missing: true")
    merge([raw], out)
    (raw / "episode_0.hdf5").unlink()
    assert merge([raw], out).holds(THREE)


def test_a_merge_that_keeps_missing_episodes_follows_a_members_exclude(raw, out, tmp_path):
    merge([convert(aloha(raw)).root], tmp_path / "merged", KEEP)
    assert merge([convert(raw, settings={"exclude": [1]}).root], tmp_path / "merged", KEEP).holds(THREE[::2])


def test_a_forced_pull_pins_a_dataset_whose_manifest_is_damaged(raw, out, tmp_path):
    (convert(aloha(raw)).root / "meta/robodata.json").write_text("{")
    other = convert(aloha(tmp_path / "other_raw", [4]), tmp_path / "other").root
    assert "is pinned" in robodata.pull(other, out, force=True).warnings[0]
    assert Output(next(tmp_path.glob(".out.robodata/pins/*"))).holds(THREE)
