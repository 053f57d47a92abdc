import json
import shutil

import pyarrow.parquet as pq
import pytest

import robodata_pipelines as robodata
from robodata_pipelines.operations.report import _Episode, grouped
from tests.support.reading import command, merge
from tests.support.recordings import buffer_arrays, write_hdf5
from tests.support.v2 import write_v2


@pytest.fixture
def merged(tmp_path):
    notes = [("a", "Pick.", {"operator": "Ann"}), ("a", "Push.", {"operator": "ann"}), ("b", "Pick.", {})]
    for number, (member, task, more) in enumerate(notes):
        write_hdf5(
            tmp_path / f"{member}/{number}.h5", buffer_arrays([(number, 3 + number)]), {"/": {"task": task} | more}
        )
    return merge([tmp_path / "a", tmp_path / "b"], tmp_path / "merged").root


def group(episodes, frames, **values):
    return values | {"episodes": episodes, "frames": frames, "seconds": frames / 30}


def test_by_task_member_and_attribute(merged, tmp_path):
    robodata.export(merged, tmp_path / "v2", workers=0)
    shutil.copytree(merged, tmp_path / "bare", ignore=shutil.ignore_patterns("robodata*", "videos"))
    for name in ("merged", "v2"):
        assert robodata.report(tmp_path / name, "operator").groups == [
            group(2, 7, operator="Ann"),
            group(1, 5, operator=None),
        ]
    for name in ("merged", "v2", "bare"):
        assert robodata.report(tmp_path / name).groups == [group(2, 8, task="Pick."), group(1, 4, task="Push.")]
    printed = json.loads(command("report", merged, "--by", "member", "--by", "task", "--json").stdout)
    assert printed["groups"] == [
        group(1, 3, member="a", task="Pick."),
        group(1, 4, member="a", task="Push."),
        group(1, 5, member="b", task="Pick."),
    ]
    assert (printed["status"], printed["episodes"], printed["frames"], printed["seconds"]) == ("computed", 3, 12, 0.4)
    lines = command("report", merged, "--by", "operator").stdout.splitlines()
    assert [line.split() for line in lines[2::2]] == [
        ["operator", "episodes", "frames", "hours"],
        ["(none)", "1", "5", "0.000"],
    ]
    failed = command("report", merged, "--by", "operater")
    assert (failed.returncode, "operator" in failed.stderr) == (1, True)


def test_tasks_that_another_tool_has_renamed(merged):
    table = pq.read_table(file := merged / "meta/tasks.parquet")
    place = 1 - table.column_names.index("task_index")
    pq.write_table(table.set_column(place, table.field(place), [["Lift.", "Shove."]]), file)
    assert robodata.report(merged).groups == [group(2, 8, task="Lift."), group(1, 4, task="Shove.")]


def test_another_writers_dataset(tmp_path):
    write_v2(tmp_path / "partner", {0: (6, 12), 1: (7, 9)})
    assert robodata.report(tmp_path / "partner").groups == [group(2, 21, task="Pick.")]
    with pytest.raises(robodata.RobodataError, match=r"info\.json"):
        robodata.report(tmp_path)


def test_an_episode_counts_once_for_each_of_its_tasks():
    episodes = [_Episode((("a", 2), ("b", 3), ("a", 4)), "", {"frames": 1})]
    assert grouped(episodes, 30, ["task"]) == [group(1, 6, task="a"), group(1, 3, task="b")]
    assert grouped(episodes, 30, ["frames"]) == [group(1, 9, **{"attribute.frames": 1})]


def test_in_a_bucket(raw, bucket):
    write_hdf5(raw / "0.h5", buffer_arrays([(0, 4)]))
    robodata.convert(raw, f"{bucket}/out", fps=30, task="Pick.", workers=0)
    assert robodata.report(f"{bucket}/out").groups == [group(1, 4, task="Pick.")]
