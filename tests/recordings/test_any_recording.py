"""Recordings in every layout, with awkward names, lengths and types, convert exactly or are refused."""

import os
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robodata_pipelines import RobodataError, inspect, verify
from tests.support.reading import convert
from tests.support.recordings import ids, number_in, paint, write_hdf5, write_zarr

NAMES = [
    *(
        "force",
        "Force Torque",
        "a.b",
        "obs/deep/er/x",
        "температура",
        "x as y",
        "timestamp",
        "index",
        "task_index",
        "frame",
    ),
    *(
        "image_code",
        "cam_0_pose",
        "next_x",
        "rewards",
        "done",
        "info/goal",
        "states",
        "obs/actions",
        "cmd",
        "1",
        "x_1",
        "x_2",
    ),
    *("left/qvel", "meta_x", "{x}", "a[0]", "*", "mask", "episode", "extra/x", "observation.y", "success"),
]
TYPES = ["bool", "int8", "uint8", ">i2", "uint16", "int32", "uint64", "int64", "float16", "float32", ">f4", "float64"]
LAYOUTS = ["files", "groups", "numbered", "flat", "hdf5 buffer", "zarr 2", "zarr 3", "zip of two"]
REMEDY = r"`\w+[`:]|[.;] (Record|Copy|Mend|Store|Restore|Choose|Correct|Give) "


@st.composite
def recordings(draw):
    lengths = draw(st.lists(st.sampled_from([1, 2, 3, 4, 7]), min_size=2, max_size=4))
    shapes = st.sampled_from([(), (1,), (2,), (3,), (7,), (2, 3), (1, 1), (3, 2, 2)])
    columns = draw(st.dictionaries(st.sampled_from(NAMES), st.tuples(st.sampled_from(TYPES), shapes), max_size=4))
    # With more axes, that name makes it a camera.
    columns |= {key: (dtype, shape[:1]) for key, (dtype, shape) in columns.items() if key == "image_code"}
    columns["action"] = draw(st.sampled_from(["float32", "float64", "int16"])), draw(shapes)
    rng = np.random.default_rng(draw(st.integers(0, 999)))

    def values(dtype, shape):
        kind = np.dtype(dtype).kind
        whole = rng.integers(1, np.iinfo(dtype).max, shape, np.dtype(dtype).name) if kind in "iu" else None
        return (whole if kind in "iu" else rng.random(shape) > 0.5 if kind == "b" else rng.normal(size=shape)).astype(
            dtype
        )

    with_camera = draw(st.booleans())
    return [
        {key: values(dtype, (length, *shape)) for key, (dtype, shape) in columns.items()}
        | ({"top": paint(ids(number, length), (16, 16))} if with_camera else {})
        for number, length in enumerate(lengths)
    ]


def write(raw, layout, episodes):
    def joined(some):
        ends = np.cumsum([len(episode["action"]) for episode in some])
        return {
            key: np.concatenate([episode[key] for episode in some]).astype(some[0][key].dtype) for key in some[0]
        }, ends

    arrays, ends = joined(episodes)
    if layout == "files":
        for number, episode in enumerate(episodes):
            write_hdf5(raw / f"take {number}.H5", episode)
    elif layout in ("groups", "numbered"):
        form = "data/demo_{n}/{key}" if layout == "groups" else "{key}_ep{n}"
        write_hdf5(
            raw / "a.h5",
            {form.format(n=n, key=key): array for n, episode in enumerate(episodes) for key, array in episode.items()},
        )
    elif layout == "flat":
        write_hdf5(raw / "a.h5", {"traj_id": np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))} | arrays)
    elif layout == "hdf5 buffer":
        write_hdf5(raw / "a.h5", {f"data/{key}": array for key, array in arrays.items()} | {"meta/episode_ends": ends})
    elif layout == "zip of two":
        for name, some in (("a.zarr", episodes[:1]), ("b.zarr", episodes[1:])):
            write_zarr(raw.with_name("two") / name, *joined(some))
        shutil.make_archive(raw / "two", "zip", raw.with_name("two"))
    else:
        write_zarr(raw / "a.zarr", arrays, ends, int(layout[-1]), rows=3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=int(os.environ.get("ROBODATA_EXAMPLES", 10)), deadline=None, derandomize=True, database=None)
@given(episodes=recordings())
def test_it_converts_exactly_or_is_refused_with_a_remedy(tmp_path_factory, layout, episodes):
    (raw := tmp_path_factory.mktemp("any") / "raw").mkdir()
    write(raw, layout, episodes)
    try:
        output, refusal = convert(raw, strict=True), ""
    except RobodataError as error:
        refusal = str(error)
    if refusal:
        assert re.search(REMEDY, refusal), refusal
        return
    whole = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    # These columns split a file of their own accord.
    if not (layout == "files" and {"done", "episode"} & set(whole)):
        assert output.lengths == [len(episode["action"]) for episode in episodes]
    accounts = {account.key: account for account in inspect(raw, workers=0).keys}
    for key, values in whole.items():
        if key == "top":
            assert output.numbers() == [number_in(picture) for picture in values]
            continue
        assert accounts[key].features, accounts[key].reason
        stored = output[accounts[key].features[-1]]
        assert stored.dtype.name == ("float32" if values.dtype == np.float16 else values.dtype.name)
        assert np.array_equal(stored.reshape(values.shape), values)
    assert verify(output.root, raw, workers=0).frames == len(whole["action"])
