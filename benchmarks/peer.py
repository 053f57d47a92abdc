"""lerobot's side, and the bare encoder loop. Each job prints its result as JSON, timed after the imports."""

import itertools
import json
import multiprocessing
import sys
import time
from fractions import Fraction
from pathlib import Path

import av
import cv2
import h5py
import loky
import numpy as np
import zarr

from robodata_pipelines.dataset.pictures import sample_indices
from robodata_pipelines.dataset.video_writer import DefaultQuality, Encoding


def episodes(source: Path):
    """Each as feature → array, as a conversion script would read it."""
    if source.suffix == ".zarr":
        buffer = zarr.open_group(source, mode="r")
        names = {"observation.images.img": "img", "observation.state": "state", "action": "action"}
        # We write every array, and a row with more features takes longer to read.
        names |= {f"observation.{key}": key for key in buffer["data"] if key not in names.values()}
        for start, stop in itertools.pairwise([0, *buffer["meta/episode_ends"][:]]):
            episode = {name: buffer[f"data/{key}"][start:stop] for name, key in names.items()}
            yield episode | {"observation.images.img": episode["observation.images.img"].astype(np.uint8)}
        return
    yield from map(_latest_at_each_picture, sorted(source.glob("*.mcap")))
    for path in sorted(source.glob("*.hdf5"), key=lambda path: int(path.stem.split("_")[1])):
        with h5py.File(path) as file:
            cameras = {f"observation.images.{name}": pictures for name, pictures in file["observations/images"].items()}
            yield {"observation.state": file["observations/qpos"][:], "action": file["action"][:]} | cameras


def _latest_at_each_picture(path: Path) -> dict:
    from mcap.reader import make_reader
    from mcap_ros2.decoder import DecoderFactory

    names, latest, rows = {"/joint_states": "observation.state", "/joint_commands": "action"}, {}, []
    with path.open("rb") as file:
        for _, channel, _, message in make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages():
            if channel.topic in names:
                latest[names[channel.topic]] = np.array(message.position, np.float32)
            else:
                latest[f"observation.images.{channel.topic.split('/')[1]}"] = np.frombuffer(message.data, np.uint8)
                rows += [dict(latest)] * (len(latest) == 4 and "wrist" in channel.topic)
    return {name: [row[name] for row in rows] for name in latest}


def _value(name: str, row: np.ndarray) -> np.ndarray:
    return cv2.imdecode(row, cv2.IMREAD_COLOR_RGB) if "images" in name and row.ndim == 1 else row


def write(source: str, root: str, fps: str, mode: str) -> dict:
    from lerobot.configs import RGBEncoderConfig
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    ours = Encoding.choose("h264", (480, 640), Fraction(fps), None, DefaultQuality())
    extra = {key: ours.options[key] for key in ("tune", "bf", "x264-params")}
    h264 = RGBEncoderConfig("h264", g=ours.gop, crf=None, preset=ours.options["preset"], extra_options=extra)
    streaming = {"streaming_encoding": True, "encoder_drop_on_full": False}
    options = {
        "default": {"image_writer_threads": 4},
        "streaming": streaming,
        "h264": streaming | {"rgb_encoder": h264},
    }
    started, dataset = time.perf_counter(), None
    for episode in episodes(Path(source)):
        if dataset is None:
            features = {
                name: {"dtype": "float32", "shape": _value(name, values[0]).shape, "names": None}
                for name, values in episode.items()
            }
            for name in (name for name in features if "images" in name):
                features[name] |= {"dtype": "video", "names": ["height", "width", "channels"]}
            dataset = LeRobotDataset.create("local/peer", int(fps), features, root, **options[mode])
        for step in range(len(episode["action"])):
            dataset.add_frame(
                {name: _value(name, values[step]) for name, values in episode.items()} | {"task": "bench"}
            )
        dataset.save_episode()
    dataset.finalize()
    return {"seconds": time.perf_counter() - started}


def crop(source: str, root: str) -> dict:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.rl.crop_dataset_roi import convert_lerobot_dataset_to_cropped_lerobot_dataset as cropped

    started = time.perf_counter()
    dataset = LeRobotDataset("local/peer", root=source)
    cropped(
        dataset, dict.fromkeys(dataset.meta.camera_keys, (0, 80, 480, 480)), "local/crop", root, task="bench"
    ).finalize()
    return {"seconds": time.perf_counter() - started}


def stats(root: str) -> dict:
    from lerobot.datasets.dataset_tools import recompute_stats
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/peer", root=root)
    started = time.perf_counter()
    recompute_stats(dataset)
    return {"seconds": time.perf_counter() - started}


def merge(*roots: str) -> dict:
    """What `lerobot-edit-dataset` calls, without the loading of the members before it and of the result after it."""
    from lerobot.datasets.aggregate import aggregate_datasets

    started = time.perf_counter()
    aggregate_datasets(["local/peer"] * (len(roots) - 1), "local/merged", list(map(Path, roots[:-1])), Path(roots[-1]))
    return {"seconds": time.perf_counter() - started}


def quality(source: str, *roots: str) -> dict:
    """For each dataset, through LeRobotDataset: PSNR by camera, size, and three times of a random read."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    datasets = [LeRobotDataset("local/peer", root=root) for root in roots]
    errors = [{camera: [] for camera in dataset.meta.camera_keys} for dataset in datasets]
    first = 0
    for episode in episodes(Path(source)):
        # An odd stride visits every place in a group of pictures equally often.
        for step in range(-first % 7, len(episode["action"]), 7):
            for dataset, own in zip(datasets, errors, strict=True):
                item = dataset[first + step]
                for camera in own:
                    own[camera].append(
                        np.mean((item[camera].permute(1, 2, 0).numpy() * 255 - episode[camera][step]) ** 2)
                    )
        first += len(episode["action"])
    times = [[] for _ in datasets]
    for index in np.random.default_rng(0).integers(0, first, 1500).tolist():
        # Whichever reads second finds the code in the processor's caches, so they take turns in that too.
        for dataset, own in list(zip(datasets, times, strict=True))[:: 1 if len(times[-1]) % 2 else -1]:
            started = time.perf_counter()
            dataset[index]
            own.append(time.perf_counter() - started)
    return {
        "psnr": [
            {camera: float(10 * np.log10(255**2 / np.mean(error))) for camera, error in side.items()} for side in errors
        ],
        "bytes": [sum(file.stat().st_size for file in Path(root).rglob("*.mp4")) for root in roots],
        "read_ms": [(1000 * np.reshape(own, (3, -1)).mean(axis=1)).tolist() for own in times],
    }


def _bare_episode(job: tuple[Path, str, str]) -> None:
    path, folder, codec = job
    cv2.setNumThreads(0)
    with h5py.File(path) as file:
        for name, pictures in file["observations/images"].items():
            with av.open(f"{folder}/{path.stem}-{name}.mp4", "w") as output:
                options = Encoding.choose(codec, pictures.shape[1:3], Fraction(30), None, DefaultQuality()).options
                stream = output.add_stream({"h264": "libx264", "av1": "libsvtav1"}[codec], 30, options=options)
                stream.height, stream.width = pictures.shape[1:3]
                stream.codec_context.thread_count = 1
                for picture in pictures:
                    planes = cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420)
                    output.mux(stream.encode(av.VideoFrame.from_numpy_buffer(planes, format="yuv420p")))
                output.mux(stream.encode())


def bare(source: str, folder: str, processes: str, codec: str = "h264") -> dict:
    """Reads, converts and encodes with our settings. No tables, statistics, packing or checks."""
    Path(folder).mkdir()
    started = time.perf_counter()
    with multiprocessing.get_context("fork").Pool(int(processes)) as pool:
        pool.map(_bare_episode, [(path, folder, codec) for path in sorted(Path(source).iterdir())], chunksize=1)
    return {"seconds": time.perf_counter() - started}


def _sample_video(job: tuple[Path, int]) -> None:
    path, steps = job
    wanted, waiting = set(sample_indices(steps, 32)), []
    with av.open(str(path)) as video:
        video.streams.video[0].codec_context.thread_count = 1
        for number, packet in enumerate(packet for packet in video.demux(video=0) if packet.size):
            waiting = [packet] if packet.is_keyframe else [*waiting, packet]
            while waiting and number % steps in wanted:
                waiting.pop(0).decode()


def sample(steps: str, *roots: str) -> dict:
    """Decodes only what the frames for the statistics depend on. Nothing is turned into RGB, counted or written."""
    jobs = [(path, int(steps)) for root in roots for path in Path(root).rglob("*.mp4")]
    started = time.perf_counter()
    with multiprocessing.get_context("fork").Pool(loky.cpu_count()) as pool:
        pool.map(_sample_video, jobs, chunksize=1)
    return {"seconds": time.perf_counter() - started}


def _cut_video(job: tuple[Path, int, Path]) -> None:
    path, steps, target = job
    with av.open(str(path)) as video:
        packets = (packet for packet in video.demux(video=0) if packet.size)
        for number, episode in enumerate(itertools.batched(packets, steps)):
            start = episode[0].pts
            with av.open(str(file := target.with_stem(f"{target.stem}-{number}")), "w") as output:
                stream = output.add_stream_from_template(video.streams.video[0], opaque=True)
                for packet in episode:
                    packet.stream, packet.pts, packet.dts = stream, packet.pts - start, packet.dts - start
                    output.mux_one(packet)
            assert file.stat().st_size


def cut(steps: str, root: str, folder: str) -> dict:
    """Copies each episode's packets into a file of its own. No tables, checksums or checks."""
    Path(folder).mkdir()
    jobs = [(path, int(steps), Path(folder, f"{at}.mp4")) for at, path in enumerate(Path(root).rglob("*.mp4"))]
    started = time.perf_counter()
    with multiprocessing.get_context("fork").Pool(loky.cpu_count()) as pool:
        pool.map(_cut_video, jobs, chunksize=1)
    return {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    job = {job.__name__: job for job in (write, crop, stats, merge, quality, bare, sample, cut)}[sys.argv[1]]
    print("\n" + json.dumps(job(*sys.argv[2:])))
