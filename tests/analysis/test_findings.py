"""Each kind of finding names its source, and sound data raises none."""

import numpy as np
import pytest

from robodata_pipelines.analysis.findings import find_oddities
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.remarks import Level, sentences
from robodata_pipelines.storage.places import locate
from tests.support.reading import convert
from tests.support.recordings import TOP, add_aloha, ids, paint, vectors, write_hdf5


def lively(episode, length=20):
    rng = np.random.default_rng(episode)
    arrays = {
        key: rng.normal(size=(length, 4)).astype(np.float32)
        for key in ("action", "observations/qpos", "observations/qvel")
    }
    return arrays | {"timestamp": 1.7e9 + np.arange(length) / 30}


def findings_in(raw):
    return sentences(find_oddities(Dataset(locate(convert(raw).root))), Level.FINDING)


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
