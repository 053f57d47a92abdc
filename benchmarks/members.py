"""Datasets of our own, as `convert` makes them. Only a few takes are encoded, and all episodes show one of those."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import cv2
import h5py
import loky
import numpy as np

import robodata_pipelines as robodata
from benchmarks.timing import fresh
from benchmarks.workloads import CAMERAS
from robodata_pipelines.engine.tasks import PartTask

MEMBERS = 4
_videos = {}
"""By camera and take: the part that this process has encoded, and its bytes."""


@dataclass(frozen=True)
class Members:
    """`episodes` are those of each member. `noise` is the sensor's, in levels."""

    name: str
    episodes: int
    steps: int
    size: tuple[int, int]
    takes: int
    noise: float

    def record(self, folder: Path, number: int) -> None:
        """Each episode has numbers of its own. Its pictures are a link to a take."""
        rng = np.random.default_rng(number)
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            for key in ("action", "observations/qpos"):
                file[key] = rng.normal(size=(self.steps, 14)).astype(np.float32)
            for name in CAMERAS:
                take = folder.parent / f"{self.name}-take-{number % self.takes}.h5"
                file[f"observations/images/{name}"] = h5py.ExternalLink(take.name, name)
                if not (folder / take.name).exists():
                    (folder / take.name).hardlink_to(take)

    def _record_takes(self, work: Path, clips: list) -> None:
        noise = np.rint(np.random.default_rng(0).normal(0, self.noise, (8 * self.size[0], self.size[1], 3)))
        noise, tops = noise.astype(np.int16), np.random.default_rng(0).integers(7 * self.size[0], size=self.steps)
        for take in range(self.takes):
            with h5py.File(work / f"{self.name}-take-{take}.h5", "w") as file:
                for name, clip in zip(CAMERAS, clips, strict=True):
                    pictures = file.create_dataset(name, (self.steps, *self.size, 3), np.uint8)
                    for step, top in enumerate(tops):
                        frame = cv2.resize(clip[(50 * take + step) % len(clip)], self.size[::-1])
                        pictures[step] = cv2.add(frame, noise[top : top + self.size[0]], dtype=cv2.CV_8U)

    def _convert(self, raw: Path, member: Path) -> None:
        make = PartTask._make

        def make_once(task: PartTask, name: str, file: str, report):
            if name not in task.episode.encodings:
                return make(task, name, file, report)
            key = name, int(re.search(r"\d+", task.episode.source)[0]) % self.takes
            if key not in _videos:
                _videos[key] = make(task, name, file, report), (task.folder / file).read_bytes()
            (task.folder / file).write_bytes(_videos[key][1])
            return replace(_videos[key][0], file=file)

        with mock.patch.object(PartTask, "_make", make_once):
            assert robodata.convert(raw, fresh(member), {"fps": 30}, workers=0).converted == self.episodes

    def build(self, work: Path, clips: list) -> list[Path]:
        members = [work / f"{self.name}-{number}" for number in range(MEMBERS)]
        if not all(member.exists() for member in members):
            self._record_takes(work, clips)
            # All links come first. A take that gets another while it is read counts as changed.
            raws = [fresh(work / f"raw-{member.name}") for member in members]
            for number in range(MEMBERS * self.episodes):
                raws[number // self.episodes].mkdir(exist_ok=True)
                self.record(raws[number // self.episodes], number)
            with loky.ProcessPoolExecutor(2, env={"OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}) as pool:
                list(pool.map(self._convert, raws, members))
        return members


SMALL = Members("small", 250, 100, (240, 320), 5, 2)
LARGE = Members("large", 60, 300, (480, 640), 1, 4)
