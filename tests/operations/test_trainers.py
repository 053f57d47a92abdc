"""What the loaders of openpi and GR00T need of an export. Each test holds one thing that running them has shown."""

import json
import re
import shutil
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from robodata_pipelines import RobodataError, stats, verify
from robodata_pipelines.steps.joint_groups import Joints, groups_of
from robodata_pipelines.writers.v2 import V2Writer
from tests.operations.test_export import exported, meta
from tests.support.columns import add_column, declare
from tests.support.lerobots import V2
from tests.support.reading import command, convert, merge
from tests.support.recordings import THREE, TOP, add_aloha, aloha, vectors, write_hdf5
from tests.support.servers import PROJECT
from tests.support.v2 import table_of, video_of, write_v2

ACTIONS = np.concatenate([vectors(*episode) for episode in THREE]).astype(float)
RELATIVE = {"stats": {"relative_actions": 4}}


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old"


def lines(root, name="episodes"):
    return [json.loads(line) for line in (root / f"meta/{name}.jsonl").read_text().splitlines()]


def is_absolute(root):
    stored = meta(root, "stats.json")["action"]
    wanted = {key: getattr(ACTIONS, key)(axis=0) for key in ("min", "max", "mean", "std")}
    wanted |= {"q01": np.quantile(ACTIONS, 0.01, axis=0), "q99": np.quantile(ACTIONS, 0.99, axis=0)}
    return all(np.allclose(stored[key], wanted[key]) for key in wanted)


def test_statistics_are_absolute_whoever_asks_for_relative_ones(raw, out, old, tmp_path):
    stats(convert(aloha(raw)).root, relative_actions=4, workers=0)
    assert ("absolute actions" in " ".join(exported(out, old).notices), is_absolute(old)) == (True, True)
    exported(merge([out], tmp_path / "merged").root, tmp_path / "asked", RELATIVE)
    assert is_absolute(tmp_path / "asked")
    done = command("stats", old, "--relative-actions", 4, "--workers", 0)
    assert (done.returncode, "absolute actions" in done.stderr, is_absolute(old)) == (1, True, True)
    assert (verify(old, out, workers=0).warnings, exported(out, old).status) == ([], "skipped")


def test_a_labs_export_is_absolute(lab):
    aloha(lab.raw / "arm")
    lab.configure(defaults={"fps": 30}, merges={"all": {"from": ["arm"], "export": "v2.1"} | RELATIVE})
    assert command("build", cwd=lab.folder).returncode == 0
    assert [is_absolute(lab.folder / f"data/{kind}/all") for kind in ("merged", "exported")] == [False, True]


def test_relative_statistics_of_an_earlier_export_are_a_fault_and_are_corrected(raw, out, old, monkeypatch):
    convert(aloha(raw), settings=RELATIVE)
    with monkeypatch.context() as earlier:
        earlier.setattr("robodata_pipelines.writers.v2._with_absolute_actions", lambda listed: listed)
        earlier.setattr(V2Writer, "declare_stats", lambda _, values: values)
        exported(out, old)
    with pytest.raises(RobodataError, match=r"'action' disagree with the data\. `robodata export"):
        verify(old, workers=0)
    assert (exported(out, old).status, is_absolute(old)) == ("written", True)


def test_every_statistic_has_a_value_for_each_joint_also_in_an_export_of_the_last_release(tmp_path):
    lab = shutil.copytree(PROJECT / "tests/stored/format-2", tmp_path / "lab")
    old = lab / "exported"
    assert "count" in meta(old, "stats.json")["action"]
    assert "GR00T N1.5" in " ".join(exported(lab / "merged", old).warnings)
    for name in ("action", "observation.state"):
        assert {np.shape(values) for values in meta(old, "stats.json")[name].values()} == {(4,)}
    counts = [line["stats"]["action"]["count"] for line in lines(old, "episodes_stats")]
    assert counts == [[pq.read_metadata(table_of(old, index)).num_rows] for index in range(5)]
    assert (exported(lab / "merged", old).status, verify(old, workers=0).warnings) == ("skipped", [])
    assert convert(old, tmp_path / "back").stats["action"]["count"] == [31]


def test_verify_accepts_the_statistics_that_groot_leaves(raw, out, old):
    exported(convert(aloha(raw)).root, old)
    floats = {name: meta(old, "stats.json")[name] for name in ("action", "observation.state")}
    (old / "meta/stats.json").write_text(json.dumps(floats | {"__fingerprints__": {"action": "sha256:0"}}))
    assert verify(old, workers=0).warnings == []


@pytest.mark.parametrize("fps", [30, 50, "30000/1001"])
def test_the_frame_that_shows_at_a_rows_time_is_its_own(raw, out, old, fps):
    add_aloha(raw, 0, 40)
    exported(convert(raw, fps=fps).root, old)
    with av.open(str(video_of(old, 0))) as video:
        starts = [frame.time for frame in video.decode(video=0)]
    times = pq.read_table(table_of(old, 0))["timestamp"].to_numpy().astype(float)
    assert (np.searchsorted(starts, times, side="right") - 1).tolist() == list(range(40))
    assert np.allclose(times, np.arange(40) / float(Fraction(fps)), rtol=0, atol=1e-6)


def test_a_camera_declares_its_rate_and_channels_and_has_no_dot_in_its_name(raw, old):
    camera = "observation.images.top.rgb"
    result = exported(write_v2(raw, {0: (0, 4)}), old, {"rename": {TOP: camera}})
    declared = meta(old, "info.json")["features"][camera]
    assert (declared["info"]["video.fps"], declared["info"]["video.channels"]) == (30, 3)
    assert [declared["shape"][declared["names"].index(axis)] for axis in ("height", "width")] == [32, 48]
    assert result.modality["video"] == {"top_rgb": {"original_key": camera}}


def test_an_action_of_whole_numbers_becomes_floats(raw, out, old):
    actions = np.arange(12).reshape(6, 2)
    write_hdf5(raw / "a.h5", {"action": actions, "state": vectors(0, 6)})
    assert convert(raw, settings={"features": {"action": {"dtype": "int32"}}}).features["action"]["dtype"] == "int32"
    assert exported(out, old).features["action"]["dtype"] == "float32"
    found = np.stack(pd.read_parquet(table_of(old, 0))["action"])
    assert (found.dtype, found.tolist(), verify(old, out, workers=0).warnings) == ("float32", actions.tolist(), [])


def test_a_given_task_reaches_groot_and_no_entry_outlives_its_feature(raw, old):
    write_v2(raw, {0: (0, 4)}, annotated=True)
    groups = {"arm": {"start": 0, "end": 4}, "force": {"start": 0, "end": 1, "original_key": "observation.force"}}
    annotations = {"human.action.task_description": {"original_key": "annotation.task"}, "validity": {}}
    (raw / "meta/modality.json").write_text(json.dumps({"state": groups, "annotation": annotations}))
    modality = exported(raw, old, {"task": "Wave."}).modality
    table, texts = pq.read_table(table_of(old, 0)), [line["task"] for line in lines(old, "tasks")]
    found = {key: texts[table[entry["original_key"]][0].as_py()] for key, entry in modality["annotation"].items()}
    assert found == {"human.action.task_description": "Wave.", "human.task_description": "Wave."}
    assert list(modality["state"]) == ["arm"]


def with_language(root):
    """The episodes have 6, 7 and 5 frames."""

    def note(style, content, frame):
        return {"role": "assistant", "content": content, "style": style, "timestamp": float(np.float32(frame / 30))}

    first = [note("subtask", "lift", 3), note("plan", "Do it.", 0), note("subtask", "reach", 0)]
    second = [note("subtask", "wave", 1.5), note("subtask", "too late", 9)]
    add_column(root, "language_persistent", pa.array([first] * 6 + [second] * 7 + [[]] * 5), dtype="language")
    add_column(root, "language_events", pa.array([[{"content": "Stop."}]] + [[]] * 17), dtype="language")
    add_column(root, "words", pa.array([["a", "b"]] * 18), dtype="string", shape=[2])
    add_column(root, "blob", pa.array([b"\0"] * 18), dtype="binary")
    add_column(root, "note", pa.array(["fine"] * 18), dtype="string")
    return root


def spans(root):
    return [[(span["start"], span["end"], span["text"]) for span in line["sub_tasks"]] for line in lines(root)]


def test_language_columns_become_subtasks_which_survive_a_round_trip(foreign, old, tmp_path):
    result = exported(with_language(foreign), old)
    left_out = {"language_persistent", "language_events", "words", "blob"}
    assert not left_out & {*meta(old, "info.json")["features"], *pq.read_schema(table_of(old, 0)).names}
    assert all(name in " ".join(result.notices) for name in left_out)
    assert spans(old) == [[(0, 3, "reach"), (3, 6, "lift")], [(2, 7, "wave")], []]
    assert (exported(foreign, old).status, verify(old, foreign, workers=0).episodes) == ("skipped", 3)
    exported(convert(old, tmp_path / "back").root, tmp_path / "again")
    assert spans(tmp_path / "again") == spans(old)


def test_lerobot_0_3_3_reads_the_export_of_a_dataset_with_language(foreign, old, lerobots):
    found = lerobots(V2).read(exported(with_language(foreign), old).path)
    assert (found["note"].tolist(), found["action"].tolist()) == (["fine"] * 18, ACTIONS.tolist())


def test_subtask_numbers_become_subtasks_of_the_rows_that_stay(foreign, old):
    add_column(
        foreign, "subtask_index", pa.array([0, 0, 1, 1, 1, 0] + [-1, -1, 1, 1, 1, 1, 1] + [-1] * 5), dtype="int64"
    )
    for texts in (["reach", "lift"], ["reach", "raise"]):
        pd.DataFrame({"subtask_index": [0, 1]}, index=texts).to_parquet(foreign / "meta/subtasks.parquet")
        exported(foreign, old, {"every_nth": 2})
        assert spans(old) == [[(0, 1, "reach"), (1, 3, texts[1])], [(1, 4, texts[1])], []]


def long_dataset(raw, fps, seconds):
    rows = np.zeros((round(seconds * fps), 2), np.float32)
    write_hdf5(raw / "long.h5", {"action": rows, "state": rows})
    return convert(raw, fps=fps).root


@pytest.mark.parametrize(("fps", "seconds"), [(15, 1030), (30, 1030), (50, 1030), (10, 2060)])
def test_an_episode_is_refused_from_the_frame_on_at_which_lerobot_0_3_3_fails(
    raw, old, lerobots, monkeypatch, fps, seconds
):
    source = long_dataset(raw, fps, seconds)
    with pytest.raises(RobodataError, match=r"episode 0: .*`episode_length: \d+`") as refusal:
        exported(source, old)
    most = int(re.search(r"episode_length: (\d+)", str(refusal.value))[1])
    assert not old.exists()
    exported(source, old, {"episode_length": most})
    assert lerobots(V2).read(old, [0])["frames"] == seconds * fps
    monkeypatch.setattr("robodata_pipelines.writers.v2._refuse_long_episodes", lambda _: None)
    exported(source, old, {"episode_length": most + 1})
    with pytest.raises(AssertionError, match="violate the tolerance"):
        lerobots(V2).read(old, [0])
    with pytest.raises(RobodataError, match="episode_length"):
        verify(old, workers=0)


def test_nan_in_an_action_is_refused_until_it_is_left_out(raw, out, old):
    spoiled = vectors(3, 6)
    spoiled[2, 3] = np.nan
    add_aloha(aloha(raw), 3, action=spoiled)
    with pytest.raises(RobodataError, match=r"'action' has NaN or infinite values in episode 3\. .*`exclude`"):
        exported(convert(raw).root, old)
    assert (old.exists(), exported(out, old, {"exclude": [3]}).episodes, is_absolute(old)) == (False, 3, True)
    assert exported(out, old, {"features": {"action": {"from": "action[0:3]"}}}).episodes == 4


def test_a_long_episode_at_a_rate_that_float32_holds_is_exported(raw, old):
    assert exported(long_dataset(raw, 8, 2100), old).frames == 16800


@pytest.mark.parametrize("writer", ["pandas", "pandas with numbers as the index", "arrow"])
def test_tasks_in_a_column_fail_verify_and_are_mended_by_convert(foreign, tmp_path, writer):
    file = foreign / "meta/tasks.parquet"
    tasks = pd.DataFrame({"task_index": [0, 1], "task": ["First.", "Second."]})
    if writer == "arrow":
        pq.write_table(pa.table(tasks.to_dict("list")), file)
    else:
        tasks.to_parquet(file, index=writer != "pandas")
    assert pd.read_parquet(file).iloc[1].name == 1
    with pytest.raises(RobodataError, match="lerobot gives every task as a number"):
        verify(foreign, workers=0)
    mended = convert(foreign, tmp_path / "mended")
    found = pd.read_parquet(mended.root / "meta/tasks.parquet").index[mended["task_index"]]
    assert (found.tolist(), verify(mended.root, workers=0).warnings) == (
        ["First."] * 6 + ["Second."] * 7 + ["First."] * 5,
        [],
    )


def test_a_dataset_without_statistics_fails_verify(foreign):
    (foreign / "meta/stats.json").unlink()
    with pytest.raises(RobodataError, match="training needs it"):
        verify(foreign, workers=0)


ARMS = "left_waist left_elbow left_gripper right_waist right_elbow right_gripper"
BY_ARM = {"left_arm": (0, 2), "left_gripper": (2, 3), "right_arm": (3, 5), "right_gripper": (5, 6)}
COMMANDS = "left_joint_command_0 left_joint_command_1 left_{0} right_joint_command_0 right_joint_command_1 right_{0}"
ONE_ARM = {"arm": (0, 2), "gripper": (2, 3)}


@pytest.mark.parametrize(
    ("state", "action", "of_state", "of_action"),
    [
        (ARMS, ARMS, BY_ARM, BY_ARM),
        (ARMS, COMMANDS.format("gripper_command_0"), BY_ARM, BY_ARM),
        (ARMS, COMMANDS.format("gripper_command"), BY_ARM, BY_ARM),
        (ARMS, COMMANDS.format("joint_command_2"), BY_ARM, BY_ARM),
        (ARMS, 6, BY_ARM, BY_ARM),
        (6, ARMS, BY_ARM, BY_ARM),
        (f"{ARMS} base_x", COMMANDS.format("gripper_command_0"), BY_ARM | {"base": (6, 7)}, BY_ARM),
        (
            "left_waist left_elbow left_finger_a left_finger_b",
            "left_joint_command_0 left_joint_command_1 left_gripper_command_0",
            {"left_arm": (0, 2), "left_gripper": (2, 4)},
            {"left_arm": (0, 2), "left_gripper_command": (2, 3)},
        ),
        ("a.pos b.pos a.vel b.vel", "a.pos b.pos", {"arm": (0, 2), "arm_2": (2, 4)}, {"arm": (0, 2)}),
        ("x y a b gripper", "a b gripper", {"arm_0": (0, 2), "arm": (2, 4), "gripper": (4, 5)}, ONE_ARM),
        ("a b gripper", "eef_0 eef_1 grip_0", ONE_ARM, {"eef": (0, 2), "grip": (2, 3)}),
        ("joint_0 joint_1 joint_2 joint_3", "x y z gripper", {"arm": (0, 4)}, {"arm": (0, 3), "gripper": (3, 4)}),
        ("a b gripper", 2, ONE_ARM, {"action": (0, 2)}),
        (3, 3, {"state": (0, 3)}, {"action": (0, 3)}),
    ],
)
def test_joints_that_correspond_have_one_group(state, action, of_state, of_action):
    def joints(key, names):
        return Joints(key, (), names) if isinstance(names, int) else Joints(key, (*names.split(),), len(names.split()))

    found = groups_of({"state": joints("state", state), "action": joints("action", action)}, {})
    assert found == {"state": of_state, "action": of_action}


def test_groups_that_are_given_for_one_side_hold_for_the_same_joints_of_the_other(foreign, old):
    for name in ("action", "observation.state"):
        declare(foreign, name, names=["a", "b", "c", "gripper"])
    modality = exported(foreign, old, {"modality": {"action": {"x": [0, 1], "y": [1, 4]}}}).modality
    assert modality["state"] == modality["action"] == {"x": {"start": 0, "end": 1}, "y": {"start": 1, "end": 4}}


def test_joints_in_another_order_are_not_paired(foreign, old):
    declare(foreign, "action", names=["waist", "shoulder", "elbow", "gripper"])
    declare(foreign, "observation.state", names=["elbow", "shoulder", "waist", "gripper"])
    result = exported(foreign, old)
    assert [list(result.modality[key]) for key in ("state", "action")] == [["arm_state", "gripper"], ["arm", "gripper"]]
    assert "another order" in " ".join(result.warnings)


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (PROJECT / f"docs/{page}.md").read_text(), re.DOTALL)[1]


def test_the_documented_rotation_is_the_rows_that_groot_reads(raw, old):
    quarter_turn_about_z = np.tile(np.array([1, 2, 3, 0, 0, 0.5**0.5, 0.5**0.5], np.float32), (4, 1))
    write_hdf5(raw / "a.h5", {"action": quarter_turn_about_z, "state": quarter_turn_about_z})
    exported(convert(raw).root, old, yaml.safe_load(example("groot", "yaml")))
    for name in ("action", "observation.state"):
        assert np.allclose(pq.read_table(table_of(old, 0))[name][0].as_py(), [1, 2, 3, 0, -1, 0, 1, 0, 0], atol=1e-6)


def test_the_pages_say_what_would_otherwise_train_wrongly_in_silence():
    lerobot, openpi = ((PROJECT / f"docs/{page}.md").read_text() for page in ("lerobot", "openpi"))
    assert re.search(r"--policy.type=pi05[^`]*--policy.pretrained_path=", lerobot)
    assert [
        word for word in ("assets=", "make_bool_mask", "adapt_to_pi", '"prompt": "prompt"') if word not in openpi
    ] == []
