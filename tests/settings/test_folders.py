"""A dataset.yaml in a subfolder applies to what is below it."""

import fnmatch
import shutil

import pytest

from robodata_pipelines import RobodataError, stats, verify
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.settings.options import Patterns
from robodata_pipelines.storage.places import locate
from tests.support.reading import command, convert, crop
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
    (raw / "labels/dataset.yaml").write_text("nc: 3")
    assert convert(raw).holds(THREE)
