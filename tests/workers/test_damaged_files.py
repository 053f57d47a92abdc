"""A hang or a crash in a C library costs that file alone, since only workers open recordings."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from robodata_pipelines import RobodataError
from tests.support.reading import Output, command, convert
from tests.support.recordings import add_aloha, aloha

pytestmark = pytest.mark.slow
TRAP = """
import ctypes, os, sys

def trap(event, arguments):
    name = os.path.basename(arguments[0]) if event == "open" and isinstance(arguments[0], str | os.PathLike) else ""
    if name == "hangs.hdf5":
        ctypes.PyDLL(None).sleep(1000)
    if name == "crashes.hdf5" or (name == "later.hdf5" and any("/engine/tasks.py" in caller for caller in callers())):
        ctypes.string_at(0)

def callers():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame.f_code.co_filename

sys.addaudithook(trap)
"""
"""Any process that opens one of these files hangs with the GIL held, or crashes; `later` only while it is encoded."""


@pytest.fixture
def trapped(raw, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(TRAP)
    add_aloha(raw, 0)
    for number, name in enumerate(("crashes", "hangs", "later"), 1):
        add_aloha(raw, number, name=f"{name}.hdf5")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("ROBODATA_READ_SECONDS", "6")
    return raw


def reasons_in(done):
    return {
        entry["source"]: re.search("crashed|took over", entry["reason"])[0] for entry in done.objects[0]["rejected"]
    }


def test_convert(trapped, out):
    done = command("convert", trapped, out, "--fps", 30, "--json", fresh=True)
    assert (done.returncode, Output(out).holds([(0, 6)]), "Fatal" in done.stderr) == (3, True, False)
    assert reasons_in(done) == {"crashes.hdf5": "crashed", "hangs.hdf5": "took over", "later.hdf5": "crashed"}


def test_inspect(trapped, tmp_path):
    done = command("inspect", trapped, "--json", "--contact-sheet", tmp_path / "a.jpg", fresh=True)
    assert (done.returncode, reasons_in(done)) == (0, {"crashes.hdf5": "crashed", "hangs.hdf5": "took over"})


def test_the_sensor_and_its_run(trapped, tmp_path):
    (tmp_path / "robodata.yaml").write_text("{raw: lab, settle_seconds: 0, defaults: {fps: 30, crop: false}}")
    (trapped / "hangs.hdf5").unlink()
    shutil.move(trapped, tmp_path / "lab/arm")
    script = """
import dagster as dg
from robodata_pipelines.definitions import defs
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.orchestration.triggers import Planner
instance = dg.DagsterInstance.ephemeral()
(need,) = Planner(LabConfig.load, instance).plan().needs
instance.add_dynamic_partitions("datasets", [need.key])
defs.resolve_job_def("build_dataset").execute_in_process(instance=instance, partition_key=need.key)
"""
    environment = os.environ | {"ROBODATA_LEROBOT_PYTHON": "no-such-python"}
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment).returncode == 0
    assert Output(tmp_path / "data/lerobot/arm").holds([(0, 6)])


def test_a_few_damaged_bytes():
    """`make fuzz` tries 2,000."""
    done = subprocess.run([sys.executable, "-m", "tests.support.fuzz", "0", "72"], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert min(json.loads(done.stdout)[ending] for ending in ("converted", "refused")) > 5


def test_a_time_limit_that_is_no_number(raw, monkeypatch):
    monkeypatch.setenv("ROBODATA_READ_SECONDS", "long")
    with pytest.raises(RobodataError, match="ROBODATA_READ_SECONDS is 'long'"):
        convert(aloha(raw), workers=1)
