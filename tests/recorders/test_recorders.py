"""The recorders, the replay buffer and the sampler."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from robodata_pipelines import Hdf5Recorder, ReplayBuffer, RobodataError, SequenceSampler, ZarrRecorder
from tests.support.reading import convert
from tests.support.recordings import aloha, buffer, buffer_arrays, encoded, ids, paint, vectors, write_hdf5

recorders = pytest.mark.parametrize("recorder", [ZarrRecorder, Hdf5Recorder])
TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float16", "float32", "float64"]


@st.composite
def recordings(draw):
    lengths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
    columns = draw(st.lists(st.tuples(st.sampled_from(TYPES), shapes), min_size=1, max_size=3))
    size = draw(st.tuples(st.integers(1, 40), st.integers(1, 40)))
    episodes = []
    for length in lengths:
        episode = {f"k{n}": draw(arrays.arrays(dtype, (length, *shape))) for n, (dtype, shape) in enumerate(columns)}
        rng = np.random.default_rng(draw(st.integers(0, 99)))
        shades = rng.integers(0, 256, (length, 1, 1, 3), np.uint8)
        pictures = {"rgb": np.tile(shades, (1, *size, 1)), "img": rng.integers(0, 256, (length, *size, 3), np.uint8)}
        episodes.append(episode | pictures | {"action": vectors(0, length)})
    return episodes


@pytest.mark.slow
@recorders
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(episodes=recordings(), by_step=st.booleans())
def test_what_is_recorded_comes_back_from_the_dataset(tmp_path_factory, recorder, episodes, by_step):
    raw = tmp_path_factory.mktemp("property") / "raw"
    with recorder(raw, fps=25) as writer:
        for episode in episodes:
            if by_step:
                for step in range(len(episode["action"])):
                    writer.add_step({key: rows[step] for key, rows in episode.items()})
                writer.end_episode()
            else:
                writer.add_episode(episode)
    output = convert(raw, fps=None, settings={"cameras": {"img": {"storage": "image"}}})
    whole = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    assert output.lengths == [len(episode["action"]) for episode in episodes]
    assert np.array_equal(output["observation.images.img"], whole["img"])
    assert np.abs(output["observation.images.rgb"] - whole["rgb"].astype(int)).mean() < 6
    for key in (key for key in whole if key.startswith("k")):
        stored = output[f"observation.{key}"]
        assert stored.dtype == (np.float32 if whole[key].dtype == np.float16 else whole[key].dtype)
        assert output.features[f"observation.{key}"]["shape"] == list(whole[key].shape[1:] or [1])
        assert np.array_equal(stored.reshape(whole[key].shape), whole[key], equal_nan=True)


@recorders
def test_discarding_resuming_and_facts(raw, recorder):
    with recorder(raw / "takes", fps="29.97", task="Pick.") as writer:
        writer.add_step({"other": 1.0})
        writer.discard_episode()
        writer.add_episode(buffer_arrays([(0, 5)]), success=True)
        writer.add_episode(buffer_arrays([(1, 3)]), success=False)
        for step in range(900):
            writer.add_step(
                {key: rows[0] for key, rows in buffer_arrays([(9, 1)]).items()} | {"action": np.float32([step] * 4)}
            )
    with recorder(raw / "takes", fps="29.97") as writer:
        writer.add_episode(buffer_arrays([(2, 4)]), task="Place.", success=True)
        assert writer.n_episodes == 3
    output = convert(raw, fps=None, settings={"only_successful": True})
    assert output.holds([(0, 5), (2, 4)])
    assert (output.info["fps"], output.tasks[4:6]) == (29.97, ["Pick.", "Place."])


@recorders
@pytest.mark.parametrize(
    "step",
    [{"a": [1, 2, 3]}, {"b": [1, 2]}, {"a": [0.5, 1]}, {"a": ["x", "y"]}, {"../a": [1, 2]}, {"a": [[1], [1, 2]]}],
)
def test_a_wrong_step_is_refused_and_the_take_goes_on(raw, recorder, step):
    with recorder(raw / "takes") as writer:
        reused = np.array([1, 2])
        writer.add_step({"a": reused})
        with pytest.raises(RobodataError):
            writer.add_step(step)
        reused += 2
        writer.add_step({"a": reused})
        writer.end_episode()
    assert ReplayBuffer.open(raw)["a"][:].tolist() == [[1, 2], [3, 4]]


@recorders
def test_memory_is_bounded(raw, recorder):
    picture = np.zeros((480, 640, 3), np.uint8)
    with recorder(raw / "takes") as writer:
        tracemalloc.start()
        for _ in range(100):
            writer.add_step({"img": picture})
        writer.end_episode()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 25 * picture.nbytes


CRASH = """
import os, sys, robodata_pipelines
from tests.support.recordings import buffer_arrays
writer = getattr(robodata_pipelines, sys.argv[1])(sys.argv[2], fps=10)
writer.add_episode(buffer_arrays([(0, 5)]))
take = buffer_arrays([(1, 999)])
for step in range(999):
    writer.add_step({key: rows[step] for key, rows in take.items()})
os.kill(os.getpid(), 9)
"""


@recorders
@pytest.mark.slow
def test_a_crash_loses_only_the_take_in_progress(raw, recorder):
    assert subprocess.run([sys.executable, "-c", CRASH, recorder.__name__, raw / "takes"]).returncode == -9
    output = convert(raw, fps=None)
    assert output.holds([(0, 5)])
    assert not output.result.rejected
    with recorder(raw / "takes", fps=10) as writer:
        writer.add_episode(buffer_arrays([(2, 4)]))
    assert convert(raw, fps=None).holds([(0, 5), (2, 4)])


@pytest.mark.slow
def test_zarr_2_reads_the_buffer_as_diffusion_policy_does(raw, old_readers):
    subprocess.run([sys.executable, "-c", CRASH, "ZarrRecorder", raw / "takes"])
    script = """
import sys, zarr
root = zarr.open(sys.argv[1], "r")
ends, action = root["meta/episode_ends"][:], root["data/action"]
assert all(array.shape[0] == ends[-1] for _, array in root["data"].items())
print(zarr.__version__[0], ends.dtype, ends.tolist(), action[:, 0].tolist(), action.compressor.cname)
"""
    assert old_readers(script, raw / "takes") == "2 int64 [5] [0.0, 1.0, 2.0, 3.0, 4.0] zstd"


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_buffer_indexes_like_numpy(raw, in_memory):
    opened = pickle.loads(pickle.dumps(ReplayBuffer.open(aloha(raw), ["action"], in_memory)))
    expected = np.concatenate([vectors(*episode) for episode in enumerate((6, 7, 5))])
    assert (list(opened), opened.n_episodes, opened["action"].shape) == (["action"], 3, (18, 4))
    for index in (
        3,
        -1,
        slice(4, 15),
        slice(None, None, -2),
        (slice(5, 8), 1),
        [17, 0, 6],
        (..., 0),
        expected[:, 1] > 0,
        (2, 3),
    ):
        assert np.array_equal(opened["action"][index], expected[index])
    assert np.array_equal(opened.get_episode(-2)["action"], vectors(1, 7))
    with pytest.raises(IndexError):
        opened["action"][18]
    with pytest.raises(RobodataError, match="Did you mean 'action'"):
        ReplayBuffer.open(raw, ["actoin"])


def test_the_buffer_decodes_and_warns_of_bad_episodes(raw):
    arrays = {"traj_0/actions": vectors(0, 3), "traj_0/obs/rgb": encoded(paint(ids(0, 4)), "PNG")}
    write_hdf5(raw / "a.h5", arrays | {"traj_1/actions": vectors(1, 9), "traj_1/obs/rgb": arrays["traj_0/obs/rgb"]})
    with pytest.warns(UserWarning, match="traj_1"):
        assert np.array_equal(ReplayBuffer.open(raw)["obs/rgb"], paint(ids(0, 3)))


def test_windows(raw):
    opened = ReplayBuffer.open(buffer(raw / "a.zarr", [(0, 10), (1, 10), (2, 10)]))
    sampler = SequenceSampler(opened, 16, pad_before=1, pad_after=7)
    windows = [sampler.sample_sequence(index)["action"][:, 0].tolist() for index in range(len(sampler))]
    assert windows == [
        [1000 * e + min(max(start + n, 0), 9) for n in range(16)] for e in range(3) for start in (-1, 0, 1)
    ]
    masked = SequenceSampler(opened, 9, episode_mask=[False, True, False])
    assert [masked.sample_sequence(index)["state"][0, 0] for index in range(len(masked))] == [1000, 1001]
    assert len(SequenceSampler(opened, 11)) == 0
    with pytest.raises(IndexError):
        masked.sample_sequence(2)


@recorders
@pytest.mark.parametrize("name", ["file", "file/takes"])
def test_a_file_in_the_way(tmp_path, recorder, name):
    (tmp_path / "file").write_text("Mine.")
    with pytest.raises(RobodataError, match="another path"):
        recorder(tmp_path / name)
    assert (tmp_path / "file").read_text() == "Mine."
