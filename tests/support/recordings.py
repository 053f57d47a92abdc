"""Generated recordings. Every picture shows its own number, and every row holds it."""

import io
import os
import time

import h5py
import numpy as np
import zarr
from PIL import Image

TOP, WRIST = "observation.images.top", "observation.images.wrist"
THREE = [(0, 6), (1, 7), (2, 5)]
"""The episodes that `aloha` records, as pairs of number and length."""


def paint(numbers, size=(32, 48)):
    """Sixteen black or white blocks, one for each bit. They survive a codec and a resize."""
    bits = (np.asarray(numbers)[:, None] >> np.arange(16) & 1).reshape(-1, 4, 4)
    rows, columns = (np.arange(side) * 4 // side for side in size)
    return np.repeat((bits[:, rows[:, None], columns] * 200 + 25).astype(np.uint8)[..., None], 3, axis=3)


def number_in(picture):
    rows, columns = ((np.arange(4) * 2 + 1) * side // 8 for side in picture.shape[:2])
    return int(((picture[rows[:, None], columns].mean(axis=-1).ravel() > 125) << np.arange(16)).sum())


def ids(episode, length):
    return episode * 1000 + np.arange(length)


def vectors(episode, length, width=4, seed=0):
    """Random, but for the first column, which holds the frame's number."""
    values = np.random.default_rng([episode, seed]).normal(size=(length, width)).astype(np.float32)
    values[:, 0] = ids(episode, length)
    return values


def aloha_arrays(episode, length, size=(32, 48)):
    return {
        "action": vectors(episode, length),
        "observations/qpos": vectors(episode, length, seed=1),
        "observations/qvel": vectors(episode, length, seed=2),
        "observations/images/top": paint(ids(episode, length), size),
        "observations/images/wrist": paint(ids(episode, length) + 500, size),
    }


def write_hdf5(path, arrays, attrs=None, mode="w"):
    """`attrs` maps a group to its attributes. A list of bytes becomes variable-length rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, mode) as file:
        for key, values in arrays.items():
            if isinstance(values, list) and isinstance(values[0], bytes):
                array = file.create_dataset(key, (len(values),), h5py.vlen_dtype(np.uint8))
                for row, content in enumerate(values):
                    array[row] = np.frombuffer(content, np.uint8)
            elif values is not None:
                file[key] = values
        for group, own in (attrs or {}).items():
            (file[group] if group in file else file.require_group(group)).attrs.update(own)
    return path


def add_aloha(folder, episode, length=6, name=None, size=(32, 48), **changes):
    arrays = aloha_arrays(episode, length, size) | changes
    return write_hdf5(folder / (name or f"episode_{episode}.hdf5"), arrays, {"/": {"sim": False}})


def aloha(folder, lengths=(6, 7, 5), size=(32, 48)):
    for episode, length in enumerate(lengths):
        add_aloha(folder, episode, length, size=size)
    return folder


def write_zarr(path, arrays, ends, version=2, attrs=None, rows=4, **options):
    group = zarr.open_group(path, mode="w", zarr_format=version, attributes=attrs)
    for key, values in arrays.items():
        group.create_array(f"data/{key}", data=values, chunks=(rows, *values.shape[1:]), **options)
    group.create_array("meta/episode_ends", data=np.asarray(ends, np.int64))
    return path


def buffer_arrays(episodes):
    """For pairs of an episode's number and length."""
    return {
        "action": np.concatenate([vectors(*episode) for episode in episodes]),
        "state": np.concatenate([vectors(*episode, seed=1) for episode in episodes]),
        "top": paint(np.concatenate([ids(*episode) for episode in episodes])),
    }


def buffer(path, episodes, **options):
    return write_zarr(path, buffer_arrays(episodes), np.cumsum([length for _, length in episodes]), **options)


def encoded(pictures, kind="JPEG"):
    files = [io.BytesIO() for _ in pictures]
    for picture, file in zip(pictures, files, strict=True):
        Image.fromarray(picture).save(file, kind, quality=95)
    return [file.getvalue() for file in files]


def padded(contents):
    width = max(map(len, contents)) + 7
    return np.stack([np.frombuffer(content.ljust(width, b"\0"), np.uint8) for content in contents])


def age(path, seconds=3600):
    """Makes a recording look as if it had been quiet."""
    for file in (path, *path.rglob("*")):
        os.utime(file, (time.time() - seconds,) * 2)


def hesitant(episode, idle, moving, after=0):
    """An arm that rests, moves and rests. `number` has the frames' numbers, since the action may not change."""
    steps = np.clip(np.arange(idle + moving + after) - idle, 0, moving)[:, None]
    joints = (episode + steps * np.array([0.1, -0.05, 0.02])).astype(np.float32)
    numbers = ids(episode, len(joints))
    return {"action": joints, "state": joints / 2 + 1, "number": numbers.astype(np.float32), "top": paint(numbers)}
