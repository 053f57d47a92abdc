"""Each kind of finding names its source, and sound data raises none."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from robodata_pipelines import inspect
from robodata_pipelines.analysis.findings import find_in_dataset, summaries
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.remarks import Level, sentences
from robodata_pipelines.storage.places import locate
from tests.support.reading import command, convert
from tests.support.recordings import TOP, add_aloha, ids, paint, vectors, write_hdf5


def lively(episode, length=20):
    rng = np.random.default_rng(episode)
    arrays = {
        key: rng.normal(size=(length, 4)).astype(np.float32)
        for key in ("action", "observations/qpos", "observations/qvel")
    }
    return arrays | {"timestamp": 1.7e9 + np.arange(length) / 30}


def findings_in(raw):
    return sentences(find_in_dataset(Dataset(locate(convert(raw).root))), Level.FINDING)


def oddities(raw, change=lambda episode, arrays: None, lengths=(20,) * 5):
    for episode, length in enumerate(lengths):
        arrays = lively(episode, length)
        change(episode, arrays)
        add_aloha(raw, episode, length, **arrays)
    return findings_in(raw)


def test_sound_data_raises_no_alarm(raw):
    assert oddities(raw) == []


@pytest.mark.parametrize(
    ("key", "where", "value", "episodes", "message"),
    [
        (
            "action",
            np.s_[3, 2],
            np.nan,
            [1],
            "episode_1.hdf5: 'action' has NaN or infinite values in dimension 2.",
        ),
        ("action", np.s_[:, 1], 2, range(5), "'action' is constant over all episodes in dimension 1 at 2."),
        (
            "action",
            np.s_[:, 3],
            1.569 + np.linspace(-5e-4, 5e-4, 20),
            range(5),
            "nearly constant over all episodes in dimension 3",
        ),
        ("observations/qpos", np.s_[14:], 0, [2], "episode_2.hdf5 (the last 6 of 20 frames)"),
        (
            "timestamp",
            np.s_[9:],
            1.7e9 + 1 + np.arange(11) / 30,
            [3],
            "episode_3.hdf5 (a step of 0.7333 before frame 9",
        ),
        ("observations/images/top", np.s_[:], 0, [4], f"4.hdf5 (100% of the sampled frames): Camera '{TOP}' is black"),
        (
            "observations/images/top",
            np.s_[10:],
            paint([7]),
            [0],
            f"0.hdf5 (47% of the sampled frames): Camera '{TOP}' is frozen",
        ),
    ],
)
def test_oddities_name_the_episode_and_dimension(raw, key, where, value, episodes, message):
    def change(episode, arrays):
        if episode in episodes:
            arrays.setdefault(key, paint(ids(episode, 20)))[where] = value

    (finding,) = oddities(raw, change)
    assert message in finding


def test_duplicates_and_outlying_lengths(raw):
    add_aloha(raw, 1, 20, name="episode_9.hdf5", **lively(1))
    assert oddities(raw, lengths=(20, 20, 3, 22, 19)) == [
        "episode_9.hdf5: A duplicate of episode_1.hdf5.",
        "episode_2.hdf5 (3 frames): An outlying length, where 20 frames is usual.",
    ]


def test_a_clock_that_stands_still_for_most_of_an_episode(raw):
    write_hdf5(raw / "a.h5", {"action": vectors(0, 20), "timestamp": np.minimum(np.arange(20), 4) / 30})
    findings = findings_in(raw)
    assert any("a step of 0 before frame 5" in finding for finding in findings)


def demonstration(seed, length=240, idle=0, shift=0):
    """Four joints and a gripper of a leader arm, and a follower that lags and is noisy."""
    rng, time = np.random.default_rng(seed), np.clip(np.arange(length + idle) - idle, 0, None)[:, None] / length
    joints = np.sin(time * rng.uniform(5, 7, 4) + np.arange(4) + rng.normal(0, 0.2, 4)) * [1, 0.5, 0.8, 0.3] + [
        shift,
        0,
        0,
        0,
    ]
    action = np.c_[joints, (time > 0.4) & (time < 0.8)]
    state = np.r_[action[:1], action[:1], action[:-2]] + rng.normal(0, 0.001, action.shape)
    return {"action": action.astype(np.float32), "state": state.astype(np.float32)}


def spoiled(kind):
    arrays = demonstration(3, idle=120 * (kind == "idle_start"), shift=6 * (kind == "outlying_motion"))
    if kind == "jump":
        arrays["state"][100::30, 2] += 1.5
    elif kind == "unfollowed_action":
        arrays["state"][120:, 1] = arrays["state"][120, 1]
    elif kind == "at_limit":
        arrays["action"][:, 0] = arrays["state"][:, 0] = np.minimum(np.linspace(-1, 3.4, 240), 1.2)
    elif kind == "never_moves":
        arrays = {key: np.repeat(rows[:1], 240, axis=0) * 0 + rows.mean(axis=0) for key, rows in arrays.items()}
    return arrays


@pytest.mark.parametrize("unit", [1, 57.3])
@pytest.mark.parametrize(
    ("kind", "feature", "frames", "dimension"),
    [
        (None, None, (), None),
        ("idle_start", None, range(112, 123), None),
        ("never_moves", None, [None], None),
        ("jump", "observation.state", [100, 101], 2),
        ("unfollowed_action", "observation.state", range(120, 200), 1),
        ("at_limit", "action", [120], 0),
        ("outlying_motion", "action", [None], 0),
    ],
)
def test_a_planted_fault_is_the_only_finding(raw, out, kind, feature, frames, dimension, unit):
    for number in range(10):
        arrays = spoiled(kind) if number == 3 else demonstration(number)
        write_hdf5(raw / f"take_{number + 20}.h5", {key: rows * np.float32(unit) for key, rows in arrays.items()})
    result = convert(raw).result
    found = [(finding.kind, finding.source, finding.episode, finding.feature) for finding in result.findings]
    assert found == [(kind, "take_23.h5", 3, feature)] * bool(kind)
    for spot in (remark.spot for remark in result._remarks if remark.spot):
        assert (spot.frame in frames, spot.dimension) == (True, dimension)


def test_wrapped_angles_flipped_quaternions_and_habits_are_no_jumps(raw):
    for number in range(6):
        arrays = demonstration(number)
        arrays["state"][150:, 3] += 2
        if number == 0:
            arrays["action"][100:, 0] -= 2 * np.pi
        if number == 1:
            turns = Rotation.from_rotvec(1 + arrays["action"][:, :3] / 5).as_quat()
            arrays["action"][:, :4] = turns * np.where(np.arange(240) < 50, 1, -1)[:, None]
        write_hdf5(raw / f"{number}.h5", arrays)
    assert "jump" not in {finding.kind for finding in convert(raw).result.findings}


def test_every_command_names_the_source_and_an_append_examines_only_itself(raw, out, tmp_path, monkeypatch):
    for number in range(4):
        arrays = spoiled("jump") if number == 1 else demonstration(number + 4)
        write_hdf5(raw / f"episode_{number + 7}.h5", arrays | {"top": paint(ids(number, 240), (8, 8))})
    done = command("convert", raw, out, "--fps", 30, "--workers", 0)
    assert ("finding: episode_8.h5 (from " in done.stderr, "robodata review" in done.stdout) == (True, True)
    examined, profile = [], summaries.profile
    monkeypatch.setattr(summaries, "profile", lambda rows: examined.append(1) or profile(rows))
    write_hdf5(raw / "episode_20.h5", demonstration(20) | {"top": paint(ids(9, 240), (8, 8))})
    small = tmp_path / "small"
    for words in (("convert", raw, out, "--fps", 30), ("crop", out, small, "--no-resize")):
        (finding,) = command(*words, "--workers", 0, "--json").objects[0]["findings"]
        assert list(finding) == ["kind", "source", "episode", "feature", "message"]
        assert (finding["source"], finding["episode"]) == ("episode_8.h5", 1)
    assert ([finding.source for finding in inspect(small, workers=0).findings], len(examined)) == (["episode_8.h5"], 1)
    (small / "meta/robodata.json").unlink()
    (finding,) = inspect(small, workers=0).findings
    assert convert(small, tmp_path / "clean", {"exclude": [finding.source]}).result.findings == []
    assert convert(raw, settings={"exclude": ["episode_8.h5"]}).result.findings == []


@pytest.mark.parametrize("name", ["lerobot-rebot", "lerobot-studio", "lerobot-v20-groot", "lerobot-v21"])
def test_public_datasets_have_no_finding_on_any_episode(samples, name):
    assert [finding for finding in inspect(samples / name, workers=0).findings if finding.source] == []


@pytest.mark.parametrize("storage", ["video", "image"])
def test_the_repeats_of_a_higher_rate_are_no_freeze(raw, storage):
    add_aloha(raw, 0, 10)
    add_aloha(raw, 1, 10, **{"observations/images/top": paint(np.minimum(ids(1, 10), 1004))})
    result = convert(raw, settings={"resample": 10, "cameras": {"*": {"storage": storage}}}, fps=3).result
    assert [(each.episode, each.feature) for each in result.findings if each.kind == "frozen_camera"] == [(1, TOP)]
