"""An array that no policy uses never costs an episode."""

import json

import h5py
import numpy as np
import pytest

from tests.support.reading import convert
from tests.support.recordings import (
    THREE,
    add_aloha,
    aloha,
    aloha_arrays,
    buffer_arrays,
    ids,
    paint,
    vectors,
    write_hdf5,
    write_zarr,
)


def test_simulator_states_of_several_widths(raw):
    arrays = {f"data/demo_{n}/{key}": array for n, length in THREE for key, array in aloha_arrays(n, length).items()}
    write_hdf5(raw / "a.h5", arrays | {f"data/demo_{n}/states": vectors(n, length, 30 + n) for n, length in THREE})
    output = convert(raw)
    assert (output.holds(THREE), output.result.rejected) == (True, [])
    assert "'states' is left out: it is not alike in all episodes" in output.remarks
    assert convert(raw).result.status == "skipped"


def unopenable(raw):
    with h5py.File(add_aloha(raw, 1, 7), "a") as file:
        h5py.h5d.create(file.id, b"when", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((7,)))


def damaged(raw):
    with h5py.File(add_aloha(raw, 1, 7, **{"observations/qvel": None}), "a") as file:
        array = file.create_dataset("observations/qvel", (7, 4), "f4", chunks=(7, 4), compression="gzip")
        array.id.write_direct_chunk((0, 0), b"no gzip")


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda raw: add_aloha(raw, 1, 7, **{"observations/qvel": None}), "observations/qvel"),
        (lambda raw: add_aloha(raw, 1, 7, **{"observations/qvel": vectors(1, 5)}), "observations/qvel"),
        (lambda raw: add_aloha(raw, 1, 7, **{"observations/qvel": np.ones((7, 4), int)}), "observations/qvel"),
        (lambda raw: add_aloha(raw, 1, 7, debug=vectors(1, 7)), "debug"),
        (lambda raw: add_aloha(raw, 1, 7, rewards=np.ones(3)), "rewards"),
        (unopenable, "when"),
        (damaged, "observations/qvel"),
    ],
)
def test_it_is_left_out_with_a_notice(raw, make, key):
    make(aloha(raw))
    output = convert(raw)
    assert (output.holds(THREE), output.result.rejected) == (True, [])
    assert f"'{key}' is left out" in output.remarks
    assert not [name for name in output.features if key.split("/")[-1] in name]


def test_a_zarr_array_of_an_unknown_type(raw):
    file = write_zarr(raw / "a.zarr", buffer_arrays(THREE) | {"log": np.ones(18)}, [6, 13, 18]) / "data/log/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"compressor": {"id": "unheard of"}}))
    output = convert(raw)
    assert (output.holds(THREE), "'data/log' is left out" in output.remarks) == (True, True)


def test_a_published_one_goes_only_with_force(raw):
    convert(aloha(raw))
    add_aloha(raw, 3, debug=vectors(3, 6))
    add_aloha(raw, 4, **{"observations/qvel": None})
    output = convert(raw)
    assert (output.holds([*THREE, (3, 6)]), "observation.qvel" in output.features) == (True, True)
    assert "`force`" in output.result.rejected[0].reason
    output = convert(raw, force=True)
    assert (len(output.lengths), "observation.qvel" in output.features) == (5, False)


def test_naming_it_makes_it_a_must(raw):
    add_aloha(aloha(raw), 3, **{"observations/qvel": None})
    convert(raw)
    output = convert(raw, raw.with_name("named"), {"rename": {"observations/qvel": "observation.speed"}})
    assert (output.holds(THREE), "observation.speed" in output.features) == (True, True)


def test_an_absolute_link_inside_the_folder_is_followed(raw):
    pictures = write_hdf5(raw / "parts/pictures.h5", {"all": paint(ids(0, 6))})
    add_aloha(raw, 0, **{"observations/images/top": h5py.ExternalLink(str(pictures), "/all")})
    assert convert(raw).holds([(0, 6)])


def test_a_fourth_channel_under_a_key_with_as_in_it(raw):
    pictures = np.pad(paint(ids(0, 300), (8, 8)), [(0, 0)] * 3 + [(0, 1)])
    pictures[2, 3, 3, 3] = 1
    output = convert(write_hdf5(raw / "a.h5", {"action": vectors(0, 300), "rgb as seen": pictures}))
    assert np.array_equal(output["observation.images.rgb as seen_mask"][..., 0], pictures[..., 3])


def test_a_damaged_piece_of_the_state_costs_its_episode_and_no_feature(raw):
    damaged(aloha(raw))
    state = {"observation.state": {"from": ["observations/qpos", "observations/qvel"]}}
    output = convert(raw, settings={"features": state})
    assert (output.holds([THREE[0], THREE[2]]), "observation.qvel" in output.features) == (True, True)
