"""The same commands over a disk and over a real S3 server."""

import io
import json
import os
import re
import subprocess
import sys
import threading
import time
from datetime import datetime

import fsspec
import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.engine import commit
from robodata_pipelines.storage import bucket_store, remote
from robodata_pipelines.storage.places import current_root, locate
from robodata_pipelines.storage.remote import RangedFile
from tests.support.reading import ROBODATA, Output, command, content, convert
from tests.support.recordings import THREE, TOP, add_aloha, aloha, buffer, vectors, write_hdf5

SMALL_FILES = {"video_files_size_in_mb": 0.001, "data_files_size_in_mb": 0.001}


class Place:
    def __init__(self, url, folder):
        self.url, self.folder, self.is_bucket = url, folder, "://" in url
        self.raw, self.out = f"{url}/raw", f"{url}/out"
        self.fs = (
            fsspec.filesystem("s3", use_listings_cache=False)
            if self.is_bucket
            else fsspec.filesystem("file", auto_mkdir=True)
        )

    def upload(self, folder):
        files = [file for file in folder.rglob("*") if file.is_file()]
        targets = [f"{self.raw}/{file.relative_to(folder)}" for file in files]
        # Otherwise each of the concurrent requests would build a client of its own.
        self.fs.exists(self.raw)
        self.fs.pipe({target: file.read_bytes() for file, target in zip(files, targets, strict=True)})

    def convert(self, settings=None, **options):
        return robodata.convert(self.raw, self.out, settings, **{"fps": 30, "workers": 0} | options)

    def pulled(self, name="out", version=None):
        result = robodata.pull(f"{self.url}/{name}", self.folder / f"pulled-{name}", version)
        return Output(result.path, result)


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def place(request, tmp_path):
    return Place(request.getfixturevalue("bucket") if request.param == "bucket" else str(tmp_path / "disk"), tmp_path)


@pytest.fixture
def in_bucket(bucket, tmp_path):
    return Place(bucket, tmp_path)


@pytest.mark.slow
def test_every_command(place, raw):
    place.upload(aloha(raw))
    for arguments in (
        ("inspect", place.raw),
        ("convert", place.raw, place.out, "--fps", 30),
        ("stats", place.out, "--force"),
        ("crop", place.out, f"{place.url}/small", "--roi", "top=0,0,32,48"),
        ("verify", place.out, "--source", place.raw),
        ("verify", f"{place.url}/small", "--source", place.out),
        ("inspect", place.out),
    ):
        done = command(*arguments, *(("--workers", 0) if arguments[0] in ("stats", "verify") else ()))
        assert done.returncode == 0, done.stderr
        assert "dummy" not in done.stdout + done.stderr
    assert place.pulled().holds(THREE)
    assert place.pulled("small").holds(THREE)
    assert "dummy" not in (place.folder / "pulled-out/meta/robodata.json").read_text()


def test_an_append_moves_only_what_changed(place, raw, monkeypatch):
    place.upload(aloha(raw))
    place.convert(SMALL_FILES)
    first = place.pulled().result
    add_aloha(raw, 3)
    place.upload(raw)
    uploads, writing = [], remote.RemoteLocation.writing
    monkeypatch.setattr(remote.RemoteLocation, "writing", lambda self: uploads.append(self.path) or writing(self))
    assert place.convert(SMALL_FILES).converted == 1
    content = [path for path in uploads if "/versions/" in path and "/meta/" not in path]
    assert [path[-12:-4] for path in content if path.endswith(".mp4")] == ["file-003"] * 2 * place.is_bucket
    output = place.pulled()
    assert output.holds([*THREE, (3, 6)])
    # One data file and two videos; the card, four files of meta/, the index, and the episode lists that changed.
    assert (first.fetched_files, output.result.fetched_files) == (22, 10 if place.is_bucket else 13)
    assert place.pulled().result.status == place.convert(SMALL_FILES).status == "skipped"


def test_old_versions_are_pruned_and_pins_are_not(place, raw):
    for episode in range(4):
        add_aloha(raw, episode)
        place.upload(raw)
        place.convert({"keep_versions": 2})
        robodata.pin(place.out, "run")
    versions = place.fs.ls(f"{place.out}/versions" if place.is_bucket else f"{place.url}/.out.robodata/versions")
    versions = [version for version in versions if place.fs.exists(f"{version}/meta/info.json")]
    assert len(versions) == (3 if place.is_bucket else 1)
    assert place.pulled(version="run").holds([(0, 6)])
    assert len(place.pulled(version=sorted(versions)[-2 if place.is_bucket else -1].split("/")[-1]).lengths) == 3
    assert len(place.pulled().lengths) == 4
    with pytest.raises(RobodataError, match="kept version"):
        robodata.stats(robodata.pin(place.out, "run"), force=True, workers=0)


@pytest.mark.slow
def test_a_listing_of_more_than_a_thousand_objects(place, raw):
    episodes = [(episode, 100) for episode in range(4)]
    buffer(raw / "a.zarr", episodes, rows=1)
    place.upload(raw)
    assert len(place.fs.find(place.raw)) > 1200
    assert not place.convert().warnings
    assert place.pulled().holds(episodes)


KILL = """
import os, sys
import robodata_pipelines
from robodata_pipelines.storage import bucket_store, disk_store

source, destination, moment = sys.argv[1:]
def deadly(real):
    def call(*arguments):
        if "conditional-put" in str(arguments[0]):
            return real(*arguments)
        if moment == "after":
            real(*arguments)
        os.kill(os.getpid(), 9)
    return call
bucket_store.put_if, disk_store.exchange = deadly(bucket_store.put_if), deadly(disk_store.exchange)
robodata_pipelines.convert(source, destination, fps=30, workers=0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_during_publish(place, raw, moment):
    place.upload(aloha(raw))
    place.convert()
    add_aloha(raw, 3)
    place.upload(raw)
    assert subprocess.run([sys.executable, "-c", KILL, place.raw, place.out, moment]).returncode == -9
    assert place.pulled().holds(THREE if moment == "before" else [*THREE, (3, 6)])
    assert place.convert().converted == 0
    assert place.pulled().holds([*THREE, (3, 6)])
    if place.is_bucket and moment == "before":
        assert len(place.fs.glob(f"{place.out}/versions/*/meta/info.json")) == 1
        assert not [path for path in place.fs.find(place.out) if "/pieces/" in path]


def test_a_server_restart_in_the_middle_of_a_build(in_bucket, raw, s3_server):
    in_bucket.upload(aloha(raw))
    restart = threading.Timer(1, s3_server.start)

    def stop_once(progress):
        if progress.stage.startswith("Encoding") and progress.done == 1:
            s3_server.process.terminate()
            s3_server.process.wait()
            restart.start()

    assert in_bucket.convert(progress=stop_once).converted == 3
    restart.join()
    assert in_bucket.pulled().holds(THREE)


def test_the_server_honours_conditional_puts(in_bucket):
    target = remote.RemoteLocation.parse(f"{in_bucket.url}/pointer", {})
    assert [bucket_store.put_if(target, content, None) for content in (b"a", b"b")] == [True, False]
    tag = target.entry().stamp
    assert [bucket_store.put_if(target, content, tag) for content in (b"c", b"d")] == [True, False]
    assert in_bucket.fs.cat(f"{in_bucket.url}/pointer") == b"c"


def test_a_server_that_ignores_them_is_refused(in_bucket, raw, monkeypatch):
    monkeypatch.setattr(bucket_store, "put_if", lambda *_: True)
    with pytest.raises(RobodataError, match="ignores conditional puts"):
        robodata.convert(aloha(raw), in_bucket.out, fps=30, workers=0)


def test_two_builders_cannot_both_win(in_bucket, raw, tmp_path, monkeypatch):
    """Another machine has another lock file, so its build runs in the middle of this one."""
    in_bucket.upload(aloha(raw))
    in_bucket.convert()
    write_root = commit.write_root

    def write_and_be_overtaken(*arguments):
        write_root(*arguments)
        (tmp_path / "machine").mkdir()
        monkeypatch.setenv("TMPDIR", str(tmp_path / "machine"))
        assert (
            command("convert", in_bucket.raw, in_bucket.out, "--fps", 30, "--task", "theirs", fresh=True).returncode
            == 0
        )

    monkeypatch.setattr(commit, "write_root", write_and_be_overtaken)
    with pytest.raises(RobodataError, match="Another build published"):
        in_bucket.convert(task="ours")
    output = in_bucket.pulled()
    assert (output.holds(THREE), set(output.tasks)) == (True, {"theirs"})


def test_disks_and_buckets_mix(in_bucket, raw, out):
    robodata.convert(aloha(raw), in_bucket.out, fps=30, workers=0)
    in_bucket.upload(raw)
    assert convert(in_bucket.raw, out).holds(THREE)
    assert content(in_bucket.pulled().root) == content(out)


def test_many_folders_are_listed_at_once_and_big_files_read_in_ranges(in_bucket, raw, monkeypatch):
    for episode in range(30):
        write_hdf5(raw / f"take_{episode}/data/trajectory.hdf5", {"action": vectors(episode, 3)})
    write_hdf5(raw / "z.hdf5", {"action": vectors(0, 3), "img": np.zeros((3, 2000, 2000, 3), np.uint8)})
    in_bucket.upload(raw)
    listings, fetched, children, read = [], [], remote.RemoteLocation.children, remote.RemoteLocation.read_bytes
    monkeypatch.setattr(remote.RemoteLocation, "children", lambda self: listings.append(1) or children(self))
    monkeypatch.setattr(remote.RemoteLocation, "read_bytes", lambda *given: fetched.append(read(*given)) or fetched[-1])
    assert len(robodata.inspect(in_bucket.raw, workers=0).episodes) == 30
    assert len(listings) <= 4
    assert sum(map(len, fetched)) < 4e6


def test_someone_elses_prefix_is_never_written(in_bucket, raw):
    in_bucket.fs.pipe(f"{in_bucket.out}/thesis.pdf", b"mine")
    with pytest.raises(RobodataError, match="did not make it"):
        robodata.convert(aloha(raw), in_bucket.out, fps=30, force=True)
    assert len(in_bucket.fs.find(in_bucket.url)) == 1


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("s3://me:hunter2@bucket/a", {}),
        ("s3://bucket/a", {"secret": "hunter2"}),
        ("s3://bucket/a", {"client_kwargs": {"endpoint_url": "http://me:hunter2@127.0.0.1"}}),
    ],
)
def test_credentials_outside_the_environment_are_refused_unprinted(url, options):
    with pytest.raises(RobodataError, match="environment") as error:
        robodata.inspect(url, storage_options=options)
    assert "hunter2" not in str(error.value)


def test_an_unreachable_server_is_a_clear_error(tmp_path, monkeypatch):
    from tests.support.servers import free_ports

    monkeypatch.setenv("ROBODATA_RETRY_SECONDS", "1")
    options = {"endpoint_url": f"http://127.0.0.1:{free_ports(1)[0]}"}
    (tmp_path / "robodata.yaml").write_text(json.dumps({"storage_options": options}))
    done = command("convert", "s3://bucket/raw", "out", cwd=tmp_path)
    assert (done.returncode, "Cannot reach s3://bucket/raw" in done.stderr) == (1, True)
    assert options["endpoint_url"] in done.stderr


def test_any_fsspec_url_can_be_read(raw, out):
    fsspec.filesystem("memory").put(str(aloha(raw)), "/lab/arm", recursive=True)
    assert convert("memory://lab/arm", out)[TOP].shape[0] == 18


@pytest.mark.parametrize("key", ["out/versions/1/model.ckpt", "out/pieces/2024/a.bin", "out"])
def test_objects_that_only_look_like_ours_are_left_alone(in_bucket, raw, key):
    in_bucket.upload(aloha(raw))
    in_bucket.fs.pipe(f"{in_bucket.url}/{key}", b"mine")
    with pytest.raises(RobodataError, match="did not make it"):
        in_bucket.convert(force=True)
    assert in_bucket.fs.cat(f"{in_bucket.url}/{key}") == b"mine"


@pytest.mark.parametrize("url", ["s3://", "S3://bucket//x", "s3://bucket/../x"])
def test_a_url_with_an_empty_part(raw, url):
    with pytest.raises(RobodataError, match="s3://BUCKET/FOLDER"):
        robodata.convert(aloha(raw), url, fps=30, workers=0)


def test_pull_replaces_another_dataset_only_with_force(place, raw, tmp_path):
    place.upload(aloha(raw))
    place.convert()
    add_aloha(tmp_path / "other", 8)
    mine = convert(tmp_path / "other", tmp_path / "mine").root
    with pytest.raises(RobodataError, match="would be lost"):
        robodata.pull(place.out, mine)
    assert Output(mine).holds([(8, 6)])
    robodata.pull(place.out, mine, force=True)
    place.fs.rm(f"{place.raw}/episode_0.hdf5")
    place.convert()
    assert Output(robodata.pull(place.out, mine).path).holds(THREE[1:])


def test_pull_brings_an_edited_card_and_notes(place, raw):
    place.upload(aloha(raw))
    place.convert()
    root = str(current_root(locate(place.out)))
    for text in (b"First.", b"Second."):
        place.fs.pipe({f"{root}/README.md": text, f"{root}/NOTES.md": text})
        pulled = place.pulled().root
        assert [(pulled / name).read_bytes() for name in ("README.md", "NOTES.md")] == [text, text]
    assert place.pulled().result.status == "skipped"


def test_pull_follows_a_publish_that_prunes_its_version(in_bucket, raw, out):
    in_bucket.upload(aloha(raw))
    in_bucket.convert()
    add_aloha(raw, 3)
    in_bucket.upload(raw)
    robodata.pull(in_bucket.out, out, progress=lambda progress: progress.done == 1 and in_bucket.convert())
    assert Output(out).holds([*THREE, (3, 6)])


def test_a_builder_whose_pieces_the_winner_cleared_is_told_so(in_bucket, raw, tmp_path):
    def overtake(progress):
        if progress.stage.startswith("Encoding") and progress.done == 2:
            arguments = [ROBODATA, "convert", in_bucket.raw, in_bucket.out, "--fps", "30", "--limit", "1"]
            subprocess.run(arguments, env=os.environ | {"TMPDIR": str(tmp_path)}, check=True)

    in_bucket.upload(aloha(raw))
    with pytest.raises(RobodataError, match="Another build published"):
        in_bucket.convert(progress=overtake)
    assert in_bucket.pulled().holds(THREE[:1])


def test_ranged_reads_give_the_right_bytes_in_few_requests():
    rng, requests = np.random.default_rng(0), []
    content = rng.bytes(40_000_001)
    file = io.BufferedReader(RangedFile(lambda a, b: requests.append(b - a) or content[a:b], len(content)))
    assert b"".join(iter(lambda: file.read(300_007), b"")) == content
    assert len(requests) < 12
    for start, size in zip(rng.integers(0, len(content), 300), 2 ** rng.uniform(0, 22, 300), strict=True):
        file.seek(start)
        assert file.read(int(size)) == content[start : start + int(size)]


def test_versions_and_unpin(place, raw):
    for episode in range(4):
        add_aloha(raw, episode)
        place.upload(raw)
        built = place.convert({"keep_versions": 2}, task="Late." if episode == 3 else "Early.")
        for name in {0: ["first"], 3: ["b", "a"]}.get(episode, ()):
            robodata.pin(place.out, name)
    kept = robodata.versions(place.out)
    assert [(version.episodes, version.pins, version.current, version.changes) for version in kept] == [
        (4, ["a", "b"], True, "1 episode added, 3 episodes changed, other task"),
        (3, [], False, "2 episodes added"),
        (1, ["first"], False, ""),
    ]
    assert (kept[0].version, place.pulled(version=kept[2].version).holds([(0, 6)])) == (built.version, True)
    assert abs(datetime.fromisoformat(kept[0].time).timestamp() - time.time()) < 600
    assert re.search(r"\(current\) .* a, b\n", command("versions", place.out).stdout)

    assert [command("unpin", place.out, name).returncode for name in ("first", "a", "a", "../..")] == [0, 0, 1, 1]
    assert [version["pins"] for version in command("versions", place.out, "--json").objects[0]["versions"]] == [
        ["b"],
        [],
    ]
    assert not place.fs.exists(f"{kept[2].path}/meta/info.json")
    assert place.pulled(version="b").lengths == [6] * 4
