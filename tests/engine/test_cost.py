"""An append costs what it changes, however much is published."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import av
import pyarrow.parquet as pq
import pytest

import robodata_pipelines as robodata
from robodata_pipelines.analysis.findings import find_in_output
from robodata_pipelines.dataset import metadata
from robodata_pipelines.engine import baselines
from robodata_pipelines.recordings.mapping import plan
from robodata_pipelines.storage.places import locate
from robodata_pipelines.writers import v2
from tests.support.reading import Output, convert
from tests.support.recordings import add_aloha

SHARD = 3
_watching = []
sys.addaudithook(lambda event, arguments: event == "open" and _watching and _watching[0].append(arguments[0]))


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(metadata, "EPISODES_PER_FILE", SHARD)
    monkeypatch.setattr(v2, "EPISODES_PER_SHARD", SHARD)
    # Otherwise some appends decode their new episode for the robot's baseline, and some do not.
    monkeypatch.setattr(baselines, "_MOST_EPISODES", 1)


@contextmanager
def opened_files(folder):
    """How often a file of each kind is opened below a folder. Arrow and FFmpeg open theirs without Python."""
    paths, counts = [], Counter()
    with pytest.MonkeyPatch.context() as patch:
        parquet, video = pq.ParquetFile.__init__, av.open
        patch.setattr(pq.ParquetFile, "__init__", lambda *a, **k: paths.append(a[1]) or parquet(*a, **k))
        patch.setattr(av, "open", lambda *a, **k: paths.append(a[0]) or video(*a, **k))
        _watching.append(paths)
        try:
            yield counts
        finally:
            _watching.clear()
    counts.update(Path(str(path)).suffix for path in paths if str(folder) in str(path))


def costs_of_an_append(home, shards):
    raw, dataset = home / "raw", home / "dataset"
    settings = {"fps": 30, "stats": {"relative_actions": 2}, "keep_versions": 2}
    builds = {
        "convert": lambda: robodata.convert(raw, dataset, settings, workers=0),
        "findings": lambda: find_in_output(locate(dataset)),
        "crop": lambda: robodata.crop(dataset, home / "crop", crop_params={"top": (0, 0, 16, 16)}, workers=0),
        "merge": lambda: robodata.merge([dataset], home / "merged", workers=0),
        "merge of recordings": lambda: robodata.merge([raw], home / "direct", {"fps": 30}, workers=0),
        "export": lambda: robodata.export(home / "merged", home / "exported", workers=0),
    }
    costs, count = {}, (shards - 1) * SHARD + 1
    for episodes in (range(count), [count], [count + 1]):
        for episode in episodes:
            add_aloha(raw, episode % 60, 3 + episode // 60, name=f"episode_{episode}.hdf5", size=(16, 48))
        for name, build in builds.items():
            with opened_files(home) as costs[name]:
                result = build()
            assert name == "findings" or (result.converted, result.episodes) == (len(episodes), episodes[-1] + 1)
    assert len(list(dataset.glob("meta/episodes/*/*"))) == shards
    return costs


@pytest.mark.slow
def test_an_append_opens_as_many_files_at_30_shards_as_at_3(tmp_path):
    few, many = (costs_of_an_append(tmp_path / str(shards), shards) for shards in (3, 30))
    assert all(counts.total() for counts in few.values())
    assert {name: dict(counts) for name, counts in many.items()} == few


def test_an_append_plans_only_itself_and_two_examples(raw, monkeypatch):
    for episode in range(12):
        add_aloha(raw, episode, 3)
    convert(raw, settings={"keep_missing": True})
    for episode in range(4):
        (raw / f"episode_{episode}.hdf5").unlink()
    convert(raw, settings={"keep_missing": True})
    add_aloha(raw, 12, 3)
    planned, select = [], plan.select
    monkeypatch.setattr(plan, "select", lambda episodes, *more: planned.extend(episodes) or select(episodes, *more))
    assert convert(raw, settings={"keep_missing": True}).holds([(episode, 3) for episode in range(13)])
    assert [episode.source for episode in planned] == ["episode_4.hdf5", "episode_11.hdf5", "episode_12.hdf5"]


def test_an_append_in_a_bucket_reads_as_much_at_12_shards_as_at_3(bucket, tmp_path, monkeypatch):
    import s3fs

    calls, call = Counter(), s3fs.S3FileSystem._call_s3
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", lambda *a, **k: calls.update([a[1]]) or call(*a, **k))
    transfers = []
    for shards in (3, 12):
        raw, count = tmp_path / f"raw{shards}", (shards - 1) * SHARD + 1
        for episodes in (range(count), [count]):
            for episode in episodes:
                add_aloha(raw, episode, 3)
            calls.clear()
            robodata.convert(raw, f"{bucket}/{shards}", fps=30, workers=0)
        transfers.append((calls["get_object"], calls["put_object"]))
        pulled = robodata.pull(f"{bucket}/{shards}", tmp_path / f"pulled{shards}").path
        assert Output(pulled).holds([(episode, 3) for episode in range(count + 1)])
    assert transfers[0] == transfers[1] > (0, 0)
