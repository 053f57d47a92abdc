"""A dataset.yaml in a subfolder applies to what is below it."""

import fnmatch
import shutil

import pytest

from robodata_pipelines import RobodataError, stats, verify
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.settings.patterns import Patterns
from robodata_pipelines.storage.places import locate
from tests.support.reading import command, convert, crop, merge
from tests.support.recordings import THREE, TOP, WRIST, add_aloha, aloha, ids, number_in, paint

KEY = "observations/images/top"


@pytest.fixture
def week(raw):
    add_aloha(raw / "monday", 0)
    for episode in (1, 2):
        add_aloha(
            raw / "tuesday/morning", episode, **{KEY: None, "observations/images/cam_high": paint(ids(episode, 6))}
        )
    return raw


@pytest.mark.parametrize("place", ["", "tuesday"])
def test_rename_joins_two_names_of_one_camera(week, out, place):
    (week / place / "dataset.yaml").write_text("rename: {cam_high: top}")
    assert convert(week).holds([(0, 6), (1, 6), (2, 6)])
    assert verify(out, week, workers=0).episodes == 3


def test_each_setting_reaches_only_down(week, out, encodings):
    add_aloha(week / "monday", 2, 4)
    (week / "dataset.yaml").write_text("rename: {cam_high: top}\ntask: All.")
    convert(week)
    (week / "tuesday/dataset.yaml").write_text("exclude: [morning/episode_2.hdf5]\ntask: Late.\ncodec: av1")
    (week / "tuesday/morning/dataset.yml").write_text("cameras: {wrist: {flip: both}}")
    encodings.clear()
    output = convert(week)
    assert (output.holds([(0, 6), (2, 4), (1, 6)]), output.tasks[9:11], len(encodings)) == (True, ["All.", "Late."], 1)
    assert number_in(output[WRIST][-1][::-1, ::-1]) == 1505
    assert "'codec' is ignored in tuesday/" in output.remarks
    assert verify(out, week, workers=0).episodes == 3
    assert set(convert(week, task="Flag.").tasks) == {"Flag."}


def test_a_faster_day_is_thinned_to_the_rate_of_the_others(raw):
    add_aloha(raw / "a", 0, 3)
    add_aloha(raw / "b", 1, 6)
    (raw / "dataset.yaml").write_text("fps: 30")
    (raw / "b/dataset.yaml").write_text("fps: 60\nevery_nth: 2")
    output = convert(raw, fps=None)
    assert (output.info["fps"], output.numbers()) == (30, [0, 1, 2, 1000, 1002, 1004])


@pytest.mark.parametrize(
    ("text", "message"), [("\nfsp: 3", "tuesday/dataset.yaml, line 2"), ("drop: [top]", "`drop` names 'top'")]
)
def test_a_mistake_in_one_is_named(week, text, message):
    (week / "tuesday/dataset.yaml").write_text(text)
    with pytest.raises(RobodataError, match=message):
        convert(week)


def test_the_sensor_sees_one_change(week):
    before = discover(locate(week)).signature
    (week / "tuesday/dataset.yaml").write_text("task: a")
    assert discover(locate(week)).signature != before


def test_many_patterns_fit_as_fnmatch_says():
    patterns = [form.format(n) for n in range(30) for form in ("ep_{}", "*_{}.h5", "day/*{}", "e?_[{}]*", "*{}*")]
    for name in ("ep_3", "ep_13.h5", "day/ep_29", "", "x"):
        assert Patterns(patterns).fitting([name]) == {
            pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern)
        }


def test_crop_and_stats_settings_reach_their_commands(raw, out, tmp_path):
    convert(aloha(raw), settings={"stats": {"video_frames_per_episode": 2}})
    (raw / "dataset.yaml").write_text("crop: {resize_size: [16, 16]}")
    output = crop(out)
    assert (output[TOP].shape[1:3], f"`crop` is taken from {raw}/dataset.yaml" in output.remarks) == ((16, 16), True)
    assert crop(out, resize_size=(20, 20))[TOP].shape[1:3] == (20, 20)
    assert stats(out, write=False, workers=0).features[TOP]["count"] == [6]

    (tmp_path / "robodata.yaml").write_text("defaults: {stats: {video_frames_per_episode: 3}}")
    shutil.copytree(out, tmp_path / "data/lerobot/arm")
    runs = [
        command("stats", folder, "--no-write", "--json", "--workers", 0, cwd=tmp_path)
        for folder in ("data/lerobot/arm", out)
    ]
    assert [run.objects[0]["features"][TOP]["count"] for run in runs] == [[9], [6]]
    assert "is not applied, because" in runs[1].stderr


def test_another_programs_file_among_no_recordings_is_ignored(raw):
    (aloha(raw) / "labels").mkdir()
    (raw / "labels/dataset.yaml").write_text("nc: 3\nlicense: MIT")
    assert convert(raw).holds(THREE)


@pytest.mark.parametrize("gone", [[], [1], [1, 2]])
def test_keep_missing_in_a_subfolder_costs_no_episode(raw, out, gone):
    for episode in range(3):
        add_aloha(raw / ("tuesday" if episode else "monday"), episode)
    convert(raw)
    (raw / "tuesday/dataset.yaml").write_text("task: Late.\nkeep_missing: true")
    for episode in gone:
        (raw / f"tuesday/episode_{episode}.hdf5").unlink()
    for build in (lambda: convert(raw), lambda: merge([raw], out.with_name("merged"))):
        with pytest.raises(RobodataError, match=r"tuesday/dataset\.yaml, line 2: `keep_missing`.* Move it to"):
            build()
    assert convert(raw, settings={"keep_missing": True}).holds([(0, 6), (1, 6), (2, 6)])


@pytest.mark.parametrize(
    ("whole", "below", "is_refused"),
    [
        ("", "strict: true", True),
        ("strict: true", "strict: false", False),
        ("keep_missing: true", "keep_missing: false", False),
        ("keep_versions: 2", "keep_versions: 5", True),
        ("keep_versions: 5", "keep_versions: 2", False),
        ("license: mit", "license: cc-by-nc-4.0", True),
        ("share_attributes: [sim]", "share_attributes: []", True),
        ("", "share_attributes: [sim]", False),
        ("", "episodes: {folders: 'traj*'}", True),
    ],
)
def test_a_setting_of_the_whole_is_ignored_only_where_that_does_no_harm(raw, whole, below, is_refused):
    add_aloha(raw / "day", 0, 2)
    (raw / "dataset.yaml").write_text(whole)
    (raw / "day/dataset.yaml").write_text(below)
    if is_refused:
        with pytest.raises(RobodataError, match=f"`{below.partition(':')[0]}.* only for the whole dataset"):
            convert(raw)
    else:
        assert f"'{below.partition(':')[0]}' is ignored in day/" in convert(raw).remarks


def test_the_file_in_a_nested_dataset_is_judged_too(raw, out):
    convert(aloha(raw, [2]), nested := raw.with_name("download") / "arm")
    (nested / "dataset.yaml").write_text("codec: av1")
    assert "'codec' is ignored in arm/" in convert(nested.parent).remarks
    (nested / "dataset.yaml").write_text("keep_missing: true")
    with pytest.raises(RobodataError, match="only for the whole dataset"):
        convert(nested.parent)
