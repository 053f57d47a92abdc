"""Nothing already done is done again, and what is published keeps its place."""

import cProfile
import os
import shutil

import h5py
import numpy as np
import pytest
import zarr

from robodata_pipelines import RobodataError, inspect, verify
from robodata_pipelines.engine.tasks import DigestTask
from robodata_pipelines.recordings.formats.zarr_arrays import ZarrContainer
from tests.support.layouts import as_buffer, as_files, as_groups, every_layout
from tests.support.reading import Output, convert, crop, snapshot
from tests.support.recordings import (
    THREE,
    TOP,
    add_aloha,
    age,
    aloha,
    buffer,
    buffer_arrays,
    paint,
    write_hdf5,
    write_zarr,
)


@every_layout
def test_only_the_new_episode_is_encoded(raw, out, store, encodings):
    store(raw, THREE[:1])
    convert(raw)
    store(raw, THREE)
    assert convert(raw).result.converted == 2
    crop(out, crop_params={TOP: (0, 0, 32, 48)})
    encodings.clear()
    store(raw, [*THREE, (3, 6)])
    assert convert(raw).holds([*THREE, (3, 6)])
    assert crop(out, crop_params={TOP: (0, 0, 32, 48)}).holds([*THREE, (3, 6)])
    assert len(encodings) == 2
    assert Output(out).stats["index"]["max"] == [23]


@every_layout
def test_a_take_recorded_again_at_the_same_length_and_back(raw, store):
    for middle in (1, 8, 1):
        store(raw, [(0, 6), (middle, 7), (2, 5)])
        output = convert(raw)
        assert output.holds([(0, 6), (middle, 7), (2, 5)])
    assert output.result.converted == 1


@pytest.mark.parametrize("store", [as_files, as_buffer])
def test_one_changed_picture_is_noticed_even_with_the_old_mtime(raw, store):
    store(raw, [(0, 40)])
    convert(raw)
    times = {file: file.stat() for file in raw.rglob("*")}
    if store is as_files:
        with h5py.File(raw / "episode_0.hdf5", "a") as file:
            file["top"][3] = paint([777])[0]
    else:
        zarr.open_group(raw / "buffer.zarr")["data/top"][3] = paint([777])[0]
    for file, status in times.items():
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert convert(raw).numbers()[2:5] == [2, 777, 4]


@every_layout
def test_touching_or_copying_encodes_and_publishes_nothing(raw, out, tmp_path, store, encodings, monkeypatch):
    store(raw, THREE)
    convert(raw, task="a")
    before = snapshot(out)
    encodings.clear()
    copy = shutil.copytree(raw, tmp_path / "copy", copy_function=shutil.copyfile)
    assert convert(copy, out, task="a").result.status == "skipped"
    assert (snapshot(out), encodings) == (before, [])
    monkeypatch.setattr(DigestTask, "run", None)
    assert convert(copy, out, task="a").result.status == "skipped"


def test_an_output_survives_a_plain_copy(raw, out, tmp_path):
    convert(aloha(raw))
    copy = shutil.copytree(out, tmp_path / "elsewhere/copy", copy_function=shutil.copyfile)
    add_aloha(raw, 3)
    assert convert(raw, copy).result.converted == 1
    assert not any(file.is_symlink() for file in copy.rglob("*"))


def test_an_append_leaves_full_files_and_existing_frames_alone(raw, out):
    caps = {"video_files_size_in_mb": 0.005, "data_files_size_in_mb": 0.009}
    before = convert(aloha(raw, [6] * 7), settings=caps)
    inodes = {file: file.stat().st_ino for file in out.glob("*/**/file-*") if "meta" not in file.parts}
    add_aloha(raw, 7, name="a_late_file_that_sorts_first.hdf5")
    after = convert(raw, settings=caps)
    assert after.holds([(episode, 6) for episode in range(8)])
    assert after.episodes[:7] == before.episodes
    last = {max(folder.iterdir()) for folder in {file.parent for file in inodes}}
    full = set(inodes) - last
    assert len(full) >= 3
    assert all(file.stat().st_ino == inodes[file] for file in full)
    assert inspect(out, workers=0).episodes[7].source == "a_late_file_that_sorts_first.hdf5"


@pytest.mark.parametrize(
    ("change", "videos"),
    [
        ({"task": "New words."}, 0),
        ({"robot_type": "arm", "features": {"action": {"names": list("abcd")}}}, 0),
        ({"drop": ["observations/qvel", "observations/images/wrist"]}, 0),
        ({"rename": {"observations/images/wrist": "observation.images.hand"}}, 0),
        ({"stats": {"video_frames_per_episode": 2}}, 0),
        ({"video_files_size_in_mb": 0.001}, 0),
        ({"cameras": {"wrist": {"flip": "both"}}}, 3),
        ({"quality": 10}, 6),
    ],
)
def test_a_settings_change_redoes_only_what_it_affects(raw, tmp_path, encodings, change, videos):
    convert(aloha(raw))
    encodings.clear()
    output = convert(raw, settings=change)
    assert (output.result.status, len(encodings)) == ("written", videos)
    fresh = convert(raw, tmp_path / "fresh", change)
    assert (output.info, output.table, output.tasks) == (fresh.info, fresh.table, fresh.tasks)
    assert output.holds(THREE)


@pytest.mark.parametrize("store", [as_groups, as_buffer])
def test_a_deleted_episode_is_removed_and_later_ones_move_down(raw, store):
    store(raw, THREE)
    convert(raw)
    store(raw, [THREE[0], THREE[2]])
    output = convert(raw)
    assert output.holds([(0, 6), (2, 5)])
    assert ([(move.old, move.new) for move in output.result.moved], output.result.converted) == ([(1, None), (2, 1)], 0)


def test_many_vanished_episodes_need_consent(raw, out):
    convert(aloha(raw, [3] * 10))
    for episode in range(4):
        (raw / f"episode_{episode}.hdf5").unlink()
    with pytest.raises(RobodataError, match=r"4 of the 10.*allow_removal"):
        convert(raw)
    assert len(Output(out).lengths) == 10
    assert convert(raw, allow_removal=True).holds([(episode, 3) for episode in range(4, 10)])


def test_keep_missing(raw, out):
    keep = {"keep_missing": True}
    convert(aloha(raw, [3] * 5))
    for episode in range(4):
        (raw / f"episode_{episode}.hdf5").unlink()
    assert convert(raw, settings=keep, force=True).holds([(episode, 3) for episode in range(5)])
    add_aloha(raw, 9, name="episode_0.hdf5")
    output = convert(raw, settings=keep, task="Later words.")
    assert output.holds([*((episode, 3) for episode in range(5)), (9, 6)])
    assert set(output.tasks) == {"Later words."}
    assert convert(raw, settings=keep, task="Later words.").result.status == "skipped"
    with pytest.raises(RobodataError, match=r"only copy .* It does not fit"):
        convert(raw, settings=keep | {"every_nth": 2})
    assert len(verify(out, raw, workers=0).warnings) == 4


@pytest.mark.parametrize("between", ["nothing", "a waiting build", "a failed take"])
def test_a_recorder_that_starts_its_numbers_again_overwrites_no_archived_episode(raw, between):
    keep = {"keep_missing": True, "only_successful": True}

    def record(episode, name, success=True):
        write_hdf5(raw / f"episode_{name}.hdf5", buffer_arrays([(episode, 3)]), {"/": {"success": success}})

    for episode in range(3):
        record(episode, episode)
    convert(raw, settings=keep)
    record(7, 1)
    assert convert(raw, settings=keep).holds([(0, 3), (1, 3), (2, 3), (7, 3)])
    shutil.rmtree(raw)
    record(5, 5)
    age(raw)
    record(9, 0, success=between != "a failed take")
    if between != "nothing":
        convert(raw, settings=keep, settle_seconds=600 * (between == "a waiting build"))
    record(9, 0)
    assert sorted(set(convert(raw, settings=keep)["action"][:, 0] // 1000)) == [0, 1, 2, 5, 7, 9]


def test_a_lost_chunk_does_not_replace_what_is_published(raw):
    episodes = [(0, 4), (1, 4), (2, 4)]
    convert(buffer(raw / "a.zarr", episodes).parent)
    (raw / "a.zarr/data/action/1.0").unlink()
    output = convert(raw)
    assert output.holds(episodes)
    assert "chunks of 'action' are missing" in output.result.rejected[0].reason
    assert not convert(raw, settings={"missing_chunks": "zeros"})["action"][4:8].any()


def test_a_lost_mount_never_shrinks_the_dataset(raw, out):
    convert(aloha(raw))
    before = snapshot(out)
    shutil.rmtree(raw)
    for message in ("does not exist", "holds no recordings"):
        with pytest.raises(RobodataError, match=message):
            convert(raw, allow_removal=True, force=True)
        raw.mkdir(exist_ok=True)
    assert snapshot(out) == before


def test_a_published_episode_whose_source_breaks_stays(raw):
    convert(aloha(raw))
    (raw / "episode_1.hdf5").write_bytes(b"gone bad")
    add_aloha(raw, 3)
    output = convert(raw)
    assert output.holds([*THREE, (3, 6)])
    assert "keeps its earlier copy" in output.result.rejected[0].reason


def test_a_flood_of_other_episodes_does_not_evict_the_published_ones(raw):
    add_aloha(raw, 0)
    convert(raw)
    for episode in (1, 2, 3):
        add_aloha(raw, episode, size=(16, 16))
    assert convert(raw).holds([(0, 6)])


def test_each_chunk_is_read_once_even_across_episodes(raw, monkeypatch):
    episodes = [(episode, 7) for episode in range(12)]
    buffer(raw / "a.zarr", episodes, rows=30)
    keys, get = [], ZarrContainer._get
    monkeypatch.setattr(ZarrContainer, "_get", lambda self, key, *span: keys.append(key) or get(self, key, *span))
    assert convert(raw).holds(episodes)
    assert [key for key in keys if key.endswith(".0.0.0")] == [f"data/top/{n}.0.0.0" for n in range(3)]


@pytest.mark.slow
def test_work_grows_in_step_with_like_episodes_and_long_lists(tmp_path):
    def calls(count):
        raw, arrays = tmp_path / f"{count}/raw", {"action": np.ones((2 * count, 2), np.float32)}
        path = write_zarr(raw / "a.zarr", arrays, np.arange(1, count + 1) * 2, rows=10_000)
        settings = {"tasks": {f"*:{n}": "a" for n in range(count)}, "exclude": [f"gone_{n}*" for n in range(count)]}
        convert(raw, settings=settings)
        path.rename(raw / "b.zarr")
        with cProfile.Profile() as profile:
            assert convert(raw, settings=settings).result.reused == count
        return sum(call.callcount for call in profile.getstats())

    assert calls(600) < 4.2 * calls(150)
