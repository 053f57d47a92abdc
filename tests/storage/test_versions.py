"""Pins and old versions never change, and what gets in the way of tidying up costs no build."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError, pin
from robodata_pipelines.storage.location import scratch_folder
from tests.support.reading import Output, convert, snapshot
from tests.support.recordings import THREE, TOP, add_aloha, aloha


def test_versions_and_pins(raw, out):
    versions = out.parent / ".out.robodata/versions"
    options = {"keep_versions": 3, "video_files_size_in_mb": 0.001}
    for episode in range(5):
        add_aloha(raw, episode)
        convert(raw, settings=options)
        pinned = pin(out, "run-1")
    assert [len(Output(version).lengths) for version in sorted(versions.iterdir())] == [3, 4]
    assert Output(pinned).holds([(0, 6)])
    video, info = f"videos/{TOP}/chunk-000/file-000.mp4", "meta/info.json"
    assert ((out / video).stat().st_nlink, (out / info).stat().st_nlink) == (4, 1)
    with pytest.raises(RobodataError, match="cannot be a pin's name"):
        pin(out, "../x")
    with pytest.raises(RobodataError, match="never changes"):
        convert(raw, pinned)
    convert(raw, out.parent / "plain", limit=1)
    convert(raw, out.parent / "plain")
    assert not (out.parent / ".plain.robodata/versions").exists()


def test_a_table_that_is_rewritten_in_place_changes_no_kept_version(raw, out):
    for episode in range(3):
        add_aloha(raw, episode)
        convert(raw, settings={"keep_versions": 3, "data_files_size_in_mb": 0.001})
        pin(out, f"run-{episode}")
    side = out.with_name(".out.robodata")
    before = snapshot(side)
    for table in out.glob("data/*/*"):
        table.write_bytes(b"rewritten")
    assert snapshot(side) == before
    assert len({file.stat().st_ino for file in side.glob("*/*/data/*/file-000.parquet")}) == 1


def test_pull_takes_the_version_that_convert_printed(raw, out, tmp_path):
    versions = []
    for episode in range(2):
        add_aloha(raw, episode)
        versions.append(convert(raw, settings={"keep_versions": 2}).result.version)
    assert [robodata.pull(out, tmp_path / "pulled", version).episodes for version in versions] == [1, 2]


def test_versions_that_differ_only_in_statistics_can_each_be_pulled(raw, out, tmp_path):
    def pulled(version):
        return (Path(robodata.pull(out, tmp_path / "pulled", version).path) / "meta/stats.json").read_bytes()

    add_aloha(raw, 0)
    built = convert(raw, settings={"keep_versions": 4}).result.version
    written = [(out / "meta/stats.json").read_bytes()]
    pin(out, "absolute")
    for chunk_size in (2, 3):
        robodata.stats(out, relative_actions=chunk_size, workers=0)
        written.insert(0, (out / "meta/stats.json").read_bytes())
    assert len(set(written)) == 3
    listed = [version.version for version in robodata.versions(out)]
    assert [pulled(version) for version in listed] == written
    add_aloha(raw, 1)
    convert(raw, settings={"keep_versions": 4})
    assert [pulled(version) for version in (built, *listed)] == [written[0], *written]
    assert robodata.pull(out, tmp_path / "pulled", listed[-1]).warnings == []
    assert listed[-1] in robodata.pull(out, tmp_path / "pulled", built).warnings[0]
    with pytest.raises(RobodataError, match=f"Did you mean '{listed[-1]}'"):
        pulled(listed[-1][:-1])


def test_a_file_servers_stray_files_are_ignored(raw, out):
    for episode in range(3):
        add_aloha(raw, episode)
        assert len(convert(raw, settings={"keep_versions": 2}).lengths) == episode + 1
        for folder in (out / "data/chunk-000", out.with_name(".out.robodata") / "versions"):
            (folder / "@eaDir").mkdir(parents=True, exist_ok=True)
            (folder / "@eaDir/thumb").touch()
        (out / "videos/.nfs00000001").touch()


def test_a_failed_delete_is_a_warning_and_the_next_build_prunes(raw, out, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    convert(aloha(raw))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", busy)
        for episode in (3, 4):
            add_aloha(raw, episode)
            output = convert(raw)
            assert (len(output.lengths), "could not be tidied" in output.remarks) == (episode + 1, True)
    convert(raw)
    assert not out.with_name(".out.robodata").joinpath("staging").exists()


def test_a_mount_point_is_refused_before_any_work(raw, out, monkeypatch, encodings):
    out.mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path == out)
    with pytest.raises(RobodataError, match=f"mount point.*such as {out}/dataset"):
        convert(aloha(raw))
    assert not encodings
    assert convert(raw, out / "dataset").holds(THREE)


def test_a_killed_runs_temporary_files_go_with_the_next(raw, out, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    convert(aloha(raw))
    script = f"""
import os, pathlib
from robodata_pipelines.storage import location
piece = location.LocalLocation(pathlib.Path("{tmp_path}/.out.robodata/pieces/a"))
with location.scratch_folder() as folder, piece.writing() as file:
    (folder / "upload").touch(), file.touch(), os.kill(os.getpid(), 9)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)})
    left = [*tmp_path.rglob("upload"), *tmp_path.rglob("*.tmp")]
    with scratch_folder() as live:
        convert(raw)
        assert (len(left), [file.exists() for file in left], live.exists()) == (2, [False, False], True)
