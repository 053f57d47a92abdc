"""lerobot is the judge: both releases read, merge, edit and train on what we write."""

import re

import numpy as np
import pytest
import yaml

from robodata_pipelines import verify
from tests.support.lerobots import NEW
from tests.support.reading import Output, convert, crop
from tests.support.recordings import TOP, WRIST, add_aloha, aloha, encoded, ids, number_in, paint, vectors, write_hdf5

backends = pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
LENGTHS = (9, 1, 14, 8, 11, 10)


def numbers(pictures):
    return [number_in(picture) for picture in pictures]


def expected(episodes):
    return np.concatenate([ids(episode, LENGTHS[episode]) for episode in episodes]).tolist()


def rolling(raw, out, **options):
    """Two cameras whose files roll over at different episodes, and several data files."""
    for episode, length in enumerate(LENGTHS):
        noise = np.random.default_rng(episode).integers(0, 25, (length, 96, 128, 3), np.uint8)
        wrist = paint(ids(episode, length) + 500, (96, 128)) + noise
        add_aloha(raw, episode, length, size=(64, 64), **{"observations/images/wrist": wrist})
    caps = {"video_files_size_in_mb": 0.008 if options.get("codec") != "av1" else 0.005, "data_files_size_in_mb": 0.008}
    output = convert(raw, out, caps | {"tasks": {"2": "Other."}}, **options)
    files = [
        [row[f"{prefix}/file_index"] for row in output.episodes]
        for prefix in (f"videos/{TOP}", f"videos/{WRIST}", "data")
    ]
    assert files[0] != files[1]
    assert min(indices[-1] for indices in files) > 0
    return output


@backends
@pytest.mark.parametrize(("codec", "fps"), [("h264", 30), ("av1", 30), ("h264", "30000/1001")])
def test_every_frame_across_roll_overs(lerobot, raw, out, backend, codec, fps):
    rolling(raw, out, codec=codec, fps=fps)
    read = lerobot.read(out, backend=backend)
    assert numbers(read[TOP]) == read["action"][:, 0].tolist() == expected(range(6))
    assert numbers(read[WRIST]) == [number + 500 for number in expected(range(6))]
    assert read["action"].tobytes() == np.concatenate([vectors(*episode) for episode in enumerate(LENGTHS)]).tobytes()
    assert read["task"] == ["raw"] * 10 + ["Other."] * 14 + ["raw"] * 29


def test_merge_and_delete(lerobot, raw, out, tmp_path):
    rolling(raw, out)
    convert(raw, tmp_path / "single", limit=2)
    lerobot.merge([out, tmp_path / "single"], tmp_path / "merged")
    merged = lerobot.read(tmp_path / "merged")
    assert numbers(merged[TOP]) == merged["action"][:, 0].tolist() == expected([0, 1, 2, 3, 4, 5, 0, 1])
    lerobot.delete(out, [2], tmp_path / "deleted")
    deleted = lerobot.read(tmp_path / "deleted")
    assert numbers(deleted[TOP]) == deleted["action"][:, 0].tolist() == expected([0, 1, 3, 4, 5])
    mean = Output(tmp_path / "deleted").stats["action"]["mean"]
    assert mean == pytest.approx(deleted["action"].mean(axis=0), rel=1e-5)


def test_ours_merges_with_lerobots_own(lerobot, raw, out, tmp_path):
    arrays = {"action": vectors(0, 4), "observations/images/top": paint(ids(0, 4), (64, 64))}
    convert(write_hdf5(raw / "a.h5", arrays), out, {"robot_type": "test_arm"}, codec="av1")
    camera = {"dtype": "video", "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    features = {"action": {"dtype": "float32", "shape": (4,), "names": None}, TOP: camera}
    lerobot.write(
        tmp_path / "own", features, [{"action": vectors(1, 3), TOP: paint(ids(1, 3), (64, 64)), "task": ["a"] * 3}]
    )
    lerobot.merge([out, tmp_path / "own"], tmp_path / "merged")
    assert numbers(lerobot.read(tmp_path / "merged")[TOP]) == [0, 1, 2, 3, 1000, 1001, 1002]


@backends
def test_late_episodes_of_a_shared_file(lerobot, raw, out, backend):
    lengths = [285 + episode % 11 for episode in range(50)]
    for episode, length in enumerate(lengths):
        write_hdf5(
            raw / f"{episode}.h5", {"action": vectors(episode, length), "top": paint(ids(episode, length), (16, 16))}
        )
    assert {episode[f"videos/{TOP}/file_index"] for episode in convert(raw).episodes} == {0}
    ends = np.cumsum(lengths)
    read = lerobot.read(out, [*(ends - lengths).tolist(), *(ends - 1).tolist()], backend)
    assert numbers(read[TOP]) == read["action"][:, 0].tolist()


@backends
@pytest.mark.parametrize(
    ("codec", "size"),
    [("h264", (96, 192)), ("h264", (720, 1280)), ("h264", (47, 63)), ("h264", (90, 160)), ("av1", (96, 192))],
)
def test_colour_chart(lerobot, raw, out, backend, codec, size):
    """A wrong matrix or range would be off by 15 levels or more."""
    colours = [
        (255, 0, 0),
        (0, 255, 0),
        (0, 0, 255),
        (255, 255, 0),
        (0, 200, 200),
        (0, 0, 0),
        (255, 255, 255),
        (190, 130, 90),
    ]
    chart = np.array(colours, np.uint8).reshape(2, 4, 3)[
        (np.arange(size[0]) * 2 // size[0])[:, None], np.arange(size[1]) * 4 // size[1]
    ]
    convert(write_hdf5(raw / "a.h5", {"action": vectors(0, 2), "top": np.stack([chart] * 2)}), out, codec=codec)
    picture = lerobot.read(out, backend=backend)[TOP][1]
    centres = picture[(np.array([1, 3]) * size[0] // 4)[:, None], np.array([1, 3, 5, 7]) * size[1] // 8]
    assert picture.shape == chart.shape
    assert np.abs(centres.reshape(8, 3) - np.array(colours)).max() <= 5


def everything(raw):
    rng = np.random.default_rng(0)
    arrays = {
        "obs/depth": rng.integers(0, 65536, (8, 32, 48), np.uint16),
        "obs/mask": rng.integers(0, 5, (8, 32, 48), np.uint8),
        "obs/cloud": rng.normal(size=(8, 512, 3)).astype(np.float32),
        "obs/grid": rng.integers(0, 9, (8, 2, 7)).astype(np.int16),
        "obs/agentview_image": encoded(paint(ids(0, 8))),
        **{
            f"obs/{dtype}": (rng.random((8, 2)) * 99).astype(dtype)
            for dtype in ("uint16", "uint32", "uint64", "float16", "bool")
        },
        "reward": rng.normal(size=(8, 1)),
    }
    for episode in range(3):
        add_aloha(raw, episode, 8, note=np.array([b"text"] * 8), **arrays)
    return arrays


def test_every_kind_of_feature_loads_and_trains(lerobot, raw, out, tmp_path):
    arrays = everything(raw)
    output = convert(raw, settings={"depth_unit": "mm", "data_files_size_in_mb": 0.3})
    assert output.episodes[-1]["data/file_index"] > 0
    read = lerobot.read(out, range(16, 24))
    assert np.array_equal(read["observation.depth"][:, 0], arrays["obs/depth"])
    assert np.array_equal(read["observation.images.mask"][..., 0], arrays["obs/mask"])
    for key in ("cloud", "grid", "uint16", "uint32", "uint64", "float16", "bool"):
        assert np.array_equal(read[f"observation.{key}"], arrays[f"obs/{key}"])
    assert read["next.reward"].tolist() == arrays["reward"][:, 0].astype(np.float32).tolist()
    assert read["index"].tolist() == list(range(16, 24))
    assert re.search(r"step:2 .*loss:\d", lerobot.train(output.result.train_command, tmp_path / "run"))


def test_arrays_of_several_axes_merge(lerobot, raw, out, tmp_path):
    cloud = np.random.default_rng(0).normal(size=(6, 512, 3)).astype(np.float32)
    add_aloha(raw, 0, cloud=cloud)
    convert(raw)
    lerobot.merge([out, out], tmp_path / "merged")
    assert np.array_equal(lerobot.read(tmp_path / "merged")["observation.cloud"], np.concatenate([cloud] * 2))


def test_default_act_trains_on_the_crop(lerobot, raw, out, tmp_path):
    convert(aloha(raw))
    command = crop(out).result.train_command
    assert "input_features" not in command
    assert re.search(r"step:2 .*loss:\d", lerobot.train(command, tmp_path / "run"))


def test_the_newest_takes_the_depth_unit(lerobots, raw, out):
    depth = np.random.default_rng(0).random((6, 20, 24), np.float32)
    add_aloha(raw, 0, depth=depth)
    convert(raw, settings={"depth_unit": "m"})
    assert np.allclose(lerobots(NEW).read(out)["observation.depth"][:, 0], depth * 1000)


@pytest.mark.slow
def test_datasets_3_reads_the_tables(raw, out, old_readers):
    everything(raw)
    convert(raw)
    verify(out, raw, workers=0)
    script = """
import sys, datasets, pyarrow.parquet
features = datasets.Features.from_arrow_schema(pyarrow.parquet.read_schema(sys.argv[1]))
print(datasets.__version__[0], type(features["observation.depth"]).__name__, features["action"].length)
"""
    assert old_readers(script, out / "data/chunk-000/file-000.parquet") == "3 Image 4"


def test_the_printed_command_trains_beside_awkward_observations(lerobot, raw, tmp_path):
    rng = np.random.default_rng(0)
    awkward = {"obs/touching": rng.random(8) > 0.5, "obs/grid": rng.random((8, 2, 3)), "obs/ticks": np.arange(8)}
    add_aloha(raw, 0, 8, commanded_pose=vectors(3, 8), **awkward)
    assert re.search(r"step:2 .*loss:\d", lerobot.train(convert(raw).result.train_command, tmp_path / "run"))


@pytest.mark.parametrize(
    ("arrays", "remedy"),
    [
        ({"action": np.arange(16).reshape(8, 2)}, "features: {action: {dtype: float32}}"),
        ({"observations/qpos": np.arange(8.0)}, "features: {observation.state: {from: [KEY, KEY]}}"),
    ],
)
def test_where_it_would_not_the_warnings_remedy_makes_it_train(lerobot, raw, tmp_path, arrays, remedy):
    add_aloha(raw, 0, 8, **arrays)
    output = convert(raw)
    assert (output.result.train_command, f"`{remedy}`" in output.remarks) == (None, True)
    output = convert(raw, tmp_path / "mended", yaml.safe_load(remedy.replace("KEY", "observations/qpos")))
    assert re.search(r"step:2 .*loss:\d", lerobot.train(output.result.train_command, tmp_path / "run"))
