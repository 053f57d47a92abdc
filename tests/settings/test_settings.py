"""The mapping settings, and the files that hold them."""

import numpy as np
import pytest

from robodata_pipelines import RobodataError, inspect
from tests.support.reading import command, convert
from tests.support.recordings import TOP, WRIST, add_aloha, aloha, aloha_arrays, ids, paint, vectors, write_hdf5


def test_rename_drop_slice_concatenate_cast_and_name(raw):
    add_aloha(raw, 0, gripper=np.arange(6))
    state = {
        "from": ["observations/qpos[1:3]", "observations/qvel[-1]", "gripper"],
        "dtype": "float32",
        "names": list("abcd"),
    }
    output = convert(
        raw,
        settings={
            "rename": {
                "observations/qvel": "observation.velocity",
                "observations/images/top": "observation.images.high",
            },
            "drop": ["observations/images/w*", "gripper"],
            "features": {"observation.state": state, "action": {"dtype": "float64"}},
            "robot_type": "aloha",
        },
    )
    source = aloha_arrays(0, 6)
    expected = np.column_stack([source["observations/qpos"][:, 1:3], source["observations/qvel"][:, -1], np.arange(6)])
    assert np.array_equal(output["observation.state"], expected)
    assert output.features["observation.state"] == {"dtype": "float32", "shape": [4], "names": list("abcd")}
    assert np.array_equal(output["observation.velocity"], source["observations/qvel"])
    assert np.array_equal(output["observation.qpos"], source["observations/qpos"])
    assert (output.features["action"]["dtype"], output.info["robot_type"]) == ("float64", "aloha")
    assert output.holds([(0, 6)], "observation.images.high")
    assert not {WRIST, "observation.gripper"} & set(output.features)


def test_a_cast_never_changes_a_value_silently(raw):
    with pytest.raises(RobodataError, match="which int8 cannot"):
        convert(aloha(raw), settings={"features": {"action": {"dtype": "int8"}}})


def test_kinds_and_camera_options(raw):
    rng = np.random.default_rng(0)
    pictures, ranges = rng.integers(0, 256, (6, 20, 30, 3), np.uint8), rng.random((6, 20, 30), np.float32)
    add_aloha(raw, 0, lidar=ranges, **{"observations/images/wrist": pictures, "touch": pictures})
    cameras = {"wrist": {"storage": "image", "flip": "both", "color_order": "bgr"}, "top": {"resize": [16, 24]}}
    output = convert(raw, settings={"kinds": {"lidar": "depth", "touch": "numeric"}, "cameras": cameras})
    assert np.array_equal(output[WRIST], pictures[:, ::-1, ::-1, ::-1])
    assert np.array_equal(output["observation.touch"], pictures)
    assert np.array_equal(output["observation.depth.lidar"], ranges)
    assert output[TOP].shape == (6, 16, 24, 3)
    assert output.holds([(0, 6)])


def test_quality(raw, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (6, 32, 48, 1), np.uint8).repeat(3, 3)
    add_aloha(raw, 0, **{"observations/images/top": noise, "observations/images/wrist": noise})
    output = convert(raw, settings={"quality": 40, "cameras": {"top": {"quality": 5}}})
    assert np.abs(output[TOP] - noise.astype(int)).mean() < 3 < np.abs(output[WRIST] - noise.astype(int)).mean()


def test_every_nth_step_with_the_next_state_as_action(raw):
    add_aloha(raw, 0, 10)
    output = convert(raw, settings={"every_nth": 3, "action_from_next_state": True})
    assert (output.info["fps"], output.numbers()) == (10, [0, 3, 6])
    assert output["action"][:, 0].tolist() == [3, 6, 9]
    assert np.array_equal(output["extra.action"], vectors(0, 10)[:9:3])


def test_length_tolerance(raw):
    add_aloha(raw, 0, 10, **{"observations/images/top": paint(ids(0, 8))})
    add_aloha(raw, 1, 10, **{"observations/images/top": paint(ids(1, 7))})
    output = convert(raw, settings={"length_tolerance": 2})
    assert output.holds([(0, 8)])
    assert "length_tolerance: 3" in output.result.rejected[0].reason


def test_tasks_and_exclude(raw):
    aloha(raw, (2, 2, 2, 2))
    output = convert(raw, settings={"task": "Pick.", "tasks": {"episode_2": "Place."}, "exclude": [1, "*_3.hdf5"]})
    assert output.holds([(0, 2), (2, 2)])
    assert output.tasks == ["Pick.", "Pick.", "Place.", "Place."]


def test_a_task_stored_with_every_step(raw):
    add_aloha(raw, 0, 4, language_instruction=np.array([b"reach", b"reach", b"grasp", b"reach"]))
    assert convert(raw).tasks == ["reach", "reach", "grasp", "reach"]


def test_a_trial_is_reused(raw):
    assert convert(aloha(raw), limit=2).holds([(0, 6), (1, 7)])
    output = convert(raw)
    assert (output.result.converted, output.result.reused) == (1, 2)
    assert convert(raw, limit=1).lengths == [6, 7, 5]


@pytest.mark.slow
def test_which_rate_wins(raw, tmp_path):
    write_hdf5(raw / "arm/a.h5", aloha_arrays(0, 3), {"/": {"fps": 50}})

    def seen(text, *flags):
        (tmp_path / "robodata.yaml").write_text(f"raw: raw\n{text}")
        (inspection,) = command("inspect", "raw/arm", "--json", *flags, cwd=tmp_path).objects
        return inspection["fps"], any("50 fps" in warning for warning in inspection["warnings"])

    assert seen("defaults: {fps: 30, drop: [not_here]}") == (50, False)
    assert seen("datasets: {arm: {fps: 25}}") == (25, True)
    (raw / "arm/dataset.yaml").write_text("fps: 20")
    assert seen("datasets: {arm: {fps: 25}}") == (20, True)
    assert seen("", "--fps", "15") == (15, True)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbffps: 29.97\r\ntask: no\r\n",
        b'fps: "29.97"\t\ntask: no\ndrop:\ncameras:\n',
        b"---\nfps: 29,97  # measured\ntask: 'no'",
        "fps:\u00a029.97 Hz\ntask: no".encode("utf-16"),
    ],
)
def test_files_as_people_type_them(raw, content):
    (aloha(raw) / "dataset.yaml").write_bytes(content)
    inspection = inspect(raw, workers=0)
    assert (inspection.fps, inspection.episodes[0].task) == (29.97, "no")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"task: a\nfsp: 30", r"line 2: fsp: unknown key. Did you mean 'fps'"),
        (b"crop:\n  resize: [4, 4]", r"line 2: crop.resize: unknown key. Did you mean 'resize_size'"),
        (b"crop:\n  resize_size: [4, 0]", r"line 2: crop.resize_size: .*greater than 0"),
        (b"\nfps: fast", r"line 2: fps: 'fast' is not a frame rate"),
        (b"fps: 0", r"line 1: fps: .*above 0"),
        (b"fps: 1,000", r"line 1: fps: .*not a frame rate"),
        (b"{fps: 29,97}", r"line 1: 97: .*comma in quotes"),
        (b"fps: 30\nfps: 50", r"line 2: 'fps' is given twice"),
        (b"fps: 30\ntask: Step 1: pick", r"line 2: .*in quotes"),
        (b"crop:\n\ttask: a", r"line 2: .*tabs"),
        (b"fps:30", r"line 1: .*space after each colon"),
        (b"fps: 30\ntask: caf\xe9", r"line 2: .*UTF-8"),
        (b"drop: &a [*a]", r"refer to themselves"),
        (b"drop: [observations/qvell]", r"`drop` names .*Did you mean 'observations/qvel'"),
        (b"cameras: {tpo: {flip: both}}", r"`cameras` names 'tpo'.*observations/images/top"),
        (b"features: {x: {from: 'action[2:9]'}}", r"outside its 4 values"),
        (b"rename: {action: observation.state, observations/qpos: observation.state}", r"would become"),
        (b"only_successful: true", r"do not say which succeeded"),
    ],
)
def test_a_mistake_is_named(raw, content, message):
    (aloha(raw) / "dataset.yaml").write_bytes(content)
    with pytest.raises(RobodataError, match=message):
        inspect(raw, workers=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"trim": "maybe"}, "trim: expected true, false or `key: value` pairs, not 'maybe'."),
        ({"where": {"operator": []}}, "where.operator: [] has too few values."),
        ({"cameras": {"top": {"resize": [8, 8, 3]}}}, "[8, 8, 3] has too many values. A size is [height, width]"),
    ],
)
def test_a_value_of_the_wrong_form_is_explained_in_plain_words(raw, settings, words):
    with pytest.raises(RobodataError) as raised:
        convert(raw, settings=settings)
    assert words in str(raised.value)
