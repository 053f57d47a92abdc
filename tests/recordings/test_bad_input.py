"""A bad episode is set aside with its file, key and reason, and the rest is published."""

import json

import h5py
import numpy as np
import pytest
import zarr

from robodata_pipelines import RobodataError, pixels
from tests.support.reading import convert, snapshot
from tests.support.recordings import (
    add_aloha,
    aloha,
    aloha_arrays,
    buffer,
    buffer_arrays,
    encoded,
    ids,
    padded,
    paint,
    vectors,
    write_hdf5,
    write_zarr,
)

KEY = "observations/images/top"


def truncated(raw):
    file = add_aloha(raw, 1)
    file.write_bytes(file.read_bytes()[:20000])


def interrupted(raw):
    with h5py.File(add_aloha(raw, 1, **{KEY: None}), "a") as file:
        file.create_dataset(KEY, (6, 32, 48, 3), np.uint8, chunks=(1, 32, 48, 3))[:3] = 9


def cut_jpeg(raw):
    frames = encoded(np.random.default_rng(0).integers(0, 255, (6, 32, 48, 3), np.uint8))
    add_aloha(raw, 1, **{KEY: padded([*frames[:4], frames[4][:900], frames[5]])})


def huge(shape, **options):
    def make(raw):
        with h5py.File(add_aloha(raw, 1, **{KEY: None}), "a") as file:
            file.create_dataset(KEY, shape, np.uint8, chunks=True, **options)

    return make


FAULTS = {
    "truncated": (truncated, "cannot be read"),
    "empty": (lambda raw: (raw / "episode_1.hdf5").touch(), "cannot be read"),
    "no arrays": (lambda raw: write_hdf5(raw / "episode_1.hdf5", {}), "no arrays"),
    "no steps": (lambda raw: add_aloha(raw, 1, 0), "no arrays with rows"),
    "a picture short": (lambda raw: add_aloha(raw, 1, 10, **{KEY: paint(ids(1, 9))}), f"'{KEY}' has 9"),
    "an action short": (lambda raw: add_aloha(raw, 1, action=vectors(1, 5)), "one row more"),
    "another type": (lambda raw: add_aloha(raw, 1, action=vectors(1, 6).astype(float)), "'action' (action) is float64"),
    "another size": (lambda raw: add_aloha(raw, 1, size=(16, 16)), "(16, 16, 3)"),
    "a camera less": (lambda raw: add_aloha(raw, 1, **{KEY: None}), f"lacks '{KEY}'"),
    "a camera more": (lambda raw: add_aloha(raw, 1, side=paint(ids(1, 6))), "has 'side'"),
    "interrupted": (interrupted, "never written"),
    "cut JPEG": (cut_jpeg, f"'{KEY}', row 4"),
    "wide pictures": (huge((6, 20_000, 64, 3)), "limit"),
    "vast pictures": (huge((6, 100_000, 100_000, 3)), "limit"),
    "endless": (huge((10**12, 32, 48, 3)), "limit"),
    "deep": (lambda raw: add_aloha(raw, 1, **{"a/" * 40 + "x": vectors(1, 6)}), "nested beyond the limit"),
    "many keys": (
        lambda raw: add_aloha(raw, 1, **{f"k{n}": np.ones(6) for n in range(2100)}),
        "keys, beyond the limit",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_set_aside(raw, fault):
    make, reason = FAULTS[fault]
    add_aloha(raw, 0)
    add_aloha(raw, 2)
    make(raw)
    before = snapshot(raw)
    output = convert(raw)
    assert output.holds([(0, 6), (2, 6)])
    assert [rejected.source for rejected in output.result.rejected] == ["episode_1.hdf5"]
    assert reason in output.result.rejected[0].reason
    assert snapshot(raw) == before


@pytest.mark.parametrize("fault", [truncated, cut_jpeg])
def test_strict_or_nothing_usable_publishes_nothing(raw, out, fault):
    fault(raw)
    with pytest.raises(RobodataError, match=r"no usable episode.*episode_1\.hdf5"):
        convert(raw)
    add_aloha(raw, 0)
    with pytest.raises(RobodataError, match=r"strict.*episode_1\.hdf5"):
        convert(raw, strict=True)
    assert not out.exists()


def test_the_rate_is_never_guessed(raw):
    with pytest.raises(RobodataError, match=r"never guessed.*fps:"):
        convert(aloha(raw), fps=None)


def test_stray_files_cause_no_trouble(raw):
    add_aloha(raw, 0, name="第一 回.HDF5")
    for name in (".DS_Store", "._episode_0.hdf5", "notes.txt", "preview.mp4", "backup.zip", "metadata.json"):
        (raw / name).write_bytes(b"\0junk")
    output = convert(raw)
    assert output.holds([(0, 6)])
    assert not output.result.rejected


def test_a_name_that_is_not_unicode_is_set_aside(raw):
    add_aloha(raw, 1).rename(raw / "caf\udce9.hdf5")
    add_aloha(raw, 0)
    output = convert(raw)
    assert output.holds([(0, 6)])
    assert "UTF-8" in output.result.rejected[0].reason


def test_links_are_followed_only_inside_the_folder(raw, tmp_path):
    outside = write_hdf5(tmp_path / "outside.h5", aloha_arrays(7, 6))
    write_hdf5(raw / "parts/pictures.h5", {"all": paint(ids(0, 6))})
    links = {
        KEY: h5py.ExternalLink("parts/pictures.h5", "/all"),
        "relative": h5py.ExternalLink("../outside.h5", "/action"),
        "absolute": h5py.ExternalLink(str(outside), "/"),
        "through": h5py.SoftLink("/absolute/action"),
        "circle": h5py.SoftLink("/"),
        "again": h5py.SoftLink("/observations/qvel"),
    }
    with h5py.File(add_aloha(raw, 0, **links), "a") as file:
        file.create_dataset("elsewhere", (6,), np.uint8, external=[(str(outside), 0, 6)])
    (raw / "episode_1.hdf5").symlink_to(outside)
    output = convert(raw)
    assert output.holds([(0, 6)])
    assert np.array_equal(output["observation.again"], output["observation.qvel"])
    assert not [
        name
        for name in output.features
        if any(word in name for word in ("relative", "absolute", "through", "elsewhere"))
    ]
    assert "Each of 'absolute', 'relative', 'through' is left out" in output.remarks
    assert [rejected.source for rejected in output.result.rejected] == ["episode_1.hdf5"]


def test_a_pickle_codec_is_never_run(raw):
    path = buffer(raw / "a.zarr", [(0, 5)])
    metadata = json.loads((path / "data/state/.zarray").read_text())
    (path / "data/state/.zarray").write_text(json.dumps(metadata | {"filters": [{"id": "pickle"}]}))
    output = convert(raw)
    assert "observation.state" not in output.features
    assert "unpickling" in output.remarks


@pytest.mark.parametrize("ends", [[6, 11, 20], [6, 11, 0], [6, 11, 11]])
def test_a_last_end_that_does_not_fit(raw, ends):
    output = convert(write_zarr(raw / "a.zarr", buffer_arrays([(0, 6), (1, 5), (2, 3)]), ends))
    assert output.holds([(0, 6), (1, 5)])
    assert [rejected.source for rejected in output.result.rejected] == ["a.zarr:2"]


def test_rows_after_the_last_end_are_reported(raw):
    output = convert(write_zarr(raw / "a.zarr", buffer_arrays([(0, 6), (1, 5)]), [6]))
    assert output.holds([(0, 6)])
    assert "after the last episode end" in output.remarks


@pytest.mark.parametrize("rows", [33, 13])
def test_a_buffer_whose_camera_does_not_line_up_is_refused(raw, rows):
    write_zarr(raw / "a.zarr", buffer_arrays([(0, 6), (1, 5)]) | {"top": paint(np.arange(rows))}, [6, 11])
    with pytest.raises(RobodataError, match=f"'top' has {rows} rows"):
        convert(raw)
    assert convert(raw, settings={"drop": "top"}).lengths == [6, 5]


@pytest.mark.parametrize("version", [2, 3])
def test_a_chunk_that_is_cut_short(raw, version):
    path = buffer(raw / "a.zarr", [(0, 4), (1, 4)], version=version)
    chunk = path / ("data/top/1.0.0.0" if version == 2 else "data/top/c/1/0/0/0")
    chunk.write_bytes(chunk.read_bytes()[:-9])
    output = convert(raw)
    assert output.holds([(0, 4)])
    assert "top" in output.result.rejected[0].reason


def test_a_buffer_without_its_ends_is_not_one_long_episode(raw):
    del zarr.open_group(buffer(raw / "a.zarr", [(0, 4), (1, 4)]))["meta/episode_ends"]
    with pytest.raises(RobodataError, match="episode_ends"):
        convert(raw)


def test_a_jpeg_with_an_unknown_sampling():
    (content,) = encoded(paint([0]))
    at = content.index(b"\xff\xc0") + 11
    with pytest.raises(RobodataError, match="cannot be decoded"):
        pixels.decode(content[:at] + b"\x33" + content[at + 1 :])
