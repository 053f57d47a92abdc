"""What the data shows to be wrong is mended or refused before it is published."""

import numpy as np
import pytest

from robodata_pipelines import RobodataError, inspect
from tests.support.arms import CHAIN, ArmBag, motion, ticks
from tests.support.reading import command, convert, merge
from tests.support.recordings import THREE, buffer, buffer_arrays, paint, vectors, write_hdf5, write_zarr
from tests.support.timed import EPOCH, Bag, Rig


def clocked(**times):
    """Each stream's rows hold their own times."""
    arrays = {key: paint(range(len(at))) if key == "top" else np.c_[at, at] for key, at in times.items()}
    return arrays | {f"{key}_timestamps": at for key, at in times.items()}


def test_equally_many_rows_with_clocks_apart_are_paired_by_time(raw):
    write_hdf5(raw / "a.h5", clocked(qpos=ticks(30, 3), action=ticks(30, 3)))
    assert convert(raw).lengths == [90]
    write_hdf5(raw / "b.h5", clocked(qpos=ticks(30, 3), action=ticks(30, 3.5, 0.5)) | {"calibration": np.eye(3)})
    output = convert(raw)
    assert (output.lengths, np.allclose(output["action"], output["observation.state"])) == ([90, 75], True)


@pytest.mark.parametrize(("key", "start", "stop"), [("top", 0, 1), ("qpos", 0, 3), ("action", 0, 1), ("top", 4, 5)])
def test_a_stream_that_dies_costs_its_episode_until_that_is_allowed(raw, key, start, stop):
    whole = dict.fromkeys(("top", "qpos", "action"), ticks(30, 5))
    write_hdf5(raw / "a.h5", clocked(**whole | {key: ticks(30, stop, start)}))
    with pytest.raises(RobodataError, match=rf"'{key}' (stops|begins) after .*max_age: \{{{key}"):
        convert(raw)
    assert convert(raw, settings={"align": {"max_age": {key: 5}}}).lengths == [30 * (stop - start)]


def test_a_camera_that_is_switched_off_once_the_robot_rests(raw):
    times = ticks(30, 5)
    joints = motion(np.minimum(times, 2.5))
    write_hdf5(
        raw / "a.h5", clocked(top=times[:90], qpos=times, action=times) | {"qpos": joints, "action": joints + 0.01}
    )
    assert convert(raw).lengths == [90]


@pytest.mark.parametrize(
    ("silent", "words"),
    [(np.s_[50:125], "silent for 1.52 s.*moves away"), ([*range(50, 65), *range(90, 200)], "stops after 1.8 s")],
)
def test_a_command_is_not_held_while_something_else_moves_the_robot(raw, silent, words):
    times = np.delete(ticks(50, 4), silent)
    ArmBag().add_state("/joint_states", CHAIN[:4]).add_commands("/arm/commands", times=times).write(raw)
    with pytest.raises(RobodataError, match=words):
        convert(raw)


def test_a_stalled_recorder_is_mended_by_the_stamps_and_inspect_shows_it(raw):
    bag = Bag("mcap").add_rig(rig := Rig.of(seconds=3))
    bag.messages = [(EPOCH + 2 * 10**9 if 1e9 < time - EPOCH < 2e9 else time, *rest) for time, *rest in bag.messages]
    bag.write(raw)
    with pytest.raises(RobodataError, match=r"stalled. Set `align: \{time: header\}`"):
        convert(raw)
    found = inspect(raw, fps=30, workers=0)
    assert (len(found.rejected), min(key.timing.longest_gap_ms for key in found.keys if key.timing) > 950) == (1, True)
    assert "longest gap" in command("inspect", raw, "--fps", 30).stdout
    assert rig.check(convert(raw, settings={"align": {"time": "header"}}))


def test_a_clock_at_another_rate_is_refused_unless_that_is_meant(raw, out):
    write_hdf5(raw / "a.h5", {"action": ticks(50, 2)[:, None] * [1, 1], "timestamp": ticks(50, 2)})
    with pytest.raises(RobodataError, match=r"ticks at 50 Hz.*relabel_fps"):
        convert(raw)
    assert convert(raw, settings={"relabel_fps": True}).lengths == [100]
    assert convert(raw, out.with_name("timed"), {"align": True})["action"][:, 0] == pytest.approx(
        ticks(30, 2), abs=0.02
    )


def test_a_missing_chunk_of_the_action_costs_its_episode(raw):
    buffer(raw / "a.zarr", [(0, 10), (1, 15), (2, 5)], rows=5)
    (raw / "a.zarr/data/action/3.0").unlink()
    output = convert(raw)
    assert (output.holds([(0, 10), (2, 5)]), "missing_chunks" in output.result.rejected[0].reason) == (True, True)


@pytest.mark.parametrize("settings", [{"episode_length": 3}, {"split_on": "no_such_column"}])
def test_a_setting_that_cannot_cut_a_buffer_is_refused(raw, settings):
    write_zarr(raw / "a.zarr", buffer_arrays(THREE), [6, 13, 18])
    with pytest.raises(RobodataError, match=f"`{next(iter(settings))}` "):
        convert(raw, settings=settings)


@pytest.mark.parametrize("settings", [{"episode_length": 20}, {"split_on": "no_such_topic"}])
def test_nor_is_it_ignored_for_a_bag(raw, settings):
    Bag("mcap").add_rig(Rig.of()).write(raw)
    with pytest.raises(RobodataError, match=f"`{next(iter(settings))}` "):
        convert(raw, settings=settings)


@pytest.mark.parametrize("group", ["bodies", "sim/objects"])
def test_numbered_groups_beside_the_steps_are_parts_of_the_episode(raw, group):
    bodies = {f"{group}/{number}/{key}": vectors(number, 20, 3) for number in range(5) for key in ("pos", "vel")}
    write_hdf5(raw / "a.h5", {"action": vectors(0, 20), "qpos": vectors(1, 20)} | bodies)
    output = convert(raw)
    assert (output.lengths, np.array_equal(output["action"], vectors(0, 20))) == ([20], True)


def test_a_held_pedal_does_not_split_but_a_done_that_stays_set_does(raw):
    held = np.tile(np.repeat([False, True], [10, 30]), 3)
    write_hdf5(raw / "a.h5", {"action": vectors(0, 120), "pedal": held})
    with pytest.raises(RobodataError, match=r"episodes: \{while: pedal"):
        convert(raw, settings={"split_on": "pedal"})
    write_hdf5(raw / "a.h5", {"action": vectors(0, 120), "done": np.tile(np.arange(40) >= 35, 3)})
    assert convert(raw).lengths == [40] * 3


def test_clocks_and_counters_are_no_observations(raw):
    times = {"observations/timestamp": ticks(30, 1), "camera_time": ticks(30, 1), "frame_idx": np.arange(30)}
    known = {"observations/qpos": vectors(1, 30), "object_id": np.arange(30), "finger/index": np.ones(30)}
    write_hdf5(raw / "a.h5", {"action": vectors(0, 30)} | times | known)
    output = convert(raw)
    for key, values in times.items():
        assert np.array_equal(output[f"extra.{key.replace('/', '.')}"], values)
    observed = {name for name in output.features if name.startswith("observation.")}
    assert observed == {"observation.state", "observation.object_id", "observation.finger.index"}


@pytest.mark.parametrize("rows", [0, 7, 19])
@pytest.mark.parametrize("more", [{}, {"done": np.arange(20) == 9}])
def test_a_short_counter_costs_no_episode(raw, rows, more):
    arrays = {"action/joint/position": vectors(0, 20), "state/joint/position": vectors(1, 20)}
    write_hdf5(raw / "a.h5", arrays | more | {f"{side}/joint/index": np.arange(rows) for side in ("action", "state")})
    assert np.array_equal(convert(raw)["action"], vectors(0, 20))


def test_a_features_name_works_wherever_its_key_does(raw, out):
    arrays = {"action": vectors(0, 9), "qpos": vectors(1, 9), "human": np.arange(9) > 4}
    write_hdf5(raw / "a/0.h5", arrays)
    write_hdf5(raw / "b/0.h5", arrays | {"action": vectors(2, 9), "human": None})
    member = {"path": raw / "a", "rename": {"human": "extra.intervention"}}
    merged = merge([member, raw / "b"], out, {"drop": ["extra.intervention"]})
    assert (merged.lengths, "extra.intervention" in merged.features) == ([9, 9], False)
    settings = {"rename": member["rename"], "features": {"extra.copy": {"from": "extra.intervention[0]"}}}
    output = convert(raw / "a", out.with_name("own"), settings | {"drop": ["observation.state"]})
    assert (output["extra.copy"].tolist(), "observation.state" in output.features) == (arrays["human"].tolist(), False)


def test_units_are_compared_joint_by_joint(raw):
    """The first joint is a gripper in millimetres. In one episode only that moves, and one is in degrees."""
    for number in range(6):
        joints = motion(ticks(30, 2), 5, number) * [80, 1, 1, 1, 1]
        joints[:, 1:] = {2: joints[0, 1:], 4: np.degrees(joints[:, 1:])}.get(number, joints[:, 1:])
        write_hdf5(raw / f"{number}.h5", {"action": joints})
    assert [(each.source, "another unit" in each.reason) for each in convert(raw).result.rejected] == [("4.h5", True)]
