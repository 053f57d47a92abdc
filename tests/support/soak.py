"""Leaves a lab alone for a while, under faults, and then compares every output with a fresh build.

    python -m tests.support.soak MINUTES

A recorder appends to three datasets on a disk. The outputs go to a bucket, through Dask workers. In turn the bucket's
server goes away for minutes, workers are killed, and Dagster is killed and started again. Nothing is clicked.
"""

import itertools
import json
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

import robodata_pipelines as robodata
from tests.support.dagster_dev import FINISHED, DagsterDev
from tests.support.reading import Output
from tests.support.recordings import TOP, add_aloha, ids, paint, vectors
from tests.support.servers import DaskCluster, S3Server, kill, wait_for

NAMES, LENGTH = ("files", "recorded", "buffer"), 12


def record(raw, stop, counts):
    """One episode a dataset, every 75 s. The first is written by h5py, the others by our recorders."""
    with (
        robodata.Hdf5Recorder(raw / "recorded", fps=30) as hdf5,
        robodata.ZarrRecorder(raw / "buffer/takes.zarr", fps=30) as zarr,
    ):
        for number, name in ((number, name) for number in itertools.count() for name in NAMES):
            episode = {"action": vectors(number, LENGTH), "state": vectors(number, LENGTH, seed=1)}
            if name == "files":
                add_aloha(raw / name, number, LENGTH)
            else:
                (hdf5 if name == "recorded" else zarr).add_episode(episode | {"top": paint(ids(number, LENGTH))})
            counts[name] += 1
            if stop.wait(25):
                return


def megabytes(dev):
    """Of the processes that stay: Dagster's servers, without the runs."""
    sizes = []
    for process in (root := psutil.Process(dev.process.pid), *root.children(recursive=True)):
        with suppress(psutil.Error):
            sizes += [process.memory_info().rss] if "multiprocessing" not in " ".join(process.cmdline()) else []
    return round(sum(sizes) / 1e6)


def soak(folder, minutes, stack):
    store = S3Server(folder / "s3")
    stack.callback(store.stop)
    os.environ.update(store.environment, ROBODATA_LEROBOT_PYTHON="no-such-python")
    cluster, dev = DaskCluster(folder / "dask"), DagsterDev(folder / "lab")
    stack.callback(cluster.stop)
    stack.callback(dev.stop)
    dev.configure(output="s3://bucket/lab", scheduler=cluster.address, settle_seconds=5, defaults={"fps": 30})
    stop, counts, faults, memory = threading.Event(), Counter(), Counter(), []
    stack.callback(stop.set)
    recorder = threading.Thread(target=record, args=(dev.raw, stop, counts))
    recorder.start()
    dev.start()
    end = time.monotonic() + 60 * minutes
    for fault in itertools.cycle(("workers", "store", "workers", "dagster")):
        time.sleep(max(0, min(240, end - time.monotonic())))
        memory.append(megabytes(dev))
        if time.monotonic() >= end:
            break
        wait_for(lambda: time.sleep(1) or any(run["status"] == "STARTED" for run in dev.runs()), "a run", 700)
        time.sleep(5)
        faults[fault] += 1
        print(f"{time.strftime('%X')} {fault}; {memory[-1]} MB", flush=True)
        if fault == "store":
            store.stop()
            time.sleep(200)
            store.start()
        elif fault == "dagster":
            dev.stop()
            dev.start()
        else:
            while cluster.workers:
                kill(cluster.workers.pop())
            time.sleep(30)
            cluster.add_worker()
            cluster.add_worker()
    stop.set()
    recorder.join()
    stopped = time.monotonic()

    def caught_up():
        time.sleep(5)
        with suppress(robodata.RobodataError):
            kept = {name: robodata.versions(f"s3://bucket/lab/cropped/{name}")[0].episodes for name in NAMES}
            return kept == counts and all(run["status"] in FINISHED for run in dev.runs())

    wait_for(caught_up, "the last episodes", 1500)
    lag, runs = time.monotonic() - stopped, dev.runs()
    for name in NAMES:
        compare(dev.raw / name, folder / "compared" / name, counts[name])
        assert dev.runs(name)[-1]["status"] == "SUCCESS"
    assert all("robodata/input" in run["tags"] for run in runs)
    history = sum(file.stat().st_size for file in (dev.folder / ".dagster").rglob("*") if file.is_file())
    return {
        "episodes": counts,
        "faults": faults,
        "runs": Counter(run["status"] for run in runs),
        "seconds_to_catch_up": round(lag),
        "dagster_memory_mb": memory,
        "history_mb": round(history / 1e6, 1),
        "terminal_mb": round((dev.folder / "log").stat().st_size / 1e6, 2),
    }


def compare(raw, folder, count):
    robodata.convert(raw, folder / "fresh-lerobot", fps=30)
    robodata.crop(folder / "fresh-lerobot", folder / "fresh-cropped")
    for kind in ("lerobot", "cropped"):
        robodata.verify(robodata.pull(f"s3://bucket/lab/{kind}/{raw.name}", folder / kind).path)
        built, fresh = Output(folder / kind), Output(folder / f"fresh-{kind}")
        # A crop has cut off some of the blocks that show a picture's number.
        assert kind == "cropped" or built.holds([(number, LENGTH) for number in range(count)])
        assert (built.features, built.tasks, built.stats["action"]) == (
            fresh.features,
            fresh.tasks,
            fresh.stats["action"],
        )
        assert all(np.array_equal(built[name], fresh[name]) for name in ("action", "observation.state", TOP))


if __name__ == "__main__":
    home = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Working in {home}", flush=True)
    with ExitStack() as servers:
        print(json.dumps(soak(home, float(sys.argv[1]), servers), indent=1))
