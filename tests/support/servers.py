"""Real servers on 127.0.0.1, for the tests and the benchmark."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

PROJECT = Path(__file__).parents[2]
S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-value",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def wait_for(condition, what, seconds=480):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}")
        time.sleep(0.1)
    return value


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def start(command, log, **options):
    with open(log, "a") as output:
        words = [str(word) for word in command]
        return subprocess.Popen(words, stdout=output, stderr=subprocess.STDOUT, start_new_session=True, **options)


def kill(process):
    """kill -9 for a process that `start` started, and for all that it started."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def find_weed():
    return shutil.which("weed", path=f"{PROJECT}/.tools/seaweedfs/bin{os.pathsep}{os.environ['PATH']}")


class S3Server:
    """SeaweedFS."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.start()

    def start(self):
        flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
        flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=200", f"-dir={self.folder}"]
        flags += [f"-{name}={port}" for name, port in self._ports.items()]
        command = [find_weed(), "server", *flags]
        self.process = start(command, self.folder / "log", env=os.environ | S3_ENVIRONMENT, cwd=self.folder)
        try:
            wait_for(lambda: listens(self._ports["s3.port"]), "SeaweedFS")
            wait_for(self._takes_writes, "SeaweedFS to take writes")
        except BaseException:
            self.stop()
            raise

    def _takes_writes(self):
        try:
            if not self.fs.exists("bucket"):
                self.fs.mkdir("bucket")
            # Large enough to need a volume, which waits for the election of a master.
            self.fs.pipe_file("bucket/ready", os.urandom(1 << 20))
        except OSError:
            return False
        return True

    @property
    def fs(self):
        import s3fs

        key, secret = S3_ENVIRONMENT["AWS_ACCESS_KEY_ID"], S3_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]
        return s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=self.endpoint, use_listings_cache=False)

    @property
    def environment(self):
        return S3_ENVIRONMENT | {"AWS_ENDPOINT_URL": self.endpoint}

    def stop(self):
        kill(self.process)


def find_postgres():
    """The folder with its programs, which Debian keeps off the path."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self):
        # It refuses to run as root, and then needs a folder that another user can reach.
        user = "nobody" if os.geteuid() == 0 else None
        self.folder, (port,) = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp")), free_ports(1)
        if user:
            shutil.chown(self.folder, user)
        programs, data, options = find_postgres(), self.folder / "data", {"user": user, "cwd": self.folder}
        subprocess.run(
            [programs / "initdb", "-U", "lab", "-A", "trust", "-N", data], check=True, capture_output=True, **options
        )
        flags = ["-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        self.process = start([programs / "postgres", *flags], self.folder / "log", **options)
        self.url = f"postgresql+psycopg2://lab@127.0.0.1:{port}/postgres"
        wait_for(lambda: "ready to accept" in (self.folder / "log").read_text(), "Postgres")

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
        shutil.rmtree(self.folder)


class DaskCluster:
    """A scheduler and worker processes. Without nannies, so that a killed worker stays dead."""

    def __init__(self, folder, workers=2, environment=None):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._environment = os.environ | (environment or {})
        (port,) = free_ports(1)
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start("scheduler", "--port", port)
        self.workers = []
        wait_for(lambda: listens(port), "the Dask scheduler")
        for _ in range(workers):
            self.add_worker()

    def _start(self, role, *flags, environment=None, cwd=None):
        local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *flags, *local]
        return start(
            command, self._folder / "log", env=self._environment | (environment or {}), cwd=cwd or self._folder
        )

    def add_worker(self, **options):
        joined = self._joined()
        self.workers.append(self._start("worker", self.address, "--nthreads", 1, "--no-nanny", **options))
        wait_for(lambda: self._joined() > joined, "a Dask worker")

    def _joined(self):
        return (self._folder / "log").read_text().count("Registered to:")

    def stop(self):
        for process in (*self.workers, self.scheduler):
            kill(process)
