"""A long recording is cut into episodes by its events."""

import array
import shutil

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError, inspect
from robodata_pipelines.storage.location import LocalLocation
from tests.support.arms import motion, opening, ticks
from tests.support.reading import Output, command, convert, merge
from tests.support.recordings import paint, write_hdf5, write_zarr
from tests.support.shifts import GRASPS, JOINTS, SETTINGS, TAKES, TASKS, Shift, during, joints_at, spans_in
from tests.support.timed import Bag, jpeg
from tests.support.v2 import write_video


def cut(raw, episodes, out=None, **more):
    return convert(raw, out, {"episodes": episodes} | more, fps=25)


def per_episode(output, values):
    return [list(part) for part in np.split(np.asarray(values), np.cumsum(output.lengths)[:-1])]


@pytest.mark.parametrize("kind", ["mcap", "sqlite", "ros1"])
def test_a_shift_becomes_its_takes(raw, out, kind):
    name = Shift(kind=kind).add_pedal().add_words().write(raw, "shift").name
    output = convert(raw, settings=SETTINGS, fps=25)
    assert (spans_in(output), output.result.warnings) == (TAKES, [])
    assert [change.source for change in output.result.changes] == [f"{name}:{number}" for number in range(3)]
    assert [set(tasks) for tasks in per_episode(output, output.tasks)] == [{task} for task in TASKS]
    assert np.flatnonzero(output["next.success"]).tolist() == [49, sum(output.lengths) - 1]
    times = output["observation.state"][:, 0]
    assert np.array_equal(output["action"][:, [3, 7]], np.c_[opening(times, GRASPS), opening(times, GRASPS[1:])])
    assert not [name for name in output.features if any(word in name for word in ("pedal", "result", "instruction"))]
    assert (robodata.verify(out, raw, workers=0).warnings, convert(raw, fps=25).result.status) == ([], "skipped")
    assert spans_in(convert(raw, settings=SETTINGS | {"only_successful": True}, fps=25)) == TAKES[::2]


def test_a_bounce_a_tap_and_a_bag_that_ends_in_a_take(raw):
    bounces = [(1.01, False), (1.03, True), (5.5, False), (5.56, True), (3.5, True), (3.55, False), (10.4, True)]
    Shift([*TAKES, (10.4, 12)]).add_values(
        "/pedal",
        [*bounces, *((time, bool(on)) for take in TAKES for time, on in zip(take, (1, 0), strict=True))],
        "Bool",
    ).write(raw)
    output = cut(raw, {"while": "pedal"})
    assert (spans_in(output), [(each.source, "unfinished" in each.reason) for each in output.result.rejected]) == (
        TAKES,
        [("take.mcap:3", True)],
    )
    assert ("bounces, which ends no take, at 1.0 s, 5.5 s" in output.remarks, "tapped" in output.remarks) == (
        True,
        True,
    )
    kept = cut(raw, {"while": "pedal", "unfinished": "keep"})
    assert (spans_in(kept), kept.result.converted) == ([*TAKES, (10.4, 11)], 1)


def empty(shift, topic, times):
    for time in times:
        message = shift.new("std_msgs/Empty", 0)
        shift.add(topic, round(time * 1e9), message)
    return shift


def test_start_and_stop_events(raw):
    shift = empty(Shift(), "/start", [1, 1.02, 3.5, 4.5, 8])
    empty(shift, "/stop", [0.2, 3, 7, 10]).write(raw)
    output = cut(raw, {"start": "start", "stop": "/stop"})
    assert (spans_in(output), "comes without a start" in output.remarks) == (TAKES, True)
    assert [(each.source, "comes again before any" in each.reason) for each in output.result.rejected] == [
        ("take.mcap:1", True)
    ]


def test_one_topic_says_start_and_stop_among_other_words(raw, out):
    words = [(1, "START"), (2, "released"), (3, "end"), (3.5, "start"), (4, "abort")]
    words += [(4.5, "start_recording"), (7, "stop"), (8, "start"), (10, "episode_end")]
    Shift(camera=False).add_values("/event", words, "String").write(raw)
    assert '{"while": "event/data"}' in inspect(raw, fps=25, workers=0).warnings[0]
    for number, episodes in enumerate(({"while": "event"}, {"toggle": "event"}, {"start": "event", "stop": "event"})):
        output = cut(raw, episodes, out.with_name(str(number)))
        assert (spans_in(output), [each.source for each in output.result.rejected]) == (TAKES, ["take.mcap:1"])


@pytest.mark.parametrize("ending", [("discard", "idle"), ("stop", "Cancel")])
def test_a_take_that_its_recorder_discards_is_set_aside(raw, out, ending):
    words = [(1, "start"), (3, "stop"), (4.5, "start"), *zip((6.9, 7), ending, strict=True), (8, "start"), (10, "stop")]
    Shift(camera=False).add_values("/event", words, "String").write(raw)
    output = cut(raw, {"while": "event"})
    (rejected,) = output.result.rejected
    assert (spans_in(output), rejected.source, "to discard" in rejected.reason) == (TAKES[::2], "take.mcap:1", True)
    assert len(cut(raw, {"while": "event", "unfinished": "keep"}).lengths) == 3


def test_the_robot_passes_its_messages_and_gets_what_lerobot_gives_a_policy(raw, out):
    Shift().add_pedal().write(raw)
    cut(raw, SETTINGS["episodes"])
    prepare, picture = robodata.Preprocessor(out), paint([7])[0]
    reading = {f"{side}/joint_states/position": dict(zip(JOINTS, range(4), strict=True)) for side in ("left", "right")}
    made = prepare(reading | {"top/image_raw/compressed": array.array("B", bytes(jpeg(picture)))})
    assert (made["observation.state"].dtype, made["observation.state"].tolist()) == (np.float32, [0, 1, 2, 3] * 2)
    assert np.abs(made["observation.images.top"].astype(int) - picture).mean() < 8
    with pytest.raises(RobodataError, match=r"lacks 'left/joint_states/position'. It has: /left"):
        prepare({f"/{key}": value for key, value in reading.items()})


def test_a_toggle_a_changing_value_and_gaps(raw, out):
    shift = Shift().add_values(
        "/button", [(time + 0.1 * up, not up) for take in TAKES for time in take for up in (0, 1)], "Bool"
    )
    shift.add_values(
        "/number", [pair for number, (a, b) in enumerate(TAKES) for pair in ((a, number), (b, -1))], "Int32"
    ).write(raw)
    for number, episodes in enumerate(({"toggle": "button/data"}, {"on_change": "number/data"}, {"gap_seconds": 0.5})):
        assert spans_in(cut(raw, episodes, out.with_name(str(number)))) == TAKES


def test_a_camera_that_fails_in_one_take_costs_only_that(raw):
    shift = Shift().add_pedal()
    first = min(time for time, *_ in shift.messages)
    shift.messages = [each for each in shift.messages if "top" not in each[1] or not 5e9 < each[0] - first < 7.5e9]
    shift.write(raw)
    output = cut(raw, {"while": "pedal/data"})
    assert (spans_in(output), [each.source for each in output.result.rejected]) == (TAKES[::2], ["take.mcap:1"])


def test_named_texts_and_switches_are_columns_and_attributes(raw):
    shift = Shift().add_pedal().add_values("/operator", [(0, "ann"), (4, "bo")], "String")
    shift.add_values("/human", [(5, True), (6, False)], "Bool").add_values("/score", [(3.2, 2.0), (9, 1.0)]).write(raw)
    rename = {"operator/data": "extra.operator", "human/data": "extra.intervention", "score/data": "next.reward"}
    output = cut(raw, SETTINGS["episodes"], rename=rename, align={"initial": {"human/data": False}})
    times = output["observation.state"][:, 0]
    assert output["extra.operator"].tolist() == np.where(times < 4, "ann", "bo").tolist()
    assert np.array_equal(output["extra.intervention"], (times >= 5) & (times < 6))
    assert [sum(rewards) for rewards in per_episode(output, output["next.reward"])] == [2, 0, 1]
    chosen = cut(raw, SETTINGS["episodes"], raw / "../bo", where={"operator": "Bo"})
    assert (spans_in(chosen), "extra.operator" in chosen.features) == (TAKES[1:], False)


def as_arrays():
    times = ticks(25, 11)
    joints = np.c_[times, motion(times, 3), times, motion(times, 3, 1)]
    arrays = {
        "action": joints,
        "qpos": joints,
        "top": paint(np.rint(times * 100).astype(int)),
        "pedal": np.isin(times, during(times, TAKES)),
    }
    arrays |= {
        "words": np.where(times < 7.5, TASKS[0], TASKS[2]).astype("S"),
        "reward": np.isin(np.arange(275), [80, 120]) * 1.0,
    }
    return arrays | {"result": np.isin(np.arange(275), [80, 260])}


ARRAYS = {"episodes": {"while": "pedal"}, "task": {"from": "words"}, "success": {"from": "result"}}


@pytest.mark.parametrize("kind", ["hdf5", "video", "clocks", "buffer", "dataset"])
def test_any_input_is_cut_alike(raw, out, kind):
    arrays, settings, source = as_arrays(), ARRAYS, raw
    if kind == "video":
        write_video(raw / "shift_top.mp4", np.arange(275) * 4, fps=25)
        del arrays["top"]
    if kind == "clocks":
        arrays = {key: arrays[key] for key in ("action", "qpos", "top")} | {"timestamp": ticks(25, 11)}
        arrays |= {
            "pedal": np.arange(6) % 2 == 0,
            "pedal_time": np.ravel(TAKES),
            "result": np.array([True, False, True]),
            "result_time": np.array([3.2, 7.1, 10.4]),
        }
        arrays |= {
            "words": np.array(TASKS[1:], "S"),
            "words_time": np.array([0.5, 7.5]),
            "reward": np.ones(2),
            "reward_time": np.array([3.2, 4.8]),
        }
    if kind == "buffer":
        write_zarr(raw / "shift.zarr", arrays | {"words": arrays["words"].astype("U")}, [275], rows=275)
    else:
        write_hdf5(raw / "shift.h5", arrays)
    if kind == "dataset":
        source = convert(raw, out.with_name("whole"), {"episodes": False}, fps=25).root
        settings = {
            "episodes": {"while": "observation.pedal"},
            "task": {"from": "extra.words"},
            "success": {"from": "observation.result"},
        }
    output = convert(source, out, settings, fps=25)
    assert np.allclose(spans_in(output), TAKES, atol=0.05)
    assert [set(tasks) for tasks in per_episode(output, output.tasks)] == [{task} for task in TASKS]
    assert [any(flags) for flags in per_episode(output, output["next.success"])] == [True, False, True]
    assert [sum(rewards) for rewards in per_episode(output, output["next.reward"])] == [1, 1, 0]
    assert robodata.verify(out, source, workers=0).warnings == []


def test_a_camera_that_is_too_short_is_not_lost_in_silence(raw):
    arrays = as_arrays()
    write_hdf5(raw / "a.h5", arrays | {"top": arrays["top"][:260], "force": arrays["qpos"][:260]})
    with pytest.raises(RobodataError, match="'top' has 260 rows and no clock, where the recording has 275 steps"):
        cut(raw, {"while": "pedal"})
    output = cut(raw, {"while": "pedal"}, drop=["top"])
    assert len(output.lengths) == len(TAKES)
    assert "'force' is left out: it has no row for each step." in output.result.notices


def test_a_gap_in_the_clock_of_arrays(raw):
    arrays = as_arrays()
    write_hdf5(
        raw / "a.h5",
        {key: arrays[key][arrays["pedal"]] for key in ("action", "qpos", "top")}
        | {"timestamp": during(ticks(25, 11), TAKES)},
    )
    assert np.allclose(spans_in(cut(raw, {"gap_seconds": 0.5})), TAKES, atol=0.05)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"episodes": {"while": "pedl/data"}}, "Did you mean 'pedal/data'"),
        ({"episodes": {"while": "left/joint_states/position"}}, "needs one value"),
        ({"episodes": {"start": "pedal/data"}}, "both `start` and `stop`"),
        ({"task": {"from": "pedal/data"}}, "holds numbers"),
        ({"task": {"from": "instructions/data"}}, "Did you mean 'instruction/data'"),
        ({"success": {"from": "results/data"}}, "Did you mean 'result/data'"),
        ({"success": {"from": "instruction/data"}}, "neither yes nor no"),
    ],
)
def test_a_mistake_is_named(raw, settings, words):
    Shift(camera=False).add_pedal().add_words().write(raw)
    with pytest.raises(RobodataError, match=words):
        convert(raw, settings=SETTINGS | settings | {"strict": True})


@pytest.mark.parametrize("camera", [False, True])
def test_inspect_points_the_events_out_and_writes_their_settings(raw, camera):
    Shift(camera=camera).add_pedal().add_words().write(raw)
    done = command("inspect", raw, "--fps", 25, "--write-config", raw / "dataset.yaml")
    assert all(
        key in done.stdout + done.stderr for key in ("several takes", "pedal/data", "instruction/data", "result/data")
    )
    output = Output(robodata.convert(raw, raw.with_name("takes"), workers=0).path)
    assert (spans_in(output), output.tasks[-1], output["next.success"].sum()) == (TAKES, TASKS[2], 2)
    assert [episode.attributes["success"] for episode in inspect(raw, fps=25, workers=0).episodes] == [
        True,
        False,
        True,
    ]


def test_each_take_is_reviewed_held_out_and_reused_by_itself(raw, out, encodings):
    Shift().add_pedal().write(raw, "shift")
    settings = {"episodes": SETTINGS["episodes"], "fps": 25}

    def sides(name, **more):
        merged = merge([raw], out.with_name(name), settings | more, holdout=0.5)
        return spans_in(merged), spans_in(Output(merged.result.holdout.path))

    before = sides("merged")
    assert sides("other", align={"offsets": {"top": 0.001}}, fps=50, drop=["top"]) == before
    cut(raw, settings["episodes"])
    (raw / "review.yaml").write_text("- {source: 'shift.mcap:1', decision: drop}")
    Shift([*TAKES, (11, 13)], 14).add_pedal().write(raw, "shift")
    encodings.clear()
    assert (spans_in(cut(raw, settings["episodes"])), len(encodings)) == ([*TAKES[::2], (11, 13)], 1)


@pytest.mark.parametrize("kind", ["mcap", "ros1", "in turns", "out of order"])
def test_an_episode_reads_only_its_own_part(raw, out, monkeypatch, kind):
    monkeypatch.setattr("rosbags.rosbag1.writer.Writer.open", _with_small_chunks())
    takes = [(1 + 3 * number, 3 + 3 * number) for number in range(8)]
    shift = Shift(takes, 25, "ros1" if kind == "ros1" else "mcap").add_pedal()
    if kind == "in turns":
        shift.messages = [message for message in shift.messages if message[1] != "/left/joint_states"]
        for time, row in zip(times := ticks(50, 25), joints_at(times - 0.04, 0), strict=True):
            shift.add_joints("/left/joint_states", round(time * 1e9), JOINTS[:2], [time, row[1]])
            shift.add_joints("/left/joint_states", round(time * 1e9), JOINTS[:1:-1], [0.08, row[2]])
    shift.messages.sort(key=lambda message: message[0])
    if kind == "out of order":
        shift.messages[100:200] = shift.messages[150:200] + shift.messages[100:150]
        shift.messages[-400:-300] = shift.messages[-350:-300] + shift.messages[-400:-350]
    file = Bag.write(shift, raw)
    settings = {"episodes": SETTINGS["episodes"], "exclude": ["[0-6]"]}
    convert(raw, settings=settings, fps=25)
    fetched, opened, read_bytes, open_file = [], [], LocalLocation.read_bytes, LocalLocation.open
    monkeypatch.setattr(
        LocalLocation, "read_bytes", lambda place, *span: _noted(place, read_bytes(place, *span), fetched, file)
    )
    monkeypatch.setattr(
        LocalLocation,
        "open",
        lambda place: _Counting(open_file(place), opened) if place.path == file else open_file(place),
    )
    assert spans_in(convert(raw, settings=settings | {"exclude": ["[0-5]"]}, fps=25)) == takes[7:5:-1]
    assert 0 < sum(fetched) + sum(opened) < 0.6 * file.stat().st_size
    state = Output(out)["observation.state"]
    assert np.allclose(state[:, 1:3], joints_at(state[:, 0] - 0.04, 0)[:, 1:], atol=1e-5)


def _with_small_chunks():
    from rosbags.rosbag1.writer import Writer

    def open_bag(writer, open_bag=Writer.open):
        writer.chunk_threshold = 20_000
        open_bag(writer)

    return open_bag


def _noted(place, content, sizes, file):
    sizes += [len(content)] * (place.path == file)
    return content


class _Counting:
    def __init__(self, file, sizes):
        self._file, self._sizes = file, sizes

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()

    def read(self, *size):
        self._sizes.append(len(content := self._file.read(*size)))
        return content


def test_from_a_bucket(raw, out, bucket, s3_server):
    Shift().add_pedal().add_words().write(raw)
    s3_server.fs.put(str(raw), f"{bucket}/raw", recursive=True)
    robodata.convert(f"{bucket}/raw", out, SETTINGS, fps=25, workers=0)
    assert spans_in(Output(out)) == TAKES


def test_rewording_mends_and_varies_and_stays_when_others_come(raw, out):
    def record(numbers):
        for number in numbers:
            write_hdf5(
                raw / f"{number}.h5",
                {"action": motion(ticks(30, 0.2), seed=number)},
                {"/": {"task": "Fold  towel." if number else "stak"}},
            )

    def tasks(source=raw, name="out", **more):
        output = convert(source, out.with_name(name), settings | more)
        return {each.source: each.task for each in inspect(output.root, workers=0).episodes}

    settings = {
        "reword": {"fold towel": ["Fold the towel.", "Halve the cloth."], "stak": "Stack."},
        "keep_missing": True,
    }
    record(range(0, 24, 2))
    before = tasks()
    assert (before["0.h5"], set(before.values())) == ("Stack.", {"Stack.", *settings["reword"]["fold towel"]})
    record(range(1, 24, 2))
    assert before.items() <= tasks().items() == tasks(name="slow", every_nth=2).items()
    plain = convert(raw, out.with_name("plain")).root
    assert sorted(tasks(plain, "copy").values()) == sorted(tasks().values())
    shutil.move(raw / "0.h5", out.with_name("0.h5"))
    assert tasks(reword=settings["reword"] | {"Stack.": "Stack the cups."})["0.h5 (gone)"] == "Stack the cups."


def test_a_shift_and_a_dataset_of_takes_merge_under_the_same_settings(raw, out):
    Shift().add_pedal().add_words().write(raw)
    later = [(start + 0.5, stop + 0.5) for start, stop in TAKES]
    Shift(later, 12).add_pedal().add_words().write(out.with_name("other"))
    built = convert(out.with_name("other"), out.with_name("built"), SETTINGS, fps=25).root
    merged = merge([raw, built], out, SETTINGS | {"fps": 25, "trim": False})
    assert (spans_in(merged), merged["next.success"].sum()) == ([*TAKES, *later], 4)


def test_an_archived_shift_keeps_its_takes(raw, out):
    settings = SETTINGS | {"keep_missing": True}
    Shift().add_pedal().add_words().write(raw, "shift")
    convert(raw, settings=settings, fps=25)
    later = [(1.4, 3.4), (5, 7)]
    Shift(later).add_pedal().add_words().write(raw, "shift")
    assert spans_in(convert(raw, settings=settings, fps=25)) == [*TAKES, *later]


@pytest.mark.parametrize(
    ("file", "text"),
    [("review.yaml", "- {source: 'shift.mcap:2', decision: drop}"), ("dataset.yaml", "exclude: ['shift.mcap:2']")],
)
def test_a_typed_name_does_not_slip_to_another_take(raw, file, text):
    Shift([(0.1, 0.4), *TAKES]).add_pedal().write(raw, "shift")
    (raw / file).write_text(text)
    assert spans_in(cut(raw, {"while": "pedal/data", "debounce_seconds": 0.5})) == TAKES[:2]
    with pytest.raises(RobodataError, match="other numbers"):
        cut(raw, {"while": "pedal/data", "debounce_seconds": 0.1})


def test_only_successful_judges_each_piece_of_a_dataset(raw, out):
    arrays = {key: as_arrays()[key][:50] for key in ("action", "qpos", "top")}
    write_hdf5(raw / "a.h5", arrays | {"done": np.arange(50) % 25 == 24, "success": np.arange(50) == 49})
    whole = convert(raw, out.with_name("whole"), {"split_on": "none"}, fps=25).root
    assert spans_in(convert(whole, out, {"split_on": "next.done", "only_successful": True}, fps=25)) == [(1, 2)]


def test_an_arm_that_rests_for_a_whole_take_keeps_its_last_command(raw):
    shift = Shift().add_pedal()
    first = min(time for time, *_ in shift.messages)
    resting = [each for each in shift.messages if each[1].startswith("/right") and 4e9 < each[0] - first < 7.5e9]
    shift.messages = [each for each in shift.messages if each not in resting]
    for time in ticks(50, 7.5, 4.02):
        shift.add_joints("/right/joint_states", round(time * 1e9), JOINTS, [2.98, 0, 0, 0.08])
    shift.write(raw)
    output = cut(raw, SETTINGS["episodes"])
    assert (output.lengths, set(np.round(per_episode(output, output["action"][:, 4])[1], 2))) == ([50, 62, 50], {2.98})
