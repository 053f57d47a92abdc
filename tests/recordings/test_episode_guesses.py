"""A guess about where episodes are is checked against the data, and where two readings fit, a setting decides."""

import shutil

import numpy as np
import pytest

from robodata_pipelines import RobodataError
from tests.support.reading import convert
from tests.support.recordings import THREE, aloha_arrays, buffer, buffer_arrays, paint, vectors, write_hdf5


def numbered(raw, form, lengths, **beside):
    episodes = list(enumerate(lengths))
    arrays = {
        form.format(key=key, n=n): array
        for n, length in episodes
        for key, array in buffer_arrays([(n, length)]).items()
    }
    write_hdf5(raw / "a.h5", arrays | beside)
    return episodes


@pytest.mark.parametrize(
    ("form", "lengths"),
    [
        ("{key}_{n}", [20] * 4),
        ("{key}{n}", [5, 7]),
        ("ep{n}_{key}", [5, 5]),
        ("{key}/episode_{n}", [5, 5]),
        ("data/{key}/{n:03d}", [4] * 11),
    ],
)
def test_numbers_in_array_names(raw, form, lengths):
    episodes = numbered(raw, form, lengths, limits=np.ones((2, 4)))
    output = convert(raw)
    assert (output.holds(episodes), output["observation.state"].shape[1]) == (True, 4)


@pytest.mark.parametrize("form", ["{key}_{n}", "unit_{n}/{key}"])
def test_two_of_one_length_may_be_arms_or_episodes(raw, tmp_path, form):
    episodes = numbered(raw, form, [5, 5])
    with pytest.raises(RobodataError, match=r"`split_on: names`.*`split_on: none`"):
        convert(raw)
    assert convert(raw, settings={"split_on": "names"}).holds(episodes)
    assert convert(raw, tmp_path / "one", {"split_on": "None"})["action"].shape == (5, 8)


@pytest.mark.parametrize(
    "arrays",
    [
        {"body/action": vectors(0, 5, 3), "hands/action": vectors(0, 5, 3), "gaze/action": vectors(0, 5, 3)},
        {"joint_states/action": vectors(0, 5, 7), "tool/action": vectors(0, 5, 2), "tool/force": vectors(0, 5)},
        {f"action_{n}": vectors(n, 5)[:, 1] for n in range(9)},
        {f"robot{n}_action": vectors(n, 5, 3) for n in range(3)},
        {f"action_{n}": vectors(n, 5, 3) for n in range(3)} | {"top": paint(range(5))},
        {
            f"{letter}/{key}": values
            for letter in "abc"
            for key, values in (("action", vectors(0, 5, 3)), ("t", 1.7e9 + np.arange(5)))
        },
    ],
)
def test_parts_of_one_episode(raw, arrays):
    assert convert(write_hdf5(raw / "a.h5", arrays))["action"].shape == (5, 9)


def test_times_of_day_tell_like_groups_apart(raw):
    arrays = {f"{name}/action": vectors(n, 5) for n, name in enumerate(("pick", "place"))}
    clocks = {"pick/time": 1.7e9 + np.arange(5), "place/time": 1.7e9 + 60 + np.arange(5)}
    assert convert(write_hdf5(raw / "a.h5", arrays | clocks)).lengths == [5, 5]


def test_arms_of_unequal_length_are_not_episodes(raw):
    write_hdf5(raw / "a.h5", {"left_arm/action": vectors(0, 9), "right_arm/action": vectors(0, 7)})
    with pytest.raises(RobodataError, match="unequal lengths"):
        convert(raw)


@pytest.mark.parametrize("version", [2, 3])
def test_a_buffer_without_meta(raw, version):
    shutil.rmtree(buffer(raw / "pusht.zarr", THREE, version=version) / "meta")
    with pytest.raises(RobodataError, match=r"episode_ends.*`split_on: none`"):
        convert(raw)
    assert convert(raw, settings={"split_on": "none"}).lengths == [18]


def test_a_counter_that_starts_again(raw):
    write_hdf5(raw / "a.h5", buffer_arrays(THREE) | {"step": np.r_[:6, :7, :5]})
    with pytest.raises(RobodataError, match=r"starts again at row 6.*`split_on: step`"):
        convert(raw)
    assert convert(raw, settings={"split_on": "step"}).holds(THREE)


@pytest.mark.parametrize("inside", ["", "export/day 1"])
def test_a_zip_of_two_buffers(raw, tmp_path, inside):
    episodes = [(0, 3), (1, 4), (2, 5), (3, 3)]
    buffer(tmp_path / "zipped" / inside / "b10.zarr", episodes[2:], version=3, attrs={"task": "Second."})
    buffer(tmp_path / "zipped" / inside / "b9.zarr", episodes[:2], attrs={"episode_tasks": ["One.", "Two."]})
    shutil.make_archive(raw / "both", "zip", tmp_path / "zipped")
    output = convert(raw)
    assert (output.holds(episodes), list(dict.fromkeys(output.tasks))) == (True, ["One.", "Two.", "Second."])


def test_two_buffers_in_one_file(raw):
    arrays = {
        f"{name}/data/{key}": array
        for name, episodes in (("a", THREE[:2]), ("b", THREE[2:]))
        for key, array in buffer_arrays(episodes).items()
    }
    ends = {"a/meta/episode_ends": np.array([6, 13]), "b/meta/episode_ends": np.array([5])}
    assert convert(write_hdf5(raw / "all.h5", arrays | ends)).holds(THREE)


def test_two_arms_in_a_file_that_is_named_as_one_episode(raw):
    arrays = {f"{key}_{n}": vectors(n, 5) for n in (0, 1) for key in ("action", "observations/qpos")}
    assert convert(write_hdf5(raw / "episode_7.h5", arrays))["action"].shape == (5, 8)


def test_evidence_for_both_readings_is_a_refusal(raw):
    names = ("push_left_0", "push_left_1", "push_right_0")
    write_hdf5(raw / "a.h5", {f"{name}/{key}": array for name in names for key, array in aloha_arrays(0, 4).items()})
    with pytest.raises(RobodataError, match="split_on: names"):
        convert(raw)
