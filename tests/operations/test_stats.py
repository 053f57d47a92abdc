"""Statistics against numpy, and against lerobot 0.4.4 where its quantiles are asked for."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robodata_pipelines import RobodataError, stats
from robodata_pipelines.dataset.pictures import VideoReader
from tests.support.lerobots import NEW, OLD
from tests.support.reading import Output, command, convert, crop, snapshot
from tests.support.recordings import TOP, add_aloha, aloha, vectors, write_hdf5
from tests.support.statistics import LEVELS, agree, by_numpy
from tests.support.written import LENGTHS, STILL


def of_episode(output, episode, feature):
    prefix = f"stats/{feature}/"
    return {key[len(prefix) :]: value for key, value in output.episodes[episode].items() if key.startswith(prefix)}


def table(raw, episodes, **settings):
    for number, values in enumerate(episodes):
        write_hdf5(raw / f"{number}.h5", {"action": values})
    return convert(raw, settings=settings)


def test_lerobots_datasets_get_numpys_numbers(lerobot, written):
    before = Output(written).stats
    result = stats(written, force=True, video_frames_per_episode=40, workers=0)
    output = Output(written)
    assert (result.status, result.stats_path) == ("written", str(written / "meta/stats.json"))
    for name in ("action", "next.reward", "observation.grid", "timestamp", TOP, STILL):
        values = output[name] / 255 if name in (TOP, STILL) else output[name]
        assert agree(output.stats[name], by_numpy(values))
        assert agree(of_episode(output, 2, name), by_numpy(values[40:]))
    assert np.shape(output.stats[STILL]["std"]) == (3, 1, 1)
    assert np.ravel(output.stats[STILL]["std"]) == pytest.approx([0.29] * 3, abs=0.005)
    assert output.stats["index"] == before["index"]
    assert not {"index", "episode_index", "task_index", "note"} & set(result.features)
    assert lerobot.read(written, [0])["frames"] == sum(LENGTHS)


def test_sampled_frames_are_evenly_spaced_and_long_episodes_weigh_more(written):
    found = stats(written, write=False, video_frames_per_episode=2, workers=0).features[TOP]
    ends = Output(written)[TOP][[0, 19, 20, 39, 40, 79]].mean(axis=(1, 2)) / 255
    assert found["count"] == [6]
    assert np.ravel(found["mean"]) == pytest.approx(np.average(ends, axis=0, weights=np.repeat(LENGTHS, 2)))


@pytest.mark.parametrize("narrow", [{"relative_actions": 2}, {"features": ["action"], "force": True}])
def test_options_that_reached_only_the_action_are_not_taken_for_applied_by_the_next_build(raw, out, narrow):
    options = {"quantiles": "lerobot", "video_frames_per_episode": 2}
    convert(aloha(raw))
    assert len(stats(out, workers=0, **narrow, **options).warnings) == (0 if "force" in narrow else 2)
    built = convert(raw, settings={"stats": options})
    assert (built.result.status, built.stats[TOP]["count"]) == ("written", [6])


def test_a_change_to_relative_actions_keeps_the_other_options(raw, out):
    convert(aloha(raw))
    stats(out, workers=0, force=True, video_frames_per_episode=2)
    assert stats(out, workers=0, relative_actions=2).warnings == []
    assert stats(out, video_frames_per_episode=2).warnings == []
    assert "`quantiles`" in stats(out, settings={"stats": {"quantiles": "exact"}}).warnings[0]
    assert convert(raw, settings={"stats": {"video_frames_per_episode": 2}}).result.status == "skipped"


def test_skip_narrow_and_no_write(written):
    before, stored = snapshot(written), Output(written).stats
    skipped = stats(written)
    assert (skipped.status, skipped.features) == ("skipped", stored)
    assert ("--force" in skipped.notices[0], skipped.warnings) == (True, [])
    assert "`quantiles` was not applied" in stats(written, quantiles="lerobot").warnings[0]
    alone, parallel = (stats(written, write=False, workers=count) for count in (0, 2))
    assert (alone.status, alone.stats_path, alone.features) == ("computed", "", parallel.features)
    assert snapshot(written) == before
    stats(written, features=["next.reward"], force=True, workers=0)
    assert Output(written).stats == stored | {"next.reward": alone.features["next.reward"]}
    for name in ("index", "note", "actoin"):
        with pytest.raises(RobodataError, match=r"Valid: action, next\.reward"):
            stats(written, features=[name])


def test_nan_and_infinity_are_left_out_and_reported(raw, out):
    values = np.array([[1, np.nan], [np.inf, np.nan], [3, np.nan], [-np.inf, np.nan]])
    output = table(raw, [values])
    assert [output.stats["action"][key] for key in ("min", "max", "mean", "std", "q50")] == [
        [1, 0],
        [3, 0],
        [2, 0],
        [1, 0],
        [2, 0],
    ]
    assert stats(out, write=False, workers=0).not_finite == {"action": 6}
    assert "6 NaN or infinite" in output.remarks


def test_large_arrays_use_a_seeded_sample_and_say_so(raw, out, monkeypatch):
    monkeypatch.setattr("robodata_pipelines.dataset.number_stats.EXACT_PER_DIMENSION", 10_000)
    cloud = np.random.default_rng(0).normal(size=(400, 100, 3))
    add_aloha(raw, 0, 400, cloud=cloud)
    output, result = convert(raw), stats(out, write=False, workers=0)
    found, expected = result.features["observation.cloud"], by_numpy(cloud)
    assert 0 < result.sampled["observation.cloud"] <= 100
    assert "sample" in output.remarks
    assert found == output.stats["observation.cloud"]
    assert agree(found, expected, 0.1)
    assert found["std"] == pytest.approx(expected["std"], rel=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_lerobot_quantiles_are_those_of_0_4_4(lerobots, raw, dtype):
    rng = np.random.default_rng(0)
    episodes = [(rng.normal(n, 1, (length, 3)) * (100, 1, 0)).astype(dtype) for n, length in enumerate((300, 1, 2, 50))]
    output = table(raw, episodes, stats={"quantiles": "lerobot"})
    whole, each = lerobots(OLD).own_quantiles(episodes)
    for name in LEVELS:
        assert output.stats["action"][name] == pytest.approx(whole[name], rel=1e-6, abs=1e-6)
        for number, own in enumerate(each):
            assert of_episode(output, number, "action")[name] == pytest.approx(own[name], rel=1e-6, abs=1e-6)


def test_large_pictures_are_thinned_as_lerobot_thins_them_and_depth_keeps_its_unit(raw):
    rng = np.random.default_rng(0)
    pictures, depth = (
        rng.integers(0, 256, (3, 200, 640, 3), np.uint8),
        rng.integers(300, 2000, (3, 200, 640), np.uint16),
    )
    write_hdf5(raw / "a.h5", {"action": vectors(0, 3), "top": pictures, "depth": depth})
    output = convert(raw, settings={"cameras": {"top": {"storage": "image"}}})
    assert agree(output.stats[TOP], by_numpy(pictures[:, ::4, ::4] / 255))
    assert agree(output.stats["observation.depth"], by_numpy(depth[:, ::4, ::4, None]))


def test_depth_video_is_measured_and_cropped_in_its_unit(lerobots, tmp_path):
    lerobot, name, root = lerobots(NEW), "observation.depth", tmp_path / "depth"
    feature = {
        "dtype": "video",
        "shape": (64, 96, 1),
        "names": ["height", "width", "channels"],
        "info": {"is_depth_map": True},
    }
    depth = np.random.default_rng(0).integers(300, 5000, (2, 5, 64, 96, 1), np.uint16)
    lerobot.write(root, {name: feature}, [{name: frames, "task": ["a"] * 5} for frames in depth])
    loaded = np.moveaxis(lerobot.read(root)[name], 1, 3)
    assert agree(stats(root, write=False, workers=0).features[name], by_numpy(loaded), 5e-3)
    cropped = crop(root, resize_size=(17, 23)).root
    expected = lerobot.resized(loaded, (0, 16, 64, 64), (17, 23), nearest=True)
    assert np.array_equal(np.moveaxis(lerobot.read(cropped)[name], 1, 3), expected)


def shades(raw, out):
    """Two episodes of 40 frames in one mp4, each frame a grey of three times its number; without our manifest."""
    for episode in range(2):
        pictures = (
            np.zeros((40, 32, 32, 3), np.uint8) + np.uint8(3 * (40 * episode + np.arange(40)))[:, None, None, None]
        )
        write_hdf5(raw / f"{episode}.h5", {"action": vectors(episode, 40), "top": pictures})
    convert(raw, out, {"quality": 1})
    (out / "meta/robodata.json").unlink()


def set_span(out, start, stop):
    file = out / "meta/episodes/chunk-000/file-000.parquet"
    rows = pq.read_table(file).to_pylist()
    rows[1] |= {f"videos/{TOP}/from_timestamp": start / 30, f"videos/{TOP}/to_timestamp": stop / 30}
    pq.write_table(pa.Table.from_pylist(rows), file)


def sampled_range(out):
    result = stats(out, force=True, workers=0)
    found = of_episode(Output(out), 1, TOP)
    return [round(found[key][1][0][0] * 255 / 3) for key in ("min", "max")], " ".join(result.warnings)


@pytest.mark.parametrize(
    ("span", "frames", "warning"),
    [
        ((50, 90), [50, 79], "clamped"),
        ((40, 500), [40, 79], "does not hold"),
        ((39.9, 79.9), [40, 79], ""),
        ((39.6, 79.6), [39, 78], "between frames"),
    ],
)
def test_spans_that_disagree_with_the_video(raw, out, span, frames, warning):
    shades(raw, out)
    set_span(out, *span)
    found, warnings = sampled_range(out)
    assert found == frames
    assert warning in warnings if warning else not warnings


def test_when_seeking_fails_frames_are_sampled_by_index(raw, out, monkeypatch):
    def refuse(*_):
        raise av.error.PermissionError(1, "Operation not permitted")

    shades(raw, out)
    monkeypatch.setattr(VideoReader, "_seek", refuse)
    found, warnings = sampled_range(out)
    assert found == [40, 79]
    assert "seeking failed" in warnings


def test_our_output_gets_a_new_version_only_if_values_differ(raw, out):
    built = convert(aloha(raw), settings={"keep_versions": 5})
    cropped, written = crop(out), built.stats
    stats(out, force=True, workers=0)
    for name, entry in Output(out).stats.items():
        for key in ("mean", "std"):
            assert np.allclose(entry[key], written[name][key], rtol=0, atol=0.01 if "images" in name else 1e-6)
    folder = out.stat().st_ino
    stats(out, force=True, workers=0)
    assert out.stat().st_ino == folder
    stats(out, force=True, quantiles="lerobot", workers=0)
    assert out.stat().st_ino != folder
    assert len(list((out.parent / ".out.robodata/versions").iterdir())) == 2
    again = convert(raw).result
    assert (again.status, again.version, crop(out).result.status) == ("skipped", built.result.version, "skipped")
    assert cropped.stats["index"]["max"] == [17]
    (out / "meta/stats.json").unlink()
    stats(out, workers=0)
    assert set(Output(out).stats) == set(written)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"codebase_version": "v2.1"}, "is a LeRobot v2.1 dataset"),
        ({"storage_format": "lance"}, "lance"),
        ({"data_path": "{nothing}.parquet"}, "path template"),
        ("data/chunk-000/file-000.parquet", "finalize"),
        ("meta/episodes/chunk-000/file-000.parquet", "finalize"),
        ("meta/info.json", "not valid JSON"),
    ],
)
def test_what_is_no_finished_dataset_is_refused(raw, out, tmp_path, change, reason):
    info = convert(aloha(raw)).info
    if isinstance(change, dict):
        (out / "meta/info.json").write_text(json.dumps(info | change))
    else:
        (out / change).write_bytes((out / change).read_bytes()[:-20])
    for action in (lambda: stats(out, write=False, workers=0), lambda: crop(out)):
        with pytest.raises(RobodataError, match=reason):
            action()
    assert not (tmp_path / "cropped").exists()


def test_one_failure_does_not_stop_the_rest(raw, out):
    convert(aloha(raw))
    done = command("stats", raw, out, "--json", "--no-write", "--features", "action")
    assert (done.returncode, [report["status"] for report in done.objects]) == (1, ["failed", "computed"])
    assert list(done.objects[1]["features"]) == ["action"]


@pytest.mark.parametrize("options", [{}, {"features": ["action"], "force": True}])
def test_an_entry_with_nan_is_recomputed_unasked(raw, out, options):
    state = convert(aloha(raw))["observation.state"]
    (out / "meta/robodata.json").unlink()
    stored = json.loads((out / "meta/stats.json").read_text())
    stored["observation.state"]["mean"][0] = float("nan")
    (out / "meta/stats.json").write_text(json.dumps(stored))
    assert "recomputed too" in stats(out, workers=0, **options).warnings[0]
    stored = json.loads((out / "meta/stats.json").read_text())
    np.testing.assert_allclose(stored["observation.state"]["mean"], state.mean(axis=0, dtype=np.float64))
