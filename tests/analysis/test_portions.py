"""Statistics that are pooled from runs of files, against numpy."""

import numpy as np
import pytest

from robodata_pipelines import stats, verify
from robodata_pipelines.analysis import portions
from tests.support.reading import Output, convert
from tests.support.recordings import TOP, aloha, write_hdf5
from tests.support.statistics import LEVELS, agree, by_numpy

CLOUD, SMALL_FILES = "observation.cloud", {"data_files_size_in_mb": 0.1}


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr(portions, "MERGED_BEYOND_VALUES", 10_000)
    monkeypatch.setattr(portions, "_RUN_EPISODES", 2)


def record(raw, numbers):
    """Each episode has a range and a length of its own, so no average of their quantiles is right."""
    clouds = [np.random.default_rng(n).lognormal(n % 4, 1, (20 + 9 * n, 100, 3)).astype(np.float32) for n in numbers]
    for number, cloud in zip(numbers, clouds, strict=True):
        cloud[3, :50, 2] = np.nan
        write_hdf5(raw / f"{number}.h5", {"action": cloud[:, 0, :2], "cloud": cloud})
    return clouds


def test_merged_quantiles_keep_their_bound_and_all_else_is_exact(raw, out):
    clouds = record(raw, range(8))
    output, points = convert(raw, settings=SMALL_FILES), np.concatenate(clouds).reshape(-1, 3).astype(np.float64)
    found = output.stats[CLOUD]
    for name, level in LEVELS.items():
        low, high = np.nanquantile(points, [level - 0.0005, level + 0.0005], axis=0)
        assert ((low <= found[name]) & (found[name] <= high)).all()
    for name in ("min", "max", "mean", "std"):
        assert found[name] == pytest.approx(getattr(np, f"nan{name}")(points, axis=0), rel=1e-12)
    assert output.episodes[2][f"stats/{CLOUD}/q90"] == pytest.approx(np.nanquantile(clouds[2], 0.9, axis=(0, 1)))
    assert agree(output.stats["action"], by_numpy(output["action"]))
    assert ("may be off by 0.05%" in output.remarks, "disagree" in str(verify(out, workers=0).warnings)) == (
        True,
        False,
    )
    exact = convert(raw, settings=SMALL_FILES | {"stats": {"quantiles": "exact"}})
    assert exact.stats[CLOUD]["q99"] == pytest.approx(np.nanquantile(points, 0.99, axis=0), rel=1e-12)


def test_an_append_reads_only_the_last_files_and_equals_a_fresh_build(raw, out, tmp_path, monkeypatch):
    record(raw, range(7))
    convert(raw, settings=SMALL_FILES)
    read, real = [], portions.read_feature
    monkeypatch.setattr(
        portions,
        "read_feature",
        lambda spans, name, kind: read.extend(spans * (name == CLOUD)) or real(spans, name, kind),
    )
    record(raw, [7])
    appended = convert(raw, settings=SMALL_FILES)
    assert sum(count for _, _, count in read) == sum(appended.lengths[-2:])
    fresh = convert(raw, tmp_path / "fresh", SMALL_FILES)
    assert (appended.stats, appended.episodes) == (fresh.stats, fresh.episodes)

    for note in (tmp_path / ".out.robodata/cache/stats").iterdir():
        content = bytearray(note.read_bytes())
        content[len(content) // 2] ^= 1
        note.write_bytes(content)
    (raw / "1.h5").unlink()
    changed = convert(raw, settings=SMALL_FILES)
    assert changed.stats[CLOUD]["mean"] == pytest.approx(np.nanmean(changed[CLOUD], axis=(0, 1), dtype=np.float64))
    assert changed.stats[CLOUD] == stats(out, write=False, workers=0).features[CLOUD]


def test_pictures_pool_across_runs(raw, out):
    settings = {"cameras": {"top": {"storage": "image"}}}
    convert(aloha(raw, (6, 7, 5, 4)), settings=settings)
    convert(aloha(raw, (6, 7, 5, 4, 8)), settings=settings)
    output = Output(out)
    assert agree(output.stats[TOP], by_numpy(output[TOP] / 255))
