"""Folders of pictures and tables: each recorder, the layouts that people make up, and what goes wrong in them."""

import json
import os
import shutil

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.storage.places import locate
from tests.support import folders
from tests.support.folders import START, TWO, actions, csv, home_made, jpegs, put, states, video
from tests.support.reading import command, convert, crop, merge
from tests.support.recordings import THREE, TOP, add_aloha, age, aloha, aloha_arrays, encoded, ids, paint, write_hdf5
from tests.support.servers import PROJECT

STATE = "observation.state"


def record(raw, recorder, episodes=TWO):
    for episode in episodes:
        recorder(raw, *episode)
    age(raw)
    return raw


def joined(rows, episodes=TWO):
    return np.concatenate([rows(*episode) for episode in episodes])


def is_right(output, camera="top", episodes=TWO):
    assert not output.result.rejected
    assert np.array_equal(output[STATE], joined(states, episodes))
    assert np.array_equal(output["action"], joined(actions, episodes))
    return output.holds(episodes, f"observation.images.{camera}")


@pytest.mark.parametrize(
    ("recorder", "camera", "task"),
    [
        (home_made, "top", "raw"),
        (folders.unitree, "color_0", "Pick."),
        (folders.gello, "base_rgb", "raw"),
        (folders.bridge, "images0", "Pick."),
        (folders.openarm, "head", "Pick."),
        (folders.step_list, "image", "Pick."),
        (folders.json_and_videos, "camera_0", "Pick."),
    ],
)
def test_each_recorder(raw, out, recorder, camera, task):
    output = convert(record(raw, recorder), fps=None if recorder is folders.unitree else 30)
    assert is_right(output, camera)
    assert (set(output.tasks), output.info["fps"]) == ({task}, 30)
    robodata.verify(out, source=raw, workers=0)
    if recorder is folders.unitree:
        assert output.numbers("observation.images.color_1") == (joined(ids) + 5000).tolist()
    if recorder is folders.openarm:
        assert np.flatnonzero(output["next.success"]).tolist() == [13]
    if recorder is folders.bridge:
        assert "action.new_robot_transform" in output.features
    if recorder is folders.gello:
        assert output["observation.depth.base"][:6, 0, 0].tolist() == list(range(6))


def test_rh20t(raw):
    output = convert(record(raw, folders.rh20t), fps=10)
    assert np.array_equal(output[STATE], joined(states))
    assert output.numbers("observation.images.cam_f0172289") == joined(ids).tolist()
    assert len([name for name in output.features if "images" in name]) == 2


def test_droid_is_its_hdf5_file(raw):
    for episode, length in TWO:
        folder = raw / f"success/2023-07-07/Fri_Jul__7_09:4{episode}:23_2023"
        folder.mkdir(parents=True)
        write_hdf5(folder / "trajectory.h5", {"action": actions(episode, length), "state": states(episode, length)})
        put(folder / "metadata_lab+1.json", {"current_task": "Pick."})
        video(folder / "recordings/MP4/1234.mp4", episode, length)
    assert is_right(convert(raw), "camera_1234")


def arrays(episode, length):
    return {"state": states(episode, length), "action": actions(episode, length)}


def beside_a_folder(raw, episode, length):
    put(raw / f"episode_{episode}.csv", csv(episode, length))
    jpegs(raw / f"episode_{episode}/top", episode, length, lambda step: f"frame{step + 1}.JPG")


def in_parallel_trees(raw, episode, length):
    put(raw / f"states/demo{episode}.npy", states(episode, length))
    put(raw / f"actions/demo{episode}.npy", actions(episode, length))
    jpegs(raw / f"images/demo{episode}", episode, length, "top_{}.jpg".format)


def beside_a_video(raw, episode, length):
    put(raw / f"{episode:03}.npz", arrays(episode, length))
    video(raw / f"{episode:03}_top.mp4", episode, length)


def a_file_for_each_step(raw, episode, length):
    jpegs(raw / f"2025-04-0{episode + 1}/top", episode, length)
    for step in range(length):
        put(
            raw / f"2025-04-0{episode + 1}/lowdim/{step}.json",
            {key: rows[step] for key, rows in arrays(episode, length).items()},
        )


def named_on_another_machine(raw, episode, length):
    jpegs(raw / f"{'ab'[episode]}/rgb", episode, length, lambda step: f"{99 - step}.jpg")
    rows = zip(*arrays(episode, length).values(), strict=True)
    steps = [
        {"top_path": rf"C:\lab\rgb\{99 - at}.jpg", "state": list(state), "action": list(action)}
        for at, (state, action) in enumerate(rows)
    ]
    put(raw / f"{'ab'[episode]}/steps.jsonl", "".join(json.dumps(step) + "\n" for step in steps))


def named_in_a_shared_folder(raw, episode, length):
    jpegs(raw / "images", episode, length, lambda step: f"{episode * 1000 + step}.jpg")
    put(
        raw / f"episode_{episode}.parquet",
        arrays(episode, length) | {"top": [f"images/{n}.jpg" for n in ids(episode, length)]},
    )


def a_table_for_each_signal(raw, episode, length):
    jpegs(raw / f"run{episode}/top", episode, length)
    for name, rows in arrays(episode, length).items():
        put(
            raw / f"run{episode}/{name}s.csv",
            "j1,j2,j3,gripper\n" + "".join(",".join(map(str, row)) + "\n" for row in rows),
        )


def named_in_a_csv(raw, episode, length):
    jpegs(raw / f"episode_{episode}/pictures", episode, length, lambda step: f"{99 - step}.jpg")
    names = ["top", *(f"{99 - step}.jpg" for step in range(length))]
    put(
        raw / f"episode_{episode}/log.csv",
        "\n".join(map(",".join, zip(names, csv(episode, length).splitlines(), strict=True))),
    )


def in_one_flat_folder(raw, episode, length):
    put(raw / f"episode_{episode}.csv", csv(episode, length))
    jpegs(raw, episode, length, f"episode_{episode}_top_{{}}.jpg".format)


def with_the_name_last(raw, episode, length):
    for name, rows in arrays(episode, length).items():
        put(raw / f"{name}s_episode_{episode}.npy", rows)
    jpegs(raw / f"images_episode_{episode}", episode, length, "top_{}.jpg".format)


def padded_otherwise(raw, episode, length):
    put(raw / f"episode_{episode}.csv", csv(episode, length))
    jpegs(raw / f"images/episode_{episode:03}/top", episode, length)


def a_folder_for_each_step(raw, episode, length):
    jpegs(raw / f"episode_{episode}", episode, length, "step_{}/top.jpg".format)
    heading, *rows = csv(episode, length).splitlines(True)
    for step, row in enumerate(rows):
        put(raw / f"episode_{episode}/step_{step}/data.csv", heading + row)


def as_numpy_texts(raw, episode, length):
    jpegs(raw / f"data_{episode}/top", episode, length)
    for name, rows in arrays(episode, length).items():
        np.savetxt(raw / f"data_{episode}/{name}s.txt", rows, "%30.20f")


def one_name_for_two_cameras(raw, episode, length):
    named_in_a_csv(raw, episode, length)
    (table := raw / f"episode_{episode}/log.csv").write_text(table.read_text().replace("top", "filename"))
    (raw / f"episode_{episode}/pictures").rename(raw / f"episode_{episode}/top")
    jpegs(raw / f"episode_{episode}/wrist", 7, length, lambda step: f"{99 - step}.jpg")


def in_one_pickle(raw, episode, length):
    put(raw / f"traj_{episode}.pkl", arrays(episode, length) | {"top": encoded(paint(ids(episode, length)))})


@pytest.mark.parametrize(
    "layout",
    [
        beside_a_folder,
        in_parallel_trees,
        beside_a_video,
        a_file_for_each_step,
        named_on_another_machine,
        named_in_a_shared_folder,
        a_table_for_each_signal,
        named_in_a_csv,
        in_one_pickle,
        in_one_flat_folder,
        with_the_name_last,
        padded_otherwise,
        a_folder_for_each_step,
        as_numpy_texts,
        one_name_for_two_cameras,
    ],
)
def test_layouts_that_people_make_up(raw, layout):
    assert is_right(convert(record(raw, layout, TWO[:1])), episodes=TWO[:1])
    output = convert(record(raw, layout, TWO[1:]))
    assert is_right(output)
    assert output.result.converted == 1


def test_one_episode_as_the_source(raw, tmp_path):
    assert is_right(convert(home_made(raw, 0, 6), tmp_path / "a"), episodes=TWO[:1])
    beside_a_folder(raw, 1, 8)
    assert is_right(convert(raw / "episode_1.csv", tmp_path / "b"), episodes=TWO[1:])


def test_a_table_of_several_episodes(raw):
    jpegs(raw / "top", 0, 14)
    put(raw / "data.npz", {"action": actions(0, 14), "episode_index": np.repeat([0, 1], [6, 8])})
    output = convert(raw)
    assert (output.lengths, output.numbers()) == ([6, 8], list(range(14)))


def test_the_setting_names_the_episodes(raw):
    for name, episode in zip(("left", "right"), TWO, strict=True):
        home_made(raw, *episode).rename(raw / name)
    assert is_right(convert(raw, settings={"episodes": {"folders": "*"}}))
    with pytest.raises(RobodataError, match="fits nothing"):
        convert(raw, settings={"episodes": {"folders": "*/traj*"}})


def test_stray_files_are_not_data(raw):
    folder = record(raw, home_made) / "episode_0"
    jpegs(folder / "previews", 7, 3)
    jpegs(raw / "plots", 7, 3)
    for name in (
        "top/._000001.jpg",
        "top/000002 copy.jpg",
        "top/000002 (1).jpg",
        "top/Thumbs.db",
        "preview.mp4",
        "._data.csv",
    ):
        put(folder / name, b"\0\5\x16\7")
    for name in ("summary.csv", "logs/stats.csv", "episode_0/data - Copy.csv"):
        put(raw / name, csv(7, 3))
    output = convert(raw)
    assert is_right(output)
    assert "No episode has logs/stats.csv, summary.csv" in output.remarks
    assert {name for name in output.features if "observation" in name} == {TOP, STATE}


def test_side_files_of_other_formats_stay_what_they_were(raw):
    aloha(raw)
    jpegs(raw / "episode_0/frames", 0, 6)
    jpegs(raw / "dump", 0, 6)
    for name in ("episode_0/log.csv", "episode_7.csv", "dump/log.csv", "results/1.csv", "results/2.csv"):
        put(raw / name, csv(0, 6))
    assert [recording.format.name for recording in discover(locate(raw)).recordings] == ["hdf5"] * 3


@pytest.mark.parametrize(
    ("recorder", "lost", "message"),
    [
        (home_made, "top/000003.jpg", "missing between top/000002.jpg and 000004.jpg"),
        (home_made, "top/000000.jpg", "missing before top/000001.jpg"),
        (folders.bridge, "images0/im_0.jpg", "missing before images0/im_1.jpg"),
        (folders.unitree, "colors/000002_color_0.jpg", "names in row 3"),
        (home_made, "data.csv", "no table"),
    ],
)
def test_a_missing_file_costs_only_its_episode(raw, recorder, lost, message):
    sorted(record(raw, recorder).rglob(lost))[1].unlink()
    age(raw)
    output = convert(raw, settings={"length_tolerance": 2})
    assert output.lengths == [6]
    assert message in str(output.result.rejected)


@pytest.mark.parametrize("kept", [0, 200])
def test_a_broken_picture_costs_only_its_episode(raw, kept):
    file = record(raw, home_made) / "episode_1/top/000003.jpg"
    file.write_bytes(file.read_bytes()[:kept])
    age(raw)
    output = convert(raw)
    assert (output.holds(TWO[:1]), len(output.result.rejected)) == (True, 1)


def test_a_lost_picture_among_dated_ones_is_repeated(raw):
    (record(raw, folders.openarm) / f"episodes/0/cameras/head/{START + 10**8}.jpeg").unlink()
    output = convert(raw)
    assert output.numbers("observation.images.head")[:6] == [0, 1, 2, 2, 4, 5]
    assert np.array_equal(output["action"], joined(actions))


@pytest.mark.parametrize("first", [0, 1])
def test_a_row_that_the_table_skips_takes_its_picture_along(raw, first):
    lines = csv(0, 6).splitlines(True)
    put(raw / "episode_0/data.csv", "".join(lines[:3] + lines[4:]))
    jpegs(raw / "episode_0/top", 0, 6, lambda step: f"{first + step}.jpg")
    output = convert(raw)
    assert output.numbers() == output["action"][:, 0].tolist() == [0, 1, 3, 4, 5]
    video(raw / "episode_0/side.mp4", 0, 6)
    with pytest.raises(RobodataError, match="skips a step"):
        convert(raw)


def test_a_folder_that_is_still_being_written_waits(raw):
    file = record(raw, folders.unitree) / "episode_0001/data.json"
    whole = file.read_text()
    file.write_text(whole[:-40])
    output = convert(raw)
    assert (output.lengths, output.result.waiting, output.result.rejected) == ([6], ["episode_0001"], [])
    age(raw)
    assert "data.json cannot be read" in str(convert(raw).result.rejected)
    file.write_text(whole)
    assert is_right(convert(raw), "color_0")


def test_every_change_to_a_file_is_seen(raw):
    folder, seen = record(raw, home_made) / "episode_1", []
    convert(raw)

    def replace_in_place():
        status = (file := folder / "top/000002.jpg").stat()
        file.write_bytes(encoded(paint([1003]))[0].ljust(status.st_size, b"\0"))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    changes = (
        replace_in_place,
        lambda: put(folder / "data.csv", csv(1, 8).replace("1007.0", "1009.0")),
        lambda: put(folder / "top/000008.jpg", b"x"),
        lambda: (folder / "top/000008.jpg").rename(folder / "top/000009.jpg"),
    )
    for change in (lambda: None, *changes):
        change()
        seen.append(discover(locate(raw)).signature)
    assert len(set(seen)) == 5
    (folder / "top/000009.jpg").unlink()
    output = convert(raw)
    assert (output.numbers()[8], output["action"][-1, 0], output.result.reused) == (1003, 1009, 1)


def test_reviews_archives_crops_and_merges(raw, out, tmp_path):
    record(raw, home_made, [*TWO, (2, 5)])
    put(raw / "review.yaml", "- {source: episode_2, decision: drop}\n")
    assert is_right(convert(raw, settings={"keep_missing": True}))
    assert merge([raw], tmp_path / "merged").holds(TWO)
    shutil.rmtree(raw / "episode_0")
    assert is_right(convert(raw))
    assert crop(out).lengths == [6, 8]


def test_beside_hdf5_files(raw):
    add_aloha(raw, 0)
    home_made(raw, 1, 8)
    assert [recording.format.name for recording in discover(locate(raw)).recordings] == ["hdf5", "folder"]


def test_in_a_bucket(raw, out, bucket):
    import s3fs

    s3fs.S3FileSystem().put(f"{record(raw, folders.bridge)}/", bucket, recursive=True)
    assert is_right(convert(bucket, out), "images0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fps", "first", "frames"),
    [
        ("folders-bridge", 5, [107, 107], 214),
        ("folders-json-videos", 4, [88, 93, 205], 1433),
        ("folders-step-lists", 10, [10], 30),
        ("own-clocks-openarm", 30, [89, 23], 112),
    ],
)
def test_the_samples(samples, out, name, fps, first, frames):
    seen = robodata.inspect(samples / name, {"fps": fps}, workers=0)
    assert ([episode.frames for episode in seen.episodes][: len(first)], seen.frames) == (first, frames)
    if sum(key.kind == "camera" for key in seen.keys) > 1:
        built = robodata.convert(samples / name, out, fps=fps, workers=0)
        assert "camera_changed" not in [finding.kind for finding in built.findings]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["episode_{}.json", "episode_{}.csv"])
def test_what_archived_hdf5_files_leave_behind_is_no_episode(lab, name):
    raw = aloha(lab.raw / "arm")
    for episode in range(3):
        put(raw / name.format(episode), {"task": "Pick."} if name.endswith("json") else csv(episode, 4))
    (raw / "dataset.yaml").write_text("{keep_missing: true, crop: false}")
    assert command("build").returncode == 0
    for file in raw.glob("*.hdf5"):
        file.unlink()
    done = command("build")
    assert done.returncode == 0, done.stderr
    assert lab.output("arm").holds(THREE)


@pytest.mark.slow
def test_the_sensor_waits_for_a_folder_and_sees_a_replaced_picture(lab):
    lab.configure(settle_seconds=600, defaults={"fps": 30, "crop": False})
    raw = record(lab.raw / "arm", home_made)
    # A copy keeps the times of the files, but not yet that of their folder.
    os.utime(raw / "episode_1/top")
    lab.catch_up()
    assert (lab.output("arm").holds(TWO[:1]), lab.tick()) == (True, {})
    put(raw / "episode_0/top/000002.jpg", encoded(paint([77]))[0])
    age(raw)
    lab.catch_up()
    assert (lab.output("arm").numbers()[:3], lab.output("arm").lengths) == ([0, 1, 77], [6, 8])


def test_a_dataset_of_an_older_release_gains_no_folder_until_force(tmp_path):
    lab = shutil.copytree(PROJECT / "tests/stored/format-2", tmp_path / "lab")
    for number in range(8):
        add_aloha(lab / "raw", number, 5 + number % 3)
    put(
        (folder := lab / "raw/episode_9") / "data.npz",
        {key: rows for key, rows in aloha_arrays(9, 6).items() if rows.ndim < 3},
    )
    jpegs(folder / "observations/images/top", 9, 6)
    jpegs(folder / "observations/images/wrist", 9, 6)
    for _ in range(2):
        output = convert(lab / "raw", lab / "arm", task="Pick.")
        assert (len(output.lengths), "published without reading episode_9" in output.remarks) == (7, True)
    assert convert(lab / "raw", lab / "arm", force=True).takes[-1] == (9, 0)


def test_names_that_only_look_stray_or_dated(raw):
    for episode, length in TWO:
        put(raw / f"figure_eight/try{episode}/log.csv", csv(episode, length))
        name = (lambda step: f"frame ({step + 1}).jpg", "20250403_100000_{:06}.jpg".format)[episode]
        jpegs(raw / f"figure_eight/try{episode}/top", episode, length, name)
    assert is_right(convert(raw))


def test_a_file_of_whole_episodes_is_no_episode(raw):
    put(raw / "demos_1.pkl", [arrays(0, 6), arrays(1, 6)])
    with pytest.raises(RobodataError, match="its rows seem to be episodes"):
        convert(raw)


def test_a_pedal_cuts_the_folders_that_the_setting_names(raw):
    jpegs(raw / "monday/top", 0, 40)
    pedal = np.isin(np.arange(40) // 8, (1, 3))
    put(raw / "monday/log.npz", arrays(0, 40) | {"pedal": pedal})
    output = convert(raw, settings={"episodes": {"folders": "monday", "while": "pedal"}})
    assert (output.lengths, output.numbers()) == ([8, 8], np.flatnonzero(pedal).tolist())


def test_a_video_with_its_own_times(raw):
    video(raw / "episode_0_top.mp4", 0, 12)
    put(raw / "episode_0_top_timestamps.txt", "\n".join(str(100 + step / 30) for step in range(12)))
    put(raw / "episode_0.npz", {"action": np.repeat(actions(0, 12), 2, 0), "time": 100 + np.arange(24) / 60})
    assert convert(raw).holds([(0, 12)])


def test_a_table_that_repeats_another(raw):
    put(home_made(raw, 0, 6) / "data.npz", arrays(7, 6))
    with pytest.raises(RobodataError, match=r"both hold its 'action'.* `drop` 'data\.npz'"):
        convert(raw)
    assert is_right(convert(raw, settings={"drop": ["data.npz"]}), episodes=TWO[:1])


def test_tables_that_each_have_a_clock(raw):
    jpegs(raw / "episode_0/top", 0, 6, lambda step: f"{START + step * 10**8}.jpg")
    for name, key, rate in (("robot", "state", 4), ("joystick", "action", 2), ("wrench", "newtons", 3)):
        times = START + np.arange(6 * rate) * 10**8 // rate
        put(raw / f"episode_0/{name}.npz", {"time": times, key: np.repeat(actions(0, 6), rate, 0)})
    output = convert(raw, fps=10)
    assert output.holds(TWO[:1])
    assert np.array_equal(output[STATE], output["observation.wrench.newtons"])


def test_a_step_does_not_pass_for_an_episode(raw):
    for step in range(6):
        put(raw / f"run0/{step}.npz", {key: rows[step] for key, rows in arrays(0, 6).items()})
    with pytest.raises(RobodataError, match="seems to be one step"):
        convert(raw)
    assert np.array_equal(convert(raw, settings={"episodes": {"folders": "run*"}})["action"], actions(0, 6))


def test_a_row_that_only_one_table_skips(raw):
    put(raw / "episode_0/states.csv", "frame,a,b\n0,0,0\n1,1,1\n2,2,2\n3,3,3\n")
    put(raw / "episode_0/actions.csv", "frame,a,b\n0,0,0\n2,2,2\n3,3,3\n")
    with pytest.raises(RobodataError, match=r"actions\.csv skips a step that states\.csv has"):
        convert(raw)


def test_a_folder_like_the_others_is_named_though_it_has_no_table(raw):
    for name, episode in zip(("apple", "pear"), TWO, strict=True):
        home_made(raw, *episode).rename(raw / name)
    (raw / "pear/data.csv").unlink()
    age(raw)
    assert [each.source for each in convert(raw).result.rejected] == ["pear"]
