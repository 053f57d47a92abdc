"""Builds on several hosts that have no folder in common, under faults, and compares each output with a local build.

    python -m tests.support.hosts

It needs Linux, root, iproute2 and SeaweedFS. Each host is a network and a mount namespace. They all lie inside
namespaces of this script's own, so they have no way out, and vanish with it.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

from tests.support.servers import PROJECT, S3_ENVIRONMENT, find_weed, start, wait_for

HOSTS = ("command", "store", "scheduler", "worker1", "worker2")
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(HOSTS, 1)}
SCHEDULER, WORK = f"tcp://{ADDRESSES['scheduler']}:8786", Path("/mnt")
ENVIRONMENT = S3_ENVIRONMENT | {
    "AWS_ENDPOINT_URL": f"http://{ADDRESSES['store']}:8333",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": str(PROJECT),
    "PATH": os.environ["PATH"],
    "HOME": str(Path.home()),
}


def with_own_folders(command, before=()):
    """Empty folders for temporary files, the home and the work. Only the programs are shared, and are read-only."""
    private = ["/tmp", "/var/tmp", "/dev/shm", str(Path.home())]
    programs = [PROJECT, Path(sys.prefix), Path(sys.base_prefix), Path(find_weed()).resolve().parent]
    programs = [shlex.quote(str(path)) for path in sorted({path.resolve() for path in programs})]
    lines = [*before, f"mount -t tmpfs work {WORK}"]
    lines += [f"mkdir {WORK}/{at}; mount --bind {path} {WORK}/{at}" for at, path in enumerate(programs)]
    lines += [f"mount -t tmpfs private {shlex.quote(folder)}" for folder in private]
    for at, path in enumerate(programs):
        lines.append(f"mkdir -p {path}; mount --bind {WORK}/{at} {path}; mount -o remount,bind,ro {path}")
        lines.append(f"umount {WORK}/{at}; rmdir {WORK}/{at}")
    lines += ["mount -o remount,bind,ro /", f"cd {WORK}", f"exec {shlex.join(map(str, command))}"]
    return ["unshare", "--mount", "--propagation=private", "sh", "-ec", "\n".join(lines)]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def connect_hosts():
    """This process is the host `command`."""
    ip(f"netns attach command {os.getpid()}")
    for name in ("switch", *HOSTS[1:]):
        ip(f"netns add {name}")
    ip("-n switch link add name lan up type bridge")
    for name, address in ADDRESSES.items():
        ip(f"-n switch link add name {name} type veth peer name eth0 netns {name}")
        ip(f"-n switch link set dev {name} master lan up")
        for words in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {name} {words}")


def start_servers():
    store = ADDRESSES["store"]
    weed = [find_weed(), "server", f"-ip={store}", f"-ip.bind={store}", "-s3", "-s3.port.iceberg=0", f"-dir={WORK}"]
    commands = {"store": [*weed, "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=200"]}
    for name in HOSTS[2:]:
        role, words = ("scheduler", []) if name == "scheduler" else ("worker", [SCHEDULER, "--nthreads", 1])
        words += ["--host", ADDRESSES[name], "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        commands[name] = [sys.executable, "-m", f"distributed.cli.dask_{role}", *words]
    for name, command in commands.items():
        start(["ip", "netns", "exec", name, *with_own_folders(command)], WORK / f"{name}.log")


def write_recordings(raw):
    import numpy as np

    from tests.support import rlds
    from tests.support.recordings import ids, paint, vectors, write_hdf5
    from tests.support.timed import two_cameras

    # Numbers that no feature takes make the recordings large, at no cost in encoding.
    ballast = {"/episode_metadata/ballast": np.random.default_rng(0).random(100_000, np.float32)}
    rlds.write_rlds(raw / "rlds", train=[[rlds.episode(n + at, 20, **ballast) for at in range(3)] for n in (0, 3, 6)])
    for number in range(10, 14):
        arrays = {"action": vectors(number, 20), "observation/state": vectors(number, 20, seed=1)}
        arrays["observation/image"] = paint(ids(number, 20))
        write_hdf5(raw / f"hdf5/episode_{number}.hdf5", arrays, {"/": {"task": "Stack."}})
    # With this heap's first entry zeroed, the HDF5 library loops for ever.
    content = bytearray((damaged := raw / "hdf5/episode_11.hdf5").read_bytes())
    content[(heap := content.index(b"GCOL")) + 16 : heap + 32] = bytes(16)
    damaged.write_bytes(content)
    for number in range(8):
        two_cameras(number).write(raw / "bags", f"take_{number}")


def build_and_compare():
    import s3fs
    from distributed import Client

    import robodata_pipelines as robodata
    from tests.support.reading import content

    write_recordings(raw := WORK / "raw")
    wait_for(lambda: socket.socket().connect_ex((ADDRESSES["store"], 8333)) == 0, "SeaweedFS")
    (fs := s3fs.S3FileSystem()).mkdir("lab")
    fs.put(str(raw), "lab/raw", recursive=True, batch_size=1)
    client = Client(SCHEDULER, timeout=180, set_as_default=False)
    client.wait_for_workers(2, 180)
    for folder in (WORK, Path.home(), Path("/tmp"), Path("/dev/shm")):
        (folder / "marker").touch()
        assert not any(client.run(os.path.exists, str(folder / "marker")).values())

    def both(name, build, sources, progress=None, **options):
        def places(root):
            return [f"{root}/{source}" for source in sources] if isinstance(sources, list) else f"{root}/{sources}"

        before = psutil.net_io_counters().bytes_recv
        remote = build(places("s3://lab"), f"s3://lab/{name}", scheduler=SCHEDULER, progress=progress, **options)
        received = psutil.net_io_counters().bytes_recv - before
        local = build(places(WORK), WORK / name, workers=int(name == "hdf5"), **options)
        pulled = robodata.pull(f"s3://lab/{name}", WORK / "pulled" / name).path
        assert content(pulled) == content(WORK / name) != {}
        aside = [[(each.source, each.reason[:20]) for each in one.rejected] for one in (remote, local)]
        assert aside[0] == aside[1]
        size = sum(file.stat().st_size for file in (raw / name).rglob("*") if file.is_file())
        figures = {"episodes": remote.episodes, "set_aside": aside[0], "bytes_of_recordings": size}
        print(time.strftime("%X"), name, json.dumps(figures | {"bytes_to_the_command": received}), flush=True)
        assert name not in ("rlds", "bags") or received < size / 4
        return remote.episodes, aside[0]

    def cut_off(progress):
        if progress.stage.startswith("Encoding") and progress.done == 1:
            ip("-n switch link set dev worker1 down")

    assert both("rlds", robodata.convert, "raw/rlds", fps=30) == (9, [])
    with mock.patch.dict(os.environ, ROBODATA_READ_SECONDS="10", ROBODATA_RETRY_SECONDS="1"):
        assert both("hdf5", robodata.convert, "raw/hdf5", fps=30) == (3, [("episode_11.hdf5", "reading it took over")])
    assert both("merged", robodata.merge, ["rlds", "hdf5"], settings={"fill": True}) == (12, [])
    assert both("exported", robodata.export, "merged") == (12, [])
    assert both("bags", robodata.convert, "raw/bags", cut_off, fps=30) == (8, [])
    assert [address for address in client.nthreads() if ADDRESSES["worker1"] in address] == []
    client.close()
    print("Every output equals its local build.")


if __name__ == "__main__":
    if sys.argv[1:] != ["inside"]:
        if os.geteuid() or not find_weed():
            sys.exit("This needs root, and SeaweedFS (`weed`). .ci/run shows how to get it.")
        # The names of the namespaces lie under /run. When the first process ends, the kernel ends all others.
        inside = with_own_folders([sys.executable, "-m", __spec__.name, "inside"], ["mount -t tmpfs names /run"])
        os.execvpe("unshare", ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", *inside], ENVIRONMENT)
    if os.getpid() != 1:
        sys.exit("Run it without arguments.")
    connect_hosts()
    start_servers()
    try:
        build_and_compare()
    except BaseException:
        for log in WORK.glob("*.log"):
            print(f"--- {log.stem}", *log.read_text().splitlines()[-15:], sep="\n", file=sys.stderr)
        raise
