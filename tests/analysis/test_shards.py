"""Statistics that are measured a shard at a time and pooled, against numpy."""

import shutil
import tracemalloc

import numpy as np
import pytest

from robodata_pipelines import RobodataError, stats, verify
from robodata_pipelines.analysis import measuring
from robodata_pipelines.analysis.measuring import Measurer, measure
from robodata_pipelines.analysis.relative import check_relative
from robodata_pipelines.dataset import number_stats, tables
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.settings.sections import RelativeActions, StatsSettings
from robodata_pipelines.storage.places import locate
from robodata_pipelines.workers.tasks import Workers
from tests.support.reading import Output, convert
from tests.support.recordings import TOP, aloha, write_hdf5
from tests.support.shards import episode_files
from tests.support.statistics import LEVELS, agree, by_numpy

CLOUD, SMALL_FILES = "observation.cloud", {"data_files_size_in_mb": 0.1}


@pytest.fixture(autouse=True)
def _large_is_small(monkeypatch):
    monkeypatch.setattr(measuring, "MERGED_BEYOND_VALUES", 10_000)


@pytest.fixture
def clouds(raw):
    """Each episode has a range and a length of its own, so no average of their quantiles is right."""
    clouds = [np.random.default_rng(n).lognormal(n % 4, 1, (20 + 9 * n, 100, 3)).astype(np.float32) for n in range(8)]
    for number, cloud in enumerate(clouds):
        cloud[3, :50, 2] = np.nan if number in (1, 7) else 1
        write_hdf5(raw / f"{number}.h5", {"action": cloud[:, 0, :2], "state": cloud[:, 1, :2], "cloud": cloud})
    return clouds


def by_shard(root, may_read=False, **options):
    """Opens each shard on its own. Unless it `may_read`, the files are gone when the shards are pooled."""
    paths, whole, options = episode_files(root), Dataset(locate(root)), StatsSettings(**options)
    names, lengths = measuring.measurable(whole.info), [episode.length for episode in whole.episodes]
    measurer = Measurer(whole.info, names, options, lengths, len(paths))
    parts = [Dataset(whole.root, [path]) for path in paths]
    packed = [measurer.measure(part, [range(len(part.episodes))], Workers())[0].packed for part in parts]
    at_once = measure(whole, names, options, Workers())
    if not may_read:
        shutil.rmtree(root)
    pooled = measurer.pool(packed, whole.runs if may_read else None, Workers())
    assert (pooled.stats, pooled.remarks, len(paths) > 2) == (at_once.stats, at_once.remarks, True)
    return pooled, " ".join(remark.text for remark in pooled.remarks)


def is_within_bound(stats, values):
    values = values.astype(np.float64)
    for name in ("min", "max", "mean", "std"):
        assert stats[name] == pytest.approx(getattr(np, f"nan{name}")(values, axis=0), rel=1e-12)
    bounds = {name: np.nanquantile(values, [level - 0.0005, level + 0.0005], axis=0) for name, level in LEVELS.items()}
    return all(((low <= stats[name]) & (stats[name] <= high)).all() for name, (low, high) in bounds.items())


def test_merged_quantiles_keep_their_bound_and_all_else_is_exact(raw, out, clouds):
    output = convert(raw, settings=SMALL_FILES)
    assert output.episodes[2][f"stats/{CLOUD}/q90"] == pytest.approx(np.nanquantile(clouds[2], 0.9, axis=(0, 1)))
    assert output.stats[CLOUD] == stats(out, write=False, workers=0).features[CLOUD]
    assert "disagree" not in str(verify(out, workers=0).warnings)
    pooled, remarks = by_shard(out)
    assert is_within_bound(pooled.stats[CLOUD], np.concatenate(clouds).reshape(-1, 3))
    for name in ("action", "index", "episode_index", "frame_index", "timestamp"):
        assert agree(pooled.stats[name], by_numpy(output[name]))
    assert (pooled.not_finite, "(episodes 1, 7)" in remarks, remarks.count("0.05%")) == ({CLOUD: 100}, True, 1)


def test_a_large_feature_is_exact_on_request_and_in_one_shard(raw, out, clouds, tmp_path):
    expected = pytest.approx(np.nanquantile(np.concatenate(clouds).astype(np.float64), 0.99, axis=(0, 1)), rel=1e-12)
    single = convert(raw, tmp_path / "single")
    convert(raw, settings=SMALL_FILES)
    pooled, remarks = by_shard(out, may_read=True, quantiles="exact")
    assert (pooled.stats[CLOUD]["q99"], single.stats[CLOUD]["q99"]) == (expected, expected)
    assert "0.05%" not in remarks + single.remarks


def test_lerobots_quantiles_are_the_average_of_the_episodes(raw, out, clouds):
    output = convert(raw, settings=SMALL_FILES | {"stats": {"quantiles": "lerobot"}})
    average = np.average([row[f"stats/{CLOUD}/q90"] for row in output.episodes], axis=0, weights=output.lengths)
    assert by_shard(out, quantiles="lerobot")[0].stats[CLOUD]["q90"] == pytest.approx(average)


@pytest.mark.parametrize(("size", "quantiles"), [(4, "merged"), (40, "merged"), (40, "exact")])
def test_relative_actions_follow_the_same_rule(raw, out, clouds, size, quantiles):
    convert(raw, settings=SMALL_FILES)
    starts = [(cloud, start) for cloud in clouds for start in range(len(cloud) - size + 1)]
    chunks = np.concatenate([cloud[start : start + size, 0, :2] - cloud[start, 1, :2] for cloud, start in starts])
    pooled, _ = by_shard(out, quantiles == "exact", quantiles=quantiles, relative_actions=size)
    is_merged = any((remark.kind, *remark.features) == ("merged_quantiles", "action") for remark in pooled.remarks)
    assert is_merged == ((size, quantiles) == (40, "merged"))
    action = pooled.stats["action"]
    assert is_within_bound(action, chunks) if is_merged else agree(action, by_numpy(chunks))


def test_pictures_pool_across_shards(raw, out):
    convert(
        aloha(raw, (6, 7, 5, 4, 8)), settings={"cameras": {"top": {"storage": "image"}}, "data_files_size_in_mb": 1e-3}
    )
    expected = by_numpy(Output(out)[TOP] / 255) | {"count": [30]}
    assert agree(by_shard(out)[0].stats[TOP], expected)


def test_small_features_share_one_opening_of_their_file(raw, out, monkeypatch):
    dataset, opened, real = Dataset(locate(convert(aloha(raw)).root)), [], tables.open_parquet
    assert dataset.row_starts
    monkeypatch.setattr(tables, "open_parquet", lambda file: opened.append(file) or real(file))
    measure(dataset, measuring.measurable(dataset.info), StatsSettings(relative_actions=2), Workers())
    assert len(opened) == 1


def test_the_key_outlasts_an_append_but_not_another_method():
    info = Info(30, {name: Feature("float32", (2,)) for name in ("action", "observation.state")})

    def key(episodes, shards, **options):
        return Measurer(info, list(info.features), StatsSettings(**options), [10] * episodes, shards).key()

    assert (key(5, 1), key(600, 1, quantiles="exact")) == (key(50, 2), key(700, 3, quantiles="exact"))
    others = [key(600, 1), key(5, 1, quantiles="lerobot"), key(5, 1, relative_actions=2), key(5, 1, relative_actions=3)]
    assert len({key(5, 1), *others}) == 5
    with pytest.raises(RobodataError, match="the longest has 9"):
        check_relative(info, RelativeActions(chunk_size=10), [3, 9])


def test_consecutive_integers_are_pooled_without_listing_them():
    indices = np.arange(1_500_000).reshape(50, -1, 1)
    shards = [number_stats.measure(iter([rows]), (1,), [len(rows)], [0], "counted")[0] for rows in indices]
    tracemalloc.start()
    pooled = number_stats.pool(shards)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert agree(pooled, by_numpy(indices.ravel()))
    assert (len(number_stats.pack({"index": shards[0]})) < 500, peak < 1e6) == (True, True)
