"""Listing a folder: the order of its recordings, and their formats."""

import random

from natsort import natsort_keygen, ns

from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.recordings.ordering import natural
from robodata_pipelines.storage.places import locate


def listing_of(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    return discover(locate(folder))


def test_names_are_in_natsorts_order():
    rng, key = random.Random(0), natsort_keygen(alg=ns.IGNORECASE)
    names = ["".join(rng.choices("aAb0019_-+. /éß²٣", k=rng.randrange(7))) for _ in range(5000)]
    assert sorted(names, key=natural) == sorted(names, key=lambda name: (list(map(key, name.split("/"))), name))


def test_each_recording_has_its_format(raw):
    paths = "a.H5", "b/.zgroup", "c.zarr/x", "d.zarr.zip", "e/e_0.db3", "f.mcap", "g.zarr/h.hdf5", "i.zarr"
    assert {recording.path: recording.format.name for recording in listing_of(raw, *paths).recordings} == {
        "a.H5": "hdf5",
        "b": "zarr",
        "c.zarr": "zarr",
        "d.zarr.zip": "zip",
        "e": "bag",
        "f.mcap": "bag",
        "g.zarr/h.hdf5": "hdf5",
    }


def test_a_listing_without_some_formats(raw):
    listing = listing_of(raw, "a.h5", "a_top.mp4", "b.mcap")
    assert listing.without(()) is listing
    assert (len(listing.without({"bag"}).recordings), list(listing.without({"bag"}).videos)) == (1, ["a.h5"])
    assert (len(listing.without({"video"}).recordings), listing.without({"video"}).files) == (2, {})
