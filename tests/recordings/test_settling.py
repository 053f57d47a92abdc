"""Recordings that are still being written."""

import h5py
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import ZarrRecorder
from robodata_pipelines.dataset import video_writer
from tests.support.layouts import as_buffer, as_files, as_flat, as_groups, every_layout
from tests.support.reading import Output, convert
from tests.support.recordings import THREE, add_aloha, age, aloha, aloha_arrays, buffer_arrays, ids, paint, write_hdf5


def test_new_settings_wait_for_a_published_episode_that_is_being_rewritten(raw):
    convert(aloha(raw))
    age(raw)
    add_aloha(raw, 1, 7)
    result = convert(raw, fps=10, settle_seconds=600).result
    assert (result.status, result.waiting) == ("skipped", ["episode_1.hdf5"])


def test_settling_is_by_episode(raw):
    add_aloha(raw, 0)
    age(raw)
    add_aloha(raw, 1)
    (raw / "episode_2.hdf5").write_bytes(b"\x89HDF half a file")
    result = convert(raw, settle_seconds=600).result
    assert (result.episodes, result.waiting, result.rejected) == (1, ["episode_1.hdf5", "episode_2.hdf5"], [])
    result = convert(raw).result
    assert (result.episodes, result.waiting, len(result.rejected)) == (2, [], 1)


@pytest.mark.parametrize("store", [as_groups, as_flat, as_buffer])
def test_in_a_growing_recording_only_the_last_episode_waits(raw, out, store):
    store(raw, THREE[:1])
    assert not robodata.convert(raw, out, fps=30, settle_seconds=600, workers=0).version
    store(raw, THREE)
    output = convert(raw, settle_seconds=600)
    assert output.holds(THREE[:2])
    assert len(output.result.waiting) == 1
    age(raw)
    assert convert(raw, settle_seconds=600).holds(THREE)


def test_a_recorder_can_hold_and_reopen_its_file_while_it_is_read(raw, monkeypatch):
    as_groups(raw, THREE)
    encode, numbers = video_writer.encode, iter(range(3, 9))

    def append_meanwhile(*arguments):
        number = next(numbers)
        write_hdf5(
            raw / "all.hdf5",
            {f"demo_{number}/{key}": array for key, array in buffer_arrays([(number, 4)]).items()},
            mode="a",
        )
        return encode(*arguments)

    monkeypatch.setattr(video_writer, "encode", append_meanwhile)
    assert convert(raw).holds(THREE)
    monkeypatch.undo()
    with h5py.File(raw / "all.hdf5", "a"):
        assert convert(raw).holds([*THREE, (3, 4), (4, 4), (5, 4)])


@every_layout
def test_an_episode_that_changes_while_it_is_read_is_not_published(raw, store, monkeypatch):
    store(raw, THREE)
    encode, calls = video_writer.encode, []

    def rerecord_meanwhile(*arguments):
        written = encode(*arguments)
        calls.append(1)
        if len(calls) == 3 and store is as_files:
            write_hdf5(raw / "episode_2.hdf5", buffer_arrays([(8, 5)]))
        elif len(calls) == 3:
            store(raw, [*THREE[:2], (8, 5)])
        return written

    monkeypatch.setattr(video_writer, "encode", rerecord_meanwhile)
    output = convert(raw)
    assert output.holds(THREE[:2])
    assert (len(output.result.waiting), output.result.rejected) == (1, [])
    assert convert(raw).holds([*THREE[:2], (8, 5)])


def test_building_between_a_recorders_takes(raw):
    with ZarrRecorder(raw / "a.zarr") as recorder:
        for episode in range(3):
            recorder.add_episode(
                {"top": paint(ids(episode, 2), (480, 640)), "action": aloha_arrays(episode, 2)["action"]}
            )
            assert convert(raw).result.converted == 1
    assert Output(raw.parent / "out").holds([(0, 2), (1, 2), (2, 2)])


def test_a_file_waits_while_a_swmr_writer_has_it(raw):
    add_aloha(raw, 0)
    with h5py.File(raw / "episode_1.hdf5", "w", libver="latest") as file:
        for key, values in aloha_arrays(1, 4).items():
            file[key] = values
        file.swmr_mode = True
        output = convert(raw)
        assert (output.lengths, output.result.waiting, output.result.rejected) == ([6], ["episode_1.hdf5"], [])
        assert "h5clear -s" in output.remarks
    assert convert(raw).holds([(0, 6), (1, 4)])
