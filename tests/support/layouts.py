"""The same episodes in each layout. An episode is a pair of its number and its length."""

import numpy as np
import pytest

from tests.support.recordings import buffer, buffer_arrays, write_hdf5


def as_files(raw, episodes):
    for number, episode in enumerate(episodes):
        write_hdf5(raw / f"episode_{number}.hdf5", buffer_arrays([episode]))


def as_groups(raw, episodes):
    write_hdf5(
        raw / "all.hdf5",
        {
            f"demo_{n}/{key}": values
            for n, episode in enumerate(episodes)
            for key, values in buffer_arrays([episode]).items()
        },
    )


def as_flat(raw, episodes):
    done = np.concatenate([np.arange(length) == length - 1 for _, length in episodes])
    write_hdf5(raw / "flat.hdf5", buffer_arrays(episodes) | {"done": done})


def as_buffer(raw, episodes):
    buffer(raw / "buffer.zarr", episodes)


every_layout = pytest.mark.parametrize("store", [as_files, as_groups, as_flat, as_buffer])
