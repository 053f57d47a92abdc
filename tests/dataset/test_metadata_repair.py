"""Another writer's dataset is read by what its rows and frames say. `verify` names the fault, and our copy lacks it."""

import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from robodata_pipelines import RobodataError, stats, verify
from tests.support.reading import Output, convert, crop
from tests.support.recordings import THREE, TOP, WRIST, add_aloha
from tests.support.spoiling import DATA, EPISODES, cell, in_column, in_json

INFO = "meta/info.json"


def tasks_reversed(root):
    table = pq.read_table(root / "meta/tasks.parquet")
    pq.write_table(table.take([1, 0]), root / "meta/tasks.parquet")


def episodes_reversed(root):
    pq.write_table(pq.ParquetFile(root / EPISODES).read().take([2, 1, 0]), root / EPISODES)


def declared(name, **values):
    return in_json(INFO, lambda info: info["features"][name].update(values))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (tasks_reversed, "tasks.parquet does not number"),
        (episodes_reversed, "does not number its rows"),
        (in_column([DATA, EPISODES], "episode_index", lambda values: values * 2 + 1), "does not number its rows"),
        (in_json(INFO, lambda info: info.update(total_frames=99)), "total_frames 99"),
        (in_json(INFO, lambda info: info.update(fps=25)), "gives 25 fps"),
        (cell(EPISODES, "length", 1, 9), "should have 9 rows"),
        (cell(EPISODES, "data/file_index", 1, 4), "file-004.parquet"),
        (in_column([DATA], "frame_index", lambda values: np.arange(18)), "do not count its rows"),
        (in_column([DATA], "timestamp", lambda values: values + 0.004), "do not count its rows"),
        (declared("action", shape=[6], names=list("abcdef")), r"'action' as float32 \[6\]"),
        (declared("action", dtype="int64"), "'action' as int64"),
        (in_json(INFO, lambda info: info["features"].pop("observation.qvel")), "does not declare 'observation.qvel'"),
        (in_json(INFO, lambda info: info["features"].update(gone={"dtype": "bool", "shape": [1]})), "declares 'gone'"),
        (declared(WRIST, names=None), "no axis names"),
        (declared(WRIST, shape=[48, 32, 3]), "its pictures are|a wrong size"),
    ],
)
def test_wrong_metadata(foreign, tmp_path, change, message):
    truth = Output(foreign)
    tasks = truth.tasks
    change(foreign)
    with pytest.raises(RobodataError, match=message):
        verify(foreign, workers=0)
    assert stats(foreign, force=True, features=["action"], workers=0).features["action"]["max"][0] == 2004
    for output in (convert(foreign, tmp_path / "copy", fps=None), crop(foreign, crop_params={TOP: (0, 0, 32, 48)})):
        assert (output.holds(THREE), output.table, output.tasks) == (True, truth.table, tasks)
        assert re.search(message, " ".join(output.result.warnings))
        assert verify(output.root, workers=0).frames == 18


@pytest.mark.parametrize(
    "change", [in_column([DATA], "frame_index", lambda values: values[::-1]), cell(DATA, "episode_index", 6, 0)]
)
def test_where_the_truth_is_not_plain_it_is_refused(foreign, change):
    change(foreign)
    with pytest.raises(RobodataError, match="not a finished"):
        crop(foreign)


def test_an_episode_with_too_few_frames_gets_none_of_the_next(foreign):
    cell(EPISODES, f"videos/{TOP}/from_timestamp", 2, 12 / 30)(foreign)
    assert [rejection.source for rejection in crop(foreign).result.rejected] == ["episode 1"]


def test_table_statistics_need_no_video(foreign):
    shutil.rmtree(foreign / "videos")
    (foreign / "meta/stats.json").unlink()
    result = stats(foreign, workers=0)
    assert (result.features["action"]["max"][0], TOP in result.features) == (2004, False)
    assert "videos are missing" in result.warnings[0]


def test_only_missing_statistics_are_computed(foreign):
    whole = Output(foreign).stats

    def remove_some(entries):
        del entries[TOP], entries["action"]["q01"]
        entries["action"]["max"] = [7] * 4

    in_json("meta/stats.json", remove_some)(foreign)
    assert [stats(foreign, workers=0).status for _ in range(2)] == ["written", "skipped"]
    completed = Output(foreign).stats
    assert completed["action"] == whole["action"] | {"max": [7] * 4}
    assert np.allclose(completed[TOP]["mean"], whole[TOP]["mean"], atol=0.01)


@pytest.mark.parametrize("way", ["crop", "adoption", "no manifest"])
def test_labels_are_never_blended(raw, out, tmp_path, way):
    add_aloha(raw, 0, layers=np.random.default_rng(0).integers(0, 3, (6, 32, 48), np.uint8) * 50)
    convert(raw)
    if way == "no manifest":
        (out / "meta/robodata.json").unlink()
    between = crop(out, resize_size=(24, 24)) if way == "crop" else convert(out, tmp_path / "copy", fps=None)
    layers = crop(between.root, tmp_path / "small", resize_size=(17, 17))["observation.images.layers"]
    assert np.unique(layers).tolist() == [0, 50, 100]
