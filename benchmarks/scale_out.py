"""What a Dask cluster and a bucket add to each episode. All servers run on this machine, and share its cores."""

import itertools
import os
import sys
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
            times = _times(source, work / "out", cluster.address, repeats)
            for name, words in (("dask", "on Dask"), ("bucket", "from and to a bucket")):
                yield compared(f"{label} {words}, against a local build", times[name], times["local"])
    finally:
        cluster.stop()
        server.stop()
        fresh(server.folder)


def _times(source: Path, out: Path, scheduler: str, repeats: int) -> dict[str, list[float]]:
    return alternating(
        repeats,
        local=lambda: ours("convert", source, fresh(out), "--fps", 30),
        dask=lambda: ours("convert", source, fresh(out), "--fps", 30, "--scheduler", scheduler),
        bucket=lambda: ours("convert", f"s3://bucket/{source.name}", f"s3://bucket/{uuid.uuid4().hex}", "--fps", 30),
    )
