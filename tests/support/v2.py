"""Writes LeRobot v2.1 datasets with pyarrow and PyAV alone."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.recordings import TOP, ids, paint, vectors

DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def table_of(root, index):
    return root / DATA.format(episode_chunk=0, episode_index=index)


def video_of(root, index):
    return root / VIDEO.format(episode_chunk=0, episode_index=index, video_key=TOP)


def write_video(path, numbers, fps=30, codec="libx264", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as output:
        stream = output.add_stream(codec, fps, options={"g": "4", "bf": "0"} | options)
        stream.height, stream.width = 32, 48
        for picture in paint(numbers):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        output.mux(stream.encode())


def write_v2(root, episodes, tasks=("Pick.",), annotated=False, **video):
    """`episodes` maps an index to a pair of number and length. The tasks take turns."""
    features = {name: {"dtype": "float32", "shape": [4], "names": None} for name in ("action", "observation.state")}
    features[TOP] = {"dtype": "video", "shape": [32, 48, 3], "names": None, "video_info": {"video.codec": "h264"}}
    counters = ("frame_index", "episode_index", "index", "task_index", *["annotation.task"] * annotated)
    features |= {"timestamp": {"dtype": "float32", "shape": [1]}} | {
        counter: {"dtype": "int64", "shape": [1]} for counter in counters
    }
    lines, total = [], 0
    for index, (number, length) in episodes.items():
        steps, task = np.arange(length), index % len(tasks)
        columns = {"action": list(vectors(number, length)), "observation.state": list(vectors(number, length, seed=1))}
        values = (steps, steps * 0 + index, steps + total, steps * 0 + task, steps * 0 + task)
        columns |= {"timestamp": (steps / 30).astype(np.float32)} | dict(zip(counters, values, strict=False))
        if not table_of(root, index).exists():
            table_of(root, index).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table(columns), table_of(root, index))
            write_video(video_of(root, index), ids(number, length), **video)
        lines.append({"episode_index": index, "tasks": [tasks[task]], "length": length, "operator": "ab"[index % 2]})
        total += length
    info = {"codebase_version": "v2.1", "fps": 30, "chunks_size": 1000, "data_path": DATA, "video_path": VIDEO}
    (root / "meta").mkdir(exist_ok=True)
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    for name, rows in (
        ("episodes", lines),
        ("tasks", [{"task_index": n, "task": text} for n, text in enumerate(tasks)]),
    ):
        (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root
