"""Reads a v3.0 dataset with pyarrow, PyAV and Pillow alone, by the rules that lerobot follows."""

import contextlib
import hashlib
import io
import json
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from typer.testing import CliRunner

import robodata_pipelines as robodata
from robodata_pipelines.cli import app, lab_defaults
from tests.support.recordings import TOP, ids, number_in

ROBODATA = str(Path(sys.executable).with_name("robodata"))


def _tables(folder):
    return pa.concat_tables([pq.ParquetFile(file).read() for file in sorted(folder.glob("*/*.parquet"))])


class Output:
    def __init__(self, root, result=None):
        self.root, self.result = Path(root), result
        self.info = json.loads((self.root / "meta/info.json").read_text())
        self.features = self.info["features"]
        self.episodes = _tables(self.root / "meta/episodes").to_pylist()
        self.lengths = [episode["length"] for episode in self.episodes]
        self.table = _tables(self.root / "data")

    @cached_property
    def stats(self):
        return json.loads((self.root / "meta/stats.json").read_text(), parse_constant=lambda name: 1 / 0)

    @property
    def tasks(self):
        """Of each frame."""
        texts = pq.read_table(self.root / "meta/tasks.parquet").drop_columns("task_index")[0].to_pylist()
        return [texts[int(index)] for index in self["task_index"]]

    @property
    def remarks(self):
        return "\n".join(self.result.notices + self.result.warnings)

    def __getitem__(self, name):
        dtype = self.features[name]["dtype"]
        if dtype == "video":
            return np.stack(list(self._frames(name)))
        if dtype == "image":
            return np.stack(
                [np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in self.table[name].to_pylist()]
            )
        return np.array(self.table[name].to_pylist(), None if dtype == "string" else dtype)

    def _frames(self, name):
        files = {}
        for episode in self.episodes:
            chunk, file = (int(episode[f"videos/{name}/{key}_index"]) for key in ("chunk", "file"))
            path = self.root / f"videos/{name}/chunk-{chunk:03d}/file-{file:03d}.mp4"
            if path not in files:
                with av.open(str(path)) as video:
                    frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in video.decode(video=0)]
                files = {path: (np.array([time for time, _ in frames]), frames)}
            times, frames = files[path]
            for step in range(int(episode["length"])):
                distance = abs(times - episode[f"videos/{name}/from_timestamp"] - step / self.info["fps"])
                assert distance.min() < 1e-4
                yield frames[distance.argmin()][1]

    def numbers(self, camera=TOP):
        return [number_in(picture) for picture in self[camera]]

    @property
    def takes(self):
        """Each episode's number and its first frame's, from its rows, which its pictures are checked against."""
        first = self["action"][:, 0]
        assert self.numbers() == first.tolist()
        return [divmod(int(first[episode["dataset_from_index"]]), 1000) for episode in self.episodes]

    def holds(self, episodes, camera=TOP):
        """Whether its rows and pictures are those of these pairs of episode number and length, in this order."""
        expected = np.concatenate([ids(*episode) for episode in episodes]).tolist()
        assert self.lengths == [length for _, length in episodes]
        assert self["action"][:, 0].tolist() == expected
        assert self.numbers(camera) == expected
        assert self["index"].tolist() == list(range(len(expected)))
        return True


def convert(source, destination=None, settings=None, **options):
    """In this process, which is several times faster for tiny inputs."""
    destination = destination or source.parent / "out"
    result = robodata.convert(source, destination, settings, **{"fps": 30, "workers": 0} | options)
    return Output(destination, result)


def crop(source, destination=None, **options):
    destination = destination or source.parent / "cropped"
    return Output(destination, robodata.crop(source, destination, **{"workers": 0} | options))


def merge(sources, destination, settings=None, **options):
    return Output(
        destination, robodata.merge(sources, destination, {"fps": 30} | (settings or {}), **{"workers": 0} | options)
    )


def foretold(build, *arguments, **options):
    """The result of a build, after a dry run that has said the same."""
    planned, built = (build(*arguments, **options, dry_run=dry_run, workers=0) for dry_run in (True, False))
    for dry, real in ((planned, built), (planned.holdout, built.holdout))[: 2 if built.holdout else 1]:
        assert dry.status == "planned"
        for field in ("changes", "moved", "episodes", "frames", "converted"):
            assert getattr(dry, field) == getattr(real, field)
    return built


def snapshot(root):
    files = (file for file in Path(root).rglob("*") if file.is_file())
    return {str(file.relative_to(root)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def content(root):
    """All but what only describes the dataset. The manifest also says where the sources lie."""
    describing = ("meta/robodata", "README.md", ".gitignore")
    return {path: digest for path, digest in snapshot(root).items() if not path.startswith(describing)}


def command(*arguments, cwd=None, fresh=False):
    """The `robodata` command. It runs in this process, which saves a second, unless it has to be a `fresh` one."""
    words = [str(word) for word in arguments]
    if fresh:
        done = subprocess.run([ROBODATA, *words], capture_output=True, text=True, cwd=cwd)
        assert "Traceback" not in done.stderr, done.stderr
    else:
        lab_defaults.load_lab.cache_clear()
        with contextlib.chdir(cwd or "."):
            run = CliRunner().invoke(app, words, catch_exceptions=False)
        done = subprocess.CompletedProcess(words, run.exit_code, run.stdout, run.stderr)
    done.objects = [json.loads(line) for line in done.stdout.splitlines()] if "--json" in arguments else []
    return done


def flip_byte(file, at=0.5):
    content = bytearray(file.read_bytes())
    content[int(len(content) * at)] ^= 0xFF
    file.write_bytes(content)
