"""Real public recordings give their known answers, with nothing set but the rate."""

import shutil

import h5py
import numpy as np
import pytest
import zarr

from robodata_pipelines import stats, verify
from tests.support.lerobots import NEW, OLD
from tests.support.reading import Output, command, convert, crop, snapshot

NAMES = {"actions": "action", "rewards": "next.reward", "obs": "observation.state", "observations": "observation.state"}
NAMES |= dict.fromkeys(("terminated", "terminations", "terminals"), "next.done") | {"success": "next.success"}
NAMES |= dict.fromkeys(("truncated", "truncations"), "next.truncated")


def loads_in_both(lerobots, output):
    last = sum(output.lengths) - 1
    for release in (OLD, NEW):
        read = lerobots(release).read(output.root, [0, last])
        assert (read["episodes"], read["frames"]) == (len(output.lengths), last + 1)
        assert np.array_equal(read["action"], output["action"][[0, last]].astype(np.float32))


@pytest.mark.parametrize(
    ("folder", "file", "prefix", "episodes", "frames"),
    [
        ("maniskill", "trajectory.h5", "traj_", 2, 100),
        ("minari", "human-v2/data/main_data.hdf5", "episode_", 25, 6729),
        ("d4rl", "maze2d-umaze-v1.hdf5", None, 137, 10_000),
    ],
)
def test_hdf5(samples, lerobots, out, folder, file, prefix, episodes, frames):
    assert command("convert", samples / folder, out, "--fps", 20, "--workers", 0).returncode == 0
    output = Output(out)
    assert (len(output.lengths), sum(output.lengths)) == (episodes, frames)
    with h5py.File(samples / folder / file, locking=False) as source:
        groups = [source[f"{prefix}{number}"] for number in range(episodes)] if prefix else [source]
        keys = []
        groups[0].visititems(lambda key, node: keys.append(key) if isinstance(node, h5py.Dataset) else None)
        for key in keys:
            values = np.concatenate([group[key][: len(group["actions"])] for group in groups])
            stored = output[NAMES.get(key, f"extra.{key.replace('/', '.')}")]
            assert (stored.dtype, stored.tobytes()) == (values.dtype, values.tobytes())
        if not prefix:
            assert np.cumsum(output.lengths)[:-1].tolist() == (np.flatnonzero(source["terminals"]) + 1).tolist()
            assert output.lengths[-1] == 159
    loads_in_both(lerobots, output)


def test_pusht(samples, lerobots, out):
    assert command("convert", samples / "pusht", out, "--fps", 10).returncode == 0
    output, source = Output(out), zarr.open_group(samples / "pusht/pusht_cchi_v7_replay.zarr", mode="r")
    assert (len(output.lengths), sum(output.lengths), output.lengths[:3]) == (206, 25_650, [161, 118, 141])
    for key in ("action", "state", "keypoint", "n_contacts"):
        assert output[key if key == "action" else f"observation.{key}"].tobytes() == source[f"data/{key}"][:].tobytes()
    assert output.features["observation.keypoint"]["shape"] == [9, 2]
    assert command("crop", out, out.with_name("cropped")).returncode == 0
    camera = "observation.images.img"
    ends = source["meta/episode_ends"][:]
    # In order: each episode's first frame, then its last. The neighbours in a dataset differ from them a lot.
    indices = np.stack([np.r_[0, ends[:-1]], ends - 1], axis=1).ravel()
    pictures = source["data/img"].oindex[indices]
    for release, kind, size in (
        (OLD, "out", 96),
        (NEW, "cropped", 128),
    ):
        lerobot, root = lerobots(release), out.with_name(kind)
        read = lerobot.read(root, indices.tolist(), keys=[camera])
        assert (read["episodes"], read["frames"]) == (206, 25_650)
        assert lerobot.column(root, "action").astype(np.float32).tobytes() == source["data/action"][:].tobytes()
        expected = lerobot.resized(pictures, (0, 0, 96, 96), (size, size))
        error = np.square(read[camera] - expected).mean(axis=(1, 2, 3))
        assert error.max() < 20
        for shift in (1, -1):
            assert (error < np.square(read[camera] - np.roll(expected, shift, axis=0)).mean(axis=(1, 2, 3))).all()


def test_ends_without_data(samples, out):
    done = command("convert", samples / "ends-without-data", out, "--fps", 10)
    assert done.returncode == 1
    assert "250 episodes" in done.stderr
    assert "no arrays" in done.stderr
    assert not out.exists()


@pytest.mark.parametrize("name", ["lerobot-rebot", "lerobot-studio"])
def test_lerobot_samples(samples, lerobots, tmp_path, out, name):
    source = Output(samples / name)
    before = snapshot(source.root)
    adopted = convert(source.root, out, fps=None)
    assert adopted.table.equals(source.table)
    assert verify(out, source.root, workers=0).frames == source.table.num_rows
    loads_in_both(lerobots, adopted)
    computed = stats(source.root, write=False, workers=0).features
    values = np.array(source.table["action"].to_pylist(), np.float64).reshape(source.table.num_rows, -1)
    assert computed["action"]["std"] == pytest.approx(values.std(axis=0))
    assert computed["action"]["q90"] == pytest.approx(np.quantile(values, 0.9, axis=0))
    assert snapshot(source.root) == before
    if name == "lerobot-rebot":
        assert "no camera" in command("crop", source.root, tmp_path / "cropped").stderr
        return
    camera = "observation.images.cam"
    assert np.ravel(computed[camera]["mean"]) == pytest.approx(source[camera].mean(axis=(0, 1, 2)) / 255)
    cropped = crop(source.root, tmp_path / "cropped", resize_size=(16, 16))
    assert cropped.table.equals(source.table)
    assert cropped.features[camera]["shape"] == [16, 16, 3]
    assert np.abs(cropped[camera] - lerobots(NEW).resized(source[camera], (0, 0, 64, 64), (16, 16))).mean() < 3
    loads_in_both(lerobots, cropped)
    copy = shutil.copytree(source.root, tmp_path / "copy", copy_function=shutil.copyfile)
    for folder in (path for path in copy.rglob("*") if path.is_dir()):
        folder.chmod(0o755)
    assert stats(copy, workers=0).features == Output(copy).stats == computed
