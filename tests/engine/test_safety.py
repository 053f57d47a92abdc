"""Crashes, damage and other tools never leave a broken dataset."""

import errno
import io
import json
import shutil
import signal
import subprocess
import sys

import filelock
import numpy as np
import psutil
import pytest

from robodata_pipelines import RobodataError, verify
from robodata_pipelines.manifest.integrity import examine
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.storage.disk_store import DiskStore
from robodata_pipelines.storage.location import LocalLocation
from robodata_pipelines.storage.places import locate
from tests.support.faults import with_faults
from tests.support.reading import ROBODATA, Output, command, content, convert, flip_byte, snapshot
from tests.support.recordings import THREE, TOP, add_aloha, aloha
from tests.support.servers import wait_for

VIDEO, TABLE = f"videos/{TOP}/chunk-000/file-000.mp4", "data/chunk-000/file-000.parquet"


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "swap"), [("kill", "exchange"), ("kill", "renames"), ("full", "exchange")])
def test_a_fault_at_every_change_to_the_disk(raw, tmp_path, fault, swap):
    home, out = tmp_path / "home", tmp_path / "home/out"
    for episode in (0, 1):
        add_aloha(raw, episode)
        convert(raw, out, {"keep_versions": 2})
    add_aloha(raw, 8, name="episode_1.hdf5")
    add_aloha(raw, 2)
    fresh = convert(raw, tmp_path / "fresh")
    assert (Output(out).holds([(0, 6), (1, 6)]), fresh.holds([(0, 6), (8, 6), (2, 6)])) == (True, True)
    old, new = content(out), content(fresh.root)
    for _ in with_faults(fault, swap, raw, out, home, 4 if fault == "full" else 1):
        finished = len(list(home.glob(".out.robodata/pieces/*.json")))
        # Only a kill between two renames leaves no folder, until the next run completes them.
        if out.exists() or (fault, swap) != ("kill", "renames"):
            assert content(out) in (old, new)
            assert not examine(Snapshot.require(locate(out)), thorough=True).damaged
        assert convert(raw, out, {"keep_versions": 2}).result.converted <= 2 - finished
        assert content(out) == new


def test_a_damaged_staged_part_is_made_again(raw, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DiskStore, "publish", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            convert(aloha(raw))
    flip_byte(next(out.parent.glob(".out.robodata/pieces/*.mp4")))
    output = convert(raw)
    assert (output.result.converted, output.result.reused) == (1, 2)
    assert output.holds(THREE)
    assert not (out.parent / ".out.robodata/pieces").exists()


@pytest.mark.parametrize("path", [VIDEO, TABLE, "meta/episodes/chunk-000/file-000.parquet", "meta/info.json"])
@pytest.mark.parametrize(
    "damage", [flip_byte, lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:200])]
)
def test_a_damaged_output_is_rebuilt(raw, out, path, damage):
    convert(aloha(raw))
    good = snapshot(out)[path]
    damage(out / path)
    with pytest.raises(RobodataError):
        verify(out, workers=0)
    output = convert(raw)
    assert (snapshot(out)[path], path in output.remarks) == (good, True)
    assert output.holds(THREE)


def test_damage_that_kept_its_mtime_is_found_before_repacking(raw, out, tmp_path):
    convert(aloha(raw))
    shutil.copy2(out / VIDEO, tmp_path / "times")
    flip_byte(out / VIDEO)
    shutil.copystat(tmp_path / "times", out / VIDEO)
    add_aloha(raw, 3)
    assert convert(raw).result.converted == 4
    assert verify(out, raw, workers=0).episodes == 4


def test_another_tools_change_is_replaced_only_with_force(raw, out):
    info = convert(aloha(raw)).info
    (out / "meta/info.json").write_text(json.dumps(info | {"robot_type": "edited"}))
    (out / "README.md").write_text("My own card.")
    (out / "notes.txt").write_text("Mine.")
    with pytest.raises(RobodataError, match=r"Another tool has changed .*meta/info\.json"):
        convert(raw)
    assert convert(raw, force=True).info == info
    add_aloha(raw, 3)
    convert(raw)
    assert [(out / name).read_text() for name in ("README.md", "notes.txt")] == ["My own card.", "Mine."]


def test_a_damaged_manifest_needs_force(raw, out):
    convert(aloha(raw))
    (out / "meta/robodata.json").write_text("{")
    with pytest.raises(RobodataError, match="damaged"):
        convert(raw)
    assert convert(raw, force=True).holds(THREE)


def test_a_passing_read_error_fails_the_run_and_blames_no_episode(raw, out, monkeypatch):
    class Failing(io.FileIO):
        def readinto(self, buffer):
            if self.tell() > 10_000:
                raise OSError(errno.EIO, "Input/output error")
            return super().readinto(buffer)

    convert(aloha(raw))
    before, real = snapshot(out), LocalLocation.open
    add_aloha(raw, 3)
    monkeypatch.setattr(
        LocalLocation, "open", lambda self: Failing(self.path) if self.name == "episode_3.hdf5" else real(self)
    )
    with pytest.raises(RobodataError, match="Input/output error"):
        convert(raw)
    assert snapshot(out) == before


def test_where_links_fail_files_are_copied(raw, out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "No links here")

    convert(aloha(raw))
    monkeypatch.setattr("os.link", refuse)
    assert convert(raw, task="Other.").holds(THREE)


def slow_build(raw, out):
    """A command that has finished its first episodes and is busy with more."""
    noise = np.random.default_rng(0).integers(0, 40, (60, 480, 640, 3), np.uint8)
    for episode in range(6):
        add_aloha(raw, episode, 60, **{"observations/images/wrist": noise})
    arguments = [ROBODATA, "convert", raw, out, "--fps", "30", "--workers", "2"]
    build = psutil.Popen(arguments, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    # Each of the two workers starts at an episode of its own, and makes it in three pieces.
    wait_for(lambda: len(list(out.parent.glob(".out.robodata/pieces/*.json"))) >= 5, "a first episode")
    return build, build.children(recursive=True)


def none_is_left(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_for(lambda: not any(map(alive, processes)), "the workers to end", 20)


@pytest.mark.slow
def test_the_task_of_a_worker_that_dies_goes_to_a_new_one(raw, out):
    build, children = slow_build(raw, out)
    children[0].send_signal(signal.SIGSEGV)
    errors = build.communicate(timeout=120)[1]
    assert (build.returncode, "Fatal" in errors) == (0, False)
    assert none_is_left(children)
    assert Output(out).holds([(episode, 60) for episode in range(6)])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_build_frees_its_lock_and_leaves_no_worker(raw, out, number):
    build, children = slow_build(raw, out)
    build.send_signal(number)
    build.communicate(timeout=60)
    assert none_is_left(children)
    assert not out.exists()
    output = convert(raw)
    assert output.result.reused >= 1
    assert output.holds([(episode, 60) for episode in range(6)])


@pytest.mark.slow
def test_two_builds_take_turns(raw, out):
    aloha(raw)
    arguments = [ROBODATA, "convert", raw, out, "--fps", "30", "--json"]
    with filelock.FileLock(out.parent / ".out.robodata/lock"):
        builds = [
            subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)
        ]
        assert all("Waiting for another build" in build.stderr.readline() for build in builds)
    assert sorted(json.loads(build.communicate()[0])["status"] for build in builds) == ["skipped", "written"]
    assert command("verify", out, "--source", raw).returncode == 0


@pytest.mark.slow
def test_a_script_needs_no_main_guard(raw, out, tmp_path):
    (tmp_path / "script.py").write_text(
        "import robodata_pipelines as r\nprint(r.convert('raw', 'out', fps=30, workers=2).frames)"
    )
    aloha(raw)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("18\n", "")
