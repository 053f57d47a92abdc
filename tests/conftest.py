import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from robodata_pipelines.dataset import video_writer
from tests.support.lerobots import NEW, OFFLINE, OLD, Lerobot, lacking
from tests.support.reading import convert
from tests.support.recordings import aloha
from tests.support.servers import PROJECT, S3_ENVIRONMENT, S3Server, find_weed

pytest_plugins = ["tests.support.written", "tests.support.lab"]
os.environ.update(OFFLINE | S3_ENVIRONMENT | {"DAGSTER_DISABLE_TELEMETRY": "1"})
for name in ("ROBODATA_CONFIG", "DAGSTER_HOME", "AWS_PROFILE"):
    os.environ.pop(name, None)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"lerobots", "s3_server"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _own_cores(tmp_path_factory):
    """Builds share the machine's cores through lock files there. Tests that run side by side need not wait in line."""
    tmp_path_factory.getbasetemp()
    tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="tests-")
    yield
    shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("robodata_pipelines.dataset.metadata.EPISODES_PER_FILE", 3)


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("ROBODATA_SAMPLES"):
        pytest.skip("ROBODATA_SAMPLES does not name a folder with the public sample recordings.")
    return Path(os.environ["ROBODATA_SAMPLES"]).absolute()


@pytest.fixture(scope="session")
def lerobots(tmp_path_factory):
    started = {}

    def get(release):
        if release not in started:
            started[release] = Lerobot(release, tmp_path_factory.mktemp("lerobot"))
        return started[release]

    yield get
    for server in started.values():
        server.stop()


@pytest.fixture(scope="session", params=[OLD, NEW])
def lerobot(request, lerobots):
    return lerobots(request.param)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not find_weed():
        lacking("SeaweedFS (`weed`) is not installed. .ci/run shows how to get it from conda-forge.")
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An unused prefix, with the environment set up to reach it."""
    import s3fs

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    s3fs.S3FileSystem.clear_instance_cache()
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def old_readers(tmp_path):
    """Runs a script with zarr 2, datasets 3 and Pillow 9."""
    folder = PROJECT / ".tools/old-readers"
    if not folder.exists():
        lacking("zarr 2 and datasets 3 are not installed. `make test` installs them.")

    def run(script, *arguments):
        environment = os.environ | {"PYTHONPATH": str(folder), "HF_HOME": str(tmp_path / "hf")}
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def encodings(monkeypatch):
    """The videos that were really encoded, whatever the result claims."""
    calls, encode = [], video_writer.encode
    monkeypatch.setattr(video_writer, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


@pytest.fixture(scope="session")
def _plain(tmp_path_factory):
    return convert(
        aloha(tmp_path_factory.mktemp("plain") / "raw"), settings={"tasks": {"1": "Second."}}, task="First."
    ).root


@pytest.fixture
def foreign(_plain, out):
    """A dataset without our manifest, so that no checksum gives a change away."""
    shutil.copytree(_plain, out)
    (out / "meta/robodata.json").unlink()
    return out
