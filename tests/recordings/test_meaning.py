"""What the keys mean: only what the robot knew is an observation, and every key is accounted for."""

import numpy as np
import pytest

from robodata_pipelines import RobodataError, inspect
from tests.support.reading import convert
from tests.support.recordings import WRIST, add_aloha, aloha, aloha_arrays, paint, vectors, write_hdf5


@pytest.mark.parametrize(
    "copy", [lambda a: a, lambda a: a.astype(np.float64)[:, ::-1], lambda a: a[:, :2], lambda a: np.hstack([a, a * 3])]
)
def test_an_observation_that_equals_the_action_is_reported_every_time(raw, copy):
    add_aloha(raw, 0, **{"obs/thing": copy(vectors(0, 6)), "obs/before": np.roll(vectors(0, 6), 1, axis=0)})
    for _ in range(2):
        (echo,) = (text for text in convert(raw).result.warnings if "equals the action" in text)
        assert echo.startswith("episode_0.hdf5: 'observation.thing' equals")


def test_a_layout_that_fixes_its_joints_names_them(raw, tmp_path):
    add_aloha(raw, 0, action=vectors(0, 6, 14), **{"observations/qpos": vectors(0, 6, 14, 1)})
    features = convert(raw).features
    names = features["action"]["names"]
    assert ([n for n, name in enumerate(names) if "gripper" in name], names[7]) == ([6, 13], "right_waist")
    assert (features["observation.state"]["names"], features["observation.qvel"]["names"]) == (names, None)
    arms = {f"joint_action/{side}_arm": vectors(0, 5, 7) for side in ("left", "right")}
    twin = convert(
        write_hdf5(tmp_path / "twin.h5", arms | {"joint_action/vector": vectors(0, 5, 16)}), tmp_path / "twin"
    )
    assert twin.features["observation.state"]["names"][7::8] == ["left_gripper", "right_gripper"]


def test_inspect_says_where_each_task_came_from(raw):
    for number, attrs in enumerate(({"prompt": "v2"}, {"language": "en"}, {}, {})):
        write_hdf5(raw / f"{number}.h5", aloha_arrays(number, 3), {"/": attrs})
    (raw / "2.json").write_text('{"Instruction": "Lift."}')
    inspected = inspect(raw, {"tasks": {"3": "Given."}}, workers=0)
    assert [(episode.task, episode.task_from) for episode in inspected.episodes] == [
        ("v2", "'prompt' in the file"),
        ("raw", "the dataset's name"),
        ("Lift.", "'instruction' in 2.json"),
        ("Given.", "the settings"),
    ]
    assert "'language' holds 'en', which is no instruction and so not the task." in inspected.notices


def test_every_calibration_is_accounted_for(raw):
    aloha(raw)
    extras = {
        "calib/K": np.eye(3),
        "cam_extrinsics": np.ones((1, 4, 4)),
        "depth_scale": 0.001,
        "empty": np.ones((0, 3)),
    }
    add_aloha(raw, 3, **extras)
    reasons = {account.key: account.reason for account in inspect(raw, workers=0).keys}
    remarks = convert(raw).remarks
    assert all(reasons[key] and f"'{key}'" in remarks for key in extras)


@pytest.mark.parametrize(
    ("clock", "warned"), [(0.01, "100 Hz"), (100_000_000, "10 Hz"), (33.3, ""), (1 / 29.97, ""), (1, "")]
)
def test_a_clock_at_another_rate(raw, clock, warned):
    add_aloha(raw, 0, timestamp=np.arange(6) * clock)
    warnings = [text for text in convert(raw).result.warnings if "clock" in text]
    assert [warned in text and "30 fps" in text for text in warnings] == [True] * bool(warned)


def test_only_failures_are_marked(raw):
    for number, attrs in enumerate(({}, {"success": False}, {}, {"failure": True})):
        write_hdf5(raw / f"{number}.h5", aloha_arrays(number, 3), {"/": attrs})
    output = convert(raw, settings={"only_successful": True})
    assert (output.holds([(0, 3), (2, 3)]), "0.h5, 2.h5: Only failures" in output.remarks) == (True, True)


def test_a_black_camera_is_named(raw):
    add_aloha(raw, 0, **{"observations/images/wrist": np.zeros((6, 32, 48, 3), np.uint8)})
    assert [text for text in convert(raw).result.warnings if "black" in text] == [
        f"episode_0.hdf5: '{WRIST}' is black in every sampled frame. Check it, or `drop` it."
    ]


@pytest.mark.parametrize(("rows", "advised"), [((30, 50, 100), False), ((100, 100, 80), False), ((50, 50, 48), True)])
def test_a_tolerance_is_advised_only_for_a_few_rows(raw, rows, advised):
    write_hdf5(raw / "a.h5", {"action": vectors(0, rows[0]), "qpos": vectors(0, rows[1]), "top": paint(range(rows[2]))})
    with pytest.raises(RobodataError, match="unequal lengths") as error:
        convert(raw)
    assert ("length_tolerance" in str(error.value)) == advised
