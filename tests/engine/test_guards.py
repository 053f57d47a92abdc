"""A signature covers all that a part was made from, and nothing published changes unasked."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import filelock
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

from robodata_pipelines import RobodataError, stats, verify
from tests.support.layouts import as_groups
from tests.support.reading import Output, convert, crop, flip_byte, merge
from tests.support.recordings import (
    THREE,
    TOP,
    WRIST,
    add_aloha,
    age,
    aloha,
    aloha_arrays,
    buffer,
    paint,
    vectors,
    write_hdf5,
)
from tests.support.videos import write_video

VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"
KEEP = {"keep_missing": True}


@pytest.fixture
def days(tmp_path, out):
    add_aloha(tmp_path / "monday", 0)
    add_aloha(tmp_path / "tuesday", 1, name="episode_0.hdf5")
    convert(tmp_path / "monday", out)
    return tmp_path / "monday", tmp_path / "tuesday"


@pytest.mark.parametrize("name", ["episode_0.hdf5", "other.hdf5"])
def test_another_source_replaces_nothing(days, out, name):
    (days[1] / "episode_0.hdf5").rename(days[1] / name)
    for options in ({}, {"force": True}):
        with pytest.raises(RobodataError, match=r"monday, and .*tuesday lacks.*merge.*keep_missing.*--allow-removal"):
            convert(days[1], out, **options)
    assert Output(out).holds([(0, 6)])


def test_each_way_on_from_there_works(days, out, tmp_path):
    copies = [shutil.copytree(out, tmp_path / name) for name in ("kept", "replaced")]
    assert convert(days[1], copies[0], {"keep_missing": True}).holds([(0, 6), (1, 6)])
    assert convert(days[1], copies[1], allow_removal=True).holds([(1, 6)])
    for day in days:
        shutil.move(day, tmp_path / "week" / day.name)
    assert convert(tmp_path / "week", out).holds([(0, 6), (1, 6)])


def test_a_link_that_now_leads_to_another_source(days, tmp_path):
    (link := tmp_path / "latest").symlink_to(days[0])
    convert(link, tmp_path / "linked")
    link.unlink()
    link.symlink_to(days[1])
    with pytest.raises(RobodataError, match="monday"):
        convert(link, tmp_path / "linked")


def test_a_moved_folder_is_the_same_source(days, out, tmp_path):
    moved = shutil.copytree(days[0], tmp_path / "moved/monday")
    assert convert(moved, out).result.status == "skipped"
    add_aloha(moved, 7, name="episode_0.hdf5")
    output = convert(moved, out)
    assert (output.holds([(7, 6)]), "is replaced" in output.remarks) == (True, True)


def test_a_crop_of_another_dataset_needs_force(days, out, tmp_path):
    other, small = convert(days[1], tmp_path / "other").root, crop(out).root
    with pytest.raises(RobodataError, match=r"lacks its episodes.*`force`"):
        crop(other, small)
    assert crop(other, small, force=True)["action"][0, 0] == 1000


def test_changed_settings_are_named_before_the_work(raw, tmp_path):
    (tmp_path / "c.yaml").write_text("cameras: {wrist: {flip: both}}")
    convert(aloha(raw), config=tmp_path / "c.yaml")
    reports = []
    (text,) = convert(raw, progress=reports.append, reset=True).result.warnings
    assert text == '`cameras` was {"wrist": {"flip": "both"}} in the last build, and is now not set.'
    assert text in reports[0].stage


def with_side_video(raw, numbers):
    write_hdf5(raw / "buffer.h5", {"data/action": vectors(0, 20), "meta/episode_ends": np.array([20])})
    write_video(raw / "videos/0/top.mp4", paint(numbers))


def test_a_vanished_camera(raw):
    with_side_video(raw, range(20))
    convert(raw)
    shutil.rmtree(raw / "videos")
    for options in ({}, {"force": True}, {"settings": {"features": {"action": {"dtype": "float64"}}}}):
        with pytest.raises(RobodataError, match=f"would lose '{TOP}'.*allow_removal"):
            convert(raw, **options)
    assert TOP not in convert(raw, allow_removal=True).features


def test_a_replaced_side_video(raw):
    for numbers in (list(range(20)), [0, 777, *range(2, 20)]):
        with_side_video(raw, numbers)
        assert convert(raw).numbers() == numbers


@pytest.mark.parametrize("place", ["sidecar", "array", "attribute"])
def test_a_changed_success(raw, encodings, place):
    if place == "sidecar":
        add_aloha(raw, 0)
    else:
        group = zarr.open_group(buffer(raw / "a.zarr", [(0, 6)]))
    for success in (True, False):
        encodings.clear()
        if place == "sidecar":
            (raw / "episode_0.json").write_text(json.dumps({"success": success}))
        elif place == "array":
            group["meta/success"] = np.array([success])
        else:
            group.attrs["episode_success"] = [success]
        assert convert(raw)["next.success"][-1] == success
    assert encodings == []


def test_a_corrected_byte_order_in_zarrs_metadata(raw):
    file = buffer(raw / "a.zarr", [(1, 4)]) / "data/action/.zarray"
    for dtype in (">f4", "<f4"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": dtype}))
        output = convert(raw)
    assert output.holds([(1, 4)])


def test_one_edited_picture_in_a_file_of_many_episodes(raw, encodings):
    as_groups(raw, [(0, 40), (1, 40)])
    convert(raw)
    with h5py.File(raw / "all.hdf5", "a") as file:
        file["demo_0/top"][3] = paint([777])[0]
    assert (convert(raw).numbers()[2:5], len(encodings)) == ([2, 777, 4], 3)


def test_cutting_anew_replaces_the_episodes_even_with_keep_missing(raw):
    aloha(raw, [6] * 5)
    for settings, lengths in (({}, [6]), ({"episode_length": 4}, [4, 2]), ({"episode_length": 3}, [3, 3]), ({}, [6])):
        assert convert(raw, settings=settings | {"keep_missing": True}).lengths == lengths * 5


def flip_unseen(file):
    status = file.stat()
    flip_byte(file, 0.3)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("camera", [TOP, WRIST])
def test_a_flipped_bit_is_neither_decoded_nor_copied(raw, out, camera):
    convert(aloha(raw, [40]))
    flip_unseen(out / VIDEO)
    for action in (lambda: crop(out, crop_params={camera: (0, 0, 16, 16)}), lambda: stats(out, force=True, workers=0)):
        with pytest.raises(RobodataError, match=r"damaged.*`force`"):
            action()
    convert(raw, force=True)
    assert crop(out, crop_params={TOP: (0, 0, 32, 48)}).holds([(0, 40)])


@pytest.mark.parametrize("missing", [1, 7, 60, 400])
def test_a_video_that_is_cut_short_is_rebuilt(raw, out, missing):
    convert(aloha(raw))
    good = (out / VIDEO).read_bytes()
    (out / VIDEO).write_bytes(good[:-missing])
    convert(raw)
    assert (out / VIDEO).read_bytes() == good


@pytest.mark.parametrize("moment", ["Waiting for another build", "Encoding episodes: 1/3"])
def test_the_source_publishes_while_a_crop_waits_or_works(raw, out, tmp_path, moment):
    convert(aloha(raw))
    lock = filelock.FileLock(tmp_path / ".cropped.robodata/lock")

    def publish(progress):
        if str(progress).startswith(moment) and (raw / "episode_0.hdf5").exists():
            (raw / "episode_0.hdf5").unlink()
            add_aloha(raw, 3)
            with ThreadPoolExecutor(1) as other:
                other.submit(convert, raw).result()
            lock.release()

    if moment.startswith("Waiting"):
        lock.acquire()
    assert crop(out, crop_params={TOP: (0, 0, 32, 48)}, progress=publish).holds([*THREE[1:], (3, 6)])


def test_settings_for_another_source_do_not_reach_what_is_kept(tmp_path, out):
    convert(aloha(tmp_path / "monday", [3, 3]), out, task="Pick.")
    for episode in (0, 1):
        add_aloha(tmp_path / "tuesday", episode + 5, 3, name=f"episode_{episode}.hdf5")
    for _ in range(2):
        output = convert(tmp_path / "tuesday", out, {"keep_missing": True, "exclude": [1]}, task="Place.")
        assert (output.holds([(0, 3), (1, 3), (5, 3)]), output.tasks[::3]) == (True, ["Pick.", "Pick.", "Place."])
    output = convert(
        tmp_path / "tuesday",
        out,
        {"keep_missing": True, "exclude": [1, "episode_0.hdf5 (index 0)"]},
        allow_removal=True,
    )
    assert output.holds([(1, 3), (5, 3)])


def test_an_archived_subfolder_keeps_what_its_settings_made(raw):
    keep = {"keep_missing": True}
    aloha(raw / "a", [3, 3])
    add_aloha(raw / "b", 5)
    (raw / "a/dataset.yaml").write_text("task: Place.")
    convert(raw, settings=keep)
    (raw / "a/episode_0.hdf5").unlink()
    (raw / "a/dataset.yaml").write_text("task: Place.\ncameras: {top: {flip: both}}")
    with pytest.raises(RobodataError, match=r"only copy .* It does not fit"):
        convert(raw, settings=keep)
    shutil.rmtree(raw / "a")
    for _ in range(2):
        assert convert(raw, settings=keep, task="Pick.").tasks[5:7] == ["Place.", "Pick."]


def test_new_files_do_not_outvote_the_published_rate(raw):
    for episode, fps in enumerate((30, 50, 50)):
        write_hdf5(raw / f"{episode}.h5", aloha_arrays(episode, 3), {"/": {"fps": fps}})
        if episode != 1:
            output = convert(raw, fps=None)
    assert (output.info["fps"], len(output.result.rejected)) == (30, 2)


@pytest.mark.parametrize("builds_between", [False, True])
@pytest.mark.parametrize("reuses_the_name", [False, True])
def test_ending_keep_missing_deletes_no_archived_episode(raw, out, builds_between, reuses_the_name):
    convert(aloha(raw), settings={"keep_missing": True})
    (raw / "episode_1.hdf5").unlink()
    if builds_between:
        convert(raw, settings={"keep_missing": True})
    if reuses_the_name:
        add_aloha(raw, 8, name="episode_1.hdf5")
    with pytest.raises(RobodataError, match=r"only copy of episode_1\.hdf5.*--allow-removal"):
        convert(raw, reset=True)
    assert Output(out).holds(THREE)
    assert (1, 0) not in convert(raw, reset=True, allow_removal=True).takes


def test_an_edited_picture_is_found_while_its_file_is_waiting(raw):
    as_groups(raw, [(0, 40), (1, 40), (2, 40)])
    age(raw)
    convert(raw, settle_seconds=60)
    with h5py.File(raw / "all.hdf5", "a") as file:
        file["demo_0/top"][3] = paint([777])[0]
    assert convert(raw, settle_seconds=60).numbers()[2:5] == [2, 777, 4]
    assert convert(raw).result.status == "skipped"


def test_keep_missing_counts_from_the_build_that_sets_it(raw, out):
    convert(aloha(raw))
    assert convert(raw, settings=KEEP).result.status == "skipped"
    (raw / "episode_0.hdf5").unlink()
    with pytest.raises(RobodataError, match="only copy of episode_0"):
        convert(raw, settings={})
    assert Output(out).holds(THREE)


def test_archived_rows_never_get_another_order_of_joints(raw, out):
    write_hdf5(raw / "monday.hdf5", aloha_arrays(0, 6), {"action": {"names": [*"abcd"]}})
    convert(raw, settings=KEEP)
    (raw / "monday.hdf5").unlink()
    write_hdf5(raw / "tuesday.hdf5", aloha_arrays(1, 6), {"action": {"names": [*"dcba"]}})
    with pytest.raises(RobodataError, match=r"monday\.hdf5, .* does not fit"):
        convert(raw, settings=KEEP)
    assert Output(out).features["action"]["names"] == [*"abcd"]


def test_a_setting_that_moves_to_the_folder_of_an_archived_episode(raw):
    for number in range(4):
        add_aloha(raw / "ab"[number // 2], number)
    settings = ["features: {action: {scale: [1, -1, -1, -1]}}", "task: Pick."]
    for folder, text in zip("ab", settings, strict=True):
        (raw / folder / "dataset.yaml").write_text(text)
    convert(raw, settings=KEEP)
    (raw / "b/episode_2.hdf5").unlink()
    convert(raw, settings=KEEP)
    for folder, text in zip("ba", settings, strict=True):
        (raw / folder / "dataset.yaml").write_text(text)
    with pytest.raises(RobodataError, match=r"episode_2\.hdf5, .* does not fit"):
        convert(raw, settings=KEEP)


def test_a_take_under_an_archived_name_replaces_nothing_on_either_side_of_a_holdout(raw, out):
    def sides():
        training = merge([raw], out, KEEP, holdout=0.3)
        return [[take[0] for take in side.takes] for side in (training, Output(training.result.holdout.path))]

    aloha(raw, [6] * 10)
    training, held_out = sides()
    for number in (held_out[0], *training[:3]):
        (raw / f"episode_{number}.hdf5").unlink()
    # Take 26 is held out too.
    add_aloha(raw, 26, name=f"episode_{held_out[0]}.hdf5")
    assert sides() == [training, [*held_out, 26]]


def test_edited_pointers_in_a_source_are_followed(raw, out, tmp_path):
    convert(aloha(raw, (6, 6)))
    convert(out, tmp_path / "copy")
    table = pq.read_table(file := out / "meta/episodes/chunk-000/file-000.parquet")
    for name in (f"videos/{TOP}/from_timestamp", f"videos/{TOP}/to_timestamp"):
        table = table.set_column(table.column_names.index(name), name, table[name].take([1, 0]))
    pq.write_table(table, file)
    assert convert(out, tmp_path / "copy").numbers()[::6] == [1000, 0]


def test_two_copies_of_an_episode_get_frames_of_their_own(raw, out, tmp_path):
    scales = ({"features": {"action": {"scale": scale}}} for scale in (1, 2))
    members = [convert(aloha(raw), tmp_path / name, scale).root for name, scale in zip("ab", scales, strict=True)]
    merge(members[:1], out)
    episodes = merge(members, out, {"task": "New."}).episodes
    assert len({(row[f"videos/{TOP}/file_index"], row[f"videos/{TOP}/from_timestamp"]) for row in episodes}) == 6
    assert verify(out, workers=0).episodes == 6


def test_a_left_out_take_under_an_archived_name_does_not_get_round_the_refusal(raw, out):
    for number in range(3):
        write_hdf5(raw / f"episode_{number}.hdf5", aloha_arrays(number, 6), {"/": {"success": True}})
    convert(raw, settings=KEEP | {"only_successful": True})
    write_hdf5(raw / "episode_0.hdf5", aloha_arrays(9, 6), {"/": {"success": False}})
    with pytest.raises(RobodataError, match="only copy of episode_0"):
        convert(raw, settings={"only_successful": True})
    assert Output(out).holds([(0, 6), (1, 6), (2, 6)])


def test_a_holdout_that_the_settings_lose_is_refused_though_its_side_was_moved_away(raw, out, tmp_path):
    training = merge([aloha(raw, [6] * 10)], out, {"holdout": 0.4})
    shutil.move(training.result.holdout.path, tmp_path / "evaluation")
    with pytest.raises(RobodataError, match="has no `holdout`"):
        merge([raw], out)
    assert Output(out).takes == training.takes
    assert [len(merge([raw], out, **options).takes) for options in ({"holdout": 0}, {})] == [10, 10]
