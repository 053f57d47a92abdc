"""What was never stored is never taken for zeros in silence."""

import json
import re
import shutil

import numpy as np
import pytest
import zarr

from robodata_pipelines import RobodataError
from tests.support.reading import Output, command, convert
from tests.support.recordings import (
    THREE,
    add_aloha,
    aloha_arrays,
    buffer,
    buffer_arrays,
    vectors,
    write_hdf5,
    write_zarr,
)

TWO = [(0, 4), (1, 4)]


def preallocated(episode, keys):
    return {
        key: np.concatenate([array, np.zeros((12, *array.shape[1:]), array.dtype)])
        for key, array in aloha_arrays(episode, 8).items()
        if re.search(keys, key)
    }


def test_a_recorder_that_stopped_early_in_arrays_of_a_fixed_size(raw, out):
    add_aloha(raw, 0, 20)
    write_hdf5(raw / "episode_1.hdf5", preallocated(1, ""))
    done = command("convert", raw, out, "--fps", 30, "--workers", 0)
    assert (done.returncode, Output(out).holds([(0, 20)])) == (3, True)
    assert "episode_1.hdf5: its numbers and pictures are all zero from row 8 of 20" in done.stderr


def test_without_a_camera_a_jump_to_zero_confirms_that(raw):
    file = write_hdf5(raw / "a.h5", preallocated(1, "action|qpos"))
    with pytest.raises(RobodataError, match=r"all zero from row 8 of 20.*missing_chunks"):
        convert(file)
    assert "a.h5 (from row 8 of 20)" in convert(file, settings={"missing_chunks": "zeros"}).remarks
    homing = np.linspace(1, -1, 20).clip(0)[:, None] * [1, 2]
    assert convert(write_hdf5(raw / "b.h5", {"action": homing, "qpos": homing}), raw / "../b").lengths == [20]


def test_an_action_at_rest_is_no_fault(raw):
    add_aloha(raw, 0, 20, **preallocated(0, "action"))
    assert not convert(raw).result.warnings


@pytest.mark.parametrize(("written", "declared"), [("/", None), ("/", "."), (".", "/")])
@pytest.mark.parametrize("zipped", [False, True])
def test_chunks_are_found_whatever_separator_is_declared(raw, tmp_path, written, declared, zipped):
    path = buffer(
        (tmp_path if zipped else raw) / "a.zarr", THREE, chunk_key_encoding={"name": "v2", "separator": written}
    )
    for file in path.glob("data/*/.zarray"):
        metadata = json.loads(file.read_text()) | {"dimension_separator": declared}
        file.write_text(
            json.dumps({key: value for key, value in metadata.items() if value or key != "dimension_separator"})
        )
    if zipped:
        shutil.make_archive(raw / "a.zarr", "zip", path)
    assert convert(raw).holds(THREE)


@pytest.mark.parametrize("key", ["action", "top", "force"])
def test_an_array_without_any_chunk(raw, key):
    path = write_zarr(raw / "a.zarr", buffer_arrays(TWO) | {"force": vectors(5, 8)}, [4, 8])
    for chunk in (path / "data" / key).glob("[0-9]*"):
        chunk.unlink()
    assert f"'{key}' has no chunk stored" in convert(raw).remarks


@pytest.mark.parametrize("chunk", ["top/1.0.0.0", "state/1.0"])
def test_a_missing_chunk_of_pictures_or_states_sets_its_episode_aside(raw, chunk):
    (buffer(raw / "a.zarr", TWO) / "data" / chunk).unlink()
    output = convert(raw)
    assert (output.holds(TWO[:1]), "missing_chunks: zeros" in output.result.rejected[0].reason) == (True, True)
    output = convert(raw, settings={"missing_chunks": "zeros"})
    assert (output.lengths, "is in part not stored" in output.remarks) == ([4, 4], True)


@pytest.mark.parametrize("index", ["start", "end"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_shard_that_is_cut_short(raw, index, kept):
    group, top = zarr.open_group(buffer(raw / "a.zarr", TWO, version=3)), buffer_arrays(TWO)["top"]
    shards = {"shape": (4, 32, 48, 3), "index_location": index}
    group.create_array("data/top", data=top, chunks=(1, 32, 48, 3), shards=shards, compressors=None, overwrite=True)
    shard = raw / "a.zarr/data/top/c/1/0/0/0"
    shard.write_bytes(shard.read_bytes()[: int(kept * shard.stat().st_size)])
    output = convert(raw)
    assert (output.holds(TWO[:1]), [rejected.source for rejected in output.result.rejected]) == (True, ["a.zarr:1"])


def test_a_chunk_that_a_shard_lacks(raw):
    group, top = zarr.open_group(buffer(raw / "a.zarr", TWO, version=3)), buffer_arrays(TWO)["top"]
    group.create_array(
        "data/top", shape=top.shape, dtype="u1", chunks=(2, 32, 48, 3), shards=top.shape, overwrite=True
    )[:6] = top[:6]
    assert convert(raw).holds(TWO[:1])


def test_both_kinds_of_metadata_are_read_as_zarr_reads_them(raw):
    from zarr.metadata.migrate_v3 import migrate_v2_to_v3

    path = buffer(raw / "a.zarr", TWO, attrs={"task": "Old."})
    migrate_v2_to_v3(input_store=zarr.storage.LocalStore(path))
    group = zarr.open_group(path, zarr_format=3)
    group.attrs["task"] = "New."
    for key, values in buffer_arrays([(2, 3)]).items():
        group[f"data/{key}"].append(values)
    group["meta/episode_ends"].append(np.array([11]))
    output = convert(raw)
    assert (output.holds([*TWO, (2, 3)]), output.tasks[0]) == (True, "New.")
