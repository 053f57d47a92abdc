"""A command reads and writes each of its notes once."""

import shutil
from dataclasses import replace

import h5py

from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.storage.disk_store import DiskStore
from robodata_pipelines.storage.location import LocalLocation
from tests.support.reading import Output, command, convert, crop, flip_byte
from tests.support.recordings import add_aloha, aloha


def counted(monkeypatch, owner, name, note=lambda *_: None):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(note(*given)) or real(*given))
    return calls


def test_an_append_lists_reads_and_publishes_once(raw, out, monkeypatch):
    crop(convert(aloha(raw)).root)
    add_aloha(raw, 3)
    listed = counted(monkeypatch, LocalLocation, "children", lambda folder: folder.path)
    read = counted(monkeypatch, LocalLocation, "read_bytes", lambda file, *_: file.path)
    published = counted(monkeypatch, DiskStore, "publish")
    convert(raw)
    # Once for what it remembers, and once under the lock.
    assert (listed.count(raw), read.count(out / "meta/robodata.json"), len(published)) == (1, 2, 1)
    read.clear()
    cropped = crop(out).root
    assert [read.count(root / "meta/robodata.json") for root in (out, cropped)] + [len(published)] == [1, 2, 2]


def test_a_command_loads_the_labs_settings_once(raw, tmp_path, monkeypatch):
    aloha(raw / "arm")
    (tmp_path / "robodata.yaml").write_text("{raw: raw, defaults: {fps: 25}}")
    monkeypatch.chdir(tmp_path)
    loaded = counted(monkeypatch, LabConfig, "load")
    assert command("convert", "raw/arm", "data/lerobot/arm", "--workers", 0).returncode == 0
    assert (len(loaded), Output(tmp_path / "data/lerobot/arm").info["fps"]) == (1, 25)


def test_the_cache_changes_no_answer(raw, out, tmp_path):
    with h5py.File(add_aloha(aloha(raw), 3), "r+") as file:
        file["action"][1, 0] = float("nan")
    add_aloha(raw, 2, 5, name="copy.hdf5")
    convert(raw)
    cached = convert(raw).result
    assert {"duplicate", "not_finite"} <= {finding.kind for finding in cached.findings}
    shutil.rmtree(tmp_path / ".out.robodata/cache")
    assert replace(cached, seconds=0) == replace(convert(raw).result, seconds=0)
    for file in (tmp_path / ".out.robodata/cache").iterdir():
        flip_byte(file, 0.1)
    assert replace(cached, seconds=0) == replace(convert(raw).result, seconds=0)
    next(out.rglob("*.mp4")).unlink()
    assert convert(raw).result.status == "written"


def test_a_flag_that_repeats_the_folders_setting_still_lies_over_a_subfolders(raw):
    (aloha(raw / "day") / "dataset.yaml").write_text("task: Place.")
    (raw / "dataset.yaml").write_text("task: Pick.")
    assert {task for episode in convert(raw).episodes for task in episode["tasks"]} == {"Place."}
    assert {task for episode in convert(raw, task="Pick.").episodes for task in episode["tasks"]} == {"Pick."}


def test_the_order_of_two_globs_is_a_change(raw):
    globs = {"t*": {"resize": [16, 16]}, "*p": {"resize": [32, 32]}}
    aloha(raw)
    for order, side in ((globs, 32), (dict(reversed(globs.items())), 16)):
        features = convert(raw, settings={"cameras": order}).info["features"]
        assert features["observation.images.top"]["shape"] == [side, side, 3]
