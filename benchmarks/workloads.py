"""The inputs. Each is made once in the work folder."""

import itertools
import os
from pathlib import Path

import av
import cv2
import h5py
import numpy as np
import zarr

from robodata_pipelines import ZarrRecorder

SIZE = (480, 640)
CAMERAS = ("table", "wrist")


def footage(path: Path | None, seed: int, count: int = 400) -> list[np.ndarray]:
    """Frames cut to 4:3. Without a file: a camera that drifts over a generated scene of textured shapes."""
    if path:
        with av.open(str(path)) as video:
            frames = [frame.to_ndarray(format="rgb24") for frame in itertools.islice(video.decode(video=0), count)]
        height, width = frames[0].shape[:2]
        left = max(0, (width - height * 4 // 3) // 2)
        return [cv2.resize(frame[:, left : width - left], SIZE[::-1], interpolation=cv2.INTER_AREA) for frame in frames]
    rng = np.random.default_rng(seed)
    scene = cv2.resize(rng.integers(60, 200, (9, 12, 3), np.uint8), (1200, 900), interpolation=cv2.INTER_CUBIC)
    for _ in range(60):
        centre, axes = rng.integers(0, (1200, 900)).tolist(), rng.integers(8, 90, 2).tolist()
        cv2.ellipse(
            scene, centre, axes, rng.uniform(0, 180), 0, 360, rng.integers(20, 235, 3).tolist(), -1, cv2.LINE_AA
        )
    scene = cv2.add(scene, cv2.resize(rng.integers(0, 14, (300, 400), np.uint8), (1200, 900))[..., None].repeat(3, 2))
    angles = np.linspace(0, 2 * np.pi, count)
    return [cv2.getRectSubPix(scene, SIZE[::-1], (600 + 200 * np.cos(a), 450 + 150 * np.sin(a))) for a in angles]


def cameras(folder: Path, clips: list[list[np.ndarray]], episodes: int, steps: int, jpeg: bool = False) -> None:
    """ALOHA's layout, with a sensor's noise of two levels."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    noise = np.rint(rng.normal(0, 2, (SIZE[0] * 8, SIZE[1], 3))).astype(np.int16)
    for episode in range(episodes):
        with h5py.File(folder / f"episode_{episode}.hdf5", "w") as file:
            for key in ("action", "observations/qpos"):
                file[key] = rng.normal(size=(steps, 14)).astype(np.float32)
            for name, clip in zip(CAMERAS, clips, strict=True):
                there_and_back = itertools.cycle(clip + clip[::-1])
                frames = (
                    cv2.add(frame, noise[(top := rng.integers(7 * SIZE[0])) : top + SIZE[0]], dtype=cv2.CV_8U)
                    for frame in itertools.islice(there_and_back, 31 * episode, 31 * episode + steps)
                )
                key = f"observations/images/{name}"
                if jpeg:
                    frames = [
                        cv2.imencode(".jpg", frame[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 90))[1] for frame in frames
                    ]
                    shape = (max(map(len, frames)),)
                    frames = [np.pad(frame, (0, shape[0] - len(frame))) for frame in frames]
                else:
                    shape = (*SIZE, 3)
                array = file.create_dataset(key, (steps, *shape), np.uint8, chunks=(1, *shape))
                for step, frame in enumerate(frames):
                    array[step] = frame


def repeated(source: Path, folder: Path, times: int) -> None:
    """The same files under more names. In a first build, each is encoded."""
    folder.mkdir()
    for number, file in enumerate(sorted(source.iterdir()) * times):
        os.link(file, folder / f"episode_{number}.hdf5")


def pusht_episodes(sample: Path | None):
    """Endless episodes: Push-T's own, or flat drawings of its size."""
    rng = np.random.default_rng(0)
    buffer = sample and zarr.open_group(sample, mode="r")
    bounds = itertools.cycle(itertools.pairwise([0, *buffer["meta/episode_ends"][:]]) if sample else [(0, 125)])
    for turn, (start, stop) in enumerate(bounds):
        if sample:
            episode = {key: buffer[f"data/{key}"][start:stop] for key in ("img", "state", "action")}
        else:
            state = (48 + np.cumsum(rng.normal(0, 1.5, (stop, 5)), axis=0)).astype(np.float32)
            pictures = np.full((stop, 96, 96, 3), 255, np.uint8)
            for picture, (x, y, u, v, _) in zip(pictures, state.astype(int).tolist(), strict=True):
                cv2.rectangle(picture, (u - 10, v - 3), (u + 10, v + 3), (119, 136, 153), -1)
                cv2.circle(picture, (x, y), 4, (65, 105, 225), -1, cv2.LINE_AA)
            episode = {"img": pictures.astype(np.float32), "state": state, "action": state[:, :2]}
        yield episode | {"action": episode["action"] + np.float32(turn / 1000)}


def record_buffer(path: Path, episodes) -> None:
    with ZarrRecorder(path) as recorder:
        for episode in episodes:
            recorder.add_episode(episode)


def record_file(path: Path, episode: dict) -> None:
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, values in episode.items():
            file[key] = values.astype(np.uint8) if key == "img" else values


def table(path: Path, episodes: int = 2000, steps: int = 500) -> None:
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for key in ("data/action", "data/state"):
            file[key] = rng.normal(size=(episodes * steps, 14)).astype(np.float32)
        file["meta/episode_ends"] = np.arange(1, episodes + 1) * steps
