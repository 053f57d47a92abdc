"""Arrays and videos with clocks of their own, each output row against those clocks."""

import json
from datetime import UTC, datetime
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from scipy.spatial.transform import Rotation

from robodata_pipelines import RobodataError, inspect, verify
from robodata_pipelines.recordings.timing import pairing
from robodata_pipelines.recordings.timing.clocks import columns_in
from robodata_pipelines.storage.places import locate
from tests.support.reading import command, convert
from tests.support.recordings import TOP, ids, paint, vectors, write_hdf5
from tests.support.timed import EPOCH, Rig
from tests.support.v2 import write_video

UNITS = {
    "epoch ns": lambda times: EPOCH + times,
    "epoch s": lambda times: 1_750_000_000 + times / 1e9,
    "epoch ms": lambda times: 1_750_000_000_000 + times / 1e6,
    "s": lambda times: times / 1e9,
    "ms": lambda times: times / 1e6,
    "us": lambda times: times // 1000,
    "ns since boot": lambda times: times + 10**9,
}
NAMINGS = {
    "suffix": {"top": "top_timestamps", "state": "state_timestamps", "action": "action_timestamps"},
    "folder": {"top": "timestamps/top", "state": "timestamps/state", "action": "timestamps/action"},
    "sibling": {"top/rgb": "top/time_s", "observations/qpos": "observations/timestamp", "action": "timestamp"},
    "length": {"top": "rgb_time_stamps_0", "state": "robot_time_stamps_0", "action": "leader_time_stamps_0"},
}


def arrays_of(rig, naming="suffix", unit="epoch ns"):
    values = paint(range(len(rig.camera))), rig.values("state"), rig.values("action")
    clocks = (UNITS[unit](times) for times in (rig.camera, rig.state, rig.action))
    return dict(zip(NAMINGS[naming], values, strict=True)) | dict(zip(NAMINGS[naming].values(), clocks, strict=True))


def recorded(raw, rig, container, name="take"):
    arrays = arrays_of(rig)
    if container == "video":
        write_video(raw / f"{name}/top.mp4", range(len(arrays.pop("top"))), bf="2")
        (raw / f"{name}/top_timestamps.json").write_text(json.dumps(arrays.pop("top_timestamps").tolist()))
    if container == "zarr":
        zarr.save_group(raw / f"{name}.zarr", **arrays)
    else:
        write_hdf5(raw / f"{name}.h5", arrays)


@pytest.mark.parametrize(
    ("naming", "unit"), [*(("suffix", unit) for unit in UNITS), ("folder", "ms"), ("sibling", "s"), ("length", "ms")]
)
def test_clocks_are_found_by_their_names_in_any_unit(raw, naming, unit):
    write_hdf5(raw / "a.h5", arrays_of(rig := Rig.of(), naming, unit))
    output = convert(raw)
    assert (rig.check(output), "0 pictures repeated and 0 skipped" in output.remarks) == (True, True)
    assert not [name for name in output.features if "time" in name and name != "timestamp"]


@pytest.mark.parametrize("container", ["hdf5", "zarr", "video"])
def test_jitter_a_late_start_a_dropout_and_a_clock_that_steps_back(raw, out, container):
    rigs = [Rig.of(1), Rig.of(2, 3, late=1.2), Rig.of(3), Rig.of(4)]
    rigs[2].state = np.delete(rigs[2].state, np.s_[80:120])
    rigs[3].camera[40:] -= 300_000_000
    for number, rig in enumerate(rigs):
        recorded(raw, rig, container, f"take_{number}")
    output = convert(raw)
    assert (rigs[0].check(output), rigs[1].check(output, 1), "begins late" in output.remarks) == (True, True, True)
    dropout, back = (rejected.reason for rejected in output.result.rejected)
    assert ("'state' is silent for 0.41 s, from 0.7" in dropout, "top' steps back by 0.2" in back) == (True, True)
    assert (verify(out, raw, workers=0).warnings, convert(raw).result.status) == ([], "skipped")
    output = convert(raw, settings={"align": {"max_age": {"state": 1}}})
    assert (rigs[2].check(output, 2), output.result.converted) == (True, 1)


@pytest.mark.parametrize("seed", range(20))
def test_two_jittery_cameras_neither_repeat_nor_skip(seed):
    rng = np.random.default_rng(seed)
    cameras = [
        np.rint((np.arange(300) / 30 + rng.uniform(0, 1) + rng.uniform(-0.004, 0.004, 300)) * 1e9).astype(np.int64)
        for _ in range(2)
    ]
    rows = pairing.best_grid(
        max(times[0] for times in cameras),
        min(times[-1] for times in cameras),
        Fraction(30),
        [(times, "previous") for times in cameras],
    )
    assert np.abs(np.diff(rows) - 1e9 / 30).max() < 1
    assert {step for times in cameras for step in np.diff(np.searchsorted(times, rows, "right"))} == {1}


def test_nearest_linear_offsets_and_commands_that_hold(raw, out):
    rig = Rig.of()
    rig.action = rig.action[[0, 20, 21]]
    turns = Rotation.from_rotvec(rig.state[:, None] / 1e9 * [1.0, 0.5, 0.2])
    poses = np.c_[rig.state / 1e9, turns.as_quat() * np.where(np.arange(len(rig.state)) % 2, 1, -1)[:, None]]
    write_hdf5(raw / "a.h5", arrays_of(rig) | {"pose": poses, "count": np.arange(len(poses))})
    output = convert(raw, settings={"align": {"method": {"state": "linear", "pose": "linear", "count": "nearest"}}})
    times = output["observation.state"][:, 0]
    assert (np.allclose(np.diff(times), 1 / 30, atol=1e-8), times[-1] > 1.9) == (True, True)
    assert np.array_equal(output["action"], rig.values("action")[np.searchsorted(rig.action / 1e9, times, "right") - 1])
    assert output["observation.count"].tolist() == np.abs(rig.state / 1e9 - times[:, None]).argmin(axis=1).tolist()
    assert (
        Rotation.from_quat(output["observation.pose"][:, 1:])
        .approx_equal(Rotation.from_rotvec(times[:, None] * [1, 0.5, 0.2]), 1e-6)
        .all()
    )
    assert np.allclose(np.linalg.norm(output["observation.pose"][:, 1:], axis=1), 1)
    output = convert(raw, settings={"align": {"method": {"state": "linear"}, "offsets": {"top": -0.2}}})
    assert (
        output.numbers()
        == (np.searchsorted(rig.camera / 1e9 - 0.2, output["observation.state"][:, 0] + 1e-6) - 1).tolist()
    )
    for align, text in (
        ({"method": "linear"}, "holds pictures, and so cannot be `linear`"),
        ({"offsets": {"tpo": 1}}, "names 'tpo'"),
        ({"offsets": {"top": 60}}, "no moment in common"),
        ({"method": "cubic"}, "align.method"),
    ):
        with pytest.raises(RobodataError, match=text):
            convert(raw, out.with_name("other"), {"align": align})
    with pytest.raises(RobodataError, match="holds int64"):
        convert(raw, out.with_name("other"), {"align": {"method": {"count": "linear"}}, "rename": {"count": "extra.n"}})


def test_equal_lengths_are_paired_by_their_clocks_unless_align_is_false(raw, out):
    times = np.arange(12) / 30
    write_hdf5(
        raw / "a.h5", {"action": vectors(0, 12), "top": paint(ids(0, 12)), "action_t": times, "top_t": times - 0.1}
    )
    assert convert(raw, settings={"align": False}).holds([(0, 12)])
    output = convert(raw, out.with_name("timed"))
    assert (output["action"][:, 0].tolist(), output.numbers()) == (list(range(9)), list(range(3, 12)))


def test_what_is_not_evident_is_refused_with_its_setting(raw, out):
    rig = Rig.of()
    arrays = arrays_of(rig, unit="s")
    write_hdf5(
        raw / "a.h5", arrays | {"action_timestamps": None, "sent_t": rig.action / 1e9, "got_t": rig.action / 1e9 + 1}
    )
    with pytest.raises(RobodataError, match=r"'action' may follow got_t, sent_t.*clocks"):
        convert(raw)
    assert rig.check(convert(raw, settings={"align": {"clocks": {"action": "sent_t"}}}))
    with pytest.raises(RobodataError, match="unequal lengths"):
        convert(raw, out.with_name("rows"), {"align": False})
    for clock, text in (
        (np.arange(len(rig.camera)), r"align: \{unit"),
        (np.float32(1.7e9 + rig.camera / 1e9), "too coarse"),
    ):
        write_hdf5(raw / "a.h5", arrays | {"top_timestamps": clock})
        with pytest.raises(RobodataError, match=text):
            convert(raw, out.with_name("other"))


def test_inspect_shows_how_each_stream_ticks(raw):
    recorded(raw, rig := Rig.of(), "hdf5")
    timing = {key.key: key.timing for key in inspect(raw, workers=0).keys}["action"]
    expected = np.diff(rig.action).max() / 1e6, (rig.action[0] - rig.state[0]) / 1e6
    assert (round(timing.rate_hz), timing.longest_gap_ms, timing.offset_ms) == pytest.approx((50, *expected))
    assert "longest gap" in command("inspect", raw, "--fps", 30).stdout


@pytest.mark.parametrize(
    "place", ["episode_{}/top.mp4", "episode_{}_top.mp4", "{}/top.mp4", "{}/top/rgb.mp4", "inside"]
)
def test_videos_beside_or_inside_any_recording(raw, out, tmp_path, place):
    def record(number, frames):
        video = tmp_path / "top.mp4" if place == "inside" else raw / place.format(number)
        write_video(video, ids(number, frames))
        inside = (
            {"top": np.void(video.read_bytes()) if number else np.fromfile(video, np.uint8)}
            if place == "inside"
            else {}
        )
        name = f"{number}/data.hdf5" if place.startswith("{}") else f"episode_{number}.hdf5"
        return write_hdf5(raw / name, {"action": vectors(number, 8)} | inside)

    lone, _, _ = record(1, 8), record(0, 8), record(10, 7)
    write_video(raw / "episode_0_video.mp4", ids(9, 8))
    output = convert(raw)
    assert (output.holds([(0, 8), (1, 8)]), "top' has 7" in output.result.rejected[0].reason) == (True, True)
    record(10, 8)
    assert convert(raw).holds([(0, 8), (1, 8), (10, 8)])
    assert place.startswith("{}") or convert(lone, tmp_path / "lone").holds([(1, 8)])


def test_a_faster_video_without_times_goes_as_it_plays(raw):
    write_hdf5(raw / "a.h5", {"action": vectors(0, 10)})
    write_video(raw / "a_top.mp4", range(20), fps=60)
    assert convert(raw).numbers() == list(range(0, 20, 2))


@pytest.mark.parametrize("ending", ["csv", "npy", "parquet", "json"])
def test_files_of_times(raw, ending):
    recorded(raw, rig := Rig.of(), "video")
    (raw / "take/top_timestamps.json").unlink()
    file, times = raw / f"take/timestamps.{ending}", EPOCH + rig.camera
    if ending == "parquet":
        pq.write_table(
            pa.table({"frame_index": range(len(times)), "header_stamp_ns": times, "recv_ns": times + 10**8}), file
        )
        with pytest.raises(RobodataError, match=r"may follow timestamps\.parquet:header_stamp_ns"):
            convert(raw)
    elif ending == "npy":
        np.save(file, times)
    elif ending == "json":
        dates = (
            datetime.fromtimestamp(moment // 10**9, UTC).strftime("%Y-%m-%dT%H-%M-%S_") + f"{moment % 10**9:09}"
            for moment in times.tolist()
        )
        file.write_text(json.dumps(list(dates)))
    else:
        file.write_text("frame,time\n" + "".join(f"{number},{time}\n" for number, time in enumerate(times)))
    assert rig.check(
        convert(raw, settings={"align": {"clocks": {"top": "header_stamp_ns"}}} if ending == "parquet" else {}),
        camera=TOP,
    )


@pytest.mark.parametrize(
    "text",
    [
        "0.5\n1.25\n",
        "\ufeffCamera top, Monday\r\n\r\nFrame;Time (s);\r\n1;0,5;\r\n;;\r\n2;1,25;\r\n",
        '# frame\tTIMESTAMP\tnote\n0\t"0.5"\tok\n1\t 1.25 \t\n',
        'time\n"0,5"\n"1,25"\n',
    ],
)
def test_a_csv_as_people_save_it(tmp_path, text):
    (tmp_path / "top.csv").write_bytes(text.encode())
    assert [column.tolist() for column in columns_in(locate(tmp_path / "top.csv")).values()] == [[0.5, 1.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,5\n1,25\n", "columns or decimals"),
        ("frame,time\n0,1\n2,2\n", "one by one"),
        ("time\n1\n03/04/2025 10:00\n", "entry 2"),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, text, message):
    (tmp_path / "top.csv").write_text(text)
    with pytest.raises(RobodataError, match=message):
        columns_in(locate(tmp_path / "top.csv"))


def test_a_row_of_units_below_the_headings(tmp_path):
    for units, heading in (("-,", "time"), ("#,[ms]", "time [ms]")):
        (tmp_path / "top.csv").write_text(f"frame,time\n{units}\n0,5\n1,38\n")
        assert {key: column.tolist() for key, column in columns_in(locate(tmp_path / "top.csv")).items()} == {
            heading: [5, 38]
        }


def test_the_samples_with_clocks_of_their_own(samples, raw, out):
    output = convert(samples / "own-clocks-hdf5", out, {"align": {"max_age": 1}})
    assert output.lengths == [1200]
    for number in (0, 3):
        arrays = {}
        for key, path in (
            ("left_state", "obs/arms/left/state"),
            ("right_state", "obs/arms/right/state"),
            ("action", "action/arms/left/qpos"),
        ):
            times = (
                pq.read_table(samples / f"own-clocks-openarm/episodes/{number}/{path}.parquet")["timestamp"]
                .cast("int64")
                .to_numpy()
            )
            arrays |= {key: (times % 10**12)[:, None], f"{key}_timestamps": times}
        write_hdf5(raw / f"{number}.h5", arrays)
    output = convert(raw, out.with_name("arms"))
    assert np.abs(np.subtract(output.lengths, (89, 23))).max() <= 1
    leads = output["observation.state"] - output["action"][:, None]
    assert -10e6 < leads.min() <= leads.max() < 40e6


def steady(count, rate=30, start=0.0):
    return start + np.arange(count) / rate


def as_rows(times, **more):
    """The state and the action hold their own times."""
    return {"qpos": np.c_[times, times], "qpos_timestamps": times, "action": np.c_[times, times]} | more


def test_a_length_that_is_one_off_does_not_hide_a_late_camera(raw):
    times = steady(60)
    late = {"top": paint(range(61)), "top_timestamps": steady(61, start=0.5), "action_timestamps": times}
    write_hdf5(raw / "a.h5", as_rows(times, **late))
    output = convert(raw)
    assert output["observation.state"][:, 0] == pytest.approx(0.5 + np.array(output.numbers()) / 30)


@pytest.mark.parametrize("start", [0.01, 500])
def test_equal_lengths_stay_by_row_if_the_clocks_agree_or_count_from_other_starts(raw, start):
    faster = {"wrench": np.ones((200, 6)), "wrench_timestamps": steady(200, 100)}
    write_hdf5(
        raw / "a.h5", as_rows(steady(60), top=paint(range(60)), top_timestamps=steady(60, start=start), **faster)
    )
    output = convert(raw)
    assert (output.numbers(), "share no moment" in output.remarks) == ([*range(60)], start > 0.1)
    assert "'wrench' has a clock of its own" in output.remarks


@pytest.mark.parametrize(("key", "clock"), [("leader/qpos", "leader/timestamp"), ("action", "timestamp_action")])
def test_a_stream_does_not_take_anothers_clock(raw, key, clock):
    times, later = steady(60), steady(60, start=0.3)
    write_hdf5(raw / "a.h5", as_rows(times, action=None) | {key: np.c_[later, later], clock: later})
    output = convert(raw, settings={"align": True, "rename": {key: "action"}})
    assert output["action"] == pytest.approx(output["observation.state"], abs=1e-6)


def test_a_borrowed_clock_is_named(raw):
    write_hdf5(raw / "a.h5", as_rows(steady(100, 50)))
    assert "so it follows 'qpos_timestamps'" in convert(raw, settings={"align": True}).remarks


def test_a_lost_quaternion_is_held_and_the_others_are_turned(raw):
    times = steady(40, 20)
    turns = Rotation.from_rotvec(np.outer(times, [0, 0, 1])).as_quat() * np.where(np.arange(40) % 2, -1, 1)[:, None]
    turns[[0, 20]] = 0
    write_hdf5(raw / "a.h5", as_rows(times, ee_quat=turns))
    output = convert(raw, settings={"align": {"method": "linear"}})
    norms = np.linalg.norm(output["observation.ee_quat"], axis=1)
    is_lost = np.isin(np.floor(output["observation.state"][:, 0] * 20 + 1e-6), [0, 20])
    assert norms == pytest.approx(1 - is_lost, abs=1e-6)


@pytest.mark.parametrize(
    ("more", "align", "words"),
    [
        ({}, {"offsets": {"qpos_timestamps": -0.5}}, "is a clock, not a stream"),
        ({"action": np.ones((20, 2)), "action_t": np.arange(20)}, True, "unit of its clock 'action_t'"),
        ({"action_timestamps": 1_750_000_000 + np.arange(60) // 30}, True, "moves in steps of 1 s"),
    ],
)
def test_clocks_that_would_mislead_are_refused(raw, more, align, words):
    write_hdf5(raw / "a.h5", as_rows(steady(60), **more))
    with pytest.raises(RobodataError, match=words):
        convert(raw, settings={"align": align})


def test_files_beside_a_video_that_hold_no_times(raw):
    recorded(raw, rig := Rig.of(), "video")
    (raw / "take/top.json").write_text('{"K": [1, 0, 0, 0, 1, 0, 0, 0, 1]}')
    assert rig.check(convert(raw))
    (raw / "take/top_timestamps.json").write_text("null")
    with pytest.raises(RobodataError, match=r"top_timestamps\.json holds no times"):
        convert(raw)
    write_video(raw / "take_top.mp4", range(5))
    with pytest.raises(RobodataError, match="are both its camera 'top'"):
        convert(raw)
