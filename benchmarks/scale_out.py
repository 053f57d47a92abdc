"""What a Dask cluster and a bucket add to each episode. All servers run on this machine, and share its cores."""

import itertools
import os
import sys
import time
import uuid
from pathlib import Path

import loky

from benchmarks import workloads
from benchmarks.timing import alternating, compared, fresh, ours
from tests.support.servers import DaskCluster, S3Server, find_weed


def measure(work: Path, cameras: Path, pusht: Path | None, repeats: int):
    if not find_weed():
        print("SeaweedFS (`weed`) is not installed, so the cluster and the bucket were not measured.", file=sys.stderr)
        return
    small = fresh(work / "small")
    for number, episode in enumerate(itertools.islice(workloads.pusht_episodes(pusht), 100)):
        workloads.record_file(small / f"episode_{number}.hdf5", episode)
    server = S3Server(fresh(work / "s3"))
    os.environ.update(server.environment)
    cluster = DaskCluster(fresh(work / "dask"), loky.cpu_count())
    try:
        for label, source in (("Cameras", cameras), ("100 episodes of Push-T's size", small)):
            server.fs.put(str(source), f"bucket/{source.name}", recursive=True, batch_size=1)
            times = _times(source, work / "out", cluster.address, server, repeats)
            for name, words in (("dask", "on Dask"), ("bucket", "from and to a bucket")):
                yield compared(f"{label} {words}, against a local build", times[name], times["local"])
            by_hand = [sum(turn) for turn in zip(times["local"], times["transfer"], strict=True)]
            yield compared(f"{label}: a download, a local build and an upload", by_hand, times["local"])
    finally:
        cluster.stop()
        server.stop()
        fresh(server.folder)


def _transfer(server: S3Server, source: Path, out: Path) -> float:
    """What any tool has to move: the recordings out of the bucket, and the dataset into it."""
    started, copy = time.perf_counter(), out.with_name("download")
    server.fs.get(f"bucket/{source.name}", str(copy), recursive=True, batch_size=loky.cpu_count())
    server.fs.put(str(out), f"bucket/{uuid.uuid4().hex}", recursive=True)
    seconds = time.perf_counter() - started
    fresh(copy)
    return seconds


def _times(source: Path, out: Path, scheduler: str, server: S3Server, repeats: int) -> dict[str, list[float]]:
    return alternating(
        repeats,
        local=lambda: ours("convert", source, fresh(out), "--fps", 30),
        transfer=lambda: _transfer(server, source, out),
        dask=lambda: ours("convert", source, fresh(out), "--fps", 30, "--scheduler", scheduler),
        bucket=lambda: ours("convert", f"s3://bucket/{source.name}", f"s3://bucket/{uuid.uuid4().hex}", "--fps", 30),
    )
