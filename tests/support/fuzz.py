"""Converts recordings in which a few bytes are damaged at random, under a cap on memory and time.

    python -m tests.support.fuzz FIRST_SEED COUNT

It prints how each ended, and fails on anything but a result or a `RobodataError`. One worker serves all the builds.
"""

import json
import os
import pickle
import random
import resource
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import zarr

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.engine import build
from robodata_pipelines.workers.local import LocalWorkers
from tests.support import folders
from tests.support.layouts import as_flat, as_groups
from tests.support.recordings import add_aloha, aloha_arrays, buffer, encoded, ids, paint, vectors, write_hdf5
from tests.support.rlds import As, episode, record, serialized, write_rlds
from tests.support.videos import write_video

TWO = [(0, 5), (1, 4)]


def compressed(raw):
    with h5py.File(raw / "a.hdf5", "w", libver="latest") as file:
        file.attrs.update({"fps": 30, "task": "Pick.", "joint_names": list("abcd")})
        for key, values in aloha_arrays(0, 6, (16, 16)).items():
            file.create_dataset(key, data=values, compression="gzip", maxshape=(None, *values.shape[1:]))


def jpeg_and_text(raw):
    arrays = {"action": vectors(0, 4), "top": encoded(paint(ids(0, 4), (16, 16))), "link": h5py.SoftLink("/action")}
    write_hdf5(raw / "a.hdf5", arrays | {"lang": np.array(["a"] * 4, h5py.string_dtype())}, {"/": {"note": "text"}})


def zipped(raw):
    shutil.make_archive(raw / "a.zarr", "zip", buffer(raw.with_name("unzipped"), TWO))


def sharded(raw):
    buffer(raw / "a.zarr", TWO, version=3, rows=2)
    zarr.open_group(raw / "a.zarr").create_array("data/force", data=vectors(0, 9), chunks=(2, 4), shards=(4, 4))


def with_video(raw):
    write_hdf5(raw / "a.h5", {"data/action": vectors(0, 6), "meta/episode_ends": np.array([6])})
    write_video(raw / "videos/0/top.mp4", paint(range(6)))


def _encodings(number):
    packed = {"tactile": As("zlib", np.ones((4, 2, 3), np.int16), (-1, -1)), "clock": As("bytes", np.ones((4, 1)))}
    others = {"contacts": As("sequence", np.ones((4, 2, 3))), "depth": As("png", np.ones((4, 8, 8, 1), np.float32))}
    return episode(number, size=(8, 8), **packed, **others)


def records(raw):
    write_rlds(raw, train=[[_encodings(0), _encodings(1)], [_encodings(2)]])


def payload(raw):
    """Its checksums are taken after the damage, so that the parser meets it."""
    (shard,) = write_rlds(raw, train=[[_encodings(0)]])
    shard.unlink()
    shard.with_name(f"{shard.name}.payload").write_bytes(serialized(_encodings(0))[1])


def tables(raw):
    """Without pictures, so that the damage falls on the tables."""
    folders.put(raw / "episode_0/data.csv", folders.csv(0, 6))
    folders.put(raw / "episode_0/force.parquet", {"force": vectors(0, 6), "note": list("abcdef")})
    folders.put(raw / "episode_0/more.npz", {"speed": vectors(0, 6)})
    folders.put(raw / "episode_0/left.json", [{"pose": row} for row in vectors(0, 6)])


def pickled(raw):
    steps = [
        {"action": row, "reward": np.float32(1), "task": "Pick.", "more": {"a": (1, None)}} for row in vectors(0, 3)
    ]
    folders.put(raw / "episode_0.pkl", steps)
    folders.put(raw / "episode_1.pkl", pickle.dumps(steps, 2))
    folders.put(raw / "episode_2.npy", steps)


WRITERS = (
    lambda raw: add_aloha(raw, 0, 3, size=(8, 8)),
    compressed,
    jpeg_and_text,
    lambda raw: as_groups(raw, TWO),
    lambda raw: as_flat(raw, TWO),
    lambda raw: buffer(raw / "a.zarr", TWO),
    zipped,
    sharded,
    with_video,
    tables,
    pickled,
    lambda raw: folders.unitree(raw, 0, 3),
    records,
    payload,
)


def damage(raw, rng):
    file = rng.choice(sorted(file for file in raw.rglob("*") if file.is_file()))
    content = bytearray(file.read_bytes())
    # Half of the time among the first kilobytes, where the structure is.
    reach = min(len(content), rng.choice([4096, len(content)]))
    for _ in range(rng.randint(1, 8)):
        content[rng.randrange(reach)] = rng.choice([rng.randrange(256), rng.randrange(256), 0, 255, ord("9")])
    file.write_bytes(content)
    for file in list(raw.rglob("*.payload")):
        file.with_suffix("").write_bytes(record(file.read_bytes()))


class KeptWorkers(LocalWorkers):
    def __exit__(self, *_):
        pass


def main(first, count, folder):
    resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
    os.environ["ROBODATA_READ_SECONDS"] = "5"
    workers, endings = KeptWorkers(1), Counter()
    build.open_workers = lambda *_: workers
    for number, writer in enumerate(WRITERS):
        (folder / str(number)).mkdir()
        writer(folder / str(number))
    for seed in range(first, first + count):
        raw = shutil.copytree(folder / str(seed % len(WRITERS)), folder / "case/raw")
        damage(raw, random.Random(seed))
        try:
            result = robodata.convert(raw, folder / "case/out", fps=30)
            text, ending = str(result.rejected), "set aside" if result.rejected else "converted"
        except RobodataError as error:
            text, ending = str(error), "refused"
        except Exception:
            text, ending = "", "traceback"
            print(f"Seed {seed}: {traceback.format_exc()}", file=sys.stderr)
        endings.update([ending, *(word for word in ("crashed", "took over", "more memory") if word in text)])
        shutil.rmtree(folder / "case")
    LocalWorkers.__exit__(workers)
    print(json.dumps(endings))
    return bool(endings["traceback"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(*map(int, sys.argv[1:]), Path(temporary)))
