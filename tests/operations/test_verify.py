"""`verify` finds each kind of fault in a dataset from any writer."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robodata_pipelines import RobodataError, stats, verify
from robodata_pipelines.dataset import video_writer
from tests.support.reading import command, convert, crop
from tests.support.recordings import TOP, add_aloha, aloha, ids, paint, vectors, write_hdf5
from tests.support.spoiling import DATA, EPISODES, VIDEO, cell, stat


def ragged(root):
    table = pq.ParquetFile(root / DATA).read()
    rows = table["action"].to_pylist()
    rows[1].append(rows[0].pop())
    pq.write_table(table.drop_columns("action").append_column("action", pa.array(rows)), root / DATA)


def other_video(lengths):
    def change(root):
        shutil.copy(convert(aloha(root.parent / "other/raw", lengths)).root / VIDEO, root / VIDEO)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (cell(EPISODES, "dataset_from_index", 1, 5), "index range 5-13"),
        (cell(EPISODES, "data/file_index", 1, 4), "file-004.parquet, which is missing"),
        (cell(EPISODES, f"videos/{TOP}/from_timestamp", 1, 0.21), "lacks frame 0 of episode 1"),
        (cell(EPISODES, f"videos/{TOP}/from_timestamp", 1, 5 / 30), "overlaps"),
        (cell(EPISODES, "tasks", 2, ["other"]), "have the tasks"),
        (cell(DATA, "index", 7, 8), "frame 1 of episode 1 has index 8"),
        (cell(DATA, "timestamp", 2, 0.5), "has timestamp 0.5"),
        (cell(DATA, "task_index", 0, 3), "task_index 3"),
        (cell(DATA, "action", 0, [1e6, 0, 0, 0]), "of 'action' disagree"),
        (lambda root: shutil.copy(root / DATA, root / "data/chunk-000/.tmp.parquet"), "stray"),
        (other_video((6, 7, 4)), "17 frames, but its episodes have 18"),
        (stat("action", "mean", [0, 0, 0, 0]), "mean of 'action'"),
        (stat(TOP, "max", [[[255]]] * 3), f"max of '{TOP}'"),
        (stat("action", "std", None), "std of 'action'"),
        (cell(EPISODES, "stats/action/mean", 1, [9e9] * 4), "'stats/action/mean' disagrees"),
        (cell(EPISODES, f"videos/{TOP}/from_timestamp", 1, float("nan")), "no complete column"),
        (ragged, "does not hold numbers of shape"),
        (stat(TOP, "mean", [[[0.9]]] * 3), f"mean of '{TOP}'"),
    ],
)
def test_faults(foreign, change, message):
    change(foreign)
    with pytest.raises(RobodataError, match=message):
        verify(foreign, workers=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": vectors(1, 7, seed=5)}, "'action' is not the same in frame 0"),
        ({"observations/images/top": paint(ids(1, 7) + 1)}, f"'{TOP}' shows another picture"),
    ],
)
def test_a_source_that_differs(raw, out, changes, message):
    convert(aloha(raw))
    add_aloha(raw, 1, 7, **changes)
    with pytest.raises(RobodataError, match=f"Episode 1 differs from episode_1.hdf5: {message}"):
        verify(out, raw, workers=0)


def test_a_build_that_fails_its_checks_is_not_published(raw, out, monkeypatch):
    join = video_writer.join
    monkeypatch.setattr(video_writer, "join", lambda path, spans, fps: join(path, spans[:-1], fps))
    with pytest.raises(RobodataError, match="failed its checks"):
        convert(aloha(raw))
    assert not out.exists()


def test_sound_output_without_a_manifest_passes(foreign, raw):
    assert not verify(foreign, aloha(raw), workers=0).warnings


def test_frames_that_no_row_uses_are_a_warning(foreign):
    other_video((6, 7, 25))(foreign)
    assert verify(foreign, workers=0).warnings == [f"{VIDEO} holds 20 frames that no episode uses."]


@pytest.mark.parametrize(
    "settings", [{}, {"quality": 51}, {"codec": "av1"}, {"stats": {"video_frames_per_episode": 1}}]
)
def test_what_a_build_publishes_always_verifies(raw, out, settings):
    for episode in range(3):
        noise = np.random.default_rng(episode).integers(0, 256, (20, 64, 96, 3), np.uint8)
        write_hdf5(raw / f"{episode}.h5", {"action": vectors(episode, 20), "top": noise})
    convert(raw, settings=settings)
    assert not verify(out, raw, workers=0).warnings
    assert not verify(crop(out, resize_size=None, settings=settings).root, out, workers=0).warnings


@pytest.mark.parametrize(
    "change",
    [
        stat("index", "max", [5]),
        stat("episode_index", "mean", [0]),
        stat("action", "q90", [9, 9, 9, 9]),
        stat(TOP, "mean", [[[0.9]]] * 3),
        cell(EPISODES, "stats/action/mean", 1, [9e9] * 4),
        lambda root: (root / "meta/stats.json").write_text("{"),
    ],
)
def test_the_remedy_for_statistics_cures_them(foreign, change):
    change(foreign)
    done = command("verify", foreign, "--workers", 0)
    assert "`robodata stats --force`" in done.stderr
    stats(foreign, force=True, workers=0)
    assert not verify(foreign, workers=0).warnings
