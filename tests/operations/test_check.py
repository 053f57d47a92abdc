"""`Preprocessor.check` and the finding `camera_changed`: what is wrong is found, and what is only new is not."""

import json
import shutil

import av
import cv2
import numpy as np
import pytest

from robodata_pipelines import Preprocessor, RobodataError, export, inspect, stats, versions
from robodata_pipelines.analysis.measuring import PictureTask
from tests.support.reading import convert, crop, merge
from tests.support.recordings import TOP, WRIST, aloha_arrays, write_hdf5
from tests.support.servers import PROJECT

FILE, STATE, STEPS = "meta/robodata_preprocessor.json", "observation.state", 6


def scene(seed):
    blocks = np.random.default_rng(seed).integers(30, 220, (24, 32, 3), np.uint8)
    return cv2.resize(blocks, (256, 192), interpolation=cv2.INTER_CUBIC)


def observe(number, room=0, **changes):
    """A fixed camera with an object in it, and one that moves with its gripper in view."""
    rng = np.random.default_rng(number)
    top, (row, column) = scene(room)[:72, :96].copy(), rng.integers(0, 56, 2)
    top[row : row + 16, column : column + 16] = 200
    wrist = scene(room + 1)[2 * row : 2 * row + 72, 2 * column : 2 * column + 96].copy()
    wrist[48:, 24:36] = wrist[48:, 60:72] = 10
    return {"top": top, "wrist": wrist, "qpos": rng.uniform(-1, 1, 3) + 10 * room} | changes


def swapped(observation):
    return observation | {"top": observation["wrist"], "wrist": observation["top"]}


def moved(picture, across, down):
    height, width = picture.shape[:2]
    shift = np.float32([[1, 0, across * width], [0, 1, down * height]])
    return cv2.warpAffine(picture, shift, (width, height), borderMode=cv2.BORDER_REFLECT)


def lit(observation, factor):
    return observation | {key: cv2.convertScaleAbs(observation[key], alpha=factor) for key in ("top", "wrist")}


def write(folder, episode, rows):
    arrays = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    write_hdf5(folder / f"episode_{episode}.hdf5", arrays | {"action": arrays["qpos"] + 1})


def record(folder, episodes, change=dict, **how):
    for episode in episodes:
        write(folder, episode, [change(observe(episode * STEPS + step, **how)) for step in range(STEPS)])
    return folder


def found(prepare, observation):
    return {(problem.kind, problem.feature) for problem in prepare.check(observation)}


def flagged(path):
    return [finding.source for finding in inspect(path, workers=0).findings if finding.kind == "camera_changed"]


BOTH = {("camera_changed", TOP), ("camera_changed", WRIST)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    convert(record(folder / "raw", range(4)), folder / "out")
    return folder / "out"


def test_each_fault_is_found_and_new_frames_are_not(built):
    prepare = Preprocessor(built)
    assert prepare.version == versions(built)[0].version
    for number in range(100, 120):
        new = observe(number)
        assert not prepare.check(new) + prepare.check(lit(new, 1.1)) + prepare.check(lit(new, 0.9))
        assert found(prepare, swapped(new)) == BOTH
        for shift in ((0.1, 0), (0, -0.1)):
            assert found(prepare, new | {"top": moved(new["top"], *shift)}) == {("camera_changed", TOP)}
    assert found(prepare, observe(1, top=observe(1, room=5)["top"])) == {("camera_changed", TOP)}
    assert not found(prepare, observe(2, qpos=[1.3, -1.3, 0]))
    (problem,) = prepare.check(observe(3, qpos=[0, 1000, 0]))
    assert (problem.kind, problem.feature) == ("out_of_range", STATE)
    assert "1000 in dimension 1" in problem.message
    broken = observe(4, qpos=[0, np.nan, 0], wrist=np.full((72, 96, 3), 3, np.uint8))
    assert found(prepare, broken) == {("not_finite", STATE), ("black_camera", WRIST)}
    stuck = [found(prepare, observe(number, top=observe(50)["top"])) for number in range(10)]
    assert stuck == [set()] * 9 + [{("frozen_camera", TOP)}]
    assert not found(prepare, observe(51))


def test_what_is_not_finite_is_refused_even_where_a_setting_would_hide_it(tmp_path):
    def as_floats(observation):
        return observation | {"top": observation["top"] / np.float32(255), "grip": np.uint8(7)}

    settings = {"features": {STATE: {"from": ["qpos", "grip"]}}, "drop": ["qpos", "grip"]}
    convert(record(tmp_path / "raw", [0], as_floats), tmp_path / "out", settings)
    prepare, good = Preprocessor(crop(tmp_path / "out").result.path), as_floats(observe(0))
    assert np.isfinite(prepare(good | {"unused": np.nan})[STATE]).all()
    bad = [(STATE, {"qpos": [np.inf, 0, 0]}), (STATE, {"grip": np.nan}), (TOP, {"top": good["top"] * np.nan})]
    for feature, change in bad:
        assert found(prepare, good | change) == {("not_finite", feature)}
        with pytest.raises(RobodataError, match=f"'{feature}' holds NaN or infinity"):
            prepare(good | change)
    with pytest.raises(RobodataError, match="NaN or infinity"):
        prepare.restore_action([0, np.inf, 0])


def test_a_build_gives_an_older_file_its_baseline_and_encodes_nothing(tmp_path, encodings):
    lab = shutil.copytree(PROJECT / "tests/stored/format-2", tmp_path / "lab")
    step = {key: rows[0] for key, rows in aloha_arrays(0, 5).items()} | {"observations/qpos": np.full(4, 1e6)}
    assert not Preprocessor(lab / "arm-crop").check(step)
    crop(lab / "arm", lab / "arm-crop", crop_params={"top": (0, 0, 32, 48)}, resize_size=(16, 24))
    assert (found(Preprocessor(lab / "arm-crop"), step), encodings) == ({("out_of_range", STATE)}, [])


def test_a_weight_does_not_make_a_camera_look_fixed(tmp_path):
    for room in range(3):
        record(tmp_path / "raw", [room], room=2 * room)
    merge([{"path": tmp_path / "raw", "weight": 2}], tmp_path / "out")
    assert not found(Preprocessor(tmp_path / "out"), observe(50, top=observe(50, room=9)["top"]))


def test_each_member_has_its_own_baseline_through_a_crop_and_an_export(tmp_path):
    sources = [record(tmp_path / name / "raw", range(2), room=room) for name, room in (("ada", 0), ("grace", 2))]
    merge(sources, tmp_path / "all")
    crop(tmp_path / "all", tmp_path / "small")
    export(tmp_path / "small", tmp_path / "old", workers=0)
    for name in ("all", "small", "old"):
        assert not any(word in (tmp_path / name / FILE).read_text() for word in ("ada_", "grace", "episode_", "/tmp"))
        ada, either = Preprocessor(tmp_path / name, "ada_raw"), Preprocessor(tmp_path / name)
        assert not ada.check(observe(99)) + either.check(observe(99)) + either.check(observe(99, room=2))
        assert found(ada, observe(99, room=2)) >= {("out_of_range", STATE), ("camera_changed", TOP)}
        assert found(ada, swapped(observe(99))) == BOTH
        assert not flagged(tmp_path / name)


def test_a_camera_that_was_always_black_may_be_black(tmp_path):
    black = np.zeros((72, 96, 3), np.uint8)
    convert(record(tmp_path / "raw", range(2), wrist=black), tmp_path / "out")
    prepare = Preprocessor(tmp_path / "out")
    assert not any(prepare.check(observe(number, wrist=black)) for number in range(12))


def test_a_swapped_day_is_found_and_an_append_gives_the_file_of_a_fresh_build(tmp_path, monkeypatch):
    raw, out = record(tmp_path / "raw", range(11)), tmp_path / "out"
    convert(raw, out)
    stats(out, force=True, workers=0)
    record(raw, range(11, 14), swapped)
    decoded, sample = [], PictureTask.sample
    monkeypatch.setattr(PictureTask, "sample", lambda task: decoded.append(task.pictures.episode) or sample(task))
    result = convert(raw, out).result
    assert decoded == [12, 12]
    assert [finding.kind for finding in result.findings].count("camera_changed") == 3
    assert flagged(out) == [f"episode_{episode}.hdf5" for episode in range(11, 14)]
    assert found(Preprocessor(out), swapped(observe(999))) == BOTH
    convert(raw, tmp_path / "fresh")
    assert (out / FILE).read_bytes() == (tmp_path / "fresh" / FILE).read_bytes()


def test_a_swapped_member_is_found(built, tmp_path):
    merge([built, record(tmp_path / "tuesday", [7, 8], swapped)], tmp_path / "all")
    assert flagged(tmp_path / "all") == ["tuesday/episode_7.hdf5", "tuesday/episode_8.hdf5"]


def test_an_older_file_finds_what_needs_no_baseline(built, tmp_path):
    stored = json.loads((built / FILE).read_text())
    (tmp_path / "old.json").write_text(json.dumps({key: stored[key] for key in ("format", "chains")}))
    prepare, broken = Preprocessor(tmp_path / "old.json"), observe(0, qpos=[np.nan] * 3, top=0 * observe(0)["top"])
    assert (prepare.version, found(prepare, broken)) == ("", {("not_finite", STATE), ("black_camera", TOP)})
    stored["baselines"][""]["cameras"][TOP]["outlines"] = "AAAA"
    (tmp_path / "old.json").write_text(json.dumps(stored))
    with pytest.raises(RobodataError, match="is damaged"):
        Preprocessor(tmp_path / "old.json")


@pytest.mark.slow
def test_real_footage(samples, tmp_path):
    def frames(name, step):
        with av.open(str(samples / "footage" / name)) as video:
            chosen = (frame for number, frame in enumerate(video.decode(video=0)) if number % step == 0)
            return [frame.to_ndarray(format="rgb24", width=320, height=240) for frame in chosen]

    clips = zip(frames("table.mp4", 3), frames("wrist.mp4", 6), strict=False)
    rows = [observe(number, top=top, wrist=wrist) for number, (top, wrist) in enumerate(clips)]
    for episode in range(4):
        write(tmp_path / "raw", episode, rows[15 * episode : 15 * episode + 15])
    write(tmp_path / "raw", 4, list(map(swapped, rows[60:65])))
    prepare = Preprocessor(convert(tmp_path / "raw").result.path)
    assert flagged(tmp_path / "out") == ["episode_4.hdf5"]
    for row in rows[65:]:
        assert not prepare.check(row) + prepare.check(lit(row, 1.1))
        assert found(prepare, swapped(row)) == BOTH
        for shift in ((0.1, 0), (-0.1, 0), (0, 0.1), (0, -0.1)):
            assert found(prepare, row | {"top": moved(row["top"], *shift)}) == {("camera_changed", TOP)}
