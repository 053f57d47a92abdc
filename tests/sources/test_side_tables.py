"""What a dataset holds beside its numbers and pictures keeps its meaning."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.operations.test_merge import built, fives
from tests.support.columns import add_column, add_labels, labels_in
from tests.support.lerobots import NEW, OLD
from tests.support.reading import convert, crop, merge
from tests.support.recordings import TOP
from tests.support.v2 import table_of, write_v2

KEEP = {"keep_missing": True}
TABLES = [
    ("subtask_index", "meta/subtasks.parquet"),
    ("task_index_high_level", "meta/tasks_high_level.parquet"),
    ("skill_id", "meta/skills.parquet"),
]


def labelled(folder, numbers, labels, table, *where):
    for place in (folder, folder.with_name(f"raw_{folder.name}")):
        shutil.rmtree(place, ignore_errors=True)
    return add_labels(built(folder, numbers), labels, table, *where)


@pytest.mark.parametrize("where", TABLES)
def test_a_merge_unites_the_tables_and_numbers_stay(tmp_path, out, where):
    first, second = (
        labelled(tmp_path / "a", [0], "rrggl", "rgl", *where),
        labelled(tmp_path / "b", [1], "ppgrr", "pgr", *where),
    )
    before = merge([first, second], out, KEEP)[where[0]].tolist()
    assert (labels_in(out, *where), robodata.verify(out, tmp_path, workers=0).warnings) == ("rrgglppgrr", [])
    assert merge([second, first], out, KEEP).result.status == "skipped"
    labelled(second, [1, 2], "ppgrrwwwpp", "wrgp", *where)
    output = merge([second], out, KEEP)
    assert (labels_in(out, *where), output[where[0]].tolist()[:10]) == ("rrgglppgrrwwwpp", before)


def test_subtasks_survive_convert_crop_and_export_and_lerobot_reads_them(tmp_path, out, lerobots):
    merge([labelled(tmp_path / "a", [0], "rrggl", "rgl"), labelled(tmp_path / "b", [1], "ppgrr", "pgr")], out)
    assert lerobots(OLD).read(out)["subtask"] == list("rrgglppgrr")
    part = convert(crop(out).root, tmp_path / "part", {"exclude": [0]})
    robodata.export(part.root, tmp_path / "old", workers=0)
    back = convert(tmp_path / "old", tmp_path / "back").root
    assert [labels_in(root) for root in (part.root, tmp_path / "old", back)] == ["ppgrr"] * 3
    assert "subtasks" not in part.remarks


@pytest.mark.parametrize("settings", [{}, KEEP, {"rename": {"subtask_index": "extra.subtask_index"}}])
def test_the_export_of_a_merge_lists_its_subtasks(tmp_path, out, settings):
    merge([labelled(tmp_path / "a", [0], "rrggl", "rgl"), labelled(tmp_path / "b", [1], "ppgrr", "pgr")], out)
    robodata.export(out, tmp_path / "old", settings, workers=0)
    lines = (tmp_path / "old/meta/episodes.jsonl").read_text().splitlines()
    spans = [span for line in lines for span in json.loads(line)["sub_tasks"]]
    assert "".join(span["text"] * (span["end"] - span["start"]) for span in spans) == "rrgglppgrr"


def test_a_converted_datasets_archived_episodes_keep_their_subtasks(tmp_path, out):
    convert(labelled(tmp_path / "a", [0], "rrggl", "rgl"), out, KEEP)
    assert convert(labelled(tmp_path / "a", [1], "ppgrr", "pgr"), out, KEEP).holds(fives(0, 1))
    assert labels_in(out) == "rrgglppgrr"


def test_members_without_the_column_or_the_table_are_refused(tmp_path, out):
    first, second = labelled(tmp_path / "a", [0], "rrggl", "rgl"), built(tmp_path / "b", [1])
    add_column(second, "language_events", pa.array([[]] * 5), "language")
    with pytest.raises(RobodataError, match=r"(?s)is: `drop: \[subtask_index\]`.*is: `drop: \[language_events\]`"):
        merge([first, second], out)
    assert merge([first, second], out, {"drop": ["subtask_index", "language_events"]}).holds(fives(0, 1))
    add_column(second, "subtask_index", pa.array([0] * 5), "int64")
    with pytest.raises(RobodataError, match="no such table in b"):
        merge([first, second], out, {"drop": ["language_events"]})


def test_language_columns_of_other_types_merge(tmp_path, out, lerobots):
    note = {"role": "assistant", "content": "reach", "style": "subtask", "timestamp": 0.0}
    call = note | {"camera": None, "tool_calls": ['{"name": "say"}']}
    texts = dict.fromkeys(("content", "role", "style", "camera"), pa.large_string())
    kind = pa.struct(texts | {"timestamp": pa.float32(), "tool_calls": pa.list_(pa.string())})
    columns = pa.array([[]] * 5), pa.array([[note]] * 5), pa.array([[call]] * 5, pa.large_list(kind))
    members = [
        add_column(built(tmp_path / str(n), [n]), "language_persistent", columns[n], "language") for n in range(3)
    ]
    merge(members[:1], out)
    expected = [[], [note | {"camera": None, "tool_calls": None}], [call]]
    assert merge(members, out).table["language_persistent"].to_pylist()[::5] == expected
    assert lerobots(NEW).read(out, keys=["action"])["frames"] == 15


def test_task_numbers_with_gaps_and_twins_keep_their_texts(tmp_path, out):
    source = write_v2(tmp_path / "old", {index: (index, 3) for index in range(3)}, "ABC", annotated=True)
    texts = {0: "A", 1: "B", 2: "A", 7: "valid"}
    lines = (json.dumps({"task_index": number, "task": text}) + "\n" for number, text in texts.items())
    (source / "meta/tasks.jsonl").write_text("".join(lines))
    table = pq.read_table(table_of(source, 1))
    pq.write_table(
        table.drop_columns("annotation.task").append_column("annotation.task", [[7] * 3]), table_of(source, 1)
    )
    other = write_v2(tmp_path / "other", {0: (5, 3)}, "Z", annotated=True)
    for output in (convert(source, out), crop(out, task="New."), merge([other, source], tmp_path / "merged")):
        tasks = pq.read_table(output.root / "meta/tasks.parquet")["task"].to_pylist()
        assert [tasks[number] for number in output["annotation.task"][-9::3]] == ["A", "valid", "A"]
        assert "task numbers" not in output.remarks


def test_a_table_by_frame_is_put_aside_when_the_rows_change(tmp_path, out):
    source = built(tmp_path / "a", [0, 1])
    pq.write_table(pa.table({"index": range(10), "progress": range(10)}), source / "sarm_progress.parquet")
    assert (convert(source, out).root / "sarm_progress.parquet").exists()
    convert(source, out, {"exclude": [0]})
    assert list(out.rglob("sarm_progress.parquet")) == [out / "meta/source/sarm_progress.parquet"]


@pytest.mark.parametrize(("name", "is_ours"), [(TOP, False), ("top", True), ("observation.images.*", False)])
def test_a_dataset_without_its_videos_needs_only_drop(tmp_path, out, name, is_ours):
    source, drop = built(tmp_path / "a", [0, 1]), {"drop": [name]}
    actions = pq.read_table(source / "data/chunk-000/file-000.parquet")["action"].to_pylist()
    shutil.rmtree(source / "videos")
    if not is_ours:
        (source / "meta/robodata.json").unlink()
    for run in (convert, crop, robodata.inspect):
        with pytest.raises(RobodataError, match=rf"which is missing.*`drop: \[{TOP}\]`"):
            run(source)
    output = convert(source, out, drop)
    assert (output["action"].tolist(), TOP in {*output.features, *output.stats}) == (actions, False)
    assert robodata.verify(out, source, workers=0).warnings == []
    assert robodata.inspect(source, drop, workers=0).frames == 10
    assert robodata.export(source, tmp_path / "old", drop, workers=0).frames == 10
    assert merge([source, built(tmp_path / "b", [2])], tmp_path / "merged", drop).lengths == [5] * 3
