"""The state and the action agree: one order, grippers included, and names that say which side."""

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import Preprocessor, RobodataError
from tests.support.arms import CHAIN, ArmBag, motion, opening, ticks
from tests.support.reading import convert
from tests.support.recordings import write_hdf5

ARM, STATE = list(CHAIN[:4]), "observation.state"
GRASP = [(2.5, 0.02), (3.5, 0.08)]


def rows_of(output, seed=0, seconds=4, commands=GRASP):
    """What was commanded at each row. At 50 fps, the rows lie on the messages."""
    times = ticks(50, seconds)
    assert len(times) in output.lengths
    return np.c_[motion(times, seed=seed), opening(times, commands)]


def names(output):
    return [output.features[name]["names"] for name in (STATE, "action")]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("recorded", [ARM, sorted(ARM)])
def test_the_state_keeps_its_recorded_order_and_the_action_follows(raw, out, recorded, named):
    ArmBag().add_state("/joint_states", recorded).add_commands("/arm/commands", named=named).write(raw)
    output, places = convert(raw, fps=50), [CHAIN.index(name) for name in recorded]
    assert names(output) == [recorded] * 2
    assert np.array_equal(output["action"], rows_of(output)[:, places])
    (restored,) = Preprocessor(out).restore_action(output["action"][7]).values()
    assert np.array_equal([restored[name] for name in ARM] if named else restored, rows_of(output)[7, :4])
    assert robodata.verify(out, raw, workers=0).warnings == []


def test_a_later_bag_gets_the_published_order_or_is_set_aside(raw):
    ArmBag().add_state("/joint_states", ARM).add_commands("/arm/commands").write(raw, "b")
    convert(raw, fps=50)
    ArmBag().add_state("/joint_states", ARM[::-1], seed=1).add_commands("/arm/commands", seed=1).write(raw, "a")
    ArmBag().add_state("/joint_states", ARM, seed=2).add_commands("/arm/commands", ARM[::-1], seed=2).write(raw, "c")
    output = convert(raw, fps=50)
    assert (names(output), output.result.converted) == ([ARM] * 2, 1)
    assert np.allclose(output[STATE][203:], rows_of(output, 1)[:-3, :4])
    assert "another order in the state than in the action" in output.result.rejected[0].reason


def two_arms(named=False, state=CHAIN):
    bag = ArmBag()
    for seed, side in enumerate(("left", "right")):
        bag.add_state(f"/{side}/joint_states", state, GRASP[seed:], seed)
        bag.add_commands(f"/{side}/joint_command", named=named, seed=seed)
        bag.add_values(f"/{side}/gripper_command", GRASP[seed:])
    return bag


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("state", [CHAIN, sorted(CHAIN)])
def test_two_arms_command_their_grippers(raw, out, named, state):
    two_arms(named, state).write(raw)
    output, places = convert(raw, fps=50), [CHAIN.index(name) for name in state]
    assert names(output) == [[f"{side}_{name}" for side in ("left", "right") for name in state]] * 2
    expected = [rows_of(output, seed, commands=GRASP[seed:])[:, places] for seed in (0, 1)]
    assert np.array_equal(output["action"], np.hstack(expected))
    modality = robodata.export(out, out.with_name("v2"), workers=0).modality
    assert modality["state"] == modality["action"]
    assert Preprocessor(out).restore_action(output["action"][130])["left/gripper_command/data"] == [0.02]


def test_names_keep_their_side(raw):
    two_arms().write(raw)
    sources = {
        STATE: [f"{side}/joint_states/position[waist]" for side in ("left", "right")],
        "observation.grip": [f"{side}/gripper_command/data" for side in ("left", "right")],
    }
    features = convert(raw, settings={"features": {name: {"from": keys} for name, keys in sources.items()}}).features
    assert features[STATE]["names"] == ["left_waist", "right_waist"]
    assert features["observation.grip"]["names"] == ["left_gripper_command", "right_gripper_command"]


JOINED = {"features": {"action": {"from": ["arm/commands/data", "gripper_command/data"]}}}


def one_arm(commands, state=CHAIN, measured=None):
    bag = ArmBag().add_state("/joint_states", state, commands if measured is None else measured)
    return bag.add_commands("/arm/commands").add_values("/gripper_command", commands)


@pytest.mark.parametrize("settings", [{}, JOINED])
def test_a_gripper_is_its_own_state_until_its_first_command(raw, settings):
    for name, commands in (("a", GRASP), ("b", [])):
        one_arm(commands).write(raw, name)
    output = convert(raw, settings=settings, fps=50)
    assert np.array_equal(output["action"], np.vstack([rows_of(output), rows_of(output, commands=[])]))
    assert convert(raw, settings=settings, fps=50).result.status == "skipped"


def test_a_lone_bag_without_the_grippers_topic_but_no_typing_mistake(raw, out):
    one_arm([]).write(raw)
    assert set(convert(raw, settings=JOINED)["action"][:, 4]) == {0.08}
    one_arm(GRASP).write(raw)
    with pytest.raises(RobodataError, match="gripper_comand"):
        convert(raw, out.with_name("b"), {"features": {"action": {"from": "gripper_comand/data"}}})


@pytest.mark.parametrize("settings", [{}, JOINED])
@pytest.mark.parametrize("state", [ARM, CHAIN])
def test_without_a_state_in_its_unit_the_initial_value_must_be_given(raw, settings, state):
    one_arm([(2.5, 1.0), (3.5, 0.0)], state, GRASP).write(raw)
    with pytest.raises(RobodataError, match=r"comes 2.50 s in.*initial: \{gripper_command/data"):
        convert(raw, settings=settings)
    output = convert(raw, settings=settings | {"align": {"initial": {"gripper_command/data": 0}}}, fps=50)
    assert output["action"][:, 4].tolist() == [0] * 125 + [1] * 50 + [0] * 25


@pytest.mark.parametrize("settings", [{}, JOINED])
def test_nor_does_such_a_state_stand_in_for_a_gripper_without_any_command(raw, settings):
    one_arm([(0, 1.0), (2.5, 0.0), (3.5, 1.0)], CHAIN, GRASP).write(raw, "a")
    convert(raw, settings=settings, fps=50)
    one_arm([]).write(raw, "b")
    (rejected,) = convert(raw, settings=settings, fps=50).result.rejected
    assert (rejected.source, "initial: {gripper_command/data" in rejected.reason) == ("b.mcap", True)
    output = convert(raw, settings=settings | {"align": {"initial": {"gripper_command/data": 1}}}, fps=50)
    assert output["action"][:, 4].tolist() == [1] * 125 + [0] * 50 + [1] * 225


def test_initial_values_from_a_key_and_for_an_on_off_topic(raw, out):
    one_arm(GRASP).add_values("/intervention", [(1, True), (2, False)], "Bool").write(raw, "a")
    one_arm(GRASP).write(raw, "b")
    initial = {"gripper_command/data": "joint_states/position[waist]", "intervention/data": False}
    settings = {"rename": {"intervention/data": "extra.intervention"}, "align": {"initial": initial}}
    output = convert(raw, settings=settings, fps=50)
    assert np.array_equal(output["action"][:125, 4], output[STATE][:125, 0])
    assert np.flatnonzero(output["extra.intervention"]).tolist() == list(range(50, 100))
    for align, words in (({}, "initial: {intervention/data"), ({"initial": initial | {"pedl": 0}}, "names 'pedl'")):
        with pytest.raises(RobodataError, match=words):
            convert(raw, out.with_name("other"), settings | {"align": align, "strict": True})


@pytest.mark.parametrize("value", [0.5, "joint_states/position[gripper]"])
def test_an_initial_value_is_never_cut_to_fit_its_topic(raw, value):
    bag = ArmBag().add_state("/joint_states").add_commands("/arm/commands")
    bag.add_values("/gripper_command", [(2.5, 255)], "UInt8").write(raw)
    with pytest.raises(RobodataError, match="int64, which cannot hold"):
        convert(raw, settings={"align": {"initial": {"gripper_command/data": value}}})
    output = convert(raw, settings={"align": {"initial": {"gripper_command/data": 7}}}, fps=50)
    assert output["action"][:, 4].tolist() == [7] * 125 + [255] * 75


def test_an_arm_that_is_commanded_later_stays_where_it_is_until_then(raw):
    bag = ArmBag()
    for seed, side in enumerate(("left", "right")):
        bag.add_state(f"/{side}/joint_states", ARM, seed=seed)
        bag.add_commands(f"/{side}/joint_command", named=True, seed=seed, times=ticks(50, 4, 2 * seed))
    bag.write(raw)
    output = convert(raw, fps=50)
    assert np.array_equal(output["action"][:100, 4:], output[STATE][:100, 4:])
    assert np.array_equal(output["action"][100:, 4:], rows_of(output, 1)[100:, :4])


def shared_topic(commands, start=0.0, measured=GRASP):
    """The gripper has messages of its own on the arm's topic, and the state has it first."""
    bag = ArmBag().add_state("/joint_states", CHAIN[::-1], measured)
    bag.add_commands("/joint_command", named=True, times=ticks(50, 4, start))
    for time, width in commands:
        bag.add_joints("/joint_command", round(time * 1e9), ["gripper"], [width])
    return bag


@pytest.mark.parametrize(("start", "nth"), [(0, 1), (0.5, 2)])
def test_a_gripper_on_the_arms_topic_is_its_own_state_until_its_first_command(raw, out, start, nth):
    shared_topic(GRASP, start).write(raw)
    times = ticks(50, 4, start)[::nth]
    output = convert(raw, settings={"every_nth": nth}, fps=50)
    assert np.array_equal(output["action"][:, ::-1], np.c_[motion(times), opening(times, GRASP)])
    assert (output.result.warnings, robodata.verify(out, raw, workers=0).warnings) == ([], [])


@pytest.mark.parametrize("takes", [[(0.5, 1.5), (2, 3.8)], [(1, 3), (3.6, 3.98)]])
def test_so_it_is_in_the_takes_of_a_shift(raw, takes):
    edges = [(time, time == start) for start, stop in takes for time in (start, stop)]
    shared_topic(GRASP).add_values("/pedal", edges, "Bool").write(raw)
    times = np.concatenate([ticks(50, stop, start) for start, stop in takes])
    output = convert(raw, settings={"episodes": {"while": "pedal/data"}}, fps=50)
    assert np.array_equal(output["action"][:, ::-1], np.c_[motion(times), opening(times, GRASP)])


@pytest.mark.parametrize("name", ["a", "c"])
def test_it_is_so_throughout_a_bag_without_any(raw, out, name):
    shared_topic(GRASP).write(raw, "b")
    shared_topic([], measured=[]).write(raw, name)
    output = convert(raw, fps=50)
    expected = [rows_of(output, commands=[]), rows_of(output)][:: 1 if name == "a" else -1]
    assert np.array_equal(output["action"][:, ::-1], np.vstack(expected))
    assert (robodata.verify(out, raw, workers=0).warnings, convert(raw, fps=50).result.status) == ([], "skipped")


def test_a_gripper_that_is_first_commanded_in_an_append_widens_the_action_with_a_warning(raw):
    shared_topic([], measured=[]).write(raw, "a")
    convert(raw, fps=50)
    shared_topic(GRASP).write(raw, "b")
    output = convert(raw, fps=50)
    assert np.array_equal(output["action"][:, ::-1], np.vstack([rows_of(output, commands=[]), rows_of(output)]))
    assert "'action' had the shape [4], and now has [5]" in " ".join(output.result.warnings)


def test_in_another_unit_it_needs_an_initial_value(raw):
    shared_topic([(2.5, 1.0), (3.5, 0.0)], 0.5).write(raw)
    with pytest.raises(RobodataError, match=r"'gripper' in .* 2.00 s in.*initial: \{joint_command/position"):
        convert(raw)
    output = convert(raw, settings={"align": {"initial": {"joint_command/position": 0}}}, fps=50)
    assert output["action"][:, 0].tolist() == [0] * 100 + [1] * 50 + [0] * 25
    assert np.array_equal(output["action"][:, :0:-1], motion(ticks(50, 4, 0.5)))


def test_so_does_a_bag_without_any_among_bags_in_another_unit(raw):
    shared_topic([(0, 1.0), (2.5, 0.0)]).write(raw, "a")
    shared_topic([], measured=[]).write(raw, "b")
    assert "never names 'gripper'" in convert(raw, fps=50).result.rejected[0].reason
    output = convert(raw, settings={"align": {"initial": {"joint_command/position": 1}}}, fps=50)
    assert output["action"][:, 0].tolist() == [1] * 125 + [0] * 75 + [1] * 200


def arm(seed=0, scale=1.0, order=slice(None), action_scale=1.0):
    times = ticks(30, 3)
    return {
        "action": motion(times, seed=seed)[:, order] * scale * action_scale,
        "qpos": motion(times - 0.1, seed=seed) * scale,
    }


def test_arrays_in_another_order_are_matched_unless_a_slice_says_otherwise(raw, out):
    write_hdf5(raw / "a.h5", arrays := arm(order=[2, 0, 1, 3]))
    assert np.array_equal(convert(raw)["action"], arm()["action"])
    kept = convert(raw, out.with_name("kept"), {"features": {"action": {"from": "action[:]"}}})
    assert np.array_equal(kept["action"], arrays["action"])


def test_joined_arrays_follow_the_states_order(raw):
    arrays = arm()
    pieces = {"action/gripper": arrays["action"][:, 3:], "action/joints": arrays["action"][:, :3], "action": None}
    write_hdf5(raw / "a.h5", arrays | pieces)
    assert np.array_equal(convert(raw)["action"], arrays["action"])


def test_an_episode_in_degrees_among_radians(raw, out):
    for number in range(4):
        write_hdf5(raw / f"{number}.h5", arm(number, 57.3 if number == 2 else 1))
    (rejected,) = convert(raw).result.rejected
    assert (rejected.source, "0.0174533" in rejected.reason) == ("2.h5", True)
    assert (
        convert(raw, settings={"features": {name: {"unit": "rad"} for name in (STATE, "action")}}).result.episodes == 4
    )
    assert convert(raw, out).features["action"]["unit"] == "rad"


def test_an_action_in_degrees_beside_a_state_in_radians(raw):
    write_hdf5(raw / "a.h5", arm(action_scale=180 / np.pi))
    with pytest.raises(RobodataError, match="'action' is in degrees"):
        convert(raw)
    output = convert(raw, settings={"features": {"action": {"scale": np.pi / 180}}})
    assert np.allclose(output["action"], arm()["action"])


def test_one_of_two_arms_is_commanded_in_degrees(raw):
    times, factors = ticks(30, 3), np.repeat([1, 180 / np.pi], 6)
    write_hdf5(raw / "a.h5", {"action": motion(times, 12) * factors, "qpos": motion(times - 0.1, 12)})
    with pytest.raises(RobodataError, match="'action' is in degrees"):
        convert(raw)
    output = convert(raw, settings={"features": {"action": {"scale": (1 / factors).tolist()}}})
    assert np.allclose(output["action"], motion(times, 12))
