"""A lab that the release with manifest format 1 has built."""

import json
import shutil

from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.situation import look_around
from robodata_pipelines.lab.staleness import judge
from robodata_pipelines.lab.upgrade import _inputs
from robodata_pipelines.recordings.discovery import Listing, Recording, discover
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Entry
from tests.support.recordings import add_aloha, aloha
from tests.support.servers import PROJECT


def test_the_fingerprints_are_those_of_the_release():
    settings = DatasetSettings(fps=30, task="Pick.", cameras={"top": {"flip": "both"}}, crop={"resize_size": (64, 64)})
    marks = _inputs(settings, "recordings", "version")
    assert [one[:8] for one in marks.values()] == ["61c437af", "166062e8", "7f927f53"]
    files = {"a.json": Entry(1, 0, "2"), "notes.txt": Entry(1, 0, "2")}
    assert Listing(None, [Recording("a.h5", "file", "1:2:3", 0)], files).signature.startswith("f91f45f6")


def test_what_its_runs_saw_stays_current_with_its_overrides_and_the_note_goes(raw, tmp_path):
    for name, kind in (("arm", "lerobot"), ("arm-crop", "cropped")):
        shutil.copytree(PROJECT / "tests/stored/format-1-lab" / name, tmp_path / "data" / kind / "arm")
    aloha(raw / "arm")
    (tmp_path / "robodata.yaml").write_text("{raw: raw, settle_seconds: 0, defaults: {fps: 30}}")
    lab = LabConfig.load(tmp_path / "robodata.yaml")
    version = json.loads((tmp_path / "data/lerobot/arm/meta/robodata.json").read_text())["version"]
    inputs = _inputs(lab.dataset("arm").settings, discover(lab.raw / "arm").signature, version)
    note = {"inputs": inputs, "version": version, "overrides": {"cropped_dataset": {"resize_size": [16, 16]}}}
    (lab.output / ".robodata/seen/arm.json").write_bytes(json.dumps(note).encode())
    for _ in range(2):
        now = look_around(lab, "arm")
        assert (judge(now).stale, now.cropped.bases["crop"].overrides) == ({}, {"resize_size": [16, 16]})
        assert not (tmp_path / "data/.robodata").exists()
    add_aloha(raw / "arm", 3)
    assert len(judge(look_around(lab, "arm")).stale) == 4
