"""Servers that keep fewer promises than S3 does."""

import http.server
import json
import os
import shutil
import threading
import uuid
from functools import partial
from urllib.parse import unquote

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.errors import StorageError
from robodata_pipelines.storage import bucket_store
from robodata_pipelines.storage.fetched import fetched_once, forget_fetched
from robodata_pipelines.storage.location import private_temp_folder
from robodata_pipelines.storage.places import locate
from robodata_pipelines.storage.remote import RemoteLocation
from robodata_pipelines.workers.tasks import Workers
from tests.storage.test_storage import Place
from tests.support import rlds
from tests.support.public_storage import ENVIRONMENT, URLS, PublicStorage
from tests.support.reading import Output, command, convert, crop
from tests.support.recordings import add_aloha, aloha
from tests.support.servers import S3_ENVIRONMENT
from tests.support.timed import Rig, two_cameras


@pytest.fixture
def plain_http(raw):
    """Python's own server, which ignores `Range`."""
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=raw)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


def test_an_http_server_that_ignores_ranges(raw, out, plain_http):
    add_aloha(raw, 0, 60, size=(96, 128))
    assert convert(f"{plain_http}/episode_0.hdf5", out).holds([(0, 60)])
    assert locate(f"{plain_http}/episode_0.hdf5").read_bytes(1, 4) == b"HDF"


@pytest.mark.parametrize(
    "told",
    [
        [{}, {}],
        [{"blob_id": "a"}, {"blob_id": "b"}],
        [{"modify": "Jan 1 10:00"}] * 2,
        [{"modify": "20260101100000"}, {"modify": "20260101100001"}],
    ],
)
def test_a_changed_file_of_equal_size_is_seen_by_what_the_server_tells_or_by_its_content(raw, out, monkeypatch, told):
    """The keys are those of hf:// and of FTP, with and without MLSD."""
    url, info = f"memory://{uuid.uuid4().hex}/a.h5", MemoryFileSystem.info
    for episode, keys in enumerate(told):
        fsspec.filesystem("memory").pipe(url, add_aloha(raw, episode).read_bytes())
        monkeypatch.setattr(MemoryFileSystem, "info", lambda *args, keys=keys: info(*args) | {"created": None} | keys)
        assert convert(url, out).holds([(episode, 6)])


def refusal(code):
    error = OSError(code)
    error.response = {"Error": {"Code": code}}
    return error


def test_a_server_that_wants_tags_without_quotes(bucket, raw, monkeypatch):
    import s3fs

    call = s3fs.S3FileSystem.call_s3

    def like_ceph(self, method, **options):
        if '"' in options.get("IfMatch", ""):
            raise refusal("PreconditionFailed")
        return call(self, method, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", like_ceph)
    for episode in range(2):
        add_aloha(raw, episode)
        assert robodata.convert(raw, bucket, fps=30, workers=0).converted == 1
    assert not bucket_store.put_if(locate(f"{bucket}/current.json"), b"", "0" * 32)


def test_tags_that_change_with_every_copy_cost_no_work(bucket, raw, out, monkeypatch, encodings):
    entry = RemoteLocation._entry
    monkeypatch.setattr(
        RemoteLocation,
        "_entry",
        lambda self, info: entry(self, info | ({"ETag": self.path} if "/versions/" in self.path else {})),
    )
    for episode in range(2):
        add_aloha(raw, episode)
        encodings.clear()
        assert not robodata.convert(raw, bucket, fps=30, task="a", workers=0).warnings
        assert (crop(bucket, out).result.converted, len(encodings)) == (1, 4)


def test_rotated_credentials_are_read_again(bucket, tmp_path, monkeypatch):
    def use(secret):
        file.write_text(f"[default]\naws_access_key_id = dummy-key-id\naws_secret_access_key = {secret}\n")

    file, target = tmp_path / "credentials", locate(f"{bucket}/a")
    target.write_bytes(b"content")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    use("withdrawn")
    type(target.fs).clear_instance_cache()
    with pytest.raises(RobodataError, match="Cannot reach"):
        target.read_bytes()
    use(S3_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"])
    assert target.read_bytes() == b"content"


@pytest.mark.parametrize("kind", ["mcap", "ros1", "sqlite"])
def test_a_bag_with_several_cameras_is_fetched_once(bucket, raw, out, tmp_path, monkeypatch, kind):
    import s3fs

    two_cameras(0, kind).write(raw)
    (place := Place(bucket, tmp_path)).upload(raw)
    fetched, call = [], s3fs.S3FileSystem._call_s3

    async def counting(self, method, *arguments, **options):
        reply = await call(self, method, *arguments, **options)
        is_bag = method == "get_object" and options["Key"].endswith((".mcap", ".bag", ".db3"))
        fetched.append(reply["ContentLength"] if is_bag else 0)
        return reply

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counting)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", fsspec.asyn.sync_wrapper(counting))
    monkeypatch.setattr("robodata_pipelines.storage.fetched._BLOCK", 300_007)
    built = convert(place.raw, out)
    assert sum(fetched) == max(file.stat().st_size for file in raw.rglob("*"))
    assert all(Rig.of(0, 0.5).check(built, camera=f"observation.images.{name}") for name in ("top", "wrist"))
    assert not list(private_temp_folder().glob("fetched/*"))


def test_fetched_blocks_take_little_room_and_follow_a_change(bucket, monkeypatch):
    monkeypatch.setattr("robodata_pipelines.storage.fetched._BLOCK", 10)
    monkeypatch.setattr("robodata_pipelines.storage.fetched._MOST_BLOCKS", 4)
    file = locate(f"{bucket}/a.mcap")
    for content in (b"", bytes(range(65)), bytes(range(100, 165))):
        file.write_bytes(content)
        kept = fetched_once(file, file.entry())
        assert (kept.read_bytes(-8), kept.read_bytes(9, 31)) == (content[-8:], content[9:31])
        assert kept.open().read() == file.open().read() == content
        assert len(list(private_temp_folder().glob("fetched/*"))) <= 4
    forget_fetched()


def test_fetched_blocks_stay_until_the_last_build_ends():
    with Workers():
        (block := private_temp_folder() / "fetched/block").parent.mkdir(exist_ok=True)
        block.write_bytes(b"bag")
        with Workers():
            assert block.exists()
        assert block.exists()
    assert not block.exists()


def test_a_delete_that_the_bucket_refuses(bucket, raw, monkeypatch):
    def refuse(*_):
        raise StorageError("AccessDenied")

    robodata.convert(aloha(raw), bucket, fps=30, workers=0)
    with monkeypatch.context() as patch:
        patch.setattr(RemoteLocation, "_delete", refuse)
        result = robodata.convert(raw, bucket, fps=30, task="b", workers=0)
    assert (result.status, "could not be tidied" in result.warnings[0]) == ("written", True)
    robodata.convert(raw, bucket, fps=30, task="c", workers=0)
    # Its episodes were replaced, so the version before stays.
    assert len(fsspec.filesystem("s3").glob(f"{bucket}/versions/*/meta/info.json")) == 2


def test_a_withdrawn_side_cannot_be_read_and_can_come_back(bucket, raw):
    def merge(share):
        return robodata.merge([raw], f"{bucket}/set", {"fps": 30}, holdout=share, workers=0)

    aloha(raw, [3] * 6)
    held = merge(0.5).holdout.episodes
    assert (merge(0).episodes, merge(0).status) == (6, "skipped")
    with pytest.raises(RobodataError, match="does not exist"):
        robodata.inspect(f"{bucket}/set_val")
    assert merge(0.5).holdout.episodes == held
    listed = [
        (version.episodes, len(version.pins), version.damaged) for version in robodata.versions(f"{bucket}/set_val")
    ]
    assert listed == [(held, 0, False), (held, 1, False)]


@pytest.fixture
def old_minio(monkeypatch):
    """A stand-in that refuses batches of deletes. `statuses` are its answers to the next reads."""
    import s3fs

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self, status, text=""):
            server.requests.append(self.command)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            if "list-type" in self.path:
                items = "".join(
                    f"<Contents><Key>{key}</Key><Size>1</Size><ETag>a</ETag></Contents>" for key in server.keys
                )
                self.reply(200, f"<ListBucketResult>{items}</ListBucketResult>")
            elif server.statuses:
                self.reply(server.statuses.pop(), "<Error><Code>Odd</Code><Message>No.</Message></Error>")
            else:
                self.reply(200, "x")

        def do_POST(self):
            self.reply(400, "<Error><Code>MissingContentMD5</Code><Message>Missing header.</Message></Error>")

        def do_DELETE(self):
            server.keys.remove(unquote(self.path).removeprefix("/bucket/"))
            self.reply(204)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.keys, server.statuses, server.requests = ["old/a", "old/b[1]"], [], []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
    s3fs.S3FileSystem.clear_instance_cache()
    yield server
    server.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()


def test_a_server_that_refuses_batches_gets_single_deletes(old_minio):
    locate("s3://bucket/old").remove()
    assert (old_minio.keys, old_minio.requests.count("POST")) == ([], 1)


@pytest.mark.parametrize("status", [400, 405, 411, 408, 409, 429, 500])
def test_a_4xx_is_final_but_for_three(old_minio, status):
    old_minio.statuses, file = [status] * 2, locate("s3://bucket/old/a")
    if status in (408, 409, 429, 500):
        assert file.read_bytes(0, 1) == b"x"
    else:
        with pytest.raises(StorageError, match="Cannot reach"):
            file.read_bytes(0, 1)
        assert old_minio.requests == ["GET"]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", URLS)
def test_rlds_is_streamed_from_public_storage(protocol, raw, out, tmp_path, monkeypatch):
    noise = rlds.As("png", np.random.default_rng(0).integers(0, 255, (20, 128, 192, 3), np.uint8))
    episodes = [rlds.episode(number, 20, **{"observation/wrist_image": noise}) for number in range(4)]
    shards = rlds.write_rlds(raw / "lab", train=[episodes[:2], episodes[2:]])
    later = shards[1].rename(tmp_path / "later")
    for name, value in (ENVIRONMENT | {"HF_HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    with PublicStorage(raw) as server:
        (tmp_path / "robodata.yaml").write_text(json.dumps({"storage_options": server.options[protocol]}))
        for count in (2, 4):
            words = "convert", f"{URLS[protocol]}/lab", out, "--fps", 30, "--workers", 0
            done = command(*words, cwd=tmp_path, fresh=True)
            assert done.returncode == 0, done.stderr
            assert Output(out).holds([(number, 20) for number in range(count)], rlds.CAMERA)
            shutil.copy(later, shards[1])
    sizes = [size for name, size in server.sent if name == shards[1].name]
    assert max(sizes) < 0.51 * later.stat().st_size
    assert sum(sizes) < 1.3 * later.stat().st_size


def test_a_temporary_folder_of_another_user_is_refused(monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    with pytest.raises(RobodataError, match=r"belongs to another user.*TMPDIR"):
        private_temp_folder()
